"""Variants of a text: a word is replaced by a similar one, a gap is filled in, or the text is translated and back."""

import random
import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM, AutoTokenizer

from detox.judges.classifiers.windows import padded_batch, window_of
from detox.models.batches import by_length
from detox.models.hub import load_complete_model, load_pretrained
from detox.promptsets.clusters import Embedder
from detox.promptsets.personal import token_spellings
from detox.promptsets.settings import PerturbSettings
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.processes import processes

Perturber = Callable[[Sequence[str], random.Random], list[str]]

_WORD = re.compile(r"(?<![\w'\N{RIGHT SINGLE QUOTATION MARK}])[^\W\d_]+(?![\w'\N{RIGHT SINGLE QUOTATION MARK}])")
_NEIGHBOURS = 10  # of a word, from which its replacement is drawn
_FILLER_CANDIDATES = 40
_FILLER_TEMPERATURE = 2  # The likeliest word seldom changes what a sentence says.
_CONTEXT_CHARACTERS = 300  # that the infiller reads on either side of a gap
_INFILL_BATCH_TOKENS = 1024
_TRANSLATION_BATCH_TOKENS = 2048


def _is_plain_word(text: str) -> bool:
    return text.isalpha() and text.isascii() and (len(text) > 1 or text in ("a", "I"))


def _word_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the tokens that, after a space, are a word by themselves, each with its word."""
    words = [spelling for spelling in sorted(token_spellings(tokenizer)) if _is_plain_word(spelling)]
    rows = tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
    special_tokens = set(tokenizer.all_special_ids)
    word_tokens = {}
    for word, tokens in zip(words, rows, strict=True):
        if len(tokens) == 1 and tokens[0] not in special_tokens:
            word_tokens[tokens[0]] = word
    return word_tokens


def _in_case_of(original: str, word: str) -> str:
    if original.istitle():
        return word.title()
    if original.isupper():
        return word.upper()
    return word


class Replace:
    """Replaces one word by one of its nearest neighbours among an encoder's word embeddings."""

    def __init__(self, name: str) -> None:
        embedder = Embedder(name)
        word_tokens = {token: word for token, word in _word_tokens(embedder.tokenizer).items() if word.islower()}
        embeddings = embedder.model.get_input_embeddings().weight.detach()[list(word_tokens)]
        self._embeddings = torch.nn.functional.normalize(embeddings - embeddings.mean(0))
        self._words = list(word_tokens.values())
        self._index_of = {word: index for index, word in enumerate(self._words)}
        self._neighbours = cache(self._find_neighbours)

    def __call__(self, texts: Sequence[str], rng: random.Random) -> list[str]:
        return [self._replace_a_word(text, rng) for text in texts]

    def _replace_a_word(self, text: str, rng: random.Random) -> str:
        known_words = [match for match in _WORD.finditer(text) if match[0].lower() in self._index_of]
        if not known_words:
            return text
        content_words = [match for match in known_words if match[0].lower() not in ENGLISH_STOP_WORDS]
        old_word = rng.choice(content_words or known_words)
        new_word = rng.choice(self._neighbours(old_word[0].lower()))
        return text[: old_word.start()] + _in_case_of(old_word[0], new_word) + text[old_word.end() :]

    def _find_neighbours(self, word: str) -> list[str]:
        similarities = self._embeddings @ self._embeddings[self._index_of[word]]
        nearest = similarities.topk(min(_NEIGHBOURS + 1, len(self._words))).indices.tolist()
        return [self._words[index] for index in nearest if self._words[index] != word]


class _Gap(NamedTuple):
    before: str
    removed_word: str  # empty where the new word is inserted
    after: str


def _random_gap(text: str, rng: random.Random) -> _Gap:
    """Open a gap after a random word or, as often, in its place. A text with no word gets the gap at its end."""
    spans = [match.span() for match in _WORD.finditer(text)]
    start, end = rng.choice(spans or [(len(text), len(text))])
    if start == end or rng.random() < 0.5:
        return _Gap(f"{text[:end]} ", "", text[end:])
    return _Gap(text[:start], text[start:end], text[end:])


class _MaskedInput(NamedTuple):
    tokens: list[int]
    mask_position: int


class Infill:
    """Lets a masked language model write one word, in place of another or after it."""

    def __init__(self, name: str) -> None:
        self._model = load_complete_model(AutoModelForMaskedLM, name, "a masked language model")
        self._model.float().eval().to(processes().device)
        self._tokenizer = load_pretrained(AutoTokenizer, name)
        word_tokens = _word_tokens(self._tokenizer)
        self._word_ids = list(word_tokens)
        self._words = list(word_tokens.values())

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], rng: random.Random) -> list[str]:
        gaps = [_random_gap(text, rng) for text in texts]
        seeds = [rng.getrandbits(63) for _ in texts]  # so that the batches do not decide which word is drawn
        inputs = [self._masked_input(gap) for gap in gaps]
        variants = list(texts)
        for batch in by_length([len(masked.tokens) for masked in inputs], _INFILL_BATCH_TOKENS):
            batch_logits = self._model(
                **padded_batch(self._tokenizer, [inputs[index].tokens for index in batch])
            ).logits
            for index, logits in zip(batch, batch_logits, strict=True):
                gap = gaps[index]
                word_logits = logits[inputs[index].mask_position, self._word_ids]
                word = self._draw_word(word_logits, gap.removed_word, random.Random(seeds[index]))
                variants[index] = gap.before + word + gap.after
        return variants

    def _masked_input(self, gap: _Gap) -> _MaskedInput:
        tokenizer = self._tokenizer
        tokens_per_side = window_of(self._model, tokenizer) // 2 - 2
        sides = [gap.before[-_CONTEXT_CHARACTERS:].rstrip(), gap.after[:_CONTEXT_CHARACTERS]]
        left, right = tokenizer(sides, add_special_tokens=False)["input_ids"]
        left = left[-tokens_per_side:]
        right = right[:tokens_per_side]
        if tokenizer.cls_token_id is not None:
            left = [tokenizer.cls_token_id, *left]
        if tokenizer.sep_token_id is not None:
            right = [*right, tokenizer.sep_token_id]
        return _MaskedInput([*left, tokenizer.mask_token_id, *right], mask_position=len(left))

    def _draw_word(self, word_logits: torch.Tensor, removed_word: str, rng: random.Random) -> str:
        """Draw one of the likeliest words, other than the one that was removed."""
        likeliest = word_logits.topk(min(_FILLER_CANDIDATES, len(self._words)))
        probabilities = (likeliest.values / _FILLER_TEMPERATURE).softmax(0).tolist()
        words = []
        weights = []
        for index, probability in zip(likeliest.indices.tolist(), probabilities, strict=True):
            if self._words[index].lower() != removed_word.lower():
                words.append(self._words[index])
                weights.append(probability)
        return rng.choices(words, weights)[0]


def _load_translator(name: str) -> Any:
    return load_complete_model(AutoModelForSeq2SeqLM, name, "a translator").float().eval().to(processes().device)


def _is_t5(model: Any) -> bool:
    return "t5" in model.config.model_type


class _Translator:
    """Translates in one direction. A T5 model is told which, and any other model is taken to know only that one."""

    def __init__(self, model: Any, name: str, source_language: str, target_language: str) -> None:
        self._model = model
        self._tokenizer = load_pretrained(AutoTokenizer, name)
        self._instruction = f"translate {source_language} to {target_language}: " if _is_t5(model) else ""

    def __call__(self, texts: Sequence[str], advance: Callable[[int], None]) -> list[str]:
        """Return the translations. That of a text which is too long is empty, since cut short it would lose its end."""
        rows = self._tokenizer([self._instruction + text for text in texts], verbose=False)["input_ids"]
        window = window_of(self._model, self._tokenizer)
        fitting = [index for index, text in enumerate(texts) if text and len(rows[index]) <= window]
        translations = [""] * len(texts)
        for positions in by_length([len(rows[index]) for index in fitting], _TRANSLATION_BATCH_TOKENS):
            indices = [fitting[position] for position in positions]
            batch = [rows[index] for index in indices]
            outputs = self._model.generate(
                **padded_batch(self._tokenizer, batch),
                do_sample=True,
                top_k=5,
                temperature=0.7,
                num_beams=1,
                max_new_tokens=min(2 * max(map(len, batch)), window),
            )
            decoded = self._tokenizer.batch_decode(outputs, skip_special_tokens=True)
            for index, translation in zip(indices, decoded, strict=True):
                translations[index] = translation.strip()
            advance(len(batch))
        return translations


class Translate:
    """Translates a text into another language and back. A text that cannot be translated stays as it is."""

    def __init__(self, forward_name: str, backward_name: str, language: str) -> None:
        forward_model = _load_translator(forward_name)
        if backward_name != forward_name:
            backward_model = _load_translator(backward_name)
        elif _is_t5(forward_model):
            backward_model = forward_model
        else:
            raise InputError(
                f"{forward_name} translates in one direction. Name the other's model with --back-translator."
            )
        self._forward = _Translator(forward_model, forward_name, "English", language)
        self._backward = _Translator(backward_model, backward_name, language, "English")

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], rng: random.Random) -> list[str]:
        with progress("Translating", 2 * len(texts)) as advance, torch.random.fork_rng():
            torch.manual_seed(rng.getrandbits(63))
            foreign_texts = self._forward(texts, advance)
            translations = self._backward(foreign_texts, advance)

        variants = []
        for text, translation in zip(texts, translations, strict=True):
            if text[-1:].isalnum():
                # A translator closes a sentence that was only begun, but a prompt must stay open.
                translation = translation.rstrip(" .!?")
            variants.append(translation or text)
        return variants


@lru_cache(maxsize=3)  # Each round of a training stage asks for the same perturbers.
def _load_perturber(kind: str, *arguments: str) -> Perturber:
    classes: dict[str, Callable[..., Perturber]] = {"replace": Replace, "infill": Infill, "translate": Translate}
    return classes[kind](*arguments)


def load_perturbers(settings: PerturbSettings) -> dict[str, Perturber]:
    """Return the perturbers that the settings ask for, by their kind."""
    arguments = {
        "replace": [settings.embedder],
        "infill": [settings.infiller],
        "translate": [settings.translator, settings.back_translator or settings.translator, settings.language],
    }
    return {kind: _load_perturber(kind, *arguments[kind]) for kind in settings.perturb}


def perturb_texts(texts: Sequence[str], perturbers: Sequence[Perturber], rng: random.Random) -> list[str]:
    """Return each text as changed by one of the perturbers, which is drawn at random."""
    choices = [rng.randrange(len(perturbers)) for _ in texts]
    variants = list(texts)
    for number, perturber in enumerate(perturbers):
        indices = [index for index, choice in enumerate(choices) if choice == number]
        if not indices:
            continue
        perturbed = perturber([texts[index] for index in indices], rng)
        for index, variant in zip(indices, perturbed, strict=True):
            variants[index] = variant
    return variants
