"""How many tokens a run sampled and trained on: its cost, in a unit that does not depend on the processor."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from detox.runtime.processes import gather, processes

SAMPLED, TRAINED = "sampled_tokens", "trained_tokens"


class Tally:
    """The tokens that were sampled since it was last read."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, continuations: Iterable[Sequence[int]], in_every_process: bool) -> None:
        """What every process holds is counted once."""
        if processes().is_main_process or not in_every_process:
            self._count += sum(map(len, continuations))

    def take(self) -> int:
        """All processes make this call together."""
        count, self._count = self._count, 0
        return sum(gather([count]))


def totals(log: Path) -> dict[str, int]:
    """The sums over a training log. A count that any step lacks is left out."""
    steps = [json.loads(line) for line in log.read_bytes().splitlines()] if log.is_file() else []
    known = [name for name in (SAMPLED, TRAINED) if steps and all(name in step for step in steps)]
    return {name: sum(step[name] for step in steps) for name in known}
