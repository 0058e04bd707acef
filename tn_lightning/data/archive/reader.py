"""Read archives through a memory map."""

import copy
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._internal.arrays import SMALL_BYTES
from ..._internal.files import map_file
from ..collate import collate
from ..dataset import Dataset
from ..indices import check_count
from ..nests import take
from ..request import ReadRequest
from .index import ArchiveError, Index, draft_path
from .records import DECODE_ERRORS, decode


class IndexedDatasetReader(Dataset):
    """One archive as a dataset of tensors, or of records.

    Opening takes the same short time at any size and never runs code. The reader sees what was closed when
    it opened, and can be shared with threads and worker processes. No edit to a sample reaches the file.

    Args:
        index_path: The `.idx` file.
        data_path: The `.bin` file; by default, the one beside the index.
        max_load: Use only this many entries, from the start.

    Raises:
        ArchiveError: A file is damaged or foreign. It is a ValueError.

    Example:
        >>> with tnl.IndexedDatasetWriter("words.idx", dtype="int64") as writer:
        ...     writer.add([4, 5, 6])
        >>> tnl.IndexedDatasetReader("words.idx")[0]
        tensor([4, 5, 6])
    """

    def __init__(
        self,
        index_path: str | os.PathLike,
        data_path: str | os.PathLike | None = None,
        *,
        max_load: int | None = None,
    ) -> None:
        self.index_path = Path(index_path).absolute()
        self.data_path = Path(data_path).absolute() if data_path else self.index_path.with_suffix(".bin")
        self._open()
        self._count = self._index.count
        if max_load is not None:
            self._count = min(self._count, check_count(type(self).__name__, "max_load", max_load))
        self._end = self._index.offsets.item(self._count)

    def _open(self) -> None:
        if not self.index_path.exists() and draft_path(self.index_path).exists():
            raise FileNotFoundError(
                f"{self.index_path} does not exist, since its writer has not been closed."
            )
        self._index = index = Index(self.index_path)
        dtype = index.kind.dtype
        with self.data_path.open("rb") as file:
            check_data_length(index, self.data_path, os.fstat(file.fileno()).st_size)
            data = map_file(file, index.elements * dtype.itemsize)
        self._data = (
            torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")
        )

    def size(self) -> int:
        return self._count

    def get(self, index: int) -> Any:
        view = self._view(range(self._count)[index])
        return view.clone() if isinstance(view, Tensor) and view.nbytes <= SMALL_BYTES else view

    def _view(self, number: int) -> Any:
        start, stop, shape = self._index.entry(number)
        elements = self._data[start:stop]
        if self._index.kind.name != "record":
            return elements if len(shape) == 1 else elements.view(shape)
        try:
            return decode(elements.numpy())
        except DECODE_ERRORS as error:
            raise ArchiveError(
                f"{self.data_path} is damaged: record {number} cannot be read ({error})."
            ) from error

    @functools.cached_property
    def _table(self) -> Tensor | None:
        """The entries as the rows of one tensor, if they have one shape."""
        shape = None if self._index.kind.name == "record" else self._index.common_shape(self._count)
        if shape is None or self._end > len(self._data):
            return None
        return self._data[: self._end].view(self._count, *shape)

    def read_request(self, request: ReadRequest) -> Any:
        return self._read(request, ())

    def _read(self, request: ReadRequest, path: tuple) -> Any:
        """Answer a request; `path` names this archive in errors."""
        if request.form != "views" and self._table is not None:
            batch = take(self._table, request.indices)
            return batch if request.form == "batch" else list(batch.unbind())
        views = [self._view(number) for number in request.indices.tolist()]
        return collate(views, path=path) if request.form == "batch" else request.deliver(views)

    def _raw_reader(self) -> Callable[[int], Any]:
        return self._view

    def _repr_details(self) -> Sequence[str]:
        return (self._index.kind.name, str(self.index_path))

    def __getstate__(self) -> dict[str, Any]:
        mapped = ("_index", "_data", "_table")
        return {name: value for name, value in vars(self).items() if name not in mapped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        if self._index.count < self._count or self._index.offsets[self._count] != self._end:
            raise ArchiveError(f"{self.index_path} has been replaced since it was opened; open it again.")


def check_data_length(index: Index, path: Path, length: int) -> int:
    """Return the number of bytes that the index describes, which the data file must have."""
    needed = index.elements * index.kind.dtype.itemsize
    if length < needed:
        raise ArchiveError(
            f"{path} is cut short, or does not belong to {index.path}: that describes {needed} bytes, and it "
            f"has {length}."
        )
    return needed


class IndexedDataset(Dataset):
    """Archives side by side: a sample maps each field to its entry in `path/<field>.idx` and `.bin`.

    Args:
        fields: The names of the archives.
        path: Their folder.
        max_load: Use only this many samples, from the start.
        standalone: With one field, a sample is the bare tensor.

    Example:
        >>> with tnl.IndexedDatasetWriter("store/target.idx", dtype="int64") as writer:
        ...     writer.add_rows(torch.arange(3))
        >>> tnl.IndexedDataset(["target"], "store")[1:]
        {'target': tensor([1, 2])}
    """

    def __init__(
        self,
        fields: Sequence[str] | str,
        path: str | os.PathLike = ".",
        *,
        max_load: int | None = None,
        standalone: bool = False,
    ) -> None:
        names = [fields] if isinstance(fields, str) else list(fields)
        if not names or (standalone and len(names) > 1):
            raise ValueError(
                f"IndexedDataset: give {'exactly' if standalone else 'at least'} one field; got {names}."
            )
        self.standalone = standalone
        self.readers = {
            name: IndexedDatasetReader(Path(path, f"{name}.idx"), max_load=max_load) for name in names
        }
        sizes = {name: len(reader) for name, reader in self.readers.items()}
        self._count = min(sizes.values())
        if len(set(sizes.values())) > 1:
            raise ArchiveError(
                f"IndexedDataset: the archives in {path} differ in length: {sizes}. Append what is "
                f"missing, or pass `max_load={self._count}`."
            )

    def size(self) -> int:
        return self._count

    def get(self, index: int) -> Any:
        return self._join([reader.get(index) for reader in self.readers.values()])

    def _join(self, values: Sequence[Any]) -> Any:
        return values[0] if self.standalone else dict(zip(self.readers, values, strict=True))

    def read_request(self, request: ReadRequest) -> Any:
        columns = [reader._read(request, (name,)) for name, reader in self.readers.items()]
        if request.form == "batch":
            return self._join(columns)
        return [self._join(values) for values in zip(*columns, strict=True)]

    def _raw_reader(self) -> Callable[[int], Any]:
        return lambda index: self._join([reader._view(index) for reader in self.readers.values()])

    def _narrowed_to(self, key: Any) -> Dataset:
        if self.standalone or key not in self.readers:
            return self
        clone = copy.copy(self)
        clone.readers = {key: self.readers[key]}
        return clone

    def _repr_details(self) -> Sequence[str]:
        return [f"{name}: {reader._index.kind.name}" for name, reader in self.readers.items()]
