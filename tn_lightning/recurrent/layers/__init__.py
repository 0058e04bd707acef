"""Layers that carry a state and can reset a lane at any step, and the contract of their backends."""

from .backend import Backend
from .calls import GRUCall, GRUResult, LSTMCall, LSTMResult, RNNWeights, ScanCall
from .gru import GRU
from .lstm import LSTM
from .scan import MinGRU, scan
from .torch_backend import TorchBackend

__all__ = [
    "GRU",
    "LSTM",
    "Backend",
    "GRUCall",
    "GRUResult",
    "LSTMCall",
    "LSTMResult",
    "MinGRU",
    "RNNWeights",
    "ScanCall",
    "TorchBackend",
    "scan",
]
