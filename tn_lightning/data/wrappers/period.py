"""Chronological splits of series."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..._internal.arrays import SMALL_BYTES, as_array
from ..indices import check_count
from ..nests import map_fields, named_fields
from ..request import ReadRequest
from .base import WrapperDataset
from .partitions import check_partitions, cut


class PeriodDataset(WrapperDataset):
    """One period of every series: what `dataset.split_time(partitions, warmup=)[name]` returns.

    A sample is `{"input": (T, ...), "target": (T, ...)}`, whose input may be a mapping of several. Every
    field of T steps is sliced, without being read. With a warm-up, the period begins with that many earlier
    steps, as far as there are any, and a boolean `mask` of T steps is false on them. A mask that the sample
    has already is honoured.

    Args:
        dataset: Any map-style dataset of series.
        partitions: Each period's steps, as a count or as a fraction of each series, in order of time.
        name: The period that this dataset is.
        warmup: Steps of unscored context.

    Example:
        >>> series = tnl.TableDataset([{"input": torch.arange(8), "target": torch.arange(8) + 1}])
        >>> sample = series.split_time({"train": 6, "val": 2}, warmup=1)["val"][0]
        >>> sample["input"], sample["mask"]
        (tensor([5, 6, 7]), tensor([False,  True,  True]))
    """

    def __init__(self, dataset: Any, partitions: Mapping[str, float], name: str, *, warmup: int = 0) -> None:
        super().__init__(dataset)
        check_partitions(partitions, "split_time")
        if name not in partitions:
            raise KeyError(f"split_time: there is no partition {name!r}; there are {list(partitions)}.")
        self.partitions, self.name = dict(partitions), name
        self.warmup = check_count("split_time", "warmup", warmup)

    def read_request(self, request: ReadRequest) -> Any:
        series = request.as_form("views").read(self._below)
        periods = list(map(self._slice, series, request.indices.tolist()))
        if request.form != "views":
            periods = [map_fields(_with_mask_read, period) for period in periods]
        return request.deliver(periods)

    def _slice(self, sample: Any, index: int) -> dict[str, Any]:
        if isinstance(sample, tuple) and len(sample) == 2:
            sample = {"input": sample[0], "target": sample[1]}
        if not isinstance(sample, Mapping) or "input" not in sample or "label" in sample:
            raise ValueError(
                f'split_time: sample {index} must be {{"input": (T, ...), "target": (T, ...)}}. Sequences '
                "with one label each are divided by `split`."
            )
        timed = {key: sample[key] for key in ("input", "target", "mask") if key in sample}
        lengths = {name: _steps(value) for name, value in named_fields(timed)}
        steps, *others = set(lengths.values())
        if others or steps is None:
            raise ValueError(
                f"split_time: the fields of sample {index} differ in their steps: {lengths}. A sample is a "
                'whole series; give a single one as `TableDataset([{"input": x, "target": y}])`.'
            )
        period = cut(self.partitions, steps, "split_time", "steps", f"series {index}")[self.name]
        context = min(self.warmup, period.start) if period else 0
        window = slice(period.start - context, period.stop)
        result = dict(map_fields(lambda value: value[window] if _steps(value) == steps else value, sample))
        if self.warmup:
            mask = WarmupMask(context + len(period), context, result.get("mask"))
            result["mask"] = mask if len(mask) > SMALL_BYTES else torch.from_numpy(mask[:])
        return result

    def _repr_details(self) -> Sequence[str]:
        return (repr(self.name), f"warmup={self.warmup}")


class WarmupMask:
    """The mask of a period of over a million steps. It takes no memory; a slice is a NumPy array."""

    dtype = np.dtype(bool)
    ndim = 1

    def __init__(self, steps: int, context: int, scored: Any = None) -> None:
        self.shape = (steps,)
        self._context, self._scored = context, scored

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, which: int | slice) -> Any:
        if not isinstance(which, slice):
            step = range(len(self))[which]
            return self[step : step + 1][0]
        steps = range(len(self))[which]
        mask = np.arange(steps.start, steps.stop, steps.step) >= self._context
        return mask if self._scored is None else (as_array(self._scored[which]).astype(bool).T & mask).T

    def __deepcopy__(self, memo: dict[int, Any]) -> "WarmupMask":
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def _steps(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or len(getattr(value, "shape", ())) else None


def _with_mask_read(field: Any) -> Any:
    return torch.from_numpy(field[:]) if isinstance(field, WarmupMask) else field
