import copy
import math
import time

import pytest
from torchmetrics.wrappers import Running

import tn_lightning as tnl
from tn_lightning.meters import timer
from tn_lightning.meters.state import restore, snapshot


@pytest.fixture
def wait(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(timer, "perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def test_it_follows_the_real_clock():
    start, meter = time.perf_counter(), tnl.TimeMeter()
    time.sleep(0.01)
    assert 0.01 <= meter.value() <= time.perf_counter() - start


def test_stop_resume_and_reset(wait):
    meter = tnl.TimeMeter()
    for action, expected in (
        ("resume", 1),
        ("stop", 1),
        ("stop", 1),
        ("resume", 2),
        ("stop", 2),
        ("reset", 1),
    ):
        getattr(meter, action)()
        wait(1)
        assert meter.value() == meter.compute() == expected


def test_seconds_per_unit(wait):
    meter = tnl.TimeMeter(unit=True)
    wait(10)
    assert math.isnan(meter.value())
    meter.update(), meter.add(), meter.inc_unit(), meter.inc_unit(1)
    assert (meter(), meter.value(), meter.reads) == (2, 2, "time")


def test_time_spent_saved_does_not_count(wait):
    meter, loaded = tnl.TimeMeter(), tnl.TimeMeter()
    wait(3)
    saved, state, twin = snapshot(meter), meter.state_dict(), copy.deepcopy(meter)
    wait(100)
    restore(meter, [saved])
    loaded.load_state_dict(state)
    wait(1)
    assert (meter.value(), loaded.value(), twin.value()) == (4, 4, 104)


def test_processes_give_the_longest_time_and_all_units(wait):
    meter, snapshots = tnl.TimeMeter(unit=True), []
    for _ in range(2):
        wait(3)
        meter.add()
        snapshots.append(snapshot(meter))
    restore(meter, snapshots)
    assert meter.value() == 6 / 3


def test_a_running_window_of_time_is_refused():
    with pytest.raises(ValueError, match="full_state_update"):
        Running(tnl.TimeMeter())
