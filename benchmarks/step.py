"""Time a whole training step: `python -m benchmarks.step [BATCH_SIZE ...]`.

Logistic regression on Fashion-MNIST, tracking loss and accuracy. Each contender runs one epoch, start-up
included. Both Trainers have the default logger and checkpoint, and the same progress bar. Lightning reads a
DataLoader, as its docs show; Ignite and the plain loop read our loader.
"""

import contextlib
import os
import sys
import tempfile
from functools import partial
from typing import Any

import ignite.engine
import ignite.metrics
import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import TQDMProgressBar
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import tn_lightning as tnl
from benchmarks.data import fashion_mnist
from benchmarks.harness import duration, machine, race, table, trainer


def default_trainer(refresh_rate: int) -> lightning.Trainer:
    """Lightning's default bar is rich's if that is installed; this is the one that a plain install has."""
    bar = TQDMProgressBar(refresh_rate)
    return trainer(logger=True, enable_progress_bar=True, enable_checkpointing=True, callbacks=[bar])


class AsTheDocsShow(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(784, 10)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        output = self.layer(batch[0])
        loss = nn.functional.cross_entropy(output, batch[1])
        self.accuracy(output, batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.2)


class Bare(AsTheDocsShow):
    def training_step(self, batch: dict[str, Tensor]) -> Tensor:  # type: ignore[override]
        return nn.functional.cross_entropy(self.layer(batch["input"]), batch["target"])


def bare_trainer(data: tnl.DataModule) -> None:
    """What the Trainer and the mathematics cost by themselves, with no metric, logger or bar."""
    trainer().fit(Bare(), data.train_dataloader())


def ours(data: tnl.DataModule, refresh_rate: int) -> None:
    meters = {"accuracy": tnl.ClassErrorMeter(accuracy=True)}
    engine = tnl.SGDEngine(nn.Linear(784, 10), nn.CrossEntropyLoss(), lr=0.2, meters=meters)
    default_trainer(refresh_rate).fit(engine, data)


def with_lightning(loader: DataLoader, refresh_rate: int) -> None:
    default_trainer(refresh_rate).fit(AsTheDocsShow(), loader)


def with_ignite(data: tnl.DataModule) -> None:
    network = nn.Linear(784, 10)
    engine = ignite.engine.create_supervised_trainer(
        network,
        torch.optim.SGD(network.parameters(), lr=0.2),
        nn.CrossEntropyLoss(),
        prepare_batch=lambda batch, **_: (batch["input"], batch["target"]),
        output_transform=lambda _, target, output, loss: (output, target, loss.item()),
    )
    ignite.metrics.Accuracy(lambda result: result[:2]).attach(engine, "accuracy")
    ignite.metrics.Average(lambda result: result[2]).attach(engine, "loss")
    engine.run(data.train_dataloader())


def plain_loop(data: tnl.DataModule) -> None:
    network = nn.Linear(784, 10)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.2)
    for batch in data.train_dataloader():
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(batch["input"]), batch["target"]).backward()
        optimizer.step()


def row(batch_size: int, refresh_rate: int) -> list[Any]:
    images, labels = (each[: 470 * batch_size] for each in fashion_mnist())
    images = images / 256
    loader = DataLoader(TensorDataset(images, labels), batch_size, shuffle=True)
    data = tnl.DataModule(tnl.TensorDataset({"input": images, "target": labels}), batch_size=batch_size)
    contenders = {
        "ours": partial(ours, data, refresh_rate),
        "lightning": partial(with_lightning, loader, refresh_rate),
    } | {peer.__name__: partial(peer, data) for peer in (with_ignite, plain_loop, bare_trainer)}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        open(os.devnull, "w") as nowhere,
        contextlib.redirect_stdout(nowhere),
    ):
        own, *others = race(contenders, rounds=7).values()
    ratios = (f"{other / own:.2f}×" for other in others)
    return [batch_size, refresh_rate, duration(own / len(loader)), *ratios]


if __name__ == "__main__":
    print(machine())
    peers = ["Lightning as its docs show", "Ignite", "Plain loop, no metrics", "Bare Trainer"]
    table(
        ["Batch", "Steps to a redraw of the bar", "Our step", *peers],
        (row(int(size), rate) for size in sys.argv[1:] or [16, 128, 1024] for rate in (1, 50)),
    )
