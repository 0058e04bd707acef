"""A plain LightningModule that notes what it is given, and data whose samples are their own numbers."""

import lightning
import torch
from lightning.pytorch import Callback

import tn_lightning as tnl


def numbers(count):
    return tnl.TensorDataset({"input": torch.arange(count), "target": torch.arange(count) % 4 // 3})


def values(batch):
    """The inputs of a batch, or the scored ones of a chunk."""
    return (batch.input[batch.mask] if isinstance(batch, tnl.Chunk) else batch["input"]).tolist()


def flat(loader):
    return [value for batch in loader for value in values(batch)]


def numbered(lengths):
    return [
        {"input": 1000 * index + torch.arange(length), "target": torch.zeros(length)}
        for index, length in enumerate(lengths)
    ]


class Noting(lightning.LightningModule):
    """Keeps the values of each training batch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def training_step(self, batch):
        self.seen.append(values(batch))
        return self.weight**2

    def predict_step(self, batch):
        return values(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Validating(Noting):
    def validation_step(self, batch):
        pass

    test_step = validation_step


class SaveEachBatch(Callback):
    """Writes `N.ckpt` after N batches of the run, and `end-N.ckpt` at the end of the N-th epoch."""

    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt", weights_only=False)

    def on_train_epoch_end(self, trainer, _):
        trainer.save_checkpoint(f"end-{trainer.current_epoch}.ckpt", weights_only=False)


def engine():
    """An engine that keeps the values of each training batch, and whose weight depends on their order."""

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, input):
            return self.weight * input.float().cos()

    built = tnl.SGDEngine(Network(), lambda output, _: (output - 1).square().mean(), lr=0.1)
    built.seen = []
    built.hooks.on_forward(lambda state: state.training and built.seen.append(values(state.sample)))
    return built


def sample(number):
    return {"input": torch.tensor(number), "target": torch.tensor(0)}
