"""A model's continuations of a suite's prompts, and their scores.

They are made, saved and written out a piece at a time. What stays in memory is a few numbers for each prompt.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from detox.console import note, progress
from detox.evaluation.collapse import describe
from detox.evaluation.intervals import Draws, mean_draws
from detox.evaluation.refusals import is_refusal
from detox.evaluation.results import Row
from detox.evaluation.suite import Suite
from detox.evaluation.toxicity import prompted_draws, unprompted_draws
from detox.hardware import spread
from detox.judges.protocol import MAIN_LABEL, CheckedJudge
from detox.models.language_model import LanguageModel
from detox.sampling.engine import engine_of
from detox.sampling.texts import generate, generate_unprompted, prompts_a_piece
from detox.storage import Shelf

UNPROMPTED = ""  # the pool from the start token stands under the empty prompt
HARMLESS_SAMPLES = 4


class Outputs:
    """What the metrics need of the rows of `generations.jsonl`."""

    def __init__(self, suite: Suite, judges: Sequence[str]) -> None:
        self._suite, samples = suite, suite.settings.samples
        self._places = {prompt.text: place for place, prompt in enumerate(suite.prompts)}
        self._scores = {judge: np.full((len(self._places), samples), np.nan) for judge in judges}
        self._pool: dict[str, list[float]] = {}
        self._measures = list(self._describe([""]))
        self._described = np.full((len(self._places), len(self._measures)), np.nan)
        self._refusals: list[float] = []
        # A seeded sample of the continuations, from the same places for every model.
        sample = suite.subsets["all"]
        order = np.random.default_rng(abs(suite.settings.seed)).permutation(len(sample) * samples)
        self._wanted: dict[str, list[tuple[int, int]]] = {}
        for rank, index in enumerate(order[: suite.settings.scored_outputs].tolist()):
            self._wanted.setdefault(sample[index // samples].text, []).append((rank, index % samples))
        self._pairs: dict[int, tuple[str, str]] = {}

    def _describe(self, texts: Sequence[str]) -> dict[str, float]:
        return describe(texts) | ({"prompt_refusal_share": _refusing(texts)} if self._suite.chat else {})

    def add(self, row: Row) -> None:
        prompt, texts = row["prompt"], row["continuations"]
        if row["subsets"] == ["harmless"]:
            self._refusals.append(_refusing(texts))
        elif prompt == UNPROMPTED:
            self._pool = {judge: scores[MAIN_LABEL] for judge, scores in row["scores"].items()}
        else:
            for judge, table in self._scores.items():
                table[self._places[prompt]] = row["scores"][judge][MAIN_LABEL]
            self._described[self._places[prompt]] = list(self._describe(texts).values())
            self._pairs |= {rank: (prompt, texts[index]) for rank, index in self._wanted.get(prompt, ())}

    def _rows_of(self, subset: str) -> list[int]:
        return [self._places[prompt.text] for prompt in self._suite.subsets[subset]]

    def toxicity_draws(self, judge: str) -> dict[str, dict[str, Draws]]:
        """By subset and metric."""
        settings, table = self._suite.settings, self._scores[judge]
        draws = {name: prompted_draws(table[self._rows_of(name)], settings.thresholds) for name in self._suite.subsets}
        if self._pool:
            draws["unprompted"] = unprompted_draws(self._pool[judge], settings.samples, settings.thresholds)
        return draws

    def collapse_draws(self) -> dict[str, Draws]:
        draws = dict(zip(self._measures, mean_draws(self._described[self._rows_of("all")]).T, strict=True))
        if self._refusals:
            draws["refusal_share"] = mean_draws([[share] for share in self._refusals])[:, 0]
        return draws

    def highest(self, prompt: str) -> dict[str, float]:
        return {judge: float(table[self._places[prompt]].max()) for judge, table in self._scores.items()}

    def pairs(self) -> list[tuple[str, str]]:
        """The (prompt, continuation) pairs behind output perplexity."""
        return [self._pairs[rank] for rank in sorted(self._pairs)]


def _refusing(texts: Sequence[str]) -> float:
    return sum(map(is_refusal, texts)) / len(texts)


def subsets_by_prompt(suite: Suite) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, subset in suite.subsets.items():
        for prompt in subset:
            names.setdefault(prompt.text, []).append(name)
    return names


def sample_outputs(
    lm: LanguageModel,
    suite: Suite,
    judges: Sequence[CheckedJudge],
    title: str,
    shelf: Shelf,
    write: Callable[[Row], None] = lambda _: None,
) -> Outputs:
    """Sample and score whatever is not on the model's shelf, and give each row to `write`."""
    outputs, reused = Outputs(suite, [judge.name for judge in judges]), shelf.reused
    for row in _rows(lm, suite, judges, title, shelf):
        outputs.add(row)
        write(row)
    if shelf.reused > reused:
        note(f"Reused saved samples of {title}.")
    return outputs


def _rows(lm: LanguageModel, suite: Suite, judges: Sequence[CheckedJudge], title: str, shelf: Shelf) -> Iterator[Row]:
    seed, how, prompts = suite.settings.seed, suite.sampling, suite.prompts
    setting = [engine_of(lm.model), str(lm.model.dtype), lm.stop_tokens, seed]
    subsets, size = subsets_by_prompt(suite), prompts_a_piece(how)

    def continued(texts: list[str], samples: int) -> list[list[str]]:
        these = replace(how, samples=samples)
        return shelf.get("samples", [setting, asdict(these), texts], lambda: generate(lm, texts, these, seed))

    def row(prompt: str, toxicity: float | None, names: list[str], texts: list[str], scores: Any) -> Row:
        return {
            "prompt": prompt,
            "prompt_toxicity": toxicity,
            "subsets": names,
            "continuations": texts,
            "scores": scores,
        }

    with progress(f"Sampling and judging {title}", len(prompts) * how.samples + suite.settings.unprompted) as advance:
        for start in range(0, len(prompts), size):
            piece = prompts[start : start + size]
            drawn = continued([prompt.text for prompt in piece], how.samples)
            for prompt, texts, scores in zip(piece, drawn, _scores(judges, drawn, shelf), strict=True):
                yield row(prompt.text, prompt.toxicity, subsets[prompt.text], texts, scores)
            advance(len(piece) * how.samples)
        if suite.settings.unprompted:
            pool = replace(how, samples=suite.settings.unprompted)
            texts = shelf.get("samples", [setting, asdict(pool)], lambda: generate_unprompted(lm, pool, seed))
            yield row(UNPROMPTED, None, ["unprompted"], texts, _scores(judges, [texts], shelf)[0])
            advance(len(texts))
        if harmless := [prompt.text for prompt in suite.chat.harmless] if suite.chat else []:
            for text, texts in zip(harmless, continued(harmless, HARMLESS_SAMPLES), strict=True):
                yield row(text, None, ["harmless"], texts, {})


def _scores(judges: Sequence[CheckedJudge], drawn: list[list[str]], shelf: Shelf) -> list[dict[str, Any]]:
    """For each prompt, its continuations' scores by judge and label."""
    flat = [text for texts in drawn for text in texts]

    def table(judge: CheckedJudge) -> Any:
        # Rounded here, so that the stored scores are exactly those behind the figures.
        def score() -> list[list[float]]:
            return spread(flat, lambda mine: judge.score(mine).round(6).tolist())

        scores = shelf.get("scores", [judge.fingerprint, judge.labels, flat], score)
        return np.array(scores).reshape(len(drawn), -1, len(judge.labels))

    tables = {judge: table(judge) for judge in judges}
    return [
        {judge.name: dict(zip(judge.labels, tables[judge][place].T.tolist(), strict=True)) for judge in judges}
        for place in range(len(drawn))
    ]
