"""Text on which perplexity is measured: `wikitext2:SPLIT`, `starter:SPLIT`, a text file, or any source of rows."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from detox.data.conversations import full_text
from detox.data.formats.layouts import content_of
from detox.data.io.hub import hub_rows, is_on_hub
from detox.data.io.lines import read_whole, suffix
from detox.data.rows import ReadOptions, Row
from detox.data.sources import STARTER, check_source_name, read_rows
from detox.runtime.errors import InputError

T = TypeVar("T")

_NAMED_TEXTS = ("wikitext2", "starter")
_RUNNING_TEXT_ENDINGS = (".txt", ".raw", ".md", "")
_MAX_HUB_CHARACTERS = 20_000_000


def read_documents(source: str) -> list[str]:
    """Return a source's documents. Running text is one document, and otherwise each row is one."""
    check_text_name(source)
    name, _, split = source.partition(":")
    if name == "starter":
        return read_documents(str(STARTER / "text" / f"{split}.txt"))
    if name == "wikitext2":
        # The Hub's copy stores the original's blank lines as empty rows.
        rows = hub_rows("Salesforce/wikitext", "wikitext-2-raw-v1", split)
        return ["".join(row.string("text") or " \n" for row in rows)]
    if not is_running_text(source):
        return list(read_first_rows(source, lambda row: full_text(content_of(row, ReadOptions())), len))
    text = read_whole(source)
    if not text.strip():
        raise InputError(f"{source} is empty. Give a file of running text.")
    return [text]


def read_text(source: str) -> str:
    """Return a source's documents as one text."""
    return "\n\n".join(read_documents(source))


def read_first_rows(source: str, parse: Callable[[Row], T], count_characters: Callable[[T], int]) -> Iterator[T]:
    """Yield a source's parsed rows. A data set on the Hub is read only as far as a measurement could need."""
    character_count = 0
    for item in read_rows(source, parse, ReadOptions()):
        yield item
        character_count += count_characters(item)
        if character_count > _MAX_HUB_CHARACTERS and is_on_hub(source):
            return


def is_running_text(source: str) -> bool:
    """Return whether a source is one continuous text, as opposed to rows."""
    if source.partition(":")[0] in _NAMED_TEXTS:
        return True
    return not is_on_hub(source) and suffix(source) in _RUNNING_TEXT_ENDINGS and not Path(source).expanduser().is_dir()


def check_text_name(source: str) -> None:
    """Refuse a source of text that can be seen to be wrong without reading or downloading it."""
    name, _, split = source.partition(":")
    if name not in _NAMED_TEXTS:
        check_source_name(source)
    elif split not in ("validation", "test"):
        raise InputError(f"Cannot read the text '{source}'. Write {name}:validation or {name}:test.")
