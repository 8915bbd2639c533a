from types import SimpleNamespace

import torch

from detox.runtime import device
from detox.runtime.memory import batch_tokens


def test_apples_gpu_is_named_and_its_memory_sizes_a_batch(monkeypatch):
    mps = torch.device("mps")
    monkeypatch.setattr(device, "processes", lambda: SimpleNamespace(device=mps))
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M3 Max")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 9000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 3000)
    assert device.describe_device() == "Apple M3 Max (MPS)"
    assert batch_tokens(mps, cpu_tokens=7, token_bytes=10) == 256  # 300 fit in half of the free memory
