"""Torchnet's meters, each a torchmetrics `Metric` with `add`, `value` and `reset`."""

from .areas import APMeter, AUCMeter, mAPMeter
from .average import AverageValueMeter, MovingAverageValueMeter
from .base import Meter
from .class_error import ClassErrorMeter
from .confusion import ConfusionMeter, MultiLabelConfusionMeter
from .mse import MSEMeter
from .perplexity import PerplexityMeter
from .ranking import NDCGMeter, PrecisionAtKMeter
from .thresholds import PrecisionMeter, RecallMeter
from .timer import TimeMeter

__all__ = [
    "APMeter",
    "AUCMeter",
    "AverageValueMeter",
    "ClassErrorMeter",
    "ConfusionMeter",
    "MSEMeter",
    "Meter",
    "MovingAverageValueMeter",
    "MultiLabelConfusionMeter",
    "NDCGMeter",
    "PerplexityMeter",
    "PrecisionAtKMeter",
    "PrecisionMeter",
    "RecallMeter",
    "TimeMeter",
    "mAPMeter",
]
