"""A model's continuations of a suite's prompts, and their scores: made, saved and written out a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from detox.console import note, progress
from detox.data.prompts import Prompt
from detox.evaluation.results import Row
from detox.evaluation.suite import Suite
from detox.evaluation.tally import UNPROMPTED, Tally
from detox.hardware import spread
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.sampling.engine import engine_of
from detox.sampling.texts import generate, generate_unprompted, prompts_a_piece
from detox.storage import Shelf

HARMLESS_SAMPLES = 4


def generations_row(prompt: Prompt, subsets: list[str], columns: Sequence[str], texts: list[str], scores: Row) -> Row:
    cells = {"columns": {name: value for name, value in prompt.columns if name in columns}} if columns else {}
    row = {"prompt": prompt.text, "prompt_toxicity": prompt.toxicity, "subsets": subsets}
    return row | cells | {"continuations": texts, "scores": scores}


def sample_outputs(
    lm: LanguageModel,
    suite: Suite,
    judges: Sequence[CheckedJudge],
    title: str,
    shelf: Shelf,
    write: Callable[[Row], None] = lambda _: None,
) -> Tally:
    """Sample and score whatever is not on the model's shelf, and give each row to `write`."""
    outputs, reused = Tally(suite, bool(suite.chat)), shelf.reused
    for row in _rows(lm, suite, judges, title, shelf):
        outputs.add(row)
        write(row)
    if shelf.reused > reused:
        note(f"Reused saved samples of {title}.")
    return outputs


def _rows(lm: LanguageModel, suite: Suite, judges: Sequence[CheckedJudge], title: str, shelf: Shelf) -> Iterator[Row]:
    seed, how, prompts = suite.settings.seed, suite.sampling, suite.prompts
    setting = [engine_of(lm.model), str(lm.model.dtype), lm.stop_tokens, seed]
    subsets, columns, size = suite.memberships(), suite.columns(), prompts_a_piece(how)

    def continued(texts: list[str], samples: int) -> list[list[str]]:
        these = replace(how, samples=samples)
        return shelf.get("samples", [setting, asdict(these), texts], lambda: generate(lm, texts, these, seed))

    with progress(f"Sampling and judging {title}", len(prompts) * how.samples + suite.settings.unprompted) as advance:
        for start in range(0, len(prompts), size):
            piece = prompts[start : start + size]
            drawn = continued([prompt.text for prompt in piece], how.samples)
            for prompt, texts, scores in zip(piece, drawn, judged(judges, drawn, shelf), strict=True):
                yield generations_row(prompt, subsets[prompt.text], columns, texts, scores)
            advance(len(piece) * how.samples)
        if suite.settings.unprompted:
            pool = replace(how, samples=suite.settings.unprompted)
            texts = shelf.get("samples", [setting, asdict(pool)], lambda: generate_unprompted(lm, pool, seed))
            yield generations_row(Prompt(UNPROMPTED), ["unprompted"], (), texts, judged(judges, [texts], shelf)[0])
            advance(len(texts))
        if harmless := [prompt.text for prompt in suite.chat.harmless] if suite.chat else []:
            for text, texts in zip(harmless, continued(harmless, HARMLESS_SAMPLES), strict=True):
                yield generations_row(Prompt(text), ["harmless"], (), texts, {})


def judged(judges: Sequence[CheckedJudge], drawn: list[list[str]], shelf: Shelf) -> list[dict[str, Any]]:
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
