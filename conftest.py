"""Fixtures for the tests and for the examples in docstrings."""

import gc

import pytest
import torch

import tn_lightning


def pytest_collection_finish():
    gc.freeze()  # Walking torch's and Lightning's objects again and again would take a tenth of the time.


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _names_of_examples(doctest_namespace):
    doctest_namespace.update(tnl=tn_lightning, torch=torch, nn=torch.nn)
