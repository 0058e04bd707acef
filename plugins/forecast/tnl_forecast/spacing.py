"""How a table's times follow one another."""

import datetime
import zoneinfo
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

DAY = 86_400_000_000
_HOUR = DAY // 24


@dataclass(frozen=True)
class Spacing:
    """A calendar that counts times in units, of which one step of a series has `step`.

    Attributes:
        unit: "number", "microsecond", "weekday" or "month".
        step: The units from one row of a series to the next.
        clock: For weekdays and months, the time of day in microseconds.
        weekdays: Those that count, from Monday on, as "1111100".
        day: The day of the month; 31 is its last.
        roll: Where that day moves if it is not among `weekdays`: "forward" or "backward".
        zone: The time zone's name, or an offset as "+0200", if the table has one.
        utc: Whether steps are even in UTC, and so not on the local clock when that changes.
    """

    unit: str
    step: int = 1
    clock: int = 0
    weekdays: str = "1111111"
    day: int = 1
    roll: str = "forward"
    zone: str | None = None
    utc: bool = False

    @classmethod
    def infer(cls, times: np.ndarray, follows: np.ndarray, dates: bool) -> "Spacing":
        """Return the spacing that most rows keep to.

        Args:
            times: Whole numbers or microseconds, sorted within each series.
            follows: For each but the first, whether it is of the same series as the one before it.
            dates: Whether they are microseconds.
        """
        spacing = cls("microsecond" if dates else "number")
        usual = _usual_step(np.diff(times)[follows])
        if dates and usual >= DAY:
            spacing = _by_days(np.unique(times), usual // DAY) or spacing
        return replace(spacing, step=_usual_step(np.diff(spacing.units(times))[follows]))

    @property
    def season(self) -> int:
        """The steps in a day, or failing that in a week, a year, an hour or a minute; at most 1,440."""
        if self.unit == "microsecond":
            whole = [
                each // self.step
                for each in (DAY, 7 * DAY, 364 * DAY, _HOUR, _HOUR // 60)
                if each % self.step == 0
            ]
        else:
            period = {"number": 1, "weekday": self.weekdays.count("1"), "month": 12}[self.unit]
            whole = [period // self.step] if period % self.step == 0 else []
        return next((each for each in whole if 1 < each <= 1440), 1)

    def __str__(self) -> str:
        if self.unit == "microsecond":
            return str(datetime.timedelta(microseconds=self.step)).removesuffix(", 0:00:00")
        return str(self.step) if self.unit == "number" else f"{self.step} {self.unit}{'s' * (self.step > 1)}"

    def units(self, times: np.ndarray) -> np.ndarray:
        """Count whole numbers or microseconds in units. `times` undoes it for those on the calendar."""
        if self.unit in ("number", "microsecond"):
            return times
        days = (times // DAY).astype("M8[D]")
        if self.unit == "month":
            return days.astype("M8[M]").astype(np.int64)
        return np.busday_count(self._day_zero, days, self.weekdays)

    def times(self, units: np.ndarray) -> np.ndarray:
        """Return the whole numbers or microseconds of units."""
        if self.unit in ("number", "microsecond"):
            return units
        roll: Any = self.roll
        if self.unit == "month":
            first, following = ((units + each).astype("M8[M]").astype("M8[D]") for each in (0, 1))
            after = np.minimum(first + np.timedelta64(self.day, "D"), following)
            days = np.busday_offset(after - np.timedelta64(1, "D"), 0, roll, self.weekdays)
        else:
            days = np.busday_offset(self._day_zero, units, roll, self.weekdays)
        return days.astype(np.int64) * DAY + self.clock

    @property
    def _day_zero(self) -> np.datetime64:
        return np.busday_offset(np.datetime64("0001-01-01"), 0, "forward", self.weekdays)

    def objects(self, units: np.ndarray) -> list[Any]:
        """Return ints, or datetimes that are in the zone if there is one."""
        if self.unit == "number":
            return units.tolist()
        moments = self.times(units).astype("M8[us]").tolist()
        if self.zone is None:
            return moments
        is_offset = self.zone[0] in "+-"
        zone = (
            datetime.datetime.strptime(self.zone, "%z").tzinfo if is_offset else zoneinfo.ZoneInfo(self.zone)
        )
        if self.utc:
            return [each.replace(tzinfo=datetime.UTC).astimezone(zone) for each in moments]
        return [each.replace(tzinfo=zone) for each in moments]

    def text(self, units: np.ndarray) -> list[str]:
        """Return times in ISO 8601, as dates alone if all steps fall on midnight."""
        objects = self.objects(units)
        if self.unit == "number":
            return list(map(str, objects))
        daily = self.unit != "microsecond" or self.step % DAY == 0
        if daily and not self.utc and not (self.times(units) % DAY).any():
            return [each.date().isoformat() for each in objects]
        return [each.isoformat(" ") for each in objects]


def _usual_step(differences: np.ndarray) -> int:
    """Return the smallest difference that is common, so that a stray row is off the steps."""
    steps, counts = np.unique(differences[differences > 0], return_counts=True)
    common = steps[counts >= counts.sum() / 10]
    return int(next(iter([*common, *steps[:1], 1])))


def _by_days(times: np.ndarray, usual: int) -> Spacing | None:
    """Return the calendar of months or of some weekdays that distinct times `usual` days apart are on."""
    clock, days = int(np.median(times % DAY)), (times // DAY).astype("M8[D]")
    if usual >= 26:
        day = int(np.quantile((days - days.astype("M8[M]")).astype(np.int64), 0.5, method="higher")) + 1
        rules = [
            (31, "1111111", "forward"),
            (day, "1111111", "forward"),
            (31, "1111100", "backward"),
            (1, "1111100", "forward"),
        ]
        months = [Spacing("month", 1, clock, weekdays, day, roll) for day, weekdays, roll in rules]
        shares = [np.mean(each.times(each.units(times)) == times) for each in months]
        return months[int(np.argmax(shares))] if max(shares) > 0.6 else None
    weekdays = "".join(map(str, np.isin(range(7), (times // DAY + 3) % 7).astype(int)))
    span = (times[-1] - times[0]) // DAY
    if usual < 7 and weekdays.count("1") < 7 and span >= (7 if weekdays == "1111100" else 21):
        return Spacing("weekday", 1, clock, weekdays)
    return None
