"""Running summaries of each series. The value at a position depends on no later one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.signal import lfilter

_BLOCK = 250_000


class History:
    """The summaries at every position of a table.

    Args:
        values: The series end to end, with NaN in their gaps. Each starts with a number.
        starts: Each series' first position, and then the end.
        season: The steps in a season.
        cycle: The steps in a longer one.

    Attributes:
        filled: The values, with the seasonal naive forecast in the gaps.
        summaries: By name, as `_summarise` yields them.
    """

    def __init__(self, values: np.ndarray, starts: np.ndarray, season: int, cycle: int) -> None:
        self.filled = np.empty_like(values)
        summaries: dict[str, np.ndarray] = defaultdict(lambda: np.empty(len(values), np.float32))
        for positions in _blocks(starts):
            block = values[positions]
            known = ~np.isnan(block)
            block = _by_phase(_carry_forward, season, block)
            self.filled[positions] = block = _carry_forward(block)
            for name, summary in _summarise(block, known, season, cycle):
                summaries[name][positions] = summary
        self.summaries = dict(summaries)


def _blocks(starts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the positions (series, steps) of equally long series, so that many short ones cost few calls."""
    lengths = np.diff(starts)
    order = np.argsort(lengths, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        length = lengths[group[0]]
        for part in np.array_split(group, min(len(group), len(group) * length // _BLOCK + 1)):
            yield starts[part, None] + np.arange(length)


def _summarise(y: np.ndarray, known: np.ndarray, season: int, cycle: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield summaries of filled series. Levels are given less the value, so that single precision will do."""
    fast, slow = 1 / max(season, 3), 1 / max(6 * season, 20)
    yield "least", np.minimum.accumulate(y, axis=1)
    yield "zeros", _mean(y == 0, known, slow)
    yield from _changes(y, known, season, fast, slow)
    yield "mean", _mean(y, known, slow) - y
    yield "profile", _by_phase(partial(_mean, rate=0.25), season, y, known) - y
    profile = _by_phase(partial(_mean, rate=0.25), cycle, y, known)
    yield "cycle profile", profile - y
    surprise, counted = y - _lagged(profile, cycle), known & (np.arange(y.shape[1]) >= cycle)
    yield "cycle shift", _mean(surprise, counted, fast)
    yield "cycle error", _mean(np.abs(surprise), counted, fast / 2)
    del profile, surprise

    pattern = _pattern(y, known, season)
    yield "pattern", pattern
    for name, rate in {"quick level": 0.4, "slow level": 0.1}.items():
        yield name, _mean(y - pattern, known, rate) - y
    del pattern
    logs = np.log(y, out=np.zeros_like(y), where=y > 0)
    pattern = _pattern(logs, known, season)
    yield "log pattern", pattern
    yield "log level", _mean(logs - pattern, known, 0.4) - logs


def _changes(
    y: np.ndarray, known: np.ndarray, season: int, fast: float, slow: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield means of the change over a season, which is the seasonal naive forecast's error."""
    age = np.arange(y.shape[1])
    step_error = _mean(np.abs(y - _lagged(y, 1)), known & (age > 0), slow)
    yield "step error", step_error
    change, counted = y - _lagged(y, season), known & (age >= season)
    yield "quick trend", _mean(change, counted, fast)
    yield "slow trend", _mean(change, counted, slow / 2)
    error = np.abs(change, out=change)
    yield "recent error", _mean(error, counted, fast)
    yield "phase error", _by_phase(partial(_mean, rate=0.15), season, error, counted)
    scale = (_mean(error, counted, 0) + _mean(error, counted, slow)) / 2
    # The first few seasonal errors say too little, so the error of one step stands in for them.
    yield "scale", np.where(counted.cumsum(axis=1) < 3, np.maximum(scale, step_error), scale)


def _pattern(y: np.ndarray, known: np.ndarray, season: int) -> np.ndarray:
    """Return how far each phase of the season usually lies above the mean of the season that it ends."""
    age = np.arange(y.shape[1])
    above = y - y[:, :1]
    sums = above.cumsum(axis=1)
    above -= (sums - _lagged(sums, season)) / np.minimum(age + 1, season)
    del sums
    weights = known * np.where(age < season - 1, np.float32(0.01), np.float32(1))
    return _by_phase(partial(_mean, rate=0.12), season, above, weights)


def _mean(x: np.ndarray, weights: np.ndarray, rate: float) -> np.ndarray:
    """Return the weighted mean so far along axis 1, which forgets at `rate`; 0 before the first weight."""
    sums, total = (lfilter([1.0], [1.0, rate - 1], each, axis=1) for each in (x * weights, weights))
    return np.divide(sums, total, out=sums, where=total > 0)


def _lagged(x: np.ndarray, lag: int) -> np.ndarray:
    """Return the values `lag` steps earlier, or else the first."""
    return x[:, np.maximum(np.arange(x.shape[1]) - lag, 0)]


def _carry_forward(x: np.ndarray) -> np.ndarray:
    steps = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    return np.take_along_axis(x, np.maximum.accumulate(np.where(np.isnan(x), 0, steps), axis=1), axis=1)


def _by_phase(function: Callable[..., np.ndarray], season: int, *arrays: np.ndarray) -> np.ndarray:
    """Apply a function along axis 1 to each phase of the season apart, such as to all Mondays."""
    count, length = arrays[0].shape
    season = min(season, length)
    folded = (np.pad(each, ((0, 0), (0, -length % season))).reshape(count, -1, season) for each in arrays)
    return function(*folded).reshape(count, -1)[:, :length]
