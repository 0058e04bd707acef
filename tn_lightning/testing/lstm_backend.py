"""The contract check under the name that authors of LSTM backends know."""

from .backends import check_backend as check_lstm_backend

__all__ = ["check_lstm_backend"]
