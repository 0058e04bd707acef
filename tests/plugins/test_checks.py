"""The built-ins pass the contract checks, and each check catches plugins that are wrong on purpose."""

import random
import threading
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

import tn_lightning as tnl
from tn_lightning import registry, testing
from tn_lightning.kinds import KINDS
from tn_lightning.recipes import Recipe
from tn_lightning.recurrent.lstm import TorchBackend
from tn_lightning.testing.training import toy_data

BUILT_IN = [entry for entry in registry.entries() if entry.distribution == registry.CORE]
WRONG = []


@pytest.mark.parametrize("entry", BUILT_IN, ids=lambda entry: f"{entry.kind}-{entry.name}")
def test_a_built_in_passes_and_leaves_no_file(entry):
    testing.check_plugin(entry.kind, entry.full_name)
    assert not list(Path().iterdir())


def wrong(kind, message, **example):
    def note(plugin):
        plugin.example = staticmethod(lambda folder: example)
        WRONG.append(pytest.param(kind, plugin, message, id=f"{kind}-{plugin.__name__}"))
        return plugin

    return note


class Numbers(tnl.Dataset):
    def __init__(self):
        self.values = torch.arange(40.0).reshape(20, 2)

    def size(self):
        return 20

    def get(self, index):
        return {"input": self.values[index]}


@wrong("datasets", "get_batch.* must equal those samples")
class SortsItsBatch(Numbers):
    def get_batch(self, indices):
        return {"input": self.values[np.sort(indices)]}


@wrong("datasets", "get_batch.*dtype")
class BatchOfAnotherType(Numbers):
    def get_batch(self, indices):
        return {"input": self.values[indices].double()}


@wrong("datasets", "a sample at each index")
class CountsOneTooMany(Numbers):
    def size(self):
        return 21


@wrong("datasets", "must not depend on what was read before")
class ReusesItsBuffer(Numbers):
    buffer = torch.zeros(2)

    def get(self, index):
        return self.buffer.copy_(self.values[index])


@wrong("datasets", "pickling")
class HoldsALock(Numbers):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@wrong("transforms", "not declared random")
def draws_undeclared():
    return lambda batch: batch + random.random()


@wrong("transforms", "same input and seed", random=True)
def has_its_own_generator():
    generator = np.random.default_rng()
    return lambda batch: batch + generator.random()


@wrong("transforms", "that row alone", batched=True)
def mixes_rows():
    return lambda batch: batch - batch.mean(0)


class Sums(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, output, target):
        self.total += output.sum()
        self.count += len(output)

    def compute(self):
        return self.total / self.count


@wrong("meters", "how the rows are batched")
class MeanOfMeans(Sums):
    def update(self, output, target):
        self.total += output.mean()
        self.count += 1


@wrong("meters", "After reset")
class NeverForgets(Sums):
    def reset(self):
        self._computed = None


@wrong("meters", "leave it unchanged")
class ChangesTheOutput(Sums):
    def update(self, output, target):
        super().update(output.abs_(), target)


@wrong("meters", "Reading a meter's value")
class DividesInPlace(Sums):
    def compute(self):
        return self.total.div_(self.count)


@wrong("meters", "states from add_state")
class KeepsASecret(Sums):
    rows = 0

    def update(self, output, target):
        self.total += output.sum()
        self.rows += len(output)

    def compute(self):
        return self.total / self.rows

    def reset(self):
        super().reset()
        self.rows = 0


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)


@wrong("networks", "spare gets none")
class UnusedParameter(Layer):
    def __init__(self):
        super().__init__()
        self.spare = nn.Parameter(torch.ones(1))


@wrong("networks", "same output again")
class AlwaysDrops(Layer):
    def forward(self, input):
        return nn.functional.dropout(super().forward(input))


@wrong("networks", "state_dict")
class UnsavedProjection(Layer):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(3, 3)

    def forward(self, input):
        return super().forward(input) @ self.projection


@wrong("networks", "other samples")
class SoftmaxOverTheBatch(Layer):
    def forward(self, input):
        return super().forward(input).softmax(0)


@wrong("networks", "Carrying the state", inputs=(torch.ones(5, 3, 4),))
class DropsItsState(nn.GRU):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, input, state=None):
        return super().forward(input)


@wrong("criteria", "mean over rows")
def sums_its_rows():
    return lambda output, target: nn.functional.cross_entropy(output, target, reduction="sum")


@wrong("criteria", "finite gradient")
def has_no_gradient():
    return lambda output, target: (output.argmax(1) != target).float().mean()


@wrong("optimizers", "must lower")
def climbs(parameters):
    return torch.optim.SGD(parameters, 0.1, maximize=True)


@wrong("optimizers", "must return the loss")
class DropsTheLoss(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)


@wrong("optimizers", "resumes from the end of batch 1 of epoch 0")
class CountsOutsideItsState(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        return super().step(closure)


@wrong("schedulers", "never below 0")
def goes_negative(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 5)


@wrong("schedulers", "resumes from")
def counts_in_a_closure(optimizer):
    factors = iter(range(1, 100))
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / next(factors))


@wrong("engines", "resumes from")
class WarmsUpByItsOwnCount(tnl.OptimEngine):
    seen = 0

    def compute_loss(self, state):
        self.seen += state.training
        return super().compute_loss(state) * (self.seen if state.training else 1)


@wrong("hooks", r"resumes from .*\['count'\] is 5, not 6")
class ForgetsItsCount(tnl.HookCallback):
    count = 0

    def on_update(self, state):
        self.count += 1


@wrong("hooks", "training, validation and test")
class AssumesTraining(tnl.HookCallback):
    def on_forward(self, state):
        assert state.optimizer.param_groups


@wrong("hooks", "Weights only load failed")
class SavesAnObject(tnl.HookCallback):
    def state_dict(self):
        return {"where": Path("here")}


@wrong("datamodules", "resumes from")
class ForgetsItsCurriculum(lightning.LightningDataModule):
    level = 0

    def harder(self, samples):
        self.level += 1
        return torch.stack([each["input"] for each in samples]) * self.level

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Numbers(), 4, collate_fn=self.harder)


@wrong("datamodules", "same seed")
def shuffles_by_the_clock():
    return tnl.DataModule(Numbers().shuffle(seed=random.SystemRandom().randrange(2**32)), batch_size=4)


class Lines(tnl.LogView):
    def __init__(self, path):
        self.path = path

    def write(self, record):
        with self.path.open("a", encoding="utf-8") as file:
            print(record, file=file)


@wrong("log_views", "must append")
class Overwrites(Lines):
    def write(self, record):
        self.path.write_text(ascii(record))


@wrong("log_views", "open nothing in its constructor")
class OpensEarly(Lines):
    def __init__(self, path):
        super().__init__(path)
        path.touch()


@wrong("log_views", "leave the record unchanged")
class TakesTheStep(Lines):
    def write(self, record):
        record.pop("step", None)


@wrong("lstm_backends", "fails")
class SwapsItsStates(TorchBackend):
    def run(self, call):
        output, h, c = super().run(call)
        return output, c, h


def unseeded_layer():
    layer = nn.Linear(4, 3)
    nn.init.constant_(layer.bias[:1], random.SystemRandom().random())
    return layer


@wrong("recipes", "saved config must give the same weights")
class Unrepeatable(Recipe):
    """Its network starts elsewhere each time."""

    @classmethod
    def config_path(cls):
        Path("recipe.yaml").write_text(
            f"data: tn_lightning.testing.training.toy_data\nmodel: {{class_path: sgd, lr: 0.1, criterion: "
            f"cross-entropy, network: {__name__}.unseeded_layer}}"
        )
        return Path("recipe.yaml")


@wrong("recipes", "absent.yaml: No such file")
class LacksItsConfig(Recipe):
    """Its package data is missing."""

    config = "absent.yaml"


@pytest.mark.parametrize(("kind", "plugin", "message"), WRONG)
def test_a_wrong_plugin_is_caught(kind, plugin, message):
    registry.register(kind, "wrong", plugin)
    try:
        with pytest.raises(AssertionError, match=f"(?s){message}"):
            testing.check_plugin(kind, "wrong")
    finally:
        registry.unregister(kind, "wrong")


def test_every_kind_has_a_wrong_plugin():
    assert {each.values[0] for each in WRONG} == set(KINDS)


def test_check_resume_tries_every_place_and_leaves_the_generators_alone():
    def build():
        network = nn.Sequential(nn.Dropout(), nn.Linear(4, 3))
        return tnl.OptimEngine(
            network, nn.CrossEntropyLoss(), meters={"error": tnl.ClassErrorMeter()}
        ), toy_data()

    before = torch.get_rng_state(), random.getstate()
    assert testing.check_resume(build, accumulate_grad_batches=2) == 2 * (3 + 1 + 1)
    assert testing.check_resume(build, max_steps=4, every=2) == 4
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_the_command_checks_by_name_and_takes_arguments(command):
    assert (
        command("plugins", "check", "mse").out
        == "passed criteria tn-lightning:mse\npassed meters tn-lightning:mse\n"
    )
    assert command("plugins", "check", "npz", "--arguments", "{path: points.npz}").status == 0
    failed = command("plugins", "check", "npz", "--kind", "dataset", "--arguments", "{path: text.txt}")
    assert failed.status == 1 and "text.txt: cannot read" in failed.out
