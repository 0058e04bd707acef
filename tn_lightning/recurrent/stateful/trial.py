"""Running a network on made-up lanes of real positions, and telling a difference from rounding."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..._internal.rng import seeded
from ..._internal.tree import map_tensors, replace_tensors, tensors
from .lanes import Nest
from .network import StatefulNetwork, steps_of

IDLE = -1
"""In a grid of positions, a step of padding."""

Outputs = list[Tensor]
"""The tensors (T, B, ...) of a network's output, on the CPU."""

_MOST_VALUES = 64
_TF32_EPS = 2.0**-10


class Trial:
    """Runs a network on grids (T, B) of positions: numbers that each stand for one of the given values.

    Args:
        network: It is run as it is, so the caller sets its mode.
        values: An input whose tensors are (N, ...), each with its own N.

    Attributes:
        eps: The precision of the coarsest arithmetic that was seen, and at best that of float32, which many
            networks of float64 use somewhere.
    """

    def __init__(self, network: StatefulNetwork, values: Nest) -> None:
        self.network, self.values = network, values
        self.eps = torch.finfo(torch.float32).eps
        self._step_shapes: list[torch.Size] | None = None
        self._note_precision(list(network.module.parameters()))

    def run(
        self, positions: Tensor, cuts: Sequence[int] = (), reset: Tensor | None = None, seed: int = 0
    ) -> Outputs:
        """Return the outputs from a fresh state, carried across chunks that start at the steps in `cuts`."""
        valid = positions != IDLE
        if reset is None:
            reset = (torch.arange(len(positions)) == 0)[:, None].repeat(1, positions.shape[1])

        def look_up(values: Tensor) -> Tensor:
            input = values[(positions % len(values)).to(values.device)]
            input[~valid] = 0
            return input

        whole, state, chunks = (map_tensors(look_up, self.values), reset, valid), None, []
        with seeded(seed):
            for start, stop in pairwise([0, *cuts, len(positions)]):
                input, resets, valids = steps_of(whole, start, stop)
                try:
                    output, state = self.network.run(input, state, resets, valids)
                except Exception as error:
                    error.add_note(self._failure_note())
                    raise
                if self.network.strict:
                    self.network.layout.flatten(state)  # Refuses tensors that come and go.
                self._note_precision(tensors((output, state)))
                chunks.append(self._timed(output, resets.shape))
        return [torch.cat(pieces).cpu() for pieces in zip(*chunks, strict=True)]

    @contextmanager
    def finer(self, dtype: torch.dtype) -> Iterator["Trial"]:
        """Yield a trial of a copy of the network in float32 or float64, outside of any autocast."""
        twin = copy.deepcopy(self.network.module)
        twin = twin.double() if dtype == torch.float64 else twin.float()  # `to` makes complex weights real.
        values = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, self.values)
        with torch.autocast(tensors(values)[0].device.type, enabled=False):
            yield Trial(StatefulNetwork(twin), values)

    def differ(self, one: Outputs, two: Outputs, noise: Sequence[float] | None = None) -> bool:
        """Return whether outputs (N, ...) differ by more than rounding, and than a few times their noise.

        Rounding follows how far an output varies, and far less its size, so that an offset hides nothing.
        """
        for a, b, slack in zip(one, two, noise or [0.0] * len(one), strict=True):
            if a.numel():
                low, high = _bounds(a)
                spread, size = (high / 2 - low / 2).max(), torch.maximum(low.abs(), high.abs())
                if (_gaps(a, b).amax(0) > self.eps**0.5 * spread + self.eps**0.75 * size + 5 * slack).any():
                    return True
        return False

    def _failure_note(self) -> str:
        fields, modules = tensors(self.values), list(self.network.module.modules())
        steps = " and ".join(f"{tuple(each.shape[1:])} in {each.dtype}" for each in fields)
        note = f"Raised in a trial of the network on steps of shape {steps}."
        weights = {each.dtype for each in self.network.module.parameters()}
        if weights == {torch.float32} and any(each.dtype == torch.float64 for each in fields):
            return f"{note} Its weights are float32, so convert the data, as with `.astype('float32')`."
        if len(fields) == 1 and fields[0].ndim == 1 and fields[0].is_floating_point():
            note += " Layers need an axis of features: a series of single numbers is (T, 1)."
        if any(isinstance(each, nn.RNNCellBase) for each in modules):
            note += " A cell runs one step; use tnl.LSTM or tnl.GRU, or loop over the steps."
        if torch.is_autocast_enabled("cpu") and any(type(each) is nn.LSTM for each in modules):
            note += " Under autocast nn.LSTM fails on some processors; tnl.LSTM takes its weights, and works."
        return f"{note} It must take any number of steps and lanes. {self.network.time_major_hint()}"

    def _timed(self, output: Nest, grid: torch.Size) -> Outputs:
        timed = [each for each in tensors(output) if each.ndim]
        self._step_shapes = self._step_shapes or [each.shape[2:] for each in timed]
        if not timed or [each.shape for each in timed] != [grid + shape for shape in self._step_shapes]:
            raise ValueError(
                f"For an input of (T, B) = {tuple(grid)}, the network's output has shape "
                f"{[tuple(each.shape) for each in tensors(output)]}; it must have a value for every step and "
                f"lane, of one shape, also where only a label is scored. {self.network.time_major_hint()}"
            )
        return timed

    def _note_precision(self, seen: list[Tensor]) -> None:
        for each in seen:
            if each.is_floating_point() and each.dtype != torch.float64:
                kind = each.device.type
                dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else each.dtype
                self.eps = max(self.eps, torch.finfo(dtype).eps, _TF32_EPS if each.is_cuda else 0)


def largest_gaps(one: Outputs, two: Outputs) -> list[float]:
    """Return the largest difference in each output."""
    return [float(_gaps(a, b).max()) if a.numel() else 0.0 for a, b in zip(one, two, strict=True)]


def varied_values(input: Nest, real: Tensor) -> Nest:
    """Return distinct finite values (N, ...) of each field, from where `real` (T, B) is true in an input.

    A short or silent start shows too few, and then others are made up within the range that it shows.
    """
    generator, fields = torch.Generator().manual_seed(0), tensors(input)
    chosen = real.flatten().nonzero()[:, 0]
    chosen = chosen[torch.randperm(len(chosen), generator=generator)[:_MOST_VALUES]]

    def varied(field: Tensor) -> Tensor:
        seen = field.detach().flatten(0, 1)[chosen.to(field.device)].cpu().nan_to_num(0, 0, 0)
        if not seen.is_complex() and seen.numel():
            seen = seen.unique(dim=0)
        if len(seen) < 3 and seen.numel():
            top = seen[torch.arange(_MOST_VALUES) % len(seen)]
            share = torch.rand(top.shape, generator=generator, dtype=torch.float32)
            if seen.is_floating_point() or seen.is_complex():
                seen = torch.where(top == 0, share, top * share).to(seen.dtype)
            else:  # Tokens alone have at least two values. Beside other fields, an id may have just one.
                seen = (share * (top.clamp(min=int(len(fields) == 1)) + 1)).floor().to(seen.dtype)
        return seen.to(field.device)

    return replace_tensors(input, map(varied, fields))


@contextmanager
def awakened(network: nn.Module) -> Iterator[None]:
    """Give values to the trainable parameters that are mostly zeros, as training will.

    An output layer, a gate or a first state that starts at zero would hide what lies behind it.
    """
    generator, before = torch.Generator().manual_seed(0), []
    try:
        for parameter in network.parameters():
            if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
                continue
            sample = parameter.flatten()[:: parameter.numel() // 4096 | 1]
            if 2 * (sample.abs() < 1e-3).count_nonzero() > len(sample):
                before.append((parameter, parameter.data.clone()))
                values = 0.2 + 0.3 * torch.rand(parameter.shape, generator=generator, dtype=torch.float32)
                if parameter.ndim > 1:  # A vector may be a variance or a step size, so it stays positive.
                    signs = 2 * torch.randint(2, parameter.shape, generator=generator) - 1
                    values *= signs / parameter[0].numel() ** 0.5
                parameter.data.copy_(torch.where(parameter.abs() < 1e-3, values.to(parameter), parameter))
        yield
    finally:
        for parameter, saved in before:
            parameter.data.copy_(saved)


def _real(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _bounds(output: Tensor) -> tuple[Tensor, Tensor]:
    """Return each entry's range over the rows, without the lowest value, which may be a mask such as -1e9."""
    lowest = torch.finfo(torch.float32).min
    finite = _real(output).nan_to_num(lowest, lowest, lowest)
    high = finite.amax(0)
    return torch.where(finite == finite.min(), high, finite, out=finite).amin(0), high


def _gaps(one: Tensor, two: Tensor) -> Tensor:
    one, two = _real(one), _real(two)
    if (gaps := (one - two).abs_()).sum().isfinite():
        return gaps
    return gaps.nan_to_num(torch.inf, torch.inf).masked_fill((one == two) | (one.isnan() & two.isnan()), 0)
