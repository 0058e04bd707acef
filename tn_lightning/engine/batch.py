"""What happens to one batch, in any stage: the network, the loss, the meters, and the hooks between them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._internal.tree import tensors
from .criteria import Weight
from .samples import count_rows
from .stage import Stage
from .state import State

if TYPE_CHECKING:
    from .engine import Engine


def forward(engine: "Engine", stage: Stage, sample: Any, index: int) -> bool:
    """Run the network, and tell whether the batch counts; a filler does not."""
    state, hooks = stage.state, engine.hooks
    state.loss = None
    if state.evaluation == 0:
        state.sample, state.output = sample, None
    if state.trainer.world_size > 1 and stage.is_filler(index):
        return False
    listening = not state.trainer.sanity_checking
    if listening and state.evaluation == 0 and hooks.on_sample.hooks:
        engine.host_copies.clear()  # A hook may change the sample in place.
        hooks.on_sample.fire(state, state.t + 1)
    engine.run_network(state)
    if listening:
        hooks.on_forward.fire(state, state.t + 1)
    return True


def score(engine: "Engine", stage: Stage, sample: Any, index: int) -> tuple[Tensor | None, Weight]:
    """Give a batch's loss and weight, and add it to the meters. With nothing to score there is no loss."""
    state = stage.state
    if not forward(engine, stage, sample, index):
        return None, 0
    target = engine.select_scored(state)
    weight = count_rows(state.output) if target is None else stage.weigh(target)
    if not isinstance(weight, Tensor) and weight == 0:
        return None, 0
    loss = engine.compute_loss(state)
    if loss is not None:
        loss = _one_number(loss)
        state.loss = torch.where(weight > 0, loss, 0) if isinstance(weight, Tensor) else loss
        if not state.trainer.sanity_checking:
            engine.hooks.on_forward_criterion.fire(state, state.t + 1)
    elif state.training:
        raise ValueError(f"{type(engine).__name__} has no loss to train on; give it a criterion.")
    if state.evaluation == 0:
        stage.measure(weight)
    return state.loss, weight


def _one_number(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
        raise ValueError(f"The loss has {got}; it must be a tensor of one number, the mean over the rows.")
    return loss.reshape(()) if loss.ndim else loss


def keep_in_step(engine: "Engine", state: State) -> list[Tensor]:
    """For a batch with no loss, give outputs to differentiate if other processes' layers wait for it."""
    if not any(isinstance(module, torch.nn.SyncBatchNorm) for module in engine.modules()):
        return []
    if state.output is None:
        engine.run_network(state)
    return [output for output in tensors(state.output) if output.requires_grad]


def watch_output(engine: "Engine", state: State) -> RemovableHandle:
    """Fire `on_backward_criterion` once the backward pass has reached all of the network's outputs."""
    outputs = [output for output in tensors(state.output) if output.requires_grad]

    def arrived(gradients: Any) -> None:
        for output, gradient in zip(outputs, gradients, strict=True):
            if not output.is_leaf:
                output.grad = gradient
        engine.hooks.on_backward_criterion.fire(state, state.t + 1)

    return torch.autograd.graph.register_multi_grad_hook(outputs, arrived)
