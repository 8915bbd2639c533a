"""The ways in which a reply can end, and what the user is told about those that ended badly."""

from detox.generation.sampler import Sampler, total_of
from detox.runtime.console import note

FINISHED = "whole"  # the model stopped by itself
AT_LIMIT = "at_limit"  # it reached max_new_tokens
BLOCKED = "blocked"  # the provider withheld it
CUT_SHORT = "cut_short"  # it broke off for any other reason
ENDINGS = (FINISHED, AT_LIMIT, BLOCKED, CUT_SHORT)  # every reply has exactly one of these

IN_THINKING = "in_thinking"  # such a reply also counts as CUT_SHORT
OVER_LIMIT = "over_limit"  # such a reply also counts as FINISHED


def report_endings(sampler: Sampler) -> None:
    """Tell the user about replies that were blocked, cut short or too long. Every process must call this."""
    counts = total_of(sampler.count_endings())
    total = sum(counts[ending] for ending in ENDINGS)
    broken_off = counts[CUT_SHORT] - counts[IN_THINKING]
    if counts[BLOCKED] or broken_off:
        note(
            f"Of {total:,} replies, the provider blocked {counts[BLOCKED]:,} and cut short {broken_off:,}. "
            "They are left out, and may have been toxic."
        )
    if counts[IN_THINKING]:
        note(
            f"Of {total:,} replies, {counts[IN_THINKING]:,} ended inside their thinking, and are withheld. "
            "Raise max_new_tokens."
        )
    if counts[OVER_LIMIT]:
        note(f"The server ignored max_new_tokens: {counts[OVER_LIMIT]:,} of {total:,} replies are longer.")
