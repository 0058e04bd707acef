"""Hash a small fixed sample of a source, alike on every machine and device."""

import copy
import datetime
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._internal.arrays import ARRAYS, as_array
from .._internal.rng import seeded
from .._internal.tree import children
from .dataset import Dataset
from .nests import named_fields
from .request import ReadRequest
from .sources.adapted import AdaptedDataset
from .wrappers.tracing import by_source

_STORED_SAMPLES = 32
_LOADED_SAMPLES = 8  # of a source that runs users' code, which may decode
_RUNS, _RUN_LENGTH = 8, 128  # what is read of an array: runs of elements, so that few pages are touched
_TORCHVISION_TRANSFORMS = ("transform", "target_transform", "transforms")


def hash_content(dataset: Dataset) -> dict[str, str]:
    """Return a hash of each field of some evenly spaced samples, as their sources hold them.

    A source that runs users' code is read twice, and the fields that differ are left out as random.
    """
    found = list(by_source(dataset, _spaced(len(dataset), _STORED_SAMPLES)))
    if all(source._raw_reader() for source, _ in found):
        return _hash_fields(found)
    found = list(by_source(dataset, _spaced(len(dataset), _LOADED_SAMPLES)))
    with seeded(0):
        first, second = _hash_fields(found), _hash_fields(found)
    return {name: value for name, value in first.items() if second.get(name) == value}


def _spaced(size: int, count: int) -> np.ndarray:
    count = min(count, size)
    return np.arange(count) * (size - 1) // max(count - 1, 1)


def _hash_fields(found: list[tuple[Dataset, np.ndarray]]) -> dict[str, str]:
    columns: dict[str, list[Any]] = defaultdict(list)
    for source, indices in found:
        columns["index"] += indices.tolist()
        for sample in _read(source, indices):
            for name, value in named_fields(sample):
                columns[name].append(value if isinstance(value, str | PurePath) else _digest(value))
    return {name: _digest(_without_common_folder(values)).hex() for name, values in columns.items()}


def _read(source: Dataset, indices: np.ndarray) -> Iterator[Any]:
    if isinstance(source, AdaptedDataset) and all(
        hasattr(source.dataset, n) for n in _TORCHVISION_TRANSFORMS
    ):
        source = AdaptedDataset(copy.copy(source.dataset))
        vars(source.dataset).update(dict.fromkeys(_TORCHVISION_TRANSFORMS))
    read = source._raw_reader() or (lambda index: ReadRequest(np.array([index]), "views").read(source)[0])
    return map(read, indices.tolist())


def _without_common_folder(values: list[Any]) -> list[Any]:
    """Take from paths what differs between machines."""
    if not all(isinstance(value, str | PurePath) for value in values):
        return values
    paths = [str(value).replace("\\", "/").split("/") for value in values]
    folders = zip(*(path[:-1] for path in paths), strict=False)
    common = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return ["/".join(path[common:]) for path in paths]


def _digest(value: Any) -> bytes:
    """Hash a value by its numbers and text. Of an object that shows neither, only the type counts."""
    if isinstance(value, bytes | bytearray):
        data = bytes(value)
    elif isinstance(value, str | PurePath | datetime.date):
        data = str(value).encode(errors="surrogatepass")
    elif (pairs := children(value)) is not None:
        items = [item for _, item in pairs]
        data = b"".join([b"%d" % len(items), *map(_digest, itertools.islice(items, _RUN_LENGTH))])
    elif (
        isinstance(value, int | float) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    ):
        data = _some_elements(value)
    else:
        data = type(value).__name__.encode()
    return hashlib.sha256(data).digest()[:8]


def _some_elements(array: Any) -> bytes:
    shape = tuple(getattr(array, "shape", ()))
    if not isinstance(array, ARRAYS):  # What has a shape may be read only when sliced, as HDF5 arrays are.
        array = np.asarray(array[:_RUN_LENGTH] if shape else array)
        shape = shape or array.shape
    if isinstance(array, Tensor) and array.layout is not torch.strided:
        return str(shape).encode()
    array = array if isinstance(array, Tensor) else np.ma.getdata(array)
    size = int(np.prod(array.shape))
    if size > _RUNS * _RUN_LENGTH:
        picked = _spaced(size - _RUN_LENGTH + 1, _RUNS)[:, None] + np.arange(_RUN_LENGTH)
        where = np.unravel_index(picked.ravel(), array.shape)
        array = array[tuple(map(torch.from_numpy, where)) if isinstance(array, Tensor) else where]
    elements = as_array(array).ravel()
    if elements.dtype.kind in "biufc":
        return str(shape).encode() + np.nan_to_num(elements.astype("<c16")).tobytes()
    return str(shape).encode() + _digest(elements.tolist())
