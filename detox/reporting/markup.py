"""Tables for a terminal and in Markdown. Whatever a cell holds stays text."""

import re
from collections.abc import Sequence

from detox.runtime.console import printable

_GAP = "  "  # between two columns
# Markdown's own characters, and what would make a link of a bare address.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$@#]|(?<=\w):(?=//)|(?<=www)\.")


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def escaped(text: str) -> str:
    """Return the text on one line, in a form that Markdown shows as it is."""
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def markdown_table(table: Sequence[Sequence[str]]) -> str:
    """Format a table whose first row is the heading."""
    head, *body = table
    rows = [head, ["---"] * len(head), *body]
    return "\n".join(f"| {' | '.join(escaped(cell) for cell in row)} |" for row in rows)


def text_table(table: Sequence[Sequence[str] | str], indent: str = "", ruled: bool = True) -> str:
    """Format a table whose first row is the heading. A plain string is a title between the rows."""
    rows = [row if isinstance(row, str) else [_text_cell(cell) for cell in row] for row in table]
    columns = zip(*(row for row in rows if not isinstance(row, str)), strict=True)
    widths = [max(len(cell) for cell in column) for column in columns]
    lines = []
    for row in rows:
        if isinstance(row, str):
            lines.append(one_line(row))
        else:
            cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
            lines.append((indent + _GAP.join(cells)).rstrip())
    if ruled:
        rule = "-" * (len(indent) + sum(widths) + len(_GAP) * (len(widths) - 1))
        lines = [lines[0], rule, *lines[1:], rule]
    return "\n".join(lines)


def _text_cell(cell: str) -> str:
    """Put a cell on one line, but keep up to two spaces of its indent."""
    indent = min(len(cell) - len(cell.lstrip(" ")), 2)
    return " " * indent + one_line(cell)
