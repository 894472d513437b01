"""Where Newton's method starts: from a constant, an earlier model, or the pilot's fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.errors import ConvergenceError
from fastglm.fitting.frame import ModelFrame
from fastglm.kernels.block import add_transposed
from fastglm.model.state import State
from fastglm.passes.derivatives import add_curvature, weighted
from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Sums, Sweeper, View, ask
from fastglm.solve.cholesky import factorise
from fastglm.solve.direct import Direct
from fastglm.solve.newton import Solution, Tolerance, newton
from fastglm.solve.regulariser import NO_PENALTY, Regulariser
from fastglm.solve.surrogate import Shifted

# The pilot's optimum is far from the true one, so it need not be found exactly.
ROUGH = Tolerance(math.inf, 0.3)
# The share of its first curvature that is added to the pilot's loss, which keeps the
# optimum finite where only the pilot is separated.
STIFFENING = 1e-4
_MOST_PROJECTED = 2_000


@dataclass(frozen=True)
class Guess:
    """Coefficients of a block's plain columns, and the global parameters if known.

    A `trusted` guess comes from these very rows, so it is better than the pilot's fit.
    """

    plain: np.ndarray
    auxiliary: np.ndarray | None = None
    trusted: bool = False

    @classmethod
    def of(cls, objective: Objective, b: np.ndarray) -> "Guess":
        """The trusted guess that resumes a fit of these rows from `b`."""
        predictor = objective.predictor(b)
        plain = objective.basis.to_plain(predictor.coefficients)
        return cls(plain, predictor.auxiliary, trusted=True)

    def start(self, objective: Objective, default: np.ndarray) -> np.ndarray:
        """The free parameters, with those that are not known from `default`."""
        auxiliary = objective.predictor(default).auxiliary
        if self.auxiliary is not None and len(self.auxiliary) == len(auxiliary):
            auxiliary = self.auxiliary
        return objective.parameters(objective.basis.to_working(self.plain), auxiliary)


def matched(earlier: State, design: Design, predictors: int) -> Guess | None:
    """An earlier model's coefficients, under the same names and for the same levels."""
    if earlier.predictor.family.predictors != predictors:
        return None
    old, plain = earlier.design, np.zeros((predictors, design.width))
    indices = dict(zip(old.columns.names, old.columns.indices))
    for name, place in zip(design.columns.names, design.columns.indices):
        if name in indices:
            plain[:, place] = earlier.plain[:, indices[name]]
    plain[:, 0] = earlier.plain[:, 0] * design.constant
    effects = {old.factors[p.factors[0]].variable.name: p for p in old.absorbed}
    for effect in design.absorbed:
        factor = design.factors[effect.factors[0]]
        if before := effects.get(factor.variable.name):
            codes = old.factors[before.factors[0]].codes(factor.labels)
            plain[:, effect.span] = earlier.plain[:, before.span][:, codes] * (
                codes >= 0
            )
    return Guess(np.nan_to_num(plain), earlier.predictor.auxiliary)


@dataclass(frozen=True, eq=False)
class _Projection:
    """The normal equations for `target` of each view, less its offset."""

    basis: Basis
    width: int
    target: Callable[[View], np.ndarray]

    def add(self, sums: Sums, view: View) -> None:
        block = view.block(self.basis, self.width)
        ones = np.ones((1, block.rows))
        target = self.target(view) * ones - (0 if view.offset is None else view.offset)
        add_curvature(sums, "squares", block, ones, 1)
        add_transposed(block, target, sums.zeros("target", (len(target), block.width)))


def cold_starts(frame: ModelFrame, objective: Objective) -> Iterator[np.ndarray]:
    """Starts that need no earlier fit, the likeliest to give valid means first."""
    family, k = objective.family, objective.family.predictors
    y, offset, weight, _ = frame.design.layout.outcome(frame.sample, family)
    share = weighted(np.ones(y.shape[1]), weight)
    mean = y @ share / share.sum()
    values = family.start(mean, (y - mean[:, None]) ** 2 @ share / share.sum())
    eta, auxiliary = values[:k], values[k:]
    coefficients = np.zeros((k, objective.width))
    if frame.design.constant:
        shifts = (
            [0.0] if offset is None else [offset.mean(), offset.min(), offset.max()]
        )
        if offset is not None and family.link == "log":
            top = offset.max()
            shifts[0] = top + math.log(np.exp(offset - top) @ share / share.sum())
        for shift in shifts:
            coefficients[:, 0] = eta - shift
            yield objective.parameters(coefficients, auxiliary)
    targets: list[Callable[[View], np.ndarray]] = [lambda view: eta[:, None]]
    if y.shape[0] == 1:  # as R starts, from the responses pulled toward their mean
        targets.append(lambda view: family.function.forward((view.y + mean) / 2))
    columns = np.unique(
        objective.free[objective.free < coefficients.size] % objective.width
    )
    for target in targets * (objective.width <= _MOST_PROJECTED):
        sums = frame.local.run(
            ask(_Projection(objective.basis, objective.width, target))
        )
        factor = factorise(sums["squares"].matrix()[np.ix_(columns, columns)])
        coefficients[:, columns] = factor.solve(sums["target"][:, columns])
        yield objective.parameters(coefficients, auxiliary)
    yield objective.parameters(0 * np.nan_to_num(coefficients), auxiliary)


def first_valid(
    sweeper: Sweeper, objective: Objective, starts: Iterator[np.ndarray], hessian: bool
) -> Point | None:
    """The first start at which every row has a valid mean."""
    points = (sweeper.run(objective.at(start, hessian)) for start in starts)
    return next((point for point in points if point.valid), None)


def fit_pilot(
    frame: ModelFrame,
    objective: Objective,
    penalty: Regulariser = NO_PENALTY,
    warm: Sequence[np.ndarray] = (),
) -> Solution | None:
    """The pilot's optimum, roughly, unless it has none."""
    starts = chain(warm, cold_starts(frame, objective))
    try:
        if objective.family.quadratic:
            return frame.local.run(newton(Direct(objective, ROUGH, penalty), starts))
        if not (first := first_valid(frame.local, objective, starts, True)):
            return None
        stiff = Shifted.of(objective, first.b, 0 * first.b, STIFFENING * first.expected)
        method = Direct(
            stiff,
            ROUGH,
            penalty,
            None,
            first.expected,
            frame.saves(2.5, 1),
            exact_next=False,
            cold=not warm,
        )
        return frame.local.run(newton(method, [first.b], steps=40))
    except ConvergenceError:
        return None


def direct(
    frame: ModelFrame,
    objective: Objective,
    tolerance: Tolerance,
    penalty: Regulariser = NO_PENALTY,
    guess: Guess | None = None,
) -> tuple[Direct, Iterator[np.ndarray]]:
    """The method for a fit that forms its Hessian, and its starts."""
    cold = cold_starts(frame, objective)
    if not (fitted := fit_pilot(frame, objective, penalty) if frame.pilot else None):
        method = Direct(objective, tolerance, penalty, cold=guess is None)
        return method, warm_starts(frame, objective, cold, guess)
    sampling = len(fitted.b) / len(frame.sample)
    # Each step by the pilot's Hessian leaves about this share of the distance, and such
    # steps stand in for two exact Hessians.
    contraction = min(2 * math.sqrt(sampling), 0.9)
    steps = 1 + math.log(1e-4) / math.log(contraction) if sampling else 0
    lazy = (
        frame.scan.cached and not objective.family.quadratic and frame.saves(steps, 2)
    )
    method = Direct(
        objective, tolerance, penalty, frame.pilot, fitted.point.observed, lazy
    )
    method.exact_next, method.contraction = not lazy, min(contraction, 0.3)
    safe = next(cold)
    starts = [safe + share * (fitted.b - safe) for share in (1, 0.8, 0.4, 0)]
    if guess:
        # The true optimum's loss on the pilot exceeds the pilot's best by about this.
        noise = sampling * frame.survey.rows * objective.dispersion(fitted.point)
        point = frame.local.run(objective.at(guess.start(objective, fitted.b)))
        excess = (
            point.loss + penalty.value(point.b) - fitted.loss - penalty.value(fitted.b)
        )
        if guess.trusted or excess < noise * (1 + 10 / max(len(point.b), 1)):
            starts.insert(0, point.b)
            method.exact_next = True
    return method, chain(starts, cold)


def warm_starts(
    frame: ModelFrame,
    objective: Objective,
    cold: Iterator[np.ndarray],
    guess: Guess | None,
) -> Iterator[np.ndarray]:
    """The cold starts, after the guess if that fits the pilot better."""
    if guess is None:
        return cold
    first = next(cold)
    warm = guess.start(objective, first)
    if guess.trusted:
        return chain([warm, first], cold)
    near, far = (frame.local.run(objective.at(b)) for b in (warm, first))
    return chain([warm] * (near.valid and not far.loss < near.loss), [first], cold)
