"""Histograms of weights, gradients and LSTM gates in TensorBoard."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._internal.compiled import plain_name
from .tensorboard import Board

_GATES = {"input": torch.sigmoid, "forget": torch.sigmoid, "cell": torch.tanh, "output": torch.sigmoid}
_MOST_STEPS = 128


class Histograms(Callback):
    """Logs histograms of every weight and gradient, and of the gates of every LSTM layer.

    The kernels do not give out their gates, so these are worked out again from the batch's input: for the
    forward direction, over the first 128 steps, without dropout between layers.

    Args:
        every: Updates between two sets of histograms.

    Example:
        >>> callbacks = [tnl.Histograms(every=50)]  # For the Trainer.
    """

    def __init__(self, every: int = 100) -> None:
        if every < 1:
            raise ValueError(f"Histograms: every is {every}; give a whole number of 1 or more.")
        self.every = every
        self._handles: list[RemovableHandle] = []
        self._gates: dict[str, Tensor] = {}

    def _due(self, trainer: Trainer) -> bool:
        return trainer.is_global_zero and (trainer.global_step + 1) % self.every == 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._due(trainer):
            self._handles = [
                module.register_forward_pre_hook(partial(self._watch, name), with_kwargs=True)
                for name, module in pl_module.named_modules()
                if isinstance(module, nn.LSTM)
            ]

    @torch.compiler.disable
    def _watch(self, name: str, lstm: nn.LSTM, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            arguments = dict(zip(("input", "hx"), args, strict=False)) | kwargs
            with torch.no_grad(), torch.autocast(next(lstm.parameters()).device.type, enabled=False):
                for gate, values in _gate_values(lstm, **arguments):
                    self._gates[f"{plain_name(name).removeprefix('network.')}/{gate}"] = values

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if not self._due(trainer):
            return
        board = Board(trainer, trainer.global_step)
        for name, parameter in pl_module.named_parameters():
            name = plain_name(name).removeprefix("network.")
            board.histogram(f"weights/{name}", parameter)
            if parameter.grad is not None:
                board.histogram(f"gradients/{name}", parameter.grad.to_dense())
        for name, values in self._gates.items():
            board.histogram(f"gates/{name}", values)

    def on_train_batch_end(self, trainer: Trainer, *arguments: Any) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._gates = [], {}


def _gate_values(
    lstm: nn.LSTM, input: Any, hx: Any = None, lengths: Any = None, reset: Tensor | None = None
) -> Iterator[tuple[str, Tensor]]:
    if isinstance(input, PackedSequence):
        input, lengths = pad_packed_sequence(input)
    elif input.ndim == 2:
        input, hx = input[:, None], hx and [part[:, None] for part in hx]
        reset = None if reset is None else reset[:, None]
    elif lstm.batch_first:
        input = input.transpose(0, 1)
    steps = input[:_MOST_STEPS].float()
    rows, device = steps.shape[1], steps.device
    ends = torch.as_tensor(len(input) if lengths is None else lengths, device=device).expand(rows)
    present = torch.arange(len(steps), device=device)[:, None] < ends
    # Above the first layer of a bidirectional LSTM, the input would need the backward direction too.
    for layer in range(1 if lstm.bidirectional else lstm.num_layers):
        weights = {
            name[: -len(f"_l{layer}")]: value.float()
            for name, value in lstm.named_parameters()
            if name.endswith(f"_l{layer}")
        }
        h, c = (
            steps.new_zeros(rows, size) for size in (lstm.proj_size or lstm.hidden_size, lstm.hidden_size)
        )
        if hx is not None:
            h, c = hx[0][layer].float(), hx[1][layer].float()
        from_input = steps @ weights["weight_ih"].T + weights.get("bias_ih", 0) + weights.get("bias_hh", 0)
        gates, outputs = [], []
        for step, part in enumerate(from_input):
            if reset is not None:
                h, c = (each.masked_fill(reset[step, :, None].to(device), 0) for each in (h, c))
            parts = (part + h @ weights["weight_hh"].T).chunk(4, dim=1)
            i, f, g, o = (squash(each) for squash, each in zip(_GATES.values(), parts, strict=True))
            c = f * c + i * g
            h = o * c.tanh()
            h = h @ weights["weight_hr"].T if lstm.proj_size else h
            gates.append(torch.stack([i, f, g, o]))
            outputs.append(h)
        for name, values in zip(_GATES, torch.stack(gates, dim=1), strict=True):
            yield f"layer_{layer}_{name}", values[present]
        steps = torch.stack(outputs)
