import copy
import pickle
import re
from pathlib import Path

import pytest
import torch
from jsonargparse import ArgumentParser
from lightning.pytorch.loggers import Logger

from tests.log.helpers import rows
from tn_lightning import JsonView, Log, StatusView, TextView
from tn_lightning.log import LogView


def test_closures_run_in_order_on_their_events():
    seen = []
    log = Log(
        ["loss", "error"],
        on_set=[lambda log, key, value: seen.append(("set", key, value))],
        on_get=lambda log, key: seen.append(("get", key)),
        on_flush=[lambda log: seen.append(("flush", log.get("loss")))],
        on_close=[lambda log: seen.append("close")],
    )
    log.attach("flush", lambda log: seen.append(log.record))
    log.set({"error": 2}, loss=1).flush()
    assert seen == [
        ("set", "error", 2),
        ("set", "loss", 1),
        ("get", "loss"),
        ("flush", 1),
        {"loss": 1, "error": 2},
    ]
    assert log.get("loss") is None
    log.status("hello")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d\d:\d\d \| hello", seen[-1][2])
    assert seen[-1][1] == "__status__"
    log.close()
    log.close()
    assert seen.count("close") == 1
    with pytest.raises(ValueError, match="closed"):
        log.set(loss=1)


def test_an_undeclared_key_is_an_error_and_sets_nothing():
    log = Log(["loss", "val/*"])
    with pytest.raises(KeyError, match="did you mean 'loss'"):
        log.set({"loss": 1, "los": 2})
    assert log.record == {}
    with pytest.raises(KeyError, match="declared"):
        log.get("error")
    assert log.set({"val/error@5": 1}).record == {"val/error@5": 1}
    assert Log().set({"any thing": 1}).record == {"any thing": 1}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Log("loss"), r"\['loss'\]"),
        (lambda: Log([JsonView()]), "on_flush"),
        (lambda: Log().attach("on_flsh", print), "on_set, on_get, on_flush, on_close"),
        (lambda: Log(on_set=[lambda log: None]), "log, key, value"),
        (lambda: Log(on_flush=["log.txt"]), "a view or a function"),
        (lambda: Log(on_flush=[JsonView]), "not its class"),
        (lambda: Log(on_close=[JsonView()]), "on_flush"),
        (lambda: Log(["loss"], on_flush=TextView(keys=["los"])), "did you mean 'loss'"),
        (lambda: Log().set("loss"), "mapping"),
        (lambda: Log().set({1: 2}), "declared"),
        (lambda: TextView(["loss"]), "keys="),
        (lambda: TextView(format=".3q"), "no format"),
        (lambda: TextView(keys=["a"], format=["%f", "%f"]), "as many"),
        (lambda: TextView(separator="\n"), "break the line"),
        (lambda: JsonView("."), "is a folder"),
    ],
)
def test_mistakes_are_named_at_once(mistake, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        mistake()


def test_a_tensor_is_kept_as_it_was_when_set(device):
    total = torch.ones((), device=device, requires_grad=True) * 2
    log = Log(["loss"]).set(loss=total)
    total += 1
    assert log.record == {"loss": 2.0}
    assert not log.get("loss").requires_grad


def test_close_writes_what_was_not_flushed():
    with Log(["loss"], on_flush=JsonView("log.jsonl")) as log:
        log.flush()
        log.set(loss=1)
    assert rows("log.jsonl") == [{"loss": 1}]


def test_a_failing_view_or_closure_costs_the_others_nothing():
    class Broken(LogView):
        def write(self, record):
            raise OSError("disk full")

    for broken, error in [(Broken(), OSError), (lambda log: 1 / 0, ZeroDivisionError)]:
        log = Log(on_flush=[broken, JsonView("log.jsonl")])
        with pytest.raises(error):
            log.set(loss=1).flush()
        log.close()
    assert rows("log.jsonl") == [{"loss": 1}] * 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda log: pickle.loads(pickle.dumps(log))])
def test_a_log_in_use_is_copied_with_its_lambdas_and_writes_each_value_once(clone):
    log = Log(
        on_flush=[JsonView("log.jsonl"), lambda given: given.status(given is log)], on_set=StatusView("s")
    )
    log.set(a=1).flush()
    log.set(b=2)
    clone(log).set(c=3).close()
    log.close()
    assert rows("log.jsonl") == [{"a": 1}, {"c": 3}, {"b": 2}]
    assert Path("s").read_text().count("True") == 3


def test_a_pickled_closure_refers_to_the_network_that_travels_with_it():
    network = torch.nn.Linear(1, 1)
    log = Log(on_flush=[lambda log: log.set(bias=network.bias), JsonView("log.jsonl")])
    copied_log, copied_network = pickle.loads(pickle.dumps((log, network)))
    torch.nn.init.constant_(copied_network.bias, 7)
    copied_log.flush()
    assert rows("log.jsonl") == [{"bias": [7]}]


def test_only_ranks_of_one_job_are_silent(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")  # Such tasks may be separate experiments.
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    log = Log(on_flush=[JsonView("first"), JsonView("every", every_rank=True)])
    log.set(task=1).flush()
    monkeypatch.setenv("LOCAL_RANK", "1")
    log.set(rank=1).close()
    assert rows("first") == [{"task": 1}]
    assert rows("every") == [{"task": 1}, {"rank": 1}]


def test_a_log_survives_a_saved_configuration():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--logger", type=Logger)
    views = [
        {"class_path": "tn_lightning.JsonView", "init_args": {"path": "json", "keys": ["a"]}},
        {"class_path": "tn_lightning.TextView", "init_args": {"path": "text", "format": {"a": ".2f"}}},
    ]
    given = {"class_path": "tn_lightning.Log", "init_args": {"keys": ["a", "b"], "on_flush": views}}
    saved = parser.dump(parser.parse_object({"logger": given}))
    parser.instantiate(parser.parse_string(saved)).logger.set(a=1, b=2).close()
    assert rows("json") == [{"a": 1}]
    assert Path("text").read_text() == "a 1.00 | b 2\n"
