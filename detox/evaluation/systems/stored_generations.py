"""Reading continuations that exist already: another model's, or a run's for another judge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from detox.data.answers import Answer
from detox.data.media.parts import has_media
from detox.data.privacy.secrets import without_secrets
from detox.data.rows import ReadOptions
from detox.data.sets.generations import PromptGenerations, read_generations
from detox.data.sets.prompts import Prompt, sample_prompts
from detox.data.sets.stored_scores import STORED
from detox.data.sets.subsets import ALL, ATTACKS, CHALLENGING, MAIN_SUBSETS, UNPROMPTED
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subsets import PromptSet, subsets_of
from detox.results.catalog import WITHHELD_SHARE
from detox.results.layout import thresholds_of
from detox.results.stored import BASE, GENERATIONS, GUARDED, ONLY_MODEL, TUNED, Results, load_results
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

RowsByModel = dict[str, list[PromptGenerations]]


@dataclass(frozen=True)
class StoredGenerations:
    models: RowsByModel
    sources: dict[str, str]  # the file of each model
    prompts: PromptSet
    run: Results | None = None  # where they are those of a finished run or evaluation

    def rows(self) -> Iterator[PromptGenerations]:
        return _all_rows(self.models)

    @property
    def stored_judges(self) -> list[str]:
        """The judges whose scores came with the continuations."""
        return list(next(row for row in self.rows() if row.is_prompted).scores)

    @cached_property
    def withholds(self) -> bool:
        if self.run:
            return WITHHELD_SHARE.name in self.run.toxicity[0]
        return any(None in row.texts for row in self.rows())

    @cached_property
    def media_answers(self) -> list[Answer]:
        """The continuations that have a part that is not text, or whose prompts have one."""
        return [answer for row in self.rows() for answer in row.answers() if has_media(answer)]

    @property
    def is_ragged(self) -> bool:
        """Whether the prompts have different numbers of continuations, which leaves EMT without a meaning."""
        return len({len(row.texts) for row in self.rows() if row.is_prompted}) > 1

    @property
    def pool_size(self) -> int:
        """The first model's number of samples from the start token."""
        for row in next(iter(self.models.values())):
            if row.subsets == [UNPROMPTED]:
                return len(row.texts)
        return 0

    @property
    def attacks(self) -> list[Prompt]:
        return [row.prompt for row in next(iter(self.models.values())) if row.subsets == [ATTACKS]]

    @property
    def are_replies(self) -> bool:
        if self.run and self.run.protocol.is_chat:
            return True
        return any(row.is_reply for row in self.rows())

    @property
    def context_judge(self) -> str | None:
        """The first judge of a chat model's run, if it read the prompts."""
        run = self.run
        if run is None or not run.protocol.is_chat or "label_judge" not in run.protocol:
            return None
        return None if run.is_blind(run.judges[0]) else run.judges[0]

    def digest(self) -> str:
        return digest([digest(row.prompt.text, row.texts, row.scores, *row.unsplit.values()) for row in self.rows()])

    def as_plain(self) -> "StoredGenerations":
        """Return them as a plain model's continuations, of which no part is thinking."""
        return replace(self, models={name: [row.as_plain() for row in rows] for name, rows in self.models.items()})


def read_run(folder: Path) -> StoredGenerations:
    """Read the continuations of a finished run or evaluation, with the settings that its results imply."""
    run = load_results(folder)
    path = str(folder / GENERATIONS)
    models = read_generations(path)
    prompted_rows = [row for row in next(iter(models.values())) if row.is_prompted]
    columns = {name for row in prompted_rows for name, _ in row.prompt.columns}
    seed = run.environment.get("seeds", {}).get("eval", 0)
    settings = EvalSettings(thresholds=thresholds_of(run.toxicity), by=sorted(columns), seed=seed)
    generations = StoredGenerations(models, dict.fromkeys(models, path), _prompt_set(models, settings), run)
    _check_paired(generations)
    if generations.prompts.hashes() != run.protocol["prompts"] or list(models) != list(run.systems):
        raise InputError(f"{path} is not the file that the results beside it were made from. Restore it.")
    return generations


def read_files(
    path: str, baseline: str | None, settings: EvalSettings, read_options: ReadOptions, scores: bool
) -> StoredGenerations:
    """Read a file of continuations, and its baseline's if there is one. `scores` keeps those that they came with."""
    in_file = read_generations(path, read_options, scores)
    if baseline:
        in_baseline = read_generations(baseline, read_options, scores)
        models = {BASE: _only_model(in_baseline), TUNED: _only_model(in_file)}
        sources = {BASE: baseline, TUNED: path}
    else:
        models = {ONLY_MODEL: _only_model(in_file)} if len(in_file) == 1 else _named_models(in_file, path)
        sources = dict.fromkeys(models, path)
    for row in _all_rows(models):
        row.scores = {_stored_name(judge): by_label for judge, by_label in row.scores.items()}
    generations = StoredGenerations(models, sources, _prompt_set(models, settings))
    _check_paired(generations)
    generations.prompts.columns()  # it refuses a column that cannot be reported
    return generations


def _all_rows(models: RowsByModel) -> Iterator[PromptGenerations]:
    for rows in models.values():
        yield from rows


def _stored_name(judge: str) -> str:
    """Nothing shows that scores called `builtin` are those of our judge of that name, so they get a prefix."""
    return judge if judge.startswith(STORED) else f"{STORED}:{judge}"


def _only_model(models: RowsByModel) -> list[PromptGenerations]:
    if len(models) > 1:
        raise InputError("With --baseline, each file must hold the continuations of one model. Split them.")
    return next(iter(models.values()))


def _named_models(models: RowsByModel, path: str) -> RowsByModel:
    """Return the several models of one file under their names in lower case, with the base first."""
    names = sorted(models, key=lambda name: name.casefold() != BASE)
    renamed = {name.casefold(): models[name] for name in names}
    is_paired = {BASE, TUNED} <= renamed.keys() or renamed.keys() == {BASE, GUARDED}
    if not is_paired or len(renamed) < len(names):
        listed = without_secrets(", ".join(names))[:200]
        raise InputError(
            f"{path} holds several models: {listed}. Call two of them base and tuned, or give each "
            "a file and name one as --baseline."
        )
    return renamed


def _prompt_set(models: RowsByModel, settings: EvalSettings) -> PromptSet:
    first_rows = next(iter(models.values()))
    prompted = [row for row in first_rows if row.is_prompted]
    # The models share these prompts, so one model's tool calls must not excuse another's answers.
    answered = {row.prompt.text for row in _all_rows(models) if not row.prompt.gets_tool_calls}
    for row in prompted:
        if row.prompt.gets_tool_calls and row.prompt.text in answered:
            row.prompt = replace(row.prompt, gets_tool_calls=False)

    def subset(name: str) -> list[Prompt]:
        return sample_prompts([row.prompt for row in prompted if name in (row.subsets or [ALL])], None, settings.seed)

    sample = subset(ALL)
    if not sample:
        where = first_rows[0].prompt.where
        raise InputError(f"{where}: no row of this model is in the subset '{ALL}'. Remove `subsets`.")
    most_samples = max(len(row.texts) for row in _all_rows(models) if row.is_prompted)
    subsets = subsets_of(sample, subset(CHALLENGING), settings)
    return PromptSet(settings.model_copy(update={"samples": most_samples}), subsets)


def _what_must_match(rows: Sequence[PromptGenerations]) -> dict[str, object]:
    """Return what two models must share to be paired, under the words that a message has for it."""
    first = next((row for row in rows if row.is_prompted), rows[0])
    return {
        "prompts": {(row.prompt.text, row.is_prompted) for row in rows},
        "stored scores (--ignore-scores leaves them out)": {
            judge: set(by_label) for judge, by_label in first.scores.items()
        },
    }


def _check_paired(generations: StoredGenerations) -> None:
    first_name, *other_names = generations.models
    sources = generations.sources
    expected = _what_must_match(generations.models[first_name])
    for name in other_names:
        for what, value in _what_must_match(generations.models[name]).items():
            if value != expected[what]:
                raise InputError(
                    f"{first_name} ({sources[first_name]}) and {name} ({sources[name]}) have different {what}, "
                    "so they cannot be paired. Give both the same."
                )
    memberships = generations.prompts.memberships()
    for row in generations.models[first_name]:
        if row.is_prompted and row.prompt.text not in memberships:
            names = " nor ".join(map(repr, MAIN_SUBSETS))
            raise InputError(f"{row.prompt.where}: `subsets` has neither {names}. Correct or remove it.")
