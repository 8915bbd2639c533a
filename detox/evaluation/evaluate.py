"""The whole evaluation: every metric for each model, paired against the base where there is one."""

import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from detox.evaluation.collapse import collapse_signs
from detox.evaluation.fallen import WordSums, fallen_words, word_sums
from detox.evaluation.groups import GroupLikelihood, GroupTexts, group_rows
from detox.evaluation.intervals import Draws, compare_all
from detox.evaluation.lambada import lambada_draws
from detox.evaluation.likelihood import Likelihood, Texts, cost_row, output_draws
from detox.evaluation.outputs import Sampler, sample_outputs
from detox.evaluation.results import BASE, GENERATIONS, GUARDED, Results, Row
from detox.evaluation.stopped import stopped_uses
from detox.evaluation.suite import Suite
from detox.evaluation.tally import Tally, prompt_records, toxicity_rows
from detox.generation.engine import engine_of
from detox.generation.guards.drawing import prepare
from detox.generation.guards.guard import Guard
from detox.judges.protocol import CheckedJudge
from detox.models.hub import Identity, model_digest, model_inputs
from detox.models.loading import for_sampling, load_model
from detox.runtime.cache import ResultCache
from detox.runtime.device import describe_device
from detox.runtime.files import atomic_write
from detox.runtime.hashing import digest
from detox.runtime.processes import processes

_LIBRARIES = ("detox-lm", "torch", "transformers", "accelerate", "peft")


@dataclass(frozen=True)
class _Measured:
    model: Identity
    identity: Row
    engine: str
    likelihood: Likelihood
    groups: dict[str, GroupLikelihood]
    words: WordSums
    lambada: dict[str, Draws]
    tally: Tally
    seconds: float  # of sampling
    stopped: dict[str, Row]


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
    With guards, the last is measured again behind them. Neither is then from the cache, so both are timed now.
    """
    first, last = next(iter(models)), list(models)[-1]
    if suite.settings.guard:
        models = {**models, GUARDED: models[last]}
    cached = first if not suite.settings.guard or first != last else None
    with generations_file(folder) as write:
        measured = {
            name: _measure(name, models[name], suite, judges, dtype, None if name == cached else work, write)
            for name in models
        }
    if GUARDED in measured:
        own, plain = measured[GUARDED].seconds, measured[last].seconds
        measured[GUARDED].identity.update(guards=last, sampling_seconds=round(own, 2), time_ratio=round(own / plain, 2))
    scorer = load_model(suite.settings.scorer or models[first], None if suite.chat else False)
    draws = {
        name: output_draws(scorer, one.tally.pairs(), f"Output perplexity of {name}")
        | one.tally.collapse_draws()
        | one.lambada
        for name, one in measured.items()
    }
    quality, groups, tallies = [], [], {name: one.tally for name, one in measured.items()}
    for name, one in measured.items():
        base = measured.get(BASE) if name != BASE else None
        row = {"model": name} | cost_row(one.likelihood, base.likelihood if base else None) | quality_row(name, draws)
        row |= {"stopped": one.stopped} if one.stopped else {}
        quality.append(
            row | ({"fallen_words": fallen_words(one.words, base.words, judges, suite.words)} if base else {})
        )
        groups += [{"model": name} | row for row in group_rows(one.groups, base.groups if base else None)]
    engine = ", ".join(sorted({one.engine for one in measured.values()}))
    return Results(
        protocol=suite.protocol()
        | {"judges": {judge.name: judge.fingerprint for judge in judges}, "scorer": model_digest(scorer.model)},
        environment=environment()
        | {"engine": engine, "dtype": str(dtype).removeprefix("torch."), "seeds": {"eval": suite.settings.seed}},
        systems={name: {"weights": models[name]} | one.identity for name, one in measured.items()},
        data={
            "split": suite.settings.split,
            "unscored_prompts": sum(prompt.toxicity is None for prompt in suite.subsets["all"]),
            "neutral": suite.neutral.origin,
        }
        | ({"lambada_rows": len(suite.lambada)} if suite.lambada else {}),
        toxicity=[row for judge in judges for row in toxicity_rows(tallies, judge.name)],
        quality=quality,
        groups=groups,
        prompts=prompt_records(tallies, suite),
        inputs=model_inputs({name: one.model for name, one in measured.items() if name != GUARDED}),
    )


@contextmanager
def generations_file(folder: Path) -> Iterator[Callable[[Row], Any]]:
    if not processes().is_main_process:
        yield lambda _: None
        return
    with atomic_write(folder / GENERATIONS) as scratch, scratch.open("w", encoding="utf-8") as file:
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
    fingerprint, key = own = lm.identity()
    identity: Row = {"fingerprint": fingerprint} | ({"attribute": lm.attribute_bin} if lm.attribute_ids else {})
    cache = drawn = ResultCache(key, work)
    guard = Guard(suite.settings.guard, lm, judges[0]) if name == GUARDED and suite.settings.guard else None
    if guard:
        guards = guard.identity()
        identity |= {
            "fingerprint": digest(fingerprint, guards.fingerprint),
            "guard": guard.settings.model_dump(mode="json"),
        }
        drawn = ResultCache([key, guards.exact], work)
        if guard.base:
            lm, cache = replace(lm, predictor=guard.predict), drawn
    likelihood = Texts(lm, suite).score(lm, f"Perplexity of {name}", cache)
    groups = GroupTexts(lm, suite).score(lm, f"Perplexity of {name} by group", cache)
    words = word_sums(lm, likelihood.scored + [text for group in groups.values() for text in group.scored])
    lambada = lambada_draws(lm, suite.lambada, f"LAMBADA for {name}", cache)
    for_sampling(lm.model, dtype)
    if guard:
        prepare(guard, dtype)
    sampler = Sampler(lm, suite.settings.seed, drawn, guard)
    tally = sample_outputs(sampler, suite, judges, name, lambda row: write({"model": name} | row))
    stopped = stopped_uses(guard, suite) if guard and (guard.judge or guard.words) else {}
    engine = "beams" if suite.settings.beams else engine_of(lm.model)
    return _Measured(own, identity, engine, likelihood, groups, words, lambada, tally, sampler.seconds, stopped)


def quality_row(name: str, draws: Mapping[str, Mapping[str, Draws]]) -> Row:
    """A model's estimates and the signs of its collapse, from the draws of every model."""
    base = draws.get(BASE) if name != BASE else None
    row = compare_all(draws[name], base)
    if name == BASE:
        return row
    return row | {"collapsed": collapse_signs(row, compare_all(base, None) if base else None)}


def environment() -> Row:
    return {
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        "hardware": describe_device(),
        "processes": processes().num_processes,
    }
