"""Taking a batch apart, and handing its input to the network."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._internal.tree import tensors
from .compiled import uncompiled


def unpack(sample: Any) -> tuple[Any, Any]:
    """Give a batch's input and its target, which is None where there is none."""
    if isinstance(sample, Mapping):
        if "input" in sample:
            return sample["input"], sample.get("target")
        found = f"has the keys {list(sample)}"
    elif isinstance(sample, Tensor | PackedSequence):
        return sample, None
    elif isinstance(sample, tuple | list):
        if len(sample) in (1, 2):
            return sample[0], sample[1] if len(sample) == 2 else None
        found = f"has {len(sample)} items"
    else:
        found = f"is a {type(sample).__name__}"
    raise TypeError(
        f'A sample must be {{"input": ..., "target": ...}} or an (input, target) pair, but this one {found}; '
        "rearrange it in a transform or an on_sample hook. Several inputs go together under the one input."
    )


def call(network: nn.Module, input: Any) -> Any:
    """Run the network, spreading a tuple or mapping over its arguments where they fit."""
    if isinstance(input, Tensor | PackedSequence):
        return network(input)
    signature = inspect.signature(uncompiled(network).forward)
    if isinstance(input, Mapping) and _fits(signature, **input):
        return network(**input)
    if isinstance(input, tuple | list) and len(input) > 1 and _fits(signature, *input):
        return network(*input)
    return network(input)


def _fits(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def count_rows(nest: Any) -> int:
    """Give the length of the first tensor in a nest; a list of other things counts by its items."""
    if isinstance(nest, Tensor):
        return nest.shape[0] if nest.ndim else 1
    found = tensors(nest)
    return count_rows(found[0]) if found else len(nest)
