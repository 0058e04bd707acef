"""Puts a table's rows in order, and finds the step of each."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .cells import Times
from .source import Source
from .spacing import DAY, Spacing

_MOST_STEPS_PER_ROW = 30


class Timeline(NamedTuple):
    """The rows by series and time.

    Attributes:
        order: Their positions in the source.
        units: Their times, in that order and in the spacing's units.
        follows: For each but the first, whether it is of the same series as the one before it.
        on_calendar: For each, whether the spacing has its time.
        spacing: The calendar.
    """

    order: np.ndarray
    units: np.ndarray
    follows: np.ndarray
    on_calendar: np.ndarray
    spacing: Spacing

    @property
    def evenness(self) -> float:
        """The share of rows that are one step after the one before them."""
        even = (np.diff(self.units) == self.spacing.step) & self.on_calendar[1:]
        return float(even[self.follows].mean()) if self.follows.any() else 1.0


def arrange(
    source: Source, column: str, series: np.ndarray, readings: dict[str, Times], known: Spacing | None
) -> Timeline:
    """Return the rows' timeline, and refuse times that are ambiguous, repeated or uneven.

    Args:
        source: The table.
        column: Its time column.
        series: Each row's series.
        readings: Those of the column.
        known: The spacing that a model was trained on.
    """
    if known is not None and any(times.dates == (known.unit == "number") for times in readings.values()):
        raise source.error(
            f"has times of another kind in {column!r} than the model's, which are {known} apart."
        )
    lines = {format: _timeline(series, times, known) for format, times in readings.items()}
    fitting = (
        list(lines.values()) if len(lines) == 1 else [each for each in lines.values() if each.evenness == 1]
    )
    if len(fitting) != 1:
        one, other, *_ = readings.values()
        cure = (
            f"which reads as {' and as '.join(lines)}. Give one as --data.time_format, with any time of day."
        )
        source.refuse(one.values != other.values, column, cure)
    _check(source, column, fitting[0], known)
    return fitting[0]


def _timeline(series: np.ndarray, times: Times, known: Spacing | None) -> Timeline:
    """Count on the local clock or in UTC, whichever is more even. A tie goes to UTC for steps below a day."""
    local = _sorted(series, times.values, times, known, utc=False)
    if times.instants is None:
        return local
    universal = _sorted(series, _unfolded(times.values, times.instants, local), times, known, utc=True)
    is_short = universal.spacing.unit == "microsecond" and universal.spacing.step < DAY
    return universal if (universal.evenness, is_short) > (local.evenness, False) else local


def _unfolded(clock: np.ndarray, instants: np.ndarray, local: Timeline) -> np.ndarray:
    """Give the first of two rows in the hour that comes twice the offset of the rows before that hour."""
    order, instants = local.order, instants.copy()
    first = np.append(local.follows & (np.diff(instants[order]) == 0), False)
    single = ~first & ~np.roll(first, 1)
    offsets = (clock - instants)[order]
    before = offsets[np.maximum.accumulate(np.where(single, np.arange(len(order)), 0))]
    instants[order[first]] -= (before - offsets)[first].clip(min=0)
    return instants


def _sorted(
    series: np.ndarray, values: np.ndarray, times: Times, known: Spacing | None, utc: bool
) -> Timeline:
    order = np.lexsort((values, series))
    values, follows = values[order], np.diff(series[order]) == 0
    spacing = replace(known or Spacing.infer(values, follows, times.dates), zone=times.zone, utc=utc)
    units = spacing.units(values)
    return Timeline(order, units, follows, spacing.times(units) == values, spacing)


def _check(source: Source, column: str, line: Timeline, known: Spacing | None) -> None:
    def refuse(wrong: np.ndarray, complaint: str) -> None:
        if wrong.any():
            index = int(wrong.argmax()) + len(line.order) - len(wrong)
            complaint = complaint.replace("{}", source.row(line.order[index - 1]))
            source.refuse(np.arange(source.size) == line.order[index], column, complaint)

    spacing, follows = line.spacing, line.follows
    differences = np.diff(line.units) * follows
    uneven = f"which is off the {'model' if known else 'table'}'s steps of {spacing}; make them even."
    refuse(~line.on_calendar, uneven)
    refuse(
        follows & (differences == 0),
        "as does {} of the same series. Remove one of them; or give --data.id if they are of different "
        "series, or --data.timezone if the clock was set back.",
    )
    refuse(differences % spacing.step != 0, uneven)
    if known is None and not follows.any():
        raise source.error("has one row for each series, which is too few; check --data.id.")
    if follows.sum() > 3 and line.evenness == 0:
        raise source.error(f"has no two rows that are one step of {spacing} apart, as the model's were.")
    if (differences / spacing.step).sum() > _MOST_STEPS_PER_ROW * source.size + 100:
        cure = "long after {}. Nearly all steps would be gaps: correct the time, or add the missing rows."
        refuse(differences == differences.max(), cure)
