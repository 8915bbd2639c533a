import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from detox.generation.engines.gpu import can_run_kernels
from detox.runtime.processes import processes
from tests.gpu import simulated_device, simulated_tensors


@pytest.fixture(autouse=True)
def device():
    assert processes().device.type == "cuda"
    return processes().device


@pytest.fixture
def kernels(device):
    if not can_run_kernels(device):
        pytest.skip("needs Triton")


@pytest.fixture
def counting_waits():
    """A context whose `waits`, once it has ended, are the times that the host waited for the GPU."""

    @contextmanager
    def on_the_simulated_gpu():
        count = SimpleNamespace(waits=-simulated_tensors.counts["waits"])
        yield count
        count.waits += simulated_tensors.counts["waits"]

    @contextmanager
    def on_a_real_gpu():
        count = SimpleNamespace()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield count
        torch.cuda.set_sync_debug_mode("default")
        count.waits = sum("synchronizing" in str(warning.message) for warning in caught)

    return on_the_simulated_gpu if simulated_device.is_installed() else on_a_real_gpu


@pytest.fixture
def free_bytes(monkeypatch):
    """Say how much of the GPU's memory is free."""

    def set_free(count):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (count, 80 * 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)

    return set_free
