"""A picture of the history, the backtest and the forecast of a few series."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from .backtest import Backtest
from .quantiles import INTERVALS, MEDIAN
from .table import Table

_EACH = 2


def draw(table: Table, season: int, forecasts: np.ndarray, backtest: Backtest) -> Figure:
    """Draw the series whose backtests are nearest the median, and the worst ones."""
    chosen = _choose(table, backtest)
    figure = Figure(figsize=(10, 0.6 + 2.1 * len(chosen)), layout="constrained")
    for axes, (series, title) in zip(
        figure.subplots(len(chosen), squeeze=False)[:, 0], chosen.items(), strict=True
    ):
        start, length, horizon = table.starts[series], table.lengths[series], forecasts.shape[2]
        ages = np.arange(max(length - max(5 * horizon, 3 * season, 60), 0), length)
        axes.plot(
            _times(table, series, ages),
            table.values[start + ages],
            ".-",
            color="0.2",
            lw=1,
            ms=2,
            label="history",
        )
        for number in np.flatnonzero(backtest.series == series):
            if (age := backtest.origins[number] - start) >= ages[0]:
                _bands(
                    axes,
                    _times(table, series, age + 1 + np.arange(horizon)),
                    backtest.forecasts[number],
                    "C1",
                    "backtest",
                )
        _bands(axes, _times(table, series, length + np.arange(horizon)), forecasts[series], "C0", "forecast")
        # Escapes keep an id from being read as mathematics, and show what the font has no letters for.
        name = (
            (table.ids[series] or str(table.columns.target))[:60]
            .encode("latin-1", "backslashreplace")
            .decode("latin-1")
        )
        axes.set_title(
            f"{name if name.isprintable() else ascii(name)}{title}", loc="left", fontsize=10, parse_math=False
        )
        if table.spacing.unit != "number":
            axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=3, frameon=False)
    return figure


def _choose(table: Table, backtest: Backtest) -> dict[int, str]:
    """Return the series to draw, each with the end of its title."""
    scored = ~np.isnan(backtest.errors)
    series, indices = np.unique(backtest.series[scored], return_inverse=True)
    if not len(series):
        return dict.fromkeys(range(min(len(table), 2 * _EACH)), "")
    errors = np.bincount(indices, backtest.errors[scored]) / np.bincount(indices)
    order = np.argsort(errors)
    middle = max((len(order) - _EACH) // 2, 0)
    groups = (
        {"typical, ": order[middle : middle + _EACH], "worst, ": order[-_EACH:]}
        if len(order) > 2 * _EACH
        else {"": order}
    )
    return {
        int(series[each]): f": {kind}backtest MASE {errors[each]:.2f}"
        for kind, group in groups.items()
        for each in group
    }


def _times(table: Table, series: int, ages: np.ndarray) -> np.ndarray:
    times = table.spacing.objects(table.units(series, ages))
    return np.array(
        times if table.spacing.unit == "number" else [each.replace(tzinfo=None) for each in times]
    )


def _bands(axes: Axes, times: np.ndarray, quantiles: np.ndarray, color: str, label: str) -> None:
    for low, high in INTERVALS.values():
        axes.fill_between(times, quantiles[low], quantiles[high], color=color, alpha=0.18)
    axes.plot(
        times, quantiles[MEDIAN], ".-", color=color, lw=1.2, ms=2, label=f"{label}, with 80% and 95% bands"
    )
