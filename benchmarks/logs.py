"""Cost per record of Log beside other loggers, and of RemoteLog to its sender.

Run `python -m benchmarks.logs`, or name some of the parts: files, trainer, remote.
"""

import itertools
import json
import logging
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

import tn_lightning as tnl
from benchmarks.harness import duration, machine, race, table
from tn_lightning.log.remote.connection import Connection
from tn_lightning.log.remote.protocol import TOKEN_VARIABLE

SERVE = "import sys; from tn_lightning.cli.log_server import main; main(sys.argv[1:])"
STEPS = itertools.count()
Row = tuple[object, ...]


def metrics(size: int) -> dict[str, float]:
    return {f"train/value{n}": value for n, value in enumerate(torch.rand(size).tolist())}


def as_trainer(logger: Logger, values: dict[str, float]) -> None:
    """Make the two calls that the Trainer makes for each record."""
    logger.log_metrics(values, next(STEPS))
    logger.save()


def by_hand(log: tnl.Log, values: dict[str, float]) -> None:
    log.set(values).flush(next(STEPS))


def files() -> Iterator[Row]:
    for size in (1, 5, 50):
        yield from files_of(metrics(size))


def files_of(values: dict[str, float]) -> Iterator[Row]:
    size = len(values)

    def log(view: Callable[[str], tnl.log.LogView]) -> tnl.Log:
        return tnl.Log(values, on_flush=view(f"log{next(STEPS)}"))

    csv, buffered, board = CSVLogger("csv"), CSVLogger("buffered"), TensorBoardLogger("board")
    standard = logging.Logger("standard")
    standard.addHandler(logging.FileHandler(f"standard{size}"))
    times = race(
        {
            "JsonView, Trainer's calls": partial(as_trainer, log(tnl.JsonView), values),
            "TextView, Trainer's calls": partial(as_trainer, log(tnl.TextView), values),
            "JsonView, set and flush": partial(by_hand, log(tnl.JsonView), values),
            "TensorBoardView": partial(as_trainer, log(tnl.TensorBoardView), values),
            "CSVLogger, Trainer's calls": partial(as_trainer, csv, values),
            "CSVLogger, saving every 100": lambda: buffered.log_metrics(values, next(STEPS)),
            "logging with json.dumps": lambda: standard.info(json.dumps({"step": next(STEPS), **values})),
            # In tens, so that its thread's work is counted, and not left to the next contender.
            "TensorBoardLogger": lambda: (
                [as_trainer(board, values) for _ in range(10)],
                board.experiment.flush(),
            ),
        }
    )
    times["TensorBoardLogger"] /= 10
    for ours, peer in [
        ("JsonView, Trainer's calls", "CSVLogger, Trainer's calls"),
        ("TextView, Trainer's calls", "CSVLogger, Trainer's calls"),
        ("JsonView, set and flush", "CSVLogger, saving every 100"),
        ("JsonView, set and flush", "logging with json.dumps"),
        ("TensorBoardView", "TensorBoardLogger"),
    ]:
        yield (
            size,
            ours,
            duration(times[ours]),
            peer,
            duration(times[peer]),
            f"{times[peer] / times[ours]:.2f}",
        )


class Model(lightning.LightningModule):
    """Does next to nothing, and logs five values at each step."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.values = metrics(5)

    def training_step(self, batch: int, index: int) -> torch.Tensor:
        self.log_dict(self.values)
        return self.weight * 2

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def trainer() -> Iterator[Row]:
    def fit(logger: Callable[[], Logger | bool]) -> None:
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        options = {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1}
        lightning.Trainer(logger=logger(), **options, **quiet).fit(Model(), range(300))

    loggers: dict[str, Callable[[], Logger | bool]] = {
        "None": lambda: False,
        "Log with JsonView": lambda: tnl.Log(on_flush=tnl.JsonView("trainer.jsonl")),
        "CSVLogger": lambda: CSVLogger("csv"),
        "Log with TensorBoardView": lambda: tnl.Log(on_flush=tnl.TensorBoardView(f"board{next(STEPS)}")),
        "TensorBoardLogger": lambda: TensorBoardLogger("board"),
    }
    for name, seconds in race({name: partial(fit, make) for name, make in loggers.items()}, rounds=5).items():
        yield name, duration(seconds / 300)


def remote() -> Iterator[Row]:
    os.environ[TOKEN_VARIABLE] = secrets.token_urlsafe()
    command = [sys.executable, "-c", SERVE, "served", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url, values = server.stdout.readline().split()[-1], metrics(5)
            local, direct = tnl.Log(on_flush=tnl.JsonView("local")), Connection(url, "direct", None, None, 5)
            yield "Log with JsonView", *latencies(partial(by_hand, local, values))
            line = json.dumps({"record": values}).encode()
            yield "One request per record, server up", *latencies(lambda: direct.post([line]))
            for state, change in [
                ("up", signal.SIGCONT),
                ("hanging", signal.SIGSTOP),
                ("down", signal.SIGKILL),
            ]:
                server.send_signal(change)
                with tnl.RemoteLog(url=url, name=state, timeout=0.5) as log:
                    yield f"RemoteLog, server {state}", *latencies(partial(by_hand, log, values))
        finally:
            server.kill()


def latencies(call: Callable[[], object]) -> list[str]:
    """Time single calls for two seconds, with a millisecond of tensor work between them."""
    matrix, times, end = torch.rand(64, 64), [], time.perf_counter() + 2
    while (start := time.perf_counter()) < end:
        call()
        times.append(time.perf_counter() - start)
        while time.perf_counter() < start + times[-1] + 1e-3:
            matrix.tanh()
    return [duration(summarize(times)) for summarize in (statistics.median, statistics.mean, max)]


PARTS = {
    "files": (["Values", "Ours", "Per record", "Peer", "Per record", "Times as fast"], files),
    "trainer": (["Logger", "Per step"], trainer),
    "remote": (["Sender", "Median", "Mean", "Longest"], remote),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print(machine(), "\n")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for part in sys.argv[1:] or PARTS:
            table(PARTS[part][0], PARTS[part][1]())
