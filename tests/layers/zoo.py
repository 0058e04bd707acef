"""Layers on 4 features, each with a reference that runs one whole sequence (T, 1, 4) from a fresh state."""

import torch
from torch import nn
from torch.nn import functional

import tn_lightning as tnl


class Decay(nn.Module):
    """A user's layer without `reset`, whose state has lanes on its last axis and on its only one."""

    def forward(self, input, state=None):
        state = state or {
            "sum": input.new_zeros(4, input.shape[1]),
            "count": input.new_zeros(input.shape[1]).long(),
        }
        total, count, outputs = state["sum"], state["count"], []
        for step in input:
            total, count = total / 2 + step.T, count + 1
            outputs.append((total / count).T)
        return torch.stack(outputs), {"sum": total, "count": count}


class Learned(nn.Module):
    """A user's layer without `reset`, whose first state is learnt."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(4))

    def initial_state(self, lanes):
        return self.first.expand(lanes, 4)

    def forward(self, input, state):
        output = tnl.scan(input.sigmoid(), input, state)
        return output, output[-1]


def alone(layer, input):
    if isinstance(layer, tnl.Recurrent):
        output = input
        for each in layer:
            output = alone(each, output)
        return input + output if layer.residual else output
    if isinstance(layer, tnl.CausalConv):
        padded = functional.pad(input.permute(1, 2, 0), ((layer.kernel_size[0] - 1) * layer.dilation[0], 0))
        return nn.Conv1d.forward(layer, padded).permute(2, 0, 1)
    if isinstance(layer, tnl.MinGRU):
        h, gates = 0, zip(layer.gate(input).sigmoid(), layer.candidate(input), strict=True)
        return torch.stack([h := (1 - z) * h + z * new for z, new in gates])
    if isinstance(layer, nn.RNNBase):
        return getattr(nn, layer.mode.removesuffix("_TANH")).forward(layer, input)[0]
    if isinstance(layer, Decay | Learned):
        return layer(input, layer.initial_state(1) if isinstance(layer, Learned) else None)[0]
    return layer(input)


def stack():
    block = tnl.Recurrent(nn.LayerNorm(4), tnl.CausalConv(4, 4, 3, groups=4), tnl.MinGRU(4, 4), residual=True)
    return tnl.Recurrent(
        nn.Linear(4, 4), block, tnl.GRU(4, 4), tnl.LSTM(4, 4, backend="torch"), nn.Linear(4, 2)
    )


LAYERS = {
    "lstm": lambda: tnl.LSTM(4, 3, 2, backend="torch"),
    "gru": lambda: tnl.GRU(4, 3, 2),
    "min-gru": lambda: tnl.MinGRU(4, 3),
    "conv": lambda: tnl.CausalConv(4, 3, 3),
    "dilated": lambda: tnl.CausalConv(4, 6, 3, dilation=3, groups=2),
    "depthwise": lambda: tnl.CausalConv(4, 4, 4, groups=4, bias=False),
    "pointwise": lambda: tnl.CausalConv(4, 3, 1),
    "stack": stack,
    "torch's": lambda: tnl.Recurrent(nn.LSTM(4, 4, 3), nn.GRU(4, 3, 3), nn.RNN(3, 3)),
    "user's": lambda: tnl.Recurrent(Decay(), tnl.Recurrent(Learned(), tnl.MinGRU(4, 4))),
}
