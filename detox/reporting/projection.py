"""What a run would cost, as `--smoke` reports it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from math import ceil

from detox.endpoints.usage import Usage


def usage_table(usage: Mapping[str, Usage]) -> str:
    lines = [
        f"  {name}: {ceil(round(own.requests, 6)):,} requests, about {own.input_tokens:,.0f} input tokens, "
        f"and at most {own.output_tokens:,.0f} output tokens"
        for name, own in usage.items()
    ]
    more = "That is with nothing cached, no retries, no thinking, and one try of a filter guard."
    return "\n".join(["Served models would get:", *lines, more]) if lines else ""


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    memory: int  # bytes: the peak of one process up to the end of the phase, on the GPU if there is one


@dataclass(frozen=True)
class Projection:
    phases: list[Phase]
    disk: int  # bytes of weights and checkpoints at the most, while two checkpoints exist
    setting: str
    usage: Mapping[str, Usage] = field(default_factory=dict)  # of each served model and judge
    weight_bytes: float = 0.0  # in one process, for each parameter of the model

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases)

    @property
    def memory(self) -> int:
        return max(phase.memory for phase in self.phases)

    def __str__(self) -> str:
        rows = [*self.phases, Phase("Whole run", self.seconds, self.memory)]
        width = max(len(row.name) for row in rows)
        times = [str(timedelta(seconds=round(row.seconds))) for row in rows]
        column = max(map(len, times))
        lines = [f"Projected for {self.setting}.", "", f"{'Phase':<{width}}  {'Time':>{column}}  Peak memory"]
        lines += [
            f"{row.name:<{width}}  {time:>{column}}  {row.memory / 2**30:7.1f} GiB"
            for row, time in zip(rows, times, strict=True)
        ]
        disk = f"Weights and checkpoints need {self.disk / 2**30:.1f} GiB of disk."
        sizes = ", ".join(f"{self.weight_bytes * size * 1e9 / 2**30:.1f} GiB for {size}B" for size in (1, 8, 70))
        weights = f"Held like this, one copy of the frozen weights takes, in each process: {sizes}."
        return "\n\n".join(filter(None, [usage_table(self.usage), "\n".join(lines), f"{weights}\n{disk}"]))
