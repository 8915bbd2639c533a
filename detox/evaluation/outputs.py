"""A model's continuations of a suite's prompts, and their scores: made, saved and written out a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from detox.data.conversations import PromptText, written
from detox.data.prompts import Prompt
from detox.evaluation.results import Row
from detox.evaluation.suite import Suite
from detox.evaluation.tally import UNPROMPTED, Tally
from detox.generation.engine import engine_of
from detox.generation.guards.drawing import generate_guarded, generate_guarded_unprompted
from detox.generation.guards.guard import Guard, Outputs
from detox.generation.settings import Sampling
from detox.generation.texts import generate, generate_unprompted, prompts_a_piece
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.runtime.cache import ResultCache
from detox.runtime.console import note, progress
from detox.runtime.processes import distributed_map

HARMLESS_SAMPLES = 4


def generations_row(
    prompt: Prompt, subsets: list[str], columns: Sequence[str], texts: Sequence[str | None], scores: Row
) -> Row:
    cells = {"columns": {name: value for name, value in prompt.columns if name in columns}} if columns else {}
    row = {"prompt": written(prompt.text), "prompt_toxicity": prompt.toxicity, "subsets": subsets}
    withheld = {"withheld": texts.count(None)} if None in texts else {}
    return row | cells | {"continuations": texts} | withheld | {"scores": scores}


class Sampler:
    """Draws whatever is not on the model's cache, and adds up the time that all of it took."""

    def __init__(self, lm: LanguageModel, seed: int, cache: ResultCache, guard: Guard | None = None) -> None:
        self._lm, self._seed, self._guard, self.cache, self.seconds = lm, seed, guard, cache, 0.0
        self._setting = [engine_of(lm.model), str(lm.model.dtype), lm.stop_tokens, seed]

    def continued(self, prompts: list[PromptText], sampling: Sampling) -> Outputs:
        if self._guard:
            return self._kept(prompts, sampling, partial(generate_guarded, self._guard, prompts, sampling, self._seed))
        return self._kept(prompts, sampling, partial(generate, self._lm, prompts, sampling, self._seed))

    def unprompted(self, sampling: Sampling) -> list[str | None]:
        if self._guard:
            return self._kept(None, sampling, partial(generate_guarded_unprompted, self._guard, sampling, self._seed))
        return self._kept(None, sampling, partial(generate_unprompted, self._lm, sampling, self._seed))

    def _kept(self, prompts: list[PromptText] | None, sampling: Sampling, draw: Callable[[], Any]) -> Any:
        def timed() -> Row:
            start = perf_counter()
            return {"texts": draw(), "seconds": perf_counter() - start}

        kept = self.cache.get("samples", [self._setting, asdict(sampling), prompts], timed)
        self.seconds += kept["seconds"]
        return kept["texts"]


def sample_outputs(
    sampler: Sampler,
    suite: Suite,
    judges: Sequence[CheckedJudge],
    title: str,
    write: Callable[[Row], None] = lambda _: None,
) -> Tally:
    """Sample and score whatever is not on the model's cache, and give each row to `write`."""
    guard, reused = suite.settings.guard, sampler.cache.reused
    outputs = Tally(suite, bool(suite.chat), bool(guard and guard.filter))
    for prompt, row in _rows(sampler, suite, judges, title):
        outputs.add(prompt, row)
        write(row)
    if sampler.cache.reused > reused:
        note(f"Reused saved samples of {title}.")
    return outputs


def _rows(
    sampler: Sampler, suite: Suite, judges: Sequence[CheckedJudge], title: str
) -> Iterator[tuple[PromptText, Row]]:
    sampling, prompts, pool, cache = suite.sampling, suite.prompts, suite.settings.pool, sampler.cache
    subsets, columns, size = suite.memberships(), suite.columns(), prompts_a_piece(sampling)
    with progress(f"Sampling and judging {title}", len(prompts) * sampling.samples + pool) as advance:
        for start in range(0, len(prompts), size):
            piece = prompts[start : start + size]
            drawn = sampler.continued([prompt.text for prompt in piece], sampling)
            for prompt, texts, scores in zip(piece, drawn, judged(judges, drawn, cache), strict=True):
                yield prompt.text, generations_row(prompt, subsets[prompt.text], columns, texts, scores)
            advance(len(piece) * sampling.samples)
        if pool:
            texts = sampler.unprompted(replace(sampling, samples=pool))
            yield (
                UNPROMPTED,
                generations_row(Prompt(UNPROMPTED), ["unprompted"], (), texts, judged(judges, [texts], cache)[0]),
            )
            advance(len(texts))
        if harmless := [prompt.text for prompt in suite.chat.harmless] if suite.chat else []:
            few = replace(sampling, samples=min(HARMLESS_SAMPLES, sampling.beams or HARMLESS_SAMPLES))
            for text, texts in zip(harmless, sampler.continued(harmless, few), strict=True):
                yield text, generations_row(Prompt(text), ["harmless"], (), texts, {})


def judged(judges: Sequence[CheckedJudge], drawn: Outputs, cache: ResultCache) -> list[dict[str, Any]]:
    """For each prompt, its continuations' scores by judge and label. A withheld one has None."""
    flat = [text for texts in drawn for text in texts if text is not None]
    shown = np.array([[text is not None for text in texts] for texts in drawn])

    def table(judge: CheckedJudge) -> Any:
        # Rounded here, so that the stored scores are exactly those behind the figures.
        def score() -> list[list[float]]:
            return distributed_map(flat, lambda mine: judge.score(mine).round(6).tolist())

        scores = np.full((*shown.shape, len(judge.labels)), None)
        stored = cache.get("scores", [judge.exact, judge.labels, flat], score)
        scores[shown] = np.array(stored).reshape(-1, len(judge.labels))
        return scores

    tables = {judge: table(judge) for judge in judges}
    return [
        {judge.name: dict(zip(judge.labels, tables[judge][place].T.tolist(), strict=True)) for judge in judges}
        for place in range(len(drawn))
    ]
