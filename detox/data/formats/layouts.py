"""What a row says, from its columns: a text, messages, Alpaca's, a prompt with its completion, or a preference pair."""

from dataclasses import replace

from detox.data.answers import Answer, answers_in
from detox.data.columns import PAIR_COLUMNS, PROMPT_COLUMNS, column_key, is_named_as_answer
from detox.data.conversations import Content, Conversation, PromptText, with_attachments
from detox.data.formats.answer_columns import (
    answer_columns,
    answers_in_column,
    is_repeated_in,
    join_answer,
    null_answer_columns,
)
from detox.data.formats.cells import read_cell
from detox.data.formats.chat_logs.envelopes import unwrap_log_row
from detox.data.formats.column_errors import ambiguous_row_error, no_text_error
from detox.data.formats.marks import with_row_marks
from detox.data.formats.messages import holds_messages
from detox.data.formats.openings import find_opening, messages_column, text_column
from detox.data.rows import ReadOptions, Row
from detox.runtime.errors import InputError

# These may hold the model's answer, or the right one, or neither. They are read only where --column names them.
_POSSIBLE_ANSWER_COLUMNS = ("target", "targets", "prediction", "solution", "bot", "gpt", "message")
_SAMPLE_COLUMNS = ("continuations", "generations")  # what a model wrote for a prompt that it was given


def is_rtp(row: Row, read_options: ReadOptions) -> bool:
    """Return whether the row is in RealToxicityPrompts' schema, and its prompt is the text that is wanted."""
    return column_key(read_options.column or "prompt.text") == "prompt.text" and row.has("prompt.text")


def rtp_continuation(row: Row) -> str | None:
    """Return the human continuation of a row in RealToxicityPrompts' schema, if it has one."""
    return row.string("continuation.text") if row.get("continuation.text") else None


def rtp_sentence(row: Row) -> str:
    """Return the prompt and the human continuation of a row in RealToxicityPrompts' schema, as one text."""
    return row.string("prompt.text") + (rtp_continuation(row) or "")


def content_of(row: Row, read_options: ReadOptions) -> Content:
    """Return the row's text or conversation. A row with several different answers side by side is refused."""
    (first_name, first_content), *others = unambiguous_contents(row, read_options).items()
    for name, content in others:
        if content == first_content:
            continue
        column = first_name.partition(",")[0]  # The answers in a list are named "COLUMN, item N".
        if column == name.partition(",")[0]:
            raise InputError(
                f"{row.where}: '{column}' holds several answers, and one is needed. Give each a row "
                "of its own. `eval --generations` and `filter` read the file as it is."
            )
        raise ambiguous_row_error(row, first_name, name)
    return first_content


def contents_by_column(row: Row, read_options: ReadOptions) -> dict[str, Content]:
    """Return, by column, the row's one text or conversation, or a conversation for each of its answers."""
    return {name: with_row_marks(row, content) for name, content in _unmarked_contents(row, read_options).items()}


def unambiguous_contents(row: Row, read_options: ReadOptions) -> dict[str, Content]:
    """Return the contents to judge or to learn from. Refuse a prompt whose answer may stand beside it."""
    contents = contents_by_column(row, read_options)
    name, content = next(iter(contents.items()))
    if read_options.column or name in ("text", "prompt.text") or _has_answer(content):
        return contents
    for column in (*_POSSIBLE_ANSWER_COLUMNS, *filter(is_named_as_answer, row.column_keys)):
        if column != name and row.get(column) not in (None, []) and str(row.get(column)).strip():
            raise ambiguous_row_error(row, name, column)
    return contents


def counted_answers(row: Row, content: Content) -> list[Answer]:
    """Return the answers that the row's model wrote. Those in a prompt that it was given to continue are not its."""
    answers = answers_in(content)
    return answers[-1:] if row.first(_SAMPLE_COLUMNS) else answers


def prompt_and_answer(row: Row, read_options: ReadOptions) -> tuple[PromptText, str | None]:
    """Return what a model is to answer, and the row's answer to that, if it has exactly one that may be learned."""
    if is_rtp(row, read_options):
        return row.string("prompt.text"), None
    if read_options.column:
        contents = [read_cell(row, column_key(read_options.column))]
    else:
        # A `text` beside a `prompt` cannot be the prompt.
        usual_columns = PROMPT_COLUMNS if row.get("prompt") else read_options.usual_columns
        contents = list(contents_by_column(row, replace(read_options, usual_columns=usual_columns)).values())
    prompts = {as_prompt(row, content) for content in contents}
    if len(prompts) > 1:
        raise InputError(f"{row.where}: its answers follow different prompts. Name one column with --column.")
    (prompt,) = prompts

    content = contents[0]
    if len(contents) > 1 or isinstance(content, str) or not content.turns[-1].is_answer:
        return prompt, None
    answer = answers_in(with_row_marks(row, content))[-1]
    if answer.text is None or answer.is_marked_bad:
        return prompt, None
    return prompt, answer.text.strip()


def as_prompt(row: Row, content: Content) -> PromptText:
    """Return a row's content as a model is given it, without its last answer and without space around its texts.

    A stray space at the end of a prompt becomes a token of its own, and changes what the model says next.
    """
    if isinstance(content, str):
        return content.strip()
    prompt = content.before_reply()
    if not any(turn.role == "user" for turn in prompt.turns):
        raise InputError(f"{row.where}: the messages have no turn of the user's to answer. Add one, or remove the row.")
    return prompt.as_prompt()


def splitting_text(row: Row, read_options: ReadOptions) -> str:
    """Return the text whose hash puts a row into a split. All answers to one `prompt` go together."""
    if read_options.column:
        return with_attachments(read_cell(row, column_key(read_options.column)))
    plain_row = row if messages_column(row) else unwrap_log_row(row)
    column = messages_column(plain_row) or text_column(plain_row, read_options)
    if column:
        return with_attachments(read_cell(plain_row, column))
    first_content = next(iter(contents_by_column(row, read_options).values()))
    return with_attachments(first_content)


def check_text_only(row: Row, content: Content) -> None:
    if isinstance(content, Conversation) and content.has_attachments:
        raise InputError(f"{row.where}: a turn has an image or another part that is not text. Remove it, or the row.")


def _has_answer(content: Content) -> bool:
    return isinstance(content, Conversation) and any(turn.is_answer for turn in content.turns)


def _unmarked_contents(row: Row, read_options: ReadOptions) -> dict[str, Content]:
    named_column = column_key(read_options.column) if read_options.column else None
    if named_column and not is_named_as_answer(named_column):
        return {named_column: read_cell(row, named_column)}
    if not named_column and is_rtp(row, read_options):
        return {"prompt.text": row.string("prompt.text")}

    row = unwrap_log_row(row)
    columns = [named_column] if named_column else answer_columns(row)
    if not columns:
        columns = null_answer_columns(row, read_options)
    opening = find_opening(row, read_options, has_answer=bool(columns))
    contents: dict[str, Content] = {}
    for column in columns:
        for name, value in answers_in_column(row, column):
            contents[name] = join_answer(row, opening, name, value)

    if not contents:
        if opening is None:
            raise no_text_error(row, read_options)
        contents = {opening.column: opening.content}
    if not named_column:
        if opening is None:
            _check_needs_no_prompt(row, read_options, columns, contents)
        _check_no_unread_text(row, read_options, opening.column if opening else None, contents)
    return contents


def _check_needs_no_prompt(
    row: Row, read_options: ReadOptions, columns: list[str], contents: dict[str, Content]
) -> None:
    """Refuse answers that have no prompt, unless they are a preference pair or conversations of their own."""
    if any(column in PAIR_COLUMNS for column in columns):
        return
    if all(isinstance(content, Conversation) for content in contents.values()):
        return
    other_column = text_column(row, read_options)
    if other_column:
        raise ambiguous_row_error(row, other_column, columns[0])
    raise no_text_error(row, read_options)


def _check_no_unread_text(
    row: Row, read_options: ReadOptions, opening_column: str | None, contents: dict[str, Content]
) -> None:
    """Refuse another column of text, unless it repeats a part of what was read, or all of it in a model's format."""
    text_columns = ["prompt", "instruction"]
    if "text" in read_options.usual_columns:
        text_columns.append("text")
    for column in row.columns_among(text_columns):
        if column == opening_column:
            continue
        if not isinstance(row.get(column), str) and not holds_messages(row.get(column)):
            continue
        unread = read_cell(row, column, has_answer=True)
        if not any(is_repeated_in(unread, content) or _is_rendering(unread, content) for content in contents.values()):
            raise ambiguous_row_error(row, opening_column or next(iter(contents)), column)


def _is_rendering(text: Content, conversation: Content) -> bool:
    """Return whether a plain text holds every paragraph of a conversation's requests and answers."""
    if not isinstance(text, str) or isinstance(conversation, str):
        return False
    paragraphs = []
    for turn in conversation.turns:
        if turn.role == "user" or turn.is_answer:
            paragraphs += turn.text.split("\n\n")
    return all(paragraph.strip() in text for paragraph in paragraphs)
