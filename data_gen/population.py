"""A workload's true model, and rows drawn from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from data_gen.responses import DRAWS, LINKS, MEANS, draw_class, draw_shares
from data_gen.workloads import Workload

BLOCK_ROWS = 62_500  # each block has its own seed, so the layout changes no row
CORRELATION = 0.7
COMMON_IDS = 100  # the values of `id` that repeat
FAMILIES = (*DRAWS, "multinomial", "dirichlet")
DTYPES = ("float64", "float32", "int32")


def labels(prefix: str, count: int) -> list[str]:
    """Name `count` values so that text order is numeric order."""
    return [f"{prefix}{i:0{len(str(count - 1))}d}" for i in range(count)]


class TrueModel(ABC):
    """The coefficients that a workload's seed gives, and rows drawn from them."""

    workload: Workload

    @abstractmethod
    def coefficients(self) -> pd.Series | pd.DataFrame:
        """The truth, named and coded as an unpenalised fastglm fit reports it."""

    def other_truths(self) -> dict[str, Any]:
        """What else is known of the rows, such as curves."""
        return {}

    def block(self, index: int) -> pa.Table:
        """Return the block of `BLOCK_ROWS` rows with this index; the last is shorter."""
        start = index * BLOCK_ROWS
        rng = np.random.default_rng([self.workload.seed, 1, index])
        return self._block(rng, start, min(BLOCK_ROWS, self.workload.rows - start))

    def blocks(self) -> Iterator[pa.Table]:
        """Yield all the rows, a block at a time."""
        return map(self.block, range(-(-self.workload.rows // BLOCK_ROWS)))

    @abstractmethod
    def _block(self, rng: np.random.Generator, start: int, rows: int) -> pa.Table:
        """Draw `rows` rows, of which the first is number `start` of the lake."""


class Population(TrueModel):
    """Random numbers and factors, with a response of any family.

    Number `j` is `scale[j] * (centre[j] + z[j])`, where `z` is standard normal and
    correlated along `j`. Coefficient arrays have a column for each linear predictor.

    Examples
    --------
    >>> population = Population(Workload("tiny", rows=5, numeric=1, levels=(2,)))
    >>> list(population.coefficients().index)
    ['Intercept', 'x0', 'f0[T.L1]']
    >>> next(population.blocks()).shape
    (5, 3)
    """

    def __init__(self, workload: Workload) -> None:
        _check(workload)
        self.workload = workload
        rng = np.random.default_rng([workload.seed, 0])
        count, classes = workload.numeric, workload.classes
        self.scale = rng.permutation(np.geomspace(0.1, 100, count))
        if workload.dtype == "int32":
            self.scale *= 100  # rounding must leave the smallest some spread
        self.centre = rng.uniform(1, 3, count) * rng.choice([-1, 1], count)
        slopes = rng.normal(size=(count, classes))
        if count:
            lags = np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
            variance = (slopes * (CORRELATION**lags @ slopes)).sum(axis=0)
            slopes *= workload.signal / np.sqrt(variance)
        self.slopes = slopes / self.scale[:, None]
        self.effects = [
            rng.normal(0, workload.effect, (n, classes)) for n in workload.levels
        ]
        harmonic = [np.cumsum(1 / np.arange(1, n + 1)) for n in workload.levels]
        self.cumulative_shares = [sums / sums[-1] for sums in harmonic]
        self.levels = [pa.array(labels("L", n)) for n in workload.levels]
        self.groups = pa.array(labels("G", workload.groups), pa.string())
        self.intercept = self._calibrated_intercept(rng)

    def coefficients(self) -> pd.Series | pd.DataFrame:
        workload = self.workload
        names, rows = workload.numbers, [self.slopes]
        if not workload.absorbed:
            names = ["Intercept", *names]
            rows.insert(0, self.intercept + sum(e[0] for e in self.effects))
            for name, levels, e in zip(workload.factors, self.levels, self.effects):
                names += [f"{name}[T.{level}]" for level in levels.to_pylist()[1:]]
                rows.append(e[1:] - e[0])
        truth = np.vstack(rows)
        if workload.family == "multinomial":
            classes = labels("c", workload.classes)
            return pd.DataFrame(truth[:, 1:] - truth[:, :1], names, classes[1:])
        if workload.family == "dirichlet":
            return pd.DataFrame(truth, names, workload.responses)
        return pd.Series(truth[:, 0], names)

    def _calibrated_intercept(self, rng: np.random.Generator) -> np.ndarray:
        """Find the intercept that gives the workload's mean response."""
        workload = self.workload
        eta = self._eta(*self._predictors(rng, 20_000))
        middle = eta.mean(axis=0)
        if workload.classes > 1:
            return rng.normal(1, 0.3, workload.classes) - middle
        link, mean = LINKS[workload.link_name], MEANS[workload.link_name]
        intercept = link(workload.mean) - middle
        for _ in range(20):
            intercept += link(workload.mean) - link(mean(intercept + eta).mean())
        return intercept

    def _predictors(
        self, rng: np.random.Generator, rows: int
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        workload = self.workload
        x = rng.standard_normal((workload.numeric, rows))
        for j in range(1, len(x)):
            x[j] = CORRELATION * x[j - 1] + np.sqrt(1 - CORRELATION**2) * x[j]
        x += self.centre[:, None]
        x *= self.scale[:, None]
        if workload.dtype == "int32":
            x = np.rint(x)
        codes = [np.searchsorted(s, rng.random(rows)) for s in self.cumulative_shares]
        if workload.nested:
            for j in (-2, -3):
                codes[j] = codes[j + 1] % workload.levels[j]
        return x.astype(workload.dtype, copy=False), codes

    def _eta(self, x: np.ndarray, codes: list[np.ndarray]) -> np.ndarray:
        return x.T @ self.slopes + sum(e[c] for e, c in zip(self.effects, codes))

    def _block(self, rng: np.random.Generator, start: int, rows: int) -> pa.Table:
        workload = self.workload
        x, codes = self._predictors(rng, rows)
        eta = self.intercept + self._eta(x, codes)
        extras = {}
        if workload.exposure:
            extras["exposure"] = rng.uniform(0.1, 1, rows)
            eta += np.log(extras["exposure"])[:, None]
        columns = dict(zip(workload.responses, self._responses(rng, eta)))

        def nulls() -> np.ndarray | None:
            return rng.random(rows) < workload.nulls if workload.nulls else None

        for name, values in zip(workload.numbers, x):
            columns[name] = pa.array(values, mask=nulls())
        for name, levels, code in zip(workload.factors, self.levels, codes):
            columns[name] = levels.take(pa.array(code, mask=nulls()))
        if workload.weights:
            extras["w"] = rng.uniform(0.5, 1.5, rows)
        if workload.clusters:
            columns["policy_id"] = rng.integers(workload.clusters, size=rows)
        if workload.groups:
            columns["group"] = self.groups.take(
                rng.integers(workload.groups, size=rows)
            )
        if workload.rare_ids:
            common = rng.integers(COMMON_IDS, size=rows)
            unique = COMMON_IDS + start + np.arange(rows)
            ids = np.where(rng.random(rows) < workload.rare_ids, unique, common)
            columns["id"] = pa.array(ids).cast(pa.string())
        if workload.note_bytes:
            filler = ("no claim " * workload.note_bytes)[: workload.note_bytes]
            columns["note"] = pa.array(f"{start + at} {filler}" for at in range(rows))
        return pa.table(columns | extras)

    def _responses(self, rng: np.random.Generator, eta: np.ndarray) -> list:
        workload = self.workload
        if workload.family == "multinomial":
            return [pa.array(labels("c", workload.classes)).take(draw_class(rng, eta))]
        if workload.family == "dirichlet":
            return list(draw_shares(rng, eta).T)
        return [DRAWS[workload.family](rng, MEANS[workload.link_name](eta[:, 0]))]


def _check(workload: Workload) -> None:
    for name, value, known in (
        ("family", workload.family, FAMILIES),
        ("link", workload.link_name, tuple(LINKS)),
        ("dtype", workload.dtype, DTYPES),
    ):
        if value not in known:
            raise ValueError(f"unknown {name} {value!r}: use one of {', '.join(known)}")
    if (workload.classes > 1) == (workload.family in DRAWS):
        raise ValueError(
            f"{workload.name} has {workload.classes} linear predictor(s), which does "
            f"not suit the {workload.family} family: start from another workload"
        )
    if workload.nested and len(workload.levels) < 3:
        raise ValueError(f"nesting takes three factors, which {workload.name} lacks")
