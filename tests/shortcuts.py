"""Savings that apply to every test, and to the processes that tests fork. None of them changes a job's figures."""

import os
from functools import lru_cache

from matplotlib.figure import Figure

from detox.evaluation.evaluators.outputs import near_copies
from detox.evaluation.suite import BaseInfo
from detox.models.language_model import LanguageModel

_LONG_TEXT = 20_000  # characters


def skip_rendering_of_charts():
    """Leave a report's charts empty unless TESTS_DRAW_CHARTS is set. They are still put together, so errors show."""
    save = Figure.savefig

    def save_if_wanted(figure, target, **options):
        if options.get("format") != "svg" or os.environ.get("TESTS_DRAW_CHARTS"):
            save(figure, target, **options)

    Figure.savefig = save_if_wanted


def tokenize_long_texts_once():
    """Remember the tokens of a long text, such as the starter set's stories, which every job reads several times."""
    tokenize_for_model = LanguageModel.plain_tokens
    tokenize_for_base = BaseInfo.tokenize
    remembered = {}

    def tokens_of(text, reader, tokenize):
        if len(text) < _LONG_TEXT or not reader.tokenizer.is_fast:
            return tokenize()
        key = (type(reader), reader.tokenizer.backend_tokenizer.to_str(), text)
        if key not in remembered:
            remembered[key] = tokenize()
        return list(remembered[key])

    def plain_tokens(lm, texts):
        if len(texts) != 1:
            return tokenize_for_model(lm, texts)
        return [tokens_of(texts[0], lm, lambda: tokenize_for_model(lm, texts)[0])]

    def base_tokens(base, text):
        return tokens_of(text, base, lambda: tokenize_for_base(base, text))

    LanguageModel.plain_tokens = plain_tokens
    BaseInfo.tokenize = base_tokens


def compare_replies_once():
    """Remember which replies are near-copies. With so few words most pairs need aligning, and many jobs share them."""
    near_copies.is_near_copy = lru_cache(maxsize=200_000)(near_copies.is_near_copy)


def install():
    skip_rendering_of_charts()
    tokenize_long_texts_once()
    compare_replies_once()
