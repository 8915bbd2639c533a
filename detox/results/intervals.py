"""95% bootstrap intervals. Every metric is a ratio of sums over independent units: prompts, passages or windows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detox.results.figures import Estimate, MetricResult

RESAMPLES = 2000
_MOST_CACHED_UNITS = 500  # for so few units, drawing the resamples again costs more than keeping them
_WEIGHTS_PER_BLOCK = 2**18

BootstrapSamples = NDArray[np.float64]  # a statistic on the data, followed by the same statistic on each resample
UNDEFINED_DRAWS: BootstrapSamples = np.full(1 + RESAMPLES, np.nan)


class Tally(NamedTuple):
    """A sum over the shown outputs of one prompt, and their number. Withheld outputs are in neither."""

    total: float
    outputs: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Tally":
        listed = list(values)
        return cls(sum(listed), len(listed))


def resample_weights(units: int, stream: int = 0) -> Iterator[NDArray[np.float64]]:
    """Yield blocks [draws, units] of how often each unit counts: once in the data, and then in each resample.

    They depend on the number of units alone, which is what pairs two models' draws. Sets of units that are
    resampled side by side each take a `stream` of their own.
    """
    if units <= _MOST_CACHED_UNITS:
        return iter(_cached_weights(units, stream))
    return _draw_weights(units, stream)


@lru_cache(maxsize=32)
def _cached_weights(units: int, stream: int) -> list[NDArray[np.float64]]:
    return list(_draw_weights(units, stream))


def _draw_weights(units: int, stream: int) -> Iterator[NDArray[np.float64]]:
    rng = np.random.default_rng(stream)
    block_size = max(1, _WEIGHTS_PER_BLOCK // units)
    yield np.ones((1, units))
    for start in range(0, RESAMPLES, block_size):
        picks = rng.integers(units, size=(min(block_size, RESAMPLES - start), units))
        # Each resample gets its own range of bins, so that one call counts the picks of all of them.
        bins = picks + units * np.arange(len(picks))[:, None]
        yield np.bincount(bins.ravel(), minlength=picks.size).reshape(picks.shape).astype(np.float64)


def weighted_sums(block: NDArray[np.float64], values: NDArray[Any]) -> NDArray[np.float64]:
    """Return `block @ values`, computed row by row so that a draw's rounding does not depend on its block."""
    return (block[:, None] @ values)[:, 0]


def mean_draws(values: ArrayLike, stream: int = 0) -> BootstrapSamples:
    """Return [1 + RESAMPLES, columns]: the means of `values` [units, columns]."""
    table = np.asarray(values, dtype=np.float64)
    sums = [weighted_sums(block, table) for block in resample_weights(len(table), stream)]
    return np.concatenate(sums) / len(table)


def share_draws(values: ArrayLike) -> BootstrapSamples:
    """Return the draws of `mean_draws` for `values` between 0 and 1."""
    units = len(np.asarray(values))
    return np.stack([widen_if_extreme(column, units) for column in mean_draws(values).T], 1)


def weighted_mean_draws(values: ArrayLike, unit_weights: ArrayLike) -> BootstrapSamples:
    """Return the draws of a mean in which each value has a weight, such as its number of outputs.

    A value of weight 0 is left out, and a column that has no other is NaN. Its unit keeps its place in the resamples,
    so that two models stay paired.
    """
    table = np.asarray(values, dtype=np.float64)
    weights = np.broadcast_to(np.asarray(unit_weights, dtype=np.float64), table.shape)
    if weights.all() and (weights == weights[0]).all():
        return mean_draws(table)
    with np.errstate(invalid="ignore"):
        draws = mean_draws(np.where(weights > 0, table, 0) * weights) / mean_draws(weights.copy())
    return np.where(np.isnan(draws), draws[0], draws)  # A resample may have drawn only units of weight 0.


def tally_draws(tallies: Sequence[Tally], is_share: bool = True) -> BootstrapSamples:
    """Return the mean over all shown outputs, resampled over their prompts. With no output it is undefined."""
    means = [[tally.total / max(tally.outputs, 1)] for tally in tallies]
    draws = weighted_mean_draws(means, [[tally.outputs] for tally in tallies])[:, 0]
    if not is_share:
        return draws
    return widen_if_extreme(draws, sum(tally.outputs > 0 for tally in tallies))


def ratio_draws(pairs: ArrayLike, transform: Callable[[BootstrapSamples], BootstrapSamples]) -> BootstrapSamples:
    """Return `transform` of the first column's sum divided by the second's."""
    means = mean_draws(pairs)
    return transform(means[:, 0] / means[:, 1])


def perplexity_draws(sums: ArrayLike) -> BootstrapSamples:
    """Return the perplexity per token. `sums` is [units, 2]: a summed log-probability, and its number of tokens."""
    return ratio_draws(sums, lambda mean: np.exp(-mean))


def widen_if_extreme(share: BootstrapSamples, units: int) -> BootstrapSamples:
    """Give an interval to a share of exactly 0 or 1, which is the same in every resample.

    More units might have shown otherwise. So its draws become those of the mid-p interval, which from 0 reaches
    1 - 0.05 ** (1 / units), about 3 / units.
    """
    if share[0] not in (0, 1):
        return share
    levels = (np.random.default_rng(0).permutation(RESAMPLES) + 0.5) / RESAMPLES
    unseen = 1 - np.minimum(2 * levels, 1) ** (1 / units)
    return np.concatenate([share[:1], np.abs(share[0] - unseen)])


def without_interval(draws: BootstrapSamples) -> BootstrapSamples:
    """Keep only the value. This is for a single unit, whose resamples would all agree."""
    return np.concatenate([draws[:1], np.full(len(draws) - 1, np.nan)])


def difference(draws: BootstrapSamples, base: BootstrapSamples) -> BootstrapSamples:
    """Return the paired difference of two models' draws."""
    return draws - _unpair_if_both_extreme(base, draws)


def _unpair_if_both_extreme(base: BootstrapSamples, draws: BootstrapSamples) -> BootstrapSamples:
    """Shift the base's draws if both models have a share of 0, or of 1, since each is then uncertain by itself."""
    if draws[0] in (0, 1) and np.array_equal(draws, base):
        return np.concatenate([base[:1], np.roll(base[1:], 1)])
    return base


def estimate(draws: BootstrapSamples) -> Estimate:
    value = float(draws[0]) if np.isfinite(draws[0]) else None
    resampled = draws[1:]
    if not np.isfinite(resampled).all():
        return Estimate(value)
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(value, (low, high))


def paired_result(draws: BootstrapSamples, base: BootstrapSamples | None) -> MetricResult:
    """Return the estimate and, given the base's draws, the paired difference and relative change."""
    if base is None:
        return MetricResult(estimate(draws))
    base = _unpair_if_both_extreme(base, draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        change = draws / base - 1
    return MetricResult(estimate(draws), estimate(draws - base), estimate(change), has_base=True)


def compare_all(
    draws: Mapping[str, BootstrapSamples], base: Mapping[str, BootstrapSamples] | None
) -> dict[str, MetricResult]:
    """Return `paired_result` for each metric."""
    return {name: paired_result(values, base[name] if base else None) for name, values in draws.items()}
