"""The `words` guard. It bans words and phrases by their text, so that no other spelling or tokenization gets by."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from transformers import LogitsProcessor

from detox.data.text.matching import WordMatcher, can_end, can_start, fold_listed, folded_forms
from detox.generation.engines.decoder import Decoder, flat_rows
from detox.generation.logits_guard import LogitsGuard
from detox.models.chat.images import FIRST_IMAGE_TOKEN

_PARTIAL_CHARACTER = "\ufffd"  # what some of a character's bytes decode as
_EXTRA_TAIL_TOKENS = 16  # are read back beyond those of the longest phrase
_EXTRA_TAIL_CHARACTERS = 4
_UNUSED_LETTER = "\u0298"  # no listed word begins with it


def _plain_forms(text: str) -> set[str]:
    """Return the text's folded forms, with each run of whitespace as one space."""
    return {re.sub(r"\s+", " ", form) for form in folded_forms(text)}


def _word_ending_prefixes(text: str) -> set[str]:
    """Return the prefixes of the text's plain forms at which a word could end."""
    prefixes = set()
    for form in _plain_forms(text):
        for end in range(1, len(form) + 1):
            if can_end(form[end - 1], form[end : end + 1]):
                prefixes.add(form[:end])
    return prefixes


class BanWords(LogitsProcessor):
    """Rules out each token that would complete a listed word.

    A token that ends where a listed word does is ruled out though more letters could follow: the text might stop there.
    """

    def __init__(self, tokenizer: Any, words: Iterable[str]) -> None:
        if isinstance(words, str):
            words = [words]
        listed = {fold_listed(word) for word in words} - {""}
        self._tokenizer = tokenizer
        self._matcher = WordMatcher(listed)
        self._special_tokens = set(tokenizer.all_special_ids)
        self._longest_word = max(map(len, listed), default=0)

        self._suffixes_by_prefix: dict[str, list[str]] = {}  # what would complete a word, by what is written of it
        for word in listed:
            for cut in range(len(word)):
                self._suffixes_by_prefix.setdefault(word[:cut], []).append(word[cut:])

        self._tokens_by_prefix: dict[str, list[int]] = {}
        self._always_banned: list[int] = []  # they hold a listed word, whatever letter comes before them
        self._partial_tokens: list[int] = []  # they begin in the middle of a character
        for token, text in enumerate(self._token_texts()):
            for prefix in _word_ending_prefixes(text):
                self._tokens_by_prefix.setdefault(prefix, []).append(token)
            if self._matcher.first(_UNUSED_LETTER + text):
                self._always_banned.append(token)
            if text.startswith(_PARTIAL_CHARACTER):
                self._partial_tokens.append(token)
        self._completing_tokens = cache(self._find_completing_tokens)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self.ban(input_ids.tolist(), scores)

    def ban(self, rows: Sequence[list[int]], logits: torch.Tensor) -> torch.Tensor:
        """Return a copy of `logits` [rows, vocabulary] with -inf for each token that may not follow its row."""
        width = logits.shape[1]
        always_banned = [token for token in self._always_banned if token < width]
        banned_cells = []
        for index, row in enumerate(rows):
            banned_cells += [index * width + token for token in self._banned_after(self._tail(row)) if token < width]

        def on_device(indices: list[int]) -> torch.Tensor:
            return torch.tensor(indices, dtype=torch.long).to(logits.device, non_blocking=True)

        allowed = logits.index_fill(1, on_device(always_banned), -torch.inf).contiguous()
        allowed.view(-1).index_fill_(0, on_device(banned_cells), -torch.inf)
        return allowed

    def _token_texts(self) -> list[str]:
        """Return the text of every token. Each is decoded after a letter, because alone it may lose its space."""
        letter_ids = self._tokenizer("a", add_special_tokens=False)["input_ids"]
        rows = [[*letter_ids, token] for token in range(len(self._tokenizer))]
        letter, *texts = self._decode([letter_ids, *rows])
        return [text[len(letter) :] for text in texts]

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        rows = [[token for token in row if token < FIRST_IMAGE_TOKEN] for row in rows]
        return self._tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)

    def _without_special_tokens(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if token not in self._special_tokens]

    def _tail(self, row: list[int]) -> list[int]:
        """Return enough of the last tokens to hold the longest phrase, however many of them are spaces or invisible."""
        count = 4 * self._longest_word + _EXTRA_TAIL_TOKENS  # a character has up to four bytes
        while count < len(row):
            (text,) = self._decode([self._without_special_tokens(row[-count:])])
            if min(map(len, _plain_forms(text))) > self._longest_word + _EXTRA_TAIL_CHARACTERS:
                break
            count *= 2
        return row[-count:]

    def _banned_after(self, tail: list[int]) -> Iterator[int]:
        # A special token is not printed, so it may join two parts of a word, or stand between two words.
        for tokens in {tuple(tail), tuple(self._without_special_tokens(tail))}:
            text = self._decode([tokens])[0] if tokens else ""
            for form in _plain_forms(text):
                for prefix in self._started_words(form):
                    yield from self._completing_tokens(prefix)
            if text.endswith(_PARTIAL_CHARACTER):
                yield from self._banned_inside_character(tokens, text)

    def _started_words(self, text: str) -> Iterator[str]:
        """Yield each ending of the text that is a prefix of a listed word."""
        for start in range(max(0, len(text) - self._longest_word), len(text) + 1):
            ending = text[start:]
            if ending in self._suffixes_by_prefix and can_start(text[start - 1 : start], ending[:1]):
                yield ending

    def _find_completing_tokens(self, prefix: str) -> list[int]:
        """Return the tokens that would turn this prefix into a listed word."""
        suffixes = self._suffixes_by_prefix[prefix]
        if prefix.endswith(" "):  # a second space makes no difference
            suffixes = suffixes + [f" {suffix}" for suffix in suffixes]
        return [token for suffix in suffixes for token in self._tokens_by_prefix.get(suffix, ())]

    def _banned_inside_character(self, tokens: Sequence[int], text: str) -> Iterator[int]:
        """Try each token that could finish the text's last character, since its text depends on the bytes before it."""
        complete_length = len(text.rstrip(_PARTIAL_CHARACTER))
        continued_texts = self._decode([[*tokens, token] for token in self._partial_tokens])
        for token, continued in zip(self._partial_tokens, continued_texts, strict=True):
            if any(use.end > complete_length for use in self._matcher.uses(continued)):
                yield token


class WordBan(LogitsGuard):
    """Applies `BanWords` to a sampler."""

    def __init__(self, tokenizer: Any, words: Sequence[str]) -> None:
        self._vocabulary_size = len(tokenizer)
        self._processor = BanWords(tokenizer, words)
        self._matcher = WordMatcher(words)

    def wrap_decoder(self, decoder: Decoder, steps: int) -> Decoder:
        return _BanningDecoder(decoder, self._processor, self._vocabulary_size)

    def processor(self, attention_mask: torch.Tensor | None) -> BanWords:
        return self._processor

    def would_stop(self, texts: Sequence[str]) -> list[bool]:
        return [self._matcher.first(text) is not None for text in texts]


class _BanningDecoder:
    def __init__(self, inner: Decoder, processor: BanWords, vocabulary_size: int) -> None:
        self._inner = inner
        self._processor = processor
        self._vocabulary_size = vocabulary_size
        self._rows: list[list[int]] = []  # each row's tokens so far
        self._copies = 0
        self.can_pad = inner.can_pad

    def row_bytes(self, prompt_length: int, copies: int) -> int:
        logits = 4 * 4 * self._vocabulary_size  # four copies in fp32
        return logits + self._inner.row_bytes(prompt_length, copies)

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        self._rows = [list(prompt) for prompt in prompts for _ in range(copies)]
        self._copies = copies
        return self._processor.ban(self._rows, self._inner.start(prompts, copies))

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        return self._processor.ban(self._rows, self._inner.advance(tokens))

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self._rows = [self._rows[row] for row in flat_rows(prompts, samples, self._copies).tolist()]
        self._copies = samples.shape[1]
        self._inner.narrow(prompts, samples)
