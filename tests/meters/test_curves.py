"""AUC and average precision: known values, curves and bins."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import tn_lightning as tnl
from tests.meters.cases import CASES, feed


def test_auc_counts_ties_half_in_any_order():
    for samples in itertools.permutations([(0.2, 0), (0.5, 0), (0.5, 1), (0.8, 1)]):
        meter = tnl.AUCMeter()
        meter.add(*zip(*samples, strict=True))
        assert meter.value()[0] == 0.875


def test_auc_never_guesses_that_scores_are_logits():
    meter = tnl.AUCMeter()
    meter.add(0.9, 0)
    assert math.isnan(meter.value()[0])
    meter.add(2.0, 1)
    assert meter.value()[0] == 1


def test_scores_keep_their_precision():
    meter = tnl.AUCMeter()
    meter.add(torch.tensor([1.0]), [0])
    meter.add([1 + 1e-12], [1])
    assert meter.value()[0] == 1


def test_ap_of_a_tie():
    for target in ([1, 0], [0, 1]):
        meter = tnl.APMeter()
        meter.add([0.5, 0.5], target)
        assert meter.value().tolist() == [0.5]


def test_batches_with_and_without_weights_mix():
    output, target, weight = CASES["ap weighted"].inputs()
    meter = tnl.APMeter()
    meter.add(output[:10], target[:10])
    meter.add(output[10:20], target[10:20], 2)
    meter.add(output[20:], target[20:], weight=weight[20:])
    weight[:10], weight[10:20] = 1, 2
    np.testing.assert_allclose(meter.value(), CASES["ap weighted"].expected((output, target, weight)))


def test_many_scores(place):
    output, target = torch.randn(100_000, 4), torch.rand(100_000, 4) < 0.5
    given = output.to(place), target.to(place)
    assert feed(tnl.AUCMeter(), given).value()[0] == pytest.approx(
        sk.roc_auc_score(target.ravel(), output.ravel()), abs=1e-12
    )
    expected = sk.average_precision_score(target, output.double(), average=None)
    np.testing.assert_allclose(feed(tnl.APMeter(), given, 30_000).value(), expected, rtol=1e-12)


def test_a_score_takes_five_bytes_however_it_comes():
    meter = feed(tnl.AUCMeter(), [torch.rand(20_000), torch.randint(2, (20_000,))], 1)
    assert len(pickle.dumps(meter)) < 6.5 * 20_000


def test_curves_are_scikit_learns(place):
    output, target = CASES["ap"].inputs()
    meter = feed(tnl.APMeter(), [output.to(place), target.to(place)], 5)
    for scores, labels, roc, pr in zip(
        output.T, target.T, meter.roc_curves(), meter.pr_curves(), strict=True
    ):
        np.testing.assert_allclose(torch.stack(roc), sk.roc_curve(labels, scores, drop_intermediate=False))
        precision, recall, thresholds = sk.precision_recall_curve(labels, scores)
        np.testing.assert_allclose(
            torch.stack(pr), [precision[::-1], recall[::-1], [math.inf, *thresholds[::-1]]]
        )


@pytest.mark.parametrize("name", ["ap", "ap weighted", "map", "auc", "auc weighted", "auc binned"])
def test_counts_at_even_thresholds(name, place):
    output, target, *weight = inputs = CASES[name].inputs()
    meter = CASES[name].make()
    assert meter.pr_counts().tp.shape == (0, 127)
    counts = feed(meter, [each.to(place) for each in inputs]).pr_counts(9)
    output, target = output.reshape(48, -1, 1), target.reshape(48, -1, 1) == 1
    if "binned" in name:
        output = (output * 8).floor().clamp(max=7) / 8
    above = output >= (
        torch.linspace(0, 1, 9) if output.min() >= 0 else torch.linspace(output.min(), output.max(), 9)
    )
    weight = weight[0].reshape(48, 1, 1) if weight else 1
    for ours, mask in zip(
        counts, (above & target, above & ~target, ~above & ~target, ~above & target), strict=True
    ):
        np.testing.assert_array_equal(ours, (mask * weight).sum(0))


@given(
    st.lists(st.tuples(st.floats(0, 1), st.booleans(), st.floats(0.1, 3)), max_size=30), st.integers(1, 12)
)
def test_bins_keep_within_their_bound(samples, bins):
    batch = list(zip((0.3, True, 1), (0.6, False, 1), *samples, strict=True))
    for make in (tnl.AUCMeter, tnl.mAPMeter):
        exact, binned = make(), make(bins=bins)
        exact.add(*batch), binned.add(*batch)
        assert abs(exact.compute() - binned.compute()) <= binned.error_bound() + 1e-12
        assert exact.error_bound() == 0


def test_the_bound_is_small_for_spread_scores():
    scores = torch.rand(50_000, 2)
    batch = scores, torch.rand(50_000, 2) < scores
    assert 0 < feed(tnl.AUCMeter(bins=1000), batch).error_bound() < 1 / 2000
    assert feed(tnl.APMeter(bins=1000), batch).error_bound().max() < 1 / 1000
