"""What the network sees at an origin, which is a position from which it forecasts.

All is relative to the seasonal naive forecast, in units of that forecast's mean error so far. So a series'
level and unit do not matter, and nothing but a future covariate comes from after the origin.
"""

import numpy as np
import torch

from .covariates import Encoding
from .history import History
from .table import Table

CANDIDATES, SPREADS = 21, 3
INPUTS = 2 * CANDIDATES + 20

_LARGEST = 30.0


class Features:
    """Gathers inputs and targets for any array of origins, so that none is stored for all positions.

    Args:
        table: The series.
        horizon: The steps to forecast.
        season: The steps in a season.
        encodings: One for each covariate.
    """

    def __init__(self, table: Table, horizon: int, season: int, encodings: list[Encoding]) -> None:
        self.table, self.season, self.steps = table, season, np.arange(1, horizon + 1)
        self.cycle = season * (52 if season in (5, 6, 7) else 7)  # A year of weeks, or a week of days.
        self.history = History(table.values, table.starts, season, self.cycle)
        self.covariates = [(each.role, each.encode(table)) for each in encodings]

    def past(self, origins: np.ndarray) -> dict[str, torch.Tensor]:
        """Return the input of the recurrent layer."""
        at = _Origins(self, origins)
        lags = (1, 2, 3, self.season, 2 * self.season, self.cycle)
        changes = np.concatenate([at.now - at.value(-lag, at.now) for lag in lags], axis=-1)
        errors = [at.summary(name) for name in ("step error", "recent error", "phase error", "cycle error")]
        ends = self._candidates(at, self.steps[[0, -1]]).reshape(*origins.shape, -1)
        signals = [
            np.arcsinh(at.scaled(changes)),
            np.log1p(np.abs(at.scaled(changes[..., [0, 3, 5]]))),
            np.arcsinh(ends),
            *(np.log(at.scaled(each) + 0.05) for each in errors),
            np.arcsinh(at.now * at.inverse) / 4,
            at.summary("zeros"),
            at.now == 0,
            np.isnan(self.table.values[at.positions]),
            at.age >= self.season,
            at.age >= self.cycle,
            4 / (4 + at.age / self.season),
        ]
        arrays = {"signals": np.concatenate(signals, axis=-1, dtype=np.float32)}
        for number, (role, values) in enumerate(self.covariates):
            arrays[f"now {number}"] = values[at.series[..., 0] if role == "static" else origins]
        return {key: torch.from_numpy(each) for key, each in arrays.items()}

    def inputs(self, origins: np.ndarray) -> dict[str, torch.Tensor]:
        """Return the network's whole input."""
        at = _Origins(self, origins)
        base, candidates = at.base(self.steps), self._candidates(at, self.steps)
        error = np.log(at.scaled(at.summary("phase error", base)) + 0.2)
        spreads = np.stack([np.ones_like(error), error, np.log1p(np.abs(candidates[..., 0, :]))], axis=-2)
        arrays = {"candidates": candidates, "spreads": spreads}
        for number, (role, values) in enumerate(self.covariates):
            if role == "future":
                arrays[f"ahead {number}"] = values[at.positions + self.steps]
                arrays[f"base {number}"] = values[at.positions + base]
        return self.past(origins) | {key: torch.from_numpy(each) for key, each in arrays.items()}

    def targets(self, origins: np.ndarray, ends: np.ndarray) -> torch.Tensor:
        """Return the scaled values after each origin; NaN in gaps, and from its series' entry in `ends`."""
        at = _Origins(self, origins)
        errors = (self.actual(origins, ends) - at.value(at.base(self.steps), at.now)) * at.inverse
        # The loss's gradient is the same however far off a target is, so the limit only steadies its curve.
        return torch.from_numpy(np.where(at.inverse > 0, errors.clip(-1e3, 1e3), np.nan).astype(np.float32))

    def actual(self, origins: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Return the same values in the table's own units."""
        ahead = origins[..., None] + self.steps
        inside = ahead < ends[self.table.series_of(origins), None]
        return np.where(inside, self.table.values.take(ahead, mode="clip"), np.nan)

    def unscale(self, origins: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        """Turn the network's quantiles (origins, 5, horizon) into the table's units."""
        at = _Origins(self, origins)
        values = at.value(at.base(self.steps), at.now)[:, None] + quantiles * at.summary("scale")[:, None]
        return np.maximum(values, np.where(at.summary("least") < 0, -np.inf, 0)[:, None])

    def _candidates(self, at: "_Origins", steps: np.ndarray) -> np.ndarray:
        """Return simple forecasts and trends (..., CANDIDATES, steps), for the network to weigh."""
        season, cycle, base = self.season, self.cycle, at.base(steps)
        naive = at.value(base, at.now)
        latest, seasons = at.now - naive, np.ceil(steps / season, dtype=np.float32)
        back = steps - cycle * -(-steps // cycle)
        cycles = [at.value(back - each * cycle, naive) for each in (0, 1)]
        bases = [at.value(base + back - steps - each * cycle, cycles[each]) for each in (0, 1)]
        pattern = latest + at.summary("pattern", base)
        growth = np.expm1((at.summary("log level") + at.summary("log pattern", base)).clip(-5, 5))
        candidates = [
            at.summary("profile", base),
            at.value(base - season, naive) - naive,
            at.value(base - 2 * season, naive) - naive,
            cycles[0] - naive,
            cycles[0] - naive + at.summary("cycle profile", back) * (at.age >= -back),
            at.summary("cycle shift"),
            at.value(base - 1, naive) - naive,
            at.value(np.where(base < 0, base + 1, 1 - season), naive) - naive,
            cycles[0] - bases[0],
            cycles[1] - bases[1],
            latest,
            latest + at.summary("mean"),
            pattern - at.summary("pattern"),
            pattern + at.summary("quick level"),
            pattern + at.summary("slow level"),
            (latest + at.now * growth) * (at.summary("least") > 0),
            at.now - at.value(-season, at.now),
            at.value(-cycle, at.now) - at.value(-cycle - season, at.value(-cycle, at.now)),
            at.summary("quick trend") * np.sqrt(seasons),
            at.summary("slow trend") * seasons,
            -naive * at.summary("zeros"),
        ]
        scaled = np.empty((*naive.shape[:-1], CANDIDATES, len(steps)), np.float32)
        for number, candidate in enumerate(candidates):
            scaled[..., number, :] = candidate
        scaled *= at.inverse[..., None].astype(np.float32)
        limit = np.float32(_LARGEST + 2 * seasons[-1])
        return scaled.clip(-limit, limit, out=scaled)


class _Origins:
    """Looks back from origins. Its arrays have a last axis for the steps ahead."""

    def __init__(self, features: Features, origins: np.ndarray) -> None:
        self._history, self._season = features.history, features.season
        self.positions = origins[..., None]
        self.series = features.table.series_of(self.positions)
        self.age = self.positions - features.table.starts[self.series]
        self.now = self._history.filled[self.positions]
        scale = self.summary("scale").astype(np.float64)
        self.inverse = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 1e-30)

    def base(self, steps: np.ndarray) -> np.ndarray:
        """Return the offsets of the values that the seasonal naive forecast repeats, or else 0."""
        offsets = -(-steps % self._season)
        return np.where(self.age + offsets < 0, 0, offsets)

    def value(self, offsets: np.ndarray | int, otherwise: np.ndarray) -> np.ndarray:
        """Return the values at offsets of 0 or less, or `otherwise` before the series' start."""
        values = self._history.filled.take(self.positions + offsets, mode="clip")
        np.copyto(values, otherwise, where=self.age < -offsets)
        return values

    def summary(self, name: str, offsets: np.ndarray | int = 0) -> np.ndarray:
        return self._history.summaries[name].take(self.positions + offsets, mode="clip")

    def scaled(self, values: np.ndarray) -> np.ndarray:
        return (values * self.inverse).clip(-_LARGEST, _LARGEST).astype(np.float32)
