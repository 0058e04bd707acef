"""A stage of a TBPTTEngine: what it carries, logs, draws and predicts beyond any other."""

import textwrap
from typing import Any

import torch
from torch import Tensor

from .._internal.tree import tensors
from ..engine.stage import Stage
from ..engine.tensorboard import Board
from .lanes import per_sequence, redeal
from .loader import ChunkLoader
from .picture import schedule_picture
from .state import RecurrentState


class RecurrentStage(Stage):
    """A Stage whose state carries a network's from chunk to chunk."""

    state: RecurrentState
    _before_batch: Any = None
    _filled = _computed = 0

    def begin(self) -> None:
        super().begin()
        self._before_batch = self.state.saved_tensors or self.state.carry

    def commit(self) -> None:
        if self.in_batch and self.state.training and self.state.output is not None:
            self._filled += int((self.state.sequence_id >= 0).count_nonzero())
            self._computed += self.state.sequence_id.numel()
        super().commit()

    def merge_predictions(self, batches: list[Any], indices: list[list[int]]) -> None:
        if batches:  # Otherwise they were not kept.
            chunks = [chunk for own in self.gather_batches(batches) for chunk in own]
            batches[:] = per_sequence(chunks, getattr(self.loader, "sequences", 0))
            indices[:] = [[index] for index in range(len(batches))]

    def step_metrics(self) -> dict[str, float]:
        metrics = {"train/lane_fill": self._filled / self._computed} if self._computed else {}
        self._filled = self._computed = 0
        if carried := [each.float() for each in tensors(self.state.carry)]:
            lanes = carried[0].shape[-2]
            metrics["train/state_norm"] = float(torch.nn.utils.get_total_norm(carried)) / lanes**0.5
        return metrics

    def draw(self, board: Board) -> None:
        super().draw(board)
        if board and self.state.training and isinstance(loader := self.loader, ChunkLoader):
            board.image("train/lane_schedule", schedule_picture(loader.lanes(self.state.epoch), loader.chunk))
            data = getattr(self.state.trainer, "datamodule", None)
            if callable(sample_text := getattr(data, "sample_text", None)):
                lines = sample_text(self.state.network).splitlines()
                board.text("generated", "\n".join(textwrap.fill(line, 100) for line in lines))

    def carried(self) -> list[Tensor]:
        carry = self._before_batch if self.in_batch else self.state.saved_tensors or self.state.carry
        return [each.cpu() for each in tensors(carry)]

    def load_carried(self, parts: list[list[Tensor]]) -> None:
        # Only the tensors are saved, since their container may be any class. A trial run shows it again.
        trainer = self.state.trainer
        own = redeal(parts, trainer.global_rank, trainer.world_size)
        self.state.saved_tensors = [each.to(trainer.lightning_module.device) for each in own] or None

    def close(self) -> None:
        self.state.carrier.release()
