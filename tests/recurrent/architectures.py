"""Small versions of published architectures from (T, B, D), each with the slips that are usual in it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tests.recurrent.zoo import AroundGRU, D, WithReset, Wrapped


class Mixing(NamedTuple):
    last: Tensor
    top: Tensor
    bottom: Tensor
    peak: Tensor


class RWKV(nn.Module):
    """Its running maximum starts far below zero, and its output layer at zero."""

    def __init__(self, shifts=True):
        super().__init__()
        self.into, self.out, self.shifts = nn.Linear(D, 3 * D), nn.Linear(D, D, bias=False), shifts
        self.decay = nn.Parameter(torch.rand(D))
        nn.init.zeros_(self.out.weight)

    def first(self, lanes):
        zeros = self.decay.new_zeros(lanes, D)
        return Mixing(zeros, zeros, zeros, zeros - 1e30)

    def forward(self, input, state):
        last, top, bottom, peak = state or self.first(input.shape[1])
        before = torch.cat([last[None] * self.shifts, input[:-1]])
        outputs = []
        for gate, key, value in zip(*self.into((input + before) / 2).chunk(3, -1), strict=True):
            new = torch.maximum(peak - self.decay, key)
            old, own = (peak - self.decay - new).exp(), (key - new).exp()
            top, bottom, peak = old * top + own * value, old * bottom + own, new
            outputs.append(gate.sigmoid() * top / bottom)
        return input + self.out(torch.stack(outputs)), Mixing(input[-1], top, bottom, peak)


class DeclaredRWKV(RWKV):
    initial_state = RWKV.first


class LinearAttention(nn.Module):
    """Five heads, as the check has lanes."""

    def __init__(self, keeps_norm=True):
        super().__init__()
        self.into, self.out, self.keeps_norm = nn.Linear(D, 30), nn.Linear(10, D), keeps_norm

    def forward(self, input, state):
        query, key, value = self.into(input).unflatten(2, (3, 5, 2)).unbind(2)
        query, key = functional.elu(query) + 1, functional.elu(key) + 1
        sums, norm = (key[..., None] * value[..., None, :]).cumsum(0), key.cumsum(0)
        if state is not None:
            sums, norm = sums + state["sums"], norm + state["norm"] * self.keeps_norm
        mixed = (query[..., None] * sums).sum(-2) / (query * norm).sum(-1, keepdim=True)
        return self.out(mixed.flatten(2)), {"sums": sums[-1], "norm": norm[-1]}


class TransformerXL(nn.Module):
    """Two layers with a memory of their inputs, and a mask of its entries."""

    def __init__(self, window=12, banded=True):
        super().__init__()
        self.layers = nn.ModuleList(nn.MultiheadAttention(D, 2) for _ in range(2))
        self.window, self.banded = window, banded

    def initial_state(self, lanes):
        memory = self.layers[0].in_proj_weight.new_zeros(2, self.window, lanes, D)
        return memory, torch.ones(lanes, self.window, dtype=torch.bool)

    def forward(self, input, state):
        unused, memories = functional.pad(state[1], (0, len(input))), []
        distance = torch.arange(len(input))[:, None] - torch.arange(-self.window, len(input))
        hidden = (distance < 0) | ((distance > self.window) & self.banded)
        for layer, memory in zip(self.layers, state[0], strict=True):
            seen = torch.cat([memory, input])
            memories.append(seen[-self.window :])
            input = input + layer(input, seen, seen, unused, False, hidden)[0]
        return input, (torch.stack(memories), unused[:, -self.window :])


class TCN(nn.Module):
    """With `slip`, the layer that reaches furthest keeps only what the latest chunk has brought."""

    def __init__(self, slip=False):
        super().__init__()
        self.layers, self.slip = nn.ModuleList(nn.Conv1d(D, D, 2, dilation=n) for n in (1, 4, 16)), slip

    def forward(self, input, state):
        hidden, kept = input.permute(1, 2, 0), []
        for number, layer in enumerate(self.layers):
            padded = functional.pad(hidden, (reach := layer.dilation[0], 0))
            seen = padded if state is None else torch.cat([state[number], hidden], 2)
            kept.append((padded if self.slip and reach == 16 else seen)[..., -reach:])
            hidden = hidden + layer(seen).tanh()
        return hidden.permute(2, 0, 1), kept


class SLSTM(nn.Module):
    """xLSTM's scalar cell, with its state in one tensor (4, B, D)."""

    def __init__(self, cleared=4):
        super().__init__()
        self.gates, self.cleared = nn.Linear(2 * D, 4 * D), cleared

    def forward(self, input, state, reset):
        state, outputs = input.new_zeros(4, *input.shape[1:]) if state is None else state, []
        for step, fresh in zip(input, reset, strict=True):
            h, c, n, m = state.masked_fill(
                fresh[:, None] & (torch.arange(4) < self.cleared)[:, None, None], 0
            )
            i, f, z, o = self.gates(torch.cat([step, h], 1)).chunk(4, 1)
            peak = torch.maximum(f + m, i)
            i, f = (i - peak).exp(), (f + m - peak).exp()
            c, n = f * c + i * z.tanh(), f * n + i
            state = torch.stack([o.sigmoid() * c / n.clamp(min=1), c, n, peak])
            outputs.append(state[0])
        return torch.stack(outputs), state


class Spiking(nn.Module):
    """Its state has booleans and bytes, and it stands still on padding."""

    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(D, 8), nn.Linear(8, D)

    def forward(self, input, state, valid):
        zeros, outputs = input.new_zeros(input.shape[1], 8), []
        charge, fired, count = state or (zeros, zeros.bool(), zeros.byte())
        for step, real in zip(self.into(input), valid, strict=True):
            charge = torch.where(real[:, None], 0.9 * charge * ~fired + step, charge)
            fired = charge > 0.5
            count = (count + fired) % 3
            outputs.append(charge + count)
        return self.out(torch.stack(outputs)), (charge, fired, count)


def elman(cell, input, state):
    return torch.stack([state := cell(step, state) for step in input]), state


def elman_one_step_behind(cell, input, state):
    output = elman(cell, input, state)[0]
    return output, output[max(len(input) - 2, 0)]


def elman_reset_too_late(cell, input, state, reset):
    outputs = []
    for step, fresh in zip(input, reset, strict=True):
        outputs.append(cell(step, state))
        state = outputs[-1] * ~fresh[:, None]
    return torch.stack(outputs), state


def elman_from_the_first_input(cell, input, state):
    return elman(cell, input, input[0] if state is None else state)


def elman_with_lanes_shuffled(cell, input, state):
    output, state = elman(cell, input, None if state is None else state.T)
    return output, state.reshape(D, -1)


def far(network, input):
    return input + network.conv(input.permute(1, 2, 0)).permute(2, 0, 1)


def listed(layer, input, state):
    seen = [*(state or ()), *input]
    return layer(torch.stack(seen).cumsum(0)[-len(input) :]), seen


PUBLISHED = {
    "RWKV": DeclaredRWKV,
    "linear attention": LinearAttention,
    "Transformer-XL": TransformerXL,
    "TCN": TCN,
    "sLSTM": SLSTM,
    "spiking": Spiking,
}
RIGHT = PUBLISHED | {
    "Elman": lambda: Wrapped(nn.RNNCell(D, D), elman),
    "tiny outputs": lambda: AroundGRU(after=lambda _, y: 1e-20 * y),
    "huge outputs": lambda: AroundGRU(after=lambda _, y: 1e20 * y),
    "a banned class": lambda: AroundGRU(after=lambda _, y: y.masked_fill(torch.arange(D) == 0, -torch.inf)),
}

WRONG = {
    "RWKV without its shift": (lambda: DeclaredRWKV(shifts=False), "forgets its state"),
    "linear attention without its norm": (lambda: LinearAttention(keeps_norm=False), "forgets its state"),
    "Transformer-XL without a band": (lambda: TransformerXL(banded=False), "in a long sequence"),
    "TCN that needs long chunks": (lambda: TCN(slip=True), "forgets its state"),
    "sLSTM that keeps its stabiliser": (lambda: SLSTM(cleared=3), "crosses a reset"),
    "one step behind": (lambda: Wrapped(nn.RNNCell(D, D), elman_one_step_behind), "forgets its state"),
    "reset too late": (lambda: WithReset(nn.RNNCell(D, D), elman_reset_too_late), "forgets|crosses"),
    "start from the first input": (
        lambda: Wrapped(nn.RNNCell(D, D), elman_from_the_first_input),
        "not zeros",
    ),
    "reshape for transpose": (lambda: Wrapped(nn.RNNCell(D, D), elman_with_lanes_shuffled), "mixes lanes"),
    "dilated, padded on both sides": (
        lambda: AroundGRU(far, conv=nn.Conv1d(D, D, 3, dilation=16, padding="same")),
        "looks ahead",
    ),
    "a list that grows": (lambda: Wrapped(nn.Linear(D, D), listed), "after some chunks only"),
    "a masked class hides it": (
        lambda: AroundGRU(after=lambda _, y: y.flip(0).masked_fill(y > 0.3, -1e9)),
        "looks ahead",
    ),
}
