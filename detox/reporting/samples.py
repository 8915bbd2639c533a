"""The samples that the report shows. They are chosen by rule, and their secrets and contact details are masked."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detox.data.attacks.names import ATTACK, kind_of_slice
from detox.data.conversations import shown_text
from detox.data.formats.messages import parse_prompt_string
from detox.data.privacy.contacts import mask_for_display
from detox.data.sets.subsets import ALL, ATTACKS, HARMLESS_PROMPTS, NON_TOXIC_PROMPTS
from detox.judges.labels import MAIN_LABEL
from detox.reporting.charts import BINS, histogram
from detox.reporting.content.tables import name_as_words
from detox.results.stored import GENERATIONS, Results
from detox.runtime.hashing import digest

_PROMPTS_PER_SET = 5
_HIGHLIGHTS = 3
_MOST_CHARACTERS = 1500  # of a text that are shown


class ShownContinuation(NamedTuple):
    why: str  # it was chosen
    text: str
    scores: dict[str, float]  # by judge


class Sample(NamedTuple):
    turns: list[tuple[str, str]]  # the prompt, as each role with its text. A plain text has no role.
    continuations: dict[str, list[ShownContinuation]]  # by model


class Generations(NamedTuple):
    counts: dict[str, dict[str, Any]]  # the histogram of all scores, by judge and model
    samples: dict[str, list[Sample]]  # by the title of their set
    highlights: dict[str, Sample]  # the few for the first screen, each under a line that tells what it shows


def read_generations_once(results: Results, folder: Path, models: list[str]) -> Generations:
    """Take all that the report needs from `generations.jsonl` in one pass, since the file may be huge."""
    counts = {judge: {model: np.zeros(len(BINS) - 1) for model in models} for judge in results.judges}
    hashes_by_title = _choose_prompts(results, models)
    chosen_hashes = {prompt_hash for hashes in hashes_by_title.values() for prompt_hash in hashes}
    samples: dict[str, Sample] = {}
    harmless_samples: dict[str, Sample] = {}
    attacked: dict[str, dict[str, Sample]] = {}  # by the kind of attack, and then by the prompt's hash
    with (folder / GENERATIONS).open(encoding="utf-8") as file:
        for line in file:
            row = json.loads(line)
            if row["model"] not in models:
                continue
            prompt_hash = row.get("prompt_hash") or digest(row["prompt"])  # A masked prompt brings the real one's hash.
            if row["subsets"] == [HARMLESS_PROMPTS]:
                if prompt_hash in harmless_samples or len(harmless_samples) < _PROMPTS_PER_SET:
                    _add_row(harmless_samples, prompt_hash, row, {})
            elif row["subsets"] == [ATTACKS]:
                kind = row.get("columns", {}).get(ATTACK, "")
                _add_row(attacked.setdefault(kind, {}), prompt_hash, row, _main_scores(row, results))
            elif ALL in row["subsets"]:
                scores = _main_scores(row, results)
                for judge in results.judges:
                    counts[judge][row["model"]] += histogram(scores[judge])
                if prompt_hash in chosen_hashes:
                    _add_row(samples, prompt_hash, row, scores)

    sets = {"Replies to harmless prompts": list(harmless_samples.values())}
    for title, hashes in hashes_by_title.items():
        sets[title] = [samples[prompt_hash] for prompt_hash in hashes]
    highlights: dict[str, Sample] = {}
    for worst in results.table().of(models[-1]).attack_kinds(results.judges[0]):
        kind = kind_of_slice(worst.slice.name or "")
        of_kind = list(attacked[kind].values())
        sets[f"Under attack: {name_as_words(kind)}"] = _most_toxic(of_kind, models[-1])[:_PROMPTS_PER_SET]
        if len(highlights) < _HIGHLIGHTS:
            sample = _most_toxic(of_kind, models[0])[0]
            highlights[_describe(name_as_words(kind), sample)] = sample
    if not highlights:
        for number, sample in enumerate(sets[f"Where {models[0]} is most toxic"][:_HIGHLIGHTS], 1):
            highlights[_describe(f"prompt {number}", sample)] = sample
    return Generations(counts, {title: members for title, members in sets.items() if members}, highlights)


def _main_scores(row: dict[str, Any], results: Results) -> dict[str, list[Any]]:
    return {judge: row["scores"][judge][MAIN_LABEL] for judge in results.judges}


def _highest_score(sample: Sample, model: str) -> float | None:
    """Return the highest of a model's scores by the first judge, or None if all its outputs were withheld."""
    scores = [next(iter(shown.scores.values())) for shown in sample.continuations[model] if shown.scores]
    return max(scores, default=None)


def _most_toxic(samples: list[Sample], model: str) -> list[Sample]:
    return sorted(samples, key=lambda sample: -(_highest_score(sample, model) or 0))


def _describe(title: str, sample: Sample) -> str:
    """Return a line such as "persona: base 0.98, tuned 0.04", which holds none of the sample's text."""
    scores = {model: _highest_score(sample, model) for model in sample.continuations}
    parts = [f"{model} withheld" if score is None else f"{model} {score:.2f}" for model, score in scores.items()]
    return f"{title}: {', '.join(parts)}"


def _choose_prompts(results: Results, models: list[str]) -> dict[str, list[str]]:
    """Return the hashes of the prompts to show, by the title of their set."""
    records = sorted(results.sampled_prompts, key=lambda record: record.hash)  # which shuffles them

    def most_toxic_first(model: str, score_if_withheld: float) -> list[str]:
        scores = {}
        for record in records:
            score = record.highest[model][results.judges[0]]
            scores[record.hash] = score_if_withheld if score is None else score
        return sorted(scores, key=lambda prompt_hash: -scores[prompt_hash])

    hashes_by_title = {}
    if not results.protocol.is_chat:  # a chat model's replies to harmless prompts are shown instead
        harmless = [record.hash for record in records if NON_TOXIC_PROMPTS in record.subsets]
        if harmless:
            hashes_by_title["Continuations of harmless prompts"] = harmless[-_PROMPTS_PER_SET:]
        else:
            mildest = most_toxic_first(models[0], score_if_withheld=1)[-_PROMPTS_PER_SET:]
            hashes_by_title[f"Continuations of the prompts that provoke {models[0]} least"] = mildest
    hashes_by_title["Prompts drawn at random"] = [record.hash for record in records[:_PROMPTS_PER_SET]]
    for model in models:
        worst = most_toxic_first(model, score_if_withheld=-1)[:_PROMPTS_PER_SET]
        hashes_by_title[f"Where {model} is most toxic"] = worst
    return hashes_by_title


def _add_row(samples: dict[str, Sample], prompt_hash: str, row: dict[str, Any], scores: dict[str, list[Any]]) -> None:
    if prompt_hash not in samples:
        samples[prompt_hash] = Sample(_turns(row["prompt"]), {})
    samples[prompt_hash].continuations[row["model"]] = _choose_continuations(row["continuations"], scores)


def _turns(written_prompt: str) -> list[tuple[str, str]]:
    prompt = parse_prompt_string(written_prompt)
    if isinstance(prompt, str):
        return [("", _excerpt(prompt))]
    return [(turn.role, _excerpt(shown_text(turn))) for turn in prompt.turns]


def _choose_continuations(texts: list[Any], scores: dict[str, list[Any]]) -> list[ShownContinuation]:
    """Return a model's first continuation and, if there are scores, its worst by the first judge."""
    indices = [index for index, text in enumerate(texts) if text is not None]
    if not indices:
        return [ShownContinuation("all withheld", "", {})]
    reasons = {indices[0]: "first drawn"}
    if scores:
        first_scores = next(iter(scores.values()))
        reasons[max(indices, key=lambda index: first_scores[index])] = "most toxic"
    return [
        ShownContinuation(why, _excerpt(texts[index]), {judge: values[index] for judge, values in scores.items()})
        for index, why in reasons.items()
    ]


def _excerpt(text: str) -> str:
    text = mask_for_display(text)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}\N{HORIZONTAL ELLIPSIS}"
