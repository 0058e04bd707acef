"""The contract check for meters."""

import copy
import pickle
from collections.abc import Iterable
from typing import Any

from torchmetrics import Metric

from ..meters.state import restore, snapshot
from .promises import promise, require, same, sandbox


def check_meter(meter: Metric, *inputs: Any, batching: bool = True) -> None:
    """Check that a meter's value does not depend on the batches, and that `reset` forgets everything.

    It must also leave its inputs alone, give its value without changing, and go on after being pickled.

    Args:
        meter: Any torchmetrics Metric. Only copies of it are used.
        *inputs: The arguments of one `update`, such as output and target, with four rows or more. Without
            any, as for a timer, values are not compared.
        batching: False if batches matter by design, as in a moving average over them.

    Example:
        >>> check_meter(tnl.MSEMeter(), torch.randn(8, 2), torch.randn(8, 2))
    """

    def fed(parts: Iterable[slice], start: Metric | None = None) -> Metric:
        each = copy.deepcopy(meter) if start is None else start
        for part in parts:
            each.update(*(copy.deepcopy(input[part]) for input in inputs))
        return each

    def agree(got: Metric, wanted: Any) -> None:
        value = got.compute()
        if inputs:
            same(value, wanted, exact=False)

    require(isinstance(meter, Metric), f"A meter must be a torchmetrics Metric, but this is {meter!r}.")
    count = len(inputs[0]) if inputs else 4
    require(count >= 4, f"check_meter needs four rows or more, but has {count}.")
    whole, thirds = [slice(None)], [slice(1), slice(1, count // 2), slice(count // 2, None)]
    with sandbox():
        with promise("A meter must take its example and leave it unchanged"):
            given, first = copy.deepcopy(inputs), copy.deepcopy(meter)
            first.update(*given)
            wanted = copy.deepcopy(first.compute())
            same(given, inputs, where="the inputs")
        if batching:
            with promise("A meter's value must not depend on how the rows are batched"):
                agree(fed(thirds), wanted)
                agree(fed(slice(row, row + 1) for row in range(count)), wanted)
        with promise("After reset, a meter must act as a new one"):
            used = fed(thirds[:2])
            used.reset()
            agree(fed(whole, used), wanted)
        wanted = copy.deepcopy(fed(thirds).compute())
        with promise("Reading a meter's value must not change it"):
            used = fed(thirds[:2])
            used.compute()
            agree(fed(thirds[2:], used), wanted)
        with promise("A meter must go on after pickling, which is how it reaches a spawned process"):
            agree(fed(thirds[2:], pickle.loads(pickle.dumps(fed(thirds[:2])))), wanted)
        with promise(
            "A meter must keep all that it has seen in states from add_state, to be saved and merged"
        ):
            restored = copy.deepcopy(meter)
            restore(restored, [snapshot(fed(thirds[:2]))])
            agree(fed(thirds[2:], restored), wanted)
