"""Where Newton's method starts: from an earlier model, or from the response alone."""

import math
from dataclasses import dataclass

import numpy as np

from fastglm.design.matrix import Design
from fastglm.kernels.block import add_transposed
from fastglm.model.state import State
from fastglm.passes.columns import ColumnBounds
from fastglm.passes.derivatives import add_curvature, weighted
from fastglm.passes.objective import Objective
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, Sums, View, ask, together
from fastglm.solve.cholesky import factorise

# Starts by least squares form a matrix of the block's columns, up to this many.
_MOST_REGRESSED = 2_000
# Positive responses whose mean is this many times their geometric mean are so skewed
# that a constant start is far too high for most of them.
_SKEWED = 3


@dataclass(frozen=True)
class Start:
    """Coefficients of a block's plain columns, and the auxiliary parameters if known.

    A `trusted` start comes from these very rows, so it is better than the pilot's fit.
    Given a `hessian` of the free parameters from near the optimum, and the columns'
    `bounds`, a penalised fit needs only gradients.
    """

    plain: np.ndarray
    auxiliary: np.ndarray | None = None
    trusted: bool = False
    hessian: np.ndarray | None = None
    bounds: ColumnBounds | None = None

    @classmethod
    def at(cls, predictor: Predictor) -> "Start":
        """The trusted start that resumes a fit of these rows."""
        plain = predictor.basis.to_plain(np.nan_to_num(predictor.coefficients))
        return cls(plain, predictor.auxiliary, trusted=True)

    def parameters(self, objective: Objective, default: np.ndarray) -> np.ndarray:
        """The free parameters, with those that are not known from `default`."""
        auxiliary, plain = objective.predictor(default).auxiliary, self.plain
        if self.auxiliary is not None and len(self.auxiliary) == len(auxiliary):
            auxiliary = self.auxiliary
        if objective.family.symmetric:  # the first class may be a column's reference
            plain = plain - plain[0] * ~np.isin(
                np.arange(objective.width), objective.free
            )
        return objective.parameters(objective.basis.to_working(plain), auxiliary)


def matched(earlier: State, design: Design, predictors: int) -> Start | None:
    """An earlier model's coefficients, under the same names and for the same levels."""
    if earlier.predictor.family.predictors != predictors:
        return None
    old, plain = earlier.design, np.zeros((predictors, design.width))
    indices = dict(zip(old.columns.names, old.columns.indices))
    for name, index in zip(design.columns.names, design.columns.indices):
        if name in indices:
            plain[:, index] = earlier.plain[:, indices[name]]
    plain[:, 0] = earlier.plain[:, 0] * design.constant
    effects = {old.effect_name(effect): effect for effect in old.absorbed}
    for effect in design.absorbed:
        factor = design.factors[effect.factors[0]]
        if before := effects.get(design.effect_name(effect)):
            codes = old.factors[before.factors[0]].codes(factor.labels)
            known = earlier.plain[:, before.span][:, codes]
            plain[:, effect.span] = np.where(codes >= 0, known, 0)
    return Start(np.nan_to_num(plain), earlier.predictor.auxiliary)


class _ResponseSums:
    """The weighted moments of the response and of the offset."""

    def add(self, sums: Sums, view: View) -> None:
        y, weight = view.y, weighted(np.ones(view.y.shape[1]), view.weight)
        sums.add("weight", weight.sum())
        sums.add("y", y @ weight)
        sums.add("squares", (y * y) @ weight)
        if view.family.link == "log":
            positive = y[0] > 0
            sums.add("positive", weight @ positive)
            sums.add("logs", np.log(y[0, positive]) @ weight[positive])
        if view.offset is not None:
            sums.add("offset", view.offset @ weight)
            sums.add("max offset", np.array([view.offset.max(), -view.offset.min()]))
            with np.errstate(over="ignore"):
                sums.add("exposure", np.exp(view.offset) @ weight)


def _moments(sums: Sums) -> tuple[np.ndarray, np.ndarray]:
    mean = sums["y"] / sums["weight"]
    return mean, np.maximum(sums["squares"] / sums["weight"] - mean**2, 0)


def response_moments() -> Job[tuple[np.ndarray, np.ndarray]]:
    """The weighted mean and variance of each column of the response."""
    return _moments((yield from ask(_ResponseSums())))


@dataclass(frozen=True, eq=False)
class _Regression:
    """The normal equations for a start by least squares on the link's scale.

    The target is the link of the `mean` response, or with `rowwise` of each row's own,
    moved off the edge of its range. With `reweighted` it is R's start: rows then count
    by their curvature there.
    """

    objective: Objective
    mean: np.ndarray
    eta: np.ndarray
    rowwise: bool = False
    reweighted: bool = False

    def add(self, sums: Sums, view: View) -> None:
        family = self.objective.family
        block = view.block(self.objective.basis, self.objective.width)
        weights = weighted(np.ones((1, block.rows)), view.weight)
        target = self.eta[:, None] * np.ones(block.rows)
        if self.rowwise:
            (low, high), halfway = family.bounds, (view.y + self.mean) / 2
            inside = np.where(view.y < high, view.y, halfway)
            inside = np.where(view.y > low, inside, np.minimum(halfway, low + 0.5))
            with np.errstate(all="ignore"):
                own = family.function.forward(inside)
            target = np.where(np.isfinite(own), own, target)
        if self.reweighted:
            terms = family.terms(view.y, target, np.zeros(family.auxiliary))
            weights = np.nan_to_num(weights * terms.expected()[:1], posinf=0)
        if view.offset is not None:
            target = target - view.offset
        add_curvature(sums, "squares", block, weights, 1)
        out = sums.zeros("target", (len(target), block.width))
        add_transposed(block, target * weights, out)


def cold_starts(objective: Objective, every: bool = False) -> Job[list[np.ndarray]]:
    """Starts that need no earlier fit, the best first.

    A constant is enough unless some means may be invalid there, or the response is very
    skewed. Otherwise, or with `every`, starts by least squares compete with it.
    """
    family, design, k = objective.family, objective.design, objective.family.predictors
    sums = yield from ask(_ResponseSums())
    mean, variance = _moments(sums)
    eta, auxiliary = np.split(family.start(mean, variance), [k])

    def start(coefficients: np.ndarray) -> np.ndarray:
        return Start(coefficients, auxiliary).parameters(
            objective, 0.0 * objective.free
        )

    starts, coefficients = [], np.zeros((k, objective.width))
    if design.constant:
        for shift in _offset_shifts(sums, family.link):
            coefficients[:, 0] = eta - shift
            starts.append(start(coefficients))
    may_be_invalid = not family.quadratic and (
        family.function.ends[0] is None
        or (family.link == "log" and family.bounds[1] < math.inf)
    )
    wanted = (
        every or not starts or _skewed(sums) or (may_be_invalid and "offset" in sums)
    )
    if wanted and objective.width <= _MOST_REGRESSED and len(objective.free):
        queries = [] if starts else [_Regression(objective, mean, eta)]
        if len(mean) == 1:
            queries += [
                _Regression(objective, mean, eta, True, r) for r in (False, True)
            ]
        own = objective.free[objective.free < coefficients.size]
        columns = np.unique(own % objective.width)
        for found in (yield from together(*map(ask, queries))):
            factor = factorise(found["squares"].matrix()[np.ix_(columns, columns)])
            working = np.zeros(coefficients.shape)
            working[:, columns] = factor.solve(found["target"][:, columns])
            starts.append(start(objective.basis.to_plain(working)))
        points = yield from together(*map(objective.at, starts))
        points.sort(key=lambda point: point.loss if point.valid else math.inf)
        starts = [point.b for point in points]
    return starts if design.constant else [*starts, start(0 * coefficients)]


def _offset_shifts(sums: Sums, link: str) -> list[float]:
    """What to take from a constant start for the offset: its typical value, and its ends."""
    if "offset" not in sums:
        return [0.0]
    typical = sums["offset"] / sums["weight"]
    if link == "log" and 0 < sums["exposure"] < math.inf:
        typical = math.log(sums["exposure"] / sums["weight"])
    return [typical, -sums["max offset"][1], sums["max offset"][0]]


def _skewed(sums: Sums) -> bool:
    if not sums.get("positive") or sums["y"][0] <= 0:
        return False
    log_mean = math.log(sums["y"][0] / sums["positive"])
    return log_mean - sums["logs"] / sums["positive"] > math.log(_SKEWED)
