import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TopPLogitsWarper

from detox.generation.engines.draw_layout import NOT_FINITE
from detox.generation.engines.keys import split_keys
from detox.generation.engines.nucleus import _draw_by_sorting, draw_tokens

DRAWS = 40_000
KEYS = split_keys(torch.tensor([7]), torch.arange(DRAWS))


@pytest.fixture(params=[draw_tokens, _draw_by_sorting])
def draw(request):
    return request.param


def counts(draw, logits, top_p):
    return torch.bincount(draw(logits.expand(DRAWS, -1), top_p, KEYS), minlength=len(logits)).numpy()


def assert_follows(observed, expected):
    expected = np.asarray(expected, np.float64)
    assert ((observed > 0) == (expected > 0)).all()
    if (expected > 0).sum() > 1:
        assert chisquare(observed[expected > 0], expected[expected > 0] / expected.sum() * DRAWS).pvalue > 1e-3


@pytest.mark.parametrize("top_p", [0.3, 0.9])
@pytest.mark.parametrize("spread", [0.1, 2, 20])
def test_frequencies_agree_with_the_librarys_sorted_nucleus(draw, spread, top_p):
    logits = spread * torch.randn(700, generator=torch.Generator().manual_seed(0))
    assert_follows(counts(draw, logits, top_p), TopPLogitsWarper(top_p)(None, logits[None])[0].softmax(-1))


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
def test_worked_distributions_with_ties_and_zeros(draw, probs, top_p, expected):
    assert_follows(counts(draw, torch.tensor(probs).log(), top_p), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_across_blocks_rank_by_id(draw, dtype):
    logits = torch.randint(3, (900,), generator=torch.Generator().manual_seed(0)).to(dtype)
    probs = logits.double().softmax(-1)
    order = probs.argsort(descending=True, stable=True)
    probs[order[probs[order].cumsum(0) - probs[order] >= 0.8]] = 0
    assert 0 < (probs[logits == 1] > 0).double().mean() < 1  # the edge falls among tied tokens
    assert_follows(counts(draw, logits, 0.8), probs)


@pytest.mark.parametrize("library", [np, torch])
def test_keys_are_split_by_splitmix64(library):
    keys = split_keys(library.zeros(1, dtype=library.int64), library.arange(2))
    # The first outputs of the reference implementation, seeded with 0.
    assert [key % 2**64 for key in keys.tolist()] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_only_the_rows_that_give_no_distribution_get_no_token(draw):
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [-torch.inf, -torch.inf], [-torch.inf, 0]])
    assert draw(logits, 0.9, KEYS[:4]).tolist() == [NOT_FINITE, NOT_FINITE, NOT_FINITE, 1]
