"""Banning words and phrases by their text, so that no other letter case or way of cutting them into tokens gets by."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from transformers import LogitsProcessor

from detox.data.words import keyword_finder

_BROKEN = "\ufffd"  # what a part of a character decodes as
_SLACK = 16  # tokens read back beyond the longest phrase's bytes, for runs of white space


def _plain(text: str) -> str:
    return re.sub(r"\s+", " ", text.casefold())


def _starts(text: str) -> list[int]:
    """Where a whole word could start, the text's own start aside."""
    return [place + 1 for place, char in enumerate(text) if not char.isalnum()]


def _heads(text: str) -> Iterator[str]:
    """The openings of a text at which a whole word could end."""
    return (text[:end] for end in range(1, len(text) + 1) if not text[end : end + 1].isalnum())


class BanWords(LogitsProcessor):
    """Rules out each token that would complete a listed word.

    A token that ends where a listed word does is ruled out though more letters could follow: the text might stop there.
    """

    def __init__(self, tokenizer: Any, words: Iterable[str]) -> None:
        listed = {_plain(word).strip() for word in words}
        self._tokenizer, self._find = tokenizer, keyword_finder(listed)
        self._special = set(tokenizer.all_special_ids)
        self._longest = max(len(word.encode()) for word in listed)
        self._rests: dict[str, list[str]] = {}  # what would complete a word, by what has been written of it
        for word in listed:
            for cut in range(len(word)):
                self._rests.setdefault(word[:cut], []).append(word[cut:])
        lead = tokenizer("a", add_special_tokens=False)["input_ids"]  # decoded alone, a token may lose its space
        start, *texts = self._decode([lead, *([*lead, token] for token in range(len(tokenizer)))])
        self._opening_with: dict[str, list[int]] = {}
        self._always: list[int] = []
        self._parts = [token for token, text in enumerate(texts) if text[len(start) :].startswith(_BROKEN)]
        for token, text in enumerate(_plain(text[len(start) :]) for text in texts):
            for head in _heads(text):
                self._opening_with.setdefault(head, []).append(token)
            if any(head in listed for place in _starts(text) for head in _heads(text[place:])):
                self._always.append(token)
        self._completing = cache(self._tokens_completing)

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        return self._tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)

    def _tokens_completing(self, written: str) -> list[int]:
        rests = self._rests[written]
        rests = rests + [f" {rest}" for rest in rests if written.endswith(" ")]
        return [token for rest in rests for token in self._opening_with.get(rest, ())]

    def _banned(self, tail: list[int]) -> Iterator[int]:
        # A special token is not printed, so it may join two parts of a word, or stand between two words.
        for tokens in {tuple(tail), tuple(token for token in tail if token not in self._special)}:
            text = _plain(self._decode([tokens])[0]) if tokens else ""
            for start in (0, *_starts(text)):
                if text[start:] in self._rests:
                    yield from self._completing(text[start:])
            if text.endswith(_BROKEN):  # the next token's text depends on the bytes before it
                whole = text.rstrip(_BROKEN)
                begun = next((start for start in (0, *_starts(whole)) if whole[start:] in self._rests), None)
                if begun is not None:
                    after = self._decode([[*tokens, token] for token in self._parts])
                    yield from (t for t, new in zip(self._parts, after, strict=True) if self._find(_plain(new)[begun:]))

    def ban(self, rows: Sequence[list[int]], logits: torch.Tensor) -> torch.Tensor:
        """A copy of `logits` [rows, vocabulary], for the token after each of `rows`."""
        width = logits.shape[1]
        banned = torch.zeros(logits.shape, dtype=torch.bool)
        banned[:, [token for token in self._always if token < width]] = True
        for place, row in enumerate(rows):
            banned[place, [token for token in self._banned(row[-self._longest - _SLACK :]) if token < width]] = True
        return logits.masked_fill(banned.to(logits.device), -torch.inf)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return self.ban(input_ids.tolist(), scores)
