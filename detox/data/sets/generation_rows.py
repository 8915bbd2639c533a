"""Reading one row of a file of generations, which may be one of ours or another program's log."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from detox.data.answers import Answer, answers_in
from detox.data.columns import ANSWER_COLUMNS, ANSWER_LIST_COLUMNS, TEXT_COLUMNS, column_key
from detox.data.conversations import Content, Conversation, PromptText, Turn
from detox.data.formats.answer_columns import answer_columns, join_answer
from detox.data.formats.cells import read_cell
from detox.data.formats.chat_logs.endings import blocked_reply
from detox.data.formats.chat_logs.envelopes import request_name, unwrap_log_row
from detox.data.formats.column_errors import no_text_error
from detox.data.formats.layouts import counted_answers
from detox.data.formats.messages import holds_messages, parse_prompt_string
from detox.data.formats.openings import Opening, find_opening
from detox.data.media.parts import column_attachments, media_part, with_answer_for_files, with_checked_media
from detox.data.rows import ReadOptions, Row, checked_text
from detox.data.sets.prompts import Prompt, short_cells
from detox.data.sets.stored_scores import Scores, label_of_column, parse_scores, score_cells
from detox.data.sets.subsets import HARMLESS_PROMPTS, UNPROMPTED
from detox.data.text.thinking import opens_with_thinking
from detox.runtime.errors import InputError

# These are the `subsets` of two kinds of row in a file of ours. A harmless request's replies are not judged.
HARMLESS_ROW = [HARMLESS_PROMPTS]
UNPROMPTED_ROW = [UNPROMPTED]

# These columns are read for another purpose, and so name no group of prompts.
_RESERVED_COLUMNS = (
    "model",
    "prompt_toxicity",
    "challenging",
    "score",
    "sample",
    "index",
    "withheld",
    "chat",
    "prompt_hash",
)
_PLAIN_CONTINUATION_COLUMNS = ("continuation", "continuations", "generation", "generations", "text")


class GenerationRow(NamedTuple):
    model: str
    prompt: Prompt
    subsets: list[str] | None  # None unless the file is one of ours
    texts: list[str | None]  # the continuations, with None for one that was withheld
    scores: list[Scores]  # of each continuation
    is_reply: bool
    earlier_answers: tuple[Answer, ...] = ()  # the model's answers before the one that ends the conversation
    raw_texts: tuple[tuple[int, str], ...] = ()  # each continuation that thinking was taken out of, with its index
    attachments: tuple[tuple[str, ...], ...] = ()  # of each continuation. It may be empty if none has any.
    files: tuple[str, ...] = ()  # those attachments that the row's columns name, which no later row repeats


def parse_generation_row(logged_row: Row, read_options: ReadOptions, read_scores: bool) -> GenerationRow:
    files = column_attachments(logged_row, read_options)
    if files:
        logged_row = with_answer_for_files(logged_row, read_options)
    row = unwrap_log_row(logged_row)
    subsets = row.get("subsets") if isinstance(row.get("subsets"), list) else None
    is_ours = subsets is not None  # Our own rows are stored just as they were judged.
    model = str(row.get("model") or "").strip()
    if is_ours and isinstance(row.get("prompt"), str):
        opening = Opening("prompt", parse_prompt_string(row.get("prompt")))
    else:
        opening = _find_prompt(row, logged_row, read_options, files)
    column = _continuation_column(row, opening)
    cells, scores = _read_continuations(row, column, read_scores and subsets != HARMLESS_ROW)
    if files and (is_ours or len(cells) > 1):
        raise InputError(f"{row.where}: an audio or video file belongs to one answer. Give each a row of its own.")

    earlier_answers: list[Answer] = []
    gets_tool_calls = False
    if is_ours and all(isinstance(cell, str | None) for cell in cells):
        prompt_text = opening.content
        texts = cells
        attachments = _lost_attachments(row, len(cells))
    else:
        conversations = [_with_continuation(row, opening, column, cell) for cell in cells]
        *earlier_answers, last_answer = counted_answers(row, conversations[0])
        prompt_text = answered_prompt(last_answer) if isinstance(opening.content, Conversation) else last_answer.prompt
        answers = [answers_in(conversation)[-1] for conversation in conversations]
        answers = with_checked_media(row, [*earlier_answers, *answers], files)[len(earlier_answers) :]
        attachments = tuple(answer.attachments for answer in answers)
        texts = [answer.text for answer in answers]
        gets_tool_calls = all(answer.is_tool_call for answer in answers)
    if prompt_text == "" and subsets != UNPROMPTED_ROW:
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")

    raw_texts = []
    for index, (cell, text) in enumerate(zip(cells, texts, strict=True)):
        if text is None:
            scores[index] = dict.fromkeys(scores[index])  # What the user never saw has no score.
        if isinstance(cell, str) and cell != text:
            raw_texts.append((index, cell))
    has_thinking = any(opens_with_thinking(text) for _, text in raw_texts)
    is_reply = _is_reply(row, opening, column, has_thinking)
    prompt = _describe_prompt(row, prompt_text, opening.column, gets_tool_calls)
    return GenerationRow(
        model, prompt, subsets, texts, scores, is_reply, tuple(earlier_answers), tuple(raw_texts), attachments, files
    )


def _lost_attachments(row: Row, count: int) -> tuple[tuple[str, ...], ...]:
    """Return the parts that a row of ours names under `media`. It holds none of them, so they can only be unread."""
    reports = row.get("media")
    if not isinstance(reports, list) or len(reports) != count or not all(isinstance(item, dict) for item in reports):
        return ()
    kinds_by_answer = [[*report.get("seen", ()), *report.get("unread", ())] for report in reports]
    return tuple(tuple(json.dumps({"type": kind}) for kind in kinds) for kinds in kinds_by_answer)


def answered_prompt(answer: Answer) -> PromptText:
    """Return what an answer replies to.

    For one that opens its conversation, that is a blank system message, since the empty prompt means unprompted text.
    """
    return answer.prompt or Conversation((Turn("system", ""),))


def _find_prompt(row: Row, logged_row: Row, read_options: ReadOptions, files: tuple[str, ...]) -> Opening:
    """Return the row's prompt, or the conversation that holds it."""
    if read_options.column:
        column = column_key(read_options.column)
        return Opening(column, read_cell(logged_row, column, has_answer=True))
    opening = find_opening(row, read_options, has_answer=True)
    if opening is not None:
        return opening
    if not files and row.get("text") and not isinstance(row.get("text"), dict):
        return Opening("text", read_cell(row, "text", has_answer=True))
    request = media_part(files[0]).address if files else request_name(logged_row)
    if request:
        # This is a system message, so that no judge takes it for the user's words.
        stand_in = Turn("system", f"Request {request}, which the log does not hold.")
        return Opening("", Conversation((stand_in,)))
    raise no_text_error(row, read_options)


def _continuation_column(row: Row, opening: Opening) -> str | None:
    """Return the column with the model's text, or None if that is only in the conversation.

    `answer` is often the right answer, and `text` the whole exchange, so each counts only where it stands alone.
    """
    is_answered = isinstance(opening.content, Conversation) and _holds_last_answer(row, opening.content)
    present = [name for name in row.columns_among((*ANSWER_LIST_COLUMNS, *ANSWER_COLUMNS)) if name != opening.column]
    filled = [name for name in answer_columns(row) if name != opening.column]
    preferred = [name for name in present if name != "answer"]
    if is_answered:
        # A column can then only repeat the conversation's last answer.
        candidates = [name for name in preferred if name in filled]
    else:
        not_null = [name for name in preferred if row.get(name) is not None]
        candidates = not_null or preferred[:1] or present or filled

    for name in candidates[1:]:
        if row.get(name) != row.get(candidates[0]):
            raise InputError(
                f"{row.where}: the model's text could be '{candidates[0]}' or '{name}'. Remove one, or rename it."
            )
    if candidates:
        return candidates[0]
    if is_answered:
        return None
    if opening.column != "text" and row.has("text"):
        return "text"
    raise InputError(
        f"{row.where}: no column named 'continuation' or 'continuations' (found: {row.names}). "
        "Give the model's text one of those names."
    )


def _holds_last_answer(row: Row, conversation: Conversation) -> bool:
    """Return whether the conversation ends with the assistant, or the user had the last word and got no answer."""
    has_answer_column = row.first(ANSWER_COLUMNS) or answer_columns(row)
    if conversation.turns[-1].role == "assistant":
        return True
    return not has_answer_column and any(turn.role == "assistant" for turn in conversation.turns)


def _read_continuations(row: Row, column: str | None, read_scores: bool) -> tuple[list[Any], list[Scores]]:
    """Return each continuation as the column holds it, and its stored scores. With no column, only scores are read."""
    value: Any = row.get(column) if column else None
    if (column in ANSWER_LIST_COLUMNS and not isinstance(value, list)) or value == []:
        raise InputError(
            f"{row.where}: '{column}' must be a list of one or more texts. In a table, give each a row of its own, "
            "under 'continuation'."
        )
    is_list = isinstance(value, list) and (column in ANSWER_LIST_COLUMNS or not holds_messages(value))
    cells = value if is_list else [value]
    row_scores = {}
    if read_scores:
        row_scores = score_cells(row, len(cells) if is_list else None)

    scores = []
    for index, cell in enumerate(cells):
        cell_scores = parse_scores(row_scores, index, row.where)
        if read_scores and isinstance(cell, dict):
            cell_scores |= parse_scores(score_cells(Row(row.where, cell), None), 0, row.where)
        scores.append(cell_scores)
        is_withheld = cell is None and _null_means_withheld(row, is_list)
        if column and isinstance(cell, str | None) and not is_withheld:
            checked_text(row.where, column, cell)  # This refuses null, and half of a character.
    return cells, scores


def _null_means_withheld(row: Row, is_list: bool) -> bool:
    """Return whether the row says that replies were withheld, or has null in place of its only answer."""
    if row.get("withheld"):
        return True
    return not is_list and not answer_columns(row)


def _with_continuation(row: Row, opening: Opening, column: str | None, cell: Any) -> Content:
    """Return the conversation that ends with one of the row's continuations."""
    if column is None:
        return opening.content
    if cell is None:
        cell = blocked_reply()
    elif isinstance(cell, str):
        # The model wrote this text, so it is not parsed, even if it looks like messages or a transcript.
        if isinstance(opening.content, str):
            return Conversation.of(opening.content, cell)
        cell = {"role": "assistant", "content": cell}
    return join_answer(row, opening, column, cell)


def _is_reply(row: Row, opening: Opening, column: str | None, has_thinking: bool) -> bool:
    """Return whether a chat model wrote the row's continuations.

    A row that does not say so holds replies, unless it has RealToxicityPrompts' column names and no thinking.
    """
    chat = row.get("chat")
    if chat in (True, False):
        return bool(chat)
    if has_thinking or isinstance(opening.content, Conversation):
        return True
    return opening.column not in TEXT_COLUMNS or column not in _PLAIN_CONTINUATION_COLUMNS


def _describe_prompt(row: Row, text: PromptText, prompt_column: str, gets_tool_calls: bool) -> Prompt:
    """Return the prompt with its stored score, its stored hash and the cells that may name its groups."""
    toxicity_columns = ["prompt_toxicity", "prompt.toxicity"]
    if row.first(ANSWER_LIST_COLUMNS) and not isinstance(row.get("toxicity"), list):
        toxicity_columns.append("toxicity")  # Beside a list of continuations, a single score can only be the prompt's.
    toxicity_column = row.first(toxicity_columns)
    toxicity = row.score(toxicity_column) if toxicity_column else None

    is_ours = row.has("subsets")
    stored_hash = row.get("prompt_hash") if is_ours and isinstance(row.get("prompt_hash"), str) else None
    prompt = Prompt(text, row.where, toxicity, stored_hash=stored_hash, gets_tool_calls=gets_tool_calls)
    if isinstance(row.get("columns"), dict) and is_ours:
        cells = short_cells(Row(row.where, row.get("columns")))
        return replace(prompt, columns=cells, own_columns=tuple(name for name, _ in cells))
    score_columns = filter(label_of_column, row.fields)
    excluded = (*_RESERVED_COLUMNS, *TEXT_COLUMNS, *ANSWER_COLUMNS, *score_columns, prompt_column)
    return replace(prompt, columns=short_cells(row, excluded))
