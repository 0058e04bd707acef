"""One score for two classes, and classes on another axis than the last."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot

import tn_lightning as tnl
from tests.meters.cases import assert_same, feed
from tn_lightning.meters.report import assume_logits

TWO_CLASSES = [tnl.ClassErrorMeter, partial(tnl.ConfusionMeter, 2)]
FOUR_CLASSES = [tnl.ClassErrorMeter, partial(tnl.ConfusionMeter, 4), tnl.PerplexityMeter]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float32])
@pytest.mark.parametrize("shapes", [((-1,), (-1,)), ((-1, 1), (-1,)), ((-1,), (-1, 1)), ((-1, 1), (-1, 1))])
def test_one_logit(shapes, dtype, place):
    logits, target = torch.randn(23), torch.randint(2, (23,))
    inputs = logits.reshape(shapes[0]).to(place), target.reshape(shapes[1]).to(place, dtype)
    loss = binary_cross_entropy_with_logits(logits, target.float())
    for size in (7, 2):  # The last batches have two samples and one.
        for meter, expected in (
            (tnl.ClassErrorMeter(), 100 - 100 * sk.accuracy_score(target, logits > 0)),
            (tnl.ConfusionMeter(2), sk.confusion_matrix(target, logits > 0)),
            (tnl.AUCMeter(), sk.roc_auc_score(target, logits)),
            (tnl.mAPMeter(), sk.average_precision_score(target, logits)),
            (tnl.PrecisionMeter(logits=True), 100 * sk.precision_score(target, logits > 0)),
            (tnl.RecallMeter(logits=True), 100 * sk.recall_score(target, logits > 0)),
            (tnl.PerplexityMeter(), loss.exp()),
        ):
            np.testing.assert_allclose(feed(meter, inputs, size).compute(), expected, rtol=1e-6)


@pytest.mark.parametrize("make", TWO_CLASSES)
def test_a_probability_is_never_taken_for_a_logit(make, place):
    logits, target = torch.randn(20, device=place), torch.randint(2, (20,), device=place)
    inputs = logits.sigmoid(), target
    assert_same(feed(make(logits=False), inputs).value(), feed(make(), (logits, target)).value())
    meter = feed(make(), inputs)
    with pytest.raises(ValueError, match="logits=True or logits=False"):
        meter.value()
    with pytest.raises(ValueError, match="outside 0 to 1"):
        feed(make(logits=False), (logits, target)).value()
    assume_logits(2 * meter, True)
    assert_same(meter.value(), feed(make(), (inputs[0] + 1, target)).value())


def test_a_logit_of_zero_or_nan_is_wrong_for_either_class():
    meter = tnl.ClassErrorMeter(logits=True)
    meter.add([0.0, 0.0, np.nan, np.nan], [0, 1, 0, 1])
    assert meter.value(1) == 100


def test_one_logit_for_each_pixel():
    logits, target = torch.randn(2, 1, 3, 3), torch.randint(2, (2, 3, 3))
    expected = sk.confusion_matrix(target.ravel(), logits.ravel() > 0)
    assert_same(feed(tnl.ConfusionMeter(2), (logits, target)).value(), expected)


@pytest.mark.parametrize("make", FOUR_CLASSES)
@pytest.mark.parametrize(("side", "class_dim"), [(5, None), (5, 1), (4, 1), (4, -3)])
def test_classes_on_axis_one(make, side, class_dim, place):
    scores, target = torch.randn(3, 4, side, side), torch.randint(4, (3, side, side))
    expected = feed(make(), (scores.movedim(1, -1).reshape(-1, 4), target.ravel())).value()
    for labels in [target] + [one_hot(target).movedim(-1, 1)] * bool(class_dim):
        assert_same(
            feed(make(class_dim=class_dim), (scores.to(place), labels.to(place))).value(), expected, 1e-6
        )
    if make is tnl.PerplexityMeter:
        assert expected == pytest.approx(cross_entropy(scores, target).exp().item())


@pytest.mark.parametrize("make", FOUR_CLASSES)
def test_an_axis_is_never_guessed(make):
    scores, target = torch.randn(3, 4, 4, 4), torch.randint(4, (3, 4, 4))
    with pytest.raises(ValueError, match="class_dim=1 or class_dim=-1"):
        make().add(scores, target)
    expected = feed(make(), (scores.reshape(-1, 4), target.ravel())).value()
    assert_same(feed(make(class_dim=-1), (scores, target)).value(), expected, 1e-6)
