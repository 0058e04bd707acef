"""Taking a batch apart, and handing its input to the network."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._internal.compiled import uncompiled
from .._internal.signatures import signature as signature_of
from .._internal.tree import tensors


def unpack(sample: Any) -> tuple[Any, Any]:
    """Return a batch's input and its target, which is None where there is none."""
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
        "rearrange it in a transform or an on_sample hook. Several inputs go together under the one input, "
        "and a model that computes its own loss takes flat batches with the criterion tnl.ModelLoss()."
    )


def flat(sample: Any) -> Mapping[str, Any]:
    """Return a batch whose fields are the network's keywords."""
    if not isinstance(sample, Mapping):
        raise TypeError(
            f"With ModelLoss a batch is a mapping of the network's keywords, not a {type(sample).__name__}."
        )
    return sample


def call(network: nn.Module, input: Any) -> Any:
    """Run the network, spreading a tuple or mapping over its arguments where they fit."""
    if isinstance(input, Tensor | PackedSequence):
        return network(input)
    signature = signature_of(uncompiled(network).forward)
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
    """Return the length of a nest's first tensor that has one; a list of other things counts its items."""
    if isinstance(nest, Tensor):
        return nest.shape[0] if nest.ndim else 1
    rows = next((len(tensor) for tensor in tensors(nest) if tensor.ndim), None)
    return rows if rows is not None else len(nest) if isinstance(nest, list) else 1
