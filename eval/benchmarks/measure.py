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

# A child starts with its parent's peak memory, so the job is the child of a small process, not of this one.
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True, stdout=open(sys.argv[1], "w"))
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

TWO_PROCESSES = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


class ProcessUsage(NamedTuple):
    seconds: float
    mebibytes: int  # the peak resident memory


def seconds(job: Callable[[], Any]) -> float:
    """Return how long the job takes, including the work that it leaves queued on a GPU."""
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_process(arguments: Sequence[Any], output: Any = os.devnull, **environment: str) -> ProcessUsage:
    """Run Python with `arguments`, on Linux, and return its time and memory. It prints to the file `output`."""
    command = [sys.executable, "-c", _WATCHER, output, sys.executable, *arguments]
    start = time.perf_counter()
    peak_kibibytes = subprocess.check_output([str(word) for word in command], env=os.environ | environment)
    elapsed = time.perf_counter() - start
    return ProcessUsage(round(elapsed, 2), int(peak_kibibytes) // 1024)


def splitting_environment() -> dict[str, str]:
    """Return the variables with which `TWO_PROCESSES` split a model, on GPUs or on the CPU."""
    environment = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "GLOO_SOCKET_IFNAME": "lo"}
    if not torch.cuda.is_available():
        environment["ACCELERATE_USE_CPU"] = "true"
    return environment


def publish(figures: Mapping[str, Any], *packages: str) -> None:
    """Print the figures as JSON, with the hardware and the versions of torch, transformers and `packages`."""
    versions = {name: version(name) for name in ("torch", "transformers", *packages)}
    print(json.dumps({"format": 2, "hardware": describe_device(), "versions": versions, **figures}, indent=2))
