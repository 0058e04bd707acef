"""The engine for truncated backpropagation through time."""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from .._internal.tree import map_tensors, replace_tensors, tensors
from ..engine import OptimEngine, State
from ..engine.criteria import counted
from ..engine.stage import MeterInput
from ..engine.tensorboard import Board
from .carry import Carry
from .check import check_network, trial
from .chunk import Chunk
from .lanes import per_sequence, redeal
from .loader import SequenceFeed
from .picture import schedule_picture
from .state import RecurrentState


class TBPTTEngine(OptimEngine):
    """An OptimEngine that carries a recurrent network's state from chunk to chunk.

    One chunk is one Lightning batch, so clipping, accumulation, schedulers and checkpoints work as ever. The
    criterion and the meters get the scored positions only, flattened to (N, ...). `trainer.predict` gives one
    output (T, ...) for each sequence, in the dataset's order. The arguments not listed are `OptimEngine`'s.

    Args:
        network: `forward(input, state) -> (output, state)` on time-major input. The state is None at first,
            which means zeros, and then a nest of tensors with lanes on axis -2. If `forward` also takes
            `reset`, lanes refill in the middle of a chunk.
        criterion: Gives the mean loss over rows.
        optimizer: Makes the optimizer from the parameters.
        boundary: "detach" keeps the state's value across chunks and stops its gradient; "reset" drops it.
        cuda_graph: On an NVIDIA GPU, record the network's forward and backward pass once, and replay them on
            training chunks of the same shape. The network's Python code does not run on those.
    """

    state_class = RecurrentState

    def __init__(
        self,
        network: nn.Module,
        criterion: Callable[..., Tensor] | None = None,
        optimizer: Callable[..., Optimizer] = torch.optim.Adam,
        *,
        boundary: Literal["detach", "reset"] = "detach",
        cuda_graph: bool = False,
        lr: float | None = None,
        scheduler: Callable[..., LRScheduler] | None = None,
        scheduler_interval: Literal["step", "epoch"] | None = None,
        monitor: str | None = None,
        meters: Mapping[str, Metric] | None = None,
        meter_inputs: Mapping[str, MeterInput] | None = None,
    ) -> None:
        super().__init__(
            network,
            criterion,
            optimizer,
            lr=lr,
            scheduler=scheduler,
            scheduler_interval=scheduler_interval,
            monitor=monitor,
            meters=meters,
            meter_inputs=meter_inputs,
        )
        self.boundary = self.hparams["boundary"] = Carry(network, boundary).boundary
        self.cuda_graph = cuda_graph
        self._checked = False
        self._filled = self._computed = 0

    def new_stage(self, name: str, dataset: str) -> Any:
        stage = super().new_stage(name, dataset)
        carrier = Carry(self.network, self.boundary, cuda_graph=self.cuda_graph and name == "train")
        stage.state.carrier = carrier  # type: ignore[attr-defined]
        return stage

    def on_train_end(self) -> None:
        self.conductor.training.state.carrier.release()  # type: ignore[attr-defined]

    def run_network(self, state: Any) -> None:
        chunk, carrier = state.sample, state.carrier
        if not isinstance(chunk, Mapping) or not chunk.keys() >= Chunk.__annotations__.keys():
            raise TypeError(
                "TBPTTEngine needs chunks: use a SequenceDataModule, or wrap your loader in "
                "tnl.SplitInTime(loader, chunk)."
            )
        if not self._checked and (chunk["sequence_id"] >= 0).any():
            check_network(self.network, chunk)
            self._checked = True
        if state.saved_tensors is not None:
            example = trial(self.network, chunk, torch.zeros(2, 3, dtype=torch.long))[1]
            carrier.state, state.saved_tensors = replace_tensors(example, state.saved_tensors), None
        if state.evaluation == 0:
            state.incoming = carrier.state
            state.output = carrier(chunk)
            if state.training:
                self._filled += int((chunk["sequence_id"] >= 0).count_nonzero())
                self._computed += chunk["sequence_id"].numel()
        else:
            outgoing, carrier.state = carrier.state, state.incoming
            state.output = carrier(chunk)
            carrier.state = outgoing

    def select_scored(self, state: State) -> Any:
        target = state.sample["target"]
        host = self.host_copies.of(target)
        keep = self.host_copies.of(state.sample["mask"]).cpu()
        if (wanted := counted(self.criterion, host)) is not None:
            keep = keep & wanted.reshape(*keep.shape, -1).any(2).cpu()
        rows = None if keep.all() else keep.flatten().nonzero()[:, 0]

        def select(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0:
                return tensor
            flat = tensor.flatten(0, 1)
            return flat if rows is None else flat.index_select(0, rows.to(flat.device, non_blocking=True))

        state.scored = map_tensors(select, state.output), map_tensors(select, target)
        return state.scored[1] if host is target else select(host)

    def prediction(self, state: State) -> dict[str, Any]:
        return {"output": state.output, "sequence_id": state.sample["sequence_id"]}

    def merge_predictions(self, loader: Any, parts: list[list[Any]]) -> list[Any]:
        return per_sequence([chunk for part in parts for chunk in part], getattr(loader, "sequences", 0))

    def step_figures(self, state: Any) -> dict[str, float]:
        figures = {"train/lane_fill": self._filled / self._computed} if self._computed else {}
        self._filled = self._computed = 0
        if carried := [each.float() for each in tensors(state.carry)]:
            lanes = carried[0].shape[-2]
            figures["train/state_norm"] = float(torch.nn.utils.get_total_norm(carried)) / lanes**0.5
        return figures

    def draw(self, board: Board, state: State) -> None:
        feed = self.trainer.train_dataloader
        if board and isinstance(feed, SequenceFeed):
            board.image("train/lane_schedule", schedule_picture(feed.lanes(state.epoch), feed.module.chunk))
            if callable(sample_text := getattr(feed.module, "sample_text", None)):
                lines = sample_text(self.network).splitlines()
                board.text("generated", "\n".join(textwrap.fill(line, 100) for line in lines))

    def save_carried(self, state: Any) -> list[Tensor]:
        return [each.cpu() for each in state.saved_tensors or tensors(state.carry)]

    def load_carried(self, state: Any, parts: list[list[Tensor]]) -> None:
        # Only the tensors are saved, since their container may be any class. A trial run shows it again.
        own = redeal(parts, self.global_rank, self.trainer.world_size)
        state.saved_tensors = [each.to(self.device) for each in own] or None
