"""Remembering the CPU side of a batch, so that counting its targets does not wait for a GPU."""

from typing import Any

from torch import Tensor

from .._internal.tree import tensors


class HostCopies(dict[int, tuple[Tensor, Tensor]]):
    """The latest batch's tensors on the device, each with the one it was copied from."""

    def note(self, batch: Any, moved: Any) -> None:
        """Take a new batch, before and after its transfer."""
        self.clear()
        pairs = zip(tensors(moved), tensors(batch), strict=False)
        self.update({id(there): (there, here) for there, here in pairs if there.shape == here.shape})

    def of(self, value: Any) -> Any:
        """Give the tensor that a value was copied from, or else the value itself."""
        return self.get(id(value), (value, value))[1]
