"""A closure over torch parameters, as the function of one vector that SciPy minimises."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


class Objective:
    """Returns the closure's loss and gradient at any point. It evaluates the starting point at once."""

    def __init__(self, parameters: list[torch.Tensor], closure: Callable[[], Any]) -> None:
        self.parameters, self.closure = parameters, closure
        # Every evaluation draws the same dropout masks, or the line search would chase a moving target.
        # `fork_rng` would also rewind after the last one, and so repeat the masks in every step.
        devices = {each.device for each in parameters if each.device.type != "cpu"}
        self.random = {each: torch.get_device_module(each).get_rng_state(each) for each in devices}
        self.cpu_random = torch.get_rng_state()
        self.start = _flatten(parameters)
        self.first_loss, self.first = self._evaluate()

    def move_to(self, point: np.ndarray) -> None:
        """Write a vector into the parameters, keeping their types, devices and storage."""
        pieces = torch.tensor(point).split([each.numel() for each in self.parameters])
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.detach().copy_(piece.view(parameter.shape))

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        if np.array_equal(point, self.start):
            return self.first
        self.move_to(point)
        torch.set_rng_state(self.cpu_random)
        for device, state in self.random.items():
            torch.get_device_module(device).set_rng_state(state, device)
        return self._evaluate()[1]

    def _evaluate(self) -> tuple[Any, tuple[float, np.ndarray]]:
        with torch.enable_grad():
            loss = self.closure()
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters]
        value = np.nan if loss is None else float(loss.detach() if torch.is_tensor(loss) else loss)
        return loss, (value, _flatten(gradients))


def _flatten(tensors: list[torch.Tensor]) -> np.ndarray:
    return torch.cat([each.detach().to_dense().flatten().cpu().double() for each in tensors]).numpy()
