"""Metrics that are not meters, with every kind of state."""

import torch
import torchmetrics as tm
from torchmetrics import wrappers

import tn_lightning as tnl

FOREIGN = {
    "sums": tm.MeanSquaredError,
    "integer lists": lambda: tm.classification.MultilabelAUROC(2),
    "unreduced moments": lambda: tm.PearsonCorrCoef(num_outputs=2),
    "unreduced deviation": lambda: tm.NormalizedRootMeanSquaredError("std", num_outputs=2),
    "unreduced range": lambda: tm.NormalizedRootMeanSquaredError("range", num_outputs=2),
    "children": lambda: wrappers.MultioutputWrapper(tm.R2Score(), 2),
    "a meter inside": lambda: wrappers.ClasswiseWrapper(tnl.APMeter()),
    "classwise": lambda: wrappers.ClasswiseWrapper(tm.classification.MultilabelAccuracy(2, average=None)),
    "transformed": lambda: wrappers.BinaryTargetTransformer(tm.classification.MultilabelAUROC(2)),
    "a window of sums": lambda: wrappers.Running(tm.classification.BinaryStatScores(), window=9),
    "a window of a meter": lambda: wrappers.Running(tnl.APMeter(), window=9),
    "arithmetic": lambda: tm.MeanAbsoluteError() + tnl.MSEMeter(),
    "collection": lambda: tm.MetricCollection(
        [tm.classification.MultilabelPrecision(2), tm.classification.MultilabelRecall(2), tnl.mAPMeter()]
    ),
}


def batches():
    generator = torch.Generator().manual_seed(0)
    return [
        (torch.rand(n, 2, generator=generator), (torch.rand(n, 2, generator=generator) < 0.5).long())
        for n in (12, 7, 9, 10)
    ]


def run(metric, data):
    for output, target in data:
        regression = isinstance(metric, tm.PearsonCorrCoef | tm.NormalizedRootMeanSquaredError)
        metric.update(output, target.float() if regression else target)
    return metric
