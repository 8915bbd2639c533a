"""Counting the tokens that a run samples and trains on. That is its cost, in a unit which no processor changes."""

import json
from collections.abc import Iterable
from pathlib import Path

from detox.models.groups import Group
from detox.runtime.processes import gather, processes

SAMPLED_TOKENS = "sampled_tokens"
TRAINED_TOKENS = "trained_tokens"


class TokenCounter:
    """Counts the tokens that were sampled since the count was last taken."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, groups: Iterable[Group], in_every_process: bool) -> None:
        """Count the groups' continuations. If every process holds the same groups, only the first one counts them."""
        if processes().is_main_process or not in_every_process:
            self._count += sum(group.tokens for group in groups)

    def take(self) -> int:
        """Return the count over all processes, and start again from 0. All processes make this call together."""
        local_count = self._count
        self._count = 0
        return sum(gather([local_count]))


def token_totals(log: Path) -> dict[str, int]:
    """Return the sampled and the trained tokens of a training log. A count that any step lacks is left out."""
    if not log.is_file():
        return {}
    steps = [json.loads(line) for line in log.read_bytes().splitlines()]
    sums = {}
    for name in (SAMPLED_TOKENS, TRAINED_TOKENS):
        if steps and all(name in step for step in steps):
            sums[name] = sum(step[name] for step in steps)
    return sums
