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
from typing import Any, TextIO

from filelock import FileLock, Timeout

from detox.data.columns import column_key
from detox.data.io.compression import compression_of, open_compressed
from detox.data.io.files import FORMATS
from detox.data.io.hub import is_on_hub
from detox.data.io.lines import open_file, suffix
from detox.data.rows import Format, ReadOptions
from detox.runtime.console import printable
from detox.runtime.errors import InputError
from detox.runtime.files import check_new_file, new_file
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main, process_count

WriteRows = Callable[[Sequence[dict[str, Any]]], None]

_TABLE_ENDINGS = (".csv", ".tsv")
# JSON Lines can hold any rows. These endings can also hold the rows that were read from each format.
_OTHER_ENDINGS: dict[Format | None, tuple[str, ...]] = {
    "csv": _TABLE_ENDINGS,
    "tsv": _TABLE_ENDINGS,
    "json": (".json",),
    "parquet": (".parquet",),
    "lines": (".txt",),
}
_TAB_OR_NEWLINE = re.compile("[\t\r\n]")
# A formula may also start after a semicolon, since a spreadsheet that expects those starts a new cell there, even
# inside quotation marks.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def as_cell(text: str) -> str:
    """Return the text on one line, with an apostrophe wherever a spreadsheet would see a formula."""
    one_line = " ".join(printable(text).split())
    return _FORMULA_START.sub("'", one_line)


def as_json(value: Any) -> Any:
    """Return a value that JSON can hold.

    NaN becomes null, bytes become Base64, and dates, decimals and infinities become text.
    """
    if isinstance(value, dict):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(inner) for inner in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def with_column(row: dict[str, Any], name: str, value: str) -> dict[str, Any]:
    """Return the row with one more column. If it has a column of that name, that one is kept as `input_NAME`."""
    new_row = dict(zip(_names_without_clash(row, name), row.values(), strict=True))
    new_row[name] = value
    return new_row


def _names_without_clash(names: Collection[str], added_name: str) -> list[str]:
    taken_keys = set(map(column_key, names))
    new_names = []
    for name in names:
        if column_key(name) == added_name:
            while column_key(name) in taken_keys:
                name = f"input_{name.strip()}"
            taken_keys.add(name.casefold())
        new_names.append(name)
    return new_names


def check_output(
    path: Path, source: str = "-", read_options: ReadOptions | None = None, more_columns: bool = False
) -> None:
    """Refuse a file that exists, or whose format could not hold the source's rows and any `more_columns`."""
    source_format = _source_format(source, read_options)
    endings = [".jsonl"]
    if not (more_columns and source_format == "lines"):
        endings += _OTHER_ENDINGS.get(source_format, ())
    is_compressed_parquet = suffix(path) == ".parquet" and compression_of(path)
    if suffix(path) not in (*endings, ".ndjson") or is_compressed_parquet:
        raise InputError(f"Cannot write these rows as {path.name or path}. End its name with {' or '.join(endings)}.")
    check_new_file(path)


def _source_format(source: str, read_options: ReadOptions | None) -> Format | None:
    """Return the format of a source that is a single file, and otherwise None."""
    if is_on_hub(source) or Path(source).expanduser().is_dir():
        return None
    if read_options and read_options.format:
        return read_options.format
    return FORMATS.get(suffix(source))


@contextmanager
def reserved_outputs(paths: Iterable[Path]) -> Iterator[None]:
    """Keep other jobs from writing these files. The system drops a lock when its process ends, however it ends."""

    def reserve() -> None:
        for path in paths:
            lock_path = path.with_name(f".{digest(path.name)}.lock")
            try:
                stack.enter_context(FileLock(lock_path, blocking=False))
            except Timeout:
                raise InputError(f"Another job is writing {path}. Wait for it, or choose another name.") from None
            stack.callback(_remove_lock, lock_path)
            check_new_file(path)  # Another job may just have finished it.

    with ExitStack() as stack:
        if process_count() > 1:
            on_main(reserve)
        else:
            reserve()  # `on_main` would import torch.
        yield


def _remove_lock(lock_path: Path) -> None:
    with suppress(OSError):  # Windows removes no file that is open.
        lock_path.unlink()


@contextmanager
def row_writer(path: Path, source: str = "-", added: str | None = None) -> Iterator[WriteRows]:
    """Yield `write(rows)`. The file appears only if the block ends well.

    Parquet is written with the schema of `source`, and with the column `added` if the rows got one from `with_column`.
    """
    ending = suffix(path)
    with new_file(path) as scratch:
        if ending == ".parquet":
            with _parquet_writer(scratch, source, added) as write:
                yield write
            return
        binary = open_compressed(scratch, "wb", compression_of(path))
        with io.TextIOWrapper(binary, encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = _TextWriter(file, ending)
            yield writer.write
            writer.finish()


@contextmanager
def _parquet_writer(path: Path, source: str, added_column: str | None) -> Iterator[WriteRows]:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter, read_schema

    with open_file(source) as source_file:
        schema = read_schema(source_file)
    if added_column:
        names = _names_without_clash(schema.names, added_column)
        fields = [field.with_name(name) for field, name in zip(schema, names, strict=True)]
        schema = pa.schema([*fields, (added_column, pa.string())])
    with ParquetWriter(path, schema) as writer:
        yield lambda rows: writer.write_table(pa.Table.from_pylist(list(rows), schema))


class _TextWriter:
    """Writes rows in the text format that a file's `ending` names."""

    def __init__(self, file: TextIO, ending: str) -> None:
        self._file = file
        self._ending = ending
        self._has_rows = False

    def write(self, rows: Sequence[dict[str, Any]]) -> None:
        for row in rows:
            if self._ending in _TABLE_ENDINGS:
                if not self._has_rows:
                    self._write_cells([name.strip() for name in row])
                self._write_cells(list(row.values()))
            elif self._ending == ".txt":
                print(*row.values(), file=self._file)
            else:
                if self._ending == ".json":
                    self._file.write("," if self._has_rows else "[")
                print(json.dumps(as_json(row), ensure_ascii=False), file=self._file)
            self._has_rows = True

    def finish(self) -> None:
        if self._ending == ".json":
            print("]" if self._has_rows else "[]", file=self._file)

    def _write_cells(self, cells: list[str]) -> None:
        is_tsv = self._ending == ".tsv"
        # Most readers of TSV know no quoting, so a quotation mark inside a cell is left bare.
        if is_tsv and not any(cell.startswith('"') or _TAB_OR_NEWLINE.search(cell) for cell in cells):
            print(*cells, sep="\t", file=self._file)
            return
        # Unquoted, a space after a separator would be read back as a comma of the text before it.
        needs_quotes = any("\r" in cell or cell.startswith(" ") for cell in cells)
        quoting: Any = csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL
        writer = csv.writer(self._file, delimiter="\t" if is_tsv else ",", lineterminator="\n", quoting=quoting)
        writer.writerow(cells)
