"""Running the command, in this process and as real ones."""

import logging
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

COMMAND = str(Path(sys.executable).with_name("tn-lightning"))

CLASSIFIER = """\
datasets:
  source: {class_path: npz, path: points.npz}
  parts:
    - ${datasets.source}
    - shuffle: {seed: 0}
    - split: {partitions: {train: 0.8, val: 0.1, test: 0.1}}
data:
  class_path: samples
  train: ${datasets.parts.train}
  val: ${datasets.parts.val}
  test: ${datasets.parts.test}
  batch_size: 16
model:
  class_path: optim
  network: {class_path: linear, in_features: 4, out_features: 3}
  criterion: cross-entropy
  optimizer: {class_path: adam, lr: 1e-1}
  meters:
    error: class-error
trainer:
  max_epochs: 2
  accelerator: cpu
  enable_progress_bar: false
"""

SMALL_LSTM = (
    *("--data.path", "text.txt", "--data.lanes", "4", "--data.chunk", "16"),
    *("--model.network.hidden", "16", "--model.network.embedding", "8", "--trainer.accelerator", "cpu"),
)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def path(self, label):
        assert self.status == 0, self.err
        (line,) = (line for line in self.out.splitlines() if line.startswith(f"{label}: "))
        return Path(line.removeprefix(f"{label}: "))

    @property
    def mistake(self):
        """The one line of a refusal."""
        assert self.status != 0
        assert self.err.count("\n") == 1, self.err
        return self.err.removeprefix("tn-lightning: ").strip()


def write_inputs():
    points = np.random.default_rng(0).normal(size=(100, 4))
    np.savez("points.npz", input=points, target=points[:, :3].argmax(1))
    Path("classifier.yaml").write_text(CLASSIFIER)
    words = np.random.default_rng(0).choice(["the", "cat", "sat", "on", "a", "mat", "dog"], (120, 9))
    Path("text.txt").write_text("\n\n".join(" ".join(row[: 3 + n % 7]) for n, row in enumerate(words)))


def start(*arguments, program=(COMMAND,), **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*program, *arguments], env=environment, start_new_session=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=200)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    return Outcome(process.returncode, out, err)


def saved(path):
    return torch.load(path, weights_only=True)


def assert_same_weights(one, other, tolerance=0):
    torch.testing.assert_close(saved(one)["state_dict"], saved(other)["state_dict"], rtol=0, atol=tolerance)


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process)
        time.sleep(0.01)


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
