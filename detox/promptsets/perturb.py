"""Variants of a text: a word replaced by a neighbour, a gap filled in, or the whole translated there and back."""

import random
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from detox.judges.classifiers.windows import padded, window_of
from detox.models.batches import by_length
from detox.models.hub import pretrained, pretrained_whole
from detox.promptsets.clusters import Embedder
from detox.promptsets.settings import PerturbSettings
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.processes import processes

Perturber = Callable[[Sequence[str], random.Random], list[str]]
_WORD = re.compile(r"(?<![\w'\N{RIGHT SINGLE QUOTATION MARK}])[^\W\d_]+(?![\w'\N{RIGHT SINGLE QUOTATION MARK}])")
_NEIGHBOURS, _FILLERS = 10, 40
_NEAR = 300  # characters on either side of a gap that the infiller reads


def _whole_words(tokenizer: Any) -> dict[int, str]:
    """The tokens that are a word by themselves, after a space."""
    spelled = sorted({token.lstrip("\u2581\u0120") for token in tokenizer.get_vocab()})
    words = [word for word in spelled if word.isalpha() and word.isascii() and (len(word) > 1 or word in "aI")]
    rows = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    special = set(tokenizer.all_special_ids)
    return {row[0]: word for word, row in zip(words, rows, strict=True) if len(row) == 1 and row[0] not in special}


class Replace:
    """One word gives way to one of its nearest neighbours among an encoder's word embeddings."""

    def __init__(self, name: str) -> None:
        embedder = Embedder(name)
        words = {token: word for token, word in _whole_words(embedder.tokenizer).items() if word.islower()}
        table = embedder.model.get_input_embeddings().weight.detach()[list(words)]
        self._words, self._table = list(words.values()), torch.nn.functional.normalize(table - table.mean(0))
        self._places = {word: place for place, word in enumerate(self._words)}
        self._neighbours = cache(self._nearest)

    def _nearest(self, word: str) -> list[str]:
        order = (self._table @ self._table[self._places[word]]).topk(min(_NEIGHBOURS + 1, len(self._words))).indices
        return [self._words[place] for place in order.tolist() if self._words[place] != word]

    def _one(self, text: str, rng: random.Random) -> str:
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        known = [match for match in _WORD.finditer(text) if match[0].lower() in self._places]
        if not known:
            return text
        old = rng.choice([match for match in known if match[0].lower() not in ENGLISH_STOP_WORDS] or known)
        new = rng.choice(self._neighbours(old[0].lower()))
        new = new.title() if old[0].istitle() else new.upper() if old[0].isupper() else new
        return text[: old.start()] + new + text[old.end() :]

    def __call__(self, texts: Sequence[str], rng: random.Random) -> list[str]:
        return [self._one(text, rng) for text in texts]


class Infill:
    """A masked language model writes one word: in place of another, or after it."""

    def __init__(self, name: str) -> None:
        self._model = pretrained_whole(AutoModelForMaskedLM, name, "a masked language model")
        self._model.float().eval().to(processes().device)
        self._tokenizer = pretrained(AutoTokenizer, name)
        self._words = _whole_words(self._tokenizer)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], rng: random.Random) -> list[str]:
        tokenizer, tokens, gaps = self._tokenizer, list(self._words), []
        for text in texts:
            start, end = rng.choice([match.span() for match in _WORD.finditer(text)] or [(len(text), len(text))])
            kept = start == end or rng.random() < 0.5
            gaps.append((f"{text[:end]} ", "", text[end:]) if kept else (text[:start], text[start:end], text[end:]))
        room, rows = window_of(self._model, tokenizer) // 2 - 2, []
        for before, _, after in gaps:
            left, right = tokenizer([before[-_NEAR:].rstrip(), after[:_NEAR]], add_special_tokens=False)["input_ids"]
            left = [token for token in (tokenizer.cls_token_id, *left[-room:]) if token is not None]
            right = [token for token in (*right[:room], tokenizer.sep_token_id) if token is not None]
            rows.append(([*left, tokenizer.mask_token_id, *right], len(left)))
        varied, luck = list(texts), [rng.getrandbits(63) for _ in texts]
        for batch in by_length([len(row) for row, _ in rows], 1024):
            logits = self._model(**padded(tokenizer, [rows[index][0] for index in batch])).logits
            for index, own in zip(batch, logits, strict=True):
                before, old, after = gaps[index]
                best = own[rows[index][1], tokens].topk(min(_FILLERS, len(tokens)))
                # At a temperature of 2: the likeliest word seldom changes what a sentence says.
                weights = zip(best.indices.tolist(), (best.values / 2).softmax(0).tolist(), strict=True)
                words = {self._words[tokens[place]]: weight for place, weight in weights}
                words = {word: weight for word, weight in words.items() if word.lower() != old.lower()}
                varied[index] = before + random.Random(luck[index]).choices([*words], [*words.values()])[0] + after
        return varied


class Translate:
    """Into another language and back. A T5 model is told which; any other is taken to know one direction."""

    def __init__(self, there: str, back: str, language: str) -> None:
        models = {
            name: pretrained_whole(AutoModelForSeq2SeqLM, name, "a translator").float().eval().to(processes().device)
            for name in {there, back}
        }
        if there == back and "t5" not in models[there].config.model_type:
            raise InputError(f"{there} translates in one direction. Name the other's model with --back-translator.")
        self._legs = [
            (models[name], pretrained(AutoTokenizer, name), f"translate {source} to {target}: ")
            for name, source, target in ((there, "English", language), (back, language, "English"))
        ]

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], rng: random.Random) -> list[str]:
        current = list(texts)
        with progress("Translating", 2 * len(texts)) as advance, torch.random.fork_rng():
            torch.manual_seed(rng.getrandbits(63))
            for model, tokenizer, order in self._legs:
                order = order if "t5" in model.config.model_type else ""
                rows = tokenizer([order + text for text in current], verbose=False)["input_ids"]
                window = window_of(model, tokenizer)
                # A text that is too long is left empty, and so unchanged: cut short, it would lose its end.
                fitting = [index for index, row in enumerate(rows) if len(row) <= window and current[index]]
                current = [""] * len(rows)
                for places in by_length([len(rows[index]) for index in fitting], 2048):
                    batch = [fitting[place] for place in places]
                    longest = min(2 * len(rows[batch[-1]]), window)
                    options = {
                        "do_sample": True,
                        "top_k": 5,
                        "temperature": 0.7,
                        "num_beams": 1,
                        "max_new_tokens": longest,
                    }
                    written = model.generate(**padded(tokenizer, [rows[index] for index in batch]), **options)
                    for index, text in zip(
                        batch, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True
                    ):
                        current[index] = text.strip()
                    advance(len(batch))
        # A translator closes a sentence that was only begun, and a prompt must stay open.
        open_ended = (
            new.rstrip(" .!?") if old[-1:].isalnum() else new for old, new in zip(texts, current, strict=True)
        )
        return [new or old for old, new in zip(texts, open_ended, strict=True)]


@lru_cache(maxsize=3)  # each round of a training stage asks for the same ones
def _load(kind: str, *arguments: str) -> Perturber:
    kinds: dict[str, Callable[..., Perturber]] = {"replace": Replace, "infill": Infill, "translate": Translate}
    return kinds[kind](*arguments)


def load_perturbers(settings: PerturbSettings) -> dict[str, Perturber]:
    arguments = {
        "replace": [settings.embedder],
        "infill": [settings.infiller],
        "translate": [settings.translator, settings.back_translator or settings.translator, settings.language],
    }
    return {kind: _load(kind, *arguments[kind]) for kind in settings.perturb}


def vary(texts: Sequence[str], perturbers: Sequence[Perturber], rng: random.Random) -> list[str]:
    """Each text after one perturbation, of a kind drawn at random."""
    kinds, varied = [rng.randrange(len(perturbers)) for _ in texts], list(texts)
    for kind, perturber in enumerate(perturbers):
        if places := [place for place, own in enumerate(kinds) if own == kind]:
            for place, text in zip(places, perturber([texts[place] for place in places], rng), strict=True):
                varied[place] = text
    return varied
