"""What `Meter` does for a subclass, beyond the contract that all meters keep."""

import subprocess
import sys

import pytest
import torch
from torchmetrics.wrappers import ClasswiseWrapper, MinMaxMetric

import tn_lightning as tnl
from tests.meters.cases import CASES, Latest, Spread, feed
from tn_lightning.meters.state import restore, snapshot


def test_every_kind_of_state_merges_and_survives_an_error(device):
    meter, batch = Spread(), torch.tensor([[1.0, 5.0]], device=device)
    meter.add(batch, note="text stays text")
    batch.fill_(-9)
    with pytest.raises(KeyError):
        meter.add(batch, "fail")
    meter.add(output=[[2, 3], [4, 0]])
    restore(meter, [snapshot(meter)] * 2)
    value = meter.value()
    assert (value["low"], value["high"].tolist(), value["rows"], value["first"]) == (0, [4, 5], 6, 1)


def test_states_that_cannot_be_merged_run_on_as_in_torchmetrics():
    meter, loaded = Latest(), Latest()
    meter.add(8.0)
    assert meter(2.0) == {"each": 2, "mean": 2}
    assert meter.value() == {"each": 6, "mean": 10}
    loaded.load_state_dict(meter.state_dict())
    assert loaded.value() == {"each": 6, "mean": 0}


def test_a_tensor_may_be_concatenated():
    class Values(tnl.Meter):
        def __init__(self):
            super().__init__()
            self.add_state("values", torch.tensor([]), "cat")

        def update(self, values):
            self.values = torch.cat([self.values, values])

        def compute(self):
            return self.values

    assert feed(Values(), [torch.arange(5.0)], 2).value().tolist() == [0, 1, 2, 3, 4]


def test_a_wrapper_that_is_cast_leaves_its_meter_exact():
    inputs = [each.repeat(40, 1) for each in CASES["ap"].inputs()]
    wrapper = ClasswiseWrapper(tnl.APMeter(bins=10, logits=True)).to(torch.bfloat16)
    for batch in zip(*(each.split(100) for each in inputs), strict=True):
        wrapper.update(*batch)
    expected = feed(tnl.APMeter(bins=10, logits=True), inputs).value().tolist()
    assert [each.item() for each in wrapper.compute().values()] == expected


def test_a_built_in_meter_can_be_extended():
    class FirstOutputAccuracy(tnl.ClassErrorMeter):
        def update(self, outputs, target):
            super().update(outputs[0], target)

        def compute(self):
            return 1 - super().compute() / 100

    meter = FirstOutputAccuracy()
    meter.add(([[0, 1], [0, 1]], None), [0, 1])
    assert meter.compute() == 0.5


def test_torchmetrics_wrappers_and_arithmetic_take_meters():
    inputs = CASES["ap"].inputs()
    expected = feed(tnl.APMeter(), inputs).value()
    wrapped = (
        ClasswiseWrapper(tnl.APMeter(), list("abcde"), prefix="ap_"),
        MinMaxMetric(tnl.mAPMeter()),
        100 * tnl.mAPMeter(),
    )
    for metric in wrapped:
        metric.update(*inputs)
    assert wrapped[0].compute()["ap_c"] == expected[2]
    assert wrapped[1].compute()["max"] == pytest.approx(expected.mean())
    assert wrapped[2].compute() == pytest.approx(100 * expected.mean())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_compiled_step_leaves_the_meter_out_of_its_graphs():
    case, graphs = CASES["top-1"], []
    meter = case.make()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def step(output, target):
        meter.add(2 * output, target)

    for batch in zip(*(tensor.split(4) for tensor in case.inputs()), strict=True):
        step(*batch)
    assert meter.value() == pytest.approx(case.expected(case.inputs()))
    assert len(graphs) == 1


def test_what_each_meter_reads():
    reads = {name: getattr(tnl.meters, name).reads for name in tnl.meters.__all__}
    special = {"AverageValueMeter": "loss", "MovingAverageValueMeter": "loss", "TimeMeter": "time"}
    assert reads == {**dict.fromkeys(reads, "prediction"), **special}


def test_meters_do_not_import_lightning(request):
    code = "import sys, tn_lightning.meters.report; sys.exit('lightning' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath, check=False).returncode == 0
    )
