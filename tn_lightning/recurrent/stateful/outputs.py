"""Regrouping the outputs of successive calls by the sequence that each position belongs to."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._internal.arrays import moved
from ..._internal.tree import replace_tensors, tensors
from .lanes import Nest


def per_sequence(
    outputs: list[Nest],
    ids: list[Tensor],
    count: int,
    split: Callable[[Tensor, list[int]], Sequence[Tensor]] = Tensor.split,
) -> list[Nest]:
    """Return one output (t, ...) for each sequence.

    Args:
        outputs: Those of the calls, (T, B, ...), each lane's in their order.
        ids: For each call, the number of each position's sequence, or -1, on the CPU.
        count: The least number of sequences.
        split: Cuts a tensor into parts of given lengths; by default into views.
    """
    flat = torch.cat([each.flatten() for each in ids])
    order = flat.argsort(stable=True)[int((flat < 0).sum()) :]
    lengths = flat[order].bincount(minlength=count).tolist()

    def parts(field: tuple[Tensor, ...]) -> Sequence[Tensor]:
        if not field[0].ndim:  # An auxiliary loss belongs to no one sequence.
            return [torch.tensor(torch.nan)] * len(lengths)
        rows = torch.cat([each.flatten(0, 1) for each in field])
        return split(rows.index_select(0, moved(order, rows.device)), lengths)

    fields = [parts(field) for field in zip(*map(tensors, outputs), strict=True)]
    if isinstance(outputs[0], Tensor):
        return list(fields[0])
    return [replace_tensors(outputs[0], own) for own in zip(*fields, strict=True)]
