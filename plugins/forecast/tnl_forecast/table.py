"""A table's series, end to end in flat arrays with one position for each step."""

import unicodedata
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tn_lightning.config import ConfigError

from .cells import read_labels, read_numbers, read_times
from .columns import Columns
from .source import Source, opened
from .spacing import Spacing
from .timeline import Timeline, arrange


class Covariate(NamedTuple):
    """A covariate's values for each position, or each series if it is static. NaN is a missing one.

    With `labels`, the values are positions among those.
    """

    role: str
    values: np.ndarray
    labels: list[str] | None


@dataclass
class Table:
    """Series from their first target to their last, and on to the horizon if there are future covariates.

    Attributes:
        columns: The user's names.
        spacing: The calendar.
        ids: Each series' id as text, sorted.
        rows: For each series, the position of one of its rows in a frame.
        first: Each series' first time, in the spacing's units.
        starts: Each series' first position, and then the end.
        lengths: Each series' steps up to its last target.
        reach: The steps that its rows go on after that.
        values: The targets, with NaN in the gaps.
        covariates: By name.
    """

    columns: Columns
    spacing: Spacing
    ids: list[str]
    rows: np.ndarray
    first: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    reach: np.ndarray
    values: np.ndarray
    covariates: dict[str, Covariate]

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def ends(self) -> np.ndarray:
        """The position after each series' last target."""
        return self.starts[:-1] + self.lengths

    @property
    def last(self) -> np.ndarray:
        """The time of each series' last target, in the spacing's units."""
        return self.first + (self.lengths - 1) * self.spacing.step

    @cached_property
    def checksum(self) -> int:
        """A number that changes with any time or value."""
        total = 0
        for array in (
            self.first,
            self.starts,
            self.values,
            *(each.values for each in self.covariates.values()),
        ):
            total = zlib.crc32(array.data, total)
        return total

    def ends_at(self, time: int) -> np.ndarray:
        """Return the position after each series' last step up to a time."""
        return self.starts[:-1] + ((time - self.first) // self.spacing.step + 1).clip(0, self.lengths)

    def series_of(self, positions: np.ndarray) -> np.ndarray:
        """Return the series that positions belong to."""
        return self.starts.searchsorted(positions, "right") - 1

    def units(self, series: np.ndarray | int, ages: np.ndarray) -> np.ndarray:
        """Return the times that lie some steps after series' starts, in the spacing's units."""
        return self.first[series] + ages * self.spacing.step

    def carried_forward(self, name: str) -> np.ndarray:
        """Return a covariate with each gap filled by the series' latest value, if it has had one."""
        role, values, _ = self.covariates[name]
        if role == "static":
            return values
        latest = np.where(np.isnan(values), 0, np.arange(len(values)))
        latest[self.starts[:-1]] = self.starts[:-1]
        return values[np.maximum.accumulate(latest)]

    def check_future(self, horizon: int) -> None:
        """Refuse to forecast further than the future covariates go."""
        names = [name for name, each in self.covariates.items() if each.role == "future"]
        if names and (self.reach < horizon).any():
            series = int(np.argmax(self.reach < horizon))
            (last,) = self.spacing.text(self.units(series, self.lengths[[series]] - 1 + horizon))
            whose = f"the series {self.ids[series]!r}" if self.columns.id else "the series"
            raise ConfigError(
                f"The future covariates {names} of {whose} go on for {self.reach[series]} of the {horizon} "
                f"steps to forecast. Add rows up to {last}, with these and an empty target."
            )


def read_table(
    data: Any,
    columns: Columns,
    horizon: int = 0,
    spacing: Spacing | None = None,
    *,
    time_format: str | None = None,
    timezone: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
) -> Table:
    """Read a file or a frame. The arguments are `ForecastDataModule`'s.

    A `spacing` is that of a trained model, whose `columns` are then taken as they are.
    """
    with opened(data, skip) as source:
        found = columns.find(source)
        if spacing is not None:
            spelt = dict(zip(columns.covariates, found.covariates, strict=True))
            found = replace(found, categorical=[spelt[name] for name in columns.categorical])
        readings = read_times(source, str(found.time), time_format, timezone)
        series, ids = read_labels(source, found.id) if found.id else (np.zeros(source.size, np.int32), [""])
        if columns.id is None and len(ids) != 1 and str(found.id).lower() != "unique_id":
            times = next(iter(readings.values())).values
            if len(np.unique(times)) == len(times):  # Text beside one series, such as a note or the weekday.
                found, series, ids = replace(found, id=None), np.zeros_like(series), [""]
        if found.id:
            source.refuse(series < 0, found.id, "which names no series. Remove the row if it is a total.")
        line = arrange(source, str(found.time), series, readings, spacing)
        del readings
        return _lay_out(source, found, line, series[line.order], ids, horizon, decimal)


def _lay_out(
    source: Source,
    columns: Columns,
    line: Timeline,
    series: np.ndarray,
    ids: list[str],
    horizon: int,
    decimal: str | None,
) -> Table:
    """Read the targets and covariates, and place each row. `series` is in the timeline's order."""
    targets = read_numbers(source, str(columns.target), decimal)[line.order]
    rows, known = line.order[series.searchsorted(np.arange(len(ids)))], ~np.isnan(targets)
    edges = series[known].searchsorted(np.arange(len(ids) + 1))
    empty = np.isin(np.arange(source.size), rows[np.diff(edges) == 0])
    source.refuse(empty, str(columns.target), "and in all that series' rows; remove them.")
    first, last = line.units[known][np.stack([edges[:-1], edges[1:] - 1])]
    _refuse_misspelt(source, str(columns.id), ids, rows, first, last)
    lengths = (last - first) // line.spacing.step + 1
    room = lengths + horizon * ("future" in columns.covariates.values())
    starts, ages = np.append(0, room.cumsum()), (line.units - first[series]) // line.spacing.step
    inside = (ages >= 0) & (ages < room[series])
    positions = (ages + starts[series])[inside]

    def placed(values: np.ndarray) -> np.ndarray:
        flat = np.full(starts[-1], np.nan)
        flat[positions] = values[inside]
        return flat

    covariates, reach = {}, np.full(len(ids), horizon)
    for name, role in columns.covariates.items():
        values, labels = _covariate(source, name, name in columns.categorical, decimal)
        values = values[line.order]
        if role == "future":
            own, given = np.zeros_like(reach), ~np.isnan(values)
            np.maximum.at(own, series[given], (ages + 1 - lengths[series])[given])
            reach = np.minimum(reach, own)
        values = _static(source, name, values, series, line.order) if role == "static" else placed(values)
        covariates[name] = Covariate(role, values, labels)
    rows = source.array("place")[rows]
    return Table(columns, line.spacing, ids, rows, first, starts, lengths, reach, placed(targets), covariates)


def _refuse_misspelt(
    source: Source, column: str, ids: list[str], rows: np.ndarray, first: np.ndarray, last: np.ndarray
) -> None:
    """Refuse ids that look alike, if their periods are apart or one is a single row."""
    seen: dict[str, int] = {}
    for own, id in enumerate(ids):
        other = seen.setdefault(unicodedata.normalize("NFKC", id).casefold().rstrip(". \0"), own)
        pair = [own, other]
        if other != own and first[pair].max() >= last[pair].min():
            rare, usual = sorted(pair, key=lambda each: last[each] - first[each])
            cure = f"which looks like {ids[usual]!r}. Spell one series alike, or give two more distinct ids."
            source.refuse(np.arange(source.size) == rows[rare], column, cure)


def _covariate(
    source: Source, name: str, categorical: bool, decimal: str | None
) -> tuple[np.ndarray, list[str] | None]:
    if not categorical:
        return read_numbers(source, name, decimal), None
    codes, labels = read_labels(source, name)
    return np.where(codes < 0, np.nan, codes), labels


def _static(
    source: Source, name: str, values: np.ndarray, series: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Return each series' one value, which some of its rows may leave out."""
    own, given = np.full(series[-1] + 1, np.nan), np.flatnonzero(~np.isnan(values))[::-1]
    own[series[given]] = values[given]
    wrong = np.zeros(len(order), bool)
    wrong[order[given]] = values[given] != own[series[given]]
    source.refuse(
        wrong, name, "unlike that series' earlier rows. Give what changes as --data.past or --data.future."
    )
    return own
