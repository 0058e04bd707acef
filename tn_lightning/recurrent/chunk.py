"""One truncated split: a few steps of every lane."""

from collections import UserDict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._internal.arrays import moved
from .._internal.tree import map_tensors

_ON_THE_CPU = ("reset", "sequence_id")


class Chunk(UserDict[str, Any]):
    """T steps of B lanes, time-major. Each field is a key and an attribute.

    Lanes keep their order from chunk to chunk. Those that have run out are at the end and are left off, so
    B shrinks late in an epoch, and T is shorter where no lane has data.

    It is no `dict`, because DistributedDataParallel would then move all of it to the GPU.

    Attributes:
        input: A tensor (T, B, ...), or a mapping of them. Zero where a lane is idle.
        target: The same, or None. A sequence's `label` stands at its last step.
        mask: Booleans (T, B): the positions to score.
        reset: Booleans (T, B), on the CPU: where a lane starts a sequence, and so needs a fresh state.
        sequence_id: Integers (T, B), on the CPU: the sequence's index in its dataset, or -1 if idle.

    Example:
        >>> data = tnl.SequenceDataModule(val=[{"input": [7, 8]}, {"input": [9]}], lanes=1, chunk=4)
        >>> (chunk,) = data.val_dataloader()
        >>> chunk.input[:, 0], chunk["reset"][:, 0]
        (tensor([7, 8, 9]), tensor([ True, False,  True]))
    """

    input: Any
    target: Any
    mask: Tensor
    reset: Tensor
    sequence_id: Tensor

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["data"][name]
        except KeyError:
            raise AttributeError(f"A Chunk has no field {name!r}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        (vars(self) if name == "data" else self.data)[name] = value

    def to(self, device: torch.device | str) -> "Chunk":
        """Return the chunk with its input, target and mask on a device. A copy to a GPU is not waited for."""
        move = partial(moved, device=torch.device(device))
        return Chunk(
            {key: value if key in _ON_THE_CPU else map_tensors(move, value) for key, value in self.items()}
        )
