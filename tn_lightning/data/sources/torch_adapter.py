"""The adapter for map-style datasets of other libraries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from ... import data  # The wrappers adapt what they are given, so they are looked up when needed.
from ..dataset import Dataset
from ..seeding import Read


class ForeignDataset(Dataset):
    """A torch, torchvision or Hugging Face dataset as a source. `as_dataset` and the wrappers build it.

    Attributes:
        dataset: The adapted object.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def size(self) -> int:
        return len(self.dataset)

    def get(self, index: int) -> Any:
        return self.dataset[index]

    def _fetch_samples(self, indices: np.ndarray, read: Read) -> list[Any]:
        many = getattr(self.dataset, "__getitems__", None)
        used = set() if read.draws is None else read.draws.uses.get(self._stack_height)
        if many and used is None and len(indices) > 1:
            # One sample shows whether the source draws. If it does not, it is asked for whole batches.
            first = self._fetch_samples(indices[:1], read.part(slice(1)))
            return first + self._fetch_samples(indices[1:], read.part(slice(1, None)))
        if many and used == set():
            return list(read.each(self._stack_height, many, [indices.tolist()])[0])
        return read.each(self._stack_height, self.dataset.__getitem__, indices.tolist(), indices)

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if callable(method := getattr(self.dataset, name, None)):
            return method(*args, **kwargs)
        return super()._pass_down(name)

    def _repr_details(self) -> Sequence[str]:
        return (type(self.dataset).__name__,)


def adapt(source: Any) -> Dataset:
    """Make a Dataset of something else. torch's own containers become ours, and are then gathered."""
    if isinstance(source, list | tuple):
        return data.TableDataset(source)
    if isinstance(source, torch.Tensor | np.ndarray):
        return data.TensorDataset(source)
    if type(source) is torch_data.TensorDataset:
        return data.TensorDataset(source.tensors)
    if type(source) is torch_data.Subset:
        return data.ResampleDataset(source.dataset, source.indices)
    if type(source) is torch_data.ConcatDataset:
        return data.ConcatDataset(source.datasets)
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not indexed or isinstance(source, str | bytes | Mapping | torch_data.IterableDataset):
        hint = " Pick one of its values, or use `TensorDataset(fields)`." * isinstance(source, Mapping)
        raise TypeError(
            f"Expected a list, or a dataset with `len()` and samples by index; got {type(source).__name__}."
            + hint
        )
    return ForeignDataset(source)
