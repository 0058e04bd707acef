"""The engine for truncated backpropagation through time."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from .._internal.tree import map_tensors, replace_tensors
from ..engine import OptimEngine, State
from ..engine.criteria import ignore_index
from ..engine.loss import Criterion
from ..engine.meter_inputs import MeterInput
from ..engine.optim import OptimizerFactory, SchedulerFactory
from ..engine.schedulers import Interval
from .carry import Carry
from .check import check_network, trial
from .chunk import Chunk
from .stage import RecurrentStage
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
    stage_class = RecurrentStage

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion | None = None,
        optimizer: OptimizerFactory | Sequence[OptimizerFactory] = torch.optim.Adam,
        *,
        boundary: Literal["detach", "reset"] = "detach",
        cuda_graph: bool = False,
        lr: float | None = None,
        scheduler: SchedulerFactory | None = None,
        scheduler_interval: Interval | None = None,
        monitor: str | None = None,
        meters: Mapping[str, Metric] | None = None,
        val_meters: Mapping[str, Metric] | None = None,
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
            val_meters=val_meters,
            meter_inputs=meter_inputs,
        )
        self.boundary = self.hparams["boundary"] = Carry(network, boundary).boundary
        self.cuda_graph = cuda_graph
        self._checked = False

    def new_stage(self, name: str, dataset: str) -> Any:
        stage = super().new_stage(name, dataset)
        carrier = Carry(self.network, self.boundary, cuda_graph=self.cuda_graph and name == "train")
        stage.state.carrier = carrier  # type: ignore[attr-defined]
        return stage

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
        else:
            outgoing, carrier.state = carrier.state, state.incoming
            state.output = carrier(chunk)
            carrier.state = outgoing

    def select_scored(self, state: State) -> Any:
        target = state.sample["target"]
        host = self.host_copy(target)
        keep = self.host_copy(state.sample["mask"]).cpu()
        if (ignored := ignore_index(self.criterion, state.output, host)) is not None:
            keep = keep & (host != ignored).reshape(*keep.shape, -1).any(2).cpu()
        rows = None if keep.all() else keep.flatten().nonzero()[:, 0]

        def select(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0:
                return tensor
            flat = tensor.flatten(0, 1)
            return (
                flat
                if rows is None
                else flat.index_select(0, rows.to(flat.device, non_blocking=flat.is_cuda))
            )

        state.scored = map_tensors(select, state.output), map_tensors(select, target)
        return state.scored[1] if host is target else select(host)

    def prediction(self, state: State) -> dict[str, Any]:
        return {"output": state.output, "sequence_id": state.sample["sequence_id"]}
