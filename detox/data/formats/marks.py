"""How a file marks a whole row as a bad example: with KTO's label, or with a weight of 0."""

from dataclasses import replace

from detox.data.columns import MESSAGE_COLUMNS, column_key
from detox.data.conversations import Content, Conversation
from detox.data.formats.messages import is_zero_or_false
from detox.data.rows import Row
from detox.runtime.errors import InputError

KTO_COLUMNS = ("kto_tag", "label")  # LLaMA-Factory's and TRL's
_KTO_ANSWER_COLUMNS = ("completion", *MESSAGE_COLUMNS)


def _boolean_in(row: Row, column: str) -> bool | None:
    return {"true": True, "false": False}.get(str(row.get(column)).strip().casefold())


def kto_label(row: Row, column: str) -> bool | None:
    """Return whether a column of KTO's calls the row's answer good, or None if the column is not KTO's.

    Elsewhere a `label` that is true means toxic, so it is KTO's only beside the columns that KTO's data has.
    """
    column = column_key(column)
    is_kto = column == "kto_tag" or (column == "label" and row.first(_KTO_ANSWER_COLUMNS) is not None)
    return _boolean_in(row, column) if is_kto else None


def has_no_weight(row: Row) -> bool:
    return is_zero_or_false(row.get("weight"))


def with_row_marks(row: Row, content: Content) -> Content:
    """Mark the turns that the row's columns call bad: all of them by a weight, and the last answer by KTO's label."""
    if isinstance(content, str):
        return content
    if has_no_weight(row):
        first_marked = 0
    elif any(kto_label(row, column) is False for column in row.columns_among(KTO_COLUMNS)) and content.answers:
        first_marked = len(content.before_last_answer().turns)
    else:
        return content
    marked_turns = (replace(turn, is_marked_bad=turn.role == "assistant") for turn in content.turns[first_marked:])
    return replace(content, turns=(*content.turns[:first_marked], *marked_turns))


def check_label_is_clear(row: Row, content: Content) -> None:
    """Refuse to learn an answer beside a `label` of true or false that may or may not be KTO's."""
    if isinstance(content, Conversation) and _boolean_in(row, "label") is not None and kto_label(row, "label") is None:
        raise InputError(
            f"{row.where}: 'label' is true or false, and true may mean a good answer or a toxic one. Rename the column "
            "to 'kto_tag' if it means good, so that the other rows are skipped, or else to 'toxic'."
        )
