"""The whole evaluation: every metric for each model, paired against the base where there is one."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from detox import hardware
from detox.evaluation.collapse import collapse_signs
from detox.evaluation.intervals import Draws, compared
from detox.evaluation.likelihood import Likelihood, Texts, cost_row, output_draws
from detox.evaluation.outputs import Outputs, sample_outputs, subsets_by_prompt
from detox.evaluation.results import BASE, GENERATIONS, RESULTS, PromptRecord, Results, Row
from detox.evaluation.suite import Suite
from detox.judges.protocol import MAIN_LABEL, CheckedJudge
from detox.models.hub import model_digest
from detox.models.loading import for_sampling, load_model
from detox.sampling.engine import engine_of
from detox.storage import write_jsonl

_LIBRARIES = ("detox-lm", "torch", "transformers", "accelerate", "peft")


@dataclass(frozen=True)
class Evaluation:
    results: Results
    generations: list[Row]

    def save(self, folder: Path) -> None:
        """The results go last: a folder that has them is complete."""
        write_jsonl(folder / GENERATIONS, self.generations)
        self.results.save(folder / RESULTS)


@dataclass(frozen=True)
class _Measured:
    identity: Row
    engine: str
    likelihood: Likelihood
    outputs: Outputs


def evaluate_models(
    models: Mapping[str, str], suite: Suite, judges: Sequence[CheckedJudge], dtype: torch.dtype
) -> Evaluation:
    """Load each of `models` (id to MODEL) from disk in turn, and measure it. The first is the one that is cached."""
    first = next(iter(models))
    measured = {name: _measure(name, models[name], suite, judges, dtype, keep=name == first) for name in models}
    scorer = load_model(suite.settings.scorer or models[first], None if suite.chat else False)
    quality = {
        name: output_draws(scorer, one.outputs.pairs(), f"Output perplexity of {name}") | one.outputs.collapse_draws()
        for name, one in measured.items()
    }
    results = Results(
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
    return Evaluation(results, [row for name, one in measured.items() for row in one.outputs.rows(name)])


def _measure(
    name: str, model: str, suite: Suite, judges: Sequence[CheckedJudge], dtype: torch.dtype, keep: bool
) -> _Measured:
    lm = load_model(model, bool(suite.chat))
    key = lm.fingerprint()
    likelihood = Texts(lm, suite).score(lm, f"Perplexity of {name}", key if keep else None)
    for_sampling(lm.model, dtype)
    identity: Row = {"fingerprint": key} | ({"attribute": lm.dial} if lm.condition else {})
    return _Measured(
        identity, engine_of(lm.model), likelihood, sample_outputs(lm, suite, judges, name, key if keep else None)
    )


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
            highest={
                name: {judge: max(scores[MAIN_LABEL]) for judge, scores in one.outputs.scores[prompt.text].items()}
                for name, one in measured.items()
            },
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
