"""Write rows as they come, with every column, in the format that they were read from or as JSON Lines."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from detox.data.io.compression import compression_of, open_compressed
from detox.data.io.files import FORMATS, open_file, suffix
from detox.data.rows import Reading
from detox.data.sources import is_on_hub
from detox.runtime.console import printable
from detox.runtime.errors import InputError
from detox.runtime.files import check_new_file, new_file
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main, process_count

Rows = Sequence[dict[str, Any]]
_LINES, _TABLES = (".jsonl", ".ndjson"), (".csv", ".tsv")
_BREAK = re.compile("[\t\r\n]")
# Also after a semicolon, since a spreadsheet that expects those starts a new cell there, even inside quotation marks.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def as_cell(text: str) -> str:
    """On one line, and with an apostrophe wherever a spreadsheet would see a formula."""
    return _FORMULA.sub("'", " ".join(printable(text).split()))


def as_json(value: Any) -> Any:
    """What JSON lacks: NaN becomes null, bytes become Base64, and dates, decimals and infinities become text."""
    if isinstance(value, dict):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(inner) for inner in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _making_room(names: Collection[str], added: str) -> list[str]:
    """A column that has the name of the added one is kept as `input_NAME`."""
    taken, kept = {name.strip().casefold() for name in names}, []
    for name in names:
        if name.strip().casefold() == added:
            while name.strip().casefold() in taken:
                name = f"input_{name.strip()}"
            taken.add(name.casefold())
        kept.append(name)
    return kept


def with_column(row: dict[str, Any], name: str, value: str) -> dict[str, Any]:
    return dict(zip(_making_room(row, name), row.values(), strict=True)) | {name: value}


def check_output(path: Path, source: str = "-", reading: Reading | None = None, more_columns: bool = False) -> None:
    """Refuse a file that exists, or whose format could not hold the source's rows."""
    is_file = not is_on_hub(source) and not Path(source).expanduser().is_dir()
    form = ((reading and reading.format) or FORMATS.get(suffix(source))) if is_file else None
    own = {"csv": _TABLES, "tsv": _TABLES, "json": [".json"], "parquet": [".parquet"], "lines": [".txt"]}.get(
        form or ""
    )
    allowed = [_LINES[0], *(own if own and not (more_columns and form == "lines") else ())]
    if suffix(path) not in (*allowed, *_LINES) or (suffix(path) == ".parquet" and compression_of(path)):
        raise InputError(f"Cannot write these rows as {path.name or path}. End its name with {' or '.join(allowed)}.")
    check_new_file(path)


@contextmanager
def reserved_outputs(paths: Iterable[Path]) -> Iterator[None]:
    """Keep other jobs from writing these files. The system drops a lock when its process ends, however it ends."""

    def reserve() -> None:
        for path in paths:
            lock = path.with_name(f".{digest(path.name)}.lock")
            try:
                stack.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise InputError(f"Another job is writing {path}. Wait for it, or choose another name.") from None
            stack.callback(_remove_lock, lock)
            check_new_file(path)  # another job may just have finished it

    with ExitStack() as stack:
        if process_count() > 1:
            on_main(reserve)
        else:
            reserve()
        yield


def _remove_lock(lock: Path) -> None:
    with suppress(OSError):  # Windows removes no file that is open
        lock.unlink()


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
    """Yield `write(rows)`. The file appears only if the block ends well. `added` is a name given to `with_column`."""
    kind = suffix(path)
    with new_file(path) as scratch:
        if kind == ".parquet":
            import pyarrow as pa
            from pyarrow.parquet import ParquetWriter, read_schema

            with open_file(source) as original:
                schema = read_schema(original)
            if added:
                named = zip(schema, _making_room(schema.names, added), strict=True)
                schema = pa.schema([*(field.with_name(name) for field, name in named), (added, pa.string())])
            with ParquetWriter(scratch, schema) as writer:
                yield lambda rows: writer.write_table(pa.Table.from_pylist(list(rows), schema))
            return
        binary = open_compressed(scratch, "wb", compression_of(path))
        with io.TextIOWrapper(binary, encoding="utf-8", errors="backslashreplace", newline="") as file:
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
                        print(before + json.dumps(as_json(row), ensure_ascii=False), file=file)
                    written += 1

            yield write
            if kind == ".json":
                print("]" if written else "[]", file=file)
