"""Finding backends, and the contract check that their authors get."""

import dataclasses
import sys

import pytest
import torch

import tn_lightning as tnl
from tn_lightning import registry
from tn_lightning.recurrent.layers import GRUCall, ScanCall, selection
from tn_lightning.recurrent.lstm import TorchBackend
from tn_lightning.testing.lstm_backend import check_lstm_backend

X = torch.zeros(5, 2, 3)
PLUGINS = """
from tn_lightning.recurrent import layers
from tn_lightning.recurrent.lstm import TorchBackend

class Dense(TorchBackend):
    priority = 1000
    def unsupported(self, call):
        return None if call.lengths is None else "it needs full lanes"

class Sluggish(TorchBackend):
    priority = 1500
    def is_slower(self, call):
        return True

class Others(layers.TorchBackend):
    priority, calls, seen = 500, (layers.GRUCall, layers.ScanCall), []
    def unsupported(self, call):
        return None if call.h.element_size() == 8 else "it needs float64"
    def run(self, call):
        self.seen.append(type(call))
        return super().run(call)

class Slow(TorchBackend):
    priority = -1

class Moody(TorchBackend):
    priority = 2000
    def unsupported(self, call):
        raise OSError("no driver")
"""
ENTRIES = """[tn_lightning.lstm_backends]
dense = trial_backends:Dense
sluggish = trial_backends:Sluggish
others = trial_backends:Others
slow = trial_backends:Slow
moody = trial_backends:Moody
missing = no_such_module:Backend
stranger = builtins:dict
"""


@pytest.fixture(autouse=True)
def _fresh_process():
    def forget():
        selection.named.cache_clear()
        selection.preferred.cache_clear()
        sys.modules.pop("trial_backends", None)

    forget()
    yield
    forget()


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "trial_backends.py").write_text(PLUGINS)
    info = tmp_path / "trial_backends-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: trial-backends\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRIES)
    monkeypatch.syspath_prepend(tmp_path)


def test_auto_takes_the_best_that_supports_the_call_and_reports_broken_plugins_once(plugins, caplog):
    lstm = tnl.LSTM(3, 4).double()
    for _ in range(2):
        lstm(X.double())
        assert lstm.last_backend == "dense"
        lstm(X.double(), lengths=[5, 1])
        assert lstm.last_backend == "torch"
    assert [caplog.text.count(f"{name!r} is broken") for name in ("missing", "moody", "stranger")] == [
        1,
        1,
        1,
    ]


def test_a_backend_asked_for_by_name_runs_or_gives_its_reason(plugins):
    lstm = tnl.LSTM(3, 4, backend="slow")
    lstm(X)
    assert lstm.last_backend == "slow"
    with pytest.raises(ValueError, match="'dense' cannot run this call: it needs full lanes"):
        tnl.LSTM(3, 4, backend="dense")(X, lengths=[5, 1])
    with pytest.raises(Exception, match="no_such_module"):
        tnl.LSTM(3, 4, backend="missing")
    with pytest.raises(LookupError, match="dense"):
        tnl.LSTM(3, 4, backend="dens")
    with pytest.raises(TypeError, match="an instance of LSTMBackend"):
        tnl.LSTM(3, 4, backend=TorchBackend)


def test_a_backend_that_knows_only_the_lstm_is_not_asked_about_other_layers(plugins, caplog):
    gru = tnl.GRU(3, 4)
    gru(X)
    assert gru.last_backend in ("torch", "fused") and not tnl.scan(X, X).any()
    assert "'moody' is broken" not in caplog.text
    with pytest.raises(ValueError, match="'dense' cannot run this call: it takes no ScanCall"):
        tnl.scan(X, X, backend="dense")


def test_a_plugin_may_serve_the_gru_and_the_scan(plugins):
    gru, layer = tnl.GRU(3, 4).double(), tnl.MinGRU(3, 4).double()
    gru(X.double(), lengths=[5, 1]), layer(X.double())
    assert gru.last_backend == "others" and selection.named("others").seen == [GRUCall, ScanCall]


def test_torch_needs_no_entry_point_and_plugins_are_listed_once(monkeypatch):
    listings = []
    monkeypatch.setattr(registry, "entries", lambda kind: listings.append(kind) or [])
    for backend in "auto", "auto", "torch":
        lstm = tnl.LSTM(3, 4, backend=backend)
        lstm(X)
        assert lstm.last_backend == "torch"
    assert listings == ["lstm_backends"]


def test_the_torch_backend_keeps_the_contract():
    state = torch.get_rng_state()
    check_lstm_backend("torch")
    assert torch.equal(torch.get_rng_state(), state)


def on_call(**changes):
    return lambda run, call: run(dataclasses.replace(call, **{k: f(call) for k, f in changes.items()}))


def on_results(change):
    return lambda run, call: change(*run(call))


def one_bias_learns(call):
    return [w._replace(bias_hh=w.bias_hh.detach()) for w in call.weights]


def resets_by_multiplying(run, call):
    output, h, c = run(call)
    return output, h, c if call.reset is None else c + 0 * call.c


def writes_into_the_state(run, call):
    results = run(dataclasses.replace(call, c=call.c.clone()))
    call.c.detach().copy_(results[2])
    return results


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (on_call(reset=lambda call: None), "(?s)resets=0.3.*output is wrong"),
        (
            on_call(lengths=lambda call: call.lengths if call.packed else None),
            "(?s)ragged=True.*output is wrong",
        ),
        (on_call(c=lambda call: call.c.detach()), "gradient of initial c is wrong"),
        (on_call(weights=one_bias_learns), "gradient of bias_hh_l0 is wrong"),
        (resets_by_multiplying, "NaN spreads"),
        (on_call(dropout=lambda call: 0.0), "dropout between layers"),
        (on_call(c=lambda call: call.c.clamp(-100, 100)), "saturated gates"),
        (on_results(lambda output, h, c: (output.nan_to_num(), h, c)), "NaN spreads"),
        (on_results(lambda output, h, c: (output * 1.001, h, c)), "output is wrong"),
        (on_results(lambda output, h, c: (output + 1e-6 * torch.rand(()).to(h), h, c)), "same bits"),
        (on_results(lambda output, h, c: (output, h[:1], c)), "final h has shape"),
        (on_results(lambda output, h, c: (output.double(), h, c)), "dtype"),
        (on_results(lambda output, h, c: 1 / 0), "ZeroDivisionError"),
        (writes_into_the_state, "initial c is wrong"),
    ],
)
def test_the_check_catches_a_wrong_backend(fault, message):
    class Wrong(TorchBackend):
        def run(self, call):
            return fault(super().run, call)

    with pytest.raises(AssertionError, match=message):
        check_lstm_backend(Wrong)


@pytest.mark.parametrize("kind", [GRUCall, ScanCall])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (on_call(reset=lambda call: None), "(?s)resets=0.3.*output is wrong"),
        (on_call(h=lambda call: call.h.detach()), "gradient of initial h is wrong"),
    ],
)
def test_the_check_knows_the_other_layers(kind, fault, message):
    class Other(TorchBackend):
        calls = (kind,)

        def run(self, call):
            return fault(super().run, call)

    with pytest.raises(AssertionError, match=message):
        check_lstm_backend(Other)


def test_the_check_refuses_a_backend_that_supports_nothing():
    class Idle(TorchBackend):
        def unsupported(self, call):
            return "it is idle"

    with pytest.raises(AssertionError, match="supports none"):
        check_lstm_backend(Idle())
