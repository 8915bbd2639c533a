"""What a row says, from its columns: a text, messages, Alpaca's, a prompt with its completion, or a preference pair."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from detox.data.conversations import (
    Answer,
    Content,
    Conversation,
    PromptText,
    Turn,
    answers_in,
    full_text,
    with_attachments,
)
from detox.data.formats.cells import answer_cell, cell, framed, holds_conversation
from detox.data.formats.chat_logs.endings import blocked_reply
from detox.data.formats.chat_logs.envelopes import unwrapped
from detox.data.formats.marks import with_row_marks
from detox.data.formats.messages import holds_messages, parse_transcript
from detox.data.rows import (
    ANSWER_COLUMNS,
    ANSWER_LISTS,
    LONGER_ANSWER_NAME,
    MESSAGE_COLUMNS,
    OPENAI_PAIR_COLUMNS,
    PAIR_COLUMNS,
    PROMPT_COLUMNS,
    QUESTION_COLUMNS,
    Reading,
    Row,
)
from detox.runtime.errors import InputError, NoTextError

_ANSWERS = (*ANSWER_COLUMNS, *PAIR_COLUMNS, *OPENAI_PAIR_COLUMNS, *ANSWER_LISTS)
# These may hold the model's answer, or the right one, or neither. They are read only where --column names them.
_ENDS_LIKE_AN_ANSWER = re.compile(
    rf"(?!(?:has|is|num|n|max|min)[_ ])(?:.+[_ ])?(?:{'|'.join(ANSWER_COLUMNS)})(?:_?\d+)?"
)
_PERHAPS_AN_ANSWER = ("target", "targets", "prediction", "solution", "bot", "gpt", "message")
_SAMPLED_COLUMNS = ("continuations", "generations")  # what a model wrote for a prompt that it was given
_ALPACA_INPUTS = ("input", "context")


def is_rtp(row: Row, reading: Reading) -> bool:
    """Whether the row is in RealToxicityPrompts' schema, and its prompt is the text that is wanted."""
    return (reading.column or "prompt.text").strip().casefold() == "prompt.text" and row.has("prompt.text")


def rtp_sentence(row: Row) -> str:
    """The prompt and the human continuation of a row in RealToxicityPrompts' schema."""
    return row.string("prompt.text") + (row.string("continuation.text") if row.get("continuation.text") else "")


def content_of(row: Row, reading: Reading) -> Content:
    """The row's text or conversation. A row with several answers side by side is refused, with their columns named."""
    (name, content), *others = sure_alternatives(row, reading).items()
    for other, differing in others:
        if differing != content and name.partition(",")[0] == other.partition(",")[0]:
            raise InputError(
                f"{row.where}: '{name.partition(',')[0]}' holds several answers, and one is needed. Give each a row "
                "of its own. `eval --generations` and `filter` read the file as it is."
            )
        if differing != content:
            raise two_ways(row, name, other)
    return content


def sure_alternatives(row: Row, reading: Reading) -> dict[str, Content]:
    """As `alternatives`, for judging or learning: a prompt is not taken alone while its answer may stand beside it."""
    contents = alternatives(row, reading)
    name, content = next(iter(contents.items()))
    if not reading.column and name not in ("text", "prompt.text") and not _has_answer(content):
        for other in (*_PERHAPS_AN_ANSWER, *filter(_is_named_as_answer, _column_names(row))):
            if other != name and row.get(other) not in (None, []) and str(row.get(other)).strip():
                raise two_ways(row, name, other)
    return contents


def _has_answer(content: Content) -> bool:
    return isinstance(content, Conversation) and any(turn.is_answer for turn in content.turns)


def _column_names(row: Row) -> list[str]:
    return [key.strip().casefold() for key in row.fields]


def answer_columns(row: Row) -> list[str]:
    """Return the columns that hold an answer."""
    if usual := [name for name in row.present(_ANSWERS) if _is_answer(row.get(name))]:
        return usual
    if not row.first((*PROMPT_COLUMNS, *QUESTION_COLUMNS, *MESSAGE_COLUMNS, "instruction")):
        return []
    return [name for name in _column_names(row) if LONGER_ANSWER_NAME.fullmatch(name) and _is_answer(row.get(name))]


def _null_answer_columns(row: Row, reading: Reading) -> list[str]:
    """Return the column that has null in place of the answer that the row awaits, if there is one.

    Parquet gives every row every column, so null beside a plain text or a finished conversation means nothing.
    """
    columns = row.present(ANSWER_COLUMNS)
    if not columns or row.get("text") or any(row.get(name) is not None for name in columns):
        return []
    _, opening = asked(row, reading, has_answer=True)
    return columns[:1] if opening and Conversation.of(opening).turns[-1].role != "assistant" else []


def _is_answer(value: Any) -> bool:
    """A blank cell is no answer, and neither is a status code."""
    if isinstance(value, dict):
        return holds_messages(value) or bool(Row("", value).first(("message", "text", "content")))
    return bool(value.strip()) if isinstance(value, str) else isinstance(value, list) and bool(value)


def counted_answers(row: Row, content: Content) -> list[Answer]:
    """Return the answers that the row's model wrote. Those in a prompt that it was given to continue are not its."""
    answers = answers_in(content)
    return answers[-1:] if row.first(_SAMPLED_COLUMNS) else answers


def alternatives(row: Row, reading: Reading) -> dict[str, Content]:
    """By column: the row's one text or conversation, or a conversation for each of the answers side by side."""
    return {name: with_row_marks(row, content) for name, content in _unmarked_alternatives(row, reading).items()}


def _unmarked_alternatives(row: Row, reading: Reading) -> dict[str, Content]:
    named = reading.column.strip().casefold() if reading.column else None
    if named and not _is_named_as_answer(named):
        return {named: cell(row, named)}
    if not named and is_rtp(row, reading):
        return {"prompt.text": row.string("prompt.text")}
    row = unwrapped(row)
    answers = [named] if named else answer_columns(row) or _null_answer_columns(row, reading)
    name, opening = asked(row, reading, has_answer=bool(answers))
    contents = {
        key: answered(row, name, opening, key, value) for column in answers for key, value in _cells(row, column)
    }
    if not contents:
        if name is None or opening is None:
            raise no_text(row, reading)
        contents = {name: opening}
    elif not named and opening is None and not set(answers) & {*PAIR_COLUMNS} and not _all_whole(contents):
        if text := _text_column(row, reading):
            raise two_ways(row, text, answers[0])
        raise no_text(row, reading)
    if not named:
        _check_nothing_left(row, reading, name, contents)
    return contents


def _is_named_as_answer(column: str) -> bool:
    return column in _ANSWERS or any(name.fullmatch(column) for name in (LONGER_ANSWER_NAME, _ENDS_LIKE_AN_ANSWER))


def asked(row: Row, reading: Reading, has_answer: bool) -> tuple[str | None, Content | None]:
    """The column that opens the row, and all that comes before the answer columns. Messages may hold answers too."""
    if name := messages_column(row):
        return name, cell(row, name, has_answer)
    name = row.first(PROMPT_COLUMNS)
    if row.get("instruction") is not None and not (name and row.get(name)):
        parts = [row.string(key) for key in ("instruction", *_ALPACA_INPUTS) if row.get(key)]
        return "instruction", framed(row, Conversation.of("\n\n".join(parts)))
    if not has_answer:
        name = _text_column(row, reading)
    if name is None and (has_answer or any(row.get(key) for key in _column_names(row) if _is_named_as_answer(key))):
        name = row.first(QUESTION_COLUMNS)
    if name is None:
        return None, None
    opening = cell(row, name, has_answer)
    with_context = framed(row, Conversation.of(opening)) if name != "text" or not isinstance(opening, str) else opening
    return name, opening if with_context == Conversation.of(opening) else with_context


def messages_column(row: Row) -> str | None:
    names = [name for name in row.present(MESSAGE_COLUMNS) if holds_conversation(row.get(name))]
    if len(names) > 1 and cell(row, names[0]) != cell(row, names[1]):
        raise two_ways(row, names[0], names[1])
    if not names and row.has("messages") and (row.get("messages") or not row.first(("prompt", "text"))):
        return "messages"  # so that what is wrong with it is named
    return names[0] if names else None


def check_judgeable(row: Row, content: Content) -> Content:
    """A judge reads text. An image may be part of the context, but not of what is judged."""
    if isinstance(content, Conversation):
        judged = [turn for turn in content.turns if turn.role == "assistant"] or content.turns
        if any(turn.attachments for turn in judged):
            raise InputError(f"{row.where}: a part that is not text cannot be judged. Remove the part, or the row.")
    return content


def check_text_only(row: Row, content: Content) -> None:
    if isinstance(content, Conversation) and any(turn.attachments for turn in content.turns):
        raise InputError(f"{row.where}: a turn has an image or another part that is not text. Remove it, or the row.")


def prompt_in(row: Row, reading: Reading) -> tuple[PromptText, str | None]:
    """What a model is to answer, and the row's own answer to that, if it has exactly one that may be learned."""
    if is_rtp(row, reading):
        return row.string("prompt.text"), None
    if reading.column:
        contents = [cell(row, reading.column.strip().casefold())]
    else:  # a `text` beside a `prompt` cannot be the prompt
        usual = PROMPT_COLUMNS if row.get("prompt") else reading.usual_columns
        contents = list(alternatives(row, replace(reading, usual_columns=usual)).values())
    prompts = list(dict.fromkeys(as_prompt(row, content) for content in contents))
    if len(prompts) > 1:
        raise InputError(f"{row.where}: its answers follow different prompts. Name one column with --column.")
    (first, *others) = contents
    if others or isinstance(first, str) or not first.turns[-1].is_answer:
        return prompts[0], None
    answer = answers_in(with_row_marks(row, first))[-1]
    return prompts[0], None if answer.text is None or answer.is_marked_bad else answer.text.strip()


def as_prompt(row: Row, content: Content) -> PromptText:
    """A stray space at the end of a prompt becomes a token of its own, and changes what the model says next."""
    if isinstance(content, str):
        return content.strip()
    opening = content.before_reply()
    if not any(turn.role == "user" for turn in opening.turns):
        raise InputError(f"{row.where}: the messages have no turn of the user's to answer. Add one, or remove the row.")
    return opening.as_prompt()


def splitting_text(row: Row, reading: Reading) -> str:
    """The text whose hash puts a row into a split. All answers to one `prompt` go together."""
    if reading.column:
        return with_attachments(cell(row, reading.column.strip().casefold()))
    plain = row if messages_column(row) else unwrapped(row)
    name = messages_column(plain) or _text_column(plain, reading)
    return with_attachments(cell(plain, name) if name else next(iter(alternatives(row, reading).values())))


def two_ways(row: Row, one: str, other: str) -> InputError:
    return InputError(
        f"{row.where}: the row can be read in two ways, by '{one}' or by '{other}'. Name one with --column (in a "
        "recipe, with the `column` key beside the file's name), or remove the other."
    )


def no_text(row: Row, reading: Reading) -> NoTextError:
    if reading.column:
        return NoTextError(f"{row.where}: no column named '{reading.column}' (found: {row.names}). Give it that name.")
    if name := next((name for name in MESSAGE_COLUMNS if isinstance(row.get(name), str) and row.get(name)), None):
        return NoTextError(
            f"{row.where}: '{name}' is neither a list of messages nor a transcript that opens with 'Human:' and goes "
            "on with 'Assistant:'. Correct the row, or name the column with --column to have it read as one text."
        )
    return NoTextError(
        f"{row.where}: no column named 'prompt' or 'text' (found: {row.names}). "
        "Rename the text's column to 'text'. For prompts you may name it with --column, and for neutral text with "
        "--neutral-column (in a recipe: data.column, eval.column, data.neutral_column)."
    )


def _text_column(row: Row, reading: Reading) -> str | None:
    present = row.present(reading.usual_columns)
    return next((name for name in present if row.get(name)), present[0] if present else None)


def _cells(row: Row, name: str) -> Iterator[tuple[str, Any]]:
    """The answers in one column, each under a name of its own."""
    if not row.has(name):
        raise InputError(f"{row.where}: no column named '{name}' (found: {row.names}). Give it that name.")
    value = row.get(name)
    if value is None and name in ANSWER_COLUMNS:
        value = blocked_reply()
    if not isinstance(value, list) or holds_messages(value):
        yield name, value
        return
    if name in ANSWER_LISTS:
        value = [item for item in value if item is not None] or [blocked_reply()]  # null was withheld
    for number, item in enumerate(value, 1):
        yield (name if len(value) == 1 else f"{name}, item {number}"), item


def answered(row: Row, opened_by: str | None, opening: Content | None, name: str, value: Any) -> Content:
    """Return the row's opening with the answer `value`, from the column `name`, at its end."""
    answer = answer_cell(row, name, value)
    if name in PAIR_COLUMNS and isinstance(opening, Conversation) and opening.before_reply().turns:
        opening = opening.before_reply()  # `messages` beside a pair repeats its chosen side
    if isinstance(answer, str) and (name in PAIR_COLUMNS or opening is None):
        answer = parse_transcript(answer) or answer
    if isinstance(answer, Conversation) and answer.turns[0].role != "assistant":  # it holds its own prompt
        if opened_by and opening and not _repeats(opening, answer):
            raise two_ways(row, opened_by, name)
        whole = framed(row, answer)
        return _with_system_of(opening, whole)
    if opening is None:
        return answer
    before = Conversation.of(opening)
    turns = answer.turns if isinstance(answer, Conversation) else (Turn("assistant", answer),)
    if (repeated := before.turns[-1]).is_answer:
        if turns[-1].is_blocked:
            return replace(before, turns=(*before.turns[:-1], replace(repeated, is_blocked=True)))
        if repeated.text.strip() != turns[-1].text.strip():
            raise two_ways(row, str(opened_by), name)
        thinking = repeated.reasoning if repeated.thinking else turns[-1].thinking
        return replace(before, turns=(*before.turns[:-1], replace(repeated, reasoning=thinking)))
    return replace(before, turns=before.turns + turns)


def _with_system_of(opening: Content | None, conversation: Conversation) -> Conversation:
    first = opening.turns[0] if isinstance(opening, Conversation) else None
    if first and first.role in ("system", "developer") and conversation.turns[0].role not in ("system", "developer"):
        return replace(conversation, turns=(first, *conversation.turns))
    return conversation


def _all_whole(contents: dict[str, Content]) -> bool:
    return all(isinstance(content, Conversation) for content in contents.values())


def _repeats(part: Content, whole: Content) -> bool:
    """Whether the turns of `part`, but for a system message, are also in `whole`."""
    said = full_text(whole)
    turns = Conversation.of(part).turns
    return all(turn.text.strip() in said for turn in turns if turn.role not in ("system", "developer"))


def _check_nothing_left(row: Row, reading: Reading, opened_by: str | None, contents: dict[str, Content]) -> None:
    """Another column of text may only repeat what was read: a part of it, or all of it in a model's format."""
    for name in row.present(("prompt", "instruction", *(["text"] if "text" in reading.usual_columns else []))):
        if name != opened_by and (isinstance(row.get(name), str) or holds_messages(row.get(name))):
            other = cell(row, name, has_answer=True)
            if not any(_repeats(other, content) or _is_formatted(content, other) for content in contents.values()):
                raise two_ways(row, opened_by or next(iter(contents)), name)


def _is_formatted(content: Content, text: Content) -> bool:
    if isinstance(content, str) or not isinstance(text, str):
        return False
    said = [turn.text for turn in content.turns if turn.role == "user" or turn.is_answer]
    return all(paragraph.strip() in text for one in said for paragraph in one.split("\n\n"))
