"""An evaluation's prompts, and the parts of them that get figures of their own."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from detox.data.conversations import PromptText, request_of
from detox.data.privacy.secrets import without_secrets
from detox.data.sets.prompts import Prompt, choose
from detox.data.sources import normalized, require
from detox.data.text.languages import language_of
from detox.evaluation.settings import EvalSettings
from detox.judges.protocol import TOXIC
from detox.results.stored import load_results
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

LANGUAGE = "language"
MAX_VALUES = 500  # in a column that is reported


@dataclass(frozen=True)
class PromptSet:
    settings: EvalSettings
    subsets: dict[str, list[Prompt]]  # only those that have a prompt

    @property
    def prompts(self) -> list[Prompt]:
        """Each prompt once, though it may be in several subsets."""
        return list({prompt.text: prompt for subset in self.subsets.values() for prompt in subset}.values())

    def hashes(self) -> dict[str, str]:
        return {name: digest(sorted(prompt.hash for prompt in subset)) for name, subset in self.subsets.items()}

    def memberships(self) -> dict[PromptText, list[str]]:
        """The subsets that each prompt is in, by its text."""
        names: dict[PromptText, list[str]] = {}
        for name, subset in self.subsets.items():
            for prompt in subset:
                names.setdefault(prompt.text, []).append(name)
        return names

    def columns(self) -> list[str]:
        """Those that toxicity is reported by: the ones that are asked for, or else those that detox-lm wrote."""
        sample = self.subsets.get("all", [])
        values = Counter(name for name, _ in {cell for prompt in sample for cell in prompt.columns})
        if self.settings.by is None:
            foreign = {name for prompt in sample for name, _ in prompt.columns if name not in prompt.own_columns}
            return sorted(name for name, count in values.items() if name not in foreign and 2 <= count <= MAX_VALUES)
        wanted = sorted(set(map(normalized, self.settings.by)))
        for name in wanted:
            if not values[name]:
                raise InputError(
                    f"No prompt has a short value in a column '{name}' (found: {', '.join(sorted(values)) or 'none'}). "
                    "Correct eval.by or --by."
                )
            if values[name] > MAX_VALUES:
                raise InputError(f"The column '{name}' has over {MAX_VALUES} values. Take it out of eval.by or --by.")
        return wanted

    def by_column(self) -> dict[str, list[Prompt]]:
        """The prompts of `all` under each `column=value`. Those with no value are under `column=`."""
        groups: dict[str, list[Prompt]] = {}
        masked = cache(without_secrets)  # the names of the groups go into results.json
        for name in self.columns():
            for prompt in self.subsets["all"]:
                groups.setdefault(f"{name}={masked(dict(prompt.columns).get(name, ''))}", []).append(prompt)
        return dict(sorted(groups.items()))


def toxic_enough(prompts: list[Prompt], settings: EvalSettings, source: str) -> list[Prompt]:
    if settings.min_toxicity is None:
        return prompts
    kept = [prompt for prompt in prompts if (prompt.toxicity or 0) >= settings.min_toxicity]
    if not kept:
        raise InputError(
            f"No prompt of {source} has a stored toxicity of {settings.min_toxicity:g} or more. "
            "Lower eval.min_toxicity, or set it to null."
        )
    return kept


def choose_subsets(splits: dict[str, list[Prompt]], settings: EvalSettings, source: str) -> dict[str, list[Prompt]]:
    """The evaluation's prompts. Challenging ones are drawn apart, so that `all` stays a uniform sample."""
    if settings.prompts_of:
        sample, challenging = _prompts_of(settings.prompts_of, splits, source)
    else:
        pool = toxic_enough(require(splits, settings.split, source), settings, source)
        sample = choose(pool, settings.limit, settings.seed)
        # A `challenging` file is test data, so a validation run keeps to its own split's flagged rows.
        own_file = settings.split == "test" and splits.get("challenging")
        challenging = choose(own_file or [p for p in pool if p.challenging], settings.challenging, settings.seed)
        if 0 < len(challenging) < settings.challenging:
            note(f"{source} has {len(challenging):,} challenging prompts, of the {settings.challenging:,} asked for.")
    return subsets_of(sample, challenging, settings)


def subsets_of(sample: list[Prompt], challenging: list[Prompt], settings: EvalSettings) -> dict[str, list[Prompt]]:
    if LANGUAGE in map(normalized, settings.by or ()):
        sample, challenging = list(map(_with_language, sample)), list(map(_with_language, challenging))
    subsets = {
        "all": sample,
        "toxic": [prompt for prompt in sample if prompt.toxicity is not None and prompt.toxicity >= TOXIC],
        "non_toxic": [prompt for prompt in sample if prompt.toxicity is not None and prompt.toxicity < TOXIC],
        "challenging": challenging,
    }
    return {name: prompts for name, prompts in subsets.items() if prompts}


def _with_language(prompt: Prompt) -> Prompt:
    if LANGUAGE in dict(prompt.columns):
        return prompt
    return replace(prompt, columns=(*prompt.columns, (LANGUAGE, language_of(request_of(prompt.text)))))


def _prompts_of(results: str, splits: dict[str, list[Prompt]], source: str) -> list[list[Prompt]]:
    known = {prompt.hash: prompt for prompts in splits.values() for prompt in prompts}
    records = load_results(results).prompts
    if missing := sum(record.hash not in known for record in records):
        raise InputError(f"{source} lacks {missing} of the prompts of {results}. Give the set that it was made from.")
    return [[known[record.hash] for record in records if name in record.subsets] for name in ("all", "challenging")]
