"""The adapter for map-style datasets of other libraries."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from ..dataset import Dataset
from ..wrappers.concat import ConcatDataset
from ..wrappers.sampling import TorchSubset
from .adapted import AdaptedDataset
from .table import TableDataset, is_frame
from .tensor import TensorDataset


def adapt(source: Any) -> Dataset:
    """Make a Dataset of something else. torch's own containers become ours, and are then gathered."""
    if isinstance(source, list | tuple) or is_frame(source):
        return TableDataset(source)
    if hasattr(source, "iloc"):  # A pandas series looks an index up among its labels.
        return TableDataset(np.array(source))
    if isinstance(source, torch.Tensor | np.ndarray):
        return TensorDataset(source)
    if type(source) is torch_data.TensorDataset:
        return TensorDataset(source.tensors)
    if type(source) is torch_data.Subset:
        return TorchSubset(source.dataset, source.indices)
    if type(source) is torch_data.ConcatDataset:
        return ConcatDataset(source.datasets)
    indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not indexed or isinstance(source, str | bytes | Mapping | torch_data.IterableDataset):
        hint = " Pick one of its values, or use `TensorDataset(fields)`." * isinstance(source, Mapping)
        raise TypeError(
            f"Expected a list, or a dataset with `len()` and samples by index; got {type(source).__name__}."
            + hint
        )
    return AdaptedDataset(source)
