import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def lstm_under_autocast(monkeypatch):
    """Let torch's own LSTM run under a CPU's autocast, where oneDNN has no bfloat16 for this processor."""
    try:
        with torch.autocast("cpu"), torch.random.fork_rng([]):
            torch.nn.LSTM(1, 1)(torch.ones(1, 1, 1))
    except RuntimeError:
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
