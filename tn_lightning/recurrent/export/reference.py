"""Comparing a graph, or the file that it was written to, with the network."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..._internal.isolated_eval import isolated_eval
from ..._internal.tree import tensors
from ..stateful.lanes import Nest
from ..stateful.network import Forward, StatefulNetwork
from ..stateful.trial import Outputs, Trial, largest_gaps
from .graph import LANES, Port, Run, as_real, copy_for_inference


class Reference:
    """Runs a copy of a network as the engine does, in chunks at each of which other lanes start anew.

    Args:
        network: A network as the engine takes it.
        values: An input whose tensors are (N, ...), to draw each position's values from.
        states: The ports of the graph's state.
    """

    def __init__(self, network: nn.Module, values: Nest, states: list[Port]) -> None:
        self.trial, self.states = Trial(StatefulNetwork(copy_for_inference(network)), values), states

    def takes(self, lanes: int, chunks: Sequence[int]) -> bool:
        """Return whether the network itself runs on such input."""
        with suppress(Exception):
            return bool(_outputs(self.trial, lanes, chunks))
        return False

    def compare(self, run: Run, lanes: int, chunks: Sequence[int]) -> None:
        """Raise a ValueError if outputs differ by more than the network's own rounding and random draws."""
        expected = _outputs(self.trial, lanes, chunks)
        served = StatefulNetwork(self._as_network(run), strict=False)
        found = _outputs(Trial(served, self.trial.values), lanes, chunks)
        if not self.trial.differ(expected, found):
            return
        again = _outputs(self.trial, lanes, chunks, seed=1)
        with suppress(Exception), self.trial.finer(torch.float64) as finer:  # Not every network runs so.
            again = _outputs(finer, lanes, chunks, seed=1)
        if self.trial.differ(expected, found, noise=largest_gaps(expected, again)):
            raise ValueError(
                f"The graph's outputs differ from the network's by {max(largest_gaps(expected, found)):.3g}, "
                f"for B = {lanes} and T = {', then '.join(map(str, chunks))}. A graph follows one path "
                "through `forward`, so choose by tensors, as torch.where does, and not by sizes or by "
                "attributes that change. If a fresh state is not zeros, define initial_state(lanes)."
            )

    def _as_network(self, run: Run) -> Forward:
        """Serve as a program that has only the file does, but with rubbish in the lanes that start."""

        def forward(input: Nest, state: Sequence[Tensor] | None, reset: Tensor) -> tuple[Nest, Nest]:
            start = reset[0].clone()
            state = [x.clone() for x in state or (port.zeros({LANES: len(start)}, 1) for port in self.states)]
            for port, each in zip(self.states, state, strict=True):
                each.movedim(port.shape.index(LANES), 0)[start] = torch.nan if each.is_floating_point() else 1
            results = run(*tensors(input), start, *state)
            return results[: len(results) - len(state)], results[len(results) - len(state) :]

        return forward


def _outputs(trial: Trial, lanes: int, chunks: Sequence[int], seed: int = 0) -> Outputs:
    *cuts, steps = accumulate(chunks)
    positions = torch.randint(2**20, (steps, lanes), generator=torch.Generator().manual_seed(lanes))
    reset = torch.zeros(steps, lanes, dtype=torch.bool)
    reset[0] = True
    for number, cut in enumerate(cuts, 1):
        reset[cut, number::2] = True
    with isolated_eval(trial.network.module):
        return [as_real(each).flatten(0, 1) for each in trial.run(positions, cuts, reset, seed)]
