"""The LightningModule that runs a network and a criterion over batches."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, strategies
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from .._internal.compiled import hide_wrappers
from .._internal.lightning import HostCopyModule
from .._internal.pickling import ByValue
from .._internal.tree import tensors
from . import samples
from .criteria import Scorer, check_criterion
from .evaluation import running_stage
from .hooks import Hooks
from .lifecycle import Lifecycle
from .loss import Criterion, Loss, ModelLoss
from .loss_totals import refuse_non_finite
from .meter_inputs import MeterInput, MeterInputs, check_meters
from .splits import SplitRecord
from .stage import Stage
from .state import State

_STEPS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
_SUPPORTED = (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
_UNSUPPORTED = (strategies.DeepSpeedStrategy, strategies.XLAStrategy, strategies.SingleDeviceXLAStrategy)


class Engine(HostCopyModule):
    """A LightningModule that runs a network and a criterion over batches, with hooks, meters and logging.

    It evaluates as it is. To train, use `SGDEngine` or `OptimEngine`, or subclass it and write
    `configure_optimizers`.

    Args:
        network: The model. A tuple or mapping of inputs is spread over its arguments where they fit.
        criterion: Returns the mean loss over a batch's rows, or a `Loss`, from the output and the target.
            Evaluation works without one.
        meters: Any torchmetrics Metrics, by name. Each stage works on its own copies.
        val_meters: Further meters, for validation and test only.
        meter_inputs: For a network with several outputs, by meter name: the key or index of the output that
            the meter reads (and of the target, if there are several), or a function of the state that returns
            the meter's arguments.

    Attributes:
        hooks: The events, as in `engine.hooks.on_forward(function)`.
        meters: The meters of the stages that have run, as in `engine.meters["val"]["error"]`.

    Example:
        >>> import lightning
        >>> data = tnl.TensorDataset({"input": torch.ones(4), "target": torch.zeros(4)})
        >>> engine = tnl.Engine(nn.Identity(), nn.MSELoss())
        >>> trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
        >>> trainer.test(engine, tnl.DataModule(test=data, batch_size=3), verbose=False)
        [{'test/loss': 1.0}]
    """

    state_class: type[State] = State
    stage_class: type[Stage] = Stage

    def __init__(
        self,
        network: nn.Module,
        criterion: Criterion | None = None,
        *,
        meters: Mapping[str, Metric] | None = None,
        val_meters: Mapping[str, Metric] | None = None,
        meter_inputs: Mapping[str, MeterInput] | None = None,
    ) -> None:
        super().__init__()
        check_criterion(criterion)
        check_meters(meters or {}, val_meters or {}, meter_inputs or {})
        self.network = network
        # A ModelLoss notes what it finds out about this network.
        self.criterion = copy.copy(criterion) if isinstance(criterion, ModelLoss) else criterion
        hide_wrappers(self)
        self.hooks = Hooks()
        self.meters: dict[str, dict[str, Metric]] = {}
        self._train_meters = dict((meters or {}).items())
        self._val_meters = self._train_meters | dict((val_meters or {}).items())
        self._meter_inputs = dict(meter_inputs or {})
        self._splits = SplitRecord()
        self._lifecycle: Lifecycle | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the network."""
        return self.network(*args, **kwargs)

    # One batch, from top to bottom.

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        lifecycle, trainer = self.lifecycle, self.trainer
        stage, following = lifecycle.stages.train, lifecycle.training.undo is not None  # Not under the Tuner.
        state = stage.state
        state.evaluation = state.evaluation + 1 if following and stage.engine_stepped else 0
        if state.evaluation and trainer.accumulate_grad_batches > 1:
            raise ValueError(
                "This optimizer evaluates its batch several times, which accumulate_grad_batches cannot "
                "repeat; use a larger batch instead."
            )
        scored = self._forward(stage, batch, batch_idx) and self._score(stage)
        unscored = self._keep_in_step(state) if not scored and trainer.world_size > 1 else []
        lifecycle.before_backward()
        objective, mean, weight = lifecycle.training.weighting.add(
            batch_idx, state.loss, state.weight, unscored
        )
        if following and state.evaluation == 0:
            if not isinstance(mean, Tensor) or mean.is_cpu:  # On a GPU, this waits until the loss is logged.
                refuse_non_finite(mean := float(mean), trainer.global_step + 1)
            stage.hold(trainer.global_step + 1, mean, weight / trainer.world_size, measured=scored)
            if scored or trainer.world_size > 1:
                lifecycle.reporter.note_batch(mean, scored and samples.count_rows(state.scored[0]))
        return objective

    def _forward(self, stage: Stage, batch: Any, index: int) -> bool:
        """Run the network between its hooks, and return whether the batch counts; a filler does not."""
        state, hooks, listening = stage.state, self.hooks, not self.trainer.sanity_checking
        stage.engine_stepped, state.loss, state.weight, state.parts = True, None, 0, {}
        unseen = state.evaluation == 0
        if stage.own_step is not None:
            unseen, stage.own_step = stage.own_step.hand_over(batch), None
        elif unseen:
            state.sample, state.output = batch, None
        if self.trainer.world_size > 1 and stage.is_filler(index):
            return False
        if not listening and (hooks.on_sample.listens("val") or hooks.on_forward.listens("val")):
            return False  # The sanity check fires no hook, and without these the batch may not fit.
        if hooks.on_sample.hooks:
            self.host_copies.clear()  # A hook may change the sample in place.
            if unseen:
                hooks.on_sample.fire(state, state.t + 1)
        self.run_network(state)
        hooks.on_forward.fire(state, state.t + 1)
        return True

    def run_network(self, state: State) -> None:
        """Set `state.output` from `state.sample`."""
        if isinstance(self.criterion, ModelLoss):
            state.output = self.network(**samples.flat(state.sample))
        else:
            state.output = samples.call(self.network, samples.unpack(state.sample)[0])

    def _score(self, stage: Stage) -> bool:
        """Set the state's loss and weight, and return whether the batch has anything to score."""
        state = stage.state
        if state.scorer.criterion is not self.criterion:  # A hook has replaced it.
            state.criterion, state.scorer = self.criterion, Scorer(self.criterion)
        target = self.select_scored(state)
        state.weight = stage.weight_of(state.scored[0], target, state.sample)
        if not isinstance(state.weight, Tensor) and state.weight == 0:
            return False
        loss = self.compute_loss(state)
        if loss is None:  # Without a criterion, an evaluation is for the meters alone.
            return self.criterion is None and not state.training
        loss = state.take(loss)
        if not isinstance(state.weight, Tensor) and state.weight == 0:
            return False
        state.loss = torch.where(state.weight > 0, loss, 0) if isinstance(state.weight, Tensor) else loss
        if not self.trainer.sanity_checking:
            self.hooks.on_forward_criterion.fire(state, state.t + 1)
        return True

    def select_scored(self, state: State) -> Any:
        """Set `state.scored`, and return the scored target, from the CPU's copy where there is one."""
        if isinstance(self.criterion, ModelLoss):
            state.scored = self.criterion.scored(state.output, state.sample)
        else:
            state.scored = state.output, samples.unpack(state.sample)[1]
        return self.host_copy(state.scored[1])

    def compute_loss(self, state: State) -> Tensor | Loss | None:
        """Return the batch's mean loss. Override it to add to the criterion's, or to replace that.

        Args:
            state: Has the batch as `sample`, the network's `output`, and what the criterion gets as `scored`.

        Returns:
            A tensor of one number or a `Loss`, or None to skip the batch. This method returns a tensor; the
            weight and parts of a criterion's `Loss` are kept in the state.
        """
        if isinstance(self.criterion, ModelLoss):
            return self.criterion(state.output)
        if self.criterion is None:
            if state.training:
                raise ValueError(f"{type(self).__name__} has no loss to train on; give it a criterion.")
            return None
        if state.scored[1] is None:
            raise ValueError(f'The criterion needs a target, but the {state.stage} samples have no "target".')
        loss = state.scorer(*state.scored)
        return state.take(loss) if isinstance(loss, Loss) else loss

    def _keep_in_step(self, state: State) -> list[Tensor]:
        """For a batch with no loss, return outputs to differentiate if others' layers wait for it."""
        if not any(isinstance(module, nn.SyncBatchNorm) for module in self.modules()):
            return []
        if state.output is None:
            self.run_network(state)
        return [output for output in tensors(state.output) if output.requires_grad]

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        lifecycle, stage = self.lifecycle, self.lifecycle.stages.train
        if stage.own_step is not None:
            loss = stage.own_step.before_backward(loss)
            lifecycle.before_backward()
        state = stage.state
        watched = state.loss is not None and self.hooks.on_backward_criterion.hooks
        with (
            # Handing the pass to autograd's own thread for the GPU, and back, costs a fifth of a small step.
            torch.autograd.set_multithreading_enabled(False) if loss.is_cuda else nullcontext(),
            self._watch_output(state) if watched else nullcontext(),
        ):
            super().backward(loss, *args, **kwargs)
        if state.loss is not None:
            self.hooks.on_backward.fire(state, state.t + 1)

    def _watch_output(self, state: State) -> RemovableHandle:
        """Fire `on_backward_criterion` once the backward pass has reached all of the network's outputs."""
        outputs = [output for output in tensors(state.output) if output.requires_grad]

        def arrived(gradients: Any) -> None:
            for output, gradient in zip(outputs, gradients, strict=True):
                if not output.is_leaf:
                    output.grad = gradient
            self.hooks.on_backward_criterion.fire(state, state.t + 1)

        return torch.autograd.graph.register_multi_grad_hook(outputs, arrived)

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        precision = self.trainer.precision_plugin
        if gradient_clip_val and optimizer.defaults.get("fused") and isinstance(precision, MixedPrecision):
            # Lightning refuses this, since such an optimizer would unscale the gradients only in its step.
            if precision.scaler is not None:
                precision.scaler.unscale_(optimizer)
            algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
            Precision.clip_gradients(precision, optimizer, gradient_clip_val, algorithm)
        else:
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        self.lifecycle.training.before_update()  # No hook comes between this one and the optimizer's step.

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        stage = running_stage(self.lifecycle.stages, dataloader_idx)
        if self._forward(stage, batch, batch_idx) and self._score(stage) and stage.in_batch:
            stage.hold(batch_idx, stage.state.loss, stage.state.weight, measured=True)
        return stage.state.loss

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        return Engine.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        stage = running_stage(self.lifecycle.stages, dataloader_idx)
        # Lightning warns of None; a filler's place in the list is dropped at the end.
        result = self.prediction(stage.state) if self._forward(stage, batch, batch_idx) else []
        stage.state.t = batch_idx + 1
        return result

    def prediction(self, state: State) -> Any:
        """Return what `predict_step` returns for the state's batch."""
        return state.output

    # Between the engine and the Trainer.

    @property
    def lifecycle(self) -> Lifecycle:
        """The callback that follows the Trainer through epochs and checkpoints for this engine."""
        if self._lifecycle is None:
            raise RuntimeError(
                f"{type(self).__name__} runs under a Trainer; a subclass that overrides configure_callbacks "
                "must call super().configure_callbacks()."
            )
        return self._lifecycle

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        if not isinstance(trainer.strategy, _SUPPORTED) or isinstance(trainer.strategy, _UNSUPPORTED):
            raise ValueError(
                f"{type(self).__name__} does not run under {type(trainer.strategy).__name__}, where its "
                "losses, meters and checkpoints would be wrong. Use one device or DDP, or a LightningModule."
            )
        if trainer.state.fn == "fit":
            self._splits.forget()
        if trainer.state.fn == "fit" or self._lifecycle not in trainer.callbacks:  # Else that of `fit` stays.
            self._lifecycle = Lifecycle(trainer, self.hooks, self._splits, self.new_stage)
        self.lifecycle.install()
        return []

    def new_stage(self, name: str, dataset: str) -> Stage:
        """Make a stage with fresh copies of the meters, on the engine's device."""
        given = {"train": self._train_meters, "predict": {}}.get(name, self._val_meters)
        meters = {key: copy.deepcopy(meter).to(self.device) for key, meter in given.items()}
        state = self.state_class(name, self.trainer, self.network, self.criterion, meters, dataset=dataset)
        own_step = getattr(type(self), _STEPS[name]) is not getattr(Engine, _STEPS[name])
        stage = self.stage_class(state, MeterInputs(state, self._meter_inputs, self.host_copy), own_step)
        self.meters[stage.prefix.rstrip("/")] = meters
        return stage

    def log(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Log a value, as in any LightningModule. The engine then leaves that key to you."""
        if self._lifecycle is not None:
            self._lifecycle.reporter.own_keys.add(name)
        super().log(name, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._splits.save(checkpoint)
        if self._lifecycle is not None and self._lifecycle.started and "callbacks" not in checkpoint:
            self._lifecycle.training.refuse_diverged()  # No callback sees a checkpoint of the weights alone.

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._splits.load(checkpoint)

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning sets its hook's name forty times a step; nn.Module's checks cost a tenth of a small one.
        if (value is None or type(value) is str) and name in self.__dict__:
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {**super().__getstate__(), "_lifecycle": None, "host_copies": {}}
        holders = {"hooks", "_meter_inputs", "_optimizer_factories"} & state.keys()
        return state | {
            key: ByValue(value) for key, value in state.items() if callable(value) or key in holders
        }
