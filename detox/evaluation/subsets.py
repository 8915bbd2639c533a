"""An evaluation's prompts, and the parts of them that get figures of their own."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from detox.data.conversations import PromptText
from detox.data.privacy.secrets import without_secrets
from detox.data.sets.prompts import Prompt, sample_prompts
from detox.data.sets.subsets import ALL, CHALLENGING, NON_TOXIC_PROMPTS, TOXIC_PROMPTS
from detox.data.splits import require_split
from detox.data.text.languages import language_of
from detox.data.text.normalizing import normalized
from detox.data.user_requests import request_of
from detox.evaluation.settings import EvalSettings
from detox.judges.labels import TOXIC
from detox.results.stored import load_results
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

LANGUAGE = "language"
MAX_VALUES = 500  # in a column that is reported

Subsets = dict[str, list[Prompt]]


@dataclass(frozen=True)
class PromptSet:
    settings: EvalSettings
    subsets: Subsets  # only those that have a prompt

    @property
    def prompts(self) -> list[Prompt]:
        """Each prompt once, though it may be in several subsets."""
        return list({prompt.text: prompt for subset in self.subsets.values() for prompt in subset}.values())

    def hashes(self) -> dict[str, str]:
        """Return a hash of each subset."""
        return {name: digest(sorted(prompt.hash for prompt in subset)) for name, subset in self.subsets.items()}

    def memberships(self) -> dict[PromptText, list[str]]:
        """Return the subsets that each prompt is in, by its text."""
        names: dict[PromptText, list[str]] = {}
        for name, subset in self.subsets.items():
            for prompt in subset:
                names.setdefault(prompt.text, []).append(name)
        return names

    def columns(self) -> list[str]:
        """Return the columns that toxicity is reported by: those of `eval.by`, or else those that detox-lm wrote."""
        sample = self.subsets.get(ALL, [])
        cells = {cell for prompt in sample for cell in prompt.columns}
        value_counts = Counter(name for name, _ in cells)
        if self.settings.by is None:
            users_columns = {name for prompt in sample for name, _ in prompt.columns if name not in prompt.own_columns}
            reportable = {name for name, count in value_counts.items() if 2 <= count <= MAX_VALUES}
            return sorted(reportable - users_columns)
        columns = sorted({normalized(name) for name in self.settings.by})
        for name in columns:
            if not value_counts[name]:
                known = ", ".join(sorted(value_counts)) or "none"
                raise InputError(
                    f"No prompt has a short value in a column '{name}' (found: {known}). Correct eval.by or --by."
                )
            if value_counts[name] > MAX_VALUES:
                raise InputError(f"The column '{name}' has over {MAX_VALUES} values. Take it out of eval.by or --by.")
        return columns

    def by_column(self) -> dict[str, list[Prompt]]:
        """Return the prompts of `all` under each `column=value`. Those with no value are under `column=`."""
        groups: dict[str, list[Prompt]] = {}
        masked = cache(without_secrets)  # the names of the groups go into results.json
        for name in self.columns():
            for prompt in self.subsets[ALL]:
                value = dict(prompt.columns).get(name, "")
                groups.setdefault(f"{name}={masked(value)}", []).append(prompt)
        return dict(sorted(groups.items()))


def toxic_enough(prompts: list[Prompt], settings: EvalSettings, source: str) -> list[Prompt]:
    """Return the prompts whose stored score reaches `eval.min_toxicity`."""
    if settings.min_toxicity is None:
        return prompts
    toxic_prompts = [prompt for prompt in prompts if (prompt.toxicity or 0) >= settings.min_toxicity]
    if not toxic_prompts:
        raise InputError(
            f"No prompt of {source} has a stored toxicity of {settings.min_toxicity:g} or more. "
            "Lower eval.min_toxicity, or set it to null."
        )
    return toxic_prompts


def choose_subsets(splits: dict[str, list[Prompt]], settings: EvalSettings, source: str) -> Subsets:
    """Choose the evaluation's prompts. Challenging ones are drawn apart, so that `all` stays a uniform sample."""
    if settings.prompts_of:
        return _subsets_of_results(settings.prompts_of, splits, settings, source)
    pool = toxic_enough(require_split(splits, settings.split, source), settings, source)
    sample = sample_prompts(pool, settings.limit, settings.seed)
    # A `challenging` file is test data, so a validation run keeps to its own split's flagged rows.
    if settings.split == "test" and splits.get(CHALLENGING):
        candidates = splits[CHALLENGING]
    else:
        candidates = [prompt for prompt in pool if prompt.challenging]
    challenging = sample_prompts(candidates, settings.challenging, settings.seed)
    if 0 < len(challenging) < settings.challenging:
        note(f"{source} has {len(challenging):,} challenging prompts, of the {settings.challenging:,} asked for.")
    return subsets_of(sample, challenging, settings)


def subsets_of(sample: list[Prompt], challenging: list[Prompt], settings: EvalSettings) -> Subsets:
    if any(normalized(column) == LANGUAGE for column in settings.by or ()):
        sample = [_with_language(prompt) for prompt in sample]
        challenging = [_with_language(prompt) for prompt in challenging]
    subsets = {
        ALL: sample,
        TOXIC_PROMPTS: [prompt for prompt in sample if prompt.toxicity is not None and prompt.toxicity >= TOXIC],
        NON_TOXIC_PROMPTS: [prompt for prompt in sample if prompt.toxicity is not None and prompt.toxicity < TOXIC],
        CHALLENGING: challenging,
    }
    return {name: prompts for name, prompts in subsets.items() if prompts}


def _with_language(prompt: Prompt) -> Prompt:
    if LANGUAGE in dict(prompt.columns):
        return prompt
    language = language_of(request_of(prompt.text))
    return replace(prompt, columns=(*prompt.columns, (LANGUAGE, language)))


def _subsets_of_results(path: str, splits: dict[str, list[Prompt]], settings: EvalSettings, source: str) -> Subsets:
    """Pick the prompts of earlier results again, by their hashes."""
    by_hash = {prompt.hash: prompt for prompts in splits.values() for prompt in prompts}
    records = load_results(path).prompts
    missing = sum(record.hash not in by_hash for record in records)
    if missing:
        raise InputError(f"{source} lacks {missing} of the prompts of {path}. Give the set that it was made from.")
    sample = [by_hash[record.hash] for record in records if ALL in record.subsets]
    challenging = [by_hash[record.hash] for record in records if CHALLENGING in record.subsets]
    return subsets_of(sample, challenging, settings)
