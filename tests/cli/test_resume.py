"""`--resume`, after real kills and after everything else that can leave a run unfinished."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.cli.support import SMALL_LSTM, assert_same_weights, curves, finish, saved, start, wait_for
from tn_lightning.config import read
from tn_lightning.runs import folder_lock
from tn_lightning.runs.checkpoints import is_whole
from tn_lightning.runs.folder import RunFolder

LINE = ("run", "char-lstm", *SMALL_LSTM, "--seed_everything", "11", "--trainer.enable_progress_bar", "false")
FOLDER = RunFolder(Path("lightning_logs/char-lstm/version_0"))
ELSEWHERE = ("--trainer.default_root_dir", "unbroken")

CRASH = """
import pathlib, signal, lightning

class Crash(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        self.at(f"step-{trainer.global_step}")

    def on_test_start(self, trainer, *_):
        self.at("test")

    def on_validation_start(self, trainer, *_):
        if pathlib.Path("interrupt").exists():
            pathlib.Path("interrupt").unlink()
            signal.raise_signal(signal.SIGINT)

    def at(self, place):
        if pathlib.Path(place).exists():
            pathlib.Path(place).unlink()
            raise RuntimeError("crash")
"""


def backdate_events():
    """TensorBoard orders event files by the second in their names, which a real restart never shares."""
    for file in sorted(FOLDER.path.glob("events*")):
        *head, second, tail = file.name.split(".", 4)
        file.rename(file.with_name(".".join([*head, str(int(second) - 5), tail])))


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def crash(command):
    """Gives a 24-step command line, after running it until it crashes at some place."""
    Path("crash.py").write_text(CRASH)
    line = (
        *LINE,
        "--trainer.max_steps",
        24,
        "--checkpoint.every_steps",
        5,
        "--trainer.callbacks+",
        "crash.Crash",
    )

    def at(place):
        Path(place).touch()
        with pytest.raises(RuntimeError, match="crash"):
            command(*line)
        backdate_events()
        return line

    return at


def assert_as_unbroken(resumed, unbroken):
    assert (resumed.status, resumed.err) == (0, "")
    assert resumed.path("TensorBoard logs") == FOLDER.path
    assert_same_weights(resumed.path("Checkpoint"), unbroken.path("Checkpoint"))
    report = [
        each.out[each.out.index("test/loss") : each.out.index("Checkpoint: ")] for each in (resumed, unbroken)
    ]
    assert report[0] == report[1] and "Sample:" in report[0]
    got, wanted = (curves(each.path("TensorBoard logs")) for each in (resumed, unbroken))
    for tag in ("train/loss", "val/loss"):
        assert sorted(got[tag]) == got[tag] and dict(got[tag]) == dict(wanted[tag])


def step_saved():
    try:
        return saved(FOLDER.last)["global_step"]
    except (OSError, RuntimeError):  # Between two renames.
        return 0


@pytest.mark.usefixtures("one_thread")
def test_killed_at_random_moments_and_terminated_it_ends_with_the_same_bits(command):
    line = (*LINE, "--trainer.max_steps", "300", "--checkpoint.every_steps", "1", "--resume")
    moments = random.Random(0)
    for step in sorted(moments.sample(range(10, 150), 2)):
        process = start(*line)
        wait_for(lambda step=step: step_saved() >= step, process)
        time.sleep(moments.uniform(0, 0.03))
        process.kill()
        assert finish(process).status == -signal.SIGKILL
        assert any(map(is_whole, FOLDER.last.parent.glob("*.ckpt")))

    # With no periodic checkpoint due, only the signal can save.
    before, events = saved(FOLDER.checkpoints()[0])["global_step"], set(FOLDER.path.glob("events*"))
    process = start(*line, "--checkpoint.every_steps", "null", "--checkpoint.every_seconds", "null")
    wait_for(lambda: read(FOLDER.config)["checkpoint"]["every_steps"] is None, process)
    process.terminate()
    stopped = finish(process)
    assert (stopped.status, stopped.err) == (128 + signal.SIGTERM, "")
    assert before < step_saved() < 300 and f"Stopped at step {step_saved()} " in stopped.out
    assert set(FOLDER.path.glob("events*")) > events

    backdate_events()
    resumed = command("run", FOLDER.path, "--resume")
    assert_as_unbroken(resumed, command(*LINE, "--trainer.max_steps", 300, *ELSEWHERE))


@pytest.mark.parametrize(
    ("place", "step"), [("step-3", None), ("step-12", 10), ("step-23", 20), ("test", 24)]
)
def test_a_crash_anywhere_still_ends_with_the_test_and_the_report(command, crash, place, step):
    line = crash(place)
    resumed = command(*line, "--resume")
    assert f"at step {step}." in resumed.out if step else "Resuming" not in resumed.out
    assert_as_unbroken(resumed, command(*line, *ELSEWHERE))
    assert len(read(FOLDER.config)["trainer"]["callbacks"]) == 1


def test_ctrl_c_during_a_validation_saves_and_gives_the_handlers_back(command, crash):
    line, handler = crash("step-1"), signal.getsignal(signal.SIGTERM)
    Path("interrupt").touch()
    assert command(*line, "--resume").status == 130
    assert step_saved() == 4 and signal.getsignal(signal.SIGTERM) == handler
    backdate_events()
    assert_as_unbroken(command(*line, "--resume"), command(*line, *ELSEWHERE))


def flip_a_byte(content):
    return content[:-5000] + bytes([content[-5000] ^ 1]) + content[-4999:]


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda content: b"", flip_a_byte])
def test_a_torn_checkpoint_is_skipped(command, crash, damage):
    line = crash("step-17")
    FOLDER.last.write_bytes(damage(FOLDER.last.read_bytes()))
    resumed = command(*line, "--resume")
    assert "last.ckpt, which is damaged" in resumed.out and "previous.ckpt, at step 10." in resumed.out
    assert_as_unbroken(resumed, command(*line, *ELSEWHERE))


def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(monkeypatch):
    FOLDER.last.parent.mkdir(parents=True)
    FOLDER.save_checkpoint(lambda path: torch.save(0, path), first=True)
    replace, seen = os.replace, []

    def look():
        assert all(map(is_whole, FOLDER.last.parent.glob("*.ckpt")))
        seen.append(saved(FOLDER.checkpoints()[0]))

    def write(path):
        path.write_bytes(b"half")
        look()
        torch.save(1, path)

    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), look()))
    FOLDER.save_checkpoint(write, first=True)
    assert seen == [0, 0, 1]


def test_checkpoints_come_by_the_clock(command, crash):
    line = (
        *crash("step-1"),
        "--checkpoint.every_steps",
        "null",
        "--checkpoint.every_seconds",
        1e-6,
        "--resume",
    )
    Path("step-4").touch()
    with pytest.raises(RuntimeError, match="crash"):
        command(*line, "--name", "timed")
    assert 1 <= saved("lightning_logs/timed/version_0/checkpoints/last.ckpt")["global_step"] <= 4


def test_a_finished_run_can_be_moved_and_extended(command):
    command(*LINE, "--trainer.max_steps", 10, "--trainer.default_root_dir", "old")
    shutil.move("old", "new")
    longer = command(*LINE, "--trainer.max_steps", 20, "--trainer.default_root_dir", "new", "--resume")
    assert "at step 10." in longer.out and saved(longer.path("Checkpoint"))["global_step"] == 20
    config = read(longer.path("Config"))
    assert config["trainer"]["max_steps"] == 20
    assert config["provenance"]["extended"] == [{"step": 10, "trainer.max_steps": 10}]
    assert "was extended" in command("run", longer.path("Config")).out


def test_what_a_resume_appends_is_added_once(command):
    line = (
        "run",
        "classifier.yaml",
        "--trainer.callbacks+",
        "{class_path: histograms, every: 3}",
        "--resume",
    )
    command(*line)
    for epochs in (3, 4):
        outcome = command(*line, "--logs+", "status", "--trainer.max_epochs", epochs)
    config = read(outcome.path("Config"))
    assert [each["class_path"] for each in config["trainer"]["callbacks"] + config["logs"]] == [
        "histograms",
        "status",
    ]


def test_a_schedule_of_fixed_length_is_not_extended(command):
    line = ("fit", "--config", "classifier.yaml", "--model.scheduler", "{class_path: one-cycle, max_lr: 0.1}")
    command(*line)
    refusal = command(*line, "--trainer.max_epochs", 3, "--resume").mistake
    assert refusal.startswith("trainer.max_epochs: was 2 and is 3, but the saved scheduler")


def test_among_several_runs_it_takes_the_one_with_these_settings(command):
    line = ("run", "classifier.yaml", "--model.optimizer.lr")
    first = command(*line, 0.01)
    command(*line, 0.02)
    assert command(*line, -1).status != 0
    command("test", "--config", "classifier.yaml", "--ckpt_path", first.path("Checkpoint"))
    assert command(*line, 0.01, "--resume").path("Checkpoint") == first.path("Checkpoint")
    assert [run.version for run in RunFolder.existing(Path("lightning_logs/classifier"))] == [1, 0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model.optimizer.lr", 0.5), "model.optimizer.lr: was 0.01"),
        (("--seed_everything", 12), "seed_everything: was 11"),
        (("--data.chunk", 8), "data.chunk: was 16"),
        (("--data.lanes", 8), "was 4 and is 8"),
        (("--trainer.gradient_clip_val", 0.5), "trainer.gradient_clip_val: was 1.0 and is 0.5"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(command, crash, flags, message):
    line = crash("step-7")
    before = FOLDER.config.read_bytes(), FOLDER.last.read_bytes()
    refusal = command(*line, *flags, "--resume").mistake
    assert message in refusal and f"--weights {FOLDER.last}" in refusal
    assert (FOLDER.config.read_bytes(), FOLDER.last.read_bytes()) == before
    warm = command(
        *line, *flags, "--weights", FOLDER.last, "--model.optimizer.lr", 0, "--trainer.max_steps", 1
    )
    assert_same_weights(warm.path("Checkpoint"), FOLDER.last)


def test_a_run_that_stopped_early_is_not_trained_further(command):
    stopping = "{class_path: early-stopping, monitor: val/loss, min_delta: 9, patience: 1}"
    line = ("run", "classifier.yaml", "--trainer.max_epochs", 9, "--trainer.callbacks", stopping)
    first, again = command(*line), command(*line, "--resume")
    assert saved(again.path("Checkpoint"))["global_step"] == 10
    assert again.path("test/loss") == first.path("test/loss")
    longer = command(*line, "--resume", "--trainer.max_epochs", 20)
    assert "was stopped early" in longer.out
    assert (longer.path("test/loss"), saved(longer.path("Checkpoint"))["global_step"]) == (
        first.path("test/loss"),
        10,
    )


def test_a_run_that_is_still_going_is_left_alone(command, crash, monkeypatch):
    line = crash("step-7")
    monkeypatch.setattr(folder_lock, "_PATIENCE", 0)
    with FileLock(FOLDER.path / ".lock"):
        assert "still going" in command(*line, "--resume").mistake
