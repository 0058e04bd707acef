"""What `LSTM` and `GRU` share: torch's interface, with `lengths` and `reset`, in front of a backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import masks, modes, onnx_operators, selection, stepwise
from .backend import Backend
from .calls import GRUCall, LSTMCall, RNNCall, RNNWeights
from .masks import Lengths
from .torch_backend import TorchBackend, run_rnn

State = Sequence[Tensor]


class RNNLayer(nn.RNNBase):
    """The base of `LSTM` and `GRU`. It holds a state as a sequence of tensors: h, and for an LSTM c."""

    _call_class: type[LSTMCall] | type[GRUCall]
    backend: str | Backend
    last_backend: str | None = None

    def _set_backend(self, backend: str | Backend) -> None:
        if backend != "auto":
            selection.resolve(backend)
        self.backend = backend

    @modes.uncompiled
    def _forward(
        self,
        input: Tensor | PackedSequence,
        state: State | None,
        lengths: Lengths | None,
        reset: Tensor | None,
    ) -> tuple[Tensor | PackedSequence, State]:
        if reset is not None and self.bidirectional:
            raise ValueError(
                f"A bidirectional {self.mode} takes no reset and cannot be truncated, since its reverse "
                "direction needs each sequence's future. Give it whole sequences, with lengths."
            )
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("A PackedSequence has its own lengths; leave lengths out.")
            return self._forward_packed(input, state, reset)
        if input.dim() not in (2, 3):
            raise ValueError(f"{self.mode}: Expected input to be 2D or 3D, got {input.dim()}D instead")

        batched = input.dim() == 3
        if batched and self.batch_first:
            input = input.transpose(0, 1)
        call = self._call(input if batched else input.unsqueeze(1), state, input.shape[1:-1])
        if lengths is not None:
            lengths = masks.check_lengths(lengths, *call.input.shape[:2])
        if reset is not None:
            reset = masks.check_reset(reset, input.shape[:-1])
        output, *final = (self._run_traced if modes.is_traced(input) else self._run)(call, lengths, reset)
        if not batched:
            return output.squeeze(1), [each.squeeze(1) for each in final]
        return output.transpose(0, 1) if self.batch_first else output, final

    def _forward_packed(
        self, input: PackedSequence, state: State | None, reset: Tensor | None
    ) -> tuple[PackedSequence, State]:
        data, batch_sizes, order, inverse = input
        if modes.is_traced(data):
            if reset is not None:
                raise ValueError(
                    "A PackedSequence with reset cannot be traced, exported or transformed; "
                    "give padded input, with lengths as a tensor."
                )
            hx = state if state is None or len(state) > 1 else state[0]
            packed, final = super().forward(input, hx)  # That of nn.LSTM or nn.GRU.
            self._note(TorchBackend.name)
            return packed, [final] if isinstance(final, Tensor) else final
        if data.dim() != 2:
            raise RuntimeError(f"{self.mode}: packed data must have 2 dimensions, got {data.dim()}.")
        lengths = masks.packed_lengths(batch_sizes, len(data))
        call = self._call(data, state, lengths.shape)
        call = call.with_tensors(data, *_permuted(call.state, order))
        call.lengths = lengths
        if reset is not None:
            reset = masks.check_reset(reset, (len(batch_sizes), len(lengths)))
            reset = reset if order is None else reset[:, order.to(reset.device)]
        output, *final = self._run(call, None, reset)
        return PackedSequence(output, batch_sizes, order, inverse), _permuted(final, inverse)

    def _call(self, input: Tensor, state: State | None, lanes: tuple[int, ...]) -> RNNCall:
        """Return a call without masks. `lanes` is `(B,)`, or `()` where the state has no such axis."""
        weights = self._weights()
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: len(self._call_class.state_names)]
        shapes = [(len(weights), *lanes, size) for size in sizes]
        if state is None:
            state = [input.new_zeros(shape) for shape in shapes]
        if not torch.jit.is_tracing():  # There sizes are tensors, and comparing them draws a warning.
            self._check(input, state, shapes, weights[0].weight_ih)
        state = state if lanes else [each.unsqueeze(1) for each in state]
        options = self.bidirectional, self.dropout if self.training else 0.0
        return self._call_class(input, *state, weights, *options)  # type: ignore[arg-type, call-arg]

    def _check(self, input: Tensor, state: State, shapes: list[tuple[int, ...]], weight: Tensor) -> None:
        if input.shape[-1] != self.input_size or input.shape[0] == 0:
            raise RuntimeError(
                f"{self.mode}: the input needs at least one step, and input_size = {self.input_size} "
                f"features on its last axis; got {input.shape[0]} steps of {input.shape[-1]} features."
            )
        if [each.shape for each in state] != shapes:
            raise RuntimeError(
                f"{self.mode}: this input needs a state of shape {' and '.join(map(str, shapes))}, "
                f"got {' and '.join(str(tuple(each.shape)) for each in state)}."
            )
        for name, tensor in zip(("input", "state h", "state c"), (input, *state), strict=False):
            if tensor.device != weight.device:
                raise RuntimeError(
                    f"{self.mode}: the {name} is on {tensor.device} but the weights are on {weight.device}; "
                    "move one of them with .to()."
                )
            if tensor.dtype != weight.dtype and not (modes.is_autocast(tensor) and modes.is_autocast(weight)):
                raise ValueError(
                    f"{self.mode}: the {name} is {tensor.dtype} but the weights are {weight.dtype}; "
                    "convert one of them with .to()."
                )

    def _weights(self) -> list[RNNWeights]:
        # torch's own private list, which follows replaced parameters and keeps them flat for cuDNN.
        self._update_flat_weights()
        flat: list[Any] = self._flat_weights
        count = 2 + 2 * self.bias + bool(self.proj_size)
        groups = [flat[start : start + count] for start in range(0, len(flat), count)]
        if not self.bias:
            groups = [[*group[:2], None, None, *group[2:]] for group in groups]
        return [RNNWeights(*group) for group in groups]

    def _run(self, call: RNNCall, lengths: Tensor | None, reset: Tensor | None) -> Sequence[Tensor]:
        if lengths is not None:
            call.lengths = masks.read_lengths(lengths, len(call.input))
        call.reset, call.device_reset = masks.read_reset(reset, call.input, call.lengths)
        return self._run_autocast(call) if modes.is_autocast(call.input) else self._run_backend(call)

    def _run_autocast(self, call: RNNCall) -> Sequence[Tensor]:
        """Cast the call's tensors as its class promises, and run it."""
        raise NotImplementedError

    def _run_backend(self, call: RNNCall, backend: Backend | None = None) -> Sequence[Tensor]:
        backend = backend or selection.choose(self.backend, call)
        self._note(backend.name)
        return tuple(backend.run(call))

    def _run_traced(self, call: RNNCall, lengths: Tensor | None, reset: Tensor | None) -> Sequence[Tensor]:
        self._note(TorchBackend.name)
        if lengths is None and reset is None and onnx_operators.supports(call):
            return onnx_operators.run_rnn(call)
        # torch's kernel fixes the number of steps in an exported program, and has no forward-mode formula.
        beyond_kernel = isinstance(call.input.shape[0], torch.SymInt) or modes.in_forward_mode(call.input)
        if lengths is None and reset is None and not beyond_kernel:
            return run_rnn(call)
        return stepwise.run_rnn(call, lengths, reset)

    def _note(self, name: str) -> None:
        if self.last_backend != name:  # Setting an attribute of a module is slow.
            self.last_backend = name

    def extra_repr(self) -> str:
        """Describe the module as torch does, with the backend if one was chosen."""
        return super().extra_repr() + ("" if self.backend == "auto" else f", backend={self.backend!r}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.flatten_parameters()  # A copy's parameters are separate, which cuDNN would gather in every call.


def _permuted(state: State, order: Tensor | None) -> State:
    return state if order is None else [each.index_select(1, order) for each in state]
