"""The command on two processes."""

import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.support import SMALL_LSTM, Outcome, assert_same_weights, curves, finish, saved, start, wait_for
from tn_lightning.runs.folder import RunFolder
from tn_lightning.runs.folder_lock import claim

LINE = (
    "run",
    "char-lstm",
    *SMALL_LSTM,
    "--model.network.dropout",
    "0",
    "--trainer.enable_progress_bar",
    "false",
)
FOLDER = Path("lightning_logs/char-lstm/version_0")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def torchrun(*arguments):
    port = free_port()
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1")
    return start(*arguments, program=(sys.executable, *launcher, "--master-port", port, "-m", "tn_lightning"))


def assert_as_one_process(outcome, command, steps):
    assert (outcome.status, outcome.err) == (0, "")
    for label in ("test/loss", "Sample", "LSTM backend", "Checkpoint", "TensorBoard logs"):
        assert outcome.out.count(f"{label}:") == 1
    assert "backend: None" not in outcome.out
    assert list(FOLDER.parent.iterdir()) == [FOLDER]
    alone = command(*LINE, "--trainer.max_steps", steps, "--trainer.default_root_dir", "alone")
    assert_same_weights(outcome.path("Checkpoint"), alone.path("Checkpoint"), tolerance=1e-3)
    for tag in ("val/loss", "test/loss"):
        got, wanted = (curves(each.path("TensorBoard logs"))[tag] for each in (outcome, alone))
        assert got == [(step, pytest.approx(value, abs=1e-4)) for step, value in wanted]


@pytest.mark.slow
def test_ddp_stops_together_when_one_process_is_terminated_and_torchrun_goes_on(command):
    line = (*LINE, "--data.lanes", "2", "--trainer.max_steps", "120", "--checkpoint.every_steps", "10")
    process = start(*line, "--trainer.devices", "2", "--trainer.strategy", "ddp_spawn")
    wait_for((FOLDER / "checkpoints/last.ckpt").exists, process)
    (second,) = psutil.Process(process.pid).children()
    second.terminate()
    stopped = finish(process)
    assert (stopped.status, stopped.err, stopped.out.count("Stopped at")) == (128 + signal.SIGTERM, "", 1)
    assert saved(FOLDER / "checkpoints/last.ckpt")["global_step"] < 120

    resumed = finish(torchrun(*line, "--resume"))
    assert resumed.out.count("Resuming") == 1
    assert_as_one_process(resumed, command, 120)


def test_two_processes_give_what_one_gives_with_one_copy_of_each_line(command):
    assert_as_one_process(
        finish(torchrun(*LINE, "--data.lanes", "2", "--trainer.max_steps", "12")), command, 12
    )


def test_more_processes_with_the_same_lanes_each_are_another_experiment(command):
    command(*LINE, "--trainer.max_steps", 2)
    outcome = command(*LINE, "--trainer.max_steps", 4, "--trainer.devices", 2, "--resume")
    assert "was 4 and is 8" in outcome.mistake


def test_a_process_that_cannot_be_told_the_folder_makes_and_locks_none(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.delenv("TN_LIGHTNING_RUN_FOLDER", raising=False)
    with claim(FOLDER.parent, None, bool), claim(FOLDER.parent, RunFolder(FOLDER), bool) as folder:
        assert folder.path == FOLDER and not list(Path().iterdir())


@pytest.mark.slow
def test_a_mistake_is_printed_once_under_torchrun():
    outcome = finish(torchrun("run", "char-lsmt"))
    assert outcome.status != 0 and outcome.err.count("did you mean char-lstm?") == 1


def test_slurms_signal_stops_two_tasks_together_and_requeues_once(command, requeued):
    line = (*LINE, "--data.lanes", "2", "--trainer.devices", "2", "--checkpoint.every_steps", "5")
    line += ("--trainer.max_steps", "100000")
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    tasks = [start(*line, **job, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    try:
        wait_for((FOLDER / "checkpoints/last.ckpt").exists, tasks[0])
    finally:
        for task in tasks:
            task.send_signal(signal.SIGUSR1)
    first, second = map(finish, tasks)
    assert (first.status, first.err, second) == (128 + signal.SIGUSR1, "", Outcome(0, "", ""))
    assert f"Stopped at step {saved(FOLDER / 'checkpoints/last.ckpt')['global_step']} " in first.out
    assert requeued() == ["requeue 77"]
