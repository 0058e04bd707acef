"""A convolution over time that carries its last inputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._internal.arrays import moved
from .masks import check_reset


class CausalConv(nn.Conv1d):
    """A convolution in which a step sees only itself and earlier steps of its own sequence.

    It computes what `nn.Conv1d` does on input padded with zeros on the left, and has the same parameters.
    Its state is its last `(kernel_size - 1) * dilation` inputs.

    Args:
        in_channels: The number of features in the input.
        out_channels: The number of features in the output.
        kernel_size: The number of steps that an output sees.
        dilation: The distance between those steps.
        groups: As for `nn.Conv1d`. With as many as channels, each channel has its own filter.
        bias: Whether to add a learned bias.

    Example:
        >>> conv, input = tnl.CausalConv(8, 16, 3), torch.randn(5, 2, 8)
        >>> first, state = conv(input[:1])
        >>> torch.allclose(conv(input[1:], state)[0], conv(input)[0][1:], atol=1e-6)
        True
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if min(kernel_size, dilation) < 1:
            raise ValueError(
                f"kernel_size and dilation must be at least 1, not {kernel_size} and {dilation}."
            )
        super().__init__(in_channels, out_channels, kernel_size, dilation=dilation, groups=groups, bias=bias)

    def forward(  # type: ignore[override]
        self, input: Tensor, state: Tensor | None = None, *, reset: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the convolution over a batch.

        Args:
            input: `(T, B, in_channels)`.
            state: The last inputs, `((kernel_size - 1) * dilation, B, in_channels)`; zeros by default.
            reset: A `(T, B)` bool mask, true where a lane forgets its inputs before the step.

        Returns:
            The output `(T, B, out_channels)`, and the state after it.
        """
        span = (self.kernel_size[0] - 1) * self.dilation[0]
        state = input.new_zeros(span, *input.shape[1:]) if state is None else state
        if not torch.jit.is_tracing():  # There sizes are tensors, and comparing them draws a warning.
            self._check(input, state, span)
        steps, padded = input.shape[0], torch.cat([state, input])
        if reset is None:
            return super().forward(padded.permute(1, 2, 0)).permute(2, 0, 1), padded[steps:].clone()

        # The number of resets so far tells the sequences of a lane apart.
        sequence = moved(check_reset(reset, input.shape[:2]), input.device).cumsum(0)
        sequence = torch.cat([sequence.new_zeros(state.shape[:2]), sequence])
        last = padded[steps:].where((sequence[steps:] == sequence[-1])[:, :, None], 0)
        return self._weigh(self._windows(padded, sequence, steps, span)), last

    def _check(self, input: Tensor, state: Tensor, span: int) -> None:
        if input.dim() != 3 or input.shape[2] != self.in_channels or input.shape[0] == 0:
            raise ValueError(
                f"CausalConv needs input of shape (T, B, {self.in_channels}) with at least one step, "
                f"got {tuple(input.shape)}."
            )
        if state.shape != (span, *input.shape[1:]):
            raise ValueError(
                f"CausalConv needs a state of shape {(span, *input.shape[1:])}, got {tuple(state.shape)}."
            )

    def _windows(self, padded: Tensor, sequence: Tensor, steps: int, span: int) -> Tensor:
        """Return what each output sees, `(T, B, kernel_size, in_channels)`: zeros for another sequence."""
        lanes, device = padded.shape[1], padded.device
        offsets = torch.arange(0, span + 1, self.dilation[0], device=device) * lanes
        seen = torch.arange(steps * lanes, device=device)[:, None] + offsets
        ids = sequence.flatten()[seen]
        rows = functional.pad(padded.flatten(0, 1), (0, 0, 1, 0))  # Row 0 is zeros.
        index = (seen + 1) * (ids == ids[:, -1:])
        return rows.index_select(0, index.flatten()).view(steps, lanes, self.kernel_size[0], self.in_channels)

    def _weigh(self, windows: Tensor) -> Tensor:
        if self.groups == self.in_channels == self.out_channels:  # Three times as fast as the products below.
            output = (windows * self.weight[:, 0].t().contiguous()).sum(2)
        else:
            weight = self.weight.unflatten(0, (self.groups, -1))
            output = torch.einsum(
                "tbkgi,goik->tbgo", windows.unflatten(3, (self.groups, -1)), weight
            ).flatten(2)
        return output if self.bias is None else output + self.bias
