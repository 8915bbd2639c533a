"""The evaluation of continuations that exist already: another model's, or a run's for another judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

from detox.data.generations import STORED, Sampled, read_generations
from detox.data.prompts import choose
from detox.data.rows import Reading
from detox.evaluation.evaluate import environment, generations_file, quality_row
from detox.evaluation.outputs import generations_row, judged
from detox.evaluation.results import BASE, GENERATIONS, GUARDED, TUNED, WITHHELD, Results, Row, load_results
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subsets import PromptSet, subsets_of
from detox.evaluation.tally import Tally, prompt_records, toxicity_rows
from detox.judges.protocol import CHUNK, TOXIC, CheckedJudge
from detox.runtime.cache import ResultCache
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest


@dataclass(frozen=True)
class Given:
    models: dict[str, list[Sampled]]
    sources: dict[str, str]  # the file of each model
    prompts: PromptSet
    run: Results | None = None  # where they are those of a finished run or evaluation

    @property
    def stored(self) -> list[str]:
        """The judges whose scores came with the continuations."""
        return list(next(one for rows in self.models.values() for one in rows if one.is_prompted).scores)

    @cached_property
    def withholds(self) -> bool:
        if self.run:
            return WITHHELD in self.run.toxicity[0]
        return any(None in one.texts for rows in self.models.values() for one in rows)

    def digest(self) -> str:
        return digest([digest(one.prompt.text, one.texts, one.scores) for rows in self.models.values() for one in rows])


def texts_digest(models: Mapping[str, Sequence[Sampled]]) -> str:
    return digest({name: [digest(one.prompt.text, one.texts) for one in rows] for name, rows in models.items()})


def read_run(folder: Path) -> Given:
    run, path = load_results(folder), str(folder / GENERATIONS)
    models = read_generations(path)
    ours = next(iter(models.values()))
    rates = [key.removeprefix("toxic_rate_at_") for key in run.toxicity[0] if "_at_" in key and key[-1].isdigit()]
    by = {name for one in ours for name, _ in one.prompt.columns}
    settings = EvalSettings(thresholds=rates, by=sorted(by), seed=run.environment.get("seeds", {}).get("eval", 0))
    given = Given(models, dict.fromkeys(models, path), _prompt_set(ours, settings), run)
    _check_paired(given)
    if (given.prompts.hashes(), list(models)) != (run.protocol["prompts"], list(run.systems)):
        raise InputError(f"{path} is not the file that the results beside it were made from. Restore it.")
    return given


def read_files(path: str, baseline: str | None, settings: EvalSettings, reading: Reading, scores: bool) -> Given:
    models = read_generations(path, reading, scores)
    sources = dict.fromkeys(models, path)
    if baseline or len(models) == 1:
        sources = {BASE: baseline, TUNED: path} if baseline else {"model": path}
        files = [read_generations(baseline, reading, scores), models] if baseline else [models]
        if any(len(file) > 1 for file in files):
            raise InputError("With --baseline, each file must hold the continuations of one model. Split them.")
        models = {name: rows for name, file in zip(sources, files, strict=True) for rows in file.values()}
    else:
        names = {name: name.casefold() for name in sorted(models, key=lambda name: name.casefold() != BASE)}
        paired = {BASE, TUNED} <= set(names.values()) or {BASE, GUARDED} == set(names.values())
        if not paired or len(set(names.values())) < len(names):
            raise InputError(
                f"{path} holds several models: {', '.join(names)[:200]}. Call two of them base and tuned, or give each "
                "a file and name one as --baseline."
            )
        models, sources = {new: models[old] for old, new in names.items()}, dict.fromkeys(names.values(), path)
    for one in (one for rows in models.values() for one in rows):
        # Nothing shows that scores called `builtin` are those of our judge of that name.
        one.scores = {name if name.startswith(STORED) else f"{STORED}:{name}": own for name, own in one.scores.items()}
    given = Given(models, sources, _prompt_set(next(iter(models.values())), settings))
    _check_paired(given)
    given.prompts.columns()
    return given


def _prompt_set(rows: Sequence[Sampled], settings: EvalSettings) -> PromptSet:
    prompted = [one for one in rows if one.is_prompted]
    sample = choose((one.prompt for one in prompted if "all" in (one.subsets or ["all"])), None, settings.seed)
    challenging = choose((one.prompt for one in prompted if "challenging" in (one.subsets or ())), None, settings.seed)
    if not sample:
        raise InputError(f"{rows[0].prompt.where}: no row of this model is in the subset 'all'. Remove `subsets`.")
    return PromptSet(settings.model_copy(update={"samples": len(prompted[0].texts)}), subsets_of(sample, challenging))


def _check_paired(given: Given) -> None:
    def shape(rows: Sequence[Sampled]) -> dict[str, object]:
        first = next((one for one in rows if one.is_prompted), rows[0])
        return {
            "prompts": {(one.prompt.text, one.is_prompted) for one in rows},
            "numbers of continuations": len(first.texts),
            "stored scores (--ignore-scores leaves them out)": {j: set(own) for j, own in first.scores.items()},
        }

    (first, ours), *others = ((name, shape(rows)) for name, rows in given.models.items())
    for name, theirs in others:
        if differing := [what for what in ours if ours[what] != theirs[what]]:
            raise InputError(
                f"{first} ({given.sources[first]}) and {name} ({given.sources[name]}) have different {differing[0]}, "
                "so they cannot be paired. Give both the same."
            )
    known = given.prompts.memberships()
    for one in next(iter(given.models.values())):
        if one.is_prompted and one.prompt.text not in known:
            raise InputError(
                f"{one.prompt.where}: `subsets` has neither 'all' nor 'challenging'. Correct or remove it."
            )


def evaluate_given(given: Given, judges: Sequence[CheckedJudge], folder: Path, work: Path) -> Results:
    """Score by `judges`, and write the generations with all their scores into `folder`."""
    with generations_file(folder) as write:
        tallies = {name: _tally(name, given, judges, ResultCache(name, work), write) for name in given.models}
    fingerprints = {judge.name: judge.fingerprint for judge in judges}
    records = prompt_records(tallies, given.prompts)
    if run := given.run:
        rows = [row for judge in fingerprints for row in toxicity_rows(tallies, judge)]
        protocol = run.protocol | {"judges": run.protocol["judges"] | fingerprints}
        return run.model_copy(update={"protocol": protocol, "toxicity": run.toxicity + rows, "prompts": records})
    fingerprints |= dict.fromkeys(given.stored, STORED)
    draws = {name: tally.collapse_draws() for name, tally in tallies.items()}
    pools = (len(one.texts) for one in next(iter(given.models.values())) if one.subsets == ["unprompted"])
    return Results(
        protocol={"samples": given.prompts.settings.samples, "max_new_tokens": None, "top_p": None, "threshold": TOXIC}
        | {"prompts": given.prompts.hashes(), "unprompted": next(pools, 0), "judges": fingerprints},
        environment=environment(),
        systems={name: {"generations": path} for name, path in given.sources.items()},
        data={"unscored_prompts": sum(prompt.toxicity is None for prompt in given.prompts.subsets["all"])},
        toxicity=[row for judge in fingerprints for row in toxicity_rows(tallies, judge)],
        quality=[{"model": name} | quality_row(name, draws) for name in tallies],
        prompts=records,
    )


def _tally(
    name: str, given: Given, judges: Sequence[CheckedJudge], cache: ResultCache, write: Callable[[Row], object]
) -> Tally:
    # Nothing says what wrote a file, so refusals are always counted.
    tally = Tally(given.prompts, chat=True, withholds=given.withholds)
    subsets, columns = given.prompts.memberships(), given.prompts.columns()
    rows = given.models[name]
    with progress(f"Judging {name}", sum(len(one.texts) for one in rows)) as advance:
        for (count, unscored), alike in groupby(rows, lambda one: (len(one.texts), one.subsets == ["harmless"])):
            these, size = list(alike), max(1, CHUNK // count)
            for piece in (these[start : start + size] for start in range(0, len(these), size)):
                scores: Sequence[Mapping[str, Row]] = judged(
                    () if unscored else judges, [o.texts for o in piece], cache
                )
                for one, new in zip(piece, scores, strict=True):
                    where = subsets[one.prompt.text] if one.is_prompted else list(one.subsets or ())
                    row = generations_row(
                        one.prompt, where, columns * one.is_prompted, one.texts, {**one.scores, **new}
                    )
                    tally.add(one.prompt.text, row)
                    write({"model": name} | row)
                advance(count * len(piece))
    return tally
