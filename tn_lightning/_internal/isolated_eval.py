"""Run a network on the side, in the middle of training, and leave no trace of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

from .rng import seeded


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Put a network into evaluation mode, and afterwards each of its modules into the mode that it had."""
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        network.train(modes[network])  # A module may do more in `train` than set its flag.
        for module, training in modes.items():
            module.training = training


@contextmanager
def scratch_buffers(network: nn.Module) -> Iterator[None]:
    """Let a network work on copies of its buffers, such as BatchNorm's statistics."""
    buffers = [
        (module, name, buffer)
        for module in network.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for module, name, buffer in buffers:
            # A cache that has grown stays, since the module may have noted its new size elsewhere.
            if (now := getattr(module, name)) is None or now.shape == buffer.shape:
                setattr(module, name, buffer)


@contextmanager
def isolated_eval(network: nn.Module) -> Iterator[None]:
    """Evaluate without gradients or compiling, and keep the modes, the buffers and the global generators."""
    # Importing the compiler takes a second, and nothing is compiled without it.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    try:
        with eager, torch.no_grad(), seeded(0), eval_mode(network), scratch_buffers(network):
            yield
    finally:
        torch.clear_autocast_cache()  # A training step must not reuse weights that were cast here.
