"""The contract checks for networks and criteria."""

import copy
import io
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from .._internal.rng import seed
from .._internal.signatures import signature
from .._internal.tree import map_tensors, tensors
from ..data import TensorDataset
from ..data.datamodule import DataModule
from ..engine import Engine
from ..recurrent.stateful.network import steps_of
from .promises import promise, require, same, sandbox
from .resume import QUIET


def check_network(make: Callable[[], nn.Module], *inputs: Any) -> None:
    """Check that a network trains every parameter, is its `state_dict`, and evaluates samples apart.

    A network whose second argument is `state` or `hx` is recurrent: its input is (T, B, ...), and carrying
    its state across two chunks must equal one call.

    Args:
        make: Builds the network, anew on each call. A built one will do, but hides unsaved random tensors.
        *inputs: The arguments of one call, each a tensor or a nest of them, with two samples or more.

    Example:
        >>> check_network(lambda: nn.Linear(4, 3), torch.randn(8, 4))
    """
    build = (lambda: copy.deepcopy(make)) if isinstance(make, nn.Module) else make

    def call(network: nn.Module, *arguments: Tensor) -> Any:
        return network(*copy.deepcopy(arguments))

    with sandbox():
        with promise("A network must give finite outputs, and a finite gradient to every parameter"):
            network = build()
            outputs = tensors(call(network.train(), *inputs))
            require(outputs and all(each.isfinite().all() for each in outputs), "its output is not finite")
            if graded := [each.sum() for each in outputs if each.requires_grad]:
                torch.stack(graded).sum().backward()
            for name, each in network.named_parameters():
                require(each.grad is not None or not each.requires_grad, f"{name} gets none")
                require(each.grad is None or each.grad.to_dense().isfinite().all(), f"{name}'s is not finite")
        with torch.no_grad():
            wanted = call(network.eval(), *inputs)
            with promise("In evaluation mode a network must give the same output again"):
                same(call(network, *inputs), wanted, where="the output")
            with promise("A new network that loads this one's state_dict must give the same output"):
                seed(1)
                other, file = build().eval(), io.BytesIO()
                torch.save(network.state_dict(), file)
                other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
                same(call(other, *inputs), wanted, exact=False, where="the output")
            recurrent = list(signature(network.forward).parameters)[1:2] in (["state"], ["hx"])
            with promise("In evaluation mode a sample's output must not depend on the other samples"):
                alone = call(network, *map_tensors(lambda each: each.narrow(int(recurrent), 1, 1), inputs))
                row = tensors(wanted)[0].narrow(int(recurrent), 1, 1)
                same(tensors(alone)[0], row, exact=False, where="the output")
            if recurrent:
                with promise("Carrying the state across two chunks must equal one call"):
                    state = call(network, steps_of(inputs[0], 0, 1))[1]
                    rest = tensors(network(steps_of(inputs[0], 1, None), state))[0]
                    same(rest, tensors(wanted)[0][1:], exact=False, where="the output")


def check_criterion(criterion: Callable[..., Tensor], output: Tensor, target: Tensor) -> None:
    """Check that a criterion is a differentiable mean over rows, which is how engines weigh batches together.

    Args:
        criterion: The loss function.
        output: A network's output, with four rows or more.
        target: Its target.

    Example:
        >>> check_criterion(nn.L1Loss(), torch.randn(8, 2), torch.randn(8, 2))
    """
    with sandbox():
        with promise("A criterion must give one finite number, with a finite gradient for the output"):
            leaf, kept = output.detach().clone().requires_grad_(), target.clone()
            loss = criterion(leaf.clone(), kept)
            require(torch.is_tensor(loss) and loss.numel() == 1 and loss.isfinite(), f"it gives {loss!r:.80}")
            require(torch.autograd.grad(loss, leaf)[0].isfinite().all(), "the gradient is not finite")
        with promise("A criterion must leave its target unchanged"):
            same(kept, target, where="the target")
        with promise("A criterion must be a mean over rows, so that batches of any size add up"):
            samples = TensorDataset({"input": output.detach(), "target": target})
            data = DataModule(val=samples, batch_size=len(target) // 2 + 1)
            (logged,) = Trainer(**QUIET).validate(Engine(nn.Identity(), criterion), data, verbose=False)
            same(logged["val/loss"], loss.item(), exact=False, where="the mean of two parts")
