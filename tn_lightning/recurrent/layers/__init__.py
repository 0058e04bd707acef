"""Layers that carry a state and can reset a lane at any step, and the contract of their backends."""

from .backend import Backend
from .calls import GRUCall, GRUResult, LSTMCall, LSTMResult, RNNCall, RNNWeights, ScanCall
from .container import Recurrent
from .conv import CausalConv
from .gru import GRU
from .lstm import LSTM
from .scan import MinGRU, scan
from .torch_backend import TorchBackend

__all__ = [
    "GRU",
    "LSTM",
    "Backend",
    "CausalConv",
    "GRUCall",
    "GRUResult",
    "LSTMCall",
    "LSTMResult",
    "MinGRU",
    "RNNCall",
    "RNNWeights",
    "Recurrent",
    "ScanCall",
    "TorchBackend",
    "scan",
]
