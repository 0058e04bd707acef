"""The format in which streams are saved, and telling whether it fits a network."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..._internal.arrays import raw_bytes
from ..._internal.tree import tensors
from ..stateful.lanes import LaneLayout, Nest, copied, name_of
from .store import Batch, StateStore

FORMAT = 1


def save(network: nn.Module, example: Nest, store: StateStore) -> dict[str, Any]:
    """Return tensors and primitives. `example` is one step of input, which shows the state's containers."""
    keys, layout = list(store.keys()), store.layout
    return {
        "format": FORMAT,
        "weights": _checksum(network),
        "example": _plain_input(example),
        "shapes": _shapes(layout),
        "batches": [
            {"keys": list(map(_plain, keys)), "state": layout.save(state) if started else None}
            for keys, state, started in store.read(keys, max(len(keys), 1))
        ],
    }


def check_origin(saved: Mapping[str, Any], network: nn.Module, same_weights: bool) -> None:
    """Refuse anything but saved streams of a known format, and if asked those of other weights."""
    if not isinstance(saved, Mapping) or not saved.keys() >= {"format", "weights"}:
        raise ValueError("These are no saved streams; give what Streams.state_dict has returned.")
    if saved["format"] != FORMAT:
        raise ValueError(
            f"The saved streams have format {saved['format']}, and this release reads {FORMAT}; upgrade "
            "tn-lightning."
        )
    if same_weights and saved["weights"] != _checksum(network):
        raise ValueError(
            "The streams were saved for another network, or other weights. Feed their histories again, or "
            "pass strict=False if these weights can go on from their states."
        )


def load(saved: Mapping[str, Any], layout: LaneLayout) -> StateStore:
    """Return a store of the saved streams, if their states have the layout's shapes."""
    if (shapes := _shapes(layout)) != saved["shapes"]:
        raise ValueError(
            f"The streams were saved for another network, whose state has {saved['shapes']} and not "
            f"{shapes}. Feed their histories again."
        )
    store = StateStore(layout)
    for batch in saved["batches"]:
        state = batch["state"]
        store.write([Batch(list(batch["keys"]), state and copied(layout.load(state)), state is not None)])
    return store


def _shapes(layout: LaneLayout) -> dict[str, list[int]]:
    fields = zip(layout.axes.items(), layout.flatten(layout.example), strict=True)
    return {name_of(path): [*x.shape[:axis], -1, *x.shape[axis + 1 :]] for (path, axis), x in fields}


def _checksum(network: nn.Module) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for each in tensors(network.state_dict()):
        digest.update(raw_bytes(each.to_dense()).data)
    return digest.hexdigest()


def _plain_input(input: Nest) -> Nest:
    """Return an input that `weights_only` loads."""
    if isinstance(input, Mapping):
        return {_plain(key): _plain_input(field) for key, field in input.items()}
    if type(input) is tuple:
        return tuple(map(_plain_input, input))
    if not isinstance(input, Tensor | None):
        raise TypeError(f"An input of type {type(input).__name__} could not be loaded safely; feed dicts.")
    return input if input is None else input.cpu()


def _plain(key: Hashable) -> Hashable:
    """Return an equal key that `weights_only` loads."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    plain = key.item() if isinstance(key, np.generic) else key
    if plain is not None and type(plain) not in (str, int, float, bool, bytes):
        raise TypeError(
            f"The key {key!r} is of type {type(key).__name__}, which could not be loaded safely. Name "
            "streams by strings, numbers or tuples of them."
        )
    return plain
