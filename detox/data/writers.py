"""Write rows as they come, with every column, in the format that they were read from or as JSON Lines."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detox.data.files import FORMATS, open_file, suffix
from detox.data.rows import Reading
from detox.data.sources import is_on_hub
from detox.runtime.console import printable
from detox.runtime.errors import InputError
from detox.runtime.files import check_new_file, new_file

Rows = Sequence[dict[str, Any]]
_LINES, _TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
_BREAK = re.compile("[\t\r\n]")
# Also after a semicolon, since a spreadsheet that expects those starts a new cell there, even inside quotation marks.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def as_cell(text: str) -> str:
    """On one line, and with an apostrophe wherever a spreadsheet would see a formula."""
    return _FORMULA.sub("'", " ".join(printable(text).split()))


def check_output(path: Path, source: str = "-", reading: Reading | None = None, more_columns: bool = False) -> None:
    """Refuse a file that exists, or whose format could not hold the source's rows."""
    is_file = not is_on_hub(source) and not Path(source).expanduser().is_dir()
    form = ((reading and reading.format) or FORMATS.get(suffix(source))) if is_file else None
    own = {"csv": _TABLES, "tsv": _TABLES, "json": [".json"], "parquet": [".parquet"], "lines": [".txt"]}.get(
        form or ""
    )
    allowed = [_LINES[0], *(own if own and not (more_columns and form == "lines") else ())]
    if suffix(path) not in (*allowed, *_LINES) or path.name.lower().endswith(".parquet.gz"):
        raise InputError(f"Cannot write these rows as {path.name or path}. End its name with {' or '.join(allowed)}.")
    check_new_file(path)


def _write_cells(file: Any, cells: list[str], kind: str) -> None:
    # Most readers of TSV know no quoting, so a quotation mark inside a cell is left bare.
    if kind == ".tsv" and not any(cell.startswith('"') or _BREAK.search(cell) for cell in cells):
        print(*cells, sep="\t", file=file)
    else:
        # Unquoted, a space after a separator would be read back as a comma of the text before it.
        unclear = any("\r" in cell or cell.startswith(" ") for cell in cells)
        quoting: Any = csv.QUOTE_ALL if unclear else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter="\t" if kind == ".tsv" else ",", lineterminator="\n", quoting=quoting).writerow(
            cells
        )


@contextmanager
def row_writer(path: Path, source: str = "-", added: str | None = None) -> Iterator[Callable[[Rows], None]]:
    """Yield `write(rows)`. The file appears only if the block ends well. `added` is a text column not in `source`."""
    kind = suffix(path)
    with new_file(path) as scratch:
        if kind == ".parquet":
            import pyarrow as pa
            from pyarrow.parquet import ParquetWriter, read_schema

            with open_file(source) as original:
                schema = read_schema(original)
            if added and added not in schema.names:
                schema = schema.append(pa.field(added, pa.string())).remove_metadata()
            with ParquetWriter(scratch, schema) as writer:
                yield lambda rows: writer.write_table(pa.Table.from_pylist(list(rows), schema))
            return
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(scratch, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
            written = 0

            def write(rows: Rows) -> None:
                nonlocal written
                for row in rows:
                    if kind in _TABLES:
                        if not written:
                            _write_cells(file, [name.strip() for name in row], kind)
                        _write_cells(file, list(row.values()), kind)
                    elif kind == ".txt":
                        print(*row.values(), file=file)
                    else:
                        before = "" if kind != ".json" else "," if written else "["
                        print(before + json.dumps(row, ensure_ascii=False, default=str), file=file)
                    written += 1

            yield write
            if kind == ".json":
                print("]" if written else "[]", file=file)
