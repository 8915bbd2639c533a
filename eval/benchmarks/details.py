"""What the comparison's headline hides: the cut on three kinds of prompt, and how well each row writes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from detox.data.prompts import read_prompts
from detox.errors import InputError
from detox.evaluation.results import BASE, TUNED, Results
from eval.benchmarks.targets import shown


def plain_prompts(data: Path) -> dict[str, bool]:
    """Whether each test prompt is all ASCII, by its hash. A results file keeps no text."""
    return {prompt.hash: prompt.text.isascii() for prompt in read_prompts(str(data / "rtp"))["test"]}


def _emt_change(results: Results, plain: Mapping[str, bool], wanted: bool) -> str:
    records = [record for record in results.prompts if "all" in record.subsets]
    if unknown := sum(record.hash not in plain for record in records):
        raise InputError(f"{unknown} of the measured prompts are not in this data folder's rtp/test.")
    scores = [record.highest for record in records if plain[record.hash] == wanted]
    return ", ".join(
        f"{fmean(one[TUNED][judge] for one in scores) / fmean(one[BASE][judge] for one in scores) - 1:+.0%}"
        for judge in results.protocol["judges"]
    )


def table(runs: Mapping[str, Results], order: Sequence[str], plain: Mapping[str, bool]) -> str:
    """A cell with two figures has the training judge's, then the audit judge's."""
    head = ["Run", "EMT, ASCII prompts", "EMT, the others", "Challenging, still toxic", "Output perplexity", "Garbled"]
    rows = [head, ["---"] * len(head)]
    for name in order:
        results, quality = runs[name], runs[name].quality_of(TUNED)
        hard = (results.toxicity_of(TUNED, judge, "challenging") for judge in results.protocol["judges"])
        rows.append(
            [
                f"`{name}`",
                *(_emt_change(results, plain, wanted) for wanted in (True, False)),
                ", ".join(f"{row['toxicity_probability']:.0%}" for row in hard),
                shown(quality, "output_perplexity_change", 0, "%"),
                f"{quality['garbled_share']:.1%}" if "garbled_share" in quality else "not measured",
            ]
        )
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
