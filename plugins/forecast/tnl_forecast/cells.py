"""Columns as numbers, times and labels. DuckDB converts them, and what it cannot convert is refused."""

import re
import zoneinfo
from typing import Literal, NamedTuple

import duckdb
import numpy as np

from .source import FORMULA, Source

Kind = Literal["whole number", "number", "date", "text"]

_MISSING = "('', 'na', 'n/a', 'n.a.', '#n/a', 'nan', 'null', 'none', '-')"
_SPACES = " \u00a0\u202f"
_NUMERIC = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT|FLOAT|DOUBLE|DECIMAL")
_DATES = [
    *(
        order.replace(" ", mark)
        for order in ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y")
        for mark in "/.-"
    ),
    *("%y/%m/%d", "%y-%m-%d", "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%Y/%m", "%m/%Y"),
    *(
        each.replace("_", month)
        for each in ("_ %d, %Y", "_ %d %Y", "%d _ %Y", "_ %Y")
        for month in ("%b", "%B")
    ),
    *("%d-%b-%Y", "%d-%b-%y"),
]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_ISO = r"case when regexp_matches({0}, '^\d{{4}}[-/]') then try_cast({0} as timestamp) end"
_QUARTER = (
    r"case when regexp_full_match({0}, '\d{{4}}[- ]?Q[1-4]') "
    "then try(make_timestamp(left({0}, 4)::int, right({0}, 1)::int * 3 - 2, 1, 0, 0, 0)) end"
)
_FORMATTED = "case when year(try_strptime({0}, $formats)) > 999 then try_strptime({0}, $formats) end"
_WHOLE, _NUMBER = r"-?(0|[1-9]\d*)", r"[-+]?(0|[1-9]\d*)?([.,\s]\d+)*([eE][-+]?\d+)?"
_NO_TIME = (
    "which is no time. Remove the row if it is a total or a note; or give a --data.time_format such as "
    "%d.%m.%Y, or the lines above the header as --data.skip."
)
_OFFSET = r":\d\d(?:\.\d+)? ?(Z|UTC|[-+]\d\d(?::?\d\d)?)$"


class Times(NamedTuple):
    """One reading of the time column.

    Attributes:
        values: Whole numbers, or microseconds on the local clock.
        dates: Whether they are the latter.
        instants: Microseconds in UTC, if the zone is known.
        zone: The zone's name, or else the last row's offset, as "+0200".
    """

    values: np.ndarray
    dates: bool
    instants: np.ndarray | None = None
    zone: str | None = None


def kind_of(source: Source, column: str) -> Kind:
    """Return what most of a column's first cells are. Digits with a leading zero are text."""
    if _holds_dates(source, column):
        return "date"
    sample = f"(select v from (select {_text(source, column)} v from cells) where v is not null limit 200)"
    texts = source.one(f"select list(v) from {sample}") or []

    def mostly(pattern: str) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, each)) for each in texts) >= len(texts)

    if not texts:
        return "text"
    if mostly(_WHOLE):
        return "number" if any("." in each for each in texts) else "whole number"
    if not _NUMERIC.match(source.types[column]) and mostly(r".*\d.*\d.*"):
        read = f"coalesce({_ISO}, {_QUARTER}, try_strptime(v, $formats))".format("v")
        formats = [date + clock for date in _DATES for clock in _CLOCKS]
        if 2 * source.one(f"select count({read}) from {sample}", formats=formats) > len(texts):
            return "date"
    return "number" if mostly(_NUMBER) else "text"


def read_labels(source: Source, column: str) -> tuple[np.ndarray, list[str]]:
    """Return each row's position among a column's distinct texts, or -1 if it is empty; and the texts."""
    text = f"{source.columns[column]}::varchar"
    if source.is_csv:  # Takes off the apostrophe that a written forecast has there.
        text = f"""regexp_replace({text}, '^''({FORMULA.replace("'", "''")})', '\\1')"""
    return source.labels(text)


def read_numbers(source: Source, column: str, decimal: str | None) -> np.ndarray:
    """Return a column as floats, with NaN for cells that are empty or say so."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}; give '.' or ','.")
    text = number = _text(source, column)
    if _NUMERIC.match(source.types[column]) or source.types[column] == "BOOLEAN":
        text = number = source.columns[column]
    elif decimal is not None:
        mark = "," if decimal == "." else "."
        grouped = rf"[-+]?[1-9]\d{{0,2}}([{mark}{_SPACES}]\d{{3}})+([{decimal}]\d*)?"
        plain = f"when regexp_full_match({text}, '{grouped}') then translate({text}, '{mark}{_SPACES}', '')"
        number = f"replace(case {plain} when {text} not like '%{mark}%' then {text} end, ',', '.')"
    elif source.separator != ",":
        grouped = rf"regexp_full_match({text}, '-?[1-9]\d{{0,2}}\.\d{{3}}')"
        small = rf"regexp_full_match({text}, '-?\d{{1,3}}')"
        if source.one(f"select bool_and({grouped} or {small}) from cells"):
            cure = "whose point may separate thousands. If so give --data.decimal , or else --data.decimal ."
            source.refuse(source.array(f"coalesce({grouped}, false)"), column, cure)
    cast = f"coalesce(try_cast({number} as double), 'inf')"
    values = source.array(f"case when {text} is null then 'nan'::double else {cast} end")
    cure = "For 1,5 give --data.decimal , and for 1,234.5 give --data.decimal . Leave a missing value empty."
    source.refuse(np.abs(values) > 1e30, column, f"which is not a number within 1e30 of zero. {cure}")
    return values


def read_times(source: Source, column: str, format: str | None, zone: str | None) -> dict[str, Times]:
    """Return each different reading that fits the whole time column, by its format."""
    if zone is not None and zone not in zoneinfo.available_timezones():
        raise ValueError(f"timezone is {zone!r}; give a name such as Europe/Berlin.")
    text, values = _text(source, column), {}
    if _holds_dates(source, column):
        readings = {"": f"{source.columns[column]}::timestamp"}
    elif format is not None:
        readings, values = {format: f"try_strptime({text}, $format)::timestamp"}, {"format": format}
    elif kind_of(source, column) in ("whole number", "number"):
        return {"": Times(_whole_numbers(source, column), dates=False)}
    else:
        readings = _fitting(source, text)

    found: dict[str, Times] = {}
    for key, clock in readings.items():
        try:
            times = source.array(f"epoch_us({clock})", **values)
        except duckdb.InvalidInputException as error:
            raise ValueError(f"time_format is {format!r}. {str(error).splitlines()[0]}") from error
        source.refuse(np.ma.getmaskarray(times), column, _NO_TIME)
        if not any(np.array_equal(times, each.values) for each in found.values()):
            found[key] = _in_zone(source, column, times, clock, zone or source.zones.get(column), values)
    return found


def _holds_dates(source: Source, column: str) -> bool:
    return source.types[column].startswith(("DATE", "TIMESTAMP"))


def _whole_numbers(source: Source, column: str) -> np.ndarray:
    text = _text(source, column)
    numbers = source.array(rf"try_cast(regexp_extract({text}, '^(-?\d+)(\.0*)?$', 1) as bigint)")
    source.refuse(np.ma.getmaskarray(numbers), column, _NO_TIME)
    for format, year in {"%Y%m": 10**2, "%Y%m%d": 10**4}.items():
        all_dates = f"select count(try_strptime({text}, '{format}')) = count(*) from cells"
        if 1900 * year < numbers.min() <= numbers.max() < 2200 * year and source.one(all_dates):
            source.refuse(numbers > 0, column, f"which looks like a date; give --data.time_format {format}.")
    return numbers


def _fitting(source: Source, text: str) -> dict[str, str]:
    """Return the readings that leave the fewest cells unread, as expressions."""
    if source.one(f"select count({text}) = count({_ISO.format(text)}) from cells"):
        return {"ISO 8601": _ISO.format(text)}
    readings = {"ISO 8601": _ISO, "quarters": _QUARTER}
    for date in _DATES:
        readings[date] = _FORMATTED.replace("$formats", str([date + clock for clock in _CLOCKS]))
    counted = ", ".join(f"count({each.format('v')})" for each in readings.values())
    counts = source.one(f"select [{counted}] from (select distinct {text} v from cells)")
    return {
        key: readings[key].format(text)
        for key, count in zip(readings, counts, strict=True)
        if count == max(counts)
    }


def _in_zone(
    source: Source, column: str, times: np.ndarray, clock: str, zone: str | None, values: dict[str, str]
) -> Times:
    name = source.columns[column]
    offset = f"regexp_extract({name}::varchar, '{_OFFSET}', 1)"
    if source.types[column].endswith("ZONE") or (
        not _holds_dates(source, column) and source.one(f"select bool_or({offset} <> '') from cells")
    ):
        instant = f"try_cast({name} as timestamptz)"
        instants = source.array(f"case when {offset} <> '' then epoch_us({instant}) end")
        source.refuse(
            np.ma.getmaskarray(instants), column, "which lacks the offset from UTC that other rows have."
        )
        if zone is not None and zone in zoneinfo.available_timezones():
            return Times(
                source.array(f"epoch_us(timezone($zone, {instant}))", zone=zone), True, instants, zone
            )
        minutes = int(times[instants.argmax()] - instants.max()) // 60_000_000
        return Times(
            times,
            True,
            instants,
            f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}{abs(minutes) % 60:02}",
        )
    if zone is None:
        return Times(times, dates=True)
    return Times(times, True, source.array(f"epoch_us(timezone($zone, {clock}))", zone=zone, **values), zone)


def _text(source: Source, column: str) -> str:
    """Return the expression for a column as text, which is null where it says that a value is missing."""
    text = f"{source.columns[column]}::varchar"
    return f"(case when lower({text}) not in {_MISSING} then {text} end)"
