"""What is forecast, and what the backtest says of it."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.metrics import mean_pinball_loss

from tnl_forecast import ForecastDataModule, Forecaster, ForecastNetwork, QuantileLoss
from tnl_forecast.quantiles import QUANTILES

ORDERED = ["forecast-lo-95", "forecast-lo-80", "forecast", "forecast-hi-80", "forecast-hi-95"]
SMALL = {"network": {"hidden": 16}}


def table(**series):
    parts = [pd.DataFrame({"unique_id": id, "ds": np.arange(-len(y), 0), "y": y}) for id, y in series.items()]
    return pd.concat(parts)


def test_it_beats_the_seasonal_naive_forecast_with_honest_intervals(sales):
    frame = sales(series=30, days=84).sort_values(["store", "date"])
    actual = frame["sales"].to_numpy().reshape(30, 84)
    before = torch.get_rng_state()
    forecaster = Forecaster(14, **SMALL).fit(frame[frame["date"] < "2024-03-11"])
    assert torch.equal(before, torch.get_rng_state())
    result = forecaster.predict()
    assert list(result) == [
        "store",
        "date",
        "forecast",
        *(f"forecast-{s}-{n}" for n in (80, 95) for s in ("lo", "hi")),
    ]
    both = result.merge(frame)
    naive = np.abs(actual[:, 70:] - np.tile(actual[:, 63:70], 2)).mean()
    assert (both["forecast"] - both["sales"]).abs().mean() < 0.87 * naive
    assert 0.72 < both["sales"].between(both["forecast-lo-80"], both["forecast-hi-80"]).mean() < 0.88
    assert (np.diff(result[ORDERED]) > 0).all()

    backtest = forecaster.backtest
    scales = np.abs(actual[:, 7:56] - actual[:, :49]).mean(1, keepdims=True)
    assert backtest.cutoff == "2024-02-25"
    assert backtest.naive.mase == pytest.approx(
        (np.abs(actual[:, 56:70] - np.tile(actual[:, 49:56], 2)) / scales).mean()
    )
    assert backtest.model.mase == pytest.approx(
        (np.abs(actual[:, 56:70] - backtest.forecasts[:, 2]) / scales).mean()
    )

    # A series gets the same forecast alone, in another library, under a new name and in other units.
    other = frame[(frame["date"] < "2024-03-11") & (frame["store"] == "s1")]
    alone = forecaster.predict(pl.from_pandas(other.assign(store="new", sales=other["sales"] * 1000)))
    np.testing.assert_allclose(
        alone["forecast"] / 1000, result[result["store"] == "s1"]["forecast"], rtol=1e-5
    )


def test_nothing_after_the_cutoff_changes_a_forecast_made_before_it(sales):
    frame = sales(series=4).assign(visits=lambda each: each["sales"] * 2).iloc[:-3]
    changed = frame.copy()
    first = Forecaster(7, past="visits", max_steps=12, **SMALL).fit(frame)
    later = changed["date"] > first.backtest.cutoff
    changed.loc[later, ["sales", "visits"]] *= -1000
    second = Forecaster(7, past="visits", max_steps=12, **SMALL).fit(changed)
    _, at_cutoff = np.unique(first.backtest.series, return_index=True)
    assert len(at_cutoff) == 4
    np.testing.assert_array_equal(first.backtest.forecasts[at_cutoff], second.backtest.forecasts[at_cutoff])
    # The final weights have learnt from that period.
    weights = [each._trained()[0].network.median.constant for each in (first, second)]
    assert not torch.equal(*weights)


@pytest.mark.parametrize("season", [1, 4, 30])
def test_every_input_is_causal_and_of_its_own_series(season):
    random = np.random.default_rng(season)
    y = np.where(random.random((3, 60)) < 0.2, np.nan, random.gamma(2, size=(3, 60)))
    y[:, [0, -1]] = 1
    inputs = []
    for values in (y, np.where((np.arange(3)[:, None] == 1) & (np.arange(60) <= 20), y, -7 * y)):
        data = ForecastDataModule(table(a=values[0], b=values[1], c=values[2]), 9, season=season)
        inputs.append(data.features.inputs(np.arange(60, 81)))
    torch.testing.assert_close(*inputs, rtol=0, atol=0)


def test_odd_series_get_finite_and_sensible_forecasts():
    random = np.random.default_rng(0)
    wave = np.sin(np.arange(65) * np.pi / 2)
    series = {
        "constant": np.full(60, 7.5),
        "zero": np.zeros(60),
        "three": [4.0, 6, 5],
        "one": [3.0],
        "huge": 1e9 + wave[:60] + random.normal(0, 0.01, 60),
        "tiny": 1e-9 * (5 + wave[:60] + random.normal(0, 0.01, 60)),
        "rare": random.poisson(0.2, 60),
        "falling": np.linspace(60, 1, 60),
        "negative": -50 + random.normal(size=60),
    }
    result = Forecaster(5, season=4, **SMALL).fit(table(**series)).predict().set_index("unique_id")[ORDERED]
    assert np.isfinite(result).all(axis=None) and (np.diff(result) >= 0).all()
    assert (result.drop("negative") >= 0).all(axis=None) and (result.loc["negative"] < -40).all(axis=None)
    for id, value in {"constant": 7.5, "zero": 0, "one": 3}.items():
        assert (result.loc[id] == value).all(axis=None)
    assert result.loc["three", "forecast"].between(2, 9).all()
    np.testing.assert_allclose(result.loc["huge", "forecast"] - 1e9, wave[60:], atol=0.3)
    np.testing.assert_allclose(result.loc["tiny", "forecast"] * 1e9 - 5, wave[60:], atol=0.3)


def test_a_model_that_is_no_better_says_so_and_gives_way():
    y = np.concatenate([np.arange(40.0), np.full(10, 39.0)])
    forecaster = Forecaster(10, max_steps=20, **SMALL).fit(table(a=y))
    assert "no better than the seasonal naive" in str(forecaster.backtest)
    assert (forecaster.predict()["forecast"] == 39).all()


def test_three_points_alone_get_the_naive_forecast():
    forecaster = Forecaster(4, max_steps=4, **SMALL).fit(table(a=[4.0, 6, 5]))
    result = forecaster.predict()
    assert "No backtest" in str(forecaster.backtest)
    assert (result["forecast"] == 5).all() and (np.diff(result["forecast-hi-95"]) > 0).all()


def test_future_covariates_are_used(sales):
    frame, random = sales(series=10, days=107), np.random.default_rng(1)
    frame["promo"], frame["price"] = random.choice(["no", "yes"], len(frame)), random.normal(5, 1, len(frame))
    frame["sales"] += 20 * (frame["promo"] == "yes") - 8 * frame["price"]
    frame["region"] = frame["store"].str[1].astype(int) % 2
    given = frame.assign(sales=frame["sales"].where(frame["date"] < "2024-04-10"))
    options = {"future": ["promo", "price"], "static": "region", "categorical": "region"}
    forecaster = Forecaster(7, **options, **SMALL).fit(given.dropna())
    with pytest.raises(ValueError, match="Add rows up to 2024-04-16"):
        forecaster.predict()
    both = forecaster.predict(given).merge(frame)
    assert len(both) == 70 and (both["forecast"] - both["sales"]).abs().mean() < 6  # Without them, 12.
    assert np.isfinite(forecaster.predict(given.assign(region=9, promo="maybe"))[ORDERED]).all(axis=None)


def test_quantiles_never_cross_whatever_the_weights(sales):
    data, network = ForecastDataModule(sales(), 9), ForecastNetwork(9, 7, hidden=8)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=3)
    output, _ = network(data.features.inputs(np.arange(210).reshape(3, 70).T.copy()))
    assert output.isfinite().all() and (output.diff(dim=-2) >= 0).all()


def test_the_loss_is_scikit_learns():
    output, target = torch.randn(6, 5, 4), torch.randn(6, 4)
    target[2, 1:] = torch.nan
    known, loss = ~target.isnan(), QuantileLoss()(output, target)
    parts = [mean_pinball_loss(target[known], output[:, n][known], alpha=q) for n, q in enumerate(QUANTILES)]
    assert (float(loss.value), int(loss.weight)) == (pytest.approx(2 * np.mean(parts), rel=1e-5), 21)


def test_a_saved_forecaster_forecasts_alike_without_its_table(sales):
    frame = sales().assign(region="north", date=lambda table: table["date"].dt.strftime("%d|%m|%Y"))
    fitted = Forecaster(7, max_steps=8, static="region", time="date", time_format="%d|%m|%Y").fit(frame)
    fitted.save("model.pt")
    loaded = Forecaster.load("model.pt")
    pd.testing.assert_frame_equal(loaded.predict(frame), fitted.predict())
    with pytest.raises(RuntimeError, match=r"predict\(frame\)"):
        loaded.predict()


def test_a_forecaster_of_format_1_opens():
    folder = Path(__file__).parent / "format-1"
    found = Forecaster.load(folder / "forecaster.pt").predict(pd.read_csv(folder / "forecaster-table.csv"))
    wanted = pd.read_csv(folder / "forecaster-forecast.csv")
    np.testing.assert_allclose(found.iloc[:, 2:], wanted.iloc[:, 2:], rtol=1e-4)


@pytest.mark.parametrize("content", [b"", b"store,sales\n", pickle.dumps(print), {"state_dict": {}}])
def test_another_file_is_no_forecaster(content):
    Path("other.pt").write_bytes(content) if isinstance(content, bytes) else torch.save(content, "other.pt")
    with pytest.raises(ValueError, match="no file of"), warnings.catch_warnings(action="ignore"):
        Forecaster.load("other.pt")
