"""Files that are compressed with gzip or Zstandard, as their endings say."""

import gzip
import io
from pathlib import Path
from typing import Any, Literal

_ENDINGS = (".gz", ".zst", ".zstd")


def compression_of(path: str | Path) -> str:
    """Return the ending that names a file's compression, which is empty if it has none."""
    ending = Path(path).suffix.lower()
    return ending if ending in _ENDINGS else ""


def open_compressed(path: Path, mode: Literal["rb", "wb"], compression: str) -> Any:
    """Open a stream of bytes, which is never held in memory whole."""
    if not compression:
        return path.open(mode)
    if compression == ".gz":
        return gzip.open(path, mode)
    import pyarrow as pa

    if mode == "wb":
        return pa.CompressedOutputStream(path.open(mode), "zstd")
    return io.BufferedReader(pa.CompressedInputStream(path.open(mode), "zstd"))
