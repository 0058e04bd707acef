"""Forecasting from Python, with frames in and out."""

import os
import pickle
from typing import Any, Self

import lightning
import torch

from .backtest import Backtest
from .datamodule import ForecastDataModule
from .engine import ForecastEngine
from .network import ForecastNetwork
from .output import as_table
from .source import as_frame

_FORMAT = 1
_SPELLING = ("time_format", "timezone", "decimal")
_TRAINER: dict[str, Any] = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "gradient_clip_val": 1.0,
}


class Forecaster:
    """Trains what the recipe `forecast` trains, on a frame.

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
        self._model: tuple[ForecastEngine, dict[str, Any], dict[str, Any]] | None = None
        self._table: tuple[ForecastDataModule, Any] | None = None

    def fit(self, frame: Any) -> Self:
        """Train on a pandas or polars frame, and return the forecaster."""
        own = as_frame(frame)
        data = ForecastDataModule(frame, **self.options)
        settings: dict[str, Any] = _TRAINER | {"max_steps": self.max_steps or data.steps} | self.trainer
        trainer = lightning.Trainer(**settings)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.options["seed"])
            sized: dict[str, Any] = {"covariates": data.covariates, "flexibility": data.flexibility}
            sized |= {"horizon": data.horizon, "season": data.season} | self.network
            engine = ForecastEngine(ForecastNetwork(**sized))
            trainer.fit(engine, data)
        engine.backtest(data)  # Training that was stopped early has not made it.
        self._model, self._table = (engine.eval(), sized, data.learnt), (data, own[data.table.rows])
        return self

    @property
    def backtest(self) -> Backtest:
        """The scores beside the seasonal naive forecast's. Print it for a table."""
        return self._trained()[0].backtest(self._fitted_on()[0])

    def predict(self, frame: Any = None) -> Any:
        """Forecast each series from its last target on, without training.

        Args:
            frame: A newer table, or one of other series. By default, the one that `fit` had.

        Returns:
            A frame of the same library, with the id and time columns, `forecast` and the intervals' ends.
        """
        engine, _, learnt = self._trained()
        if frame is None:
            data, examples = self._fitted_on()
        else:
            own = as_frame(frame)
            data = ForecastDataModule.from_trained({"learnt": learnt}, "predict", path=frame, **self.options)
            examples = own[data.table.rows]
        data.table.check_future(data.horizon)
        return as_table(data.table, engine.forecast(data.features, data.table.ends - 1), examples)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model and how it reads a table, but none of the table's rows, into one file."""
        engine, network, learnt = self._trained()
        options = {name: self.options[name] for name in _SPELLING if name in self.options}
        saved = {"network": network, "learnt": learnt, "options": options, "weights": engine.state_dict()}
        torch.save({"forecaster": _FORMAT, **saved}, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return a forecaster that `save` has written, for `predict(frame)`. Loading runs no code."""
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            format = saved["forecaster"]
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError) as error:
            raise ValueError(f"{path} is no file of `Forecaster.save`, or a damaged one.") from error
        if format > _FORMAT:
            raise ValueError(f"{path} is from a later tn-lightning-forecast; upgrade it.")
        with torch.random.fork_rng(devices=[]):
            engine = ForecastEngine(ForecastNetwork(**saved["network"]))
        engine.load_state_dict(saved["weights"])
        loaded = cls(saved["learnt"]["horizon"], **saved["options"])
        loaded._model = engine.eval(), saved["network"], saved["learnt"]
        return loaded

    def _trained(self) -> tuple[ForecastEngine, dict[str, Any], dict[str, Any]]:
        """Return the engine, its network's arguments, and what the data module has learnt."""
        if self._model is None:
            raise RuntimeError("The forecaster is untrained; call fit(frame) first.")
        return self._model

    def _fitted_on(self) -> tuple[ForecastDataModule, Any]:
        """Return the table of `fit`, and a row of each of its series."""
        if self._table is None:
            raise RuntimeError("A loaded forecaster has no table and no backtest; call predict(frame).")
        return self._table
