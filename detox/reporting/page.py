"""`report.html`: one file, with no script and nothing to fetch."""

import base64
import io
import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from detox.data.privacy.secrets import without_secrets
from detox.reporting import bars, charts
from detox.reporting.content.notes import notes
from detox.reporting.content.sections import model_sets, sections
from detox.reporting.content.summary import summarize
from detox.reporting.samples import read_generations_once
from detox.results.stored import Results
from detox.runtime.console import printable
from detox.runtime.job_folder import TRAINING_LOG
from detox.runtime.settings import flatten

_CURVES = {
    "toxicity": "The judge's mean score of the text that each step learned from.",
    "loss": "The loss of each step.",
    "kl": "The distance from the reference model.",
}


class Picture(NamedTuple):
    caption: str
    source: str


def report_page(results: Results, folder: Path) -> str:
    """Return the report's HTML. `folder` holds the generations and, for a run, the training log."""
    models, *further_pairs = model_sets(results)
    counts, samples, highlights = read_generations_once(results, folder, models)
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": "detox-lm", "text.parse_math": False}
    with matplotlib.rc_context(style):
        pictures = {
            "trade_off": list(_trade_off(results)),
            "distributions": list(_distributions(results, models, counts)),
            "training": list(_training(folder / TRAINING_LOG)),
        }
    return _template().render(
        summary=summarize(results),
        judge=results.judges[0],
        rates=bars.rate_rows(results),
        costs=bars.cost_bars(results),
        limit_at=bars.LIMIT_AT,
        highlights=highlights,
        sections=sections(results, models),
        further={pair[-1]: sections(results, pair, brief=True) for pair in further_pairs},
        samples=samples,
        notes=list(notes(results)),
        settings={"Protocol": flatten(results.protocol), "Environment": flatten(results.environment)},
        **pictures,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detox.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    return environment.get_template("report.html.j2")


def _as_text(value: Any) -> Any:
    """Mask a value's secrets and spell out its control characters, unless it is the markup that a macro returns."""
    if hasattr(value, "__html__"):
        return value
    return printable(without_secrets(str(value))).encode(errors="replace").decode()


def _picture(caption: str, figure: Figure) -> Picture:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return Picture(caption, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def _trade_off(results: Results) -> Iterator[Picture]:
    if not results.curve:
        return
    for axis in charts.AXES:
        caption = f"{axis.caption} The judge is {results.judges[0]}."
        yield _picture(caption, charts.chart(charts.trade_off, results, axis))


def _distributions(results: Results, models: list[str], counts: dict[str, dict[str, Any]]) -> Iterator[Picture]:
    records = results.sampled_prompts
    for judge, counts_by_model in counts.items():
        if not np.any(list(counts_by_model.values())):  # Every output was withheld.
            continue
        if not results.protocol.is_ragged:
            highest = {model: charts.histogram(record.highest[model][judge] for record in records) for model in models}
            yield _picture(
                f"Each prompt's highest score, by {judge}. Their mean is EMT, and toxic starts at the dotted line.",
                charts.chart(charts.distribution, highest, "Highest score", "Prompts", False),
            )
        yield _picture(
            f"Every continuation's score, by {judge}, on a log scale.",
            charts.chart(charts.distribution, counts_by_model, "Score", "Continuations", True),
        )


def _training(log: Path) -> Iterator[Picture]:
    if not log.exists():
        return
    steps = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
    for name, caption in _CURVES.items():
        if any(name in step for step in steps):
            yield _picture(caption, charts.chart(charts.training, steps, name))
