"""`cli.main` leaves its process as it found it."""

import sys
import threading
from pathlib import Path

import pytest

from tests.cli.support import SMALL_LSTM, process_state, saved


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (("run", "study/mine.yaml", "--trainer.deterministic", "true", "--seed_everything", 3), 0),
        (("run", "classifier.yaml", "--logs", "{class_path: json, path: '${log_dir}/log.jsonl'}"), 0),
        (("run", "classifier.yaml", "--trainer.strategy", "ddp"), 0),
        (("run", "char-lstm", *SMALL_LSTM, "--trainer.max_steps", 2), 0),
        (("run", "classifier.yaml", "--model.network.in_features", 5), 2),
    ],
    ids=["beside modules", "logs", "process group", "recipe", "mistake"],
)
def test_the_process_is_left_as_it_was(command, line, status):
    Path("study").mkdir()
    Path("study/helper.py").touch()
    Path("study/mine.yaml").write_text(Path("classifier.yaml").read_text())
    before = process_state()
    assert command(*line).status == status
    assert process_state() == before


def test_a_closed_pipe_leaves_the_callers_output_alone(command, monkeypatch):
    def refuse(text):
        raise BrokenPipeError

    before = process_state()
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", refuse)
        assert command("--help").status == 141
    assert process_state() == before


def test_it_runs_outside_the_main_thread(command):
    outcomes = []
    thread = threading.Thread(target=lambda: outcomes.append(command("run", "classifier.yaml")))
    thread.start()
    thread.join()
    assert saved(outcomes[0].path("Checkpoint"))["global_step"] == 10
