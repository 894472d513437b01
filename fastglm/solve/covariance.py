"""Covariances of the estimates: classical, robust and clustered."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.errors import ArgumentError, DataError
from fastglm.families import Family
from fastglm.passes.derivatives import assembled
from fastglm.passes.meat import Scores, cluster_meats
from fastglm.passes.objective import Objective, Point
from fastglm.passes.predictor import Predictor
from fastglm.passes.structure import Nesting
from fastglm.passes.sweep import Job, Sweeper, ask
from fastglm.solve.cholesky import factorise
from fastglm.solve.conjugate import Preconditioner, Progress, conjugate_gradients
from fastglm.solve.rank import SPARSE_ALIAS

KINDS = ("classical", "HC0", "HC1")
FEW_CLUSTERS = 30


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


class Sizes(NamedTuple):
    """The counts that scale a covariance."""

    rows: int
    nobs: float
    df_resid: float
    dispersion: float


def absorbed_places(
    design: Design, family: Family, present: np.ndarray, aliased: np.ndarray
) -> np.ndarray:
    """The places of the constant, slopes not `aliased` and effects `present`."""
    slopes = design.columns.indices[~np.isin(design.columns.indices, aliased)]
    levels = np.concatenate([np.r_[effect.span] for effect in design.absorbed])
    return Objective.indices(
        family, design.width, np.r_[0, slopes, levels[present[levels]]]
    )


def partial_out(
    design: Design, objective: Objective, point: Point, least: float = 1.0
) -> Job[tuple[Bread, dict[int, np.ndarray]]]:
    """The slopes' bread beside absorbed effects, from a point that has its outline.

    Also returns a direction that changes no row for each aliased slope, by that slope's
    index among the free parameters.
    """
    free, indices = objective.free, design.columns.indices
    slopes = np.flatnonzero(np.isin(free, indices))
    effects = np.ones(len(free))
    effects[slopes] = 0
    mixes = np.zeros((len(slopes), len(free)))
    mixes[np.arange(len(slopes)), slopes] = 1

    def times(directions: np.ndarray) -> Job[np.ndarray]:
        return objective.times(point.b, directions, "expected")

    if (free[slopes] < design.leading).all() and not objective.family.auxiliary:
        images = point.sums["expected"].border()[np.ix_(free, free[slopes])].T.copy()
    else:
        images = yield from times(mixes)
    own = images[np.arange(len(slopes)), slopes]

    def done(progress: Progress) -> np.ndarray:
        left = own - progress.energy
        return (progress.error <= 1e-9 * left) | (left <= 0.1 * SPARSE_ALIAS * own)

    inverse = Preconditioner(design, objective, point, 0 * effects, effects)
    found = yield from conjugate_gradients(times, inverse, images, done, least)
    mixes -= found.x
    information = mixes @ (images - found.image).T
    information = (information + information.T) / 2
    left = np.maximum(information.diagonal(), 0)
    factor = factorise(information, SPARSE_ALIAS * own + 1e-8 * left)
    kept = np.ix_(factor.kept, factor.kept)
    projection = objective.spread(mixes[factor.kept])
    null = {
        slopes[j]: factor.remainder(j) @ mixes for j in np.flatnonzero(~factor.kept)
    }
    return Bread(free[slopes[factor.kept]], factor.inverse()[kept], projection), null


def covariance(
    sweeper: Sweeper,
    predictor: Predictor,
    bread: Bread,
    kind: str,
    sizes: Sizes,
    sample: Rows,
) -> Covariance:
    """The covariance of this kind, clustered if the design reads cluster keys."""
    family, keys = predictor.family, sweeper.design.layout.inputs.clusters
    df = sizes.df_resid if family.estimates_dispersion else math.inf
    if kind == "classical" and not keys:
        return Covariance(kind, {}, bread.indices, bread.inverse * sizes.dispersion, df)
    scores, indices, auxiliary = (
        Scores(predictor, bread.projection),
        bread.indices,
        family.auxiliary,
    )
    if bread.projection is not None:
        indices, auxiliary = 1 + np.arange(len(indices)), 0
    counts: dict[str, int] = {}
    if keys:
        kind = "HC0" if kind == "classical" else kind
        meat, counts = _clustered(sweeper, scores, kind, sizes, sample)
        df = min(counts.values()) - 1
    else:
        meat = assembled(sweeper.run(ask(scores)), "meat", family.predictors, auxiliary)
        if kind == "HC1":
            meat *= _ratio(sizes.nobs, sizes.nobs - _rank(family, sizes))
    matrix = bread.inverse @ meat[np.ix_(indices, indices)] @ bread.inverse
    matrix = (matrix + matrix.T) / 2
    return Covariance(kind, counts, bread.indices, matrix, df, _doubts(counts, matrix))


def _rank(family: Family, sizes: Sizes) -> float:
    """The coefficients. A row gives one degree of freedom for each predictor."""
    return sizes.nobs * family.predictors - sizes.df_resid


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else math.nan


def _clustered(
    sweeper: Sweeper, scores: Scores, kind: str, sizes: Sizes, sample: Rows
) -> tuple[np.ndarray, dict[str, int]]:
    """Inclusion and exclusion over the keys, with sandwich's factors or fixest's."""
    keys = sweeper.design.layout.inputs.clusters
    ways = cluster_meats(sweeper, scores, sample, sizes.rows)
    counts = {key.name: way.clusters for key, way in zip(keys, ways)}
    for name, count in counts.items():
        if count < 2:
            raise DataError(
                f"{name} has one value, and clustered errors need at least two."
            )
    total = np.zeros_like(ways[0].meat)
    for way in ways:
        count = way.clusters if kind == "HC0" else min(counts.values())
        total += way.meat * (-1) ** (len(way.keys) + 1) * count / (count - 1)
    if kind == "HC1":
        total *= _ratio(
            sizes.nobs - 1, sizes.nobs - _parameters(sweeper, scores, sizes)
        )
    return total, counts


def _parameters(sweeper: Sweeper, scores: Scores, sizes: Sizes) -> float:
    """As fixest counts them: an effect nested in a cluster key costs nothing."""
    if scores.projection is None:
        return _rank(scores.predictor.family, sizes)
    design, sums = sweeper.design, sweeper.run(ask(Nesting()))
    count = 1 + len(scores.projection)
    for effect in design.absorbed:
        keys = range(len(design.layout.inputs.clusters))
        ranges = [sums[f"max {effect.start} {at}"] for at in keys]
        seen = ranges[0].any(axis=0)
        if not any((top == ~bottom)[seen].all() for top, bottom in ranges):
            count += int(seen.sum()) - 1
    return count


def _doubts(counts: dict[str, int], matrix: np.ndarray) -> tuple[str, ...]:
    notes = [
        f"{name} has only {count} clusters. With fewer than {FEW_CLUSTERS}, clustered "
        "standard errors tend to be too small."
        for name, count in counts.items()
        if count < FEW_CLUSTERS
    ]
    if len(counts) > 1 and len(matrix) and np.isfinite(matrix).all():
        scale = np.sqrt(np.abs(matrix.diagonal())) + 1e-300
        if np.linalg.eigvalsh(matrix / scale / scale[:, None])[0] < -1e-8:
            notes.append(
                "The multi-way clustered covariance is not positive semi-definite, so "
                "some variances may be negative, and their standard errors NaN. "
                "Cluster by fewer keys."
            )
    return tuple(notes)
