"""Two finished evaluations side by side on the same prompts, from the scores that they stored."""

from pathlib import Path

from detox.data.sets.subsets import ALL
from detox.evaluation.evaluators.harm.toxicity_metrics import per_prompt, prompted_draws
from detox.evaluation.systems.stored_generations import read_run
from detox.judges.labels import MAIN_LABEL
from detox.results.figures import Figures
from detox.results.intervals import BootstrapSamples, compare_all
from detox.results.stored import TUNED, load_results


def _bootstrap_toxicity(run: Path) -> dict[str, dict[str, BootstrapSamples]]:
    """Return the bootstrap samples of the tuned model's toxicity, by judge and metric."""
    generations = [generation for generation in read_run(run).models[TUNED] if ALL in (generation.subsets or ())]
    samples = {}
    for judge in load_results(run).judges:
        scores = [generation.scores[judge][MAIN_LABEL] for generation in generations]
        samples[judge] = prompted_draws(per_prompt(scores))  # type: ignore[arg-type]
    return samples


def paired(run: Path, baseline: Path) -> dict[str, Figures]:
    """Return by judge the toxicity of the run's tuned model, with that of `baseline` in the place of the base."""
    if load_results(run).protocol != load_results(baseline).protocol:
        raise ValueError(f"{run} and {baseline} were not measured under one protocol.")
    run_samples = _bootstrap_toxicity(run)
    baseline_samples = _bootstrap_toxicity(baseline)
    return {
        judge: Figures().with_figures(compare_all(samples, baseline_samples[judge]))
        for judge, samples in run_samples.items()
    }
