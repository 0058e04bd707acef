"""Every meter, with data full of ties and an independent reference for its value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from sklearn import metrics as sk

import tn_lightning as tnl
from tests.meters import references as plain

NAN = math.nan


class MAEMeter(tnl.Meter):
    """A meter as a plugin would write it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.add_state("total", 0.0, "sum")
        self.add_state("count", 0, "sum")

    def update(self, output, target):
        self.total += (output - target).abs().sum()
        self.count += target.numel()

    def compute(self):
        return self.total / self.count


class Spread(tnl.Meter):
    def __init__(self):
        super().__init__()
        self.add_state("low", math.inf, "min")
        self.add_state("high", torch.full((2,), -math.inf), lambda stacked: stacked.amax(0))
        self.add_state("rows", [], "cat")

    def update(self, output, note=None):
        self.rows.append(output)
        self.low, self.high = torch.minimum(self.low, output.min()), torch.maximum(self.high, output.amax(0))
        if note == "fail":
            raise KeyError(note)

    def compute(self):
        return {
            "low": self.low,
            "high": self.high,
            "rows": sum(map(len, self.rows)),
            "first": self.rows[0][0, 0],
        }


class Latest(tnl.Meter):
    """States that batches cannot be merged by, declared as for any torchmetrics Metric."""

    def __init__(self):
        super().__init__()
        self.add_state("each", torch.tensor(0.0))
        self.add_state("mean", default=torch.tensor(0.0), dist_reduce_fx="mean", persistent=False)

    def update(self, value):
        self.each = self.each / 2 + value
        self.mean += value

    def compute(self):
        return {"each": self.each, "mean": self.mean}


@dataclass
class Case:
    make: Callable
    data: Callable
    reference: Callable
    empty: object
    tolerance: float = 1e-12
    leading_axes: bool = True
    order_free: bool = True

    def inputs(self, n=48, seed=0):
        return self.data(n, torch.Generator().manual_seed(seed))

    def expected(self, inputs):
        return self.reference(*((x.double() if x.is_floating_point() else x).numpy() for x in inputs))


# Multiples of 1/16 are exact in every precision, and tie often.
def grid(shape, generator, low=-2, high=2):
    return torch.randint(16 * low, 16 * high + 1, shape, generator=generator) / 16


def classes(n, g, width=6, ignored=None):
    target = torch.randint(width, (n,), generator=g)
    scores = (grid((n, width), g) + 2 * torch.nn.functional.one_hot(target, width)).round()
    if ignored is not None:
        target[1::3] = ignored
    return scores, target


def labels(n, g, shape=(5,), low=0, high=1, share=0.35, weighted=False, ignored=None):
    target = (torch.rand((n, *shape), generator=g) < share).long()
    if ignored is not None:
        target[torch.rand(target.shape, generator=g) < 0.2] = ignored
    inputs = grid((n, *shape), g, low, high), target
    return (*inputs, grid((n,), g, 0, 2)) if weighted else inputs


def graded(n, g, width=7):
    return grid((n, width), g), (torch.randint(-4, 4, (n, width), generator=g)).clamp(min=0) / 2


def pairs(n, g):
    return grid((n, 3), g), grid((n, 3), g)


def scored(reference, ignored):
    return lambda output, target: reference(output[target != ignored], target[target != ignored])


def errors(*topk):
    return lambda output, target: {k: plain.class_error(output, target, k) for k in topk}


def confusion(k, normalize=None):
    return lambda output, target: sk.confusion_matrix(
        target, plain.predictions(output, target), labels=range(k), normalize=normalize
    )


def roc(output, target, weight=None):
    fpr, tpr, _ = sk.roc_curve(target, output, sample_weight=weight, drop_intermediate=False)
    return sk.roc_auc_score(target, output, sample_weight=weight), tpr, fpr


def precisions(output, target, weight=None):
    weight = np.ones(len(output)) if weight is None else weight
    return np.array(
        [
            sk.average_precision_score(t[t >= 0], o[t >= 0], sample_weight=weight[t >= 0])
            if (t == 1).any()
            else 0.0
            for o, t in zip(output.T, target.T, strict=True)
        ]
    )


def at_thresholds(score, thresholds, average, squash=lambda x: x):
    def reference(output, target):
        return {
            t: 100 * score(target, squash(output) >= t, average=average, zero_division=0) for t in thresholds
        }

    return reference


def at_k(reference, *topk):
    return lambda output, target: {k: reference(output, target, k) for k in topk}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def binned(reference, bins, squash=lambda x: x):
    return lambda output, *rest: reference(np.minimum(np.floor(squash(output) * bins), bins - 1), *rest)


NO_CURVE = NAN, np.full(1, NAN), np.full(1, NAN)
single = partial(labels, shape=())
logits = partial(labels, low=-3, high=3)

CASES = {
    "average": Case(
        tnl.AverageValueMeter,
        lambda n, g: (grid((n,), g), torch.randint(4, (n,), generator=g)),
        plain.moments,
        (NAN, NAN),
    ),
    "average unweighted": Case(
        tnl.AverageValueMeter, lambda n, g: (grid((n,), g),), partial(plain.moments, repeats=1), (NAN, NAN)
    ),
    "moving average": Case(
        partial(tnl.MovingAverageValueMeter, 10),
        lambda n, g: (grid((n,), g),),
        lambda values: plain.moments(values[-10:], 1),
        (NAN, NAN),
        order_free=False,
    ),
    "top-1": Case(tnl.ClassErrorMeter, classes, errors(1), {1: NAN}),
    "top-k": Case(
        partial(tnl.ClassErrorMeter, [3, 1, 6]), classes, errors(1, 3, 6), {1: NAN, 3: NAN, 6: NAN}
    ),
    "top-k wide": Case(
        partial(tnl.ClassErrorMeter, [1, 50]), partial(classes, width=300), errors(1, 50), {1: NAN, 50: NAN}
    ),
    "accuracy ignoring a class": Case(
        partial(tnl.ClassErrorMeter, accuracy=True, ignore_index=0),
        classes,
        scored(lambda output, target: {1: 100 - plain.class_error(output, target, 1)}, 0),
        {1: NAN},
    ),
    "confusion": Case(partial(tnl.ConfusionMeter, 6), classes, confusion(6), np.zeros((6, 6), int)),
    "confusion normalized": Case(
        partial(tnl.ConfusionMeter, 6, normalized=True),
        partial(classes, ignored=-100),
        scored(confusion(6, "true"), -100),
        np.zeros((6, 6)),
    ),
    "multi-label confusion": Case(
        partial(tnl.MultiLabelConfusionMeter, 5),
        labels,
        partial(plain.multi_label_confusion, normalized=True),
        np.zeros((5, 5)),
    ),
    "multi-label confusion sparse": Case(
        partial(tnl.MultiLabelConfusionMeter, 100, normalized=False),
        partial(labels, shape=(100,), share=0.03),
        partial(plain.multi_label_confusion, normalized=False),
        np.zeros((100, 100)),
    ),
    "auc": Case(tnl.AUCMeter, partial(single, low=-1), roc, NO_CURVE),
    "auc weighted": Case(tnl.AUCMeter, partial(single, weighted=True), roc, NO_CURVE),
    "auc ignoring": Case(
        partial(tnl.AUCMeter, ignore_index=-1), partial(single, ignored=-1), scored(roc, -1), NO_CURVE
    ),
    "auc binned": Case(partial(tnl.AUCMeter, bins=8), single, binned(roc, 8), NO_CURVE),
    "ap": Case(tnl.APMeter, logits, precisions, np.zeros(0)),
    "ap weighted": Case(tnl.APMeter, partial(labels, weighted=True), precisions, np.zeros(0)),
    "ap binned": Case(
        partial(tnl.APMeter, bins=10, logits=True, ignore_index=-1),
        partial(logits, weighted=True, ignored=-1),
        binned(precisions, 10, sigmoid),
        np.zeros(0),
    ),
    "map": Case(tnl.mAPMeter, partial(labels, share=0.03), lambda *inputs: precisions(*inputs).mean(), 0.0),
    "precision": Case(
        tnl.PrecisionMeter, labels, at_thresholds(sk.precision_score, [0.5], "micro"), {0.5: 0.0}
    ),
    "precision per class": Case(
        partial(tnl.PrecisionMeter, [0, 0.25, 1], per_class=True, logits=True),
        logits,
        at_thresholds(sk.precision_score, [0, 0.25, 1], None, sigmoid),
        dict.fromkeys([0, 0.25, 1], np.zeros(0)),
    ),
    "precision ignoring": Case(
        partial(tnl.PrecisionMeter, ignore_index=-1),
        partial(labels, ignored=-1),
        scored(at_thresholds(sk.precision_score, [0.5], "binary"), -1),
        {0.5: 0.0},
    ),
    "recall": Case(
        partial(tnl.RecallMeter, [0.3, 0.5]),
        labels,
        at_thresholds(sk.recall_score, [0.3, 0.5], "micro"),
        {0.3: 0.0, 0.5: 0.0},
    ),
    "recall per class": Case(
        partial(tnl.RecallMeter, per_class=True),
        labels,
        at_thresholds(sk.recall_score, [0.5], None),
        {0.5: np.zeros(0)},
    ),
    "precision at k": Case(
        partial(tnl.PrecisionAtKMeter, [1, 3, 8]),
        labels,
        at_k(plain.precision_at, 1, 3, 8),
        dict.fromkeys([1, 3, 8], NAN),
    ),
    "precision at k online": Case(
        partial(tnl.PrecisionAtKMeter, [2, 10], dim=0, online=True),
        labels,
        lambda output, target: at_k(plain.precision_at, 2, 10)(output.T, target.T),
        {2: NAN, 10: NAN},
        leading_axes=False,
    ),
    "ndcg": Case(
        partial(tnl.NDCGMeter, [1, 3, 9]),
        graded,
        at_k(lambda output, target, k: sk.ndcg_score(target, output, k=k), 1, 3, 9),
        dict.fromkeys([1, 3, 9], NAN),
    ),
    "ndcg torchnet": Case(
        partial(tnl.NDCGMeter, [4], discount="torchnet"), graded, at_k(plain.torchnet_ndcg, 4), {4: NAN}
    ),
    "mse": Case(tnl.MSEMeter, pairs, sk.mean_squared_error, NAN),
    "rmse": Case(
        partial(tnl.MSEMeter, root=True),
        pairs,
        lambda output, target: sk.mean_squared_error(output, target) ** 0.5,
        NAN,
    ),
    "perplexity": Case(
        tnl.PerplexityMeter,
        partial(classes, ignored=-100),
        scored(plain.perplexity, -100),
        NAN,
        tolerance=1e-6,
    ),
    "bits": Case(
        partial(tnl.PerplexityMeter, bits=True),
        partial(classes, width=300),
        lambda output, target: math.log2(plain.perplexity(output, target)),
        NAN,
        tolerance=1e-6,
    ),
    "subclass": Case(MAEMeter, pairs, sk.mean_absolute_error, NAN),
}


def feed(meter, inputs, size=None):
    for batch in zip(*(tensor.split(size or len(tensor)) for tensor in inputs), strict=True):
        meter.add(*batch)
    return meter


def assert_same(actual, expected, tolerance=0.0):
    """Check a value's form and its figures."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = tuple(actual.values()), tuple(expected.values())
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, tolerance)
        return
    if isinstance(expected, np.ndarray | torch.Tensor):
        expected = torch.as_tensor(expected).cpu()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = actual.cpu().numpy(), expected.numpy()
    else:
        assert type(actual) is float
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
