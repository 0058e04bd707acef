"""Experiments with every source of drift switched on, and what to compare when they end."""

import random
from functools import partial

import numpy as np
import torch
import torchmetrics
from lightning.pytorch import Callback
from torch import nn
from torch.optim import lr_scheduler

import tn_lightning as tnl
from tests.support import SYMBOLS, PlainTagger, Tagger, documents, points

ONE_CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.05)
PLATEAU = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.999)


def jitter(features):
    return features + 0.1 * (torch.rand(4) + np.random.rand() + random.random())


def classifier(scheduler=ONE_CYCLE, workers=0, width=4, dropout=0.3, seed=None):
    network = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 3))
    meters = {"error": tnl.ClassErrorMeter(), "recall": torchmetrics.Recall("multiclass", num_classes=3)}
    engine = tnl.OptimEngine(network, nn.CrossEntropyLoss(), scheduler=scheduler, meters=meters)
    train = tnl.TensorDataset(points(17)).balance("target").transform(jitter, key="input")
    val = tnl.TensorDataset(points(5, seed=1))
    return engine, tnl.DataModule(train, val, predict=val, batch_size=width, num_workers=workers, seed=seed)


class LearnedStartTagger(PlainTagger):
    """Has a learned initial state, and its lanes on axis 0."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.first = nn.Parameter(torch.randn(2, 6))

    def initial_state(self, lanes):
        return self.first.expand(lanes, 2, 6)

    def forward(self, input, state):
        output, state = super().forward(input, state.transpose(0, 1).contiguous().split(1))
        return output, torch.cat(state).transpose(0, 1)


def tagger(
    scheduler=ONE_CYCLE, workers=0, width=4, dropout=0.3, seed=None, network=Tagger, labelled=False, horizon=0
):
    meters = {"perplexity": tnl.PerplexityMeter(), "counts": tnl.ConfusionMeter(SYMBOLS)}
    engine = tnl.TBPTTEngine(
        network(dropout), nn.CrossEntropyLoss(), scheduler=scheduler, meters=meters, horizon=horizon
    )
    train, val = (
        documents([15, 9, 7, 4, 3, 2, 1], labelled=labelled),
        documents([5, 0, 3, 1], seed=1, labelled=labelled),
    )
    data = tnl.SequenceDataModule(
        train, val, predict=val, lanes=width, chunk=3, num_workers=workers, seed=seed
    )
    return engine, data


EXPERIMENTS = {
    "classifier": classifier,
    "tagger": tagger,
    "plain tagger": partial(tagger, network=PlainTagger),
    "labelled": partial(tagger, labelled=True),
    "horizon": partial(tagger, network=LearnedStartTagger, horizon=4),
}


class Diary(tnl.HookCallback):
    """Notes each event with its figures and a draw from every generator. It is saved with checkpoints."""

    def __init__(self):
        self.entries = []

    def note(self, event, state, *figures):
        draws = torch.rand(()).item(), float(np.random.rand()), random.random()
        self.entries.append([event, state.stage, state.epoch, state.t, *figures, *draws])

    def on_start_epoch(self, state):
        self.note("start", state)

    def on_forward_criterion(self, state):
        self.note("loss", state, state.loss.item())

    def on_update(self, state):
        self.note("update", state, state.optimizer.param_groups[0]["lr"])

    def on_end_epoch(self, state):
        meters = [*state.meters.values(), *state.val_meters.values()]
        self.note(
            "end",
            state,
            [
                torch.as_tensor(each.compute()).tolist()
                if not isinstance(each.compute(), dict)
                else str(each.compute())
                for each in meters
            ],
        )

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state_dict):
        self.entries = state_dict["entries"]


class SaveEverywhere(Callback):
    """Writes a checkpoint at every point between batches."""

    def __init__(self, folder):
        self.folder, self.paths = folder, []

    def save(self, trainer, *_):
        if not trainer.sanity_checking:
            self.paths.append(f"{self.folder}/{len(self.paths)}.ckpt")
            trainer.save_checkpoint(self.paths[-1], weights_only=False)

    on_train_epoch_start = on_train_batch_end = on_validation_start = on_validation_end = (
        on_train_epoch_end
    ) = save


def outcome(trainer):
    """All that must be the same at the end of an unbroken and a resumed run."""
    return {
        "weights": dict(trainer.lightning_module.state_dict()),
        "optimizer": trainer.optimizers[0].state_dict()["state"],
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "schedule": trainer.lr_scheduler_configs[0].scheduler.last_epoch,
        "figures": dict(trainer.callback_metrics),
        "step": trainer.global_step,
    }
