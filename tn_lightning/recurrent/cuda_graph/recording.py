"""A function of tensors and its backward pass, recorded as two CUDA graphs."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Recording:
    """Replays a function on other values of the same shapes, as one node of autograd's graph.

    What it returns, gradients included, is copied out of the graphs' memory, which the next replay reuses.

    Args:
        function: Returns tensors. It is run once and then recorded, so any effects happen once here.
        places: The leaves that it reads. A replay copies each argument to its place.
    """

    def __init__(self, function: Callable[[], list[Tensor]], places: Sequence[Tensor]) -> None:
        self.places, self.replays = list(places), 0
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Libraries set themselves up on first use, which cannot be recorded. Autograd's thread says so.
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current")
            results = function()
            _check_leaves(results, places)
            self._differentiate(results)
        del results
        with _no_collection():
            with torch.cuda.graph(self.forward, stream=stream, capture_error_mode="thread_local"):
                results = function()
            with torch.cuda.graph(self.backward, self.forward.pool(), stream, "thread_local"):
                self.seeds, self.gradients = self._differentiate(results)
        self.results = [each.detach() for each in results]

    def _differentiate(self, results: list[Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """Return, by number, the results' incoming gradients and the places' gradients that follow."""
        seeds = {number: torch.empty_like(each) for number, each in enumerate(results) if each.requires_grad}
        leaves = {number: each for number, each in enumerate(self.places) if each.requires_grad}
        found = torch.autograd.grad(
            [results[number] for number in seeds],
            list(leaves.values()),
            list(seeds.values()),
            retain_graph=True,  # Or the backward pass would overwrite what a second one needs.
            allow_unused=True,
        )
        return seeds, {number: each for number, each in zip(leaves, found, strict=True) if each is not None}

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        """Replay the function."""
        return _Replayed.apply(self, *arguments)


def _check_leaves(results: list[Tensor], places: Sequence[Tensor]) -> None:
    """Refuse a function that has a gradient for a tensor other than its places."""
    known, seen = set(map(id, places)), set()
    pending = [each.grad_fn for each in results]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in known:
            raise ValueError(
                f"A CUDA graph would lose the gradient of a tensor of shape {tuple(leaf.shape)}; make it a "
                "parameter of the network, and read it as an attribute."
            )


@contextmanager
def _no_collection() -> Iterator[None]:
    """Keep the garbage collector from freeing another graph, which would spoil the one being recorded."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, *arguments: Tensor) -> tuple[Tensor, ...]:
        torch._foreach_copy_(recording.places, arguments, non_blocking=True)
        recording.forward.replay()
        recording.replays += 1
        ctx.recording, ctx.replay = recording, recording.replays
        results = tuple(each.clone() for each in recording.results)
        ctx.mark_non_differentiable(*(each for n, each in enumerate(results) if n not in recording.seeds))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if ctx.replay != recording.replays or torch.is_grad_enabled():
            raise RuntimeError(
                "A CUDA graph gives first derivatives of its latest chunk only, so neither create_graph=True "
                "nor those of an earlier chunk; leave out cuda_graph=True."
            )
        for number, seed in recording.seeds.items():
            if (gradient := incoming[number]) is None:
                seed.zero_()
            else:
                seed.copy_(gradient)
        recording.backward.replay()
        gradients = {number: each.clone() for number, each in recording.gradients.items()}
        return None, *map(gradients.get, range(len(recording.places)))
