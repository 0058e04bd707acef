"""`cli.main` leaves its process as it found it."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.cli.support import SMALL_LSTM


def process_state():
    return {
        "environment": dict(os.environ),
        "handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "path": list(sys.path),
        "levels": [logging.getLogger(name).level for name in ("", "lightning", "lightning.pytorch")],
        "warnings": (list(warnings.filters), warnings.showwarning, warnings.formatwarning),
        "files": sorted(each.path for each in psutil.Process().open_files()),
        "output": os.fstat(1).st_ino,
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "torch": (torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()),
        "group": torch.distributed.is_initialized(),
    }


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
    assert saved_step(outcomes[0]) == 10


def saved_step(outcome):
    return torch.load(outcome.path("Checkpoint"), weights_only=True)["global_step"]
