"""Bad input gets an error that names the meter and the values, and changes nothing."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import tn_lightning as tnl
from tests.meters.cases import MAEMeter, assert_same

ROWS, HOT = [[0.1, 0.7, 0.2], [0.5, 0.2, 0.3]], [[0, 1, 0], [0, 0, 1]]
CLASSES, LABELS = (ROWS, [1, 2]), (ROWS, HOT)
MASKED = np.ma.masked_equal([1.0, -9999, 3], -9999)
confusion, multi = partial(tnl.ConfusionMeter, 3), partial(tnl.MultiLabelConfusionMeter, 3)

BAD_VALUES = [
    *(
        (make, CLASSES, (ROWS, target), message)
        for make in (tnl.ClassErrorMeter, confusion, tnl.PerplexityMeter)
        for target, message in (
            ([1, 3], "target is 3 but there are 3 classes"),
            ([-1, 0], "target is -1 but there are 3 classes"),
            ([0.5, 1], "target is 0.5; classes are whole"),
            ([math.nan, 1], "target is nan"),
            ([[0, 1, 1], [0, 0, 1]], "one-hot target has 2 ones"),
        )
    ),
    *(
        (make, LABELS, (ROWS, [[0, 1, 0], [0, label, 1]]), f"target is {label}; targets must be 0 or 1")
        for make in (
            tnl.AUCMeter,
            tnl.APMeter,
            tnl.PrecisionMeter,
            tnl.RecallMeter,
            tnl.PrecisionAtKMeter,
            multi,
        )
        for label in (2, -1, 0.5, math.nan)
    ),
    *(
        (make, LABELS, ([[0.1, 0.7, math.nan], [0.5, score, 0.3]], HOT), f"score is {score}.*logits=True")
        for make in (tnl.PrecisionMeter, tnl.RecallMeter, partial(tnl.AUCMeter, bins=4))
        for score in (1.5, -0.25)
    ),
    (confusion, ([0, 1], [0, 1]), ([0, 3], [0, 1]), "prediction is 3 but k=3"),
    (tnl.NDCGMeter, LABELS, (ROWS, [[0, 1, 0], [0, -2, 1]]), "relevance is -2"),
    (tnl.APMeter, (*LABELS, [1, 1]), (*LABELS, [1, -1]), "weight is -1"),
    (tnl.AverageValueMeter, (1, 1), ([1, 2], [1, math.inf]), "weight is inf"),
    (tnl.AverageValueMeter, (1, 1), (1, -2), "weight is -2"),
]

BAD_SHAPES = [
    *(
        (make, CLASSES, (ROWS, target), rf"\(2, 3\).*{shape}")
        for make in (tnl.ClassErrorMeter, confusion, tnl.PerplexityMeter)
        for target, shape in (([1], r"\(1,\)"), ([[1], [2]], r"\(2, 1\)"), (1, r"\(\)"))
    ),
    *(
        (make, LABELS, ([[0.5], [0.5]], [0, 1]), r"\(2, 1\).*\(2,\)")
        for make in (tnl.MSEMeter, tnl.NDCGMeter, tnl.PrecisionAtKMeter, multi)
    ),
    *((make, LABELS, (ROWS, [0, 1]), r"\(2, 3\).*\(2,\)") for make in (tnl.AUCMeter, tnl.RecallMeter)),
    (tnl.ClassErrorMeter, CLASSES, ([0, 1], [0, 1]), "single scores must be floats"),
    (confusion, CLASSES, ([[0.5], [-0.5]], [0, 1]), r"\(2, 1\) but k=3"),
    (tnl.AverageValueMeter, (1,), (MASKED,), "masked elements"),
    (partial(tnl.MovingAverageValueMeter, 2), (1,), (list(MASKED),), "masked elements"),
    (tnl.ClassErrorMeter, CLASSES, ([MASKED, MASKED], [0, 1]), "masked elements"),
    (MAEMeter, LABELS, ([1, 2, 3], MASKED), "masked elements"),
    (partial(tnl.ClassErrorMeter, 3), CLASSES, ([[0, 1]], [0]), "topk has 3 but there are 2 classes"),
    (confusion, CLASSES, ([[0.0, 1.0]], [0]), r"\(1, 2\) but k=3"),
    (multi, LABELS, ([[0, 1]], [[0, 1]]), r"\(1, 2\) but k=3"),
    (tnl.APMeter, LABELS, ([[0, 1]], [[0, 1]]), "2 classes, but earlier input had 3"),
    (partial(tnl.RecallMeter, per_class=True), LABELS, ([[1]], [[1]]), "1 classes, but earlier input had 3"),
    (
        partial(tnl.PrecisionAtKMeter, online=True),
        LABELS,
        ([[1]], [[1]]),
        "1 queries, but earlier input had 2",
    ),
    (partial(tnl.PrecisionAtKMeter, dim=1), LABELS, ([1], [1]), r"dim=1.*\(1,\)"),
    (tnl.APMeter, LABELS, (*LABELS, [1, 1, 1]), r"\(3,\).*\(2,\)"),
    (tnl.AverageValueMeter, (1,), ([1, 2], [[1], [2]]), r"\(2,\).*\(2, 1\)"),
    (tnl.MSEMeter, LABELS, ("text", 1), "cannot read.*str"),
    (tnl.MSEMeter, LABELS, ([[1], [1, 2]], 1), "rows of one length"),
    (tnl.MSEMeter, LABELS, (torch.tensor(1j), 1), "cannot read.*complex"),
    (tnl.AverageValueMeter, (1,), (None,), "cannot read.*NoneType"),
]


@pytest.mark.parametrize(("make", "good", "bad", "message"), BAD_VALUES + BAD_SHAPES)
def test_a_bad_batch_is_refused_and_changes_nothing(make, good, bad, message):
    meter, twin = make(), make()
    for _ in range(3):
        meter.add(*good), twin.add(*good)
        with pytest.raises(ValueError, match=f"^{type(meter).__name__}: .*{message}"):
            meter.add(*bad)
    assert_same(meter.value(), twin.value())
    assert meter.update_count == 3


@pytest.mark.parametrize(("make", "good", "bad", "message"), BAD_VALUES)
def test_on_a_device_bad_values_are_reported_with_the_value(make, good, bad, message, device, request):
    if device == "cpu":
        request.getfixturevalue("tensors_stay_tensors")
    good, bad = ([torch.tensor(each, device=device) for each in batch] for batch in (good, bad))
    meter = make()
    for batch in (good, bad, good, good):
        meter.add(*batch)
    for read in (meter.value, meter.compute, meter.clone().cpu().value):
        with pytest.raises(ValueError, match=f"^{type(meter).__name__}: .*{message}.*reset"):
            read()
    meter.reset()
    meter.add(*good)
    meter.value()


def test_a_bad_value_is_not_lost_among_many_batches(tensors_stay_tensors):
    meter = tnl.PerplexityMeter()
    for label in [9] + [0] * 300:
        meter.add(torch.zeros(1, 2), torch.tensor([label]))
    with pytest.raises(ValueError, match="target is 9"):
        meter.value()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tnl.ClassErrorMeter([]), "topk is empty"),
        (lambda: tnl.ClassErrorMeter([1, 0]), "one of topk is 0"),
        (lambda: tnl.ClassErrorMeter(ignore_index="pad"), "ignore_index is 'pad'"),
        (lambda: tnl.ClassErrorMeter().value(5), r"no result for 5.*\[1\]"),
        (lambda: tnl.ConfusionMeter(2.5), "k is 2.5"),
        (lambda: tnl.ConfusionMeter(2, class_names=["a"]), "1 class_names for k=2"),
        (lambda: tnl.MovingAverageValueMeter(0), "window is 0"),
        (lambda: tnl.PrecisionMeter([50]), "thresholds is 50"),
        (lambda: tnl.NDCGMeter(discount="log"), "discount is 'log'"),
        (lambda: tnl.AUCMeter(bins=0), "bins is 0"),
        (lambda: tnl.MSEMeter(compute_on_cpu=True), "compute_on_cpu"),
        (lambda: MAEMeter().add_state("value", 0.0, "sum"), "cannot be called 'value'"),
        (lambda: tnl.TimeMeter().inc_unit(-1), "count is -1"),
        (lambda: tnl.ClassErrorMeter(1).merge_state(tnl.ClassErrorMeter(2)), r"topk=\(2,\), not topk=\(1,\)"),
        (lambda: tnl.MSEMeter().load_state_dict(tnl.PerplexityMeter().state_dict()), "holds.*nats"),
        (lambda: tnl.PrecisionMeter().merge_state(tnl.RecallMeter()), "holds"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=f"Meter: .*{message}"):
        make()
