"""Networks from (T, B, D) to (T, B, D) that keep the contract, and networks that break one promise each."""

import dataclasses
import inspect

import torch
from torch import nn
from torch.nn import functional

import tn_lightning as tnl

D = 4


class Wrapped(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, input, state):
        return self.run(self.layer, input, state)


class WithReset(Wrapped):
    def forward(self, input, state, reset):
        return self.run(self.layer, input, state, reset)


class AroundGRU(nn.Module):
    """`before` and `after` get the network and a tensor."""

    def __init__(self, before=lambda _, x: x, after=lambda _, y: y, **parts):
        super().__init__()
        self.gru, self.before, self.after = nn.GRU(D, D), before, after
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, input, state):
        output, state = self.gru(self.before(self, input), state)
        return self.after(self, output), state


def along_time(network, input):
    return network.conv(input.permute(1, 2, 0))[..., : len(input)].permute(2, 0, 1)


def zeroed(layer):
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Convolution(nn.Module):
    """Its state is (B, D, 2)."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(D, D, 3)

    def forward(self, input, state):
        input = input.permute(1, 2, 0)
        seen = functional.pad(input, (2, 0)) if state is None else torch.cat([state, input], 2)
        return self.conv(seen).permute(2, 0, 1), seen[..., -2:]


@dataclasses.dataclass(frozen=True)
class Modes:
    hidden: torch.Tensor
    position: torch.Tensor
    unused: None = None


class StateSpace(nn.Module):
    """Its state has a (B, 2, 3) and a (B,) in a frozen dataclass: sizes that are the trials' lane counts."""

    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(D, 6), nn.Linear(6, D)
        self.decay = nn.Parameter(torch.rand(2, 3))

    def forward(self, input, state):
        driven = self.into(input).unflatten(2, (2, 3))
        state = state or Modes(torch.zeros_like(driven[0]), torch.zeros(input.shape[1], dtype=torch.long))
        hidden = state.hidden
        hiddens = torch.stack([hidden := self.decay * hidden + step for step in driven])
        position = state.position + torch.arange(len(input))[:, None]
        output = self.out(hiddens.flatten(2)) + position[..., None].to(input.dtype).sin()
        return output, Modes(hidden, state.position + len(input))


class Rotating(nn.Module):
    """A complex state with its lanes last, which it changes in place."""

    def __init__(self):
        super().__init__()
        self.angle = nn.Parameter(torch.rand(D, 1))

    def forward(self, input, state):
        turn = torch.polar(torch.full((D, 1), 0.8, dtype=torch.float32), self.angle.float())
        state = torch.zeros(D, input.shape[1], dtype=torch.complex64) if state is None else state
        outputs = [state.copy_(state.clone() * turn + step.T.float()).real.T.clone() for step in input]
        return torch.stack(outputs).to(input.dtype), state


class LearnedStart(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.gru, self.first = nn.GRU(D, D), nn.Parameter(scale * torch.randn(1, 1, D))

    def forward(self, input, state):
        return self.gru(input, self.first.repeat(1, input.shape[1], 1) if state is None else state)


class DeclaredStart(LearnedStart):
    def initial_state(self, lanes):
        return self.first.expand(1, lanes, D)


class PartlyDeclaredStart(nn.Module):
    """None in its initial state stands for zeros, and the keys come in another order than from `forward`."""

    def __init__(self):
        super().__init__()
        self.one, self.two = DeclaredStart(), nn.LSTM(D, D)

    def initial_state(self, lanes):
        return {"two": None, "one": self.one.initial_state(lanes)}

    def forward(self, input, state):
        hidden, one = self.one(input, state["one"])
        output, two = self.two(hidden, state["two"])
        return output, {"one": one, "two": two}


class StartLostAtReset(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.first = tnl.LSTM(D, D, backend="torch"), nn.Parameter(torch.zeros(1, 1, D))

    def initial_state(self, lanes):
        return self.first.expand(1, lanes, D), self.first.expand(1, lanes, D)

    def forward(self, input, state, reset):
        return self.lstm(input, state, reset=reset)


class LogSpace(nn.Module):
    """A minGRU. Its large constant at a reset costs float32 three digits."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(D, 2 * D)

    def forward(self, input, state, reset):
        gate, value = self.project(input).to(torch.promote_types(input.dtype, torch.float32)).chunk(2, -1)
        decay = functional.logsigmoid(-gate).masked_fill(reset[..., None], -1e4).cumsum(0)
        added = functional.logsigmoid(gate) + functional.logsigmoid(value) - decay
        first = torch.full_like(added[0], -1e4) if state is None else state.log()
        hidden = (decay + torch.cat([first[None], added]).logcumsumexp(0)[1:]).exp()
        return hidden.to(input.dtype), hidden[-1]


class Attention(nn.Module):
    """Each step sees itself and the `window` before it. The memory is empty at None, and then grows."""

    def __init__(self, window=6, causal=True, banded=True):
        super().__init__()
        self.project, self.window, self.causal, self.banded = nn.Linear(D, 3 * D), window, causal, banded

    def attend(self, input, memory, allowed=True):
        seen = input if memory is None else torch.cat([memory, input])
        query, key, value = self.project(seen).transpose(0, 1).chunk(3, -1)
        distance = torch.arange(len(seen))[-len(input) :, None] - torch.arange(len(seen))
        mask = ((distance >= 0) | (not self.causal)) & ((distance <= self.window) | (not self.banded))
        mixed = functional.scaled_dot_product_attention(query[:, -len(input) :], key, value, mask & allowed)
        return input + mixed.transpose(0, 1), seen[-self.window :]

    def forward(self, input, state):
        return self.attend(input, state)


class MaskedAttention(Attention):
    """Its growing memory keeps old documents, and masks them."""

    def forward(self, input, state, reset):
        memory, earlier = state or (None, torch.zeros(0, input.shape[1], dtype=torch.long))
        own = reset.cumsum(0) + (earlier[-1] if state else 0)
        documents = torch.cat([earlier, own])
        output, memory = self.attend(input, memory, own.T[:, :, None] == documents.T[:, None])
        return output, (memory, documents[-self.window :])


class FixedAttention(Attention):
    """Its memory has one size, with a mask of the entries in use."""

    def initial_state(self, lanes):
        return self.project.weight.new_zeros(self.window, lanes, D), torch.zeros(self.window, lanes) > 0

    def forward(self, input, state, valid):
        used = torch.cat([state[1], valid])
        output, memory = self.attend(input, state[0], used.T[:, None])
        return output, (memory, used[-self.window :])


class Forgetful(nn.Module):
    """Keeps its state to itself."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(D, D)
        self.register_buffer("last", torch.zeros(D))

    def forward(self, input, state):
        output = self.linear(input) + self.last
        self.last += 1
        return output, None


class Cache:
    def __init__(self, hidden):
        self.hidden = hidden


def cached(layer, input, state):
    output, hidden = layer(input, state and state.hidden)
    return output, Cache(hidden)


def with_more_state(more):
    def run(layer, input, state):
        output, hidden = layer(input, state and state["hidden"])
        return output, {"hidden": hidden, "more": more(input)}

    return lambda: Wrapped(nn.GRU(D, D), run)


def only_at_the_start(layer, input, state, reset):
    return layer(input, None if state is None else state * ~reset[0, :, None])


def all_lanes_at_once(layer, input, state, reset):
    return layer(input, state, reset=reset.any(1, keepdim=True).expand_as(reset))


def transposed(layer, input, state):
    output, state = layer(input.transpose(0, 1), state)
    return output.transpose(0, 1), state


def within_a_step(network, input):
    return network.encoder(input.reshape(-1, D, 1))[0][:, -1].view_as(input)


def normalised(network, hidden):
    return network.norm(hidden.flatten(0, 1)).view_as(hidden)


def same_padded(after=lambda _, y: y, **parts):
    return AroundGRU(along_time, after, conv=nn.Conv1d(D, D, 3, padding="same"), **parts)


RIGHT = {
    "GRU": lambda: nn.GRU(D, D),
    "LSTM with dropout": lambda: nn.LSTM(D, D, 3, dropout=0.5),
    "tnl.LSTM": lambda: tnl.LSTM(D, D, 2, backend="torch"),
    "no memory": lambda: Wrapped(nn.Linear(D, D), lambda f, x, _: (f(x), None)),
    "transposed": lambda: Wrapped(nn.GRU(D, D, batch_first=True), transposed),
    "bidirectional within a step": lambda: AroundGRU(
        within_a_step, encoder=nn.GRU(1, D // 2, batch_first=True, bidirectional=True)
    ),
    "batch norm": lambda: AroundGRU(after=normalised, norm=nn.BatchNorm1d(D)),
    "large outputs": lambda: AroundGRU(after=lambda _, y: 1e3 * y + 1e4),
    "zero head": lambda: AroundGRU(after=lambda n, y: n.head(y), head=zeroed(nn.Linear(D, D))),
    "convolution": Convolution,
    "state space": StateSpace,
    "complex": Rotating,
    "declared start": DeclaredStart,
    "partly declared start": PartlyDeclaredStart,
    "log space": LogSpace,
    "masked attention": MaskedAttention,
    "fixed attention": FixedAttention,
}
NOISY = {"noisy": lambda: AroundGRU(lambda _, x: x + torch.randn_like(x))}

WRONG = {
    "batch-first LSTM": (lambda: nn.LSTM(D, D, batch_first=True), "without batch_first=True"),
    "batch-first GRU": (lambda: nn.GRU(D, D, batch_first=True), "without batch_first=True"),
    "batch-first tnl.LSTM": (
        lambda: tnl.LSTM(D, D, batch_first=True, backend="torch"),
        "without batch_first=True",
    ),
    "mean over lanes": (lambda: AroundGRU(lambda _, x: x - x.mean(1, keepdim=True)), "mixes lanes"),
    "a little of a neighbour": (lambda: AroundGRU(lambda _, x: x + 0.01 * x.roll(1, 1)), "mixes lanes"),
    "same-padded convolution": (same_padded, "looks ahead"),
    "the same, tiny": (lambda: same_padded(lambda _, y: 1e-7 * y), "looks ahead"),
    "the same, with an offset": (lambda: same_padded(lambda _, y: y + 1e3), "looks ahead"),
    "the same, with a zero head": (
        lambda: same_padded(lambda n, y: n.head(y), head=zeroed(nn.Linear(D, D))),
        "looks ahead",
    ),
    "noisy, looking ahead": (lambda: same_padded(lambda _, y: y + torch.randn_like(y)), "looks ahead"),
    "no causal mask": (lambda: Attention(causal=False), "looks ahead"),
    "mean over steps": (lambda: AroundGRU(lambda _, x: x - x.mean(0)), "looks ahead"),
    "bidirectional": (lambda: nn.LSTM(D, D // 2, bidirectional=True), "cannot be truncated"),
    "bidirectional with reset": (
        lambda: tnl.LSTM(D, D // 2, bidirectional=True, backend="torch"),
        "cannot be truncated",
    ),
    "convolution with no state": (
        lambda: AroundGRU(along_time, conv=nn.Conv1d(D, D, 3, padding=2)),
        "forgets its state",
    ),
    "ignored state": (lambda: Wrapped(nn.GRU(D, D), lambda f, x, _: f(x)), "forgets its state"),
    "position in the chunk": (
        lambda: AroundGRU(lambda _, x: x + torch.arange(len(x))[:, None, None].sin().to(x)),
        "forgets its state",
    ),
    "ignored reset": (
        lambda: WithReset(nn.GRU(D, D), lambda f, x, s, _: f(x, s)),
        "carries context across it",
    ),
    "reset at step 0 only": (lambda: WithReset(nn.GRU(D, D), only_at_the_start), "carries context across it"),
    "reset of all lanes": (
        lambda: WithReset(tnl.LSTM(D, D, backend="torch"), all_lanes_at_once),
        "runs beside one",
    ),
    "learned start": (LearnedStart, "not zeros.*initial_state"),
    "learned start at zero": (lambda: LearnedStart(0.0), "not zeros.*initial_state"),
    "memory empty at None": (Attention, "not zeros.*initial_state"),
    "start lost at reset": (StartLostAtReset, "defines initial_state, but"),
    "state in a buffer": (Forgetful, "keeps something of its own"),
    "cache": (lambda: Wrapped(nn.GRU(D, D), cached), "state is of type Cache.*Return its tensors"),
    "int position": (with_more_state(len), r"state\['more'\] is of type int.*tensor \(B,\)"),
    "shared position": (with_more_state(lambda x: torch.tensor(len(x))), r"state\['more'\].*for each lane"),
    "folded lanes": (with_more_state(lambda x: x[-1].flatten()), r"state\['more'\].*an axis of their own"),
    "last step only": (lambda: AroundGRU(after=lambda _, y: y[-1]), "a value for every step"),
    "no state": (lambda: Wrapped(nn.Linear(D, D), lambda f, x, _: f(x)), r"must return \(output, state\)"),
}


def alone(network, input):
    """Return one sequence's outputs and last state, from one plain call."""
    names = inspect.signature(network.forward).parameters
    masks = {"reset": torch.arange(len(input))[:, None] == 0, "valid": torch.ones(len(input), 1) > 0}
    state = network.initial_state(1) if hasattr(network, "initial_state") else None
    output, state = network(input[:, None], state, **{k: mask for k, mask in masks.items() if k in names})
    return output[:, 0], state
