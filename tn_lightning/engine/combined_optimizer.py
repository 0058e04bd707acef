"""Several optimizers that step on one loss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer


class CombinedOptimizer(Optimizer):
    """Shows optimizers over separate parameters as one, so that Lightning can drive them.

    Its groups are theirs, in order, so clipping, loss scaling, schedulers and callbacks reach them all. A
    group that is added later goes to the last optimizer.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        groups = [group for each in optimizers for group in each.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters) or any(isinstance(each, LBFGS) for each in optimizers):
            raise ValueError(
                "Several optimizers step on one loss only if no parameter is in two of them, and none is "
                "L-BFGS. Give each its own parameters, or write a training_step under manual optimization."
            )
        first = {key: value for key, value in optimizers[0].defaults.items() if key != "fused"}  # It is not.
        super().__init__(
            parameters, {key: first[key] for key in first if all(key in group for group in groups)}
        )
        self.optimizers = list(optimizers)
        self._follow()

    def _follow(self) -> None:
        self.param_groups = [group for each in self.optimizers for group in each.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not hasattr(self, "optimizers"):  # The base class's constructor calls this.
            super().add_param_group(param_group)
            return
        self.optimizers[-1].add_param_group(param_group)
        self._follow()

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self._follow()
