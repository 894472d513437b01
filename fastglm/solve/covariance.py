"""Covariances of the estimates: classical, robust and clustered."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastglm.design.rows import Rows
from fastglm.errors import ArgumentError, DataError
from fastglm.families import Family
from fastglm.passes.components import unnested_effects
from fastglm.passes.cross_products import cut_down, submatrix
from fastglm.passes.derivatives import assembled
from fastglm.passes.meat import Scores, cluster_meats
from fastglm.passes.objective import Objective
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sweeper, ask
from fastglm.solve.cholesky import Cholesky
from fastglm.solve.information import Information, information
from fastglm.solve.newton import Solution

KINDS = ("classical", "HC0", "HC1")
FEW_CLUSTERS = 30
# A negative eigenvalue of a correlation matrix is rounding down to minus this.
_ROUNDING = 1e-8


def check_kind(kind: object) -> str:
    """The name of a covariance, in its usual letter case."""
    for known in KINDS:
        if str(kind).lower() == known.lower():
            return known
    raise ArgumentError(
        f"cov={kind!r} is not available. Use 'classical', 'HC0' or 'HC1', and cluster= "
        "for clustered errors."
    )


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of the working parameters at `indices`.

    `clusters` counts those of each key, and `df` is that of Student's t, or infinite.
    """

    kind: str
    clusters: dict[str, int]
    indices: np.ndarray
    matrix: np.ndarray
    df: float
    warnings: tuple[str, ...] = ()


class Bread(NamedTuple):
    """The inverse information of the parameters at `indices`.

    With absorbed effects, each row of `projection` mixes the columns into what the
    effects leave of one slope's column.
    """

    indices: np.ndarray
    inverse: np.ndarray
    projection: np.ndarray | None = None

    @classmethod
    def of(cls, information: Information, factor: Cholesky) -> "Bread":
        """The bread of an information matrix, given its factorisation."""
        return cls(information.indices, factor.inverse(), information.projection)


class SampleSizes(NamedTuple):
    """The counts that scale a covariance. `active` counts the constraints that hold."""

    rows: int
    nobs: float
    df_resid: float
    dispersion: float
    active: int = 0


def information_at(
    objective: Objective,
    b: np.ndarray,
    indices: np.ndarray,
    effects: np.ndarray,
    solution: Solution | None = None,
) -> Job[Information]:
    """The information on these parameters at `b`, with the `effects` eliminated.

    The `solution` of a search saves the passes whose sums its last point holds.
    """
    kind, border, least = objective.family.information, None, 1.0
    if solution:
        point = solution.point
        if point.has_hessian and not len(effects):
            matrix = getattr(point, kind)
            if not np.array_equal(indices, objective.free):
                positions = objective.spread(np.arange(len(objective.free)))
                matrix = submatrix(matrix, positions[indices].astype(int))
            return Information.of(indices, matrix, point.sums["total curvature"])
        if "expected" in point.sums:
            b, border, least = point.b, point.sums, solution.step.least_eigenvalue
    products = objective.hessian(b, kind)
    return (yield from information(products, indices, effects, border, least))


def covariance(
    sweeper: Sweeper,
    predictor: Predictor,
    bread: Bread,
    kind: str,
    sizes: SampleSizes,
    sample: Rows,
) -> Covariance:
    """The covariance of this kind, clustered if the design reads cluster keys."""
    family, keys = predictor.family, sweeper.design.layout.inputs.clusters
    df = sizes.df_resid if family.estimates_dispersion else math.inf
    if kind == "classical" and not keys:
        return Covariance(kind, {}, bread.indices, bread.inverse * sizes.dispersion, df)
    kind, indices = "HC0" if kind == "classical" else kind, bread.indices
    scores = Scores(predictor, bread.projection)
    meat, counts = robust_meat(sweeper, scores, kind, sizes.rows, sample)
    if bread.projection is not None:
        indices = 1 + np.arange(len(indices))
    if keys:
        df = min(counts.values()) - 1
    if kind == "HC1":
        parameters = _rank(family, sizes)
        if keys and bread.projection is not None:
            parameters = len(indices) + absorbed_parameters(sweeper) - sizes.active
        meat *= hc1_factor(sizes.nobs, parameters, bool(keys))
    matrix = _sandwich(bread.inverse, cut_down(meat, indices))
    return Covariance(
        kind, counts, bread.indices, matrix, df, cluster_warnings(counts, matrix)
    )


def _sandwich(inverse: np.ndarray, meat: np.ndarray) -> np.ndarray:
    """`inverse @ meat @ inverse`, exactly symmetric. It takes the place of the meat."""
    half = inverse @ meat
    np.matmul(half, inverse, out=meat)
    np.copyto(half, meat.T)
    meat += half
    meat /= 2
    return meat


def _rank(family: Family, sizes: SampleSizes) -> float:
    """The coefficients. A row gives one degree of freedom for each predictor."""
    return sizes.nobs * family.predictors - sizes.df_resid


def hc1_factor(nobs: float, parameters: float, clustered: bool) -> float:
    """The correction for the parameters that were estimated."""
    if nobs <= parameters:
        return math.nan
    return (nobs - 1 if clustered else nobs) / (nobs - parameters)


def robust_meat(
    sweeper: Sweeper, scores: Scores, kind: str, rows: int, sample: Rows
) -> tuple[np.ndarray, dict[str, int]]:
    """The meat before any `hc1_factor`, and the clusters of each key.

    Several keys combine by inclusion and exclusion, with sandwich's factors or fixest's.
    """
    keys, family = sweeper.design.layout.inputs.clusters, scores.predictor.family
    if not keys:
        auxiliary = family.auxiliary if scores.projection is None else 0
        sums = sweeper.run(ask(scores))
        return assembled(sums, "meat", family.predictors, auxiliary), {}
    ways = cluster_meats(sweeper, scores, sample, rows)
    counts = {key.name: way.clusters for key, way in zip(keys, ways)}
    for name, count in counts.items():
        if count < 2:
            raise DataError(
                f"{name} has one value, and clustered errors need at least two."
            )
    total = np.zeros_like(ways[0].meat)
    for way in ways:
        count = way.clusters if kind == "HC0" else min(counts.values())
        total += way.meat * ((-1) ** (len(way.keys) + 1) * count / (count - 1))
    return total, counts


def absorbed_parameters(sweeper: Sweeper) -> int:
    """What absorbed effects cost in a clustered covariance; see `unnested_effects`."""
    return sweeper.run(unnested_effects(sweeper.design))


def cluster_warnings(counts: dict[str, int], matrix: np.ndarray) -> tuple[str, ...]:
    """Warnings of few clusters, and of a covariance that is not one."""
    notes = [
        f"{name} has only {count} clusters. With fewer than {FEW_CLUSTERS}, clustered "
        "standard errors tend to be too small."
        for name, count in counts.items()
        if count < FEW_CLUSTERS
    ]
    if len(counts) > 1 and len(matrix) and np.isfinite(matrix).all():
        scale = np.sqrt(np.abs(matrix.diagonal())) + 1e-300
        if np.linalg.eigvalsh(matrix / scale / scale[:, None])[0] < -_ROUNDING:
            notes.append(
                "The multi-way clustered covariance is not positive semi-definite, so "
                "some variances may be negative, and their standard errors NaN. "
                "Cluster by fewer keys."
            )
    return tuple(notes)
