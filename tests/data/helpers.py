import os
import random

import numpy as np
import psutil
import torch

import tn_lightning as tnl


def numbered(size=10):
    """Sample i has the id i."""
    ids = torch.arange(size)
    return tnl.TensorDataset({"id": ids, "input": torch.stack([ids, -ids], 1).float(), "target": ids % 3})


def ids(samples):
    return [int(sample["id"]) for sample in samples]


def assert_same(actual, expected):
    """Equal in structure, type and value."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list if isinstance(expected, list) else tuple)
        assert len(actual) == len(expected)
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        assert type(actual) is type(expected)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert type(actual) is type(expected)
        assert actual == expected


DRAWS = {
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
    "numpy": lambda: np.random.rand(),
    "numpy-normal": lambda: np.random.randn(),
    "python": lambda: random.random(),
    "python-normal": lambda: random.gauss(0, 1),
}


def seed_globals(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def global_state():
    _, key, *rest = np.random.get_state()
    return torch.get_rng_state().tolist(), key.tolist(), rest, random.getstate()


def workers():
    """This process's descendants, apart from multiprocessing's own resource tracker and fork server."""

    def is_helper(child):
        line = "" if child.status() == psutil.STATUS_ZOMBIE else " ".join(child.cmdline())
        return child.ppid() == os.getpid() and ("resource_tracker" in line or "forkserver" in line)

    return {child.pid for child in psutil.Process().children(recursive=True) if not is_helper(child)}
