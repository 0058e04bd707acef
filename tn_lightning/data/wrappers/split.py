"""Named parts of a dataset whose members never change."""

from collections.abc import Hashable, Iterator, KeysView, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..dataset import Dataset
from ..indices import index_type
from .balance import BalanceDataset
from .base import Layer, Subset, Switch, Table, WrapperDataset, frozen, layers, maps_indices, reordered
from .batch import BatchDataset
from .concat import ConcatDataset
from .filter import FilterDataset
from .partitions import cut, cut_by_group
from .sampling import ShuffleDataset
from .scan import read_values
from .tracing import Order, aligned, by_source, identity


class Part(Subset):
    """One part of a split, as `split[name]` returns it."""

    def __init__(self, dataset: Dataset, members: Mapping[str, Table], name: str) -> None:
        super().__init__(dataset, members[name])
        self._members, self.name = members, name

    def _wrap(self, dataset: Dataset) -> None:
        super()._wrap(dataset)
        self._switches = ()

    def _pass_down(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "select":
            raise AttributeError(
                f"The part {self.name!r} is a fixed view, so it cannot `select` another; wrap the "
                "SplitDataset itself to switch between parts."
            )
        return super()._pass_down(name, *args, **kwargs)

    def _repr_details(self) -> Sequence[str]:
        return (repr(self.name),)


class SplitDataset(Part):
    """Consecutive named parts of a dataset.

    `split[name]` is an independent view of one part. As a dataset, the split itself is the part that
    `select` has chosen, at first the one written first. The members of a part never change, whatever is
    reshuffled above or below it. A stack that repeats samples is refused, since copies of one sample would
    land on both sides.

    Args:
        dataset: Any map-style dataset.
        partitions: Each part's count, or its fraction. Fractions that sum to 1 lose no sample.
        groups: Keeps each group, such as a speaker or a patient, in one part, whose size is then as near the
            request as whole groups allow. A field's key, a function of the sample, or one value per sample.
        order: Whether values given as `groups` list the samples of the `"source"` or of this `"dataset"`.
            It is needed only when both have the same length and a different order.

    Attributes:
        selected: The name of the chosen part.

    Example:
        >>> parts = tnl.TensorDataset(torch.arange(5)).split({"train": 0.6, "val": 0.4})
        >>> parts["train"][:], parts["val"][:]
        (tensor([0, 1, 2]), tensor([3, 4]))
    """

    def __init__(
        self, dataset: Any, partitions: Mapping[str, float], *, groups: Any = None, order: Order | None = None
    ) -> None:
        super().__init__(dataset, {"": range(0)}, "")
        below = self._below
        ranges = cut(partitions, len(below), "SplitDataset", "samples", "the dataset")
        _refuse_repeats(below)
        self._members = ranges
        if groups is not None:
            if callable(groups) or isinstance(groups, str | int):
                groups = read_values(below, groups, "Reading groups")
            else:
                groups = aligned(groups, below, order, "SplitDataset", "groups")
            members = cut_by_group(ranges, _comparable(groups))
            self._members = {name: part.astype(index_type(len(below))) for name, part in members.items()}
        self._members_as_built = self._members
        self.select(next(iter(ranges)))

    def select(self, name: str) -> Self:
        """Make this dataset the part `name`. Wrappers above it follow; views from `split[name]` do not."""
        self._table = self._find(name)
        self.selected = self.name = name
        Layer._latest_select = object()
        return self

    def resample(self) -> None:
        """Put the members of each part in a new random order."""
        self._reorders += 1
        self._members = {name: reordered(members, self._reorders) for name, members in self._members.items()}
        self.select(self.selected)

    def keys(self) -> KeysView[str]:
        """Return the names of the parts."""
        return self._members.keys()

    def values(self) -> list[Dataset]:
        """Return a view of each part."""
        return [self[name] for name in self._members]

    def items(self) -> Iterator[tuple[str, Dataset]]:
        """Return each name with a view of its part."""
        return zip(self.keys(), self.values(), strict=True)

    def __getitem__(self, index: Any) -> Any:
        """Return a view of the part with that name, or a sample of the selected part."""
        if isinstance(index, str):
            self._find(index)
            return Part(frozen(self._below), self._members, index)
        return super().__getitem__(index)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def _find(self, name: str) -> Table:
        if name not in self._members:
            raise KeyError(f"SplitDataset: there is no partition {name!r}; there are {list(self._members)}.")
        return self._members[name]

    def _state(self) -> dict[str, Any]:
        return {"reorders": self._reorders, "selected": self.selected}

    def _load_state(self, state: dict[str, Any]) -> None:
        self._members, self._reorders = self._members_as_built, 0
        self.select(state["selected"] if state["selected"] in self else self.selected)
        for _ in range(state["reorders"]):
            self.resample()

    def _offered(self) -> Sequence[Switch]:
        return (self,)

    def _repr_details(self) -> Sequence[str]:
        return [f"{n}: {len(m):,}{' (selected)' * (n == self.selected)}" for n, m in self._members.items()]


def _comparable(groups: np.ndarray) -> np.ndarray:
    if groups.dtype == object:
        groups = np.array(groups.tolist())
    if groups.dtype == object or (groups != groups).any():
        raise ValueError("SplitDataset: a sample's group is missing, or is neither a number nor a string.")
    return groups


def _refuse_repeats(dataset: Dataset) -> None:
    def refuse(why: str, verb: str) -> None:
        raise ValueError(
            f"SplitDataset: {why}, so copies of one sample would land in several parts. Split first, then "
            f'{verb} the training part: `dataset.split(...)["train"].{verb}(...)`.'
        )

    for layer in layers(dataset):
        if isinstance(layer, BalanceDataset):
            refuse("`balance` repeats samples", "balance")
        if isinstance(layer, ShuffleDataset) and layer.replacement:
            refuse("`shuffle` with replacement repeats samples", "shuffle")
    suspects = [layer for layer in layers(dataset) if _may_repeat(layer)]
    if suspects and len(dataset):
        seen: dict[Hashable, list[np.ndarray]] = {}
        for source, indices in by_source(dataset, np.arange(len(dataset))):
            seen.setdefault(identity(source), []).append(indices)
        if any(np.bincount(np.concatenate(found)).max() > 1 for found in seen.values()):
            verb = "concat" if isinstance(suspects[0], ConcatDataset) else "sample"
            refuse(f"the dataset repeats samples after {type(suspects[0]).__name__}", verb)


def _may_repeat(layer: Dataset) -> bool:
    if not isinstance(layer, WrapperDataset):
        return isinstance(layer, ConcatDataset)
    return maps_indices(layer) and not isinstance(layer, ShuffleDataset | Part | FilterDataset | BatchDataset)
