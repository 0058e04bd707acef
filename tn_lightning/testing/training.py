"""The contract checks for what takes part in training: engines, hooks, optimizers and schedulers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from ..data import TensorDataset
from ..data.datamodule import DataModule
from ..engine import OptimEngine
from .promises import pickled, promise, require, same, sandbox
from .resume import QUIET, check_resume


def toy_data(batch_size: int = 8) -> DataModule:
    """Return 24 samples of a problem that a linear layer from 4 numbers to 3 classes can learn."""
    points = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    samples = TensorDataset({"input": points, "target": points[:, :3].argmax(1)})
    return DataModule(samples, samples, samples, batch_size=batch_size)


def _toy_engine(
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam, **options: Any
) -> OptimEngine:
    return OptimEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), optimizer, **options)


def _check_learns(engine: LightningModule, data: LightningDataModule, who: str) -> None:
    with promise(f"{who} must lower the validation loss of an easy problem"):
        trainer = Trainer(**QUIET, max_epochs=3, enable_checkpointing=False)
        before = trainer.validate(engine, data, verbose=False)[0]["val/loss"]
        trainer.fit(engine, data)
        after = trainer.validate(engine, data, verbose=False)[0]["val/loss"]
        require(after < before, f"it goes from {before:.6g} to {after:.6g}")


def check_engine(
    make: Callable[[], LightningModule], data: Callable[[], LightningDataModule] = toy_data
) -> None:
    """Check that an engine learns, logs "val/loss", survives pickling and resumes from every step.

    Args:
        make: Builds the engine, anew on each call.
        data: Builds a data module with a few batches to train and validate on. By default a sample is 4
            numbers and one of 3 classes.

    Example:
        >>> check_engine(lambda: tnl.SGDEngine(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=0.1))
    """
    with sandbox():
        with promise("An engine must survive pickling, which is how it reaches a spawned process"):
            engine = pickled(make())
        _check_learns(engine, data(), "An engine")
    check_resume(lambda: (make(), data()))


def check_hook(make: Callable[[], Callback]) -> None:
    """Check that a hook runs in every stage, with a logger or none, and resumes from every step.

    A hook that counts or remembers must keep that in its `state_dict`, as tensors and plain values.

    Args:
        make: Builds the hook, anew on each call.

    Example:
        >>> check_hook(tnl.Histograms)
    """
    with sandbox() as folder:
        with promise("A hook must survive pickling, which is how it reaches a spawned process"):
            hook = pickled(make())
        with promise("A hook must run in training, validation and test"):
            options: dict[str, Any] = QUIET | {"logger": TensorBoardLogger(folder), "log_every_n_steps": 1}
            trainer = Trainer(**options, max_epochs=1, callbacks=[hook], default_root_dir=folder)
            engine, data = _toy_engine(), toy_data()
            trainer.fit(engine, data)
            trainer.test(engine, data, verbose=False)
    check_resume(lambda: (_toy_engine(), toy_data(), [make()]))


def check_optimizer(make: Callable[..., torch.optim.Optimizer]) -> None:
    """Check that an optimizer descends, moves only what has a gradient, and resumes from every step.

    Args:
        make: Builds the optimizer from a list of parameters, as an engine's `optimizer` does.

    Example:
        >>> check_optimizer(torch.optim.Adam)
    """
    with sandbox():
        with promise("step(closure) must return the loss, and move only parameters that have a gradient"):
            used, unused = nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2, 2))
            optimizer = make([used, unused])

            def closure() -> Any:
                optimizer.zero_grad()
                loss = used.square().sum()
                loss.backward()
                return loss

            result: Any = optimizer.step(closure)
            require(result is not None and torch.as_tensor(result).item() == 4, f"it returns {result}, not 4")
            same(unused.detach(), torch.ones(2, 2), where="a parameter without a gradient")
        _check_learns(_toy_engine(make), toy_data(batch_size=24), "An optimizer")
    check_resume(lambda: (_toy_engine(make), toy_data()))


def check_scheduler(make: Callable[..., torch.optim.lr_scheduler.LRScheduler]) -> None:
    """Check that a scheduler keeps the rate finite and not negative, and resumes from every step.

    Args:
        make: Builds the scheduler from the optimizer, and from `total_steps` if it takes that.

    Example:
        >>> check_scheduler(torch.optim.lr_scheduler.LinearLR)
    """
    with sandbox(), promise("A scheduler must keep the learning rate finite, and never below 0"):
        engine, rates = _toy_engine(scheduler=make, scheduler_interval="step"), []
        engine.hooks.on_backward(lambda state: rates.append(float(state.optimizer.param_groups[0]["lr"])))
        Trainer(**QUIET, max_epochs=4, enable_checkpointing=False).fit(engine, toy_data())
        require(all(0 <= rate < math.inf for rate in rates) and any(rates), f"the rates are {rates}")
    check_resume(lambda: (_toy_engine(scheduler=make, scheduler_interval="step"), toy_data()))
