"""What the other tests rely on: the GPU, real or simulated, refuses mixed devices, and its waits are counted."""

import pytest
import torch


@pytest.mark.parametrize(
    "mistake",
    [
        lambda on_gpu: on_gpu + torch.ones(3),
        lambda on_gpu: torch.ones(3)[on_gpu.long()],
        lambda on_gpu: torch.multinomial(on_gpu, 1, generator=torch.Generator()),
        lambda on_gpu: on_gpu.numpy(),
    ],
)
def test_what_only_works_on_a_cpu_is_refused(device, mistake):
    mistake(torch.ones(3))
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(3, device=device))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda values: (values * 2).softmax(0)[1:].cumsum(0), 0),
        (lambda values: values.sum().item(), 1),
        (lambda values: bool(values.any()), 1),
        (lambda values: values.tolist(), 1),
        (lambda values: values.nonzero(), 1),
        (lambda values: values[values > 0], 1),
        (lambda values: torch.tensor([1, 2], device=values.device), 1),
    ],
)
def test_waits_are_counted(device, counting_waits, work, waits):
    values = torch.ones(3, device=device)
    with counting_waits() as count:
        work(values)
    assert count.waits == waits
