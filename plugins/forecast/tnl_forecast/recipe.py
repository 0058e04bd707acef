"""The recipe `forecast`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tn_lightning.recipes import Recipe

from .dataset import write_example
from .output import write_csv


class Forecast(Recipe):
    """Forecast the series of a CSV or Parquet file that has one row for each series and time.

    --data.path sales.csv --data.horizon 12 prints a backtest, and writes forecast.csv and forecast.png.
    `tn-lightning predict RUN --data.path newer.csv` forecasts another table without training.
    """

    config = "forecast.yaml"

    def plan(self, trainer: Mapping[str, Any], data: Any) -> dict[str, Any]:
        """Train for as long as suits the table's size, unless the forecast could not be made afterwards."""
        data.table.check_future(data.horizon)
        return {} if trainer.get("max_epochs") else {"max_steps": data.steps}

    def report(self, engine: Any, data: Any) -> str:
        """Write the forecast and its picture into the run's folder, and return the backtest's table."""
        from lightning.pytorch.loggers import TensorBoardLogger

        from .picture import draw

        table, folder, backtest = data.table, Path(engine.trainer.default_root_dir), engine.backtest(data)
        forecasts = engine.forecast(data.features, table.ends - 1)
        file = write_csv(table, forecasts, folder / "forecast.csv")
        figure = draw(table, data.season, forecasts, backtest)
        figure.savefig(picture := folder / "forecast.png")
        for logger in engine.trainer.loggers:
            logger.log_metrics(backtest.metrics(), engine.trainer.global_step)
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_figure("forecast", figure, engine.trainer.global_step)
            logger.finalize("success")
        series = f"{len(table):,} series by {table.columns.id!r}" if table.columns.id else "one series"
        return (
            f"{table.columns.target!r} in {series}; {table.columns.time!r} in steps of {table.spacing}, "
            f"with a season of {data.season}\n{backtest}\n\nForecast: {file}\nPicture: {picture}"
        )

    def write_predictions(self, predictions: Any, data: Any, folder: Path) -> Path:
        """Write `forecast.csv`."""
        return write_csv(data.table, predictions[0].numpy(), folder / "forecast.csv")

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the changes to the config for `tn-lightning plugins check`."""
        return {"arguments": {"data": {"path": str(write_example(folder)), "horizon": 3}}}
