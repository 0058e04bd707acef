"""A file or a frame as a table in DuckDB. No name or value of the user's is ever part of a query's text."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import narwhals as nw
import numpy as np

from tn_lightning.config import ConfigError

FORMULA = r"'*[-=+@\t\r]"
"""The start of a cell that a spreadsheet would compute, behind the apostrophes that keep it from that."""

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "300MB",  # The rest goes to a temporary folder.
    "threads": 1,  # Several may scan rows in any order, which would number them wrongly.
}
_CSV = "all_varchar = true, header = true, comment = '', hive_partitioning = false, sample_size = 200000"


class Source:
    """The table `cells`, without its empty rows. Its columns are `c0`, `c1` and so on; a CSV file's are text.

    Attributes:
        name: What messages call it.
        columns: By the user's name of a column, its name in SQL.
        types: By the same name, its type.
        is_csv: Whether it is a CSV file.
        separator: A CSV file's.
        zones: A frame's time zones, by column.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, data: Any, skip: int | None) -> None:
        self.connection, self.is_csv, self.separator = connection, False, ""
        self.zones: dict[str, str | None] = {}
        self.name: str = os.fspath(data) if is_path(data) else "The frame"
        self._first_row = int(is_path(data))
        try:
            given, values = self._file(Path(data).expanduser(), skip) if is_path(data) else self._frame(data)
            described = connection.execute(f"describe from {given}", values).fetchall()
            names = [row[0].strip() for row in described]
            names = [re.sub(f"^'(?={FORMULA})", "", each) for each in names] if self.is_csv else names
            self.columns = {name: f"c{number}" for number, name in enumerate(names)}
            self.types = {name: row[1] for name, row in zip(names, described, strict=True)}
            cells = [
                f"nullif(trim(#{n + 1}), '') c{n}" if self.is_csv else f"#{n + 1} c{n}"
                for n in range(len(described))
            ]
            numbered = f"select row_number() over () - 1 place, {', '.join(cells)} from {given}"
            filled = " or ".join(f"{each} is not null" for each in self.columns.values())
            connection.execute(f"create table cells as from ({numbered}) where {filled}", values)
        except duckdb.Error as error:
            cause = " ".join(str(error).partition("Possible")[0].partition("The search space")[0].split())
            cure = " A CSV file must be UTF-8, with one kind of line end and as many cells in every row."
            raise self.error(f"cannot be read. {cause[:400]}{cure * is_path(data)}") from error
        self.size: int = self.one("select count(*) from cells")
        if len(self.columns) < 2:
            raise self.error(
                "reads as one column. Check for a line with more or fewer cells than the header."
            )
        if not self.size:
            raise self.error("has no rows below its header.")

    def _file(self, path: Path, skip: int | None) -> tuple[str, dict[str, Any]]:
        with path.open("rb") as file:
            start = file.read(4)
        if not start:
            raise self.error("is empty.")
        values: dict[str, Any] = {"path": glob.escape(str(path.resolve()))}  # DuckDB takes it for a pattern.
        if start == b"PAR1":
            return "read_parquet($path, hive_partitioning = false)", values
        options = _CSV if skip is None else f"{_CSV}, skip = {int(skip)}"
        query = f"select Delimiter, SkipRows from sniff_csv($path, {options})"
        ((self.separator, skipped),) = self.connection.execute(query, values).fetchall()
        self.is_csv, self._first_row = True, skipped + 2
        # The sniffer takes a file whose first lines have no quotes for one that has none.
        return f"read_csv($path, {options}, quote = '\"', escape = '\"')", values

    def _frame(self, data: Any) -> tuple[str, dict[str, Any]]:
        frame = as_frame(data)
        self.zones = {str(name): getattr(dtype, "time_zone", None) for name, dtype in frame.schema.items()}
        self.connection.register("frame", frame.to_native())
        return "frame", {}

    def one(self, query: str, **values: Any) -> Any:
        """Return a query's first value, or None."""
        row = self.connection.execute(query, values).fetchone()
        return row and row[0]

    def array(self, expression: str, tables: str = "cells", **values: Any) -> np.ndarray:
        """Return an expression for each row. It is a masked array if any is null."""
        query = f"select cells.rowid::int i, {expression} found from {tables}"
        rows = self.connection.execute(query, values).fetchnumpy()
        ordered = np.empty_like(rows["found"])
        ordered[rows["i"]] = rows["found"]
        return ordered

    def labels(self, expression: str) -> tuple[np.ndarray, list[str]]:
        """Return each row's position among an expression's sorted values, or -1; and those as text."""
        self.connection.execute(
            "create or replace table labels as select (row_number() over (order by v) - 1)::int code, v "
            f"from (select distinct {expression} v from cells) where v is not null"
        )
        codes = self.array("coalesce(code, -1)", f"cells left join labels on {expression} = v")
        labels = self.connection.execute("select v::varchar from labels order by code").fetchall()
        return codes, [label for (label,) in labels]

    def varies(self, column: str) -> bool:
        """Return whether a column has more than one value."""
        return bool(self.one("select min({0}) <> max({0}) from cells".format(self.columns[column])))

    def error(self, complaint: str) -> ConfigError:
        """Make an error that names the table."""
        return ConfigError(f"{self.name} {complaint}")

    def row(self, position: int) -> str:
        """Describe a row by its number, as a spreadsheet or the frame counts, and by its first cells."""
        cells = ", ".join(f"{each}::varchar" for each in list(self.columns.values())[:6])
        query = f"select place, {cells} from cells where rowid = {int(position)}"
        ((place, *texts),) = self.connection.execute(query).fetchall()
        return f"row {place + self._first_row} ({', '.join(text or '' for text in texts)[:100]})"

    def refuse(self, wrong: np.ndarray, column: str, complaint: str) -> None:
        """Raise for the first row that is `wrong`, if there is one, with its cell in a column."""
        if wrong.any():
            position = int(wrong.argmax())
            cell = self.one(f"select {self.columns[column]}::varchar from cells where rowid = {position}")
            has = "nothing" if cell is None else repr(cell[:50])
            raise self.error(f"has {has} as {column!r} in {self.row(position)}, {complaint}")


def is_path(data: Any) -> bool:
    """Return whether a table is given as a file."""
    return isinstance(data, str | os.PathLike)


def as_frame(data: Any) -> nw.DataFrame[Any]:
    """Wrap a frame of any library. An index that has a name or holds dates becomes a column."""
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"The table is a {type(data).__name__}; give a file's path, or a pandas or polars DataFrame."
        )
    index = nw.maybe_get_index(frame)
    if (
        index is not None
        and (index.dtype.kind == "M" or any(index.names))
        and index.name not in frame.columns
    ):
        return nw.from_native(data.reset_index())
    return frame


@contextlib.contextmanager
def opened(data: Any, skip: int | None) -> Iterator[Source]:
    """Open a CSV or Parquet file, or a frame, in a database of its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        duckdb.connect(config=_SETTINGS | {"temp_directory": folder}) as connection,
    ):
        connection.execute("set timezone = 'UTC'; set enable_progress_bar = false")
        yield Source(connection, data, skip)
