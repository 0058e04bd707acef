"""Signals in every state of the Trainer, and under SLURM."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.cli.support import assert_same_weights, saved

FOLDER = Path("lightning_logs/classifier/version_0")
LAST = FOLDER / "checkpoints/last.ckpt"
LINE = (
    "run",
    "classifier.yaml",
    "--trainer.callbacks+",
    "sender.Sender",
    "--checkpoint.every_seconds",
    "null",
)

SENDER = """
import os, signal, lightning

class Sender(lightning.Callback):
    pass

def sending(hook):
    def send(self, trainer, *_, **__):
        stage = getattr(trainer.state.stage, "value", "")
        if os.environ.get("SEND_AT") == f"{stage} {hook} {trainer.global_step}":
            del os.environ["SEND_AT"]
            for _ in range(int(os.environ.get("SEND_TIMES", 1))):
                signal.raise_signal(int(os.environ["SEND"]))
    return send

for hook in ("setup", "on_fit_start", "on_validation_batch_start", "on_before_backward", "on_train_epoch_end",
             "on_train_end", "on_test_batch_start"):
    setattr(Sender, hook, sending(hook))
"""


@pytest.fixture
def signalled(command, monkeypatch):
    """Runs a command line that sends itself a signal at one hook."""
    Path("sender.py").write_text(SENDER)

    def run(place, number, *flags):
        with monkeypatch.context() as patch:
            patch.setenv("SEND_AT", place)
            patch.setenv("SEND", str(int(number)))
            outcome = command(*LINE, *flags)
        assert (outcome.status, outcome.err) == (128 + number, "") and "test/loss" not in outcome.out
        return saved(LAST)["global_step"] if LAST.exists() else None

    return run


def assert_as_unbroken(command, resumed, *flags):
    unbroken = command(*LINE, *flags, "--name", "unbroken")
    assert resumed.path("Checkpoint") == LAST and resumed.path("test/loss") == unbroken.path("test/loss")
    assert_same_weights(LAST, unbroken.path("Checkpoint"))


@pytest.mark.parametrize(
    ("place", "step"),
    [
        ("train setup 0", None),
        ("train on_fit_start 0", None),
        ("sanity_check on_validation_batch_start 0", None),
        ("train on_before_backward 2", 3),
        ("validate on_validation_batch_start 5", 5),
        ("train on_train_epoch_end 5", 6),
        ("validate on_validation_batch_start 10", 10),
        ("train on_train_end 10", 10),
        ("test on_test_batch_start 10", 10),
    ],
)
def test_a_signal_in_any_state_stops_the_run_and_loses_nothing(command, signalled, place, step):
    assert signalled(place, signal.SIGTERM) == step
    assert_as_unbroken(command, command(*LINE, "--resume"))


def test_it_saves_and_stops_while_min_epochs_outlasts_early_stopping(command, signalled):
    stopping = "{class_path: early-stopping, monitor: val/loss, min_delta: 9, patience: 1}"
    flags = ("--trainer.callbacks+", stopping, "--trainer.min_epochs", 4, "--trainer.max_epochs", 9)
    assert signalled("train on_before_backward 16", signal.SIGTERM, *flags) == 17
    assert_as_unbroken(command, command(*LINE, *flags, "--resume"), *flags)
    assert saved(LAST)["global_step"] == 20


def test_a_second_ctrl_c_does_not_wait(signalled, monkeypatch):
    monkeypatch.setenv("SEND_TIMES", "2")
    assert signalled("train on_before_backward 3", signal.SIGINT, "--checkpoint.every_steps", 2) == 2


def test_a_run_that_keeps_no_checkpoints_stops_too(signalled):
    flags = ("--trainer.enable_checkpointing", "false")
    assert signalled("train on_before_backward 2", signal.SIGINT, *flags) is None


def test_slurms_signal_saves_and_requeues_and_the_job_goes_on(command, signalled, requeued, monkeypatch):
    assert signalled("train setup 0", signal.SIGUSR1) is None
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "70")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "7")
    assert signalled("train on_before_backward 2", signal.SIGUSR1) == 3
    assert signalled("train on_before_backward 6", signal.SIGTERM) == 7
    assert requeued() == ["requeue 77", "requeue 70_7"] and not list(FOLDER.glob("hpc*"))
    assert_as_unbroken(command, command(*LINE))
    assert command(*LINE, "--model.optimizer.lr", 0.5).path("Config").parent.name == "version_1"


@pytest.mark.usefixtures("requeued")
def test_a_checkpoint_that_lightning_left_on_a_requeue_is_not_tested(command, signalled):
    signalled("train on_before_backward 0", signal.SIGTERM)
    shutil.copy(LAST, FOLDER / "hpc_ckpt_1.ckpt")
    assert_as_unbroken(command, command(*LINE, "--resume"))


@pytest.mark.usefixtures("requeued")
def test_a_task_that_would_train_alone_leaves_rank_zeros_files_alone(command, monkeypatch):
    command("run", "classifier.yaml")
    before = LAST.read_bytes()
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert "each would train alone" in command("run", "classifier.yaml", "--seed_everything", 1).mistake
    assert LAST.read_bytes() == before


def test_a_schedule_of_fixed_length_goes_on_under_another_time_limit(command, signalled):
    flags = ("--model.scheduler", "{class_path: one-cycle, max_lr: 0.1}")
    assert signalled("train on_before_backward 2", signal.SIGTERM, *flags) == 3
    resumed = command(*LINE, *flags, "--trainer.max_time", "00:01:00:00", "--resume")
    assert_as_unbroken(command, resumed, *flags)
