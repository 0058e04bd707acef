"""Regrouping what was computed lane by lane: outputs by sequence, and states by process."""

from typing import Any

import torch
from torch import Tensor

from .._internal.tree import replace_tensors, tensors


def per_sequence(chunks: list[dict[str, Any]], sequences: int) -> list[Any]:
    """Turn chunks' outputs, each lane's in their order, into one output (T, ...) for each sequence."""
    ids = torch.cat([chunk["sequence_id"].flatten() for chunk in chunks])
    order = ids.argsort(stable=True)[int((ids < 0).sum()) :]
    lengths = ids[order].bincount(minlength=sequences).tolist()
    fields = zip(*(tensors(chunk["output"]) for chunk in chunks), strict=True)
    pieces = [
        torch.cat([part.flatten(0, 1) for part in field])[order].split(lengths)
        if field[0].ndim
        else [torch.tensor(torch.nan)] * len(lengths)  # An auxiliary loss belongs to no one sequence.
        for field in fields
    ]
    return [replace_tensors(chunks[0]["output"], own) for own in zip(*pieces, strict=True)]


def redeal(states: list[list[Tensor]], rank: int, world: int) -> list[Tensor]:
    """Give a process its lanes, every `world`-th, from the states of processes that had every n-th."""
    if len(states) == world:
        return states[rank]
    own = []
    for number, example in enumerate(next(filter(None, states), [])):
        width = max(state[number].shape[-2] for state in states if state)
        lanes = example.new_zeros(*example.shape[:-2], width * len(states), example.shape[-1])
        for first, state in enumerate(states):
            if state:
                lanes[..., first :: len(states), :][..., : state[number].shape[-2], :] = state[number]
        own.append(lanes[..., rank::world, :].contiguous())
    return own
