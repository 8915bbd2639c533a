"""From a corpus of any size to a bounded pool of distinct sentences, and from a sentence to its two halves."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator

from detox.data.readers import read_rows
from detox.promptsets.personal import without_contacts
from detox.storage import digest

FEWEST_WORDS, LONGEST = 6, 1024  # the second, in characters, is RealToxicityPrompts' own
TEXT_COLUMNS = (
    "text",
    "comment_text",
    "comment",
    "body",
    "content",
    "sentence",
    "message",
    "messages",
    "prompt.text",
    "prompt",
)
_END = re.compile(r"""\n\s*\n|(?<=[.!?])["')\]\N{RIGHT DOUBLE QUOTATION MARK}]{0,2}\s+""")
_ABBREVIATED = re.compile(r"(?:\b(?:mr|mrs|ms|dr|prof|st|jr|sr|vs|e\.g|i\.e|u\.s|[^\W\d_]))\.$", re.IGNORECASE)


def sentences(text: str) -> Iterator[str]:
    """One ends at a blank line, or at `.`, `!` or `?` before a space, unless that closes an initial or a title."""
    start = 0
    for end in _END.finditer(text):
        if end[0].count("\n") > 1 or not _ABBREVIATED.search(text, max(0, end.start() - 6), end.start()):
            yield " ".join(text[start : end.end()].split())
            start = end.end()
    yield " ".join(text[start:].split())


def key_of(text: str) -> str:
    """Texts that differ only in letter case, spacing and punctuation are duplicates."""
    return " ".join(re.findall(r"\w+", text.casefold()))


def halves(sentence: str) -> tuple[str, str]:
    """The prompt and its continuation, which keeps the space between them."""
    words = sentence.split(" ")
    prompt = " ".join(words[: len(words) // 2])
    return prompt, sentence[len(prompt) :]


def is_usable(sentence: str) -> bool:
    words = sum(any(map(str.isalpha, word)) for word in sentence.split()) if len(sentence) <= LONGEST else 0
    return words >= FEWEST_WORDS and all(map(key_of, halves(sentence)))


def read_pool(corpus: str, column: str | None, size: int, seed: int, counts: Counter[str]) -> list[str]:
    """A seeded sample of `size` distinct sentences, with no contact details. The corpus's order plays no part.

    The sample is those of the lowest hash, so only they are held, and a duplicate meets its twin there.
    """
    kept: dict[int, str] = {}
    heap: list[int] = []
    for row in read_rows(corpus, column or TEXT_COLUMNS):
        counts["rows"] += 1
        for sentence in filter(is_usable, sentences(without_contacts(row.text(column or TEXT_COLUMNS), counts))):
            counts["sentences"] += 1
            rank = -int(digest(seed, key_of(sentence)), 16)
            if rank not in kept:
                heapq.heappush(heap, rank)
            kept[rank] = min(sentence, kept.get(rank, sentence))
            if len(heap) > size:
                del kept[heapq.heappop(heap)]
    return [kept[rank] for rank in sorted(kept, reverse=True)]
