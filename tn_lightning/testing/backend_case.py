"""One test problem for a backend, and its answer from `nn.LSTM`, `nn.GRU` or a plain loop."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..recurrent.layers import GRU, LSTM, Backend, scan


@dataclass
class Case:
    """The shape and options of a call. Its values follow from `seed`.

    A scan is posed as one layer without weights, whose input holds `a` and `b` side by side.
    """

    steps: int = 7
    lanes: int = 5
    input_size: int = 6
    hidden_size: int = 9
    num_layers: int = 2
    bias: bool = True
    bidirectional: bool = False
    proj_size: int = 0
    ragged: bool = False
    packed: bool = False
    resets: float = 0.0
    seed: int = 0
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    layer: Literal["lstm", "gru", "scan"] = "lstm"


class _Scan(nn.Module):
    """`scan` with the interface of a GRU. Without a backend it is a plain loop."""

    def __init__(self, backend: str | Backend | None = None) -> None:
        super().__init__()
        self.backend = backend

    def forward(
        self, input: Tensor, h: Tensor | None, *, lengths: object = None, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        a, b = input.chunk(2, -1)
        a, state = a / (1 + a.abs()), h if h is None else h[0]
        if self.backend is None:
            steps = [state := y if state is None else x * state + y for x, y in zip(a, b, strict=True)]
            return torch.stack(steps), steps[-1][None]
        output = scan(a, b, state, reset=reset, backend=self.backend)
        return output, output[-1:]


class Trial:
    """A case's layer and arguments. A check may alter them before it asks for results."""

    def __init__(self, case: Case, backend: str | Backend) -> None:
        self.case = case
        self._generator = torch.Generator().manual_seed(case.seed)
        self._names = ["h", "c"] if case.layer == "lstm" else ["h"]
        self.layer = self._build(backend)
        for parameter in self.layer.parameters():
            parameter.detach().copy_(self._normal(*parameter.shape) / parameter.shape[-1] ** 0.5)
        rows, width = case.num_layers * (1 + case.bidirectional), case.proj_size or case.hidden_size
        rows, features = (1, 2 * width) if case.layer == "scan" else (rows, case.input_size)
        self.input = self._normal(case.steps, case.lanes, features)
        self.h, self.c = (self._normal(rows, case.lanes, size) for size in (width, case.hidden_size))
        output = self._normal(case.steps, case.lanes, width * (1 + case.bidirectional))
        self.seeds = [output, *(self._normal(*each.shape) for each in self.state)]
        self.lengths = torch.full([case.lanes], case.steps)
        if case.ragged or case.packed:
            self.lengths.random_(int(case.packed), case.steps + 1, generator=self._generator)
        self.reset = torch.rand(case.steps, case.lanes, generator=self._generator) < case.resets

    @property
    def state(self) -> list[Tensor]:
        """The initial h, and for an LSTM c."""
        return [getattr(self, name) for name in self._names]

    def _normal(self, *shape: int) -> Tensor:
        dtype = torch.complex64 if self.case.dtype.is_complex else torch.float32
        values = torch.randn(shape, generator=self._generator, dtype=dtype)
        return values.to(self.case.device, self.case.dtype)

    def _build(self, backend: str | Backend | None) -> nn.Module:
        """Return the layer under test, or without a backend its reference."""
        case = self.case
        if case.layer == "scan":
            return _Scan(backend)
        ours, reference = (LSTM, nn.LSTM) if case.layer == "lstm" else (GRU, nn.GRU)
        sizes = case.input_size, case.hidden_size, case.num_layers, case.bias
        options: dict = {"bidirectional": case.bidirectional}
        options |= {"proj_size": case.proj_size} if case.proj_size else {}
        if backend is None:
            return reference(*sizes, **options).double()
        return ours(*sizes, **options, backend=backend).to(case.device, case.dtype)

    def leaves(self) -> dict[str, Tensor]:
        """Return everything that gets a gradient, by name."""
        leaves = {"input": self.input} | {f"initial {name}": getattr(self, name) for name in self._names}
        leaves |= dict(self.layer.named_parameters())
        return {name: tensor.requires_grad_() for name, tensor in leaves.items()}

    def forward(self) -> tuple[Tensor, ...]:
        """Return the output and the final state of the layer under test."""
        reset = self.reset if self.case.resets else None
        if not self.case.packed:
            return _run(self.layer, self.input, self.state, lengths=self.lengths, reset=reset)
        packed = pack_padded_sequence(self.input, self.lengths, enforce_sorted=False)
        reset = reset if reset is None else reset[: len(packed.batch_sizes)]
        output, *state = _run(self.layer, packed, self.state, reset=reset)
        return pad_packed_sequence(output, total_length=self.case.steps)[0], *state

    def actual(self) -> dict[str, Tensor]:
        """Return the layer's results and all gradients, by name."""
        leaves = self.leaves()
        return self.differentiate(self.forward(), leaves)

    def expected(self) -> dict[str, Tensor]:
        """Return the same from a double-precision reference, run alone on each stretch between resets."""
        reference = self._build(None)
        reference.load_state_dict(self.layer.state_dict())
        copies = [_widened(leaf).requires_grad_() for leaf in (self.input, *self.state)]
        results = [
            torch.stack(lanes, 1) for lanes in zip(*self._lanes_alone(reference, *copies), strict=True)
        ]
        leaves = dict(zip(self.leaves(), [*copies, *reference.parameters()], strict=True))
        return self.differentiate(results, leaves)

    def _lanes_alone(self, reference: nn.Module, input: Tensor, *initial: Tensor) -> Iterator[list[Tensor]]:
        for lane, length in enumerate(self.lengths.tolist()):
            cuts = sorted({0, length, *self.reset[:length, lane].nonzero().flatten().tolist()})
            state, outputs = [each[:, lane] for each in initial], []
            for start, stop in pairwise(cuts):
                carried = None if self.reset[start, lane] else state
                output, *state = _run(reference, input[start:stop, lane], carried)
                outputs.append(output)
            padding = input.new_zeros(len(input) - length, self.seeds[0].shape[2])
            yield [torch.cat([*outputs, padding]), *state]

    def named(self, results: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the output and the final state by name."""
        return dict(zip(["output", *(f"final {name}" for name in self._names)], results, strict=True))

    def differentiate(self, results: Sequence[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        """Name the results, and add the gradients of their inner product with `seeds`. The graph is kept."""
        named = self.named(results)
        for (name, result), seed in zip(named.items(), self.seeds, strict=True):
            if result.shape != seed.shape:
                raise AssertionError(f"The {name} has shape {result.shape} instead of {seed.shape}.")
        loss = sum((result * seed.to(result)).sum() for result, seed in zip(results, self.seeds, strict=True))
        gradients = torch.autograd.grad(
            torch.as_tensor(loss).real, list(leaves.values()), retain_graph=True, materialize_grads=True
        )
        return named | {f"gradient of {name}": value for name, value in zip(leaves, gradients, strict=True)}


def _run(layer: nn.Module, input: object, state: Sequence[Tensor] | None, **masks: Tensor | None) -> tuple:
    output, final = layer(input, state and (state[0] if len(state) == 1 else tuple(state)), **masks)
    return (output, final) if isinstance(final, Tensor) else (output, *final)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float64))


def assert_agree(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    """Compare tensors by name, relative to each one's largest value. NaN must meet NaN."""
    for name, tensor in actual.items():
        wanted = _widened(expected[name])
        scale = max(1.0, wanted.abs().nan_to_num(0, 0, 0).max().item())
        message = f"The {name} is wrong. {{}}".format
        torch.testing.assert_close(
            _widened(tensor), wanted, rtol=0, atol=tolerance * scale, equal_nan=True, msg=message
        )
