"""Running a network on the side, in the middle of training."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .rng import seeded


@contextmanager
def undisturbed(network: nn.Module) -> Iterator[None]:
    """Evaluate without gradients, then put back every module's mode and the global generators."""
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad(), seeded(0):
            network.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
