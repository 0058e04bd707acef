"""Fixtures for the tests and for the examples in docstrings."""

import pytest
import torch

collect_ignore = ["benchmark.py"]


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("scratch"))
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_published_sets(monkeypatch):
    """A test that asks for a published set gets an error, or the stand-in that it has put here."""
    monkeypatch.setattr("tnl_vision.mnist.PUBLISHED", {})
