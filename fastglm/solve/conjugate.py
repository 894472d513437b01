"""Newton steps for wide models, by conjugate gradients on Hessian-vector products."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from fastglm.design.matrix import Design
from fastglm.errors import ConvergenceError
from fastglm.passes.derivatives import pairs
from fastglm.passes.objective import Objective, Point
from fastglm.passes.sweep import Job, Sweeper
from fastglm.solve.cholesky import factorise
from fastglm.solve.newton import Method, Step
from fastglm.solve.regulariser import IndefiniteError

MOST_ITERATIONS = 20_000
# The farthest that a level steps on its own, under a link that flattens out.
LONGEST = 3.0
Operator = Callable[[np.ndarray], np.ndarray]


class Preconditioner:
    """An approximate inverse of the Hessian at a point, plus `ridge`, on `wanted` places.

    It is exact for the constant, the dense columns and the largest factor together, since
    that factor's block is diagonal. Other columns get their diagonal, less each factor's
    overlap with the constant.
    """

    def __init__(
        self,
        design: Design,
        objective: Objective,
        point: Point,
        ridge: np.ndarray,
        wanted: np.ndarray,
    ) -> None:
        self._objective, self._width = objective, design.width
        family, leading = objective.family, design.leading
        wanted, ridge = objective.spread(wanted) > 0, objective.spread(ridge)
        factors = [p for p in design.products if p.indicator and wanted[p.span].any()]
        largest = max(factors, key=lambda p: p.size).span if factors else slice(0, 0)
        self._largest, self._leading = largest, leading
        self._others = [
            p.span
            for p in factors
            if p.span != largest and wanted[0] and wanted[p.span].all()
        ]
        gram, self._parts = point.sums["expected"], []
        for a in range(family.predictors):
            own, at = (
                slice(a * design.width, (a + 1) * design.width),
                pairs(a + 1).index((a, a)),
            )
            diagonal, border = (
                gram.diagonal(at) + ridge[own],
                gram.border(at) * wanted[own][:leading],
            )
            inverse = np.divide(
                wanted[own], diagonal, out=0 * diagonal, where=diagonal > 1e-200
            )
            corner = (border[:leading] + np.diag(ridge[own][:leading])) * wanted[own][
                :leading, None
            ]
            lean = border[largest] * inverse[largest, None]
            factor = factorise(
                corner - border[largest].T @ lean, 1e-11 * corner.diagonal()
            )
            self._parts.append((own, inverse, diagonal, lean, factor))
        self._extra = (
            point.sums["expected border"][-1, 0] + ridge[-1]
            if family.auxiliary
            else 1.0
        )
        self._wanted = wanted

    def __call__(self, residuals: np.ndarray) -> np.ndarray:
        every = self._objective.spread(residuals) * self._wanted
        out = every / self._extra
        for own, inverse, diagonal, lean, factor in self._parts:
            r = every[:, own]
            z = r * inverse
            for span in self._others:
                z[:, span] -= (
                    r[:, span].sum(axis=1, keepdims=True) / diagonal[span].sum()
                )
            z[:, : self._leading] = factor.solve(
                r[:, : self._leading] - r[:, self._largest] @ lean
            )
            z[:, self._largest] -= z[:, : self._leading] @ lean.T
            out[:, own] = z
        return out[:, self._objective.free]


class Progress(NamedTuple):
    """Solutions `x` of `H x = right` with their `H x`, each one's `x'Hx`, and a bound on
    the squared error of each in that norm. `least` estimates the least eigenvalue of the
    preconditioned Hessian, which the bound rests on.
    """

    x: np.ndarray
    image: np.ndarray
    energy: np.ndarray
    error: np.ndarray
    least: float


def conjugate_gradients(
    times: Callable[[np.ndarray], Job[np.ndarray]],
    precondition: Operator,
    right: np.ndarray,
    done: Callable[[Progress], np.ndarray],
    least: float = 1.0,
    hint: np.ndarray | None = None,
) -> Job[Progress]:
    """Solve for each row of `right`, sharing the passes, until `done` says so of each.

    Each starts from the best multiple of its row of `hint`, which takes a pass.
    """
    x, image = np.zeros_like(right), np.zeros_like(right)
    if hint is not None:
        products = yield from times(hint)
        curvature = _dots(hint, products)
        share = _dots(hint, right) / np.where(curvature > 0, curvature, np.inf)
        x, image = share[:, None] * hint, share[:, None] * products
    energy, direction = _dots(x, right), precondition(right - image)
    norms = _dots(right - image, direction)
    rounding, live = 1e-26 * norms, norms > 0
    history: list[list[tuple[float, float]]] = [[] for _ in right]
    for _ in range(MOST_ITERATIONS):
        progress = Progress(x, image, energy, np.maximum(norms, 0) / least, least)
        live &= ~((energy > 0) & done(progress)) & (norms > rounding)
        if not live.any():
            return progress
        products = yield from times(direction[live])
        curvature = _dots(direction[live], products)
        if (curvature < -1e-9 * norms[live]).any():
            raise IndefiniteError
        flat = (
            curvature <= 1e-13 * norms[live]
        )  # what is left is rounding in a null space
        share = np.where(flat, 0, norms[live] / np.where(flat, 1, curvature))
        x[live] += share[:, None] * direction[live]
        image[live] += share[:, None] * products
        energy[live] += share * norms[live]
        residual = right[live] - image[live]
        z = precondition(residual)
        fresh = _dots(residual, z) * ~flat
        ratio, norms[live] = fresh / norms[live], fresh
        direction[live] = z + ratio[:, None] * direction[live]
        for at, a, b in zip(np.flatnonzero(live), share, ratio):
            if a > 0 and b > 0:
                history[at].append((a, b))
                if len(history[at]) < 50 or len(history[at]) % 10 == 0:
                    least = min(least, _least_eigenvalue(history[at]))
    raise ConvergenceError(
        "The fit did not converge: the factors are too weakly connected. Absorb fewer of "
        "them, or raise the penalty."
    )


def _dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", left, right)


def _least_eigenvalue(history: list[tuple[float, float]]) -> float:
    """Of the Lanczos matrix that the iteration has built."""
    share, ratio = np.array(history).T
    diagonal = 1 / share + np.r_[0, (ratio / share)[:-1]]
    beside = (np.sqrt(ratio) / share)[:-1]
    return max(float(eigvalsh_tridiagonal(diagonal, beside, "i", (0, 0))[0]), 1e-10)


class Balance:
    """Moves coefficients to where the ridge is least, along directions that change no row.

    Only the ridge curves those directions, so conjugate gradients would crawl along them.
    `null` is a sparse matrix with such a direction of a block's columns in each row.
    """

    def __init__(self, null: Any, objective: Objective, ridge: np.ndarray) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        self._objective, self._null = objective, null
        self._ridge = objective.spread(ridge)[: objective.width]
        self._solver = None
        if null.shape[0]:
            inner = (null * self._ridge) @ null.T
            jitter = sparse.diags_array(
                1e-10 * inner.diagonal() + (inner.diagonal() == 0)
            )
            self._solver = splu((inner + jitter).tocsc())

    def __call__(self, vectors: np.ndarray, dual: bool = False) -> np.ndarray:
        """Project coefficients or, if `dual`, gradients."""
        objective, family = self._objective, self._objective.family
        every = objective.spread(vectors)
        own: np.ndarray = every[:, : family.predictors * objective.width].reshape(
            -1, objective.width
        )
        if self._solver is not None:
            pulls = self._null @ (own if dual else own * self._ridge).T
            moves = (self._null.T @ self._solver.solve(pulls)).T
            own = own - (moves * self._ridge if dual else moves)
        own = own.reshape(len(every), family.predictors, -1)
        if getattr(family, "symmetric", False):  # adding to every class changes no row
            own = own - own.mean(axis=1, keepdims=True)
        every[:, : own[0].size] = own.reshape(len(every), -1)
        return every[:, objective.free]


@dataclass(kw_only=True)
class Truncated(Method):
    """Newton steps that are solved only as exactly as the distance left deserves."""

    design: Design
    sample: Sweeper
    balance: Balance | None = None
    least: float = 1.0
    _before: float = 0.0
    _far: bool = True
    # The last step, if it was about as long as the one before: the next is then like it.
    _crawl: np.ndarray | None = None

    def evaluate(self, b: np.ndarray) -> Job[Point]:
        """With what the preconditioner needs. Steps keep the balance of their start."""
        return self.objective.outline(self.balance(b[None])[0] if self.balance else b)

    def drift(self, point: Point, step: Step, size: float) -> Job[float]:
        """By a pass of its own, unless the sample's drift is already too large."""
        least = self.sample.run(self.objective.drift(point.b, step.delta))
        if least and self.ends(step, size, least):
            return (yield from self.objective.drift(point.b, step.delta))
        return least

    def propose(
        self, point: Point, step: Step, size: float, drift: float
    ) -> np.ndarray:
        """Far from the optimum, a level alone would step by its `excess`, and overshoot.

        Under a log link its responses are `1 + excess` times its means, so its optimum is
        `log(1 + excess)` away. Only that much of a level's step is corrected. The rest may
        cancel against another factor's, as a worker's does against the firm's.
        """
        objective, delta = self.objective, step.delta.copy()
        family, free = objective.family, objective.free
        self._far = drift > 0.5
        if self._far and self.design.absorbed and family.function.ends[0]:
            levels = (free >= self.design.absorbed[0].start) & (free < objective.width)
            curvature = point.sums["expected"].diagonal()[free[levels]]
            excess = -point.gradient[levels] / (curvature + 1e-300)
            own = delta[levels].clip(np.minimum(excess, 0), np.maximum(excess, 0))
            safe = own.clip(-LONGEST, LONGEST)
            if family.link == "log":
                safe = np.log1p(np.maximum(own, -0.9))
            rest = delta[levels] - own
            if excess.max() > 2 * LONGEST:  # then the linear terms say little
                rest = np.sign(rest) * np.log1p(np.abs(rest))
            delta[levels] = safe + rest
        return point.b + delta

    def step(self, point: Point) -> Job[Step]:
        """By the observed Hessian where that is positive, else by the expected one.

        Under a log link, rows whose means are far too high have no observed curvature.
        """
        family = self.objective.family
        if not (self._far and family.link == "log" != family.canonical_link):
            with suppress(IndefiniteError):
                return (yield from self._solved(point, "observed"))
        return (yield from self._solved(point, "expected"))._replace(doubt=1.0)

    def _solved(self, point: Point, curvature: str) -> Job[Step]:
        objective, balance = self.objective, self.balance
        ridge = self.penalty.pull(np.ones(len(point.b)))
        inverse = Preconditioner(
            self.design, objective, point, ridge, np.ones(len(ridge))
        )

        def times(directions: np.ndarray) -> Job[np.ndarray]:
            products = yield from objective.times(point.b, directions, curvature)
            return products + ridge * directions

        def precondition(residuals: np.ndarray) -> np.ndarray:
            return (
                balance(inverse(balance(residuals, True)))
                if balance
                else inverse(residuals)
            )

        # A step far longer than the last means that observed curvature has vanished.
        risky = curvature == "observed" != objective.curvatures[-1] and self._before
        wild = 100 * self._before + 1 if risky else math.inf

        def done(progress: Progress) -> np.ndarray:
            energy = float(progress.energy[0])
            if energy > wild:
                raise IndefiniteError
            enough = (self.tolerance.error / 10) ** 2 * objective.dispersion(
                point, -energy / 2
            )
            if not objective.family.quadratic:  # the next step corrects about this much
                shrunk = min(energy / self._before, 1.0) if self._before else 1.0
                enough += energy * min(0.03, shrunk / 4)
            return progress.error <= enough

        right = -(point.gradient + ridge * point.b)[None]
        found = yield from conjugate_gradients(
            times, precondition, right, done, self.least, self._crawl
        )
        delta, squared, self.least = found.x[0], float(found.energy[0]), found.least
        self._crawl = found.x if 0 < self._before < 5 * squared else None
        self._before = squared
        change = point.gradient @ delta + (found.image[0] - ridge * delta) @ delta / 2
        doubt = math.sqrt(found.error[0] / squared) if squared else 0.0
        return Step(delta, squared, float(change), doubt)
