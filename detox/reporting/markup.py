"""Tables for a terminal and in Markdown. Whatever a cell holds stays text."""

import re
from collections.abc import Sequence

from detox.runtime.console import printable

_LEADING = re.compile(r"\A {0,2}")


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@#]|(?<=\w):(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text))


def markdown_table(table: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    head, *body = table
    return "\n".join(f"| {' | '.join(map(escaped, cells))} |" for cells in (head, ["---"] * len(head), *body))


def text_table(table: Sequence[Sequence[str] | str], indent: str = "", ruled: bool = True) -> str:
    """The first row is the heading. A plain string is a title between the rows. A cell keeps its leading spaces."""
    rows = [
        row if isinstance(row, str) else [_LEADING.findall(cell)[0] + one_line(cell) for cell in row] for row in table
    ]
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if not isinstance(row, str)), strict=True)]
    head, *body = (
        one_line(row) if isinstance(row, str) else (indent + "  ".join(map(str.ljust, row, widths))).rstrip()
        for row in rows
    )
    rule = "-" * (len(indent) + sum(widths) + 2 * len(widths) - 2)
    return "\n".join([head, rule, *body, rule] if ruled else [head, *body])
