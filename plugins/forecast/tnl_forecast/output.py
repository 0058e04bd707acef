"""Forecasts as a CSV file or a frame, with one row for each series and time."""

import csv
import datetime
import re
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np

from .quantiles import COLUMNS
from .source import FORMULA
from .table import Table


def write_csv(table: Table, forecasts: np.ndarray, path: Path) -> Path:
    """Write quantiles (series, 5, horizon), and return the path."""
    units, indices = _future(table, forecasts.shape[2])
    times, columns = table.spacing.text(units), table.columns
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*map(_as_text, filter(None, (columns.id, columns.time))), *COLUMNS])
        for id, own, quantiles in zip(table.ids, indices, forecasts, strict=True):
            key, rows = [_as_text(id)] if columns.id else [], quantiles[list(COLUMNS.values())].T.tolist()
            writer.writerows(
                [*key, times[index], *(f"{each:.12g}" for each in row)]
                for index, row in zip(own, rows, strict=True)
            )
    return path


def as_table(table: Table, forecasts: np.ndarray, examples: nw.DataFrame[Any]) -> Any:
    """Return quantiles (series, 5, horizon) as a frame like `examples`, which has a row of each series."""
    units, indices = _future(table, forecasts.shape[2])
    spelt = {str(name).strip(): name for name in examples.columns}
    time, backend = spelt[str(table.columns.time)], examples.implementation
    objects, dtype = table.spacing.objects(units), examples.schema[time]
    zone = getattr(dtype, "time_zone", None) or (table.spacing.zone and dtype == nw.String and "UTC")
    if table.spacing.zone is not None:
        objects = [(each.astimezone(datetime.UTC) if zone else each).replace(tzinfo=None) for each in objects]
    times = nw.new_series(time, objects, backend=backend)
    times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(zone) if zone else times
    times = times.cast(dtype) if dtype in (nw.Date, nw.Datetime) else times
    frame = nw.maybe_reset_index(times[indices.ravel()].to_frame())
    if table.columns.id is not None:
        id = spelt[table.columns.id]
        ids = examples[id][np.arange(len(table)).repeat(forecasts.shape[2])]
        frame = nw.concat([nw.maybe_reset_index(ids.to_frame()), frame], how="horizontal")
    frame = frame.with_columns(
        nw.new_series(name, forecasts[:, position].ravel(), backend=backend)
        for name, position in COLUMNS.items()
    )
    if table.columns.id is not None and ids.dtype.is_numeric():  # As text, 10 comes before 2.
        frame = nw.maybe_reset_index(frame.sort(id, time))
    return frame.to_native()


def _future(table: Table, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct times to forecast, and each series' positions (series, horizon) among them."""
    units = table.units(np.arange(len(table))[:, None], table.lengths[:, None] + np.arange(horizon))
    distinct, indices = np.unique(units, return_inverse=True)
    return distinct, indices.reshape(units.shape)


def _as_text(cell: str) -> str:
    """Put an apostrophe before what a spreadsheet would compute. Reading the file takes it off again."""
    return f"'{cell}" if re.match(FORMULA, cell) and not re.fullmatch(r"-\d+", cell) else cell
