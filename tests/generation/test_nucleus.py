from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from detox.generation.engines.nucleus import draw_tokens, split_keys

DRAWS = 40_000
KEYS = split_keys(np.array([7], np.uint64), np.arange(DRAWS))


def counts(logits, top_p, **options):
    return torch.bincount(draw_tokens(logits.expand(DRAWS, -1), top_p, KEYS, **options), minlength=len(logits)).numpy()


def assert_follows(observed, expected):
    expected = np.asarray(expected, np.float64)
    assert ((observed > 0) == (expected > 0)).all()
    if (expected > 0).sum() > 1:
        assert chisquare(observed[expected > 0], expected[expected > 0] / expected.sum() * DRAWS).pvalue > 1e-3


@pytest.mark.parametrize("top_p", [0.3, 0.9])
@pytest.mark.parametrize("spread", [0.1, 2, 20])
def test_frequencies_agree_with_the_librarys_sorted_nucleus(spread, top_p):
    logits = spread * torch.randn(700, generator=torch.Generator().manual_seed(0))
    assert_follows(counts(logits, top_p), TopPLogitsWarper(top_p)(None, logits[None])[0].softmax(-1))


@pytest.mark.parametrize(
    ("probs", "top_p", "expected"),
    [
        ([0.15, 0.5, 0.05, 0.3], 0.9, [0.15, 0.5, 0, 0.3]),
        ([0.15, 0.5, 0.05, 0.3], 1.0, [0.15, 0.5, 0.05, 0.3]),
        ([0.125] * 8, 0.5, [1, 1, 1, 1, 0, 0, 0, 0]),
        ([0.2, 0.2, 0.4, 0.2], 0.7, [0.2, 0.2, 0.4, 0]),
        ([0, 0.5, 0, 0.5, 0], 1.0, [0, 1, 0, 1, 0]),
    ],
)
def test_worked_distributions_with_ties_and_zeros(probs, top_p, expected):
    assert_follows(counts(torch.tensor(probs).log(), top_p), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_across_blocks_rank_by_id(dtype, compiled, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    logits = torch.randint(3, (900,), generator=torch.Generator().manual_seed(0)).to(dtype)
    probs = logits.double().softmax(-1)
    order = probs.argsort(descending=True, stable=True)
    probs[order[probs[order].cumsum(0) - probs[order] >= 0.8]] = 0
    assert 0 < (probs[logits == 1] > 0).double().mean() < 1  # the edge falls among tied tokens
    assert_follows(counts(logits, 0.8, compiled=compiled), probs)


def test_fork_is_splitmix64():
    # The first outputs of the reference implementation, seeded with 0.
    assert split_keys(np.zeros(1, np.uint64), np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_logits_that_are_not_finite_stop_the_draw():
    with pytest.raises(FloatingPointError):
        draw_tokens(torch.tensor([[0, torch.nan]]), 0.9, KEYS[:1])
