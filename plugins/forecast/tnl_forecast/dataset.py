"""A table as a dataset of sequences, for networks of your own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tn_lightning as tnl

from .columns import Columns
from .table import read_table


class SeriesDataset(tnl.Dataset):
    """A table's series, with the next value as the target of each step. Nothing is scaled.

    A sample has `"input"` (T, 1 + covariates), `"target"` (T, 1) and `"mask"` (T,), which is false where the
    target is a gap. The input is the value, the static and past covariates, and the future ones at the
    target's time. A gap in it holds the latest value, or else 0. A category is its position in `categories`.

    Args:
        path: A CSV or Parquet file, or a pandas or polars frame.

    The other arguments are `ForecastDataModule`'s.

    Attributes:
        ids: The series' ids as text, in the samples' order.
        features: The size of an input at one step.
        categories: The labels of each categorical covariate.

    Example:
        >>> import pandas
        >>> SeriesDataset(pandas.DataFrame({"ds": [1, 2, 4], "y": [5.0, 6.0, 8.0]}))[0]["mask"]
        tensor([ True, False,  True])
    """

    def __init__(
        self,
        path: Any,
        *,
        id: str | None = None,
        time: str | None = None,
        target: str | None = None,
        static: Sequence[str] | str = (),
        past: Sequence[str] | str = (),
        future: Sequence[str] | str = (),
        categorical: Sequence[str] | str = (),
        time_format: str | None = None,
        timezone: str | None = None,
        decimal: str | None = None,
        skip: int | None = None,
    ) -> None:
        super().__init__()
        columns = Columns.given(id, time, target, static, past, future, categorical)
        self._table = table = read_table(
            path, columns, time_format=time_format, timezone=timezone, decimal=decimal, skip=skip
        )
        self._covariates = [
            (each.role, table.carried_forward(name)) for name, each in table.covariates.items()
        ]
        self.ids, self.features = table.ids, 1 + len(table.covariates)
        self.categories = {
            name: each.labels for name, each in table.covariates.items() if each.labels is not None
        }

    def size(self) -> int:
        return len(self._table)

    def get(self, index: int) -> dict[str, torch.Tensor]:
        positions = np.arange(self._table.starts[index], self._table.ends[index])
        values = self._table.values[positions]
        known = ~np.isnan(values)
        filled = values[np.maximum.accumulate(np.where(known, np.arange(len(values)), 0))]
        at = {"static": np.full(len(values) - 1, index), "past": positions[:-1], "future": positions[1:]}
        input = np.stack([filled[:-1], *(each[at[role]] for role, each in self._covariates)], axis=1)
        return {
            "input": torch.from_numpy(np.nan_to_num(input)).float(),
            "target": torch.from_numpy(filled[1:, None]).float(),
            "mask": torch.from_numpy(known[1:]),
        }

    @staticmethod
    def example(folder: Path) -> dict[str, Any]:
        """Return the arguments for `tn-lightning plugins check`."""
        return {"arguments": {"path": str(write_example(folder))}}


def write_example(folder: Path) -> Path:
    """Write a table of three short series."""
    rows = (f"{id},{step},{step * ord(id) % 7}\n" for id in "abd" for step in range(30))
    (path := folder / "series.csv").write_text("unique_id,ds,y\n" + "".join(rows))
    return path
