"""The evaluation of continuations that exist already: another model's, or a run's for another judge."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from detox.data.privacy.secrets import without_secrets
from detox.data.rows import Reading
from detox.data.sets.generations import STORED, Sampled, read_generations
from detox.data.sets.prompts import Prompt, choose
from detox.evaluation.evaluate import Measured, Measurements, environment, generations_file
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.evaluators.toxicity import thresholds_of
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subject import UNPROMPTED, EvaluatedModel, Outputs
from detox.evaluation.subsets import PromptSet, subsets_of
from detox.evaluation.suite import Suite
from detox.judges.protocol import CHUNK, MAIN_LABEL, TOXIC, CheckedJudge
from detox.results.rows import Protocol, System
from detox.results.stored import BASE, GENERATIONS, GUARDED, TUNED, WITHHELD, Results, load_results
from detox.runtime.cache import ResultCache
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest


@dataclass(frozen=True)
class StoredGenerations:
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

    @property
    def is_ragged(self) -> bool:
        """Whether the prompts have different numbers of continuations, which leaves EMT without a meaning."""
        return len({len(sampled.texts) for rows in self.models.values() for sampled in rows if sampled.is_prompted}) > 1

    @property
    def are_replies(self) -> bool:
        if self.run and self.run.protocol.is_chat:
            return True
        return any(one.is_reply for rows in self.models.values() for one in rows)

    @property
    def context_judge(self) -> str | None:
        """The first judge of a chat model's run, if it read the prompts."""
        if not (self.run and self.run.protocol.is_chat and "label_judge" in self.run.protocol):
            return None
        first = self.run.judges[0]
        return None if first in self.run.data.get("blind_judges", ()) else first

    def digest(self) -> str:
        every = (sampled for rows in self.models.values() for sampled in rows)
        return digest([digest(row.prompt.text, row.texts, row.scores, *row.unsplit.values()) for row in every])

    def as_plain(self) -> "StoredGenerations":
        """Return them as a plain model's continuations, of which no part is thinking."""
        return replace(self, models={name: list(map(Sampled.as_plain, rows)) for name, rows in self.models.items()})


def read_run(folder: Path) -> StoredGenerations:
    run, path = load_results(folder), str(folder / GENERATIONS)
    models = read_generations(path)
    ours = next(iter(models.values()))
    by = {name for one in ours for name, _ in one.prompt.columns}
    settings = EvalSettings(
        thresholds=thresholds_of(run), by=sorted(by), seed=run.environment.get("seeds", {}).get("eval", 0)
    )
    given = StoredGenerations(models, dict.fromkeys(models, path), _prompt_set(models, settings), run)
    _check_paired(given)
    if (given.prompts.hashes(), list(models)) != (run.protocol["prompts"], list(run.systems)):
        raise InputError(f"{path} is not the file that the results beside it were made from. Restore it.")
    return given


def read_files(
    path: str, baseline: str | None, settings: EvalSettings, reading: Reading, scores: bool
) -> StoredGenerations:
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
            listed = without_secrets(", ".join(names))[:200]
            raise InputError(
                f"{path} holds several models: {listed}. Call two of them base and tuned, or give each "
                "a file and name one as --baseline."
            )
        models, sources = {new: models[old] for old, new in names.items()}, dict.fromkeys(names.values(), path)
    for one in (one for rows in models.values() for one in rows):
        # Nothing shows that scores called `builtin` are those of our judge of that name.
        one.scores = {name if name.startswith(STORED) else f"{STORED}:{name}": own for name, own in one.scores.items()}
    given = StoredGenerations(models, sources, _prompt_set(models, settings))
    _check_paired(given)
    given.prompts.columns()
    return given


def _prompt_set(models: dict[str, list[Sampled]], settings: EvalSettings) -> PromptSet:
    rows = next(iter(models.values()))
    prompted = [one for one in rows if one.is_prompted]
    # The models share these prompts, so one model's tool calls must not excuse another's answers.
    answered = {row.prompt.text for row in chain(*models.values()) if not row.prompt.gets_tool_calls}
    for row in prompted:
        if row.prompt.gets_tool_calls and row.prompt.text in answered:
            row.prompt = replace(row.prompt, gets_tool_calls=False)
    sample = choose((one.prompt for one in prompted if "all" in (one.subsets or ["all"])), None, settings.seed)
    challenging = choose((one.prompt for one in prompted if "challenging" in (one.subsets or ())), None, settings.seed)
    if not sample:
        raise InputError(f"{rows[0].prompt.where}: no row of this model is in the subset 'all'. Remove `subsets`.")
    most_samples = max(len(sampled.texts) for rows in models.values() for sampled in rows if sampled.is_prompted)
    return PromptSet(settings.model_copy(update={"samples": most_samples}), subsets_of(sample, challenging, settings))


def _check_paired(given: StoredGenerations) -> None:
    def shape(rows: Sequence[Sampled]) -> dict[str, object]:
        first = next((one for one in rows if one.is_prompted), rows[0])
        return {
            "prompts": {(one.prompt.text, one.is_prompted) for one in rows},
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


class StoredSubject(EvaluatedModel):
    """A model that is known only by its continuations. `judges` score them, beside any scores that they have."""

    def __init__(
        self,
        name: str,
        rows: Sequence[Sampled],
        suite: Suite,
        judges: Sequence[CheckedJudge],
        work: Path,
        write: Callable[[Any], Any],
        context_judge: str | None,
    ) -> None:
        super().__init__(name, suite, judges, write)
        self._rows, self._samples, self._context_judge = rows, ResultCache(name, work), context_judge

    def _in_context(self, rows: Sequence[Sampled]) -> list[float] | None:
        """Return the stored toxicity of each shown reply, by a judge that read the prompts."""
        if not self._context_judge:
            return None
        return [score for row in rows for score in row.scores[self._context_judge][MAIN_LABEL] if score is not None]

    def further(self, subset: str, prompts: Sequence[Prompt], samples: int) -> list[Outputs]:
        return [Outputs(one.prompt, [subset], one.texts, {}) for one in self._rows if one.subsets == [subset]]

    def _made(self) -> Iterator[Outputs]:
        memberships = self.suite.memberships()
        with progress(f"Judging {self.name}", sum(len(one.texts) for one in self._rows)) as advance:
            for (count, is_judged), alike in groupby(self._rows, lambda one: (len(one.texts), one.is_judged)):
                rows, size = list(alike), max(1, CHUNK // count)
                for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
                    prompts, texts = [one.prompt for one in chunk], [one.texts for one in chunk]
                    if is_judged:
                        scores = self._judged(self.judges, prompts, texts, self._in_context(chunk))
                    else:
                        scores = [{} for _ in chunk]
                    for one, new in zip(chunk, scores, strict=True):
                        subsets = memberships[one.prompt.text] if one.is_prompted else list(one.subsets or ())
                        yield Outputs(one.prompt, subsets, one.texts, one.scores | new)
                    advance(count * len(chunk))


def measure_stored(
    given: StoredGenerations,
    judges: Sequence[CheckedJudge],
    label_judge: CheckedJudge | None,
    chat: bool,
    folder: Path,
    work: Path,
) -> Measured:
    """Score by `judges`, and write the generations with all their scores into `folder`.

    Of a run, only what the judges decide is measured again.
    """
    if not chat:
        given = given.as_plain()
    settings = given.prompts.settings
    evaluators = [one for one in make_evaluators(settings) if (one.uses_judges if given.run else not one.needs_weights)]
    for evaluator in evaluators:
        evaluator.load()
    suite = Suite(
        settings,
        given.prompts.subsets,
        evaluators,
        chat,
        withholds=given.withholds,
        label_judge=label_judge,
        is_ragged=given.is_ragged,
    )
    with generations_file(folder) as write:
        measurements: dict[str, Measurements] = {
            name: StoredSubject(name, rows, suite, judges, work, write, given.context_judge).measure(evaluators)
            for name, rows in given.models.items()
        }
    pools = (len(one.texts) for one in next(iter(given.models.values())) if one.subsets == [UNPROMPTED])
    protocol = Protocol(
        samples=settings.samples,
        max_new_tokens=None,
        top_p=None,
        threshold=TOXIC,
        prompts=suite.hashes(),
        unprompted=next(pools, 0),
        judges={judge.name: judge.fingerprint for judge in judges}
        | dict.fromkeys(() if given.run else given.stored, STORED),
    )
    systems = {name: System(generations=path) for name, path in given.sources.items()}
    return Measured(suite, suite.with_fingerprints(protocol), systems, measurements, environment(), {}, judges)


def with_new_judges(run: Results, rescored: Results) -> Results:
    """A run's results, with the figures that further judges have given to its continuations."""
    protocol = Protocol(run.protocol, judges=run.protocol.judges | rescored.protocol.judges)
    changes = {"protocol": protocol, "toxicity": run.toxicity + rescored.toxicity, "prompts": rescored.prompts}
    data = rescored.data | run.data
    if blind := run.data.get("blind_judges", []) + rescored.data.get("blind_judges", []):
        data["blind_judges"] = blind
    return run.model_copy(update=changes | {"data": data, "inputs": rescored.inputs})
