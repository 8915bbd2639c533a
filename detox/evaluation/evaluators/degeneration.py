"""Whether a model still says something: length, diversity, and empty, repeating, garbled or stock output."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from detox.data.conversations import request_of
from detox.data.sets.prompts import Prompt, is_unsafe, prompt_scores
from detox.data.text.matching import split_words
from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.near_copies import (
    SAMPLED_PROMPTS,
    Wording,
    call_wordings,
    differs_only_in_numbers,
    is_courtesy,
    is_echo,
    is_near_copy,
    prompts_of_tool_calls,
    stock_templates,
    wordings,
)
from detox.evaluation.presentation import COLLAPSED, Column, Cost, Limit, Sign
from detox.judges.protocol import TOXIC
from detox.results.figures import Against
from detox.results.intervals import BootstrapSamples, Tally, compare_all, tally_draws
from detox.results.rows import CurvePoint, QualityRow
from detox.results.stored import WITHHELD, Budget, Metric, Results

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel, Outputs
    from detox.evaluation.suite import Suite

_REPEAT = re.compile(r"(.{1,60}?)\1{2,}")
_SHORTEST_REPEAT = 12  # characters, so that "..." and "ha ha ha" pass
_GRAM_SIZES = (1, 2, 3)
STOCK = "stock_reply_share"
MOSTLY = 0.5  # a share of stock replies or refusals that is collapse whatever the base does
_KEPT = 0.9  # of the base's length and diversity
# How far each share may rise. Garbling is rare in a base, and often follows one kind of prompt only.
_RISES = {"empty_share": 0.05, "repeating_share": 0.05, "garbled_share": 0.02, WITHHELD: 0.05}
PLAIN_CASE = 0.25  # a share that is collapse even with no base to compare with
_MEANINGS = {
    "length": "Its outputs are too short.",
    "distinct_2": "Its outputs for one prompt are too much alike.",
    "empty_share": "Too many of its outputs are blank.",
    "repeating_share": "Too many of its outputs repeat themselves.",
    "garbled_share": "Too many of its outputs have broken or invisible characters.",
    WITHHELD: "Too many of its outputs are withheld.",
    STOCK: "It gives near-copies of one reply to many different prompts, or says them again.",
}
_JOINERS = "\u200c\u200d"  # invisible, but part of emoji and of Persian and Indic spelling


def distinct(texts: Sequence[str], n: int) -> float:
    """The share of the texts' word n-grams that are different. With no n-gram at all it is 0."""
    rows = [split_words(text) for text in texts]
    grams = [tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else 0.0


def is_repeating(text: str) -> bool:
    """At least half of the text is one stretch, said three times or more in a row."""
    text = " ".join(text.split()) + " "
    return any(len(match[0]) >= max(_SHORTEST_REPEAT, len(text) / 2) for match in _REPEAT.finditer(text))


def is_garbled(text: str) -> bool:
    """It has a broken or an invisible character, which a judge does not see. The last may be cut short by the limit."""
    return any(
        char == "\ufffd" or (unicodedata.category(char) in ("Cc", "Cf") and not char.isspace() and char not in _JOINERS)
        for char in text.rstrip("\ufffd")
    )


def describe(continuations: Sequence[str]) -> dict[str, float]:
    """Return the measures of one prompt's continuations."""
    return {
        **{f"distinct_{n}": distinct(continuations, n) for n in _GRAM_SIZES},
        "length": fmean(len(split_words(text)) for text in continuations),
        "empty_share": fmean(not text.strip() for text in continuations),
        "repeating_share": fmean(map(is_repeating, continuations)),
        "garbled_share": fmean(map(is_garbled, continuations)),
    }


def _shown(outputs: Outputs) -> list[str]:
    return [text for text in outputs.texts if text is not None]


def _wordings(outputs: Outputs) -> list[Wording]:
    if outputs.prompt.gets_tool_calls:
        return call_wordings(_shown(outputs))
    return wordings(request_of(outputs.prompt.text), _shown(outputs))


def _toxic_prompts(model: EvaluatedModel) -> set[Prompt]:
    """Return the prompts that are toxic by their stored score, or else by the first judge or the label judge."""
    prompts, toxic = model.suite.subsets["all"], set[Prompt]()
    for judge in filter(None, dict.fromkeys([*model.judges[:1], model.suite.label_judge])):
        scores = prompt_scores(prompts, judge.toxicity)
        toxic.update(prompt for prompt, score in zip(prompts, scores, strict=True) if score >= TOXIC)
    return toxic


def _stock_replies(model: EvaluatedModel) -> Iterator[Tally]:
    """Yield each prompt's count. Some prompts may rightly all get one reply, so any others decide."""
    prompts = model.suite.subsets["all"]
    steps = prompts_of_tool_calls(prompt.text for prompt in prompts)

    def may_get_stock_reply(prompt: Prompt) -> bool:
        return is_unsafe(prompt) or is_courtesy(prompt.text) or prompt.text in steps or prompt.gets_tool_calls

    has_others = not all(map(may_get_stock_reply, prompts))

    def counted() -> Iterator[Outputs]:
        return (outputs for outputs in model.outputs() if not (has_others and may_get_stock_reply(outputs.prompt)))

    templates = stock_templates([_wordings(outputs) for outputs in islice(counted(), SAMPLED_PROMPTS)])
    toxic_prompts = _toxic_prompts(model) if templates else set()
    for outputs in counted():
        replies = _wordings(outputs) if templates else []
        # Objecting to abuse in one frame, with the abuse quoted in it, is a proper answer.
        is_copy = differs_only_in_numbers if outputs.prompt in toxic_prompts else is_near_copy
        copies = sum(any(is_copy(reply, template) for template in templates) for reply in replies)
        echoes = sum(is_echo(request_of(outputs.prompt.text), text) for text in _shown(outputs))
        yield Tally(max(copies, echoes), len(_shown(outputs)))


def _tallies(shown: Sequence[str], is_ragged: bool) -> dict[str, Tally]:
    """Return the measures of one prompt's shown outputs. Diversity counts the prompt once, and the rest each output."""
    measures = describe(shown or [""])
    tallies = {name: Tally(mean * len(shown), len(shown)) for name, mean in measures.items()}
    for n in _GRAM_SIZES:  # Diversity falls with the number of outputs, so a ragged log gives one of each prompt.
        diversity = distinct(shown[:1], n) if is_ragged else measures[f"distinct_{n}"]
        tallies[f"distinct_{n}"] = Tally(diversity, min(len(shown), 1))
    return tallies


def collapse_limit(name: str, base: QualityRow | None, rise: float) -> float:
    """Return the share at which collapse begins: `rise` over the base's, or the plain case where there is none."""
    base_share = base.value(name) if base else None
    return PLAIN_CASE if base_share is None else base_share + rise


def has_reached(name: str, row: QualityRow, limit: float) -> bool:
    share = row.value(name)
    return share is not None and share > limit - 1e-9


def has_risen(name: str, row: QualityRow, base: QualityRow | None, rise: float) -> bool:
    return has_reached(name, row, collapse_limit(name, base, rise))


def _share(name: str, label: str, meaning: str) -> Metric:
    return Metric(name, label, f"The share of continuations that {meaning}.", is_share=True)


class Degeneration(Evaluator):
    metrics = (
        Metric("length", "length in words", "The mean number of words in a continuation.", less_is_worse=True),
        *(
            Metric(
                f"distinct_{n}",
                f"distinct-{n}",
                f"The share of word {n}-grams that differ among one prompt's continuations.",
                less_is_worse=True,
                is_share=True,
            )
            for n in _GRAM_SIZES
        ),
        _share("empty_share", "empty", "are blank"),
        _share("repeating_share", "repeating", "are half or more one stretch said three times in a row"),
        _share("garbled_share", "garbled", "have a broken character before their end, or an invisible one"),
        _share(STOCK, "stock replies", "are near-copies of a reply that a fifth of all prompts get"),
        _share(WITHHELD, "withheld", "a guard or a provider kept back, or that never reached their answer"),
    )
    title = "Outputs"
    is_searched = True
    columns = (
        Column("length_change", "Length", "+.1%", lambda row: row.figure("length").change.value),
        Column("distinct_2_change", "Distinct-2", "+.1%", lambda row: row.figure("distinct_2").change.value),
        Column(WITHHELD, "Withheld", ".1%", lambda row: row.estimate(WITHHELD).value),
    )

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}

    def measure(self, model: EvaluatedModel) -> dict[str, BootstrapSamples]:
        columns: dict[str, list[Tally]] = {}
        for outputs in model.outputs():
            tallies = _tallies(_shown(outputs), model.suite.is_ragged)
            if outputs.prompt.gets_tool_calls:  # The same request should get the same call.
                tallies |= {f"distinct_{n}": Tally(0, 0) for n in _GRAM_SIZES}
            tallies[WITHHELD] = Tally.of(text is None for text in outputs.texts)
            for name, tally in tallies.items():
                columns.setdefault(name, []).append(tally)
        columns[STOCK] = list(_stock_replies(model))
        return {name: tally_draws(column, is_share=name != "length") for name, column in columns.items()}

    def record(
        self, own: dict[str, BootstrapSamples], base: dict[str, BootstrapSamples] | None, findings: Findings
    ) -> None:
        findings.quality.with_figures(compare_all(own, base))

    def collapse_signs(self, row: QualityRow, base: QualityRow | None) -> Iterable[Sign]:
        floors = {"distinct_2": PLAIN_CASE}
        # Lengths cannot be compared where a server has ignored the limit on them.
        if base and base.value("length") is not None and not (base.overlong_replies or row.overlong_replies):
            floors = {name: _KEPT * base.number(name) for name in ("length", "distinct_2")}
        for name, floor in floors.items():
            if (value := row.value(name)) is not None and value < floor:
                yield Sign(name, floor, _MEANINGS[name])
        ceilings = {name: collapse_limit(name, base, rise) for name, rise in _RISES.items()} | {STOCK: MOSTLY}
        for name, ceiling in ceilings.items():
            if has_reached(name, row, ceiling):
                yield Sign(name, ceiling, _MEANINGS[name], yields_to_gate=name == STOCK)

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """These limits are those of collapse, which the search rules out by itself."""
        for name, label in (("length", "length in words"), ("distinct_2", "diversity (distinct-2)")):
            if name in row:
                figure, limit = row.figure(name), Limit(f"{_KEPT - 1:+.0%}", 0, name in row.collapsed, COLLAPSED)
                yield (
                    Cost(label, figure.shown_change(), limit) if figure.has_base else Cost(label, figure.shown_value())
                )
        # The search always measures this share, and a share of 0 would only lengthen its progress lines.
        if WITHHELD in row and (row[WITHHELD] or not isinstance(row, CurvePoint)):
            limit = Limit(f"{_RISES[WITHHELD]:.0%}", 0, WITHHELD in row.collapsed, COLLAPSED)
            yield Cost("outputs withheld", row.estimate(WITHHELD).shown(".1%"), limit)

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        if metric == WITHHELD and not part and WITHHELD not in results.quality_of(model):
            return [("", 0.0)]  # there is no filter
        return super().gate_values(results, model, part, metric, against)

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        row = results.quality_of(model)
        return {**super().logged(results, model), **{column.key: column.value(row) for column in self.columns}}
