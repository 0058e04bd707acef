"""Time each feature at a usual size and at ten times that: `python -m benchmarks.growth [WORD ...]`.

Words choose the rows whose names hold them. A ratio near 10 is linear growth, and one near 1 a fixed cost.
The command's rows are whole processes, timed once.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import tn_lightning as tnl
from benchmarks.command import COMMAND
from benchmarks.harness import duration, machine, race, table, trainer

Work = Callable[[], object]
WIDTH = 48
CELLS = "lstm", "gru", "min-gru"
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "`LSTM`": lambda: tnl.LSTM(WIDTH, WIDTH),
    "`GRU`": lambda: tnl.GRU(WIDTH, WIDTH),
    "`MinGRU`": lambda: tnl.MinGRU(WIDTH, WIDTH),
    "`CausalConv`": lambda: tnl.CausalConv(WIDTH, WIDTH, 4),
    "`nn.LSTM`": lambda: nn.LSTM(WIDTH, WIDTH),
}


def network(layer: str = "`GRU`") -> nn.Module:
    return tnl.Recurrent(nn.Linear(3, WIDTH), LAYERS[layer](), nn.Linear(WIDTH, 3))


def walks(count: int) -> list[torch.Tensor]:
    return [torch.randn(length, 3) for length in np.random.default_rng(0).integers(20, 300, count)]


def sequences(count: int) -> tnl.SequenceDataModule:
    samples = [{"input": walk[:-1], "target": walk[1:]} for walk in walks(count)]
    return tnl.SequenceDataModule(samples, predict=samples, lanes=24, chunk=40)


def fit(layer: str, count: int, horizon: int = 0) -> Work:
    data = sequences(count)
    return lambda: trainer().fit(tnl.TBPTTEngine(network(layer), nn.MSELoss(), horizon=horizon), data)


def predict(count: int) -> Work:
    return partial(trainer().predict, tnl.TBPTTEngine(network()), sequences(count))


def check(width: int) -> Work:
    layers, history = tnl.Recurrent(tnl.LSTM(3, width, 2), nn.Linear(width, 3)), torch.randn(256, 3)
    return lambda: tnl.Streams(layers).advance({"one": history})


def live(count: int) -> tuple[tnl.Streams, dict[int, torch.Tensor]]:
    streams, histories = tnl.Streams(network().eval()), dict(enumerate(walks(count)))
    streams.advance({key: history[:1] for key, history in histories.items()})
    return streams, histories


def feed(count: int) -> Work:
    streams, histories = live(count)
    return partial(streams.feed, histories)


def rollout(count: int) -> Work:
    streams, histories = live(count)
    return partial(streams.rollout, {key: x[:1] for key, x in histories.items()}, 48, torch.tanh)


def save_streams(count: int) -> Work:
    streams = live(count)[0]
    return lambda: streams.load_state_dict(streams.state_dict())


def export(suffix: str, layers: int) -> Work:
    stack = tnl.Recurrent(nn.Linear(3, WIDTH), *(tnl.GRU(WIDTH, WIDTH) for _ in range(layers)))
    return partial(tnl.export, stack, torch.randn(8, 2, 3), f"model.{suffix}")


def fingerprint(count: int) -> Work:
    parts = tnl.TensorDataset(torch.rand(count, 2)).shuffle(seed=0).split({"train": 0.9, "val": 0.1})
    return parts["train"].split_fingerprints


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count: int) -> None:
        self.rows, self.position = torch.rand(count, 8), 0

    def __iter__(self) -> Iterator[torch.Tensor]:
        while self.position < len(self.rows):
            self.position += 1
            yield self.rows[self.position - 1]

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def stream(count: int) -> Work:
    return lambda: list(tnl.DataModule(Stream(count), batch_size=64).train_dataloader())


def model_loss(count: int) -> Work:
    class Model(nn.Embedding):
        def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> Any:  # type: ignore[override]
            logits = super().forward(tokens)
            return {"loss": nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), "logits": logits}

    tokens = torch.randint(100, (count, 32))
    data = tnl.DataModule(tnl.TensorDataset({"tokens": tokens, "labels": tokens}), batch_size=16)
    meters = {"perplexity": tnl.PerplexityMeter()}
    return lambda: trainer().fit(tnl.OptimEngine(Model(100, 100), tnl.ModelLoss(), meters=meters), data)


@cache
def sales(count: int) -> Any:
    """Return a year of days for each of so many stores, and two weeks more of their prices."""
    import pandas

    random, days = np.random.default_rng(0), pandas.date_range("2024-01-01", periods=366 + 14)
    price = random.choice([4.0, 5.0], (count, len(days)))
    sold = random.poisson(random.uniform(50, 500, (count, 1)) * (1 + (days.day_of_week > 4)) / price)
    columns = {"store": np.repeat([f"s{n}" for n in range(count)], len(days)), "date": np.tile(days, count)}
    sold = np.where(days.year > 2024, np.nan, sold)
    frame = pandas.DataFrame(columns | {"sales": sold.ravel(), "price": price.ravel()})
    frame.to_csv(f"{count}.csv", index=False)
    return frame


def forecaster(count: int) -> Work:
    from tnl_forecast import Forecaster

    frame = sales(count)
    return lambda: Forecaster(14, future=["price"]).fit(frame).predict()


def text(megabytes: int) -> str:
    words = np.random.default_rng(0).choice(["to", "be", "or", "not", "that", "is", "it\n\n"], 250_000)
    Path(name := f"{megabytes}.txt").write_text(" ".join(words) * megabytes)
    return name


def command(*words: object) -> Work:
    return partial(subprocess.run, [COMMAND, *map(str, words)], check=True, capture_output=True)


def char_lstm(cell: str, size: int) -> Work:
    flags = "--data.path", text(size), "--model.network.cell", cell, "--trainer.max_steps", 100
    return command("run", "char-lstm", "--name", f"{cell}-{size}", *flags)


def forecast(count: int) -> Work:
    sales(count)
    flags = "--data.path", f"{count}.csv", "--data.horizon", 14, "--data.future", "price"
    return command("run", "forecast", "--name", f"forecast-{count}", *flags)


def trained(name: str, size: int) -> str:
    """Return a run's folder, and make that run if its row was not chosen."""
    if not Path(folder := f"lightning_logs/{name}-{size}").exists():
        (forecast if name == "forecast" else partial(char_lstm, name))(size)()
    return folder


Row = tuple[str, int, Callable[[int], Work]]
IN_PYTHON: list[Row] = [
    *((f"An epoch with {layer} in a `Recurrent`: sequences", 300, partial(fit, layer)) for layer in LAYERS),
    ("An epoch with `horizon=40`: sequences", 300, partial(fit, "`GRU`", horizon=40)),
    ("`trainer.predict`: sequences", 300, predict),
    ("The check of a network: units", 100, check),
    ("`Streams.feed` of ragged histories: streams", 200, feed),
    ("`Streams.rollout` of 48 steps: streams", 200, rollout),
    ("Saving and loading streams", 2000, save_streams),
    ("`export` to ONNX: layers", 1, partial(export, "onnx")),
    ("`export` to `.pt2`: layers", 1, partial(export, "pt2")),
    ("A split's fingerprint: samples", 10**6, fingerprint),
    ("An epoch of an iterable with a state: samples", 10**4, stream),
    ("An epoch with `ModelLoss`: samples", 1000, model_loss),
    ("`tnl.load`: MB of text", 1, lambda size: partial(tnl.load, trained("lstm", size))),
    ("`Forecaster`, with a covariate: series of a year", 30, forecaster),
]
COMMANDS: list[Row] = [
    *((f"`run char-lstm`, 100 steps of {c}: MB", 1, partial(char_lstm, c)) for c in CELLS),
    ("`run RUN --resume`, finished: MB", 1, lambda size: command("run", trained("lstm", size), "--resume")),
    ("`test RUN`: MB", 1, lambda size: command("test", trained("lstm", size))),
    ("`predict RUN`: MB", 1, lambda size: command("predict", trained("lstm", size))),
    ("`generate`: symbols", 400, lambda size: command("generate", trained("lstm", 1), "--length", size)),
    ("`run forecast`, with a covariate: series of a year", 30, forecast),
    ("`predict` of a forecast: series", 30, lambda count: command("predict", trained("forecast", count))),
]


def once(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def rows(chosen: list[Row], seconds: Callable[[Work], float]) -> Iterator[list[str]]:
    for name, size, make in chosen:
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            small, large = seconds(make(size)), seconds(make(10 * size))
            yield [name, f"{size:,}", duration(small), duration(large), f"{large / small:.1f}"]


if __name__ == "__main__":
    print(machine(), end="\n\n")
    header = ["Size", "Time", "At ten times the size", "Ratio"]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        table(["In Python", *header], rows(IN_PYTHON, lambda work: race({"": work}, rounds=1)[""]))
        table(["The command", *header], rows(COMMANDS, once))
