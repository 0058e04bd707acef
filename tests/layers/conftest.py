import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _full_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        yield
