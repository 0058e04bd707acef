"""Mean squared error."""

from typing import Any

import numpy as np
from torch import Tensor

from .arrays import blocks, cast, dot, floating
from .base import Meter
from .inputs import Values


class MSEMeter(Meter):
    """The mean squared error over all elements. With nothing seen, the value is NaN.

    Args:
        root: Return its square root.
        **kwargs: See `Meter`.

    Example:
        >>> meter = tnl.MSEMeter()
        >>> meter.add([1.0, 2.0], [2.0, 5.0])
        >>> meter.value()
        5.0
    """

    higher_is_better = False
    _built_in = True
    squares: Tensor
    count: Tensor

    def __init__(self, root: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.root = root
        self.add_state("squares", 0.0, "sum")
        self.add_state("count", 0, "sum")

    @np.errstate(all="ignore")
    def update(self, output: Values, target: Values) -> None:
        """Take in an output and a target of one shape."""
        ours, wanted = (floating(array.ravel()) for array in self._inputs.matching(output, target))
        errors = (cast(ours[block] - wanted[block], "float64") for block in blocks(ours))
        self._accumulate({"squares": sum(dot(error, error) for error in errors), "count": len(ours)})

    def compute(self) -> Tensor:
        """Return the value as a tensor."""
        mean = self.squares / self.count
        return mean.sqrt() if self.root else mean
