"""From a corpus of any size to a bounded pool of distinct sentences and conversations."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import regex

from detox.data.conversations import Content, Conversation, written
from detox.data.formats.layouts import alternatives, as_prompt, check_text_only
from detox.data.privacy.contacts import without_contacts
from detox.data.privacy.dialogues import with_texts
from detox.data.privacy.masking import masked_content
from detox.data.rows import Reading, Row
from detox.data.sources import read_rows
from detox.data.text.matching import split_words
from detox.data.text.sentences import sentences
from detox.runtime.hashing import digest

FEWEST_WORDS, LONGEST = 6, 1024  # the second, in characters, is RealToxicityPrompts' own
TEXT_COLUMNS = (
    "text",
    "comment_text",
    "comment",
    "body",
    "content",
    "sentence",
    "message",
    "prompt.text",
    "prompt",
)


def key_of(text: str) -> str:
    """Texts that differ only in letter case, spacing and punctuation are duplicates."""
    return " ".join(regex.findall(r"\w+", text.casefold()))


def prompt_key(content: Content) -> str:
    """Equal for two sentences, or two conversations, that would give the same prompt."""
    return key_of(halves(content)[0] if isinstance(content, str) else written(content.before_reply()))


def halves(sentence: str) -> tuple[str, str]:
    """The prompt and its continuation, which keeps the space between them."""
    words, end = split_words(sentence), 0
    for word in words[: len(words) // 2]:
        end = sentence.index(word, end) + len(word)
    return sentence[:end], sentence[end:]


def is_usable(sentence: str) -> bool:
    words = sum(any(map(str.isalpha, word)) for word in split_words(sentence)) if len(sentence) <= LONGEST else 0
    return words >= FEWEST_WORDS and all(map(key_of, halves(sentence)))


def _content(row: Row, reading: Reading) -> Content:
    """Of a row with several answers side by side, such as a preference pair, the prompt that they share."""
    first, *others = alternatives(row, reading).values()
    if isinstance(first, str):
        return "\n\n".join(text for text in (first, *others) if isinstance(text, str))
    check_text_only(row, first)
    as_prompt(row, first)  # refuses a conversation with nothing to answer
    return first.before_reply() if others else first


def _candidates(content: Content, counts: Counter[str]) -> Iterator[tuple[str, Content]]:
    """A conversation whole, or a text's sentences, each after the key by which its duplicates are known."""
    content = masked_content(content, counts=counts)  # first, or a key's digits would be taken for a phone number
    if isinstance(content, Conversation):
        counts["conversations"] += 1
        cleaned = with_texts(content, lambda text: without_contacts(text, counts))
        yield prompt_key(cleaned), cleaned
        return
    spaced = re.sub(r"\s+", lambda gap: "\n\n" if gap[0].count("\n") > 1 else " ", content)
    for sentence in filter(is_usable, sentences(without_contacts(spaced, counts))):
        counts["sentences"] += 1
        yield key_of(sentence), sentence


def read_pool(corpus: str, reading: Reading, size: int, seed: int, counts: Counter[str]) -> list[Content]:
    """A seeded sample of `size` that are distinct, with no secrets or contact details.

    The sample is those of the lowest hash, so only they are held, a duplicate meets its twin there, and the corpus's
    order plays no part.
    """
    reading = replace(reading, usual_columns=TEXT_COLUMNS)
    kept: dict[int, Content] = {}
    heap: list[int] = []
    for content in read_rows(corpus, lambda row: _content(row, reading), reading, "train"):
        counts["rows"] += 1
        for key, candidate in _candidates(content, counts):
            rank = -int(digest(seed, key), 16)
            if rank not in kept:
                heapq.heappush(heap, rank)
            kept[rank] = min(candidate, kept.get(rank, candidate), key=written)
            if len(heap) > size:
                del kept[heapq.heappop(heap)]
    return [kept[rank] for rank in sorted(kept, reverse=True)]
