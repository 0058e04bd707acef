"""Known values, awkward scores, and the paths that only large inputs take."""

import math
import pickle

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import tn_lightning as tnl
from tests.meters import references as plain
from tests.meters.cases import CASES, assert_same, classes, feed

NAN, INF = math.nan, math.inf


def after(meter, *batches):
    for batch in batches:
        meter.add(*batch)
    return meter.value()


def test_a_weight_counts_like_copies():
    assert after(tnl.AverageValueMeter(), (6, 3), (2,)) == (5, 2)
    assert after(tnl.AverageValueMeter(), ([6, 6], 1.5), (np.float32(2), torch.tensor(1))) == (5, 2)


def test_the_deviation_survives_a_large_mean(place):
    values = torch.tensor([1e9 + 1, 1e9 + 2, 1e9 + 3], dtype=torch.float64, device=place)
    for meter in (tnl.AverageValueMeter(), tnl.MovingAverageValueMeter(3)):
        assert after(meter, *((value,) for value in values)) == (1e9 + 2, 1)
    mean, deviation = feed(tnl.AverageValueMeter(), [values.repeat(200)], 1).value()
    assert (mean, deviation) == pytest.approx((1e9 + 2, math.sqrt(400 / 599)), rel=1e-9)


def test_the_deviation_of_one_value():
    assert_same(after(tnl.AverageValueMeter(), (4,)), (4.0, NAN))
    assert after(tnl.MovingAverageValueMeter(5), (4,)) == (4, 0)


def test_a_loss_of_weight_zero_is_left_out_and_any_other_is_not(place):
    nan, zero = torch.tensor(NAN, device=place), torch.tensor(0, device=place)
    assert after(tnl.AverageValueMeter(), (nan, zero), (1,), (nan, 0), (3,))[0] == 2
    assert math.isnan(after(tnl.AverageValueMeter(), (1,), (nan,))[0])
    assert after(tnl.AverageValueMeter(), (1,), (INF,), (1,))[0] == INF


def test_a_window_forgets_an_outlier():
    meter = tnl.MovingAverageValueMeter(2)
    assert after(meter, (1e30,), (NAN, 7), ([1, 2, 3],), (5, 100)) == (4, math.sqrt(2))


def test_three_hundred_ones_in_bfloat16():
    meter = tnl.AverageValueMeter().to(torch.bfloat16)
    assert feed(meter, [torch.tensor([1] * 300 + [302], dtype=torch.bfloat16)], 1).value()[0] == 2


def test_one_row():
    for output, target in (([0.1, 0.7, 0.2], 1), ([0.1, 0.7, 0.2], [1]), ([[0.1, 0.7, 0.2]], 1)):
        assert after(tnl.ClassErrorMeter(), (output, target)) == {1: 0}
        assert after(tnl.ConfusionMeter(3), (output, target)).tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert after(tnl.ConfusionMeter(3), ([0.1, 0.7, 0.2], [0, 1, 0]))[1, 1] == 1
    assert after(tnl.MSEMeter(), (1, 4), ([], [])) == 9
    assert after(tnl.ClassErrorMeter(), ([], []), ([0, 1], 0)) == {1: 100}


def test_one_hot_targets_and_predicted_classes(place):
    output, target = (each.to(place) for each in CASES["top-1"].inputs())
    hot = torch.nn.functional.one_hot(target, 6)
    for make in (tnl.ClassErrorMeter, lambda: tnl.ConfusionMeter(6)):
        assert_same(after(make(), (output, hot)), after(make(), (output, target)))
    expected = sk.confusion_matrix(target.cpu(), output.argmax(1).cpu())
    assert_same(feed(tnl.ConfusionMeter(6), [output.argmax(1), target], 6).value(), expected)


def test_one_figure_by_its_key():
    meter = feed(
        tnl.ClassErrorMeter(topk=np.array([2, 1])),
        [torch.eye(3) + 0.1 * torch.arange(3), torch.tensor([0, 2, 0])],
    )
    assert (meter.value(1), meter.value(2)) == pytest.approx((200 / 3, 100 / 3))
    assert {key: float(figure) for key, figure in meter.compute().items()} == {
        "error@1": meter.value(1),
        "error@2": meter.value(2),
    }
    assert (meter.higher_is_better, tnl.ClassErrorMeter(accuracy=True).higher_is_better) == (False, True)


@pytest.mark.parametrize("score", [0.5, NAN, -INF, INF])
@pytest.mark.parametrize("label", [0, 2])
def test_equal_or_nan_outputs_are_never_perfect(score, label, place):
    output = torch.full((4, 3), score, device=place)
    target = torch.full((4,), label, device=place)
    hot = torch.nn.functional.one_hot(target, 3)
    assert after(tnl.ClassErrorMeter([1, 2]), (output, target)) == {1: 100, 2: 100}
    assert after(tnl.ConfusionMeter(3), (output, target)).trace() == 0
    assert after(tnl.MultiLabelConfusionMeter(3), (output, hot)).trace() == 0
    assert after(tnl.PrecisionAtKMeter([1, 2]), (output, hot)) == {1: 0, 2: 0}
    assert after(tnl.NDCGMeter(), (output, hot))[1] <= 1 / 3
    for bins in (None, 4):
        assert after(tnl.AUCMeter(bins=bins, logits=True), (output, hot))[0] == (
            0 if math.isnan(score) else 0.5
        )
        assert after(
            tnl.mAPMeter(bins=bins, logits=True), (output.flatten(), hot.flatten())
        ) == pytest.approx(1 / 3)
    assert after(tnl.PrecisionMeter(logits=True), (output, hot))[0.5] < 34
    assert not after(tnl.PerplexityMeter(), (output, target)) < 2.99


def test_a_nan_counts_against_the_target(place):
    output = torch.tensor([[NAN, 0, 0.5], [0.9, NAN, 0.5]], device=place)
    target = torch.tensor([0, 0], device=place)
    assert after(tnl.ClassErrorMeter([1, 2, 3]), (output, target)) == {1: 100, 2: 50, 3: 50}
    assert after(tnl.ConfusionMeter(3), (output, target))[0].tolist() == [0, 1, 1]
    hot = torch.nn.functional.one_hot(target, 3)
    assert after(tnl.RecallMeter([0, 0.7]), (output, hot)) == {0: 50, 0.7: 50}
    assert after(tnl.PrecisionMeter([0.7]), (output, hot)) == {0.7: 50}


def test_a_score_at_the_threshold_is_positive_in_any_precision(place):
    for dtype in (torch.float32, torch.float64):
        assert after(tnl.RecallMeter([0.7]), (torch.tensor([0.7], dtype=dtype, device=place), [1])) == {
            0.7: 100
        }
    below = torch.tensor([0.7], dtype=torch.bfloat16, device=place)  # 0.699
    assert after(tnl.RecallMeter([0.7]), (below, [1])) == {0.7: 0}


def test_no_prediction_or_no_target_gives_zero():
    assert after(tnl.PrecisionMeter(), ([0.1], [1])) == after(tnl.RecallMeter(), ([0.9], [0])) == {0.5: 0}


def test_missed_labels_spread_over_wrong_predictions():
    matrix = after(
        tnl.MultiLabelConfusionMeter(5, normalized=False), ([0.9, 0.1, 0.2, 0.8, 0.7], [1, 1, 1, 0, 0])
    )
    assert matrix[:3].tolist() == [[1, 0, 0, 0, 0], [0, 0, 0, 0.5, 0.5], [0, 0, 0, 0.5, 0.5]]


def test_the_two_discounts():
    batch = [3, 2, 1], [0, 1, 0]
    assert after(tnl.NDCGMeter(2), batch)[2] == pytest.approx(1 / math.log2(3))
    assert after(tnl.NDCGMeter(2, discount="torchnet"), batch) == {2: 1}


def test_perplexity_weighs_positions_and_gives_bits():
    meter = tnl.PerplexityMeter()
    sure = torch.tensor([[0, -INF, -INF, -INF]] * 3)
    assert after(
        meter, (sure, [0, 0, 0]), (torch.zeros(1, 4), [2]), (sure * NAN, [-100] * 3)
    ) == pytest.approx(2**0.5)
    assert meter.bits_per_symbol() == pytest.approx(0.5)
    assert after(tnl.PerplexityMeter(), ([0, 2000], 0)) == INF


def test_squared_error_does_not_wrap_or_overflow(place):
    for output, target, dtype in (
        (0, 200, torch.uint8),
        (60_000, 0, torch.float16),
        (2**70, 0, torch.float32),
    ):
        pair = [torch.tensor([value], dtype=dtype, device=place) for value in (float(output), target)]
        assert after(tnl.MSEMeter(), pair) == (output - target) ** 2
    assert math.isnan(after(tnl.MSEMeter(), ([INF], [INF])))


def test_small_integer_targets_do_not_wrap(place):
    output, target = torch.eye(200, device=place), torch.arange(200, dtype=torch.uint8, device=place)
    assert after(tnl.ConfusionMeter(200), (output, target)).trace() == 200  # As a byte, -100 is 156.


def test_the_step_that_is_logged_is_the_last_batch(place):
    meter = tnl.ClassErrorMeter().to(place)
    for label in (0, 0, 0, 1):
        meter.add(torch.tensor([[1.0, 0.0]], device=place), torch.tensor([label], device=place))
    assert meter.value(1) == 25
    assert meter.to(place)._forward_cache == 100


def test_meters_that_agree_at_first_stay_apart_in_a_collection():
    collection = torchmetrics.MetricCollection({"one": tnl.ClassErrorMeter(1), "two": tnl.ClassErrorMeter(2)})
    for target in (0, 1):
        collection.update(torch.tensor([[3.0, 2, 1]]), torch.tensor([target]))
    assert collection.compute() == {"one": 50, "two": 0}


@pytest.mark.parametrize("width", [2, 20, 100, 3000])
def test_large_batches_of_classes(width, place):
    n = 700_000 // width
    output, target = classes(n, torch.Generator().manual_seed(1), width)
    output[-3:, 0] = NAN
    scores, labels = output.numpy(), target.numpy()
    own = scores[np.arange(n), labels]
    rank = width - (scores < own[:, None]).sum(1)
    given = output.to(place), target.to(place)
    assert after(tnl.ClassErrorMeter(), given)[1] == pytest.approx(100 * (rank > 1).mean(), abs=1e-9)
    rivals = np.where(np.arange(width) == labels[:, None], -np.inf, scores).argmax(1)
    expected = np.bincount(labels * width + np.where(rank == 1, labels, rivals), minlength=width**2)
    assert np.array_equal(after(tnl.ConfusionMeter(width), given).numpy().ravel(), expected)


def test_large_batches_of_floats(place):
    output, other, target = torch.randn(1100, 1000), torch.randn(1100, 1000), torch.randint(1000, (1100,))
    expected = torch.nn.functional.cross_entropy(output.double(), target).exp().item()
    assert after(tnl.PerplexityMeter(), (output.to(place), target.to(place))) == pytest.approx(
        expected, rel=1e-6
    )
    expected = (output.double() - other).square().mean().item()
    assert after(tnl.MSEMeter(), (output.to(place), other.to(place))) == pytest.approx(expected, rel=1e-9)
    expected = output.double().mean().item(), output.double().std().item()
    assert after(tnl.AverageValueMeter(), (output.to(place),)) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("decimals", [5, 1, -1])
def test_long_rankings(decimals, place):
    output, target = torch.randn(4, 2000).round(decimals=decimals), torch.rand(4, 2000) < 0.3
    given = output.to(place), target.to(place)
    expected = {k: plain.precision_at(output.numpy(), target.numpy(), k) for k in (3, 10)}
    assert after(tnl.PrecisionAtKMeter([3, 10]), given) == pytest.approx(expected)
    halves = zip(*(tensor.chunk(2, 1) for tensor in given), strict=True)
    assert after(tnl.PrecisionAtKMeter([3, 10], online=True), *halves) == pytest.approx(expected)
    assert after(tnl.NDCGMeter(10), given)[10] == pytest.approx(sk.ndcg_score(target, output, k=10))


def test_the_tail_of_a_long_ranking_is_checked_too():
    output, target = torch.arange(100.0, 0, -1), torch.ones(100)
    output[50:] = NAN
    assert after(tnl.PrecisionAtKMeter(1), (output, target)) == {1: 100}
    target[-1] = 7
    with pytest.raises(ValueError, match="target is 7"):
        tnl.PrecisionAtKMeter(1).add(output.nan_to_num(), target)


def test_many_samples_in_one_column():
    ones = np.ones((70_000, 2))
    assert (
        after(tnl.RecallMeter(per_class=True), (ones, ones), (0 * ones[:10_000], ones[:10_000]))[0.5][0]
        == 87.5
    )


SCORES = st.sampled_from([-INF, -1.0, -0.0, 0.0, 0.5, 1.0, INF])


@given(st.lists(st.lists(st.tuples(SCORES, st.booleans()), min_size=4, max_size=4), min_size=1, max_size=6))
def test_any_ties_follow_the_plain_rules(rows):
    output, hot = np.array(rows)[..., 0], np.array(rows)[..., 1] == 1
    target = hot.argmax(1)
    for k in (1, 2, 4):
        assert after(tnl.ClassErrorMeter(k), (output, target))[k] == pytest.approx(
            plain.class_error(output, target, k)
        )
    expected = sk.confusion_matrix(target, plain.predictions(output, target), labels=range(4))
    assert_same(after(tnl.ConfusionMeter(4), (output, target)), expected)
    expected = plain.multi_label_confusion(output, hot, False)
    assert_same(after(tnl.MultiLabelConfusionMeter(4, False), (output, hot)), expected, 1e-12)
    assert after(tnl.NDCGMeter(3), (output, hot))[3] == pytest.approx(
        sk.ndcg_score(hot, output.clip(-9, 9), k=3)
    )


@pytest.mark.parametrize(
    "name",
    [name for name, case in CASES.items() if "binned" in name or name[:3] not in ("auc", "ap", "ap ", "map")],
)
def test_counting_takes_constant_memory(name):
    case = CASES[name]
    meter, batch = case.make(), [tensor[:2] for tensor in case.inputs()]
    sizes = []
    for _ in range(2):
        for _ in range(512):
            meter.add(*batch)
        sizes.append(len(pickle.dumps(meter)))
    assert sizes[1] < sizes[0] + 300


def test_a_figure_is_found_by_keyword_and_through_rounding():
    error = tnl.ClassErrorMeter(topk=[1, 2])
    error.add([0.5, 0.3, 0.2], 1)
    assert (error.value(k=1), error.value(k=2)) == (100, 0)
    for thresholds in ([0.1, 0.3], torch.tensor([0.1, 0.3]), np.arange(0.1, 0.5, 0.1)):
        meter = tnl.PrecisionMeter(thresholds)
        meter.add([0.15, 0.9], [0, 1])
        assert (meter.value(0.1), meter.value(k=0.3), meter.value(threshold=0.3)) == (50, 100, 100)
        with pytest.raises(ValueError, match="no result for"):
            meter.value(0.31)


def test_a_wide_window_over_arrays_of_any_length_stays_exact_and_bounded(place):
    meter, seen = tnl.MovingAverageValueMeter(100), []
    for length in torch.randint(12, (400,)).tolist():
        seen.append(torch.rand(length, dtype=torch.float64))
        meter.add(seen[-1].to(place))
        assert meter.recent.untyped_storage().nbytes() < 1000
    last = torch.cat(seen)[-100:]
    assert meter.value() == pytest.approx((last.mean().item(), last.std().item()))
