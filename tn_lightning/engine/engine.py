"""The LightningModule that runs a network and a criterion over batches."""

import copy
import itertools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from .._internal.pickling import ByValue
from . import samples
from .batch import forward, keep_in_step, score, watch_output
from .checkpoint import refuse_diverged
from .compiled import hide_wrapper
from .criteria import BroadcastGuard, check_criterion
from .hooks import Hooks
from .host_copies import HostCopies
from .lifecycle import Conductor
from .stage import MeterInput, Stage, check_meters
from .state import State
from .tensorboard import Board


class Engine(LightningModule):
    """Runs a network and a criterion over batches, with hooks, meters and logging.

    It evaluates as it is. To train, use `SGDEngine` or `OptimEngine`, or subclass it and write
    `configure_optimizers`.

    Args:
        network: The model. A tuple or mapping of inputs is spread over its arguments where they fit.
        criterion: Gives the mean loss over a batch's rows, from the output and the target. Evaluation works
            without one.
        meters: Any torchmetrics Metrics, by name. Each stage works on its own copies.
        meter_inputs: For a network with several outputs, by meter name: the key or index of the output that
            the meter reads (and of the target, if there are several), or a function of the state that gives
            the meter's arguments.

    Attributes:
        hooks: The events, as in `engine.hooks.on_forward(function)`.
        meters: The meters of the stages that have run, as in `engine.meters["val"]["error"]`.
    """

    state_class: type[State] = State

    def __init__(
        self,
        network: nn.Module,
        criterion: Callable[..., Tensor] | None = None,
        *,
        meters: Mapping[str, Metric] | None = None,
        meter_inputs: Mapping[str, MeterInput] | None = None,
    ) -> None:
        super().__init__()
        check_criterion(criterion)
        check_meters(meters or {}, meter_inputs or {})
        self.network = network
        self.criterion = criterion
        hide_wrapper(self)
        self.hooks = Hooks()
        self.meters: dict[str, dict[str, Metric]] = {}
        self._templates = dict((meters or {}).items())
        self._meter_inputs = dict(meter_inputs or {})
        self._guard = BroadcastGuard()
        self._conductor: Conductor | None = None
        self.host_copies = HostCopies()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the network."""
        return self.network(*args, **kwargs)

    def compute_loss(self, state: State) -> Tensor | None:
        """Give the batch's mean loss. Override it to add auxiliary losses to the criterion's."""
        if self.criterion is None:
            return None
        if state.scored[1] is None:
            raise ValueError(f'The criterion needs a target, but the {state.stage} samples have no "target".')
        return self._guard(self.criterion, *state.scored)

    # What a kind of engine does differently.

    def run_network(self, state: State) -> None:
        """Set `state.output` from `state.sample`."""
        state.output = samples.call(self.network, samples.unpack(state.sample)[0])

    def select_scored(self, state: State) -> Any:
        """Set `state.scored`, and give the scored target, from the CPU's copy where there is one."""
        target = samples.unpack(state.sample)[1]
        state.scored = (state.output, target)
        return self.host_copies.of(target)

    def prediction(self, state: State) -> Any:
        """Give what `predict_step` returns for the state's batch."""
        return state.output

    def merge_predictions(self, loader: Any, parts: list[list[Any]]) -> list[Any]:
        """Put the processes' lists of predictions into the dataset's order."""
        return [batch for step in itertools.zip_longest(*parts) for batch in step if batch is not None]

    def step_figures(self, state: State) -> dict[str, float]:
        """Give further figures to log with the training loss."""
        return {}

    def draw(self, board: Board, state: State) -> None:
        """Add to TensorBoard at the end of a training epoch."""

    def save_carried(self, state: State) -> Any:
        """Give what this process carries between training batches, as CPU tensors and primitives."""

    def load_carried(self, state: State, parts: list[Any]) -> None:
        """Restore what the processes of the saved run carried; their number may differ from this run's."""

    # One batch.

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        conductor, trainer = self.conductor, self.trainer
        stage, window = conductor.training, conductor.window
        state = stage.state
        state.evaluation = state.evaluation + 1 if window.is_repeat(trainer, batch_idx) else 0
        loss, weight = score(self, stage, batch, batch_idx)
        unscored = keep_in_step(self, state) if loss is None and trainer.world_size > 1 else []
        objective, mean, total = window.add(trainer, batch_idx, loss, weight, unscored)
        if state.evaluation == 0:
            stage.ledger.add(trainer.global_step + 1, mean, total)
            conductor.reporter.note_batch(mean, 0 if loss is None else samples.count_rows(state.scored[0]))
        return objective

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        state = self.conductor.training.state
        watched = state.loss is not None and self.hooks.on_backward_criterion.hooks
        with (
            # Handing the pass to autograd's own thread for the GPU, and back, costs a fifth of a small step.
            torch.autograd.set_multithreading_enabled(False) if loss.is_cuda else nullcontext(),
            watch_output(self, state) if watched else nullcontext(),
        ):
            super().backward(loss, *args, **kwargs)
        if state.loss is not None:
            self.hooks.on_backward.fire(state, state.t + 1)

    def _evaluate(self, name: str, batch: Any, index: int, loader: int) -> Any:
        stage = self.conductor.stages[name][loader]
        stage.state.t = index
        if name == "predict":
            # Lightning warns of None; a filler's place in the list is dropped at the end.
            result = self.prediction(stage.state) if forward(self, stage, batch, index) else []
        else:
            result, weight = score(self, stage, batch, index)
            if result is not None:
                stage.ledger.add(index, result, weight)
        stage.state.t = index + 1
        return result

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return self._evaluate("test", batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return self._evaluate("predict", batch, batch_idx, dataloader_idx)

    # Between the engine and the Trainer.

    def new_stage(self, name: str, dataset: str) -> Stage:
        """Make a stage with fresh copies of the meters, on the engine's device."""
        templates = {} if name == "predict" else self._templates
        meters = {key: copy.deepcopy(meter).to(self.device) for key, meter in templates.items()}
        state = self.state_class(name, self.trainer, self.network, self.criterion, meters, dataset=dataset)
        stage = Stage(state, self._meter_inputs)
        self.meters[stage.prefix.rstrip("/")] = meters
        return stage

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if device.type == "cpu":
            return batch
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        self.host_copies.note(batch, moved)
        return moved

    @property
    def conductor(self) -> Conductor:
        """The callback that follows the Trainer through epochs and checkpoints for this engine."""
        if self._conductor is None:
            raise RuntimeError(
                f"{type(self).__name__} runs under a Trainer; a subclass that overrides configure_callbacks "
                "must call super().configure_callbacks()."
            )
        return self._conductor

    def configure_callbacks(self) -> list[Callback]:
        self._conductor = Conductor.install(self)
        return []

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._conductor is not None:
            refuse_diverged(self._conductor)

    # These come after the callbacks, so that saving a checkpoint does not count as waiting for data.

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.conductor.reporter.clock.wait_for_data()

    def on_train_epoch_start(self) -> None:
        self.conductor.reporter.clock.wait_for_data()

    def on_validation_end(self) -> None:
        self.conductor.reporter.clock.wait_for_data()

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets this some forty times a step, and nn.Module's checks cost a tenth of a small step.
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {**super().__getstate__(), "_conductor": None, "host_copies": HostCopies()}
        closures = {key for key, value in state.items() if callable(value)} | {"hooks", "_meter_inputs"}
        return state | {key: ByValue(state[key]) for key in closures}
