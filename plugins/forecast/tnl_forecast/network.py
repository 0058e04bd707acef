"""The network: an LSTM that weighs simple forecasts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

import tn_lightning as tnl

from .features import CANDIDATES, INPUTS, SPREADS
from .quantiles import QUANTILES

State = tuple[Tensor, Tensor]

_EMBEDDING = 4
_KNOTS = 4
_DAMPING = 0.1  # Adam moves all parameters equally fast, and a sum over many would outrun its constant.


class ForecastNetwork(nn.Module):
    """Gives all quantiles of all steps ahead, at every step of a series.

    The median is the seasonal naive forecast plus a weighted sum of other simple forecasts and of the future
    covariates. An LSTM chooses the weights. The other quantiles lie positive distances from it, so none
    cross. Untrained, it is the seasonal naive forecast with normal errors.

    Args:
        horizon: The steps to forecast.
        season: The steps in a season.
        covariates: For each, its role and its number of categories, which is 0 for a number.
        flexibility: From 0 to 1, how readily the weights follow the LSTM. Near 0 they are the same at all
            times, which is all that a small table can teach.
        hidden: The size of each LSTM layer.
        layers: The number of LSTM layers.

    Example:
        >>> ForecastNetwork(horizon=2, season=1).naive[:, 0]
        tensor([-2.4565, -1.6062,  0.0000,  1.6062,  2.4565])
    """

    naive: Tensor
    knots: Tensor

    def __init__(
        self,
        horizon: int,
        season: int,
        covariates: Sequence[tuple[str, int]] = (),
        flexibility: float = 1.0,
        hidden: int = 96,
        layers: int = 1,
    ) -> None:
        super().__init__()
        self.flexibility = flexibility
        self.encoders = nn.ModuleList(_encoder(categories) for _, categories in covariates)
        self.future = [number for number, (role, _) in enumerate(covariates) if role == "future"]
        sizes = [_EMBEDDING if categories else 1 for _, categories in covariates]
        inputs, ahead = INPUTS + sum(sizes), sum(sizes[number] for number in self.future)
        self.lstm = tnl.LSTM(inputs, hidden, layers)
        self.head = nn.Sequential(nn.Linear(hidden + inputs, hidden), nn.ReLU())
        self.median = _Weights(hidden, (_KNOTS, CANDIDATES + 3 * ahead))
        self.spread = _Weights(hidden, (len(QUANTILES) - 1, (SPREADS + ahead), _KNOTS))
        self.offset = _Weights(hidden, (horizon,))

        steps = torch.arange(1, horizon + 1)
        # A normal error's standard deviation is 1.25 times its mean size, and grows as a random walk's does.
        normal = torch.tensor([NormalDist().inv_cdf(each) for each in QUANTILES]) * (torch.pi / 2) ** 0.5
        self.register_buffer("naive", normal[:, None] * (steps / season).ceil().sqrt(), persistent=False)
        # Weights are given for a few steps ahead, more of them near, and interpolated for the others.
        along = (steps**0.5 - 1) / max(horizon**0.5 - 1, 1) * (_KNOTS - 1)
        knots = (1 - (along - torch.arange(_KNOTS)[:, None]).abs()).clamp(min=0)
        self.register_buffer("knots", knots, persistent=False)

    def read(
        self, input: Mapping[str, Tensor], state: State | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        """Run the LSTM alone, and return its output beside its input, and its state."""
        now = [encode(input[f"now {number}"]) for number, encode in enumerate(self.encoders)]
        signals = torch.cat([input["signals"], *now], dim=-1)
        output, state = self.lstm(signals, state, reset=reset)
        return torch.cat([output, signals], dim=-1), state

    def forward(
        self, input: Mapping[str, Tensor], state: State | None = None, reset: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Return scaled quantiles (T, B, 5, horizon), and the state after them."""
        read, state = self.read(input, state, reset)
        hidden = self.head(read) * self.flexibility
        candidates, spreads = [input["candidates"]], [input["spreads"]]
        for number in self.future:
            encode = self.encoders[number]
            ahead, base = (encode(input[f"{key} {number}"]).mT for key in ("ahead", "base"))
            candidates += [ahead, ahead - base, ahead - encode(input[f"now {number}"])[..., None]]
            spreads.append(ahead)

        weighted = self.median(hidden) @ _joined(candidates)
        median = ((weighted * self.knots).sum(-2) + self.offset(hidden) * self.flexibility)[..., None, :]
        logs = self.spread(hidden).flatten(-2) @ (_joined(spreads)[..., None, :] * self.knots).flatten(-3, -2)
        far_below, below, above, far_above = (logs.clamp(-12, 6).exp() * self.naive.diff(dim=0)).split(1, -2)
        # The bands follow the median and do not pull at it, so it is trained on its absolute error alone.
        low, high = median.detach() - below, median.detach() + above
        return torch.cat([low - far_below, low, median, high, high + far_above], dim=-2), state

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return what `tn-lightning plugins check` tries the network on."""
        shapes = {"signals": (INPUTS,), "candidates": (CANDIDATES, 3), "spreads": (SPREADS, 3)}
        input = {name: torch.randn(5, 3, *shape) for name, shape in shapes.items()}
        return {"arguments": {"horizon": 3, "season": 7}, "inputs": (input,)}


class _Weights(nn.Module):
    """Weights of some shape: a constant, plus a linear function of the hidden features. They start at 0."""

    def __init__(self, hidden: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.constant = nn.Parameter(torch.zeros(shape))
        self.weight = nn.Parameter(torch.zeros(self.constant.numel(), hidden))

    def forward(self, hidden: Tensor) -> Tensor:
        weights = nn.functional.linear(hidden, self.weight * _DAMPING, self.constant.flatten())
        return weights.unflatten(-1, self.constant.shape)


def _encoder(categories: int) -> nn.Module:
    """Return a layer that adds a last axis. Category 0 stands for all that are missing or new."""
    return nn.Embedding(categories + 1, _EMBEDDING, padding_idx=0) if categories else _Number()


class _Number(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values[..., None]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-2)
