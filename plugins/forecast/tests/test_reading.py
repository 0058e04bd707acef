"""Tables as people and spreadsheets save them."""

import csv
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

from tn_lightning.config import ConfigError
from tnl_forecast.columns import Columns
from tnl_forecast.output import write_csv
from tnl_forecast.source import opened
from tnl_forecast.table import read_table

DAYS = pd.date_range("2024-01-29", periods=20)
ROWS = [
    (id, day, base + number / 4) for id, base in (("a", 990), ("b", 5)) for number, day in enumerate(DAYS)
]


def lines(date="%Y-%m-%d", separator=",", header=("store", "date", "sales"), number=str):
    return [separator.join(header)] + [
        separator.join([id, f"{day:{date}}", number(y)]) for id, day, y in ROWS
    ]


def read(text, columns=None, name="table.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else "\n".join(text).encode())
    return read_table(name, columns or Columns(), **options)


def assert_is_clean(table):
    assert table.ids == ["a", "b"]
    assert table.spacing.text(table.first) == ["2024-01-29"] * 2
    assert table.spacing.season == 7
    assert table.values.tolist() == [y for *_, y in ROWS]


def german(y):
    return f"{y:,.2f}".translate(str.maketrans(",.", ".,"))


CLEAN = lines()
SAME = {
    "semicolons": lines(separator=";"),
    "tabs": lines(separator="\t"),
    "spaces": lines(separator=", "),
    "mark and CRLF": "\r\n".join(CLEAN).encode("utf-8-sig"),
    "empty rows": [*CLEAN[:5], "", ",,", *CLEAN[5:], ",,", ""],
    "any order": [CLEAN[0], *np.random.default_rng(0).permutation(CLEAN[1:])],
    "columns reversed": [",".join(each.split(",")[::-1]) for each in CLEAN],
    "letter case": lines(header=("Unique_ID", "DS", "Y")),
    "title": ["Sales report", "", *CLEAN],
    "a constant note": [f"{CLEAN[0]},note", *(f"{each},checked" for each in CLEAN[1:])],
    "dots": lines("%d.%m.%Y"),
    "month first": lines("%m/%d/%y"),
    "words": lines('"%b %d, %Y"'),
    "midnight": lines("%m/%d/%Y 12:00 AM"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_forms_read_as_the_clean_file(form):
    assert_is_clean(read(SAME[form]))


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (["Sales report,,", "2024,,", *CLEAN], "--data.skip", {"skip": 2}),
        (lines(separator=";", number=german), r"'990,00'.* row 2 .*--data.decimal ,", {"decimal": ","}),
        (lines("%Y%m%d", header=("unique_id", "ds", "y")), "looks like a date", {"time_format": "%Y%m%d"}),
        (
            lines("%d~%m~%Y", header=("unique_id", "ds", "y")),
            "--data.time_format",
            {"time_format": "%d~%m~%Y"},
        ),
        ([*CLEAN, "Total,,12345"], r"row 42 \(Total.*a total", None),
        ([*CLEAN, ",Total,12345"], r"'Total' as 'date' in row 42", None),
        ([*CLEAN, CLEAN[3]], r"row 42 .* as does row 4 ", None),
        ([*CLEAN[:7], "a,2024-02-04,closed", *CLEAN[8:]], r"'closed' as 'sales' in row 8 ", None),
        ([*CLEAN[:7], "a,2024-02-04,inf", *CLEAN[8:]], r"'inf' as 'sales' in row 8 ", None),
        ([*CLEAN, "b,2024-02-18 10:30,1"], r"row 42 .* off the table's steps of 1 day", None),
        ([*CLEAN, "b,2204-02-18,1"], r"row 42 .* long after row 41", None),
        ([*CLEAN, "c,2024-02-18,"], r"row 42 .* all that series' rows", None),
        ([*CLEAN[:7], CLEAN[7].upper(), *CLEAN[8:]], r"'A' as 'store' in row 8 .* looks like 'a'", None),
        ([*CLEAN[:7], "   ", *CLEAN[7:]], "more or fewer cells", None),
        ([], "is empty", None),
        (CLEAN[1:], "not the header", None),
        (CLEAN[:1], "no rows", None),
        ([f"{CLEAN[0]},price", *(f"{each},2" for each in CLEAN[1:])], "which column is the target", None),
        ("\n".join(CLEAN).replace("a,", "\xe9,").encode("latin-1"), "UTF-8", None),
    ],
)
def test_a_refusal_names_the_cause_and_its_flag_cures_it(text, message, options):
    with pytest.raises(ConfigError, match=message):
        read(text)
    if options:
        assert_is_clean(read(text, **options))


def test_a_point_that_may_separate_thousands_is_not_guessed():
    text = ["ds;y", "1;987", "2;1.234", "3;2.000"]
    with pytest.raises(ConfigError, match=r"'1.234' as 'y' in row 3 .*thousands"):
        read(text)
    assert read(text, decimal=",").values.tolist() == [987, 1234, 2000]
    assert read(text, decimal=".").values.tolist() == [987, 1.234, 2]
    assert read(["ds,y", '1,"1,234.5"', "2,7"], decimal=".").values.tolist() == [1234.5, 7]
    with pytest.raises(ConfigError, match="thousands"):
        read(["ds;y", "1;35.361", "2;36.200"])


def test_a_target_in_doubt_is_asked_for_among_the_numbers():
    with pytest.raises(ConfigError, match=r"target one of 'rain', 'wind'\."):
        read(["date,rain,wind,sky", "2024-01-01,0.5,4.7,grey", "2024-01-02,1.5,2.1,blue"])


@pytest.mark.parametrize("format", ["%d/%m/%Y", "%m/%d/%Y"])
def test_day_and_month_are_told_apart_only_by_even_spacing(format):
    text = ["ds,y", *(f"{each:{format}},1" for each in pd.date_range("2023-01-01", periods=24, freq="MS"))]
    assert str(read(text).spacing) == "1 month"
    with pytest.raises(ConfigError, match=r"reads as %d/%m/%Y and as %m/%d/%Y.*--data.time_format"):
        read(text[:13])
    assert str(read(text[:13], time_format=format).spacing) == "1 month"


def test_gaps_shift_nothing():
    table = read(["ds,y", "10,1", "20,", "30,n/a", "50,5", "60,NaN", "70,7", "80,8", "90,"])
    np.testing.assert_array_equal(table.values, [1, np.nan, np.nan, np.nan, 5, np.nan, 7, 8])


def test_text_beside_one_series_is_no_id():
    table = read(["day,weekday,sales", *(f"{day:%F,%A},1" for day in DAYS)])
    assert (table.columns.id, table.lengths.tolist()) == (None, [20])


def test_a_large_table_keeps_its_rows_together():
    steps = np.tile(np.arange(1000), 300)
    series = np.arange(300).repeat(1000)
    pl.DataFrame({"unique_id": series + 100, "ds": steps, "y": series * 1000 + steps}).write_csv("large.csv")
    np.testing.assert_array_equal(read_table("large.csv", Columns()).values, np.arange(300_000))


def test_parquet_and_frames_read_alike():
    frame = pd.DataFrame(ROWS, columns=["store", "date", "sales"])
    frame.to_parquet("table.bin")
    for table in ("table.bin", frame, frame.set_index("date"), pl.from_pandas(frame), frame.astype(str)):
        assert_is_clean(read_table(table, Columns()))


@pytest.mark.parametrize("name", ["t*.csv", "t[a].csv", "t?.csv", "t'\".csv", "sales=1/t.csv"])
def test_a_path_is_one_file(name):
    Path(name).parent.mkdir(exist_ok=True)
    Path("ta.csv").write_text("store,date,sales\nz,2024-01-01,1\n")
    assert_is_clean(read(CLEAN, name=name))


def test_no_extension_is_fetched_or_loaded():
    read(CLEAN)
    with opened("table.csv", None) as source:
        for setting in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert source.one(f"select current_setting('{setting}')") is False
        assert source.one(
            "select bool_and(install_mode = 'STATICALLY_LINKED') from duckdb_extensions() where loaded"
        )
    assert duckdb.sql("show tables").fetchall() == []


def test_ids_and_names_stay_text():
    ids = sorted(["007", "7", "NA", "=1+1", "'=x", "@a", "-5", "#1", "x'); drop table cells; --", 'q"r,s'])
    names = ['a"b', "=when", "c0"]
    frame = pd.DataFrame([(id, step, 1.5) for id in ids for step in (1, 2)], columns=names)
    table = read_table(frame, Columns(*names))
    assert table.ids == ids
    write_csv(table, np.ones((len(ids), 5, 2)), Path("out.csv"))
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:2] == ['a"b', "'=when"]
    assert {row[0] for row in rows} ^ set(ids) == {"=1+1", "'=1+1", "'=x", "''=x", "@a", "'@a"}
    assert read_table("out.csv", Columns('a"b', "=when", "forecast")).ids == ids


def test_covariates_are_laid_out_by_role():
    text = [
        "ds,y,region,visits,promo",
        "1,5,north,10,no",
        "2,6,,,yes",
        "4,7,north,30,",
        "5,,,,yes",
        "6,,,,no",
    ]
    columns = Columns.given(None, None, None, "Region", ["visits"], ["promo"], [])
    table = read(text, columns, horizon=2)
    assert table.covariates["region"].labels == ["north"]
    assert table.carried_forward("visits").tolist() == [10, 10, 10, 30, 30, 30]
    assert table.carried_forward("promo").tolist() == [0, 1, 1, 1, 1, 0]
    table.check_future(2)
    with pytest.raises(ConfigError, match=r"for 2 of the 3 steps to forecast\. Add rows up to 7"):
        read(text, columns, horizon=3).check_future(3)
    with pytest.raises(ConfigError, match="'south' as 'region' in row 7"):
        read([*text, "7,,south,,no"], columns)
