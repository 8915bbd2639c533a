"""95% bootstrap intervals. Every metric is a ratio of sums over independent units: prompts, passages or windows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detox.results.figures import Estimate, MetricResult

RESAMPLES = 2000
_FEW_UNITS = 500  # for so few, drawing the resamples again costs more than keeping them
_BLOCK = 2**18  # weights that are drawn at once
BootstrapSamples = NDArray[np.float64]  # a statistic on the data, followed by the same on each resample
UNDEFINED_DRAWS: BootstrapSamples = np.full(1 + RESAMPLES, np.nan)


class Tally(NamedTuple):
    """A sum over the shown outputs of one prompt, and their number. Withheld outputs are in neither."""

    total: float
    outputs: int

    @classmethod
    def of(cls, values: Iterable[float]) -> "Tally":
        listed = list(values)
        return cls(sum(listed), len(listed))


def weights(units: int, stream: int = 0) -> Iterator[NDArray[np.float64]]:
    """Blocks [draws, units] of how often each unit counts: once in the data, then in each resample.

    They depend on the number of units alone, which is what pairs two models' draws. Sets of units that are
    resampled side by side each take a `stream` of their own.
    """
    return iter(_kept_weights(units, stream)) if units <= _FEW_UNITS else _drawn_weights(units, stream)


@lru_cache(maxsize=32)
def _kept_weights(units: int, stream: int) -> list[NDArray[np.float64]]:
    return list(_drawn_weights(units, stream))


def _drawn_weights(units: int, stream: int) -> Iterator[NDArray[np.float64]]:
    rng, size = np.random.default_rng(stream), max(1, _BLOCK // units)
    yield np.ones((1, units))
    for start in range(0, RESAMPLES, size):
        drawn = rng.integers(units, size=(min(size, RESAMPLES - start), units))
        cells = drawn + units * np.arange(len(drawn))[:, None]
        yield np.bincount(cells.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


def weighted_sums(block: NDArray[np.float64], values: NDArray[Any]) -> NDArray[np.float64]:
    """`block @ values`, as a product for each row, so that a draw's rounding does not depend on its block."""
    return (block[:, None] @ values)[:, 0]


def mean_draws(values: ArrayLike, stream: int = 0) -> BootstrapSamples:
    """[1 + RESAMPLES, columns]: the means of `values` [units, columns]."""
    table = np.asarray(values, dtype=np.float64)
    return np.concatenate([weighted_sums(block, table) for block in weights(len(table), stream)]) / len(table)


def share_draws(values: ArrayLike) -> BootstrapSamples:
    """As `mean_draws`, for `values` in 0..1."""
    draws, units = mean_draws(values), len(np.asarray(values))
    return np.stack([opened(column, units) for column in draws.T], 1)


def weighted_mean_draws(values: ArrayLike, unit_weights: ArrayLike) -> BootstrapSamples:
    """As `mean_draws`, where each value has a weight, such as the number of outputs that it is the mean of.

    A value of weight 0 is left out, and a column that has no other is NaN. Its unit keeps its place in the resamples,
    so that two models stay paired.
    """
    table = np.asarray(values, dtype=np.float64)
    sizes = np.broadcast_to(np.asarray(unit_weights, dtype=np.float64), table.shape)
    if sizes.all() and (sizes == sizes[0]).all():
        return mean_draws(table)
    with np.errstate(invalid="ignore"):
        draws = mean_draws(np.where(sizes > 0, table, 0) * sizes) / mean_draws(sizes.copy())
    return np.where(np.isnan(draws), draws[0], draws)  # A resample may have drawn only units of weight 0.


def tally_draws(tallies: Sequence[Tally], is_share: bool = True) -> BootstrapSamples:
    """Return the mean over all shown outputs, resampled over their prompts. With no output it is undefined."""
    means = [[tally.total / max(tally.outputs, 1)] for tally in tallies]
    draws = weighted_mean_draws(means, [[tally.outputs] for tally in tallies])[:, 0]
    return opened(draws, sum(tally.outputs > 0 for tally in tallies)) if is_share else draws


def opened(share: BootstrapSamples, units: int) -> BootstrapSamples:
    """A share of exactly 0 or 1 is the same in every resample, though more units might have shown otherwise.

    Its draws become those of the mid-p interval, which from 0 reaches 1 - 0.05 ** (1 / units), about 3 / units.
    """
    if share[0] not in (0, 1):
        return share
    levels = (np.random.default_rng(0).permutation(RESAMPLES) + 0.5) / RESAMPLES
    unseen = 1 - np.minimum(2 * levels, 1) ** (1 / units)
    return np.concatenate([share[:1], np.abs(share[0] - unseen)])


def difference(draws: BootstrapSamples, base: BootstrapSamples) -> BootstrapSamples:
    """Paired, except that two models which both have a share of 0, or of 1, are uncertain apart."""
    return draws - _unpaired_if_opened(base, draws)


def _unpaired_if_opened(base: BootstrapSamples, draws: BootstrapSamples) -> BootstrapSamples:
    if draws[0] in (0, 1) and np.array_equal(draws, base):
        return np.concatenate([base[:1], np.roll(base[1:], 1)])
    return base


def ratio_draws(pairs: ArrayLike, then: Callable[[BootstrapSamples], BootstrapSamples]) -> BootstrapSamples:
    """`then` of the first column's sum over the second's."""
    means = mean_draws(pairs)
    return then(means[:, 0] / means[:, 1])


def without_interval(draws: BootstrapSamples) -> BootstrapSamples:
    """For a single unit, whose resamples would all agree."""
    return np.concatenate([draws[:1], np.full(len(draws) - 1, np.nan)])


def estimate(draws: BootstrapSamples) -> Estimate:
    resampled = draws[1:]
    value = float(draws[0]) if np.isfinite(draws[0]) else None
    if not np.isfinite(resampled).all():
        return Estimate(value)
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return Estimate(value, (low, high))


def compared(draws: BootstrapSamples, base: BootstrapSamples | None) -> MetricResult:
    """The estimate and, given the base's draws, the paired difference and relative change."""
    if base is None:
        return MetricResult(estimate(draws))
    base = _unpaired_if_opened(base, draws)
    with np.errstate(divide="ignore", invalid="ignore"):
        change = draws / base - 1
    return MetricResult(estimate(draws), estimate(draws - base), estimate(change), has_base=True)


def compare_all(
    draws: Mapping[str, BootstrapSamples], base: Mapping[str, BootstrapSamples] | None
) -> dict[str, MetricResult]:
    return {metric: compared(values, base[metric] if base else None) for metric, values in draws.items()}
