"""Lakes like users' own, whose columns repeat a few values: ages, regions, years."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import special

from data_gen.population import TrueModel, labels
from data_gen.workloads import Workload

_FEWEST_SLOTS = 2**16  # so that a level's share is within 1 / 65,536 of the one asked


class _Factor:
    """Text levels with normal effects, and shares proportional to `rank ** -skew`."""

    def __init__(
        self, rng: np.random.Generator, levels: list[str], effect: float, skew: float
    ) -> None:
        self.levels = pa.array(levels)
        self.effects = rng.normal(0, effect, len(levels))
        self.effects -= self.effects[0]
        shares = np.cumsum(np.arange(1.0, len(levels) + 1) ** -skew)
        # Looking up a random slot is several times as fast as searching the shares.
        slots = len(levels) * -(-_FEWEST_SLOTS // len(levels))
        middles = (np.arange(slots) + 0.5) / slots
        self._slots = np.searchsorted(shares / shares[-1], middles)

    def draw(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Return a level's index for each row."""
        return self._slots[rng.integers(len(self._slots), size=rows, dtype=np.int32)]

    def contrasts(self, name: str) -> dict[str, float]:
        """Return each level's effect against the first, by its coefficient's name."""
        pairs = zip(self.levels.to_pylist()[1:], self.effects[1:].tolist())
        return {f"{name}[T.{level}]": effect for level, effect in pairs}


class Motor(TrueModel):
    """Motor policies: Poisson claims from smooth curves, and an ordered grade.

    All predictors are independent. So a model that leaves some out, as the workload's
    own does, still has the true coefficients for the rest, except for the intercept.
    """

    CURVES: ClassVar[dict[str, Callable[[np.ndarray], np.ndarray]]] = {
        "age": lambda age: 0.9 * np.exp((18 - age) / 7) + ((age - 55) / 60) ** 2,
        "car_age": lambda age: 0.15 * np.sin(age / 4) - 0.02 * age,
        "bonus": lambda bonus: 1.2 * np.tanh((bonus - 50) / 60),
        "density": lambda density: 0.08 * np.log(density / 400),
    }
    POWER_SLOPE, CAR_SPREAD = 0.03, 0.15
    GRADE_SLOPES: ClassVar[dict[str, float]] = {
        "age": -0.02,
        "car_age": 0.05,
        "bonus": 0.015,
        "power": 0.1,
    }
    GRADE_THRESHOLDS = (-0.6, 0.5, 1.5, 2.7)

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        rng = np.random.default_rng([workload.seed, 0])
        self.factors = {
            "fuel": _Factor(rng, ["diesel", "petrol"], workload.effect, 0.2),
            "brand": _Factor(rng, labels("B", 11), workload.effect, 1),
            "region": _Factor(rng, labels("R", 22), workload.effect, 1),
            "car": _Factor(rng, labels("C", 500), self.CAR_SPREAD, 1),
            "agency": _Factor(rng, labels("A", 200), 0.05, 0),
        }
        self.town_densities = np.rint(rng.lognormal(6, 1.8, 1_500)).clip(1, 27_000)
        self.base = (
            workload.mean / np.exp(self._log_rate(self._draw(rng, 20_000))).mean()
        )

    def coefficients(self) -> pd.Series:
        return pd.concat(
            pd.Series(self.factors[name].contrasts(name))
            for name in self.workload.factors
        )

    def other_truths(self) -> dict[str, Any]:
        grids: dict[str, Any] = {
            "age": range(18, 91),
            "car_age": range(31),
            "bonus": range(50, 151),
        }
        grids["density"] = np.unique(self.town_densities).astype(int).tolist()
        return {
            "curves": {
                name: dict(zip(grid, self.CURVES[name](np.array(grid)).tolist()))
                for name, grid in grids.items()
            },
            "power": self.POWER_SLOPE,
            "car_variance": self.CAR_SPREAD**2,
            "grade": {
                "thresholds": self.GRADE_THRESHOLDS,
                "coefficients": self.GRADE_SLOPES | self.coefficients().to_dict(),
            },
        }

    def _draw(self, rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
        """The numbers, and the factors' indices."""
        surcharge = np.where(rng.random(rows) < 0.57, 0, rng.gamma(1.5, 15, rows))
        numbers = {
            "age": 18 + 73 * rng.beta(2, 3.2, rows),
            "car_age": 31 * rng.beta(1.1, 3.5, rows),
            "bonus": (50 + surcharge).clip(max=150),
            "power": 4 + rng.binomial(11, rng.beta(1.5, 5, rows)),
            "density": rng.choice(self.town_densities, rows),
        }
        columns = {name: values.astype(np.int64) for name, values in numbers.items()}
        return columns | {name: f.draw(rng, rows) for name, f in self.factors.items()}

    def _log_rate(self, x: dict[str, np.ndarray]) -> np.ndarray:
        curves = sum(curve(x[name]) for name, curve in self.CURVES.items())
        effects = sum(f.effects[x[name]] for name, f in self.factors.items())
        return curves + effects + self.POWER_SLOPE * x["power"]

    def _block(self, rng: np.random.Generator, start: int, rows: int) -> pa.Table:
        x = self._draw(rng, rows)
        hundredths = np.where(rng.random(rows) < 0.3, 100, rng.integers(1, 101, rows))
        exposure = hundredths / 100
        claims = rng.poisson(self.base * exposure * np.exp(self._log_rate(x)))
        latent = rng.logistic(size=rows)
        latent += sum(slope * x[name] for name, slope in self.GRADE_SLOPES.items())
        latent += sum(
            self.factors[n].effects[x[n]] for n in ("fuel", "brand", "region")
        )
        grade = 1 + np.searchsorted(self.GRADE_THRESHOLDS, latent)
        text = {name: f.levels.take(x[name]) for name, f in self.factors.items()}
        return pa.table(
            {"claims": claims, **x, **text, "exposure": exposure, "grade": grade}
        )


class Experiment(TrueModel):
    """An A/B test: a 0/1 outcome, and five predictors that make 25,200 cells."""

    TENURE_SLOPE = 0.04

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        rng = np.random.default_rng([workload.seed, 0])
        devices = ["android", "desktop", "ios", "tablet"]
        days = ["Fri", "Mon", "Sat", "Sun", "Thu", "Tue", "Wed"]
        self.factors = {
            "arm": _Factor(rng, ["control", "variant_a", "variant_b"], 0.03, 0),
            "country": _Factor(rng, labels("C", 30), workload.effect, 1),
            "device": _Factor(rng, devices, workload.effect, 1),
            "day": _Factor(rng, days, 0.05, 0),
        }
        self.intercept = special.logit(workload.mean) - 4.5 * self.TENURE_SLOPE

    def coefficients(self) -> pd.Series:
        truth = {"Intercept": self.intercept, "tenure": self.TENURE_SLOPE}
        for name, factor in self.factors.items():
            truth |= factor.contrasts(name)
        return pd.Series(truth)

    def _block(self, rng: np.random.Generator, start: int, rows: int) -> pa.Table:
        columns: dict[str, Any] = {"tenure": rng.integers(10, size=rows)}
        eta = self.intercept + self.TENURE_SLOPE * columns["tenure"]
        for name, factor in self.factors.items():
            index = factor.draw(rng, rows)
            eta += factor.effects[index]
            columns[name] = factor.levels.take(index)
        y = (rng.random(rows) < special.expit(eta)).astype(np.int8)
        return pa.table({"y": y} | columns)


class Movers(TrueModel):
    """Wages of workers over ten years, in firms on a ring that few movers connect.

    There is a firm for each 20 workers. Both predictors are correlated with the effects,
    so the slopes come out right only if those are absorbed. Under the Poisson family, the
    response is a count.
    """

    YEARS, FIRST_YEAR, ROWS_PER_FIRM = 10, 2010, 200
    MOVING_SHARE, FAR_SHARE, NEAR_FIRMS = 0.03, 0.01, 100
    SLOPES = (0.5, -0.25)

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        rng = np.random.default_rng([workload.seed, 0])
        self.year_effects = np.cumsum(rng.normal(0.02, 0.03, self.YEARS))
        firms = max(workload.rows // self.ROWS_PER_FIRM, 2)
        self.firm_effects = rng.normal(0, workload.effect, firms)

    def coefficients(self) -> pd.Series:
        return pd.Series(self.SLOPES, self.workload.numbers)

    def _careers(self, rng: np.random.Generator, workers: int) -> np.ndarray:
        """Each worker's firm in each year."""
        firms, shape = len(self.firm_effects), (workers, self.YEARS)
        near = rng.integers(1, self.NEAR_FIRMS // 2 + 1, shape)
        near *= rng.choice([-1, 1], shape)
        far = rng.integers(firms, size=shape)
        steps = np.where(rng.random(shape) < self.FAR_SHARE, far, near)
        steps[rng.random(shape) >= self.MOVING_SHARE] = 0
        steps[:, 0] = far[:, 0]
        return np.cumsum(steps, axis=1) % firms

    def _block(self, rng: np.random.Generator, start: int, rows: int) -> pa.Table:
        workers = -(-rows // self.YEARS)  # a block starts with a worker's first year
        worker, year = np.divmod(np.arange(rows), self.YEARS)
        firm = self._careers(rng, workers).ravel()[:rows]
        ability, premium = rng.normal(size=workers)[worker], self.firm_effects[firm]
        x0 = rng.normal(0.5 * ability + 0.1 * year)
        x1 = rng.normal(premium + 0.3 * x0)
        mean = ability + premium + self.year_effects[year]
        mean = mean + self.SLOPES[0] * x0 + self.SLOPES[1] * x1
        is_count = self.workload.family == "poisson"
        return pa.table(
            {
                "y": rng.poisson(np.exp(mean)) if is_count else rng.normal(mean),
                "x0": x0,
                "x1": x1,
                "worker": start // self.YEARS + worker,
                "firm": firm,
                "year": self.FIRST_YEAR + year,
            }
        )
