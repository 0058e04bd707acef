"""Covariates as the network takes them."""

from dataclasses import dataclass

import numpy as np

from .table import Table

_MOST_CATEGORIES = 1000


@dataclass(frozen=True)
class Encoding:
    """How one covariate becomes numbers. It is learnt once, and kept in checkpoints.

    Attributes:
        name: The column.
        role: "static", "past" or "future".
        categories: The most frequent ones, or None for a number.
        mean: That of a number, up to the backtest's cut-off.
        deviation: Its standard deviation, likewise.
    """

    name: str
    role: str
    categories: list[str] | None = None
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def learn(cls, table: Table, name: str, ends: np.ndarray) -> "Encoding":
        """Look at a covariate before each series' position in `ends`; at all of it if it is known ahead."""
        role, values, labels = table.covariates[name]
        if role == "past":
            values = values[np.arange(len(values)) < np.repeat(ends, np.diff(table.starts))]
        values = values[~np.isnan(values)]
        if labels is not None:
            codes, counts = np.unique(values.astype(np.int64), return_counts=True)
            frequent = codes[np.argsort(-counts, kind="stable")[:_MOST_CATEGORIES]]
            return cls(name, role, [labels[code] for code in frequent] or [""])
        if not len(values):
            return cls(name, role)
        return cls(name, role, None, float(values.mean()), float(values.std()) or 1.0)

    def encode(self, table: Table) -> np.ndarray:
        """Return categories' numbers from 1, or standard scores with their tails drawn in; 0 if unknown."""
        values, labels = table.carried_forward(self.name), table.covariates[self.name].labels
        if self.categories is None:
            return np.nan_to_num(3 * np.arcsinh((values - self.mean) / self.deviation / 3)).astype(np.float32)
        numbers = {label: number for number, label in enumerate(self.categories, start=1)}
        lookup = np.array([*(numbers.get(label, 0) for label in labels or ()), 0], np.int32)
        return lookup[np.nan_to_num(values, nan=-1).astype(np.int64)]
