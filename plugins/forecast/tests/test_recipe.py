"""The commands, and the plugin's contracts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import tn_lightning as tnl
import tnl_forecast
from tn_lightning import testing
from tn_lightning.cli import main
from tnl_forecast import ForecastDataModule, ForecastEngine, ForecastNetwork, SeriesDataset

RUN = Path("lightning_logs/forecast/version_0")
FLAGS = (
    "run forecast --data.path sales.csv --data.horizon 7 --model.network.hidden 8 --trainer.accelerator cpu"
)


def predicted(version):
    return pd.read_csv(f"lightning_logs/forecast-predict/version_{version}/forecast.csv")


def test_run_and_predict(sales, capsys):
    frame = sales(series=6, days=90).assign(visits=1.0)
    frame[frame["date"] < "2024-03-20"].to_csv("sales.csv", index=False)
    assert main([*FLAGS.split(), "--data.past", "[visits]"]) == 0
    out, err = capsys.readouterr()
    assert "'sales' in 6 series by 'store'; 'date' in steps of 1 day, with a season of 7" in out
    assert "below the seasonal naive" in out and "Warning" not in err
    result = pd.read_csv(RUN / "forecast.csv")
    assert list(result)[:3] == ["store", "date", "forecast"]
    assert result["date"].tolist() == [f"2024-03-{day}" for day in range(20, 27)] * 6
    assert (RUN / "forecast.png").read_bytes().startswith(b"\x89PNG")
    tags = EventAccumulator(str(RUN)).Reload().Tags()
    assert "forecast" in tags["images"] and "backtest/mase" in tags["scalars"]

    assert main(["predict", str(RUN)]) == 0
    pd.testing.assert_frame_equal(predicted(0), result)
    assert main(["run", str(RUN), "--resume"]) == 0
    assert out[out.index("Backtest") : out.index("Forecast:")] in capsys.readouterr().out

    frame.to_csv("sales.csv", index=False)
    assert main(["run", str(RUN), "--resume", "--trainer.max_steps", "999"]) != 0
    assert "not the one that the checkpoint was trained on" in capsys.readouterr().err
    assert (
        main([*FLAGS.split(), "--data.past", "[visits]", "--weights", str(RUN), "--trainer.max_steps", "2"])
        == 0
    )
    assert "weights that had seen this period" in capsys.readouterr().out
    Path("sales.csv").unlink()
    frame[frame["store"] == "s2"].assign(store="unseen").rename(columns=str.upper).to_parquet("newer.parquet")
    assert main(["predict", str(RUN), "--data.path", "newer.parquet"]) == 0
    assert predicted(1).iloc[0, :2].tolist() == ["unseen", "2024-03-31"]
    assert isinstance(tnl.load(RUN), ForecastEngine)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data.horizon 0", "horizon is 0"),
        ("--data.path null", "--data.path sales.csv"),
        ("--data.path absent.csv", "absent.csv"),
        ("--data.target profit", "no column 'profit'"),
        ("--data.future [price]", "Add rows up to 2024-03-17"),
    ],
)
def test_a_mistake_is_one_line_before_any_training(sales, capsys, flags, message):
    sales().assign(price=2).to_csv("sales.csv", index=False)
    assert main([*FLAGS.split(), "--data.target", "sales", *flags.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(Path().rglob("*.ckpt"))


def test_a_resume_is_exact_on_both_sides_of_the_backtest(sales):
    frame = sales(days=30)

    def build():
        return ForecastEngine(ForecastNetwork(3, 7, hidden=4)), ForecastDataModule(frame, 3, lanes=2)

    assert testing.check_resume(build, max_steps=6) >= 6


def test_two_processes_forecast_what_one_does(sales):
    sales(series=6).to_csv("sales.csv", index=False)
    flags = [*FLAGS.split(), "--trainer.max_steps", "12", "--data.lanes"]
    command = [
        sys.executable,
        "-m",
        "tn_lightning",
        *flags,
        "4",
        "--trainer.devices",
        "2",
        "--trainer.strategy",
        "ddp",
    ]
    subprocess.run(command, check=True, timeout=280, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert main([*flags, "8"]) == 0
    two, one = (pd.read_csv(RUN.with_name(f"version_{n}") / "forecast.csv") for n in (0, 1))
    pd.testing.assert_frame_equal(two, one, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("datasets", "series"),
        ("datamodules", "forecast-table"),
        ("networks", "forecast-lstm"),
        ("engines", "forecast"),
        ("recipes", "forecast"),
    ],
)
def test_the_contracts_hold(kind, name):
    testing.check_plugin(kind, name)


def test_the_dataset_trains_a_network_of_ones_own():
    frame = pd.DataFrame({"ds": [1, 2, 4], "y": [5.0, 6, 8], "visits": [1, 2, 4], "promo": ["b", "a", "b"]})
    series = SeriesDataset(frame, past="visits", future="promo")
    assert series.categories == {"promo": ["a", "b"]}
    np.testing.assert_array_equal(series[0]["input"], [[5, 1, 0], [6, 2, 0], [6, 2, 1]])
    assert series[0]["target"][series[0]["mask"]].tolist() == [[6], [8]]
    network = nn.GRU(series.features, 1)
    before = network.weight_ih_l0.clone()
    trainer = lightning.Trainer(max_steps=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(tnl.TBPTTEngine(network, nn.L1Loss()), tnl.SequenceDataModule(series, lanes=1, chunk=4))
    assert not torch.equal(before, network.weight_ih_l0)


def test_only_the_cores_public_api_is_used():
    sources = "".join(each.read_text() for each in Path(tnl_forecast.__file__).parent.glob("*.py"))
    imported = {
        line.split()[1]
        for line in sources.splitlines()
        if line.strip().startswith(("from tn_l", "import tn_l"))
    }
    assert imported == {"tn_lightning", "tn_lightning.config", "tn_lightning.recipes"}


def test_a_released_run_predicts_what_it_did():
    shutil.copytree(Path(__file__).with_name("format-1"), ".", dirs_exist_ok=True)  # Never write it again.
    assert main(["predict", "run", "--data.path", "sales.csv"]) == 0
    (written,) = Path().glob("**/forecast-predict/version_0/forecast.csv")
    pd.testing.assert_frame_equal(pd.read_csv(written), pd.read_csv("run/forecast.csv"), rtol=1e-4)
