"""The LSTM and the names that an LSTM backend needs. They are defined in `layers`."""

from . import layers
from .layers import LSTM, LSTMCall, LSTMResult
from .layers import Backend as LSTMBackend
from .layers import RNNWeights as LSTMWeights

__all__ = ["LSTM", "LSTMBackend", "LSTMCall", "LSTMResult", "LSTMWeights", "TorchBackend"]


class TorchBackend(layers.TorchBackend):
    """The "torch" backend as a base for an LSTM backend, whose methods then meet no other kind of call."""

    calls = LSTMBackend.calls
    takes_device_reset = False
