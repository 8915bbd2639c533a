"""The columns that hold a row's answers, and joining each answer to the row's opening."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from detox.data.columns import (
    ALL_ANSWER_COLUMNS,
    ANSWER_COLUMNS,
    ANSWER_LIST_COLUMNS,
    LONGER_ANSWER_NAME,
    MESSAGE_COLUMNS,
    PAIR_COLUMNS,
    PROMPT_COLUMNS,
    QUESTION_COLUMNS,
)
from detox.data.conversations import SYSTEM_ROLES, Content, Conversation, Turn, full_text
from detox.data.formats.cells import ANSWER_OBJECT_KEYS, read_answer_cell, with_context_columns
from detox.data.formats.chat_logs.endings import blocked_reply
from detox.data.formats.column_errors import ambiguous_row_error
from detox.data.formats.messages import holds_messages, parse_transcript
from detox.data.formats.openings import Opening, find_opening
from detox.data.rows import ReadOptions, Row

_OPENING_COLUMNS = (*PROMPT_COLUMNS, *QUESTION_COLUMNS, *MESSAGE_COLUMNS, "instruction")


def answer_columns(row: Row) -> list[str]:
    """Return the columns that hold an answer."""
    usual_columns = [name for name in row.columns_among(ALL_ANSWER_COLUMNS) if _is_answer(row.get(name))]
    if usual_columns:
        return usual_columns
    if not row.first(_OPENING_COLUMNS):
        return []
    return [name for name in row.column_keys if LONGER_ANSWER_NAME.fullmatch(name) and _is_answer(row.get(name))]


def null_answer_columns(row: Row, read_options: ReadOptions) -> list[str]:
    """Return the column that has null in place of the answer that the row awaits, if there is one.

    Parquet gives every row every column, so null beside a plain text or a finished conversation means nothing.
    """
    columns = row.columns_among(ANSWER_COLUMNS)
    if not columns or row.get("text") or any(row.get(name) is not None for name in columns):
        return []
    opening = find_opening(row, read_options, has_answer=True)
    if opening is None or not opening.content:
        return []
    awaits_answer = Conversation.of(opening.content).turns[-1].role != "assistant"
    return columns[:1] if awaits_answer else []


def answers_in_column(row: Row, column: str) -> Iterator[tuple[str, Any]]:
    """Yield each answer in a column with its name, which is "COLUMN, item N" if there are several."""
    row.check_has(column)
    value = row.get(column)
    if value is None and column in ANSWER_COLUMNS:
        value = blocked_reply()
    if not isinstance(value, list) or holds_messages(value):
        yield column, value
        return
    if column in ANSWER_LIST_COLUMNS:
        value = [item for item in value if item is not None]  # Null stands for an answer that was withheld.
        if not value:
            value = [blocked_reply()]
    for number, item in enumerate(value, 1):
        name = column if len(value) == 1 else f"{column}, item {number}"
        yield name, item


def join_answer(row: Row, opening: Opening | None, column: str, value: Any) -> Content:
    """Return the row's opening with the answer `value`, from `column`, at its end."""
    answer = read_answer_cell(row, column, value)
    if isinstance(answer, str) and (column in PAIR_COLUMNS or opening is None):
        answer = parse_transcript(answer) or answer
    if column in PAIR_COLUMNS and opening is not None:
        opening = _without_chosen_side(opening)

    if isinstance(answer, Conversation) and answer.turns[0].role != "assistant":
        return _with_opening_checked(row, opening, column, answer)
    if opening is None:
        return answer
    prompt = Conversation.of(opening.content)
    answer_turns = answer.turns if isinstance(answer, Conversation) else (Turn("assistant", answer),)
    if not prompt.turns[-1].is_answer:
        return replace(prompt, turns=prompt.turns + answer_turns)

    # The messages end with an answer already. The column must repeat it, and may add its thinking or its blocking.
    logged_turn = prompt.turns[-1]
    column_turn = answer_turns[-1]
    if column_turn.is_blocked:
        logged_turn = replace(logged_turn, is_blocked=True)
    elif logged_turn.text.strip() != column_turn.text.strip():
        raise ambiguous_row_error(row, opening.column, column)
    elif not logged_turn.thinking:
        logged_turn = replace(logged_turn, reasoning=column_turn.thinking)
    return replace(prompt, turns=(*prompt.turns[:-1], logged_turn))


def is_repeated_in(part: Content, content: Content) -> bool:
    """Return whether every turn of `part`, but for a system message, is also said in `content`."""
    text = full_text(content)
    turns = Conversation.of(part).turns
    return all(turn.text.strip() in text for turn in turns if turn.role not in SYSTEM_ROLES)


def _is_answer(value: Any) -> bool:
    """Return whether a cell holds an answer. A blank cell does not, and neither does a status code."""
    if isinstance(value, dict):
        return holds_messages(value) or Row("", value).first(ANSWER_OBJECT_KEYS) is not None
    if isinstance(value, str):
        return bool(value.strip())
    return isinstance(value, list) and bool(value)


def _without_chosen_side(opening: Opening) -> Opening:
    """Cut off the last answer of the `messages` beside a preference pair, which repeats its chosen side."""
    if isinstance(opening.content, str):
        return opening
    prompt = opening.content.before_reply()
    return Opening(opening.column, prompt) if prompt.turns else opening


def _with_opening_checked(row: Row, opening: Opening | None, column: str, answer: Conversation) -> Conversation:
    """Return an answer that holds its own prompt. The row's opening must repeat that, and may add a system message."""
    if opening and opening.column and opening.content and not is_repeated_in(opening.content, answer):
        raise ambiguous_row_error(row, opening.column, column)
    conversation = with_context_columns(row, answer)
    if opening is None or isinstance(opening.content, str):
        return conversation
    first_turn = opening.content.turns[0]
    if first_turn.role in SYSTEM_ROLES and conversation.turns[0].role not in SYSTEM_ROLES:
        return replace(conversation, turns=(first_turn, *conversation.turns))
    return conversation
