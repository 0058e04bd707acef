"""Forecasts of a period that the network has not seen, beside the seasonal naive forecast's."""

import math
from dataclasses import dataclass

import numpy as np

from .features import Features
from .quantiles import INTERVALS, MEDIAN, QUANTILES
from .table import Table

_WANTED_FORECASTS = 100
_MOST_POINTS = 200_000
_LEAST_STEPS = 4


def choose_period(table: Table, horizon: int) -> tuple[int, int]:
    """Return the cut-off, in the spacing's units, and the number of forecasts to make from it on.

    The period ends where the median series does, and takes at most a third of that. Few series are forecast
    several times, a horizon apart. Nothing depends on a target's value.
    """
    length = int(np.median(table.lengths))
    windows = max(min(math.ceil(_WANTED_FORECASTS / len(table)), length // 5 // horizon), 1)
    steps = min(windows * horizon, length // 3) if length > _LEAST_STEPS else 0
    last = np.sort(table.last)[len(table) // 2]
    return int(last - steps * table.spacing.step), windows


def choose_origins(table: Table, cutoff: int, windows: int, horizon: int) -> np.ndarray:
    """Return the origins that have some steps before them and one after; of very many, an even sample."""
    ages = ((cutoff - table.first) // table.spacing.step)[:, None] + horizon * np.arange(windows)
    origins = (table.starts[:-1, None] + ages)[
        (ages >= _LEAST_STEPS - 1) & (ages < table.lengths[:, None] - 1)
    ]
    return origins[:: len(origins) * horizon // _MOST_POINTS + 1]


@dataclass(frozen=True)
class Scores:
    """Means over forecasts. Errors are in units of the seasonal naive error before each one's origin.

    Attributes:
        mase: The mean absolute scaled error of the median.
        quantile_loss: Twice the pinball loss, over the five quantiles.
        coverage: By an interval's level, the percentage of values inside it.
    """

    mase: float
    quantile_loss: float
    coverage: dict[int, float]


class Backtest:
    """Scores of forecasts from the cut-off on, by weights that were trained on nothing after it.

    Attributes:
        cutoff: The last time that training saw, as text.
        origins: The table's positions from which the forecasts were made.
        forecasts: Their quantiles (origins, 5, horizon).
        actual: What came (origins, horizon), with NaN in gaps.
        errors: Each forecast's MASE; NaN if its series had never changed, or nothing came.
        seen: Whether training started from weights that an earlier run had trained on this period.
        model: The network's `Scores`, or None if nothing could be scored.
        naive: Those of the seasonal naive forecast with normal errors, likewise.
    """

    seen = False

    def __init__(
        self, features: Features, cutoff: int, origins: np.ndarray, scaled: np.ndarray, naive: np.ndarray
    ) -> None:
        table = features.table
        self.origins, self.cutoff = origins, table.spacing.text(np.array([cutoff]))[0]
        self.series = table.series_of(origins)
        self.actual = features.actual(origins, table.ends)
        self.forecasts, self._naive = features.unscale(origins, scaled), features.unscale(origins, naive)
        pasts = (
            table.values[start : end + 1]
            for start, end in zip(table.starts[self.series], origins, strict=True)
        )
        self._scales = np.array([_naive_error(past, features.season) for past in pasts])
        self._scored = (self._scales > 0) & ~np.isnan(self.actual).all(axis=1)
        self.errors = self._losses(self.forecasts)[:, MEDIAN]
        self.model, self.naive = self._scores(self.forecasts), self._scores(self._naive)

    @property
    def is_better(self) -> bool:
        """Whether the network's MASE is below the seasonal naive one's, and by a standard error."""
        gains = (self._losses(self._naive)[:, MEDIAN] - self.errors)[self._scored]
        doubt = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 2 else 0
        return len(gains) > 0 and bool(gains.mean() > doubt)

    def widening(self) -> np.ndarray:
        """Return the factor for each quantile's distance from the median that brings coverage to its level.

        It is for the better of the two forecasts. A backtest is one period, so it is believed only in part,
        and less if it has few forecasts. Those mean a small table, whose errors training underrates.
        """
        factors, count = np.ones(len(QUANTILES)), self._scored.sum()
        forecasts = (self.forecasts if self.is_better else self._naive)[self._scored]
        errors = self.actual[self._scored] - forecasts[:, MEDIAN]
        for level, (low, high) in INTERVALS.items():
            reach = np.where(errors < 0, forecasts[:, low], forecasts[:, high]) - forecasts[:, MEDIAN]
            if (usable := (reach != 0) & ~np.isnan(errors)).any():
                needed = np.quantile(errors[usable] / reach[usable], level / 100)
                factors[[low, high]] = np.clip(needed, 0.25, 9) ** (0.5 * count / (count + 2))
        return factors * (1 + 0.8 / (count + 3))

    def metrics(self) -> dict[str, float]:
        """Return the scores by the keys under which they are logged."""
        metrics: dict[str, float] = {}
        for prefix, scores in {"backtest/": self.model, "backtest/naive/": self.naive}.items():
            if scores is not None:
                metrics |= {f"{prefix}mase": scores.mase, f"{prefix}quantile_loss": scores.quantile_loss}
                metrics |= {f"{prefix}coverage@{level}": share for level, share in scores.coverage.items()}
        return metrics

    def __str__(self) -> str:
        if self.model is None or self.naive is None:
            return "No backtest, as the series are too short or constant. The forecast is the naive one."
        count, series = self._scored.sum(), len(np.unique(self.series[self._scored]))
        lines = [
            f"Backtest after {self.cutoff}: {count:,} forecast{'s' * int(count != 1)} of {series:,} series",
            f"{'':14}  {'MASE':>7}  {'quantile loss':>13}"
            + "".join(f"  {each}% coverage" for each in INTERVALS),
        ]
        for name, scores in {"model": self.model, "seasonal naive": self.naive}.items():
            covered = "".join(f"  {each:11.1f}%" for each in scores.coverage.values())
            lines.append(f"{name:14}  {scores.mase:7.3f}  {scores.quantile_loss:13.3f}{covered}")
        if self.is_better:
            gain = 1 - self.model.mase / self.naive.mase
            lines.append(f"The model's error is {gain:.1%} below the seasonal naive forecast's.")
        else:
            lines.append("The model is no better than the seasonal naive forecast, beyond chance.")
            lines.append("So the forecast is the seasonal naive one.")
        if self.seen:
            lines.append("The run started from weights that had seen this period, so the model is flattered.")
        return "\n".join(lines)

    def _losses(self, forecasts: np.ndarray) -> np.ndarray:
        """Return twice the scaled pinball loss (origins, 5)."""
        losses, levels = np.full(forecasts.shape[:2], np.nan), np.array(QUANTILES)[:, None]
        errors = ((self.actual[:, None] - forecasts)[self._scored]) / self._scales[self._scored, None, None]
        losses[self._scored] = 2 * np.nanmean(np.maximum(levels * errors, (levels - 1) * errors), axis=2)
        return losses

    def _scores(self, forecasts: np.ndarray) -> Scores | None:
        if not self._scored.any():
            return None
        losses = self._losses(forecasts)[self._scored]
        forecasts, actual = forecasts[self._scored], self.actual[self._scored]
        coverage = {
            level: 100
            * float(
                ((forecasts[:, low] <= actual) & (actual <= forecasts[:, high]))[~np.isnan(actual)].mean()
            )
            for level, (low, high) in INTERVALS.items()
        }
        return Scores(float(losses[:, MEDIAN].mean()), float(losses.mean()), coverage)


def _naive_error(values: np.ndarray, season: int) -> float:
    """Return MASE's scale: the mean change over a season, or failing that from one value to the next."""
    for changes in (values[season:] - values[:-season], np.diff(values[~np.isnan(values)])):
        if np.nansum(np.abs(changes)) > 0:
            return float(np.nanmean(np.abs(changes)))
    return 0.0
