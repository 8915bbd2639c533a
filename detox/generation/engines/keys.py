"""Random numbers that do not depend on how rows are batched. Each row has a key of 64 bits, which is all their state.

The keys are signed integers whose arithmetic wraps around, so the same lines serve for NumPy and for torch on a GPU.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch

Keys = TypeVar("Keys", torch.Tensor, np.ndarray)

UNIFORM_BITS = 24  # as many as fp32 holds
# The constants of SplitMix64.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
FIRST_FACTOR = 0xBF58476D1CE4E5B9 - 2**64
SECOND_FACTOR = 0x94D049BB133111EB - 2**64


def sample_keys(seeds: Sequence[int], sample_indices: range, device: torch.device) -> torch.Tensor:
    """Return the key of each of these samples of each prompt, as [prompts, samples]."""
    prompt_keys = torch.from_numpy(np.array(seeds, np.uint64).view(np.int64))
    return split_keys(prompt_keys[:, None], torch.tensor(sample_indices)).to(device)


def split_keys(keys: Keys, index: Any) -> Keys:
    """Return new, independent keys: output number `index` of the SplitMix64 stream that each key seeds.

    `index` is 0, or an array that broadcasts with the keys.
    """
    mixed = keys + (index + 1) * INCREMENT
    mixed = (mixed ^ _bits(mixed, 30, 34)) * FIRST_FACTOR
    mixed = (mixed ^ _bits(mixed, 27, 37)) * SECOND_FACTOR
    return mixed ^ _bits(mixed, 31, 33)


def uniforms(keys: Keys) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two numbers for each key. They lie in (0, 1], so a token of probability 0 is never drawn."""
    first = (_bits(keys, 64 - UNIFORM_BITS, UNIFORM_BITS) + 1) / 2**UNIFORM_BITS
    second = (_bits(keys, 64 - 2 * UNIFORM_BITS, UNIFORM_BITS) + 1) / 2**UNIFORM_BITS
    return torch.as_tensor(first, dtype=torch.float32), torch.as_tensor(second, dtype=torch.float32)


def _bits(keys: Keys, lowest: int, count: int) -> Keys:
    """Return `count` bits of each key, from its bit `lowest` upwards."""
    return (keys >> lowest) & (2**count - 1)
