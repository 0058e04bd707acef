import collections
import dataclasses
import types

import numpy as np
import pytest
import torch

from tn_lightning._internal.arrays import as_array, as_tensor, raw_bytes
from tn_lightning._internal.tree import map_tensors, replace_tensors, tensors


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: (a, None, [b"bytes", {"key": b}]),
        Frozen,
        collections.namedtuple("Pair", "first second"),
        lambda a, b: collections.UserDict(x=a, y=b),
        lambda a, b: collections.defaultdict(list, x=a, y=b),
        lambda a, b: collections.deque([a, b], maxlen=2),
        lambda a, b: types.MappingProxyType({"x": a, "y": b}),
    ],
)
def test_every_container_is_walked_and_left_unchanged(build):
    one, two = torch.tensor(1), torch.tensor(2)
    nest = build(one, two)
    negated = map_tensors(torch.neg, nest)
    assert type(negated) is type(nest) and negated == build(-one, -two)
    assert replace_tensors(nest, [two, one]) == build(two, one)
    assert tensors(nest) == [one, two]


def test_conversions():
    halves = torch.tensor([[0.5, 2], [1, 4]], dtype=torch.bfloat16).T
    assert as_array(halves).tolist() == [[0.5, 1], [2, 4]]
    assert raw_bytes(halves).tobytes() == bytes.fromhex("003f803f00408040")
    records = np.array([(1, 2.5), (3, 4.5)], "u1, >f4")
    assert as_tensor(records["f1"]).tolist() == [2.5, 4.5]
