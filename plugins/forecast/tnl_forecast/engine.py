"""One training that gives both an honest backtest and a forecast that has learnt from everything."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import tn_lightning as tnl

from .backtest import Backtest
from .datamodule import ForecastDataModule
from .features import Features
from .network import ForecastNetwork
from .quantiles import MEDIAN, QUANTILES, QuantileLoss

_BEFORE_BACKTEST = 0.75
_CONTEXT, _STEPS_TOGETHER, _ORIGINS_TOGETHER = 256, 32, 512
_KEY = "tnl_forecast_backtest"


class ForecastEngine(tnl.TBPTTEngine):
    """A TBPTTEngine that holds back the targets after the cut-off for three quarters of its steps.

    It then makes the backtest, and trains on all targets. The backtest also decides whether forecasts are the
    network's or the seasonal naive ones, and corrects the intervals' widths. It needs a `ForecastDataModule`.

    Args:
        network: A `ForecastNetwork`.
        criterion: By default a `QuantileLoss`.
        lr: AdamW's peak rate.
        weight_decay: AdamW's.

    Example:
        >>> engine = ForecastEngine(ForecastNetwork(horizon=12, season=12), lr=0.003)
    """

    network: ForecastNetwork
    trusted: Tensor
    widening: Tensor
    seen: Tensor

    def __init__(
        self,
        network: ForecastNetwork,
        criterion: nn.Module | None = None,
        lr: float = 0.01,
        weight_decay: float = 0.1,
    ) -> None:
        def optimizer(parameters: Any) -> Optimizer:
            return torch.optim.AdamW(parameters, lr, (0.9, 0.98), weight_decay=weight_decay, foreach=True)

        scheduler = partial(_two_descents)  # The engine gives it `total_steps`.
        super().__init__(network, criterion or QuantileLoss(), optimizer, scheduler=scheduler)
        self.register_buffer("trusted", torch.tensor(True))
        self.register_buffer("widening", torch.ones(len(QUANTILES)))
        # The last time that the weights had learnt from before the backtest's run, and after it.
        self.register_buffer("seen", torch.full((2,), torch.iinfo(torch.int64).min))
        self._backtested: Tensor | None = None

    def backtest(self, data: ForecastDataModule) -> Backtest:
        """Return the backtest. The first call makes its forecasts, and ends the holding back."""
        first = self._backtested is None
        if self._backtested is None:
            self._backtested = self._run(data.features, data.backtest_origins)
        naive = self.network.naive.float().cpu().numpy()
        result = Backtest(data.features, data.cutoff, data.backtest_origins, self._backtested.numpy(), naive)
        if first:
            self.trusted.fill_(result.is_better)
            self.widening.copy_(torch.from_numpy(result.widening()))
            self.seen.copy_(torch.tensor([int(self.seen[1]), int(data.table.last.max())]))
        result.seen = bool(self.seen[0] > data.cutoff)
        return result

    def forecast(self, features: Features, origins: np.ndarray) -> np.ndarray:
        """Return the final quantiles (origins, 5, horizon), in the table's units."""
        scaled = self._run(features, origins) if self.trusted else self.network.naive.float().cpu()[None]
        median = scaled[:, MEDIAN, None]
        widened = median + (scaled - median) * self.widening.float().cpu()[:, None]
        return features.unscale(origins, widened.sort(dim=1).values.numpy())

    @torch.no_grad()
    def _run(self, features: Features, origins: np.ndarray) -> Tensor:
        """Return the network's output at each origin, after it has read the steps that lead up to it."""
        outputs, table = [torch.empty(0, *self.network.naive.shape)], features.table
        for begin in range(0, len(origins), _ORIGINS_TOGETHER):
            own = origins[begin : begin + _ORIGINS_TOGETHER]
            starts = np.maximum(table.starts[table.series_of(own)], own - _CONTEXT)
            positions = np.maximum(own + np.arange((starts - own).min(), 1)[:, None], starts)
            reset, state = torch.from_numpy(positions == starts), None
            for step in range(0, len(positions) - 1, _STEPS_TOGETHER):
                steps = slice(step, min(step + _STEPS_TOGETHER, len(positions) - 1))
                _, state = self.network.read(
                    self._placed(features.past(positions[steps])), state, reset[steps]
                )
            output, _ = self.network(self._placed(features.inputs(own[None])), state, reset[-1:])
            outputs.append(output[0].float().cpu())
        return torch.cat(outputs)

    def _placed(self, input: Mapping[str, Tensor]) -> dict[str, Tensor]:
        dtype = self.network.naive.dtype
        return {
            key: each.to(self.device, dtype if each.is_floating_point() else None)
            for key, each in input.items()
        }

    @property
    def _data(self) -> ForecastDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, ForecastDataModule):
            raise TypeError("ForecastEngine needs a ForecastDataModule as the Trainer's `datamodule`.")
        return data

    def run_network(self, state: Any) -> None:
        """Replace the chunk's positions by the inputs and targets there, and run the network.

        In `predict` each position is a series' last, and its output is the forecast.
        """
        data, origins = self._data, state.sample["input"].cpu().numpy()
        if self.trainer.predicting:
            forecasts = self.forecast(data.features, origins.ravel())
            state.output = torch.from_numpy(forecasts).unflatten(0, origins.shape)
            return
        waits = state.training and self._backtested is None
        if waits and self.global_step >= _BEFORE_BACKTEST * self.trainer.estimated_stepping_batches // 1:
            self.backtest(data)
        ends = data.cutoff_ends if self._backtested is None else data.table.ends
        input, target = data.features.inputs(origins), data.features.targets(origins, ends)
        state.sample = tnl.Chunk(
            {**state.sample, "input": self._placed(input), "target": target.to(self.device)}
        )
        super().run_network(state)

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return what `tn-lightning plugins check` tries the engine on."""

        def data() -> ForecastDataModule:
            module = ForecastDataModule(**arguments)
            module.val = [module.train[0]]  # The check asks only whether the engine learns.
            return module

        arguments = ForecastDataModule.example(folder)["arguments"] | {"season": 2}
        return {"arguments": {"network": ForecastNetwork(3, 2, hidden=8), "criterion": None}, "data": data}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_KEY] = self._backtested

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._backtested = None if checkpoint[_KEY] is None else checkpoint[_KEY].cpu()


def _two_descents(optimizer: Optimizer, total_steps: int) -> LambdaLR:
    """Let the rate rise and fall before the backtest, so that it scores settled weights, and again after."""
    shares = [0, 0.05, _BEFORE_BACKTEST, _BEFORE_BACKTEST + 0.03, 1]
    return LambdaLR(
        optimizer, lambda step: float(np.interp(step / total_steps, shares, [0.1, 1, 0.03, 0.3, 0]))
    )
