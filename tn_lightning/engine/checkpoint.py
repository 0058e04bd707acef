"""The engine's part of a checkpoint: all that Lightning leaves out and an exact resume needs.

It holds only tensors and primitives, and always describes a moment between two batches. What differs between
processes is gathered from all of them, since only the first one's file is written.
"""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from .._internal import lightning, rng
from .._internal.compiled import plain_name
from .._internal.distributed import all_gather
from ..meters.state import restore, snapshot
from . import plain_loaders
from .cursor import Cursor
from .gradient_weighting import GradientWeighting
from .loss import Weight
from .loss_totals import merged
from .stage import Stages

KEY = "tn_lightning"
FORMAT = 2


@dataclass
class Undo:
    """What a running training batch has changed, as it was before. Only what a save may need is copied.

    Attributes:
        weight: That of the accumulation window.
        scored: Whether this process had added to the window.
        buffers: Copies of the module's buffers, such as BatchNorm's statistics.
        gradients: Copies of the pending gradients.
        impossible: Why the batch can no longer be undone.
    """

    weight: Weight
    scored: bool
    buffers: dict[str, Tensor] | None = None
    gradients: dict[str, Tensor] | None = None
    impossible: str | None = None


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the engine's part of a checkpoint in the present format."""
    if saved["format"] > FORMAT:
        raise ValueError(
            f"The checkpoint has format {saved['format']}, and this release reads up to {FORMAT}; upgrade "
            "tn-lightning."
        )
    if saved["format"] == FORMAT:
        return saved
    # Format 1 has the sums of all processes once, and nothing about the loader or a stop.
    totals = {span: {"loss": sums} for span, sums in saved["loss"].items()}
    nothing: dict[str, Any] = {"epoch": {}, "recent": {}}
    processes = [
        {**part, "loss": nothing if rank else totals, "bookmark": None, "epoch_start": None, "generators": []}
        for rank, part in enumerate(saved["processes"])
    ]
    cursor = {**saved["cursor"], "finished": True}
    return {
        **saved,
        "format": FORMAT,
        "cursor": cursor,
        "processes": processes,
        "stopped_by": [],
        "switched": {},
    }


class TrainingState:
    """All that an engine keeps from one training batch to the next.

    Attributes:
        undo: During a batch, the way back to the moment before it.
        random: The generators' states before the running batch or validation, or restored ones that wait for
            the callbacks of the run's start.
        stopped_by: What has stopped the saved run that this one goes on with.
        epoch_start: For a loader that cannot seek, what the epoch's order follows from.
    """

    def __init__(self, trainer: Trainer, stages: Stages) -> None:
        self.trainer, self.module, self.stages = trainer, trainer.lightning_module, stages
        self.cursor = Cursor()
        self.weighting = GradientWeighting(trainer)
        self.undo: Undo | None = None
        self.random: dict[str, Any] | None = None
        self.stopped_by: list[str] = []
        self._trainable: dict[str, bool] = {}
        self.epoch_start: plain_loaders.EpochStart | None = None

    def start(self) -> None:
        """Note where a run starts, and which parameters it starts to train."""
        self.cursor = Cursor(
            self.trainer.current_epoch, total_batches=self.trainer.fit_loop.total_batch_idx + 1
        )
        self._trainable = {plain_name(k): p.requires_grad for k, p in self.module.named_parameters()}

    def _switched(self) -> dict[str, bool]:
        """Return `requires_grad` where the run has changed it, which no fine-tuning callback restores."""
        if self.undo is not None and not self.module.automatic_optimization:  # An optimizer may be toggled.
            return {}
        now = {plain_name(k): p.requires_grad for k, p in self.module.named_parameters()}
        return {name: flag for name, flag in now.items() if self._trainable.get(name, flag) != flag}

    def note_generators(self, copy: bool) -> None:
        """Note a moment between batches; with `copy`, keep the generators' states."""
        self.random = rng.capture(self.module.device) if copy else None

    def restore_generators(self) -> None:
        """Put the generators into the loaded states."""
        if self.random is not None:
            rng.restore(self.random, self.module.device)

    def begin_batch(self, copy: bool) -> None:
        """Note the moment before a batch; with `copy`, keep its buffers."""
        self.undo = Undo(self.weighting.weight, self.weighting.scored)
        if copy:
            self.undo.buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}

    def before_backward(self, copy: bool) -> None:
        """Note that the pending gradients are about to change; with `copy`, keep them."""
        undo = self.undo
        if undo is None or undo.gradients is not None or undo.impossible:
            return
        pending = self._pending_gradients()
        if pending and not copy:
            undo.impossible = "its backward pass has added to the gradients of earlier batches"
        else:
            undo.gradients = {name: gradient.clone() for name, gradient in pending.items()}

    def before_update(self) -> None:
        """Note that the weights are about to change."""
        if self.undo is not None:
            self.undo.impossible = "its update has begun"

    def end_batch(self) -> None:
        """Note that the batch is whole, and has counted."""
        self.undo = self.random = None

    def _pending_gradients(self) -> dict[str, Tensor]:
        window = self.trainer.accumulate_grad_batches
        if self.module.automatic_optimization and (
            self.cursor.batches % window == 0 or self.cursor.exhausted
        ):
            return {}
        return {plain_name(k): p.grad for k, p in self.module.named_parameters() if p.grad is not None}

    def refuse_diverged(self) -> None:
        """Raise if a training loss was not finite, or the latest update has left NaN in the weights."""
        self.stages.train.totals.settle()
        for name, parameter in self.module.named_parameters():
            if parameter.isnan().any():
                raise FloatingPointError(
                    f"{name} holds NaN after step {self.trainer.global_step}; earlier checkpoints are "
                    "intact. Lower the learning rate, or look for an operation whose gradient is not finite."
                )

    def save(self, checkpoint: dict[str, Any], stopped_by: list[str]) -> None:
        """Add to Lightning's checkpoint, and take a running batch out of it. All processes must call this."""
        undo = self.undo or Undo(self.weighting.weight, self.weighting.scored)
        if undo.impossible:
            raise RuntimeError(
                f"No checkpoint can be written in the middle of this batch, since {undo.impossible}; earlier "
                "checkpoints are intact. Save in an on_update hook, or with a ModelCheckpoint."
            )
        self.refuse_diverged()
        for name, buffer in (undo.buffers or {}).items():
            if plain_name(name) in checkpoint["state_dict"]:
                checkpoint["state_dict"][plain_name(name)] = buffer
        for key in checkpoint.keys() & {"optimizer_states", "lr_schedulers", "callbacks", "hyper_parameters"}:
            # A scheduler may return NumPy's numbers, which `weights_only` does not load.
            checkpoint[key] = apply_to_collection(checkpoint[key], np.generic, np.generic.item)
        train, validation = self.stages.train, self.stages.get("val", [])
        if train.seekable is None and self.undo is not None:  # Such a state would be one batch ahead.
            lightning.forget_loader_states(checkpoint)
        gradients = self._pending_gradients() if undo.gradients is None else undo.gradients
        own = {
            "random": self.random or rng.capture(self.module.device),
            "loss": {"epoch": train.totals.epoch, "recent": train.totals.recent},
            "meters": {
                stage.prefix + name: snapshot(meter)
                for stage in (train, *validation)
                for name, meter in stage.state.meters.items()
            },
            "gradients": {name: gradient.cpu() for name, gradient in gradients.items()},
            "scored": undo.scored,
            "carried": train.carried(),
            "bookmark": None
            if train.seekable is None
            else dict(train.seekable.bookmark(*self.cursor.next_batch)),
            "epoch_start": self.epoch_start,
            "generators": [each.get_state() for each in plain_loaders.own_generators(train.loader)],
        }
        monitored = self.trainer.callback_metrics
        checkpoint[KEY] = {
            "format": FORMAT,
            "cursor": asdict(self.cursor),
            "window": float(undo.weight),
            "figures": {key: float(value) for key, value in monitored.items() if value.numel() == 1},
            "val_sets": [stage.state.dataset for stage in validation],
            "switched": self._switched(),
            "stopped_by": self.stopped_by or stopped_by,
            "processes": all_gather(own, self.trainer.world_size),
        }

    def load(self, saved: dict[str, Any], loader_restored: bool) -> None:
        """Go on from what `save` has added, on any number of processes.

        Args:
            saved: The engine's part of the checkpoint.
            loader_restored: Whether Lightning has restored the loader by its own `load_state_dict`.
        """
        train, parts = self.stages.train, saved["processes"]
        rank, world = self.trainer.global_rank, self.trainer.world_size
        self.cursor = Cursor(**saved["cursor"])
        train.totals.epoch = merged(part["loss"]["epoch"] for part in parts[rank::world])
        train.totals.recent = merged(part["loss"]["recent"] for part in parts[rank::world])
        validation = self.stages.make("val", saved["val_sets"])
        train.state.val_meters = validation[0].state.meters if validation else {}
        for stage in (train, *validation):
            for name, meter in stage.state.meters.items():  # One that the saved run lacked starts empty.
                snapshots = [part["meters"].get(stage.prefix + name) for part in parts[rank::world]]
                restore(meter, [each for each in snapshots if each is not None])
        for stage in validation:
            stage.pool()
        train.load_carried([part["carried"] for part in parts])

        # DDP averages the processes' pending gradients, so on another count each takes that average.
        sources = [parts[rank]] if len(parts) == world else parts
        self.weighting.weight = saved["window"]
        self.weighting.scored = any(part["scored"] for part in sources)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(saved["switched"].get(plain_name(name), parameter.requires_grad))
            found = [part["gradients"].get(plain_name(name)) for part in sources]
            gradients = [each for each in found if each is not None]
            parameter.grad = (
                (sum(gradients[1:], gradients[0]) / len(sources)).to(parameter) if gradients else None
            )

        rng.restore(parts[rank % len(parts)]["random"], self.module.device)
        if rank >= len(parts):
            rng.branch(rank)
        self.random = rng.capture(self.module.device)
        self._seek(parts, loader_restored)
        if not self.cursor.batches:  # The saved states are from before the pass was opened.
            self.random = rng.capture(self.module.device)

    def _seek(self, parts: list[dict[str, Any]], loader_restored: bool) -> None:
        """Put the training loader, which Lightning has opened before it knew the position, at the cursor."""
        trainer, cursor, train = self.trainer, self.cursor, self.stages.train
        own, inside = parts[trainer.global_rank % len(parts)], cursor.in_epoch and not cursor.exhausted
        if train.seekable is not None:
            train.seekable.seek(
                *cursor.next_batch, [p["bookmark"] for p in parts if p["bookmark"] is not None]
            )
            if inside or cursor.next_batch == (0, 0):
                lightning.reopen_training_pass(trainer)
        elif inside and own["epoch_start"] is not None and not loader_restored:
            if len(parts) != trainer.world_size and cursor.batches:
                raise plain_loaders.cannot_replay(f"was shared among {len(parts)} processes")
            self.epoch_start = own["epoch_start"]
            plain_loaders.replay(trainer, own["epoch_start"], cursor.epochs, cursor.batches)
        if not inside:
            plain_loaders.restore_generators(train.loader, own["generators"])
        if cursor.exhausted:
            lightning.close_training_pass(trainer)
        elif not cursor.in_epoch:
            lightning.end_restart(trainer)
