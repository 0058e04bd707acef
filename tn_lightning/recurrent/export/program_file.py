"""Writing a graph as a torch.export program, and running the file."""

import sys
from pathlib import Path

import torch
from torch.export import ExportedProgram

from .graph import LANES, STEPS, Graph, Run

Bounds = dict[str, int]
"""The most steps and lanes for which the traced code takes the same path, where there is such a limit."""


def write(graph: Graph, steps: int, free: bool, path: Path) -> Bounds:
    """Trace the graph on some steps, with their number free or fixed, and save it."""
    program = torch.export.export(graph, graph.arguments(steps), dynamic_shapes=graph.dynamic_shapes(free))
    torch.export.save(program, path)
    return bounds_of(program)


def load(path: Path) -> Run:
    """Return a function that runs the file."""
    return torch.export.load(path).module()


def bounds_of(program: ExportedProgram) -> Bounds:
    """Return the limits that tracing has put on the first two axes of the input."""
    first = program.graph_signature.user_inputs[0]
    sizes = next(node for node in program.graph.nodes if node.name == first).meta["val"].shape
    axes = {str(sizes[0]): STEPS, str(sizes[1]): LANES}
    return {
        axes[str(symbol)]: int(allowed.upper)
        for symbol, allowed in program.range_constraints.items()
        if str(symbol) in axes and allowed.upper < sys.maxsize
    }
