"""Future times, against pandas' calendars."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from tn_lightning.config import ConfigError
from tnl_forecast.columns import Columns
from tnl_forecast.output import as_table, write_csv
from tnl_forecast.source import as_frame
from tnl_forecast.table import read_table

AHEAD = 9


def future(frame, **options):
    table = read_table(frame, Columns(), **options)
    return table, as_table(table, np.zeros((len(table), 5, AHEAD)), as_frame(frame)[table.rows])


def written(times, **options):
    Path("in.csv").write_text("ds,y\n" + "".join(f"{each},1\n" for each in times))
    table = read_table("in.csv", Columns(), **options)
    assert not np.isnan(table.values).any()
    return pd.read_csv(write_csv(table, np.zeros((1, 5, AHEAD)), Path("out.csv")), dtype=str)["ds"].tolist()


SEASONS = {
    "s": 60,
    "15min": 96,
    "h": 24,
    "D": 7,
    "2D": 182,
    "B": 5,
    "W-WED": 52,
    "4W": 13,
    "MS": 12,
    "ME": 12,
}
SEASONS |= {"BME": 12, "BMS": 12, "QE": 4, "QS-FEB": 4, "YE": 1, "YS": 1, pd.DateOffset(months=1): 12}
SEASONS |= {pd.offsets.CustomBusinessDay(weekmask="1111110"): 6}


@pytest.mark.parametrize("frequency", SEASONS, ids=str)
def test_a_frequency_goes_on_across_a_gap(frequency):
    times = pd.date_range("1968-11-15", periods=30 + AHEAD, freq=frequency)
    table, result = future(pd.DataFrame({"ds": times[:30].delete(11), "y": 1.0}))
    assert (table.spacing.season, np.flatnonzero(np.isnan(table.values)).tolist()) == (
        SEASONS[frequency],
        [11],
    )
    assert result["ds"].tolist() == times[30:].tolist()
    assert result["ds"].dtype == times.dtype


@pytest.mark.parametrize("frequency", ["h", "D"])
@pytest.mark.parametrize("change", ["2024-03-31", "2024-10-27"])
@pytest.mark.parametrize("before", [5, 32])
def test_the_clock_changes_in_the_history_or_in_the_forecast(frequency, change, before):
    start = pd.Timestamp(change) - before * pd.Timedelta(1, frequency)
    times = pd.date_range(start, periods=30 + AHEAD, freq=frequency, tz="Europe/Berlin")
    frame = pd.DataFrame({"ds": times[:30], "y": 1.0})
    assert future(frame)[1]["ds"].tolist() == times[30:].tolist()
    assert future(pl.from_pandas(frame))[1]["ds"].to_list() == times[30:].tolist()

    local = written(times[:30].tz_localize(None), timezone="Europe/Berlin")
    assert local == [str(each if frequency == "h" else each.date()) for each in times[30:]]
    if frequency == "h":
        assert pd.to_datetime(written(times[:30]), utc=True).tolist() == times[30:].tolist()
    else:
        assert written(times[:30]) == local


def test_the_hour_that_comes_twice_needs_the_zone():
    with pytest.raises(ConfigError, match=r"--data\.timezone"):
        written(pd.date_range("2024-10-27", periods=9, freq="h", tz="Europe/Berlin").tz_localize(None))


def test_months_and_quarters_as_text():
    assert written(["2024-11", "2024-12", "2025-01"])[0] == "2025-02-01"
    assert written(["Nov 2024", "Dec 2024", "Jan 2025"])[0] == "2025-02-01"
    assert written(["2024Q3", "2024Q4", "2025Q1"])[0] == "2025-04-01"


def test_each_series_goes_on_from_its_own_end_under_its_own_id():
    frame = pl.DataFrame({"unique_id": [10, 10, 10, 2, 2], "ds": [0, 5, 10, 1, 6], "y": 1.0})
    result = future(frame)[1]
    assert result["unique_id"].to_list() == [2] * AHEAD + [10] * AHEAD
    assert result["ds"].to_list() == [*range(11, 56, 5), *range(15, 60, 5)]


def test_a_new_table_must_keep_to_the_models_steps():
    def table(frequency, spacing=None):
        frame = pd.DataFrame({"ds": pd.date_range("2024-01-01", periods=30, freq=frequency), "y": 1.0})
        return read_table(frame, Columns(), spacing=spacing)

    for other, message in {"h": "off the model's steps of 1 day", "W": "no two rows"}.items():
        with pytest.raises(ConfigError, match=message):
            table(other, table("D").spacing)
