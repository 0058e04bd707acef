"""What is compiled, and Numba's disk cache in every state."""

import importlib
import sys

import numba
import pytest
import torch
from tnl_fused_lstm.cpu import layer
from tnl_fused_lstm.cpu.kernels import compiler

import tn_lightning as tnl


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Return a function that builds a small kernel, checks it, and tells whether the cache had it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator", raising=False)
    source = tmp_path / "doubling.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)

    def build():
        function = importlib.import_module("doubling").double
        compiled = compiler.cached(numba.cfunc, function, "int64(int64)")
        assert compiled.ctypes(21) == 42
        return compiled.cache_hits == 1

    yield build
    del sys.modules["doubling"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc", "sha256"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:20], lambda data: data.swapcase()])
def test_a_damaged_cache_costs_one_compilation(tmp_path, build, suffix, damage):
    assert [build(), build()] == [False, True]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [build(), build()] == [False, True]


def test_a_change_in_any_source_is_noticed(build, monkeypatch):
    build()
    monkeypatch.setattr(compiler, "_SOURCES", b"edited")
    assert [build(), build()] == [False, True]


def test_a_cache_without_a_folder_costs_a_compilation(tmp_path, build):
    (tmp_path / "cache").touch()
    assert [build(), build()] == [False, False]


def test_a_cache_whose_file_cannot_be_replaced_costs_a_compilation(tmp_path, build):
    build()
    (path,) = tmp_path.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert not build()


def test_inference_asks_for_no_other_kernel(monkeypatch):
    asked, kernels = set(), layer._kernels
    monkeypatch.setattr(layer, "_kernels", lambda *key: asked.add(key) or kernels(*key))
    with torch.no_grad():
        tnl.LSTM(3, 4, backend="fused")(torch.ones(5, 3))
    assert asked == {(layer.lstm, False, False)}
