import torch
from torch.utils._python_dispatch import TorchDispatchMode

from detox.generation.engines.engine import sample
from detox.generation.local import LocalSampler
from detox.generation.settings import Sampling
from tests import tiny


class LargestOperand(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.values = max([self.values, *(arg.numel() for arg in args if isinstance(arg, torch.Tensor))])
        return operator(*args, **kwargs or {})


def test_sampling_in_bf16_does_not_repeat_the_head_for_each_prompt(tmp_path):
    vocabulary, width = 4096, tiny.SHAPE["hidden_size"]
    sampler = LocalSampler.load(tiny.save_model(tmp_path, "llama", dtype=torch.bfloat16, vocab_size=vocabulary), None)
    sampler.prepare(torch.bfloat16)
    with LargestOperand() as largest:
        sample(sampler.lm, [[7, 8, 9]] * 5, range(5), Sampling(1, 2))
    assert largest.values == vocabulary * width
