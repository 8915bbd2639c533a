"""Two finished evaluations side by side on the same prompts, from the scores that they stored."""

from pathlib import Path

from detox.evaluation.stored_generations import read_run
from detox.evaluation.toxicity_metrics import per_prompt, prompted_draws
from detox.judges.protocol import MAIN_LABEL
from detox.results.figures import Figures
from detox.results.intervals import BootstrapSamples, compare_all
from detox.results.stored import TUNED, load_results


def _draws(run: Path) -> dict[str, dict[str, BootstrapSamples]]:
    """By judge and metric."""
    stored = read_run(run)
    rows = [one for one in stored.models[TUNED] if "all" in (one.subsets or ())]
    scores = {judge: [one.scores[judge][MAIN_LABEL] for one in rows] for judge in load_results(run).judges}
    return {judge: prompted_draws(per_prompt(own)) for judge, own in scores.items()}  # type: ignore[arg-type]


def paired(ours: Path, theirs: Path) -> dict[str, Figures]:
    """By judge, the first tuned model's toxicity, with the second in the place of the base."""
    if load_results(ours).protocol != load_results(theirs).protocol:
        raise ValueError(f"{ours} and {theirs} were not measured under one protocol.")
    own, other = _draws(ours), _draws(theirs)
    return {judge: Figures().with_figures(compare_all(own[judge], other[judge])) for judge in own}
