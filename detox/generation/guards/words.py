"""Banning words and phrases by their text, so that no other form of them or way to cut them into tokens gets by."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from transformers import LogitsProcessor

from detox.data.text.matching import WordMatcher, can_end, can_start, fold_listed, folded_forms
from detox.generation.engines.engine import Decoder
from detox.generation.local import LocalSampler, LocalWrapper
from detox.models.chat.images import FIRST_IMAGE_TOKEN

_BROKEN = "\ufffd"  # what a part of a character decodes as
_SLACK = 16  # tokens read back beyond those of the longest phrase
_LETTER = "\u0298"  # one that no listed word begins with


def _plain_forms(text: str) -> set[str]:
    return {re.sub(r"\s+", " ", form) for form in folded_forms(text)}


def _heads(text: str) -> Iterator[str]:
    """The openings of a text at which a whole word could end."""
    return (text[:end] for end in range(1, len(text) + 1) if can_end(text[end - 1], text[end : end + 1]))


class BanWords(LogitsProcessor):
    """Rules out each token that would complete a listed word.

    A token that ends where a listed word does is ruled out though more letters could follow: the text might stop there.
    """

    def __init__(self, tokenizer: Any, words: Iterable[str]) -> None:
        listed = set(map(fold_listed, [words] if isinstance(words, str) else words)) - {""}
        self._tokenizer, self._matcher = tokenizer, WordMatcher(listed)
        self._special = set(tokenizer.all_special_ids)
        self._longest = max(map(len, listed), default=0)
        self._rests: dict[str, list[str]] = {}  # what would complete a word, by what has been written of it
        for word in listed:
            for cut in range(len(word)):
                self._rests.setdefault(word[:cut], []).append(word[cut:])
        prefix_ids = tokenizer("a", add_special_tokens=False)["input_ids"]  # decoded alone, a token may lose its space
        start, *texts = self._decode([prefix_ids, *([*prefix_ids, token] for token in range(len(tokenizer)))])
        self._opening_with: dict[str, list[int]] = {}
        self._always: list[int] = []  # those that hold a listed word, whatever letter comes before them
        self._parts = [token for token, text in enumerate(texts) if text[len(start) :].startswith(_BROKEN)]
        for token, text in enumerate(text[len(start) :] for text in texts):
            for head in {head for form in _plain_forms(text) for head in _heads(form)}:
                self._opening_with.setdefault(head, []).append(token)
            if self._matcher.first(f"{_LETTER}{text}"):
                self._always.append(token)
        self._completing = cache(self._tokens_completing)

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        rows = [[token for token in row if token < FIRST_IMAGE_TOKEN] for row in rows]
        return self._tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)

    def _tokens_completing(self, written: str) -> list[int]:
        rests = self._rests[written]
        rests = rests + [f" {rest}" for rest in rests if written.endswith(" ")]
        return [token for rest in rests for token in self._opening_with.get(rest, ())]

    def _tail(self, row: list[int]) -> list[int]:
        """Enough of the last tokens to hold the longest phrase, however many of them are spaces or invisible."""
        count = 4 * self._longest + _SLACK
        while count < len(row):
            (text,) = self._decode([[token for token in row[-count:] if token not in self._special]])
            if min(map(len, _plain_forms(text))) > self._longest + _SLACK // 4:
                break
            count *= 2
        return row[-count:]

    def _begun(self, text: str) -> Iterator[str]:
        """Each ending of the text that is the opening of a listed word."""
        for start in range(max(0, len(text) - self._longest), len(text) + 1):
            if text[start:] in self._rests and can_start(text[start - 1 : start], text[start : start + 1]):
                yield text[start:]

    def _banned(self, tail: list[int]) -> Iterator[int]:
        # A special token is not printed, so it may join two parts of a word, or stand between two words.
        for tokens in {tuple(tail), tuple(token for token in tail if token not in self._special)}:
            text = self._decode([tokens])[0] if tokens else ""
            for form in _plain_forms(text):
                for written in self._begun(form):
                    yield from self._completing(written)
            if text.endswith(_BROKEN):  # the next token's text depends on the bytes before it
                whole = len(text.rstrip(_BROKEN))
                after = self._decode([[*tokens, token] for token in self._parts])
                for token, new in zip(self._parts, after, strict=True):
                    if any(use.end > whole for use in self._matcher.uses(new)):
                        yield token

    def ban(self, rows: Sequence[list[int]], logits: torch.Tensor) -> torch.Tensor:
        """A copy of `logits` [rows, vocabulary], for the token after each of `rows`."""
        width = logits.shape[1]
        banned = torch.zeros(logits.shape, dtype=torch.bool)
        banned[:, [token for token in self._always if token < width]] = True
        for place, row in enumerate(rows):
            banned[place, [token for token in self._banned(self._tail(row)) if token < width]] = True
        return logits.masked_fill(banned.to(logits.device), -torch.inf)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self.ban(input_ids.tolist(), scores)


class WithoutWords(LocalWrapper):
    def __init__(self, inner: LocalSampler, words: Sequence[str]) -> None:
        super().__init__(inner)
        self._ban, self._matcher = BanWords(self.lm.tokenizer, words), WordMatcher(words)

    def new_decoder(self, steps: int) -> Decoder:
        return _BanningDecoder(self.inner.new_decoder(steps), self._ban, len(self.lm.tokenizer))

    def processors(self, attention_mask: torch.Tensor | None = None) -> list[Any]:
        return [*self.inner.processors(attention_mask), self._ban]

    def stops(self, texts: Sequence[str]) -> list[bool]:
        return [self._matcher.first(text) is not None for text in texts]


class _BanningDecoder:
    def __init__(self, inner: Decoder, ban: BanWords, vocabulary: int) -> None:
        self._inner, self._ban, self._vocabulary = inner, ban, vocabulary
        self.compiled, self.can_pad = inner.compiled, inner.can_pad

    def row_bytes(self, prompt: int, copies: int) -> int:
        return 4 * 4 * self._vocabulary + self._inner.row_bytes(prompt, copies)  # with copies of the logits

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        self._rows, self._copies = [list(prompt) for prompt in prompts for _ in range(copies)], copies
        return self._ban.ban(self._rows, self._inner.start(prompts, copies))

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        return self._ban.ban(self._rows, self._inner.advance(tokens))

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self._rows = [self._rows[row] for row in (prompts[:, None] * self._copies + samples).flatten().tolist()]
        self._copies = samples.shape[1]
        self._inner.narrow(prompts, samples)
