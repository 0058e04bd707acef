"""Forecasting from Python, with frames in and out."""

from typing import Any, Self

import lightning
import torch

from .backtest import Backtest
from .datamodule import ForecastDataModule
from .engine import ForecastEngine
from .network import ForecastNetwork
from .output import as_table
from .source import as_frame

_TRAINER: dict[str, Any] = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "gradient_clip_val": 1.0,
}


class Forecaster:
    """Trains what the recipe `forecast` trains, on a frame. It writes no file.

    Args:
        horizon: The steps to forecast.
        seed: The same seed and table give the same forecast. Torch's own generator is left as it was.
        max_steps: The number of updates; by default it follows from the table's size.
        network: Further arguments of `ForecastNetwork`, as `{"hidden": 256}`.
        trainer: Arguments of Lightning's Trainer, as `{"enable_progress_bar": True}`.
        **options: Those of `ForecastDataModule`, such as `id`, `time`, `target`, `season` and `future`.

    Example:
        >>> import pandas
        >>> frame = pandas.DataFrame({"ds": range(24), "y": [3, 1, 2] * 8})
        >>> Forecaster(horizon=3, season=3, max_steps=2).fit(frame).predict()[["ds", "forecast"]]
           ds  forecast
        0  24       3.0
        1  25       1.0
        2  26       2.0
    """

    def __init__(
        self,
        horizon: int,
        *,
        seed: int = 0,
        max_steps: int | None = None,
        network: dict[str, Any] | None = None,
        trainer: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.options: dict[str, Any] = options | {"horizon": horizon, "seed": seed}
        self.max_steps, self.network, self.trainer = max_steps, network or {}, trainer or {}
        self._fitted: tuple[ForecastEngine, ForecastDataModule, Any] | None = None

    def fit(self, frame: Any) -> Self:
        """Train on a pandas or polars frame, and return the forecaster."""
        own = as_frame(frame)
        data = ForecastDataModule(frame, **self.options)
        settings: dict[str, Any] = _TRAINER | {"max_steps": self.max_steps or data.steps} | self.trainer
        trainer = lightning.Trainer(**settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.options["seed"])
            sized: dict[str, Any] = {"covariates": data.covariates, "flexibility": data.flexibility}
            engine = ForecastEngine(ForecastNetwork(data.horizon, data.season, **sized | self.network))
            trainer.fit(engine, data)
        engine.backtest(data)  # Training that was stopped early has not made it.
        self._fitted = engine.eval(), data, own[data.table.rows]
        return self

    @property
    def backtest(self) -> Backtest:
        """The scores beside the seasonal naive forecast's. Print it for a table."""
        engine, data, _ = self._trained()
        return engine.backtest(data)

    def predict(self, frame: Any = None) -> Any:
        """Forecast each series from its last target on, without training.

        Args:
            frame: A newer table, or one of other series. By default, the one that `fit` had.

        Returns:
            A frame of the same library, with the id and time columns, `forecast` and the intervals' ends.
        """
        engine, data, examples = self._trained()
        if frame is not None:
            own = as_frame(frame)
            data = ForecastDataModule.from_trained(
                {"learnt": data.learnt}, "predict", path=frame, **self.options
            )
            examples = own[data.table.rows]
        data.table.check_future(data.horizon)
        return as_table(data.table, engine.forecast(data.features, data.table.ends - 1), examples)

    def _trained(self) -> tuple[ForecastEngine, ForecastDataModule, Any]:
        if self._fitted is None:
            raise RuntimeError("The forecaster is untrained; call fit(frame) first.")
        return self._fitted
