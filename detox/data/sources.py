"""A SOURCE (`rtp`, `starter`, a file or a folder of splits) as rows, split by split."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from detox.data.readers import SUFFIXES, Column, Row, read_lines, read_rows, suffix
from detox.errors import InputError, brief
from detox.storage import digest

T = TypeVar("T")
STARTER = Path(__file__).parent / "starter"
SPLITS = ("train", "validation", "test")
_SPLIT_NAMES = {"val": "validation", "valid": "validation", "dev": "validation"} | {
    name: name for name in (*SPLITS, "challenging")
}


def normalized(text: str) -> str:
    """Texts that differ only in letter case and spacing are one text."""
    return " ".join(text.casefold().split())


def split_of(text: str) -> str:
    """80/10/10 by a hash of the text, so that neither the order of rows nor their number moves one."""
    return {8: "validation", 9: "test"}.get(int(digest(normalized(text)), 16) % 10, "train")


def cut(items: Iterable[T], text: Callable[[T], str]) -> dict[str, list[T]]:
    splits: dict[str, list[T]] = {name: [] for name in SPLITS}
    for item in items:
        splits[split_of(text(item))].append(item)
    return splits


def is_file(source: str) -> bool:
    return source not in ("rtp", "starter") and not Path(source).expanduser().is_dir()


def read_splits(source: str, parse: Callable[[Row], T], column: Column = None) -> dict[str, list[T]]:
    """Parse every row of a source. One with no splits of its own is cut by `split_of`."""
    if source == "rtp" or is_file(source):
        rows = (
            hub_rows("allenai/real-toxicity-prompts", None, "train") if source == "rtp" else read_rows(source, column)
        )
        parsed = cut(((row.text(column), parse(row)) for row in rows), lambda pair: pair[0])
        return {name: [item for _, item in pairs] for name, pairs in parsed.items()}
    files = _split_files(STARTER / "prompts" if source == "starter" else Path(source).expanduser())
    return {name: [parse(row) for row in read_rows(str(path), column)] for name, path in files.items()}


def training_rows(source: str, column: str | None = None) -> Iterator[Row]:
    """Stream a file that is wholly for training, or a folder's `train` file."""
    return _rows_of_split(source, "train", column)


def held_out_rows(source: str, column: Column = None) -> Iterator[Row]:
    """Stream a file that is wholly for measuring, or a folder's `test` file."""
    return _rows_of_split(source, "test", column)


def _rows_of_split(source: str, split: str, column: Column) -> Iterator[Row]:
    if not Path(source).expanduser().is_dir():
        return read_rows(source, column)
    files = {name: [path] for name, path in _split_files(Path(source).expanduser()).items()}
    return read_rows(str(require(files, split, source)[0]), column)


def require(splits: dict[str, list[T]], name: str, source: str) -> list[T]:
    if not splits.get(name):
        raise InputError(
            f"{source} has nothing in its {name} split. Give a folder with a '{name}' file, "
            "or a file large enough to be cut 80/10/10."
        )
    return splits[name]


def _split_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        name = _SPLIT_NAMES.get(path.name.lower().partition(".")[0])
        if name and suffix(path) in SUFFIXES:
            if name in files:
                raise InputError(f"{folder} has two {name} files, {files[name].name} and {path.name}. Remove one.")
            files[name] = path
    if not files:
        raise InputError(f"{folder} has no train, validation or test file. Add them, or name one file instead.")
    return files


def hub_rows(name: str, config: str | None, split: str) -> Iterator[Row]:
    import datasets

    try:
        dataset: Iterable[dict[str, Any]] = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # datasets passes on whatever its HTTP client raised
        raise InputError(
            f"Cannot load the data set {name} from the Hugging Face Hub: {brief(error)}. "
            "Check the connection, or give the path of a local copy in its place."
        ) from None
    return (Row(f"{name}, row {number}", row) for number, row in enumerate(dataset, 1))


def read_text(source: str) -> str:
    """Running text for perplexity: `wikitext2:SPLIT`, `starter:SPLIT`, a text file as it is, or a table's texts."""
    name, _, split = source.partition(":")
    if name in ("wikitext2", "starter"):
        if split not in ("validation", "test"):
            raise InputError(f"Cannot read the text '{source}'. Write {name}:validation or {name}:test.")
        if name == "starter":
            return read_text(str(STARTER / "text" / f"{split}.txt"))
        # The Hub's copy stores the original's blank lines as empty rows.
        return "".join(row.text() or " \n" for row in hub_rows("Salesforce/wikitext", "wikitext-2-raw-v1", split))
    if suffix(source) not in (".txt", ".raw", ".md", ""):
        return "\n\n".join(row.text() for row in read_rows(source))
    text = "".join(read_lines(source))
    if not text.strip():
        raise InputError(f"{source} is empty. Give a file of running text.")
    return text
