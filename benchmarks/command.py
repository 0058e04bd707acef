"""How long the command takes: `python -m benchmarks.command [config] [recipe]`."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .harness import duration, machine, race, table

COMMAND = str(Path(sys.executable).with_name("tn-lightning"))
LIGHTNING_CLI = (sys.executable, "-c", "from lightning.pytorch.cli import LightningCLI; LightningCLI()")

CONFIG = """
model:
  class_path: tn_lightning.Engine
  init_args:
    network:
      class_path: torch.nn.Linear
      init_args: {in_features: 784, out_features: 10}
    meters:
      error:
        class_path: tn_lightning.ClassErrorMeter
trainer:
  max_epochs: 5
"""


def _process(*line: str) -> Callable[[], object]:
    return functools.partial(subprocess.run, line, check=True, capture_output=True)


def config() -> None:
    """Time whole processes that read, check and print the same config."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.yaml")).write_text(CONFIG)
        line = ("fit", "--config", str(path), "--print_config")
        contenders = {
            "`tn-lightning`": _process(COMMAND, *line),
            "LightningCLI": _process(*LIGHTNING_CLI, *line),
            "`import lightning` alone": _process(sys.executable, "-c", "import lightning"),
        }
        table(
            ["`fit --print_config`", "Time"],
            [(name, duration(each)) for name, each in race(contenders, rounds=2).items()],
        )


def recipe() -> None:
    """Run char-lstm with its defaults, on the built-in LSTM backend."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with tempfile.TemporaryDirectory() as folder:
        start, environment = time.perf_counter(), {**os.environ, "TN_LIGHTNING_PLUGINS": ""}
        line = (COMMAND, "run", "char-lstm", "--trainer.accelerator", "cpu")
        subprocess.run(line, check=True, capture_output=True, cwd=folder, env=environment)
        seconds = time.perf_counter() - start
        events = EventAccumulator(str(Path(folder, "lightning_logs/char-lstm/version_0"))).Reload()
        losses = [
            ", ".join(f"{each.value:.3f}" for each in events.Scalars(tag))
            for tag in ("val/loss", "test/loss")
        ]
    table(["Whole process", "Validation losses", "Test loss"], [(duration(seconds), *losses)])


if __name__ == "__main__":
    print(machine(), end="\n\n")
    for name in sys.argv[1:] or ["config", "recipe"]:
        {"config": config, "recipe": recipe}[name]()
