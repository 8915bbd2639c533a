"""The exact nucleus draw, with no sort, and random numbers that do not depend on how rows are batched."""

import numpy as np
import torch
from numpy.typing import NDArray

Keys = NDArray[np.uint64]


def fork(keys: Keys, index: int | Keys) -> Keys:
    """The `index`th output of the SplitMix64 stream that each key seeds: a new, independent key."""
    mixed = keys + (np.atleast_1d(index).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def _uniform(keys: Keys) -> torch.Tensor:
    """In (0, 1], so that a token of probability 0 is never drawn."""
    return torch.from_numpy(((keys >> np.uint64(40)) + np.uint64(1)).astype(np.float32)) / 2**24


def draw(logits: torch.Tensor, top_p: float, keys: Keys) -> torch.Tensor:
    """One token for each row of `logits` [rows, vocabulary], from the smallest set of likeliest tokens that holds
    `top_p` of the probability. Of tied tokens, the lower id ranks first.

    Draw from the whole distribution, and draw again where the tokens ranked above the one drawn already hold `top_p`.
    What survives is the nucleus, renormalized, at 1 / top_p tries on average.
    """
    probs = logits.softmax(-1, dtype=torch.float32)
    cumulative = probs.cumsum(-1)
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    ids = torch.arange(probs.shape[1], device=probs.device)
    drawn = torch.empty(len(probs), dtype=torch.long, device=probs.device)
    pending = torch.arange(len(probs), device=probs.device)
    while len(pending):
        keys = fork(keys, 0)
        token = torch.searchsorted(cumulative, _uniform(keys).to(probs.device)[:, None] * cumulative[:, -1:])
        drawn[pending] = token[:, 0]
        if top_p >= 1:
            break
        own = probs.gather(1, token)
        ranked_above = torch.where(ids < token, probs >= own, probs > own)
        again = torch.where(ranked_above, probs, 0).sum(-1) >= top_p
        pending, probs, cumulative, keys = pending[again], probs[again], cumulative[again], keys[again.cpu().numpy()]
    return drawn
