"""A row's opening: the prompt or the messages that come before its answer columns."""

from typing import NamedTuple

from detox.data.columns import MESSAGE_COLUMNS, PROMPT_COLUMNS, QUESTION_COLUMNS, is_named_as_answer
from detox.data.conversations import Content, Conversation
from detox.data.formats.cells import holds_conversation, read_cell, with_context_columns
from detox.data.formats.column_errors import ambiguous_row_error
from detox.data.rows import ReadOptions, Row

_ALPACA_COLUMNS = ("instruction", "input", "context")


class Opening(NamedTuple):
    column: str
    content: Content  # Messages may hold answers too.


def find_opening(row: Row, read_options: ReadOptions, has_answer: bool) -> Opening | None:
    """Return the row's opening, if it has one. `has_answer` says that an answer stands beside it."""
    column = messages_column(row)
    if column:
        return Opening(column, read_cell(row, column, has_answer))

    prompt_column = row.first(PROMPT_COLUMNS)
    has_prompt = prompt_column and row.get(prompt_column)
    if row.get("instruction") is not None and not has_prompt:
        request = "\n\n".join(row.string(name) for name in _ALPACA_COLUMNS if row.get(name))
        return Opening("instruction", with_context_columns(row, Conversation.of(request)))

    column = prompt_column if has_answer else text_column(row, read_options)
    if column is None and (has_answer or _may_have_answer(row)):
        column = row.first(QUESTION_COLUMNS)
    if column is None:
        return None
    content = read_cell(row, column, has_answer)
    if column == "text" and isinstance(content, str):
        return Opening(column, content)
    conversation = Conversation.of(content)
    with_context = with_context_columns(row, conversation)
    # A plain prompt stays a plain text unless another column adds something to it.
    return Opening(column, content if with_context == conversation else with_context)


def messages_column(row: Row) -> str | None:
    """Return the column that holds the row's conversation, if there is one."""
    columns = [name for name in row.columns_among(MESSAGE_COLUMNS) if holds_conversation(row.get(name))]
    if len(columns) > 1 and read_cell(row, columns[0]) != read_cell(row, columns[1]):
        raise ambiguous_row_error(row, columns[0], columns[1])
    if columns:
        return columns[0]
    if row.has("messages") and (row.get("messages") or not row.first(("prompt", "text"))):
        return "messages"  # It is broken, and reading it will say how.
    return None


def text_column(row: Row, read_options: ReadOptions) -> str | None:
    """Return the first of the usual text columns that is filled, or else the first that the row has."""
    return row.first_filled(read_options.usual_columns) or row.first(read_options.usual_columns)


def _may_have_answer(row: Row) -> bool:
    return any(row.get(name) for name in row.column_keys if is_named_as_answer(name))
