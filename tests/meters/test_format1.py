"""States that the first release saved go on to the values that it gave."""

from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from torchmetrics import wrappers

import tn_lightning as tnl
from tests.meters.cases import CASES, Spread, assert_same, feed
from tests.meters.foreign import FOREIGN, run
from tn_lightning.meters.state import restore, snapshot

SAVED = torch.load(Path(__file__).parents[1] / "fixtures/format-1/meters.pt", weights_only=True)
OTHERS = {
    **FOREIGN,
    "running": lambda: wrappers.Running(tm.MeanSquaredError(), window=3),
    "min and max": lambda: wrappers.MinMaxMetric(tm.MeanSquaredError()),
}


def restored(metric, *snapshots):
    restore(metric, snapshots)
    return metric


@pytest.mark.parametrize("name", SAVED["meters"])
def test_a_meter_goes_on(name):
    case, saved = CASES[name], SAVED["meters"][name]
    for kind in ("host", "device", "empty"):
        meter = restored(case.make(), saved[kind]["snapshot"])
        assert snapshot(meter)[""]["format"] == 2
        assert_same(feed(meter, saved["rest"]).value(), saved[kind]["value"], case.tolerance)
    loaded = case.make()
    loaded.load_state_dict(saved["host"]["state_dict"])
    merged = restored(case.make(), saved["empty"]["snapshot"], saved["host"]["snapshot"])
    for meter in (loaded, merged):
        assert_same(feed(meter, saved["rest"]).value(), saved["host"]["value"], case.tolerance)


@pytest.mark.parametrize("name", SAVED["others"])
def test_another_metric_goes_on(name):
    metric = restored(OTHERS[name](), SAVED["others"][name]["snapshot"])
    torch.testing.assert_close(run(metric, SAVED["batches"]).compute(), SAVED["others"][name]["value"])


def test_the_rarer_forms_of_state():
    assert restored(tnl.MovingAverageValueMeter(4), SAVED["mixed window"]).value()[0] == 3.5
    for name, meter in (("mixed weights", tnl.APMeter()), ("timer", tnl.TimeMeter(unit=True))):
        assert_same(restored(meter, SAVED[name]["snapshot"]).value(), SAVED[name]["value"], 1e-12)
    meter = restored(Spread(), SAVED["spread"]["snapshot"])
    meter.add([[2, 3], [4, 0]])
    torch.testing.assert_close(meter.value(), SAVED["spread"]["value"])
    with pytest.raises(ValueError, match="target is 7"):
        restored(tnl.ClassErrorMeter(), SAVED["bad target on a device"]).value()


@pytest.mark.parametrize("metric", [tnl.MSEMeter(), tm.MeanSquaredError()])
def test_a_later_format_is_refused(metric):
    with pytest.raises(ValueError, match="later release"):
        restore(metric, [{"": {**snapshot(metric)[""], "format": 3}}])
