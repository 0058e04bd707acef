import numpy as np
import pandas as pd
import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sales():
    """Make a frame of daily series with a weekly pattern and noise."""

    def make(series=3, days=70, seed=0):
        random = np.random.default_rng(seed)
        pattern = random.normal(0, 10, (series, 7))[:, np.arange(days) % 7]
        return pd.DataFrame(
            {
                "store": np.repeat([f"s{number}" for number in range(series)], days),
                "date": np.tile(pd.date_range("2024-01-01", periods=days), series),
                "sales": (100 + pattern + random.normal(0, 2, pattern.shape)).round(2).ravel(),
            }
        )

    return make
