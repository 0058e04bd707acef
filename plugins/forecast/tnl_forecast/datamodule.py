"""A table as lanes of series."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

import tn_lightning as tnl
from tn_lightning.config import ConfigError

from .backtest import choose_origins, choose_period
from .columns import Columns
from .covariates import Encoding
from .dataset import write_example
from .features import Features
from .spacing import Spacing
from .table import Table, read_table

_FORMAT = 1
_CHUNK = 16
_HALF_FLEXIBLE = 5000
_LEAST_STEPS, _MOST_STEPS, _EPOCHS = 60, 3000, 5


class ForecastDataModule(tnl.SequenceDataModule):
    """Reads a table with one row for each series and time, for a `ForecastEngine`.

    Its chunks hold positions in the table, and `features` gathers what the network needs there.

    Args:
        path: A CSV or Parquet file, or a pandas or polars frame.
        horizon: The steps to forecast.
        id: The column that names the series; by default `unique_id`, or the only column of text.
        time: The column of dates, timestamps or whole numbers; by default `ds`, or the only such column.
        target: The column to forecast; by default `y`, or the only other column of numbers.
        season: The steps in a season. By default it follows from the dates, and is 1 for whole numbers.
        static: Columns with one value for each series.
        past: Columns that are known up to the present.
        future: Columns that are known ahead, in rows after the last target.
        categorical: Those of these three whose numbers are labels.
        time_format: How times are written, as in "%d.%m.%Y".
        timezone: Where the clock stood, as in "Europe/Berlin".
        decimal: The decimal mark. The other of the two may then separate thousands.
        skip: The lines above a CSV file's header.
        lanes: Series that run side by side, in each process; by default up to 64.
        chunk: Steps that a gradient reaches back.
        seed: The seed of the training order; by default that of `seed_everything`.
        trained: What `learnt` was in training. With it, the module only predicts.

    Attributes:
        table: The series.
        steps: The number of updates that suits the table's size.
        covariates: The network's argument of that name.
        flexibility: Likewise.
        cutoff: The backtest's, in the units of the table's spacing.
        learnt: What a prediction needs to know of the training table, as plain values.

    Example:
        >>> import pandas
        >>> frame = pandas.DataFrame({"day": pandas.date_range("2024-01-01", periods=50), "sales": range(50)})
        >>> data = ForecastDataModule(frame, horizon=7)
        >>> data.season, data.table.columns.target
        (7, 'sales')
    """

    def __init__(
        self,
        path: Any = None,
        horizon: int | None = None,
        *,
        id: str | None = None,
        time: str | None = None,
        target: str | None = None,
        season: int | None = None,
        static: Sequence[str] | str = (),
        past: Sequence[str] | str = (),
        future: Sequence[str] | str = (),
        categorical: Sequence[str] | str = (),
        time_format: str | None = None,
        timezone: str | None = None,
        decimal: Literal[".", ","] | None = None,
        skip: int | None = None,
        lanes: int | None = None,
        chunk: int = _CHUNK,
        seed: int | None = None,
        trained: Mapping[str, Any] | None = None,
    ) -> None:
        if path is None or horizon is None:
            raise ValueError(
                "Give the table and the steps to forecast, as in --data.path sales.csv --data.horizon 12."
            )
        for name, count in {"horizon": horizon, "season": 1 if season is None else season}.items():
            if not isinstance(count, int | np.integer) or count < 1:
                raise ValueError(f"{name} is {count!r}; give a whole number of steps, 1 or more.")
        self.horizon = horizon = int(horizon)
        spelling: dict[str, Any] = {
            "time_format": time_format,
            "timezone": timezone,
            "decimal": decimal,
            "skip": skip,
        }
        if trained is None:
            columns = Columns.given(id, time, target, static, past, future, categorical)
            self.table = table = read_table(path, columns, horizon, **spelling)
            self.season = int(season or table.spacing.season)
        else:
            columns, spacing = Columns(**trained["columns"]), Spacing(**trained["spacing"])
            self.table = table = read_table(path, columns, horizon, spacing, **spelling)
            self.season = trained["season"]

        self.cutoff, windows = choose_period(table, horizon)
        self.cutoff_ends = table.ends_at(self.cutoff)
        self.backtest_origins = choose_origins(table, self.cutoff, windows, horizon)
        if trained is None:
            encodings = [Encoding.learn(table, name, self.cutoff_ends) for name in table.covariates]
        else:
            pairs = zip(table.covariates, trained["encodings"], strict=True)
            encodings = [Encoding(**each | {"name": name}) for name, each in pairs]
        self.features = Features(table, horizon, self.season, encodings)
        self.covariates = [(each.role, len(each.categories or ())) for each in encodings]
        self.learnt = {
            "format": _FORMAT,
            "horizon": horizon,
            "season": self.season,
            "columns": asdict(table.columns),
            "spacing": asdict(table.spacing),
            "encodings": [asdict(each) for each in encodings],
        }

        size = int(table.lengths.sum())
        steps = max(round(1.7 * size**0.5), _LEAST_STEPS)
        self.steps = min(steps * (2 if encodings else 1), _MOST_STEPS)
        self.flexibility = size / (size + _HALF_FLEXIBLE)
        usual = max(min(size // 64, 64, 3072 // horizon), 8)
        super().__init__(lanes=usual if lanes is None else lanes, chunk=chunk, seed=seed, stream=True)
        # A small table is repeated, since an epoch of one or two chunks would be all overhead.
        self.train = _Positions(table, math.ceil(self.steps * usual * _CHUNK / _EPOCHS / size))
        self.lengths = np.tile(table.lengths, len(self.train) // len(table))
        self.predict = [{"input": table.ends - 1}]

    @classmethod
    def from_trained(cls, state: Mapping[str, Any], stage: str | None, **arguments: Any) -> Self:
        """Return a module that reads its table as the checkpoint's was read."""
        learnt = state["learnt"]
        if learnt["format"] > _FORMAT:
            raise ValueError("The checkpoint is from a later tn-lightning-forecast; upgrade it.")
        if stage in ("validate", "test"):
            raise ValueError("A forecast's backtest is part of its run; `run RUN --resume` prints it again.")
        for name in ("horizon", "season"):
            if arguments.get(name) not in (None, learnt[name]):
                raise ValueError(f"The model was trained with {name} {learnt[name]}; train anew for another.")
        renamed = {key: arguments[key] for key in ("id", "time", "target") if arguments.get(key)}
        trained = learnt | {"columns": learnt["columns"] | renamed}
        data = cls(**arguments | {"horizon": learnt["horizon"], "trained": trained})
        data.table.check_future(data.horizon)
        return data

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments for `tn-lightning plugins check`."""
        return {"arguments": {"path": str(write_example(folder)), "horizon": 3, "season": 7, "lanes": 48}}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "learnt": self.learnt, "checksum": self.table.checksum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is not None and self.trainer.predicting:
            return
        if (state_dict["checksum"], state_dict["learnt"]) != (self.table.checksum, self.learnt):
            raise ConfigError(
                "The table is not the one that the checkpoint was trained on, so the backtest would be off. "
                "Start a new run, or forecast this table with `predict RUN --data.path FILE`."
            )
        super().load_state_dict(state_dict)


class _Positions(tnl.Dataset):
    """Each series' positions in the table, several times over."""

    def __init__(self, table: Table, repeats: int) -> None:
        super().__init__()
        self._starts, self._ends, self._repeats = table.starts, table.ends, repeats

    def size(self) -> int:
        return len(self._ends) * self._repeats

    def get(self, index: int) -> dict[str, np.ndarray]:
        series = index % len(self._ends)
        return {"input": np.arange(self._starts[series], self._ends[series])}
