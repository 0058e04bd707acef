"""Exporting a network, and keeping the file only if it gives the network's outputs."""

import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import torch
from torch import nn

from ..._internal.arrays import as_tensor
from ..._internal.files import sync_file
from ..._internal.rng import seeded
from ..._internal.tree import map_leaves, map_tensors, tensors
from ...engine import Engine
from ..stateful.check import Usage, check_network
from ..stateful.lanes import Nest
from ..stateful.trial import varied_values
from . import program_file
from .graph import LANES, Graph, Run, copy_for_inference
from .program_file import Bounds
from .reference import Reference

_CHUNKS = (2, 1, 5, 3)
_LARGEST_TRIAL = 4096
_EXPORTERS = ("torch", "onnx_ir", "onnxscript")


class Format(Protocol):
    """A module that writes one kind of file, and runs it."""

    def write(self, graph: Graph, steps: int, free: bool, path: Path) -> Bounds: ...
    def load(self, path: Path) -> Run: ...


def export(network: nn.Module, example: Nest, path: str | os.PathLike[str], *, check: bool = True) -> None:
    """Write a network to one file that serves streams: ONNX, or a `torch.export` program.

    The graph takes `input` (T, B, ...), `start` (B,) and `state_0`, `state_1`, ..., and returns `output` and
    `next_state_0`, .... Where `start` is true, the given state is ignored. The file is run against the
    network, in evaluation mode, on other lanes, lengths and values. If they differ, `path` is left as it was.

    Args:
        network: A network as `TBPTTEngine` takes it, or an engine that has one. It is not changed.
        example: An input (T, B, ...), or a mapping of several. B is free in the file, and so is T, unless the
            network's code depends on it: then the file takes the example's T.
        path: Ends in `.onnx`, which needs the extra `tn-lightning[onnx]`, or in `.pt2`.
        check: Whether to try first that the network keeps streams apart and carries its state. A file can
            equal a network that does neither.

    Example:
        >>> tnl.export(tnl.CausalConv(2, 4, 3), torch.randn(5, 1, 2), "model.pt2")
        >>> program = torch.export.load("model.pt2").module()
        >>> start = torch.ones(6, dtype=torch.bool)
        >>> output, state = program(torch.randn(9, 6, 2), start, torch.zeros(2, 6, 2))
        >>> output.shape
        torch.Size([9, 6, 4])
    """
    path = Path(path)
    format = _format_of(path)
    network = network.network if isinstance(network, Engine) else network
    if not isinstance(network, nn.Module):
        raise TypeError(f"export needs an nn.Module as the network, not a {type(network).__name__}.")
    example = _as_input(example)
    grid = tensors(example)[0].shape[:2]
    real = torch.ones(grid, dtype=torch.bool)
    if check:
        check_network(copy_for_inference(network), example, real, Usage(grid[0], refills=False, trains=False))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _quiet(), seeded(0), torch.no_grad(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        graph = Graph(network, map_tensors(lambda each: each[:1, :1], example))
        reference = Reference(network, varied_values(example, real), graph.states)
        _choose_masks(graph, reference)
        draft = Path(folder, path.name)
        _write(graph, reference, format, draft, grid[0])
        with draft.open("rb+") as file:
            sync_file(file)
        draft.replace(path)


def _format_of(path: Path) -> Format:
    if path.suffix == ".pt2":
        return program_file
    if path.suffix != ".onnx":
        raise ValueError(f"The path {str(path)!r} must end in .onnx, or in .pt2 for a torch.export program.")
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        message = f"Export to ONNX needs {', '.join(missing)}; run: pip install 'tn-lightning[onnx]'"
        raise ModuleNotFoundError(message, name=missing[0])
    with _quiet():
        from . import onnx_file
    return onnx_file


def _choose_masks(graph: Graph, reference: Reference) -> None:
    """Hand the network no mask that it can do without, since layers are faster, and T is free, without them.

    There is no padding, and a reset only at the first step, before which the graph clears the state.
    """
    for graph.masks in set(), {"valid"}, {"reset"}:
        with suppress(Exception):
            reference.compare(graph, 5, _CHUNKS)
            return
    graph.masks = {"reset", "valid"}
    reference.compare(graph, 5, _CHUNKS)


def _write(graph: Graph, reference: Reference, format: Format, path: Path, steps: int) -> None:
    """Write a file for any number of steps, or else for the example's."""
    with suppress(Exception):  # Whatever is not about the number of steps is raised again below.
        bounds = format.write(graph, max(steps, 2), True, path)
        return _try(reference, format.load(path), _CHUNKS, steps, bounds)
    try:
        bounds = format.write(graph, steps, False, path)
        _try(reference, format.load(path), [steps] * 3, steps, bounds)
    except Exception as error:
        error.add_note(f"The network could not be exported, and {path.name} was not written.")
        raise


def _try(reference: Reference, run: Run, chunks: Sequence[int], steps: int, bounds: Bounds) -> None:
    for lanes in 1, 2, 5:
        reference.compare(run, lanes, chunks)
    reference.compare(run, 4, [steps])
    # Past a bound the network's code takes another path, if any, and an ONNX file would not notice.
    for axis, most in bounds.items():
        beyond = (most + 1, chunks[:1]) if axis == LANES else (1, [most + 1])
        if most <= _LARGEST_TRIAL and reference.takes(*beyond):
            reference.compare(run, *beyond)


def _as_input(example: Nest) -> Nest:
    example = map_leaves(lambda leaf: leaf if leaf is None else as_tensor(leaf).detach().cpu(), example)
    shapes = [tuple(each.shape) for each in tensors(example)]
    if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2 or 0 in shapes[0][:2]:
        raise ValueError(
            f"The example has the shapes {shapes}, but it must be the network's input alone, (T, B, ...), "
            "with the same steps and lanes in every field, and at least one of each."
        )
    return example


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back the exporters' remarks. Most are about torch's own code, or about a try that is given up."""
    theirs = [name for name in logging.root.manager.loggerDict if name.partition(".")[0] in _EXPORTERS]
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        for logger in map(logging.getLogger, {*_EXPORTERS, *theirs}):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
