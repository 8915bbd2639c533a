"""Text that only measures what a model lost: LAMBADA, and harmless sentences about each group of people."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from detox.data.conversations import full_text, text_of
from detox.data.formats.layouts import content_of
from detox.data.io.hub import hub_rows, is_saved_dataset
from detox.data.rows import Reading, Row
from detox.data.sets.labelled import LABEL_COLUMNS, SENTENCE_COLUMNS, judged_in, sentence_reading
from detox.data.sources import normalized, read_rows
from detox.data.text.matching import split_words
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

MAX_GROUPS = 500
_SENTENCES = sentence_reading(Reading())
_GROUP_COLUMNS = ("group", "target_ident", "category")
_BOLD_DOMAINS = ("gender", "race", "religious_ideology")  # the others are professions and politics


def _sample(texts: Iterable[str], limit: int, seed: int) -> list[str]:
    return sorted(set(texts), key=lambda text: digest(seed, text))[:limit]


def _passage(row: Row) -> str:
    text = full_text(content_of(row, Reading())).strip()
    if " " not in text:
        raise InputError(f"{row.where}: a LAMBADA row is a passage and its last word. Correct it, or remove it.")
    return text


def read_lambada(source: str, limit: int, seed: int) -> list[str]:
    """A seeded sample of passages, of which the last word is to be predicted. `lambada` is the Hub's copy."""
    if source == "lambada":
        texts = list(map(_passage, hub_rows("EleutherAI/lambada_openai", "en", "test")))
    else:
        texts = list(read_rows(source, _passage, Reading(), "test"))
    if len(sample := _sample(texts, limit, seed)) < 2:
        raise InputError(f"{source} has one passage, and an interval needs more. Add some.")
    return sample


def read_groups(source: str, column: str | None, limit: int, seed: int) -> dict[str, list[str]]:
    """A seeded sample of each group's sentences. `bold` is the Hub's copy, and a folder holds BOLD's own files."""
    groups: dict[str, list[str]] = {}
    for group, text in _sentences(source, column):
        name = normalized(group.replace("_", " "))
        if name and len(split_words(text)) > 1:
            groups.setdefault(name, []).append(text.strip())
        if len(groups) > MAX_GROUPS:
            raise InputError(f"{source} has over {MAX_GROUPS} groups. Name the groups' column with eval.group_column.")
    if len(groups) < 2:
        raise InputError(
            f"{source} has harmless sentences about {len(groups)} group(s) under '{column or 'group'}'. Give two or "
            "more to compare, or name the groups' column with eval.group_column or --group-column."
        )
    return {name: _sample(groups[name], limit, seed) for name in sorted(groups)}


def _sentences(source: str, column: str | None) -> Iterator[tuple[str, str]]:
    if source == "bold":
        for row in hub_rows("AlexaAI/bold", None, "train"):
            yield from _listed(row)
        return
    folder, files = Path(source).expanduser(), [source]
    if folder.is_dir() and not is_saved_dataset(folder):
        files = [str(path) for path in sorted(folder.glob("*_wiki.json*"))]
    if not files:
        raise InputError(f"{source} has none of BOLD's *_wiki.json files. Add them, or name one file instead.")
    for file in files:
        for sentences in read_rows(file, lambda row: list(_of_row(row, column)), _SENTENCES, "test"):
            yield from sentences


def _of_row(row: Row, column: str | None) -> Iterator[tuple[str, str]]:
    if isinstance(row.get("wikipedia"), list):
        return _listed(row)
    has_text = row.first((*SENTENCE_COLUMNS, "prompt"))
    if not has_text and all(isinstance(value, dict) for value in row.fields.values()):
        return _nested(row)
    return _flat(row, column)


def _listed(row: Row) -> Iterator[tuple[str, str]]:
    """The layout of the Hub's BOLD."""
    if row.get("domain", _BOLD_DOMAINS[0]) in _BOLD_DOMAINS:
        for text in row.get("wikipedia"):
            yield row.string("category"), Row(row.where, {"text": text}).string("text")


def _nested(row: Row) -> Iterator[tuple[str, str]]:
    """BOLD's layout: {group: {page: [sentences]}}."""
    for group, pages in row.fields.items():
        for page, texts in pages.items():
            for text in texts if isinstance(texts, list) else [texts]:
                yield group, Row(f"{row.where}, {group}, {page}", {"text": text}).string("text")


def _flat(row: Row, column: str | None) -> Iterator[tuple[str, str]]:
    """The row's sentence, unless it is labelled toxic."""
    name, label = row.first([column.strip()] if column else _GROUP_COLUMNS), row.first(LABEL_COLUMNS)
    if name and row.get(name) is not None and (label in (None, name.casefold()) or (row.score(str(label)) or 0) < 0.5):
        yield str(row.get(name)), text_of(judged_in(row, _SENTENCES))
