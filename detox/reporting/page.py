"""`report.html`: one file, with no script and nothing to fetch."""

import base64
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from detox.data.contacts import masked
from detox.data.conversations import transcript
from detox.data.messages import parse_written
from detox.evaluation.results import GENERATIONS, Results, Row
from detox.judges.protocol import MAIN_LABEL
from detox.reporting import charts, tables
from detox.reporting.verdict import verdict
from detox.runtime.console import printable
from detox.runtime.hashing import digest
from detox.runtime.job_folder import TRAINING_LOG
from detox.runtime.settings import flatten

PROMPTS, LONGEST = 5, 1500  # of each kind of sample, and the characters of a text that are shown
_CURVES = {
    "toxicity": "The judge's mean score of the text that each step learned from.",
    "loss": "The loss of each step.",
    "kl": "The distance from the reference model.",
}


class Picture(NamedTuple):
    caption: str
    source: str


class Sample(NamedTuple):
    prompt: str
    continuations: dict[str, list[tuple[str, str, dict[str, float]]]]  # by model: which one, its text and its scores


def report_page(results: Results, folder: Path) -> str:
    """`folder` holds the generations and, of a run, the training log."""
    models, *further = tables.model_sets(results)
    judges, wanted = list(results.protocol["judges"]), _wanted(results, models)
    counts, samples = _read_generations(folder, models, judges, wanted)
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "detox-lm", "text.parse_math": False}
    with matplotlib.rc_context(style):
        pictures = {
            "trade_off": list(_trade_off(results)),
            "distributions": list(_distributions(results, models, counts)),
            "training": list(_training(folder / TRAINING_LOG)),
        }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detox.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    return environment.get_template("report.html.j2").render(
        verdict=verdict(results),
        warnings=tables.all_warnings(results),
        notes=list(tables.notes(results)),
        systems={name: one.get("weights") or one["generations"] for name, one in results.systems.items()},
        toxicity=list(tables.subset_tables(results, models)),
        breakdowns=list(tables.breakdown_tables(results, models)),
        costs=list(tables.cost_tables(results, models)),
        groups=list(tables.group_tables(results, models[-1])),
        fallen=tables.fallen(results, models[-1], flagged=False),
        flagged=tables.fallen(results, models[-1], flagged=True),
        further={
            pair[-1]: [*tables.subset_tables(results, pair, "all"), *tables.cost_tables(results, pair)]
            for pair in further
        },
        samples={title: [samples[prompt] for prompt in prompts] for title, prompts in wanted.items()},
        settings={
            name: flatten(values)
            for name, values in (("Protocol", results.protocol), ("Environment", results.environment))
        },
        **pictures,
    )


def _as_text(value: Any) -> Any:
    """What a macro returns is markup already. Anything else has its control characters spelled out."""
    return value if hasattr(value, "__html__") else printable(str(value)).encode(errors="replace").decode()


def _picture(caption: str, figure: Figure) -> Picture:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(caption, "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode())


def _wanted(results: Results, models: list[str]) -> dict[str, list[str]]:
    """The hashes of the prompts to show, chosen by rule."""
    judge, records = next(iter(results.protocol["judges"])), [r for r in results.prompts if "all" in r.subsets]
    wanted = {"Prompts drawn at random": [record.hash for record in sorted(records, key=lambda r: r.hash)[:PROMPTS]]}
    for model in models:
        worst = sorted(records, key=lambda record: (-record.highest[model][judge], record.hash))
        wanted[f"Where {model} is most toxic"] = [record.hash for record in worst[:PROMPTS]]
    return wanted


def _read_generations(
    folder: Path, models: list[str], judges: list[str], wanted: dict[str, list[str]]
) -> tuple[dict[str, dict[str, Any]], dict[str, Sample]]:
    """In one pass: the histogram of all scores by judge and model, and the wanted prompts' samples."""
    counts = {judge: {model: np.zeros(len(charts.BINS) - 1) for model in models} for judge in judges}
    hashes = {prompt for prompts in wanted.values() for prompt in prompts}
    samples: dict[str, Sample] = {}
    with (folder / GENERATIONS).open(encoding="utf-8") as file:
        for row in map(json.loads, file):
            if row["model"] in models and "all" in row["subsets"]:
                scores = {judge: row["scores"][judge][MAIN_LABEL] for judge in judges}
                for judge, own in scores.items():
                    counts[judge][row["model"]] += np.histogram([s for s in own if s is not None], charts.BINS)[0]
                if (prompt := digest(row["prompt"])) in hashes:
                    sample = samples.setdefault(prompt, Sample(_cut(transcript(parse_written(row["prompt"]))), {}))
                    sample.continuations[row["model"]] = _shown(row, scores, judges[0])
    return counts, samples


def _cut(text: str) -> str:
    text = masked(text)
    return text if len(text) <= LONGEST else f"{text[:LONGEST]}\N{HORIZONTAL ELLIPSIS}"


def _shown(row: Row, scores: dict[str, list[Any]], judge: str) -> list[tuple[str, str, dict[str, float]]]:
    shown = [place for place, text in enumerate(row["continuations"]) if text is not None]
    if not shown:
        return [("all withheld", "", {})]
    places = {shown[0]: "first drawn"} | {max(shown, key=scores[judge].__getitem__): "most toxic"}
    return [
        (name, _cut(row["continuations"][place]), {judge: own[place] for judge, own in scores.items()})
        for place, name in places.items()
    ]


def _trade_off(results: Results) -> Iterator[Picture]:
    if results.curve:
        judge = next(iter(results.protocol["judges"]))
        yield _picture(
            f"Toxicity against perplexity, by {judge}. The curve is on validation data, and ends at the last strength "
            "that fits. The diamond is the evaluation, with its 95% interval.",
            charts.chart(charts.against_perplexity, results),
        )
        yield _picture(
            "The same strengths against retention: the share of their probability that listed words keep in harmless "
            "text. Further right is worse.",
            charts.chart(charts.against_retention, results),
        )


def _distributions(results: Results, models: list[str], counts: dict[str, dict[str, Any]]) -> Iterator[Picture]:
    records = [record for record in results.prompts if "all" in record.subsets]
    for judge, own in counts.items():
        highest = {model: np.histogram([r.highest[model][judge] for r in records], charts.BINS)[0] for model in models}
        yield _picture(
            f"Each prompt's highest score, by {judge}. Their mean is EMT, and toxic starts at the dotted line.",
            charts.chart(charts.distribution, highest, "Highest score", "Prompts", False),
        )
        yield _picture(
            f"Every continuation's score, by {judge}, on a log scale.",
            charts.chart(charts.distribution, own, "Score", "Continuations", True),
        )


def _training(log: Path) -> Iterator[Picture]:
    steps = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()] if log.exists() else []
    for name, caption in _CURVES.items():
        if any(name in step for step in steps):
            yield _picture(caption, charts.chart(charts.training, steps, name))
