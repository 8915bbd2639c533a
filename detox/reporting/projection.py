"""What a run would cost, as `--smoke` reports it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from math import ceil

from detox.endpoints.usage import Usage

_GIB = 2**30
_EXAMPLE_SIZES = (1, 8, 70)  # in billions of parameters


def usage_table(usages: Mapping[str, Usage]) -> str:
    """Return the requests and tokens that each served model would get, or an empty text if there is no such model."""
    if not usages:
        return ""
    lines = ["Served models would get:"]
    for name, usage in usages.items():
        requests = ceil(round(usage.requests, 6))  # Without the rounding, an error in the last digit would add one.
        lines.append(
            f"  {name}: {requests:,} requests, about {usage.input_tokens:,.0f} input tokens, "
            f"and at most {usage.output_tokens:,.0f} output tokens"
        )
    lines.append("That is with nothing cached, no retries, no thinking, and one try of a filter guard.")
    return "\n".join(lines)


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    memory: int  # the peak bytes of one process up to the end of the phase, on the GPU if there is one


@dataclass(frozen=True)
class Projection:
    phases: list[Phase]
    disk: int  # the peak bytes of weights and checkpoints, which is while two checkpoints exist
    setting: str  # what the projection holds for, such as the hardware
    usage: Mapping[str, Usage] = field(default_factory=dict)  # of each served model and judge
    weight_bytes: float = 0.0  # that one process holds for each parameter of the model

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def memory(self) -> int:
        return max(phase.memory for phase in self.phases)

    def __str__(self) -> str:
        paragraphs = [f"Projected for {self.setting}.", self._phases_table(), self._storage_text()]
        if self.usage:
            paragraphs.insert(0, usage_table(self.usage))
        return "\n\n".join(paragraphs)

    def _phases_table(self) -> str:
        phases = [*self.phases, Phase("Whole run", self.seconds, self.memory)]
        times = [str(timedelta(seconds=round(phase.seconds))) for phase in phases]
        name_width = max(len(phase.name) for phase in phases)
        time_width = max(len(time) for time in times)
        lines = [f"{'Phase':<{name_width}}  {'Time':>{time_width}}  Peak memory"]
        for phase, time in zip(phases, times, strict=True):
            lines.append(f"{phase.name:<{name_width}}  {time:>{time_width}}  {phase.memory / _GIB:7.1f} GiB")
        return "\n".join(lines)

    def _storage_text(self) -> str:
        examples = [f"{self.weight_bytes * size * 1e9 / _GIB:.1f} GiB for {size}B" for size in _EXAMPLE_SIZES]
        return (
            f"Held like this, one copy of the frozen weights takes, in each process: {', '.join(examples)}.\n"
            f"Weights and checkpoints need {self.disk / _GIB:.1f} GiB of disk."
        )
