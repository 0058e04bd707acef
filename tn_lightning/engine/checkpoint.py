"""The engine's part of a checkpoint: all that Lightning leaves out and an exact resume needs.

It holds only tensors and primitives. What differs between processes is gathered from all of them, since
only the first one's file is written.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from .._internal import rng
from ..meters.state import restore, snapshot
from .compiled import plain_name
from .loops import Cursor, place_loader
from .processes import gather
from .stage import Stage

if TYPE_CHECKING:
    from .lifecycle import Conductor

KEY = "tn_lightning"
FORMAT = 1


def refuse_diverged(conductor: "Conductor") -> None:
    """Raise if a training loss was not finite, or the latest update has left NaN in the weights."""
    if "train" not in conductor.stages:
        return
    conductor.training.ledger.settle()
    for name, parameter in conductor.engine.named_parameters():
        if parameter.isnan().any():
            raise FloatingPointError(
                f"{name} holds NaN after step {conductor.engine.trainer.global_step}; earlier checkpoints "
                "are intact. Lower the learning rate, or look for an operation whose gradient is not finite."
            )


def save(conductor: "Conductor") -> dict[str, Any]:
    """Describe a training run as it stands. All processes must call this together."""
    engine, training, cursor = conductor.engine, conductor.training, conductor.cursor
    accumulating = cursor.batches % engine.trainer.accumulate_grad_batches != 0 and not cursor.exhausted
    stages = [training, *conductor.stages.get("val", ())]
    training.ledger.settle()
    own = {
        "random": conductor.random_state or rng.capture(engine.device),
        "meters": {
            stage.prefix + name: snapshot(meter)
            for stage in stages
            for name, meter in stage.state.meters.items()
        },
        "gradients": {
            plain_name(name): parameter.grad.cpu()
            for name, parameter in engine.named_parameters()
            if accumulating and parameter.grad is not None
        },
        "scored": conductor.window.scored,
        "carried": engine.save_carried(training.state),
    }
    monitored = engine.trainer.callback_metrics
    return {
        "format": FORMAT,
        "cursor": asdict(cursor),
        "loss": {"epoch": list(training.ledger.epoch), "recent": list(training.ledger.recent)},
        "window": float(conductor.window.weight),
        "figures": {key: float(value) for key, value in monitored.items() if value.numel() == 1},
        "val_sets": [stage.state.dataset for stage in stages[1:]],
        "processes": gather(engine.trainer, own),
    }


def cursor_of(saved: dict[str, Any]) -> Cursor:
    """Give the saved position, if this release can read the checkpoint."""
    if saved["format"] > FORMAT:
        raise ValueError(
            f"The checkpoint has format {saved['format']}, and this release reads up to {FORMAT}; upgrade "
            "tn-lightning."
        )
    return Cursor(**saved["cursor"])


def load(conductor: "Conductor", saved: dict[str, Any]) -> None:
    """Go on from what `save` gave, on any number of processes."""
    engine, training, parts = conductor.engine, conductor.training, saved["processes"]
    rank, world = engine.trainer.global_rank, engine.trainer.world_size
    conductor.cursor = cursor_of(saved)
    place_loader(engine.trainer, conductor.cursor)
    conductor.reporter.show(saved["figures"])
    training.ledger.epoch, training.ledger.recent = (
        list(saved["loss"]["epoch"]),
        list(saved["loss"]["recent"]),
    )
    validation = conductor.stages.make("val", saved["val_sets"])
    training.state.val_meters = validation[0].state.meters if validation else {}
    for stage in (training, *validation):
        _load_meters(stage, parts[rank::world])
    for stage in validation:
        stage.pool()
    engine.load_carried(training.state, [part["carried"] for part in parts])

    # DDP averages the processes' pending gradients, so on another count each takes that average.
    sources = [parts[rank]] if len(parts) == world else parts
    conductor.window.weight = saved["window"]
    conductor.window.scored = any(part["scored"] for part in sources)
    for name, parameter in engine.named_parameters():
        gradients = [
            each for part in sources if (each := part["gradients"].get(plain_name(name))) is not None
        ]
        parameter.grad = (torch.stack(gradients).sum(0) / len(sources)).to(parameter) if gradients else None

    rng.restore(parts[rank % len(parts)]["random"], engine.device)
    if rank >= len(parts):
        rng.branch(rank)
    conductor.random_state = rng.capture(engine.device)


def _load_meters(stage: Stage, parts: list[dict[str, Any]]) -> None:
    """A meter that the saved run did not have starts empty."""
    for name, meter in stage.state.meters.items():
        key = stage.prefix + name
        restore(meter, [part["meters"][key] for part in parts if key in part["meters"]])
