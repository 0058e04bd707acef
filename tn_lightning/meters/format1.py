"""Read the snapshots of meters in format 1, whose states could be numbers, tuples and None."""

import torch
from torch import Tensor

from .._internal.arrays import as_tensor
from .._internal.tree import map_tensors
from .inputs import Inputs
from .merging import State


def upgrade(saved: State, empty: State) -> State:
    """Return a format-1 snapshot in format 2, for a meter with these empty states."""
    state, settings, checks = dict(saved["state"]), saved["settings"], Inputs("")
    if "_extremes" in state:  # Only the built-in meters had it, and only their states have changed.
        checks.extremes = state.pop("_extremes")
        state = _built_in(state, settings, empty)
    settings = map_tensors(Tensor.tolist, settings)
    return {**saved, "format": 2, "settings": settings, "state": state, "fault": checks.fault()}


def _built_in(old: State, settings: State, empty: State) -> State:
    new = {"readings": empty["readings"]} if "readings" in empty else {}
    for name, value in old.items():
        if name == "width" or (name == "queries" and settings.get("online")):
            continue  # The other states' shapes tell this.
        if value is None:
            new[name] = empty.get(name)
        elif name == "groups":
            new[name] = [torch.tensor([float(x) for x in group], dtype=torch.float64) for group in value]
        elif name == "windows":
            windows = [torch.cat([as_tensor(x).reshape(-1) for x in recent]) for recent in value if recent]
            new["recent"] = torch.cat([torch.empty(0), *(x[-settings["window"] :] for x in windows)]).double()
        elif name == "store":
            plain = [chunk for chunk in value if chunk[2] is None]
            weighted = [chunk for chunk in value if chunk[2] is not None]
            new |= {key: [chunk[index] for chunk in plain] for index, key in enumerate(("scores", "kinds"))}
            for index, key in enumerate(("weighted_scores", "weighted_kinds", "weights")):
                new[key] = [chunk[index] for chunk in weighted]
        elif name == "leaders":
            new[name] = torch.stack(value)
        else:
            is_number = isinstance(value, int | float) and name in empty
            new[name] = torch.tensor(value, dtype=empty[name].dtype) if is_number else value
    return new
