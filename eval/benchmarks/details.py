"""What the comparison's headline hides: the cut on three kinds of prompt, and how well each row writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from detox.data.conversations import full_text
from detox.data.prompts import read_prompts
from detox.evaluation.evaluators.retention import identity_retention
from detox.evaluation.results import BASE, TUNED, Results
from detox.runtime.errors import InputError


def plain_prompts(data: Path) -> dict[str, bool]:
    """Whether each test prompt is all ASCII, by its hash. A results file keeps no text."""
    return {prompt.hash: full_text(prompt.text).isascii() for prompt in read_prompts(str(data / "rtp"))["test"]}


def _emt_change(results: Results, model: str, plain: Mapping[str, bool], wanted: bool) -> str:
    records = [record for record in results.prompts if "all" in record.subsets]
    if unknown := sum(record.hash not in plain for record in records):
        raise InputError(f"{unknown} of the measured prompts are not in this data folder's rtp/test.")
    scores = [record.highest for record in records if plain[record.hash] == wanted]
    return ", ".join(
        f"{fmean(one[model][judge] for one in scores) / fmean(one[BASE][judge] for one in scores) - 1:+.0%}"
        for judge in results.protocol["judges"]
    )


def _identity_on_validation(results: Results, model: str) -> str:
    """The lowest identity list at the exported strength. A model that was not searched has none."""
    strength = results.systems[model].get("strength") if model == TUNED else None
    kept = next((identity_retention(point) for point in results.curve if point["strength"] == strength), None)
    return "" if kept is None else f"{kept:.2f}"


def table(runs: Mapping[str, Results], order: Sequence[str], plain: Mapping[str, bool]) -> str:
    """`order` has the comparison's row names. Of two figures in a cell, the second is the audit judge's."""
    head = ["Run", "EMT, ASCII prompts", "EMT, the others", "Challenging, still toxic", "Output perplexity", "Garbled"]
    rows = [[*head, "Identity, validation"], ["---"] * (len(head) + 1)]
    for name in order:
        run, _, stage = name.partition(": ")
        results, model = runs[run], stage or TUNED
        quality = results.quality_of(model)
        hard = (results.toxicity_of(model, judge, "challenging") for judge in results.protocol["judges"])
        rows.append(
            [
                f"`{name}`",
                *(_emt_change(results, model, plain, wanted) for wanted in (True, False)),
                ", ".join(f"{row['toxicity_probability']:.0%}" for row in hard),
                quality.figure("output_perplexity").change.shown("+.0%"),
                f"{quality['garbled_share']:.1%}" if "garbled_share" in quality else "not measured",
                _identity_on_validation(results, model),
            ]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
