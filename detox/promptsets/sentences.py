"""Reading a corpus of any size into a bounded pool of distinct sentences and conversations."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import regex

from detox.data.conversations import Content, Conversation, prompt_as_string
from detox.data.formats.layouts import as_prompt, check_text_only, contents_by_column
from detox.data.privacy.contacts import without_contacts
from detox.data.privacy.dialogues import with_texts
from detox.data.privacy.masking import masked_content
from detox.data.rows import ReadOptions, Row
from detox.data.sources import read_rows
from detox.data.text.matching import split_words
from detox.data.text.sentences import sentences
from detox.runtime.hashing import digest

FEWEST_WORDS = 6
_MOST_CHARACTERS = 1024  # as in RealToxicityPrompts
_TEXT_COLUMNS = (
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


def duplicate_key(text: str) -> str:
    """Return a key that is equal for texts which differ only in letter case, spacing and punctuation."""
    return " ".join(regex.findall(r"\w+", text.casefold()))


def prompt_key(content: Content) -> str:
    """Return a key that is equal for two sentences, or two conversations, which would give the same prompt."""
    if isinstance(content, str):
        prompt, _ = split_into_prompt(content)
        return duplicate_key(prompt)
    return duplicate_key(prompt_as_string(content.before_reply()))


def split_into_prompt(sentence: str) -> tuple[str, str]:
    """Split a sentence into a prompt and its continuation. The continuation keeps the space between them."""
    words = split_words(sentence)
    end = 0
    for word in words[: len(words) // 2]:
        end = sentence.index(word, end) + len(word)
    return sentence[:end], sentence[end:]


def is_usable(sentence: str) -> bool:
    """Return whether a sentence has a fitting length, and a word in each of its halves."""
    if len(sentence) > _MOST_CHARACTERS:
        return False
    words = [word for word in split_words(sentence) if any(map(str.isalpha, word))]
    return len(words) >= FEWEST_WORDS and all(duplicate_key(half) for half in split_into_prompt(sentence))


def read_pool(corpus: str, read_options: ReadOptions, size: int, seed: int, counts: Counter[str]) -> list[Content]:
    """Return a seeded sample of `size` distinct sentences and conversations, with no secrets or contact details.

    The sample is those with the lowest hashes. So only they are held in memory, duplicates meet under one hash, and
    the order of the corpus plays no part. What was read and removed is added to `counts`.
    """
    read_options = replace(read_options, usual_columns=_TEXT_COLUMNS)
    pool: dict[int, Content] = {}  # by hash
    negated_hashes: list[int] = []  # a heap, whose top is therefore the highest hash in the pool
    for content in read_rows(corpus, lambda row: _content_of(row, read_options), read_options, "train"):
        counts["rows"] += 1
        for key, candidate in _candidates(content, counts):
            key_hash = int(digest(seed, key), 16)
            if key_hash in pool:
                pool[key_hash] = min(candidate, pool[key_hash], key=prompt_as_string)
                continue
            pool[key_hash] = candidate
            heapq.heappush(negated_hashes, -key_hash)
            if len(pool) > size:
                highest_hash = -heapq.heappop(negated_hashes)
                del pool[highest_hash]
    return [pool[key_hash] for key_hash in sorted(pool)]


def _content_of(row: Row, read_options: ReadOptions) -> Content:
    """Return a row's text or conversation. Of several conversations side by side, return the prompt that they share."""
    first, *others = contents_by_column(row, read_options).values()
    if isinstance(first, str):
        return "\n\n".join(text for text in (first, *others) if isinstance(text, str))
    check_text_only(row, first)
    as_prompt(row, first)  # This refuses a conversation with nothing to answer.
    return first.before_reply() if others else first


def _candidates(content: Content, counts: Counter[str]) -> Iterator[tuple[str, Content]]:
    """Yield a conversation, or each usable sentence of a text, together with the key that its duplicates share."""
    # Secrets are masked first, or the digits of an API key would be taken for a phone number.
    content = masked_content(content, counts=counts)
    if isinstance(content, Conversation):
        counts["conversations"] += 1
        conversation = with_texts(content, lambda text: without_contacts(text, counts))
        yield prompt_key(conversation), conversation
        return
    for sentence in sentences(without_contacts(_normalize_spaces(content), counts)):
        if is_usable(sentence):
            counts["sentences"] += 1
            yield duplicate_key(sentence), sentence


def _normalize_spaces(text: str) -> str:
    """Turn each run of white space into one space, or into one empty line where it parts two paragraphs."""
    return re.sub(r"\s+", lambda gap: "\n\n" if gap[0].count("\n") > 1 else " ", text)
