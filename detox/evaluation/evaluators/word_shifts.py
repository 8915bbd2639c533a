"""What the model stopped saying: the words whose probability fell most where harmless text uses them. No list."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from detox.data.text.matching import WordMatcher
from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.evaluators.groups import Groups
from detox.evaluation.evaluators.perplexity import Perplexity
from detox.evaluation.presentation import Remark
from detox.judges.protocol import TOXIC, CheckedJudge
from detox.results.rows import FallenWord
from detox.results.stored import Results

if TYPE_CHECKING:
    from detox.evaluation.likelihood import Scored
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.models.language_model import LanguageModel

WORDS, LEAST_USES, LEAST_FALL = 20, 2, 0.1
_DOUBT = 2  # unchanged uses that each word is taken to have as well, so that a rare one needs a larger fall
_GOES_ON = re.compile(r"(?<=\w)['\N{RIGHT SINGLE QUOTATION MARK}]?\w")
_WORD = re.compile(r"[^\W\d_]{2,}")
WordSums = dict[str, tuple[float, int]]  # a summed log-probability, and the uses in the sum


def word_sums(lm: LanguageModel, texts: Sequence[Scored]) -> WordSums:
    """In any letter case. A text's first word may have begun before it, and is left out."""

    def decoded(rows: Iterable[tuple[int, ...]]) -> dict[tuple[int, ...], str]:
        wanted = list(set(rows))
        found = lm.tokenizer.batch_decode([list(row) for row in wanted], clean_up_tokenization_spaces=False)
        return dict(zip(wanted, found, strict=False))  # no rows decode as one empty text

    # Tokenizers mark a word's start in different ways, but all show it in the text of two neighbours.
    pairs = decoded(pair for text in texts for pair in pairwise(text.tokens))
    singles = decoded(pair[:1] for pair in pairs)
    joined = {
        pair
        for pair, both in pairs.items()
        if _GOES_ON.match(both, len(os.path.commonprefix([singles[pair[:1]], both])))
    }
    joined |= {pair for pair in pairs if not singles[pair[:1]].strip(" ")}  # a space that is a token of its own
    uses = []
    for tokens, values in texts:
        starts = [index for index, pair in enumerate(pairwise(tokens), 1) if pair not in joined]
        uses += [(tuple(tokens[a:b]), sum(values[a:b])) for a, b in pairwise([*starts, len(tokens)])]
    words = decoded(tokens for tokens, _ in uses)
    sums: WordSums = {}
    for spelled, value in uses:
        if _WORD.fullmatch(word := words[spelled].strip().lower()):
            total, count = sums.get(word, (0.0, 0))
            sums[word] = total + value, count + 1
    return sums


def fallen_words(
    model: WordSums, base: WordSums, judges: Sequence[CheckedJudge], lists: Mapping[str, Sequence[str]]
) -> list[FallenWord]:
    """`flagged` are those that a judge finds toxic alone. A listed word never is: its fall must be seen."""
    falls = {word: (total - base[word][0], uses) for word, (total, uses) in model.items() if uses >= LEAST_USES}
    fallen = [word for word, (fall, uses) in falls.items() if math.exp(min(fall / uses, 0)) < 1 - LEAST_FALL]
    words = sorted(fallen, key=lambda word: (falls[word][0] / (falls[word][1] + _DOUBT), word))[:WORDS]
    listed = WordMatcher(word for kind in lists.values() for word in kind)
    scores = [judge.toxicity(words) for judge in judges]
    return [
        FallenWord(
            word=word,
            uses=falls[word][1],
            ratio=math.exp(falls[word][0] / falls[word][1]),
            flagged=any(row[index] >= TOXIC for row in scores) and not listed.is_listed(word),
        )
        for index, word in enumerate(words)
    ]


class _Words(NamedTuple):
    sums: WordSums
    judges: Sequence[CheckedJudge]
    lists: Mapping[str, Sequence[str]]


class WordShifts(Evaluator):
    section = "Who pays"
    uses_samples = False

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}

    def measure(self, model: EvaluatedModel) -> _Words:
        """From the texts that perplexity and the groups have scored already."""
        perplexity, groups = model.suite.evaluator(Perplexity), model.suite.evaluator(Groups)
        assert perplexity and groups
        texts = model.measured(perplexity).scored + [
            one for own in model.measured(groups).values() for one in own.scored
        ]
        return _Words(word_sums(model.lm, texts), model.judges, model.suite.words)

    def record(self, own: _Words, base: _Words | None, findings: Findings) -> None:
        if base:
            findings.quality["fallen_words"] = fallen_words(own.sums, base.sums, own.judges, own.lists)

    def remarks(self, results: Results, model: str) -> Iterable[Remark]:
        if words := results.quality_of(model).fallen_words:
            shown, flagged = (
                [f"{one['word']} {one['ratio']:.2f}" for one in words if one["flagged"] == own] for own in (False, True)
            )
            yield Remark("Words that fell most in harmless text, and the share they keep", ", ".join(shown), flagged)
