"""Every private name of Lightning's that this library uses. A test names each of them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from .tree import tensors

T = TypeVar("T")
_TRANSFER = LightningModule.transfer_batch_to_device


class HostCopyModule(LightningModule):
    """Remembers the CPU side of the latest batch, so that reading its targets does not wait for a GPU.

    Lightning warns of any module that overrides the public `transfer_batch_to_device` beside a data module.
    """

    def __init__(self) -> None:
        super().__init__()
        self.host_copies: dict[int, tuple[Tensor, Tensor]] = {}

    def host_copy(self, value: T) -> T | Tensor:
        """Return the tensor that a value was copied from, or else the value itself."""
        return self.host_copies.get(id(value), (value, value))[1]

    def _call_batch_hook(self, hook_name: str, *args: Any) -> Any:
        if hook_name != "transfer_batch_to_device":
            return super()._call_batch_hook(hook_name, *args)
        batch, device = args[:2]
        owners = self, getattr(self._trainer, "datamodule", None) or self
        if device.type == "cpu" and all(type(each).transfer_batch_to_device is _TRANSFER for each in owners):
            return batch  # Lightning's walk through it would cost a twentieth of a small step.
        moved = super()._call_batch_hook(hook_name, *args)
        pairs = zip(tensors(moved), tensors(batch), strict=False)
        self.host_copies = {
            id(new): (new, old) for new, old in pairs if not new.is_cpu and new.shape == old.shape
        }
        return moved


def rewrite_counters(
    checkpoint: dict[str, Any],
    *,
    epochs: int,
    in_epoch: bool,
    batches: int,
    total_batches: int,
    exhausted: bool,
    may_validate: bool,
) -> None:
    """Make the Trainer that loads a checkpoint go on from this position.

    Lightning infers from its counters where a checkpoint was written, and loses or repeats a validation,
    an epoch's end or the rest of an epoch in several cases. These are the two forms that it resumes right.
    """

    def counts(done: int, begun: bool = False) -> dict[str, int]:
        return {"ready": done + begun, "started": done + begun, "processed": done, "completed": done}

    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = {"total": counts(epochs, in_epoch), "current": counts(epochs, in_epoch)}
    loop["epoch_loop.batch_progress"] = {
        "total": counts(total_batches),
        "current": counts(batches),
        "is_last_batch": exhausted,
    }
    # A validation batch that was begun makes Lightning validate first, if one is due after this batch.
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": counts(0, may_validate),
        "current": counts(0),
        "is_last_batch": False,
    }


def has_loader_states(checkpoint: dict[str, Any]) -> bool:
    """Return whether a checkpoint holds the training loaders' own states."""
    return "combined_loader" in checkpoint["loops"]["fit_loop"]["state_dict"]


def forget_loader_states(checkpoint: dict[str, Any]) -> None:
    """Keep Lightning from restoring the training loaders' own states."""
    checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)


def end_restart(trainer: Trainer) -> None:
    """Make the loops of a resumed run behave like those of an unbroken one from here on."""
    trainer.fit_loop.on_iteration_done()
    trainer.fit_loop.epoch_loop.on_iteration_done()


def reopen_training_pass(trainer: Trainer) -> None:
    """Start the pass again that Lightning has opened before it knew the position."""
    iter(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]


def skip_training_batch(trainer: Trainer) -> Any:
    """Take the next batch out of the open pass without counting it. Return None if there is none."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    batch, *_ = next(fetcher, [None])
    fetcher.fetched -= 1
    return batch


def close_training_pass(trainer: Trainer) -> None:
    """Make the Trainer find no more batches in this epoch."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    fetcher.reset()
    fetcher.done = True


def reopen_evaluation_pass(trainer: Trainer) -> None:
    """Start the pass again that a validation or test has opened."""
    iter(trainer._evaluation_loop._data_fetcher)  # type: ignore[arg-type]


def set_log_step(trainer: Trainer, step: int) -> None:
    """Set the step that `self.log` writes at, which otherwise drifts on a resume."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def lift_limits(trainer: Trainer) -> Callable[[], None]:
    """Let a Trainer that is done enter its loop, and return a function that puts its limits back."""
    loop = trainer.fit_loop

    def put(max_epochs: int | None, max_steps: int, should_stop: bool, val_check_batch: float | None) -> None:
        loop.max_epochs, loop.epoch_loop.max_steps, trainer.should_stop = max_epochs, max_steps, should_stop
        if limits[2]:
            trainer.val_check_batch = val_check_batch

    limits = loop.max_epochs, loop.max_steps, trainer.should_stop, trainer.val_check_batch
    put(-1, -1, False, 1)  # A run that is told to stop validates once more.
    return lambda: put(*limits)


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep a Trainer from installing its signal handlers, which broadcast from a single process."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def predictions_so_far(trainer: Trainer) -> list[tuple[list[Any], list[list[int]]]]:
    """Return each loader's own lists of predictions and of batch indices, which writers get."""
    loop = trainer.predict_loop
    return list(zip(loop._predictions, loop.epoch_batch_indices, strict=True))


def set_sampler_epoch(trainer: Trainer, epoch: int) -> None:
    """Call `set_epoch` on the training loaders' samplers, which Lightning does after opening a pass."""
    for loader in CombinedLoader(trainer.train_dataloader).flattened:
        _set_sampler_epoch(loader, epoch)


def loaded_step(trainer: Trainer) -> int:
    """Return the step of the checkpoint that is being restored, before the Trainer's counters have it."""
    return trainer._checkpoint_connector._loaded_checkpoint.get("global_step", trainer.global_step)


def position(trainer: Trainer, epoch: int | None) -> tuple[int, int]:
    """Return the epoch and the batch with which a Trainer would go on, given a loader's epoch."""
    loop: Any = trainer.fit_loop
    batches = loop.epoch_loop.batch_progress
    if epoch is None or (batches.is_last_batch and batches.current.processed == batches.current.ready):
        return loop.epoch_progress.current.started, 0
    return epoch, batches.current.processed


def batch_sampler_showing(batch_idx: int, indices: list[int]) -> object:
    """Return the one kind of `batch_sampler` from which prediction writers get a batch's indices."""
    sampler = _IndexBatchSamplerWrapper(SimpleNamespace())
    sampler.seen_batch_indices = {batch_idx: indices}  # type: ignore[assignment]
    return sampler
