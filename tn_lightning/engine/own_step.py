"""Hooks around a subclass's own `training_step`, `validation_step` or `test_step`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from . import samples
from .hooks import Hooks
from .state import State


class OwnStep:
    """Follows one batch through a step that a subclass has written, and changes nothing of its gradient.

    The output is what the network returns for the batch's own input, or the "output" of the step's result,
    and the loss is the result's. If that step calls the engine's, only `on_sample` is fired here.
    """

    def __init__(self, state: State, hooks: Hooks, batch: Any) -> None:
        self.state, self.hooks, self.batch = state, hooks, batch
        state.sample, state.output, state.loss, state.parts = batch, None, None, {}
        self._listening = not state.trainer.sanity_checking
        if self._listening:
            hooks.on_sample.fire(state, state.t + 1)
        try:
            self._input, self._target = samples.unpack(batch)
        except TypeError:  # The step may take batches of any form.
            self._input = self._target = None
        self._handle = state.network.register_forward_hook(self._on_forward)

    def close(self) -> None:
        """Stop listening to the network."""
        self._handle.remove()

    def hand_over(self, batch: Any) -> bool:
        """Let the engine's step take over with this batch, and return whether `on_sample` has to see it."""
        self.close()
        if batch is self.batch:
            return False
        replaced, self.state.sample = self.state.sample is not self.batch, batch
        return replaced  # A replacement of the first batch does not stand for this one.

    def _on_forward(self, network: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        if not inputs or inputs[0] is not self._input:
            return None
        self.state.output = output
        if self._listening:
            self.hooks.on_forward.fire(self.state, self.state.t + 1)
        return self.state.output

    def before_backward(self, loss: Tensor) -> Tensor:
        """Show hooks the loss as the step has computed it, and return what to differentiate."""
        self._refuse_replaced_sample()
        self.state.loss, trainer = loss, self.state.trainer
        if not (self.hooks.on_forward_criterion.hooks or self.hooks.on_backward.hooks):
            return loss
        scale = (
            1 if trainer.scaler is None else trainer.scaler.get_scale()
        ) / trainer.accumulate_grad_batches
        self.state.loss = shown = loss / scale
        self.hooks.on_forward_criterion.fire(self.state, self.state.t + 1)
        return loss if self.state.loss is shown else self.state.loss * scale

    def _refuse_replaced_sample(self) -> None:
        if self.state.sample is not self.batch:
            raise ValueError(
                "An on_sample hook has replaced state.sample, but the engine's own step has the batch that "
                "Lightning gave it. Make the change in `on_after_batch_transfer`, or in the step."
            )

    def take(self, result: Any) -> None:
        """Put what the step has returned into the state."""
        self._refuse_replaced_sample()
        state, fields = self.state, result if isinstance(result, Mapping) else {"loss": result}
        loss = fields.get("loss")
        state.loss = loss.detach().reshape(()) if isinstance(loss, Tensor) and loss.numel() == 1 else None
        state.output = fields.get("output", state.output)
        state.scored = state.output, fields.get("target", self._target)
        if state.loss is not None and state.training:
            state.loss = state.loss * state.trainer.accumulate_grad_batches  # Lightning has divided it.
        elif state.loss is not None and self._listening:
            self.hooks.on_forward_criterion.fire(state, state.t + 1)
