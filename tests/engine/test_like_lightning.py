"""One network, data and seed in a plain LightningModule and in an engine, under every flag and callback."""

import inspect
from datetime import timedelta
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as shipped
from lightning.pytorch import strategies
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import tn_lightning as tnl
from tests.support import points, trainer

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:You are trying to `self.log.*barebones",
    "ignore:Anomaly Detection has been enabled",
    "ignore:You requested to overfit",
    "ignore:SWA is currently only supported every epoch",
    "ignore:Checkpoint directory .* exists",
    "ignore:`.fit.ckpt_path=None.` was called without a model",
    'ignore:.fit.ckpt_path="last". is set',
    "ignore:When using the `ThroughputMonitor`",
)

MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.batch_size = 4

    def train_dataloader(self):
        return DataLoader(TensorDataset(*points(16).values()), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*points(8, seed=1).values()), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class HasBackbone:
    flops_per_batch = 1

    @property
    def backbone(self):
        return self.network[0]


class Plain(HasBackbone, lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network, self.lr = network, 0.1

    def training_step(self, batch):
        return cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test/loss", self.training_step(batch))

    def predict_step(self, batch):
        return self.network(batch[0])

    def configure_optimizers(self):
        optimizer = MOMENTUM([each for each in self.parameters() if each.requires_grad], lr=self.lr)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": DECAY(optimizer), "interval": "step"}}


class Engine(HasBackbone, tnl.OptimEngine):
    def __init__(self, network):
        super().__init__(network, cross_entropy, MOMENTUM, lr=0.1, scheduler=DECAY, scheduler_interval="step")


class OwnStep(Engine):
    def training_step(self, batch):
        return cross_entropy(self(batch[0]), batch[1])


def outcome(kind, options):
    lightning.seed_everything(0, verbose=False)
    module = kind(nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.BatchNorm1d(8), nn.Linear(8, 3)))
    options = {"max_epochs": 3} | options()
    if any(isinstance(each, shipped.StochasticWeightAveraging) for each in options.get("callbacks", ())):
        module.network[2] = nn.Identity()  # Its batch-norm epoch runs one batch too many, in any module.
    fit, data = trainer(**options), Data()
    fit.fit(module, data)
    return {
        "weights": dict(module.network.state_dict()),
        "rates": [group["lr"] for group in fit.optimizers[0].param_groups],
        "steps": [fit.global_step, fit.current_epoch, data.batch_size],
        "test": fit.test(module, data, verbose=False),
        "predictions": fit.predict(module, data),
    }


def assert_alike(options, kinds=(Engine, OwnStep)):
    expected = outcome(Plain, options)
    for kind in kinds:
        torch.testing.assert_close(outcome(kind, options), expected, rtol=1e-4, atol=1e-5)


def scaled():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**17))


FLAGS = {
    "accelerator devices num_nodes strategy": lambda: {"strategy": strategies.SingleDeviceStrategy()},
    "accumulate_grad_batches": lambda: {"accumulate_grad_batches": 2},
    "barebones": lambda: {"barebones": True, "log_every_n_steps": None},
    "benchmark deterministic": lambda: {"benchmark": False, "deterministic": False},
    "check_val_every_n_epoch": lambda: {"check_val_every_n_epoch": 2},
    "default_root_dir enable_checkpointing": lambda: {
        "default_root_dir": "root",
        "enable_checkpointing": True,
    },
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "enable_model_summary enable_progress_bar": lambda: {
        "enable_model_summary": True,
        "enable_progress_bar": True,
    },
    "fast_dev_run": lambda: {"fast_dev_run": 2},
    "gradient_clip_val": lambda: {"gradient_clip_val": 0.1},
    "gradient_clip_algorithm": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "inference_mode": lambda: {"inference_mode": False},
    "limit_train_batches limit_val_batches": lambda: {"limit_train_batches": 0.5, "limit_val_batches": 1},
    "limit_test_batches limit_predict_batches": lambda: {"limit_test_batches": 1, "limit_predict_batches": 1},
    "logger log_every_n_steps enable_autolog_hparams": lambda: {
        "logger": CSVLogger("."),
        "log_every_n_steps": 3,
        "enable_autolog_hparams": False,
    },
    "max_epochs max_steps": lambda: {"max_epochs": 2, "max_steps": 6},
    "max_time min_steps": lambda: {"max_time": timedelta(0), "min_steps": 5},
    "min_epochs": lambda: {"max_time": timedelta(0), "min_epochs": 2},
    "model_registry": lambda: {"model_registry": "name"},
    "num_sanity_val_steps": lambda: {"num_sanity_val_steps": -1},
    "overfit_batches": lambda: {"overfit_batches": 1},
    "plugins": lambda: {"plugins": [scaled()]},
    "precision": lambda: {"precision": "64-true"},
    "precision, mixed": lambda: {"precision": "bf16-mixed"},
    "profiler": lambda: {"profiler": "simple"},
    "reload_dataloaders_every_n_epochs": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "sync_batchnorm use_distributed_sampler": lambda: {
        "sync_batchnorm": True,
        "use_distributed_sampler": False,
    },
    "val_check_interval": lambda: {"val_check_interval": 2},
}


class Unfreeze(shipped.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Writer(shipped.BasePredictionWriter):
    def write_on_batch_end(self, *_):
        pass


def halve_gradients(trainer, module):
    for parameter in module.parameters():
        parameter.grad /= 2


CALLBACKS = {
    "BackboneFinetuning": lambda: shipped.BackboneFinetuning(1),
    "BaseFinetuning": Unfreeze,
    "BasePredictionWriter": Writer,
    "BatchSizeFinder": lambda: shipped.BatchSizeFinder(init_val=4, max_trials=1),
    "Callback": shipped.Callback,
    "Checkpoint": shipped.Checkpoint,
    "DeviceStatsMonitor": shipped.DeviceStatsMonitor,
    "EarlyStopping": lambda: shipped.EarlyStopping("val/loss", min_delta=9, patience=1),
    "EMAWeightAveraging": lambda: shipped.EMAWeightAveraging(decay=0.5),
    "GradientAccumulationScheduler": lambda: shipped.GradientAccumulationScheduler({1: 2, 2: 4}),
    "LambdaCallback": lambda: shipped.LambdaCallback(on_after_backward=halve_gradients),
    "LearningRateFinder": lambda: shipped.LearningRateFinder(num_training_steps=20, max_lr=0.5),
    "LearningRateMonitor": shipped.LearningRateMonitor,
    "ModelCheckpoint": lambda: shipped.ModelCheckpoint(".", monitor="val/loss", every_n_epochs=1),
    "ModelPruning": lambda: shipped.ModelPruning("l1_unstructured", amount=0.2),
    "ModelSummary": shipped.ModelSummary,
    "OnExceptionCheckpoint": lambda: shipped.OnExceptionCheckpoint("."),
    "ProgressBar": lambda: type("Silent", (shipped.ProgressBar,), {"disable": print, "enable": print})(),
    "RichModelSummary": shipped.RichModelSummary,
    "RichProgressBar": shipped.RichProgressBar,
    "SpikeDetection": lambda: shipped.SpikeDetection(atol=100),
    "StochasticWeightAveraging": lambda: shipped.StochasticWeightAveraging(0.05, 1, annealing_epochs=2),
    "ThroughputMonitor": lambda: shipped.ThroughputMonitor(lambda batch: len(batch[0])),
    "Timer": lambda: shipped.Timer(timedelta(0), interval="epoch"),
    "TQDMProgressBar": shipped.TQDMProgressBar,
    "WeightAveraging": shipped.WeightAveraging,
}


def test_no_flag_and_no_callback_is_left_out():
    flags = {name for names in FLAGS for name in names.split(",")[0].split()}
    assert flags | {"callbacks"} == set(inspect.signature(lightning.Trainer).parameters)
    assert set(CALLBACKS) == set(shipped.__all__)


@pytest.mark.parametrize("flags", FLAGS)
def test_a_flag(flags):
    assert_alike(FLAGS[flags])


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_callback(name):
    if name.startswith("Rich"):
        pytest.importorskip("rich")

    def options():
        callback = CALLBACKS[name]()
        return {
            "callbacks": [callback],
            "logger": CSVLogger("."),
            "enable_checkpointing": isinstance(callback, shipped.Checkpoint),
            "enable_progress_bar": isinstance(callback, shipped.ProgressBar),
        }

    assert_alike(options)


@pytest.mark.parametrize(
    "strategy",
    [
        strategies.ModelParallelStrategy,
        strategies.DeepSpeedStrategy,
        strategies.FSDPStrategy,
        strategies.XLAStrategy,
    ],
)
def test_another_strategy_is_refused_by_name(strategy, monkeypatch):
    fit, engine = trainer(), Engine(nn.Linear(4, 3))
    # Most of them cannot be built without their hardware or their package.
    monkeypatch.setattr(lightning.Trainer, "strategy", object.__new__(strategy))
    engine.trainer = fit
    with pytest.raises(ValueError, match=f"does not run under {strategy.__name__}.*one device or DDP"):
        engine.configure_callbacks()
