"""The optimizer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize
from torch.optim.optimizer import ParamsT

from .objective import Objective


class ConjugateGradient(torch.optim.Optimizer):
    """Polak-Ribière conjugate gradient with a strong Wolfe line search, from SciPy.

    Each step minimises its batch's loss, starting from the steepest descent, and never raises that loss.

    Args:
        params: The parameters. All groups are searched together.
        max_iter: The most line searches in a step.
        tolerance: A step ends once no component of the gradient is larger.

    Example:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> optimizer = ConjugateGradient([x])
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (x - torch.tensor([1.0, 2.0])).square().sum()
        ...     loss.backward()
        ...     return loss
        >>> optimizer.step(closure).item(), x.detach().round(decimals=3)
        (5.0, tensor([1., 2.]))
    """

    def __init__(self, params: ParamsT, max_iter: int = 20, tolerance: float = 1e-5) -> None:
        if max_iter < 1 or not tolerance >= 0:
            raise ValueError(f"max_iter is {max_iter}, tolerance is {tolerance}; give at least 1, and 0.")
        super().__init__(params, {"max_iter": max_iter, "tolerance": tolerance})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Minimise a loss.

        Args:
            closure: Clears the gradients, computes the loss, runs backward and returns the loss.

        Returns:
            The loss before the step.
        """
        if closure is None:
            raise ValueError("ConjugateGradient evaluates the loss many times; call step(closure).")
        settings = {(group["max_iter"], group["tolerance"]) for group in self.param_groups}
        parameters = [each for group in self.param_groups for each in group["params"] if each.requires_grad]
        if len(settings) > 1 or any(each.is_complex() for each in parameters):
            raise ValueError("ConjugateGradient needs real parameters, and the same settings in all groups.")
        objective = Objective(parameters, closure)
        options = dict(zip(("maxiter", "gtol"), settings.pop(), strict=True))
        point = objective.start
        try:
            if np.isfinite(objective.first[0]):
                with np.errstate(all="ignore"):  # The search may try points where the loss overflows.
                    found = minimize(objective, point, jac=True, method="CG", options=options)
                point = found.x if found.fun <= objective.first[0] else point
        finally:
            objective.move_to(point)
        return objective.first_loss
