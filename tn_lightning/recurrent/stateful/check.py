"""Finding out whether every sequence gets the outputs that it would get alone and whole.

A network's layers do not tell: a `batch_first` or bidirectional one is fine if it is used within one step.
Nor does its state: a memory may keep an old sequence that it no longer reads. So only outputs are compared.
A right network costs a few runs; the others, which find the cause, follow only a difference.
"""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._internal.isolated_eval import isolated_eval
from ..._internal.tree import tensors
from .lanes import Nest
from .network import StatefulNetwork, steps_of
from .trial import IDLE, Outputs, Trial, awakened, largest_gaps, varied_values

# Lanes that refill around a chunk's start at step 4. A digit counts a sequence's steps, and a dot is idle.
_REFILLS = ("01234567", "01201234", "012.0123", "01234012", "01010.01")
_STEPS, _LANES = len(_REFILLS[0]), len(_REFILLS)
_LONGEST = 256
_FEW_WEIGHTS = 2**25

_NOT_REPEATABLE = (
    "The network returns other outputs when it is called again with the same arguments, so it keeps "
    "something of its own between calls. Return all that it remembers in its state."
)
_MIXES_LANES = "The network mixes lanes: one lane's output depends on the others. "
_LOOKS_AHEAD = (
    "The network looks ahead: its output at a step depends on later steps. Pad convolutions on the left "
    "only, as tnl.CausalConv does, give attention a causal mask, and normalise each step by itself."
)
_BIDIRECTIONAL = (
    " A bidirectional layer cannot be truncated: train it on whole sequences with DataModule and OptimEngine."
)
_FORGETS = (
    "The network forgets its state: a sequence in chunks gets other outputs than it gets whole. Start from "
    "`state`, and return in it all that later steps need, such as a convolution's last inputs "
    "(tnl.CausalConv), attention's keys and values, or each lane's position."
)
_FORGETS_LATE = (
    "The network forgets its state in a long sequence: in chunks it gets other outputs than it gets whole. "
    "Keep all that later steps need, also after a chunk of one step. If its memory has a limit, let each "
    "step look back that far and no further, also within a chunk."
)
_CROSSES_A_RESET = (
    "The network crosses a reset: it takes `reset` but carries context across it, so sequences would mix. "
    "Hand `reset` to every layer that looks back, as in `self.lstm(input, state, reset=reset)` for a "
    "tnl.LSTM, or remove the parameter, and the engine clears the state."
)
_RESETS_WRONGLY = (
    "The network takes `reset`, but a sequence that follows a reset, or runs beside one, gets other outputs "
    "than it gets from the first state. Put just that lane back to the first state, its position included, "
    "or remove the parameter and define initial_state(lanes)."
)
_IGNORES_INITIAL_STATE = (
    "The network defines initial_state, but starts from another state at a `reset`. Go back to the initial "
    "state there, or remove the `reset` parameter, and the engine does so."
)
_NOT_ZEROS = (
    "The network's fresh state is not zeros: a lane that is cleared gets other outputs than state=None "
    "gives. Define initial_state(lanes), which returns that state, or let forward take `reset`. A memory "
    "that starts empty needs one size throughout, with a mask of the entries in use."
)


@dataclass(frozen=True)
class Usage:
    """How a network will be run, and so which promises matter.

    Attributes:
        longest: The steps of the longest sequence. No trial is much longer, as a table of positions may end.
        carries: Whether the state crosses from chunk to chunk.
        refills: Whether a sequence may follow another in its lane.
        trains: Whether the weights will change.
    """

    longest: int = 0
    carries: bool = True
    refills: bool = True
    trains: bool = True


def check_network(network: nn.Module, input: Nest, real: Tensor, usage: Usage) -> None:
    """Raise a ValueError that names the promise that a network breaks, if it breaks one.

    Args:
        network: It is left as it was, and so are the global generators.
        input: Tensors (T, B, ...), to take values from.
        real: Booleans (T, B) on the CPU, which are false on padding and true somewhere.
        usage: How the network will be run.
    """
    weights = sum(each.numel() for each in network.parameters() if not nn.parameter.is_lazy(each))
    with isolated_eval(network), awakened(network) if usage.trains else nullcontext():
        trial = Trial(StatefulNetwork(network), varied_values(input, real))
        fault = _first_fault(trial, usage)
        # Rounding shrinks with the precision, and a fault does not. So a finer copy has the last word on a
        # refusal, and on a pass in half precision, unless it cannot be made or run.
        if trial.eps > torch.finfo(torch.float32).eps and (fault or weights < _FEW_WEIGHTS):
            with suppress(Exception), trial.finer(torch.float32) as finer:
                fault = _first_fault(finer, usage)
        if fault:
            with suppress(Exception), trial.finer(torch.float64) as finer:
                fault = _first_fault(finer, usage)
    if fault:
        raise ValueError(f"{fault} If that is meant, pass check=False.")


def _first_fault(trial: Trial, usage: Usage) -> str | None:
    refills = usage.refills and (usage.carries or trial.network.takes_reset)
    fault = _short_fault(trial, [1, 4, 5] if usage.carries else [], refills)
    with suppress(Exception):  # It may take no more steps in one call than a chunk has.
        fault = fault or _long_fault(trial, min(usage.longest, _LONGEST), usage.carries, refills)
    return fault


def _short_fault(trial: Trial, cuts: list[int], refills: bool) -> str | None:
    """Run a grid's sequences whole, and again in other lanes, in chunks and after one another."""
    network, grid = trial.network, _positions(_STEPS, _LANES)
    lanes = _REFILLS if refills else _REFILLS[:1] * _LANES
    step = torch.tensor([[IDLE if mark == "." else int(mark) for mark in lane] for lane in lanes]).T
    reset, real = (step == 0).contiguous(), step != IDLE
    source = (torch.arange(_LANES) + reset.cumsum(0)) % _LANES
    positions = grid[step, source].masked_fill(~real, IDLE)
    whole, dealt, alone = trial.run(grid), trial.run(positions, cuts, reset), trial.run(grid[:5, 1:2])
    pair = [each[step, source][real] for each in whole], _rows(dealt, real)
    if trial.differ(*pair) or trial.differ([each[:5, 1] for each in whole], _rows(alone)):
        # Runs of one shape draw the same random numbers. Others do not, and are allowed that noise.
        noise = largest_gaps(whole, trial.run(grid, seed=1))
        if fault := _fault_without_refills(trial, grid, whole, cuts, noise):
            return fault
        if network.takes_reset and _leaks(trial, positions, real & (reset.cumsum(0) == 1), cuts, reset):
            return _CROSSES_A_RESET
        if refills and trial.differ(*pair, noise):
            return _RESETS_WRONGLY if network.takes_reset else _NOT_ZEROS
    # An initial state of zeros, counters or masks may serve only to have something for a reset to clear.
    initial = tensors(network.fresh(1, torch.device("cpu"))) if refills and network.takes_reset else []
    if any(each.is_floating_point() and each.nan_to_num(0, 0, 0).any() for each in initial):
        unreset = trial.run(grid, reset=torch.zeros_like(reset))
        return _IGNORES_INITIAL_STATE if trial.differ(_rows(whole), _rows(unreset)) else None
    return None


def _fault_without_refills(
    trial: Trial, grid: Tensor, whole: Outputs, cuts: list[int], noise: list[float]
) -> str | None:
    """Try each promise in turn, so that the first to break is the cause and not a consequence."""
    step, lane = torch.meshgrid(torch.arange(_STEPS), torch.arange(_LANES), indexing="ij")

    def departs(where: Tensor | None, outputs: Outputs) -> bool:
        return trial.differ(_rows(whole, where), _rows(outputs), noise)

    if trial.differ(_rows(whole), _rows(trial.run(grid))):
        return _NOT_REPEATABLE
    if _leaks(trial, grid, lane % 2 == 0, cuts) or departs(lane == 1, trial.run(grid[:, 1:2])):
        return _MIXES_LANES + trial.network.time_major_hint()
    if _leaks(trial, grid, step >= 5) or departs(step < 3, trial.run(grid[:3])):
        backwards = any(isinstance(m, nn.RNNBase) and m.bidirectional for m in trial.network.module.modules())
        return _LOOKS_AHEAD + _BIDIRECTIONAL * backwards
    return _FORGETS if departs(None, trial.run(grid, cuts)) else None


def _long_fault(trial: Trial, steps: int, carries: bool, refills: bool) -> str | None:
    """Run one long sequence, for windows, memories and dilations that the short ones do not outgrow."""
    # A network that takes `reset` gets other sequences before it, for a layer that reaches back from afar.
    lead = max(_LONGEST // 2 - steps, 1) if steps and refills and trial.network.takes_reset else 0
    if not lead and steps <= _STEPS:
        return None
    lane, step = _positions(lead + steps, 1), torch.arange(-lead, steps)[:, None]
    own, reset = lane[lead:], (step % steps == 0) | (step == -lead)
    if carries:  # The last chunk's state comes from a chunk of one step.
        whole, chunked = trial.run(own), trial.run(lane, [len(lane) - 3, len(lane) - 2], reset, seed=1)
        expected, found = _rows(whole), _rows(chunked, step >= 0)
        if not trial.differ(expected, found):
            return None
    if lead and _leaks(trial, lane, step < 0, reset=reset):
        return _CROSSES_A_RESET
    if _leaks(trial, own, step[lead:] >= (steps // 2 | 1)):
        return _LOOKS_AHEAD
    if not carries or steps <= _STEPS:
        return None
    # Rounding can grow along a sequence. What it has come to before the cuts is allowed after them.
    drift = largest_gaps(*steps_of((expected, found), 0, -3))
    return _FORGETS_LATE if trial.differ(expected, found, drift) else None


def _positions(steps: int, lanes: int) -> Tensor:
    return torch.randint(2**20, (steps, lanes), generator=torch.Generator().manual_seed(0))


def _leaks(
    trial: Trial, positions: Tensor, changed: Tensor, cuts: Sequence[int] = (), reset: Tensor | None = None
) -> bool:
    """Return whether other values where `changed` is true move the outputs at any other real position."""
    others = ~changed & (positions != IDLE)
    one, two = (_rows(trial.run(each, cuts, reset), others) for each in (positions, positions + changed))
    return trial.differ(one, two)


def _rows(outputs: Outputs, where: Tensor | None = None) -> Outputs:
    return [each.flatten(0, 1) if where is None else each[where] for each in outputs]
