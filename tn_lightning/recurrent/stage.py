"""A stage of a TBPTTEngine: what it carries, logs, draws and predicts beyond any other."""

import textwrap
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from .._internal.tree import tensors
from ..engine.stage import Stage
from ..engine.tensorboard import Board
from .carry import Memory, SavedMemory
from .loading.loader import ChunkLoader
from .loading.picture import schedule_picture
from .position_loss import PositionLoss, curve_figure
from .state import RecurrentState
from .stateful.lanes import SavedLanes
from .stateful.outputs import per_sequence


@runtime_checkable
class _Counting(Protocol):
    """A loader that knows how many sequences it has, empty ones included."""

    sequences: int


@runtime_checkable
class _WritesText(Protocol):
    """A data module that can let a network write a sample."""

    def sample_text(self, network: nn.Module) -> str: ...


class RecurrentStage(Stage):
    """A Stage whose state carries a network's from chunk to chunk."""

    state: RecurrentState
    _before_batch = Memory()
    _filled = _computed = 0

    def open(self, loader: Any) -> None:
        super().open(loader)
        state = self.state
        if state.stage in ("val", "test") and state.criterion is not None and state.trainer.loggers:
            state.position_loss = PositionLoss(state.scorer)

    def begin(self) -> None:
        super().begin()
        self._before_batch = self.state.runner.memory

    def commit(self) -> None:
        if self.in_batch and self.state.training and self.state.output is not None:
            self._filled += int((self.state.sequence_id >= 0).count_nonzero())
            self._computed += self.state.sequence_id.numel()
        super().commit()

    def merge_predictions(self, batches: list[Any], indices: list[list[int]]) -> None:
        if batches:  # Otherwise they were not kept.
            chunks = [chunk for own in self.gather_batches(batches) for chunk in own]
            outputs, ids = ([chunk[key] for chunk in chunks] for key in ("output", "sequence_id"))
            count = self.loader.sequences if isinstance(self.loader, _Counting) else 0
            batches[:] = per_sequence(outputs, ids, count)
            indices[:] = [[index] for index in range(len(batches))]

    def step_metrics(self) -> dict[str, float]:
        metrics = {"train/lane_fill": self._filled / self._computed} if self._computed else {}
        self._filled = self._computed = 0
        memory = self.state.runner.memory
        carried = [x.abs().float() for x in tensors(memory.state) if x.is_floating_point() or x.is_complex()]
        if carried and memory.lanes:
            metrics["train/state_norm"] = float(torch.nn.utils.get_total_norm(carried)) / memory.lanes**0.5
        return metrics

    def draw(self, board: Board) -> None:
        super().draw(board)
        if self.state.position_loss is not None:
            curve = self.state.position_loss.curve(self.state.trainer.world_size)
            if board and len(curve) > 1:
                board.figure(f"{self.prefix}loss_by_position", curve_figure(curve))
        if board and self.state.training and isinstance(loader := self.loader, ChunkLoader):
            board.image("train/lane_schedule", schedule_picture(loader.lanes(self.state.epoch), loader.chunk))
            if isinstance(data := self.state.trainer.datamodule, _WritesText):  # type: ignore[attr-defined]
                lines = data.sample_text(self.state.network).splitlines()
                board.text("generated", "\n".join(textwrap.fill(line, 100) for line in lines))

    def carried(self) -> SavedMemory:
        runner = self.state.runner
        return runner.save(self._before_batch if self.in_batch else runner.memory)

    def load_carried(self, parts: list[SavedMemory | list[Tensor]]) -> None:
        trainer = self.state.trainer
        self.state.runner.load(list(map(_migrated, parts)), trainer.global_rank, trainer.world_size)

    def close(self) -> None:
        self.state.runner.release()

    def longest_sequence(self) -> int:
        """Return the steps of the longest sequence, or else of the present chunk."""
        if isinstance(self.loader, ChunkLoader):
            return max(int(lane.length.max(initial=0)) for lane in self.loader.lanes(self.state.epoch))
        return len(self.state.reset)


def _migrated(saved: SavedMemory | list[Tensor]) -> SavedMemory:
    """Read format 1, which has a list of the state's tensors, with lanes on axis -2."""
    if not isinstance(saved, list):
        return saved
    state: SavedLanes | None = {"tensors": saved, "axes": [-2] * len(saved)} if saved else None
    return {"lanes": saved[0].shape[-2] if saved else 0, "state": state, "anchor": None, "past": None}
