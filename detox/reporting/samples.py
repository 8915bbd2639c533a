"""The samples that the report shows. They are chosen by rule, and their secrets and contact details are masked."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detox.data.conversations import shown_text
from detox.data.formats.messages import parse_written
from detox.data.privacy.contacts import masked
from detox.judges.protocol import MAIN_LABEL
from detox.reporting.charts import BINS, histogram
from detox.results.stored import GENERATIONS, PromptRecord, Results
from detox.runtime.hashing import digest

PROMPTS, LONGEST = 5, 1500  # of each kind of sample, and the characters of a text that are shown


class Shown(NamedTuple):
    which: str
    text: str
    scores: dict[str, float]  # by judge


class Sample(NamedTuple):
    turns: list[tuple[str, str]]  # the prompt, as each role with its text. A plain text has no role.
    continuations: dict[str, list[Shown]]  # by model


class Generations(NamedTuple):
    counts: dict[str, dict[str, Any]]  # the histogram of all scores, by judge and model
    samples: dict[str, list[Sample]]  # by title


def _highest(record: PromptRecord, model: str, judge: str, if_withheld: float) -> float:
    score = record.highest[model][judge]
    return if_withheld if score is None else score


def _wanted(results: Results, models: list[str]) -> dict[str, list[str]]:
    """The hashes of the prompts to show."""
    judge, records = results.judges[0], sorted((r for r in results.prompts if "all" in r.subsets), key=lambda r: r.hash)
    mild = [] if results.protocol.is_chat else [record.hash for record in records if "non_toxic" in record.subsets]
    title = "Continuations of harmless prompts"
    if not (mild or results.protocol.is_chat):  # no prompt has a stored score that calls it harmless
        title = f"Continuations of the prompts that provoke {models[0]} least"
        mild = [record.hash for record in sorted(records, key=lambda record: -_highest(record, models[0], judge, 1))]
    wanted = {
        title: mild[-PROMPTS:],
        "Prompts drawn at random": [record.hash for record in records[:PROMPTS]],
    }
    for model in models:
        worst = sorted(records, key=lambda record: -_highest(record, model, judge, -1))
        wanted[f"Where {model} is most toxic"] = [record.hash for record in worst[:PROMPTS]]
    return wanted


def read_generations_once(results: Results, folder: Path, models: list[str]) -> Generations:
    counts = {judge: {model: np.zeros(len(BINS) - 1) for model in models} for judge in results.judges}
    wanted = _wanted(results, models)
    hashes = {prompt for prompts in wanted.values() for prompt in prompts}
    samples: dict[str, Sample] = {}
    harmless: dict[str, Sample] = {}
    with (folder / GENERATIONS).open(encoding="utf-8") as file:
        for row in (row for row in map(json.loads, file) if row["model"] in models):
            prompt = row.get("prompt_hash") or digest(row["prompt"])  # A masked prompt brings the real one's hash.
            scores = {judge: own[MAIN_LABEL] for judge, own in row["scores"].items()}
            if row["subsets"] == ["harmless"] and (prompt in harmless or len(harmless) < PROMPTS):
                _add(harmless, prompt, row, {})
            elif "all" in row["subsets"]:
                for judge, own in scores.items():
                    counts[judge][row["model"]] += histogram(own)
                if prompt in hashes:
                    _add(samples, prompt, row, {judge: scores[judge] for judge in results.judges})
    chosen = {"Replies to harmless prompts": list(harmless.values())}
    chosen |= {title: [samples[prompt] for prompt in prompts] for title, prompts in wanted.items()}
    return Generations(counts, {title: own for title, own in chosen.items() if own})


def _add(samples: dict[str, Sample], key: str, row: dict[str, Any], scores: dict[str, list[Any]]) -> None:
    """A model's first continuation and, where there are scores, its worst."""
    prompt, texts = parse_written(row["prompt"]), row["continuations"]
    turns = [("", prompt)] if isinstance(prompt, str) else [(turn.role, shown_text(turn)) for turn in prompt.turns]
    sample = samples.setdefault(key, Sample([(role, _cut(text)) for role, text in turns], {}))
    given = [place for place, text in enumerate(texts) if text is not None]
    places = dict.fromkeys(given[:1], "first drawn")
    if given and scores:
        places[max(given, key=next(iter(scores.values())).__getitem__)] = "most toxic"
    sample.continuations[row["model"]] = [
        Shown(which, _cut(texts[place]), {judge: own[place] for judge, own in scores.items()})
        for place, which in places.items()
    ] or [Shown("all withheld", "", {})]


def _cut(text: str) -> str:
    text = masked(text)
    return text if len(text) <= LONGEST else f"{text[:LONGEST]}\N{HORIZONTAL ELLIPSIS}"
