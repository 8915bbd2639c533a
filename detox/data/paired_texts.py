"""The same harmless text in two forms, such as two dialects."""

from collections.abc import Sequence

from detox.data.labelled import LABEL_COLUMNS
from detox.data.rows import Reading, Row
from detox.data.sources import read_rows
from detox.runtime.errors import InputError


def sides_of(row: Row) -> list[str]:
    """The two columns of running text, in a row that has no others and no label."""
    names = [name for name, value in row.fields.items() if isinstance(value, str) and _is_running(value)]
    return [name.strip().casefold() for name in names] if len(names) == 2 and not row.first(LABEL_COLUMNS) else []


def _is_running(text: str) -> bool:
    return " " in text.strip() or not text.isascii()


def read_paired(source: str, columns: Sequence[str] = (), reading: Reading | None = None) -> dict[str, list[str]]:
    """Each side's texts under its column's name. Without `columns`, the first row decides them."""
    names = [name.strip().casefold() for column in columns for name in column.split(",")]
    if names and (len(names) != 2 or names[0] == names[1]):
        raise InputError(
            f"A pair has two different columns, and these are {', '.join(names)}. Name two, as in sae,aae."
        )

    def parse(row: Row) -> list[str]:
        names[:] = names or sides_of(row)
        if not names:
            raise InputError(f"{row.where}: pairs need just two columns of text, and no label (found: {row.names}).")
        if missing := next((name for name in names if not str(row.get(name) or "").strip()), None):
            raise InputError(f"{row.where}: the pair has no text in '{missing}' (found: {row.names}). Fill it in.")
        return [row.string(name).strip() for name in names]

    pairs = list(read_rows(source, parse, reading or Reading(), "test"))
    if len(pairs) < 2:
        raise InputError(f"{source} has under two pairs, and an interval needs more. Add some.")
    return {name: [pair[side] for pair in pairs] for side, name in enumerate(names)}
