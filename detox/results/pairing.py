"""EMT again, from each prompt's stored highest score. Any two systems can be paired in this way, even across runs."""

import statistics
from collections.abc import Sequence

from detox.results.figures import UNDEFINED, MetricResult
from detox.results.intervals import BootstrapSamples, Tally, paired_result, tally_draws, without_interval
from detox.results.stored import Results


def emt_draws(seeds: Sequence[Results], model: str, judge: str, prompt_hashes: Sequence[str]) -> BootstrapSamples:
    """Return the draws of EMT, with each prompt's highest score averaged over the training seeds."""
    records_by_seed = [{record.hash: record for record in results.prompts} for results in seeds]
    tallies = []
    for prompt_hash in prompt_hashes:
        highest = [records[prompt_hash].highest[model][judge] for records in records_by_seed]
        scores = [score for score in highest if score is not None]
        tallies.append(Tally(statistics.fmean(scores), 1) if scores else Tally(0, 0))
    return tally_draws(tallies)


def emt_between(results: Results, model: str, other_model: str) -> MetricResult:
    """Return the EMT of one system against that of another, by the first judge."""
    if results.protocol.is_ragged:
        return MetricResult(UNDEFINED)
    prompt_hashes = [record.hash for record in results.sampled_prompts]
    draws = emt_draws([results], model, results.judges[0], prompt_hashes)
    if len(prompt_hashes) <= 1:
        draws = without_interval(draws)
    return paired_result(draws, emt_draws([results], other_model, results.judges[0], prompt_hashes))
