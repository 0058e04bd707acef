"""The engine for truncated backpropagation through time."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from .._internal.distributed import all_gather
from .._internal.tree import map_tensors
from ..engine import OptimEngine, State
from ..engine.criteria import ignore_index
from ..engine.loss import Criterion, Loss
from ..engine.meter_inputs import MeterInput
from ..engine.optim import OptimizerFactory, SchedulerFactory
from ..engine.schedulers import Interval
from ..engine.stage import Stage
from .carry import Boundary, Carry
from .chunk import Chunk
from .position_loss import take_rows
from .stage import RecurrentStage
from .state import RecurrentState
from .stateful.check import Usage, check_network
from .stateful.lanes import Nest


class TBPTTEngine(OptimEngine):
    """An OptimEngine that carries a recurrent network's state from chunk to chunk.

    One chunk is one Lightning batch, so clipping, accumulation, schedulers and checkpoints work as ever. The
    criterion and the meters get the scored positions only, flattened to (N, ...). `trainer.predict` returns
    one output (T, ...) for each sequence, in the dataset's order. Arguments not listed are `OptimEngine`'s.

    Args:
        network: `forward(input, state) -> (output, state)` on time-major input. The state is any nest of
            tensors, each with its lanes on one axis. At first it is `network.initial_state(lanes)`, or
            without that method None, which means zeros. `forward` may also take `reset`, and then starts
            lanes afresh by itself, and `valid`, which is false on padding. Both are booleans (T, B).
        criterion: Returns the mean loss over rows, or a `Loss`.
        optimizer: Makes the optimizer from the parameters.
        boundary: "detach" keeps the state's value across chunks and stops its gradient; "reset" drops it.
        horizon: Each chunk's gradient also runs back through this many steps before it, which are computed
            again from the state saved there. It never crosses a reset.
        check: Whether to try, before the first chunk, that every sequence gets the outputs that it would get
            alone and whole. Turn it off for a network that looks ahead on purpose.
        cuda_graph: On an NVIDIA GPU, record the network's forward and backward pass once, and replay them on
            training chunks of the same shape. The network's Python code does not run on those.

    Example:
        >>> import lightning
        >>> walks = [torch.randn(length, 2).cumsum(0) for length in (8, 3, 5)]
        >>> samples = [{"input": walk[:-1], "target": walk[1:]} for walk in walks]
        >>> data = tnl.SequenceDataModule(samples, predict=samples, lanes=2, chunk=3)
        >>> engine = tnl.TBPTTEngine(nn.GRU(2, 2), nn.MSELoss(), horizon=3)
        >>> trainer = lightning.Trainer(max_epochs=1, barebones=True)
        >>> trainer.fit(engine, data)
        >>> [len(output) for output in trainer.predict(engine, data)]
        [7, 2, 4]
    """

    state_class = RecurrentState
    stage_class = RecurrentStage

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion | None = None,
        optimizer: OptimizerFactory | Sequence[OptimizerFactory] = torch.optim.Adam,
        *,
        boundary: Boundary = "detach",
        horizon: int = 0,
        check: bool = True,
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
        Carry(network, boundary, horizon=horizon, cuda_graph=cuda_graph)  # Refuses what does not go together.
        self.boundary, self.horizon, self.check, self.cuda_graph = boundary, horizon, check, cuda_graph
        self.hparams.update(boundary=boundary, horizon=horizon)
        self._checked = {"train": False, "evaluation": False}
        self._stage_to_check: RecurrentStage | None = None

    def new_stage(self, name: str, dataset: str) -> RecurrentStage:
        stage, training = cast(RecurrentStage, super().new_stage(name, dataset)), name == "train"
        stage.state.runner = Carry(
            self.network,
            self.boundary,
            horizon=self.horizon if training else 0,
            cuda_graph=self.cuda_graph and training,
            strict=self.check,
        )
        return stage

    def _forward(self, stage: Stage, batch: object, index: int) -> bool:
        # Processes agree on the verdict, so they check where all have a batch, if only one that is not run.
        together = self.trainer.world_size == 1 or stage.state.training or index == 0
        due = self.check and together and not self._checked["train" if stage.state.training else "evaluation"]
        self._stage_to_check = cast(RecurrentStage, stage) if due else None
        counts = super()._forward(stage, batch, index)
        if self._stage_to_check is not None:
            self._check(self._stage_to_check, None)
        return counts

    def run_network(self, state: State) -> None:
        assert isinstance(state, RecurrentState)
        chunk, runner = state.sample, state.runner
        if not isinstance(chunk, Mapping) or not chunk.keys() >= Chunk.__annotations__.keys():
            raise TypeError(
                "TBPTTEngine needs chunks: use a SequenceDataModule, or wrap your loader in "
                "tnl.SplitInTime(loader, chunk)."
            )
        if self._stage_to_check is not None:
            self._check(self._stage_to_check, chunk)
        if state.evaluation == 0:
            state.incoming = runner.memory
            state.output = runner(chunk)
        else:
            outgoing, runner.memory = runner.memory, state.incoming
            state.output = runner(chunk)
            runner.memory = outgoing

    def _check(self, stage: RecurrentStage, chunk: Mapping[str, Nest] | None) -> None:
        """Check the network on a chunk's values, if it has any, and raise on all processes or on none."""
        self._stage_to_check, tried, failure = None, False, None
        if chunk is not None and (real := chunk["sequence_id"] >= 0).any():
            tried = True
            usage = Usage(
                stage.longest_sequence(), carries=self.boundary == "detach", trains=stage.state.training
            )
            try:
                check_network(self.network, chunk["input"], real, usage)
            except Exception as error:
                failure = error
        verdicts = all_gather((tried, failure and str(failure)), self.trainer.world_size)
        if failure is not None:
            raise failure
        for _, message in verdicts:
            if message is not None:
                raise ValueError(message)
        if any(tried for tried, _ in verdicts):  # Training's check covers evaluation's, but not the reverse.
            self._checked = {"train": stage.state.training, "evaluation": True}

    def select_scored(self, state: State) -> Nest:
        assert isinstance(state, RecurrentState)
        target = state.sample["target"]
        host = self.host_copy(target)
        keep = self.host_copy(state.sample["mask"]).cpu()
        if (ignored := ignore_index(self.criterion, state.output, host)) is not None:
            keep = keep & (host != ignored).reshape(*keep.shape, -1).any(2).cpu()
        rows = None if keep.all() else keep.flatten().nonzero()[:, 0]

        def select(tensor: Tensor) -> Tensor:
            flat = tensor.flatten(0, 1) if tensor.ndim else tensor
            return flat if rows is None else take_rows(flat, rows)

        if state.position_loss is not None:
            state.position_loss.advance(state.reset, rows)
        state.scored = map_tensors(select, state.output), map_tensors(select, target)
        return state.scored[1] if host is target else select(host)

    def compute_loss(self, state: State) -> Tensor | Loss | None:
        assert isinstance(state, RecurrentState)
        loss = super().compute_loss(state)
        if state.position_loss is not None:
            state.position_loss.add(*state.scored)
        return loss

    def prediction(self, state: State) -> dict[str, Nest]:
        return {"output": state.output, "sequence_id": state.sample["sequence_id"]}
