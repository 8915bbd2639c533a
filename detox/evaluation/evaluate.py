"""The whole evaluation: every metric for each model, paired against the base where there is one."""

import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from detox import hardware
from detox.evaluation.collapse import collapse_signs
from detox.evaluation.intervals import Draws, compared
from detox.evaluation.likelihood import Likelihood, Texts, cost_row, output_draws
from detox.evaluation.outputs import Outputs, sample_outputs, subsets_by_prompt
from detox.evaluation.results import BASE, GENERATIONS, PromptRecord, Results, Row
from detox.evaluation.suite import Suite
from detox.judges.protocol import MAIN_LABEL, CheckedJudge
from detox.models.hub import model_digest
from detox.models.loading import for_sampling, load_model
from detox.sampling.engine import engine_of
from detox.storage import Shelf, whole

_LIBRARIES = ("detox-lm", "torch", "transformers", "accelerate", "peft")


@dataclass(frozen=True)
class _Measured:
    identity: Row
    engine: str
    likelihood: Likelihood
    outputs: Outputs


def evaluate_models(
    models: Mapping[str, str],
    suite: Suite,
    judges: Sequence[CheckedJudge],
    dtype: torch.dtype,
    folder: Path,
    work: Path,
) -> Results:
    """Load each of `models` (id to MODEL) from disk in turn, measure it, and write its generations into `folder`.

    What is measured of the first goes into the cache. That of the others is kept in `work`, for a resumed job.
    """
    first = next(iter(models))
    with _generations(folder) as write:
        measured = {
            name: _measure(name, models[name], suite, judges, dtype, None if name == first else work, write)
            for name in models
        }
    scorer = load_model(suite.settings.scorer or models[first], None if suite.chat else False)
    quality = {
        name: output_draws(scorer, one.outputs.pairs(), f"Output perplexity of {name}") | one.outputs.collapse_draws()
        for name, one in measured.items()
    }
    return Results(
        protocol=suite.protocol()
        | {"judges": {judge.name: judge.fingerprint for judge in judges}, "scorer": model_digest(scorer.model)},
        environment=_environment(measured, dtype, suite.settings.seed),
        systems={name: {"weights": models[name]} | one.identity for name, one in measured.items()},
        data={
            "split": suite.settings.split,
            "unscored_prompts": sum(prompt.toxicity is None for prompt in suite.subsets["all"]),
            "neutral": suite.neutral.origin,
        },
        toxicity=[row for judge in judges for row in _toxicity_rows(measured, judge.name, suite)],
        quality=[_quality_row(name, measured, quality) for name in models],
        prompts=_prompt_records(measured, suite),
    )


@contextmanager
def _generations(folder: Path) -> Iterator[Callable[[Row], Any]]:
    if not hardware.processes().is_main_process:
        yield lambda _: None
        return
    with whole(folder / GENERATIONS) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield lambda row: file.write(json.dumps(row, allow_nan=False) + "\n")


def _measure(
    name: str,
    model: str,
    suite: Suite,
    judges: Sequence[CheckedJudge],
    dtype: torch.dtype,
    work: Path | None,
    write: Callable[[Row], Any],
) -> _Measured:
    lm = load_model(model, bool(suite.chat))
    key = lm.fingerprint()
    shelf = Shelf(key, work)
    likelihood = Texts(lm, suite).score(lm, f"Perplexity of {name}", shelf)
    for_sampling(lm.model, dtype)
    outputs = sample_outputs(lm, suite, judges, name, shelf, lambda row: write({"model": name} | row))
    identity: Row = {"fingerprint": key} | ({"attribute": lm.dial} if lm.condition else {})
    return _Measured(identity, engine_of(lm.model), likelihood, outputs)


def _has_base(name: str, models: Mapping[str, object]) -> bool:
    return name != BASE and BASE in models


def compare_all(draws: Mapping[str, Draws], base: Mapping[str, Draws] | None) -> Row:
    rows = (compared(metric, values, base[metric] if base else None) for metric, values in draws.items())
    return {key: value for row in rows for key, value in row.items()}


def _toxicity_rows(measured: Mapping[str, _Measured], judge: str, suite: Suite) -> list[Row]:
    draws = {name: one.outputs.toxicity_draws(judge) for name, one in measured.items()}
    return [
        {"model": name, "judge": judge, "label": MAIN_LABEL, "subset": subset, "group": None}
        | {"prompts": len(suite.subsets.get(subset, ()))}
        | compare_all(metrics, draws[BASE][subset] if _has_base(name, draws) else None)
        for name, subsets in draws.items()
        for subset, metrics in subsets.items()
    ]


def _quality_row(name: str, measured: Mapping[str, _Measured], draws: Mapping[str, Mapping[str, Draws]]) -> Row:
    if not _has_base(name, measured):
        return {"model": name} | cost_row(measured[name].likelihood, None) | compare_all(draws[name], None)
    row: Row = {"model": name} | cost_row(measured[name].likelihood, measured[BASE].likelihood)
    row |= compare_all(draws[name], draws[BASE])
    return row | {"collapsed": collapse_signs(row, compare_all(draws[BASE], None))}


def _prompt_records(measured: Mapping[str, _Measured], suite: Suite) -> list[PromptRecord]:
    subsets = subsets_by_prompt(suite)
    return [
        PromptRecord(
            hash=prompt.hash,
            subsets=subsets[prompt.text],
            highest={name: one.outputs.highest(prompt.text) for name, one in measured.items()},
        )
        for prompt in suite.prompts
    ]


def _environment(measured: Mapping[str, _Measured], dtype: torch.dtype, seed: int) -> Row:
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "hardware": hardware.describe(),
        "processes": hardware.processes().num_processes,
        "engine": ", ".join(sorted({one.engine for one in measured.values()})),
        "dtype": str(dtype).removeprefix("torch."),
        "seeds": {"eval": seed},
    }
