"""What the benchmarks share: clocks, peak memory, and the form of their results."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from detox.runtime.device import describe_device


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


class Finished(NamedTuple):
    seconds: float
    mebibytes: int  # the peak resident memory


# A child starts with its parent's peak, so the job is the child of a small process, not of this one.
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True, stdout=open(sys.argv[1], "w"))
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def in_own_process(arguments: Sequence[Any], output: Any = os.devnull, **environment: str) -> Finished:
    """Run Python with `arguments`, on Linux. What it prints goes to the file `output`."""
    command, start = [sys.executable, "-c", _WATCHER, output, sys.executable, *arguments], time.perf_counter()
    peak = subprocess.check_output(list(map(str, command)), env=os.environ | environment)
    return Finished(round(time.perf_counter() - start, 2), int(peak) // 1024)


def publish(figures: Mapping[str, Any], *peers: str) -> None:
    versions = {name: version(name) for name in ("torch", "transformers", *peers)}
    print(json.dumps({"format": 2, "hardware": describe_device(), "versions": versions, **figures}, indent=2))
