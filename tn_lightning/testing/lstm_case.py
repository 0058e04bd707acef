"""One test problem for an LSTM backend, and its answer from `nn.LSTM`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..recurrent.lstm import LSTM, LSTMBackend, LSTMResult


@dataclass
class Case:
    """The shape and options of a call. Its values follow from `seed`."""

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


class Trial:
    """A case's module and arguments. A check may alter them before it asks for results."""

    def __init__(self, case: Case, backend: str | LSTMBackend) -> None:
        self.case = case
        self._generator = torch.Generator().manual_seed(case.seed)
        self.lstm = self._build(LSTM, backend=backend).to(case.device, case.dtype)
        for parameter in self.lstm.parameters():
            parameter.detach().copy_(self._normal(*parameter.shape) / parameter.shape[-1] ** 0.5)
        rows, width = case.num_layers * (1 + case.bidirectional), case.proj_size or case.hidden_size
        self.input = self._normal(case.steps, case.lanes, case.input_size)
        self.h, self.c = (self._normal(rows, case.lanes, size) for size in (width, case.hidden_size))
        output = self._normal(case.steps, case.lanes, width * (1 + case.bidirectional))
        self.seeds = [output, self._normal(*self.h.shape), self._normal(*self.c.shape)]
        self.lengths = torch.full([case.lanes], case.steps)
        if case.ragged or case.packed:
            self.lengths.random_(int(case.packed), case.steps + 1, generator=self._generator)
        self.reset = torch.rand(case.steps, case.lanes, generator=self._generator) < case.resets

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.case.device, self.case.dtype)

    def _build(self, kind: Callable[..., nn.LSTM], **options: object) -> nn.LSTM:
        case = self.case
        options |= {"bias": case.bias, "bidirectional": case.bidirectional, "proj_size": case.proj_size}
        return kind(case.input_size, case.hidden_size, case.num_layers, **options)

    def leaves(self) -> dict[str, Tensor]:
        """Name everything that gets a gradient."""
        arguments = {"input": self.input, "initial h": self.h, "initial c": self.c}
        leaves = arguments | dict(self.lstm.named_parameters())
        return {name: tensor.requires_grad_() for name, tensor in leaves.items()}

    def forward(self) -> LSTMResult:
        """Run the module under test."""
        case, state = self.case, (self.h, self.c)
        reset = self.reset if case.resets else None
        if not case.packed:
            output, (h, c) = self.lstm(self.input, state, lengths=self.lengths, reset=reset)
            return output, h, c
        packed = pack_padded_sequence(self.input, self.lengths, enforce_sorted=False)
        packed, (h, c) = self.lstm(
            packed, state, reset=reset[: len(packed[1])] if reset is not None else None
        )
        return pad_packed_sequence(packed, total_length=case.steps)[0], h, c

    def actual(self) -> dict[str, Tensor]:
        """Give the module's results and all gradients, by name."""
        leaves = self.leaves()
        return self.differentiate(self.forward(), leaves)

    def expected(self) -> dict[str, Tensor]:
        """Give the same from `nn.LSTM` in float64, run on each stretch between resets alone."""
        reference = self._build(nn.LSTM).double()
        reference.load_state_dict(self.lstm.state_dict())
        copies = [leaf.detach().cpu().double().requires_grad_() for leaf in (self.input, self.h, self.c)]
        outputs, hs, cs = zip(*self._lanes_alone(reference, *copies), strict=True)
        results = torch.stack(outputs, 1), torch.stack(hs, 1), torch.stack(cs, 1)
        return self.differentiate(
            results, dict(zip(self.leaves(), [*copies, *reference.parameters()], strict=True))
        )

    def _lanes_alone(self, reference: nn.LSTM, input: Tensor, h: Tensor, c: Tensor) -> Iterator[LSTMResult]:
        for lane, length in enumerate(self.lengths.tolist()):
            cuts = sorted({0, length, *self.reset[:length, lane].nonzero().flatten().tolist()})
            state, outputs = (h[:, lane], c[:, lane]), []
            for start, stop in pairwise(cuts):
                output, state = reference(input[start:stop, lane], None if self.reset[start, lane] else state)
                outputs.append(output)
            yield torch.cat([*outputs, input.new_zeros(len(input) - length, self.seeds[0].shape[2])]), *state

    def differentiate(self, results: LSTMResult, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        """Name the results, and add the gradients of their inner product with `seeds`. The graph is kept."""
        named = dict(zip(("output", "final h", "final c"), results, strict=True))
        for (name, result), seed in zip(named.items(), self.seeds, strict=True):
            if result.shape != seed.shape:
                raise AssertionError(f"The {name} has shape {result.shape} instead of {seed.shape}.")
        loss = sum((result * seed.to(result)).sum() for result, seed in zip(results, self.seeds, strict=True))
        gradients = torch.autograd.grad(
            torch.as_tensor(loss), list(leaves.values()), retain_graph=True, materialize_grads=True
        )
        return named | {f"gradient of {name}": value for name, value in zip(leaves, gradients, strict=True)}


def assert_agree(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> None:
    """Compare tensors by name, relative to each one's largest value. NaN must meet NaN."""
    for name, tensor in actual.items():
        wanted = expected[name].detach().cpu().double()
        scale = max(1.0, wanted.nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(
            tensor.detach().cpu().double(),
            wanted,
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=f"The {name} is wrong. {{}}".format,
        )
