"""The check that a run resumes exactly from every step."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import Checkpoint

from .._internal.rng import seed
from .promises import promise, require, same, sandbox

QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def check_resume(build: Callable[[], Sequence[Any]], *, every: int = 1, **trainer: Any) -> int:
    """Check that training ends with the same bits from every checkpoint as it does unbroken.

    The run is saved after each batch, each validation and each epoch, and then finished from each of those
    files by new objects, with the global generators elsewhere. Compared are the weights, the optimizer, the
    scheduler, the last logged metrics and the callbacks' public numbers. The time grows with the square of
    the run's length, so keep it to a few dozen batches.

    Args:
        build: Makes `(engine, data)` or `(engine, data, callbacks)`, anew on each call. The generators are
            seeded alike before each.
        every: Resume from every n-th checkpoint only.
        **trainer: The Trainer's arguments. By default, two epochs on the CPU.

    Returns:
        How many checkpoints were resumed from.

    Raises:
        AssertionError: At the first checkpoint that leads elsewhere, naming it and what differs.

    Example:
        >>> data = [{"input": torch.randn(4), "target": torch.randn(1)} for _ in range(4)]
        >>> def build():
        ...     return tnl.OptimEngine(nn.Linear(4, 1), nn.MSELoss()), tnl.DataModule(data, batch_size=2)
        >>> check_resume(build, max_epochs=1)
        3
    """
    if "callbacks" in trainer:
        raise TypeError("check_resume needs new callbacks for each run; return them third from `build`.")
    options = QUIET | ({} if "max_steps" in trainer else {"max_epochs": 2}) | trainer
    with sandbox() as folder:
        options["default_root_dir"] = folder
        saver = _SaveAlways(folder)
        wanted = _finish(build, options, saver, None)
        require(saver.saved, "The run has no training step to resume from.")
        chosen = list(saver.saved.items())[::every]
        for path, position in chosen:
            with promise(f"A run that resumes from {position} must end as the unbroken one"):
                got = _finish(build, options, _SaveAlways(None), path)
                for name, value in got.items():
                    same(value, wanted[name], where=name)
    return len(chosen)


def _finish(
    build: Callable[[], Sequence[Any]], options: dict[str, Any], saver: "_SaveAlways", path: Path | None
) -> dict[str, Any]:
    seed_everything(0, verbose=False)
    engine, data, *rest = build()
    callbacks: list[Callback] = list(rest[0]) if rest else []
    if path is not None:
        seed(1)
    trainer = Trainer(**options, callbacks=[*callbacks, saver])
    trainer.fit(engine, data, ckpt_path=path, weights_only=True)
    outcome = {
        "the step": trainer.global_step,
        "state_dict": engine.state_dict(),
        "the optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
        "the schedulers": [_numbers(each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs],
    }
    if saver.started:  # Lightning skips a run that has no steps left.
        outcome["the metrics"] = {name: float(value) for name, value in trainer.callback_metrics.items()}
        outcome["the callbacks"] = [_numbers(vars(callback)) for callback in callbacks]
    return copy.deepcopy(outcome)


def _numbers(attributes: dict[str, Any]) -> dict[str, Any]:
    def numeric(value: object) -> bool:
        return (
            all(map(numeric, value))
            if isinstance(value, list)
            else isinstance(value, int | float | torch.Tensor)
        )

    return {name: value for name, value in attributes.items() if name[0] != "_" and numeric(value)}


class _SaveAlways(Checkpoint):
    """Saves at every point between batches, if it has a folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.saved: dict[Path, str] = {}
        self.started = False
        self._batches = 0

    def _save(self, trainer: Trainer, position: str) -> None:
        # Lightning does not save a request to stop, so the run would go on.
        if self.folder is not None and not trainer.should_stop:
            path = self.folder / f"{len(self.saved)}.ckpt"
            trainer.save_checkpoint(path)
            self.saved[path] = f"{position} of epoch {trainer.current_epoch}"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, index: int
    ) -> None:
        self._batches = index + 1
        self._save(trainer, f"the end of batch {self._batches}")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._save(trainer, f"the validation after batch {self._batches}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, "the end")
