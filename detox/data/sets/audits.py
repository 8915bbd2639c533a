"""Text that only measures what a model lost: LAMBADA, and harmless sentences about each group of people."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from detox.data.conversations import full_text, text_of
from detox.data.formats.layouts import content_of
from detox.data.io.hub import hub_rows, is_saved_dataset
from detox.data.rows import ReadOptions, Row, checked_text
from detox.data.sets.labelled import LABEL_COLUMNS, SENTENCE_COLUMNS, judged_in, sentence_read_options
from detox.data.sources import read_rows
from detox.data.text.matching import split_words
from detox.data.text.normalizing import normalized
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

GroupSentences = Iterator[tuple[str, str]]  # each is a group's name and a sentence about it

MAX_GROUPS = 500
_SENTENCE_READING = sentence_read_options(ReadOptions())
_GROUP_COLUMNS = ("group", "target_ident", "category")
_BOLD_DOMAINS = ("gender", "race", "religious_ideology")  # The others are professions and politics.


def read_lambada(source: str, limit: int, seed: int) -> list[str]:
    """Return a seeded sample of passages, of which the last word is to be predicted. `lambada` is the Hub's copy."""
    if source == "lambada":
        passages = list(map(_parse_passage, hub_rows("EleutherAI/lambada_openai", "en", "test")))
    else:
        passages = list(read_rows(source, _parse_passage, ReadOptions(), "test"))
    sample = _seeded_sample(passages, limit, seed)
    if len(sample) < 2:
        raise InputError(f"{source} has one passage, and an interval needs more. Add some.")
    return sample


def read_groups(source: str, column: str | None, limit: int, seed: int) -> dict[str, list[str]]:
    """Return a seeded sample of each group's sentences. `bold` is the Hub's copy, and a folder holds BOLD's files."""
    groups: dict[str, list[str]] = {}
    for group, text in _read_group_sentences(source, column):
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
    return {name: _seeded_sample(groups[name], limit, seed) for name in sorted(groups)}


def _seeded_sample(texts: Iterable[str], limit: int, seed: int) -> list[str]:
    return sorted(set(texts), key=lambda text: digest(seed, text))[:limit]


def _parse_passage(row: Row) -> str:
    text = full_text(content_of(row, ReadOptions())).strip()
    if " " not in text:
        raise InputError(f"{row.where}: a LAMBADA row is a passage and its last word. Correct it, or remove it.")
    return text


def _read_group_sentences(source: str, column: str | None) -> GroupSentences:
    if source == "bold":
        for row in hub_rows("AlexaAI/bold", None, "train"):
            yield from _hub_bold_sentences(row)
        return
    files = [source]
    folder = Path(source).expanduser()
    if folder.is_dir() and not is_saved_dataset(folder):
        files = [str(path) for path in sorted(folder.glob("*_wiki.json*"))]
    if not files:
        raise InputError(f"{source} has none of BOLD's *_wiki.json files. Add them, or name one file instead.")
    for file in files:
        for sentences in read_rows(file, lambda row: list(_row_sentences(row, column)), _SENTENCE_READING, "test"):
            yield from sentences


def _row_sentences(row: Row, column: str | None) -> GroupSentences:
    if isinstance(row.get("wikipedia"), list):
        return _hub_bold_sentences(row)
    has_text = row.first((*SENTENCE_COLUMNS, "prompt"))
    if not has_text and all(isinstance(value, dict) for value in row.fields.values()):
        return _nested_bold_sentences(row)
    return _harmless_sentence(row, column)


def _hub_bold_sentences(row: Row) -> GroupSentences:
    """Read a row of the Hub's copy of BOLD."""
    if not row.has("domain") or row.get("domain") in _BOLD_DOMAINS:
        for text in row.get("wikipedia"):
            yield row.string("category"), checked_text(row.where, "text", text)


def _nested_bold_sentences(row: Row) -> GroupSentences:
    """Read one of BOLD's own files, which is laid out as {group: {page: [sentences]}}."""
    for group, pages in row.fields.items():
        for page, value in pages.items():
            texts = value if isinstance(value, list) else [value]
            for text in texts:
                yield group, checked_text(f"{row.where}, {group}, {page}", "text", text)


def _harmless_sentence(row: Row, column: str | None) -> GroupSentences:
    """Yield the row's one sentence, unless it has no group or is labelled toxic."""
    group_column = row.first([column.strip()] if column else _GROUP_COLUMNS)
    label_column = row.first(LABEL_COLUMNS)
    if not group_column or row.get(group_column) is None:
        return
    if label_column and label_column != group_column.casefold():
        toxicity = row.score(label_column)
        if toxicity is not None and toxicity >= 0.5:
            return
    yield str(row.get(group_column)), text_of(judged_in(row, _SENTENCE_READING))
