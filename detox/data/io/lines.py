"""A file or a stream as numbered lines of UTF-8 text."""

import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detox.data.io.compression import compression_of, open_compressed
from detox.data.rows import ReadOptions
from detox.runtime.errors import InputError, first_line_of

Line = tuple[int, str]  # its number, from 1, and its text

MAX_LINE = 50_000_000  # characters, in a line or in a JSON document
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # A byte that is not UTF-8 decodes as one of these surrogates.


def suffix(path: str | Path) -> str:
    """Return the ending that names a file's format, in lower case. That of `a.JSONL.gz` is `.jsonl`."""
    uncompressed_name = Path(path).name.lower().removesuffix(compression_of(path))
    return Path(uncompressed_name).suffix


def is_stream(path: str) -> bool:
    """Return whether a path can be read only once."""
    file = Path(path).expanduser()
    return path == "-" or file.is_fifo() or file.is_char_device()


def open_file(path: str) -> Any:
    """Open a file for reading its bytes, which are decompressed if its ending says so."""
    return open_compressed(Path(path).expanduser(), "rb", compression_of(path))


def read_whole(path: str) -> str:
    """Return all the text of a UTF-8 file, compressed or not, or of standard input for `-`."""
    text = "".join(line for _, line in _numbered_lines(path, newline=None, errors="surrogateescape"))
    if _NOT_TEXT.search(text):
        raise _not_utf8_error(path)
    return text


def text_lines(path: str, read_options: ReadOptions, line_errors: list[InputError]) -> Iterator[Line]:
    """Yield the lines with their own endings. For a line that is not text, an error is appended to `line_errors`.

    If that is the first line, the whole file is refused.
    """
    errors = "replace" if read_options.decoding_errors == "replace" else "surrogateescape"
    for number, line in _numbered_lines(path, newline="", errors=errors):
        if not _NOT_TEXT.search(line):
            yield number, line
            continue
        can_be_skipped = "\0" not in line and (read_options.skip_bad_rows or is_stream(path))
        if number == 1 and not can_be_skipped:
            raise _not_utf8_error(path)
        line_errors.append(_not_utf8_error(f"{path}, line {number}"))


def _numbered_lines(path: str, newline: str | None, errors: str) -> Iterator[Line]:
    try:
        binary = sys.stdin.buffer if path == "-" else open_file(path)
        with io.TextIOWrapper(binary, "utf-8-sig", errors, newline) as file:
            number = 0
            while line := file.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE:,} characters. Put one row on each line.")
                yield number, line
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {first_line_of(error)}. Check that it is a whole, readable file."
        ) from None


def _not_utf8_error(where: str) -> InputError:
    return InputError(f"{where} is not UTF-8 text. Save it again as UTF-8.")
