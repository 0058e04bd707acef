"""Snapshots and logged numbers, for torchmetrics' own metrics too."""

import pytest
import torch
import torchmetrics as tm
from torchmetrics import wrappers

import tn_lightning as tnl
from tests.meters.cases import CASES, feed
from tests.meters.foreign import FOREIGN, batches, run
from tn_lightning.meters.report import MOST_CLASSES, reads, scalars
from tn_lightning.meters.state import restore, snapshot


def saved(metric):
    torch.save(snapshot(metric), "snapshot.pt")
    return torch.load("snapshot.pt", weights_only=True)


@pytest.mark.parametrize("name", [*FOREIGN, "running"])
def test_one_snapshot_goes_on_to_the_same_bits(name, device):
    make = FOREIGN.get(name, lambda: wrappers.Running(tm.MeanSquaredError(), window=3))
    data = [[each.to(device) for each in batch] for batch in batches()]
    original, other = run(make().to(device), data[:2]), run(make().to(device), data)
    original.compute(), other.compute()
    state = snapshot(original)
    run(original, data[2:])
    with torch.inference_mode():
        restore(other, [state])
    torch.testing.assert_close(run(other, data[2:]).compute(), original.compute(), rtol=0, atol=0)
    restore(other, [state])
    torch.testing.assert_close(other.compute(), run(make().to(device), data[:2]).compute(), rtol=0, atol=0)


@pytest.mark.parametrize("name", FOREIGN)
def test_several_snapshots_merge_and_none_resets(name):
    make, data = FOREIGN[name], batches()
    metric = run(make(), data)
    restore(metric, [saved(make()), saved(run(make(), data[:1])), saved(run(make(), data[1:3]))])
    torch.testing.assert_close(run(metric, data[3:]).compute(), run(make(), data).compute())
    restore(metric, [])
    assert scalars("name", metric) == pytest.approx(scalars("name", make()), nan_ok=True)


def test_a_snapshot_of_something_else_is_refused():
    metrics = [
        tm.MeanSquaredError(),
        tm.MeanAbsoluteError(),
        tnl.MSEMeter(),
        wrappers.MinMaxMetric(tnl.MSEMeter()),
    ]
    for metric in metrics:
        for other in metrics:
            if other is not metric:
                with pytest.raises(ValueError, match=f"^{type(metric).__name__}: .*came from"):
                    restore(metric, [snapshot(other)])


def test_states_with_no_way_to_merge_are_refused():
    metric = run(tm.MeanSquaredError(), batches())
    metric.add_state("last", torch.zeros(()))
    with pytest.raises(ValueError, match=r"\['last'\] have no dist_reduce_fx"):
        restore(metric, [snapshot(metric)] * 2)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, ["x"]) for name in ("top-1", "average", "auc", "map", "perplexity", "subclass")),
        ("top-k", ["x@1", "x@3", "x@6"]),
        ("recall", ["x@0.3", "x@0.5"]),
        ("ap", [f"x@{index}" for index in range(5)]),
        ("precision per class", [f"x@{cut}@{index}" for cut in (0.0, 0.25, 1.0) for index in range(5)]),
        ("confusion", []),
    ],
)
def test_the_numbers_to_log(name, keys):
    case = CASES[name]
    numbers = scalars("x", feed(case.make(), case.inputs()))
    assert list(numbers) == keys
    expected = case.expected(case.inputs())
    expected = expected[:1] if isinstance(expected, tuple) else expected
    flat = torch.cat([torch.as_tensor(each).ravel() for each in torch.utils._pytree.tree_leaves(expected)])
    assert list(numbers.values()) == pytest.approx(flat[: len(keys)].tolist(), rel=1e-6)


def test_the_numbers_of_other_metrics():
    output, target = torch.rand(50), torch.randint(2, (50,))
    for metric, keys in (
        (tm.classification.BinaryAUROC(), ["x"]),
        (tm.classification.BinaryROC(), []),
        (tm.classification.BinaryConfusionMatrix(), []),
        (tm.classification.BinaryRecallAtFixedPrecision(0.1), ["x"]),
        (wrappers.MinMaxMetric(tm.classification.BinaryAUROC()), ["x@raw", "x@max", "x@min"]),
        (
            tm.MetricCollection({"a": tnl.AUCMeter(), "p": tnl.PrecisionMeter([0.1, 0.5])}),
            ["x@a", "x@p@0.1", "x@p@0.5"],
        ),
    ):
        metric.update(output, target)
        assert list(scalars("x", metric)) == keys
    assert scalars("x", tm.MeanSquaredError()) == {}


def test_long_vectors_are_not_logged():
    for width, logged in ((MOST_CLASSES, MOST_CLASSES), (MOST_CLASSES + 1, 0)):
        assert len(scalars("x", feed(tnl.APMeter(), [torch.rand(2, width), torch.ones(2, width)]))) == logged


def test_what_a_metric_reads_is_seen_through_wrappers():
    class Own(tm.MeanSquaredError):
        def __init__(self):
            super().__init__()
            self.helper = tm.MeanMetric()

    for metric, expected in (
        (tm.aggregation.RunningMean(), "loss"),
        (tm.aggregation.RunningSum(), "unweighted loss"),
        (tnl.AverageValueMeter() ** 0.5, "loss"),
        (wrappers.MinMaxMetric(2 * tm.MeanMetric() + tnl.AverageValueMeter()), "loss"),
        (tm.MetricCollection([tm.MaxMetric(), tm.MinMetric()]), "unweighted loss"),
        (1 / tnl.TimeMeter(unit=True), "time"),
        (wrappers.MultioutputWrapper(tnl.MSEMeter(), 2), "prediction"),
        (Own(), "prediction"),
    ):
        assert reads(metric) == expected
    with pytest.raises(TypeError, match="MeanMetric takes the loss and MSEMeter takes the prediction"):
        reads(tm.MeanMetric() + tnl.MSEMeter())
