"""Which columns have an estimate: the others are aliased, or separated."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.families import Family
from fastglm.passes.derivatives import assembled
from fastglm.passes.objective import Objective, Point
from fastglm.passes.predictor import Predictor
from fastglm.passes.structure import Candidate, Margins, Obstacles, Squares, Unsettled
from fastglm.passes.sweep import Job, Sums, ask, together
from fastglm.solve.cholesky import Cholesky, factorise
from fastglm.solve.newton import Step

# A column is aliased if earlier ones leave less than this share of its squared spread.
DENSE_ALIAS, SPARSE_ALIAS = 0.25e-14, 0.25e-10
# A dense column is replaced by a remainder below this share of its square.
REFINE = 1e-6
# The same under a fit's weights, below which its standard errors would lose digits.
SHARPEN = 1e-9
_ROUNDS = 8
# A row that a step takes this far toward a perfect fit may be running off.
RECEDING = 0.05


@dataclass(frozen=True, eq=False)
class Structure:
    """The working columns and the free parameters of an unpenalised fit.

    `aliased` holds places in a block, and `separated` places among the parameters.
    A separated parameter's value is infinite, or NaN if the limit does not decide it.
    `norms` holds the length of each parameter's working column.
    """

    basis: Basis
    free: np.ndarray
    norms: np.ndarray
    aliased: tuple[int, ...] = ()
    limits: tuple[np.ndarray, ...] = ()
    separated: dict[int, float] = field(default_factory=dict)

    def agrees(self, other: "Structure") -> bool:
        """Whether both lead to the same fit."""
        return (
            np.array_equal(self.free, other.free)
            and self.separated.keys() == other.separated.keys()
            and np.array_equal(self.limits, other.limits)
        )


class SeparatedError(Exception):
    """Ends a fit that was running off along `limit`."""

    def __init__(self, limit: np.ndarray) -> None:
        self.limit = limit


def analyse(
    design: Design, family: Family, centred: Basis, found: Structure | None = None
) -> Job[Structure]:
    """Condition the columns, and find the aliased ones and the pure cells.

    With the structure `found` so far, its basis and limits are taken as they are.
    """
    counting = family.can_separate and found is None
    (basis, squares, factor), *counts = yield from together(
        _condition(design, centred, found.basis if found else None),
        *[ask(Obstacles(family))] * counting,
    )
    indices = design.columns.indices
    limits = found.limits if found else ()
    if counts and (limit := pure_cells(design, family, counts[0])).any():
        limits = (limit,)
    free = Objective.indices(family, design.width, indices[factor.kept])
    scale = np.tile(np.sqrt(squares.diagonal()), family.predictors)
    aliased = tuple(indices[~factor.kept].tolist())
    structure = Structure(basis, free, scale, aliased, limits)
    if not limits:
        return structure
    own = free[: len(free) - family.auxiliary]
    at_rest = np.zeros((family.predictors, design.width))
    predictor = Predictor(family, basis, at_rest, np.zeros(family.auxiliary), limits)
    unsettled = yield from _unsettled(predictor, own, scale)
    moving = np.zeros(at_rest.size, bool)
    for column in np.flatnonzero(~unsettled.kept):
        moving |= (
            _plain(basis, _spread(unsettled.remainder(column), own, at_rest), scale)
            != 0
        )
    signs = np.zeros(at_rest.size)
    for limit in limits[
        ::-1
    ]:  # in the formula's own columns, without the reference levels
        same = np.zeros_like(limit)
        same[:, indices] = factor.solve(limit @ squares[:, indices])
        signs = np.where(sign := np.sign(_plain(basis, same, scale)), sign, signs)
    separated = {int(at): signs[at] * math.inf for at in np.flatnonzero(moving)}
    free = np.concatenate([own[unsettled.kept], free[len(own) :]])
    return replace(structure, free=free, separated=separated)


def _condition(
    design: Design, centred: Basis, fixed: Basis | None
) -> Job[tuple[Basis, np.ndarray, Cholesky]]:
    """Replace nearly collinear dense columns by their remainders, until none is left.

    That is Gram-Schmidt, repeated, so it keeps the digits that `X'X` would lose.
    """
    indices, basis = design.columns.indices, centred
    dense = (indices > 0) & (indices < design.leading)
    for round_ in range(_ROUNDS):
        squares = (yield from ask(Squares(basis)))["squares"].matrix()
        norms = squares.diagonal()[indices]
        if not round_:
            count, centre = (
                squares[0, 0],
                np.r_[0, basis.centre, [0] * design.width][indices],
            )
            spreads = np.maximum(norms - squares[0, indices] ** 2 / count, 0)
            rounding = 1e-30 * (norms + count * centre**2)
            floors = np.where(dense, DENSE_ALIAS, SPARSE_ALIAS) * spreads + rounding
            if fixed is not None and len(fixed.targets):
                basis = fixed
                continue
        named = squares.take(indices, axis=0).take(indices, axis=1)
        factor = factorise(named, np.maximum(floors, 1e-12 * norms * dense))
        weak = np.flatnonzero(
            dense & (factor.pivots < REFINE * norms) & (norms > floors)
        )
        if fixed is not None or not len(weak):
            break
        basis = _refined(basis, factor, indices, weak, design.width)
    return basis, squares, factor


def _refined(
    basis: Basis, factor: Cholesky, indices: np.ndarray, weak: np.ndarray, width: int
) -> Basis:
    """The basis with the `weak` ones among `indices`, the factor's first columns, replaced
    by their remainders.
    """
    mixes = np.zeros((len(weak), width))
    mixes[:, indices] = [factor.remainder(column)[: len(indices)] for column in weak]
    return basis.refined(indices[weak], mixes)


def sharpened(design: Design, objective: Objective, factor: Cholesky) -> Basis | None:
    """A better basis, if the `factor` of a fit's Hessian shows that dense columns are
    nearly collinear under its weights, though not without them.
    """
    indices = objective.free[objective.free < design.width]
    left = (factor.pivots / factor.scale**2)[: len(indices)]
    weak = np.flatnonzero((left < SHARPEN) & (indices > 0) & (indices < design.leading))
    if objective.limits or not len(weak):
        return None
    return _refined(objective.basis, factor, indices, weak, design.width)


def pure_cells(design: Design, family: Family, counts: Sums) -> np.ndarray:
    """The direction in which cells with one kind of outcome run off."""
    cells = np.zeros(design.width, bool)
    cells[0] = design.constant
    for product in design.products:
        if product.indicator:  # i() spans no more than the columns that it names
            cells[product.span] = not any(v.transform == "i" for v, _ in product.piece)
            cells[
                design.columns.indices[
                    np.isin(design.columns.indices, np.r_[product.span])
                ]
            ] = True
    rows, *obstacles = counts["obstacles"]
    return family.escapes.T @ ((np.array(obstacles) == 0) & (rows > 0) & cells)


def _unsettled(
    predictor: Predictor,
    own: np.ndarray,
    scale: np.ndarray,
    candidate: Candidate | None = None,
) -> Job[Cholesky]:
    sums = yield from ask(Unsettled(predictor, candidate))
    matrix = assembled(sums, "unsettled", predictor.family.predictors)[np.ix_(own, own)]
    return factorise(matrix, 1e-11 * matrix.diagonal() + 1e-22 * scale[own] ** 2)


def _spread(values: np.ndarray, own: np.ndarray, like: np.ndarray) -> np.ndarray:
    out = np.zeros(like.size)
    out[own] = values
    return out.reshape(like.shape)


def _plain(basis: Basis, direction: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """A direction in the formula's columns, flat, with mere rounding as zero."""
    for convert in (np.asarray, basis.to_plain):
        direction = convert(direction)
        sizes = np.abs(direction) * np.maximum(
            scale, 1e-9 * scale.max() * (scale == 0)
        ).reshape(direction.shape)
        direction = np.where(sizes > 1e-7 * sizes.max(), direction, 0)
    return direction.ravel()


class Lookout:
    """Watches a fit for steps that gain almost nothing yet keep moving some rows.

    It then seeks a certificate: a direction that leaves some rows exactly where they
    are and takes all the others toward a perfect fit. A finite optimum has none.
    """

    def __init__(self, objective: Objective, norms: np.ndarray) -> None:
        self._objective, self._norms, self._size = objective, norms, math.inf

    def __call__(
        self, point: Point, step: Step, size: float, drift: float
    ) -> Job[None]:
        objective, before = self._objective, self._size
        self._size = size if drift > 0.3 else math.inf
        crawling = drift > 0.3 and 0.3 * before < size < 1
        if objective.family.can_separate and (crawling or step.stuck):
            candidates = (
                Candidate(objective.predictor(b).coefficients, by)
                for b, by in ((step.delta, RECEDING), (point.b, 3.0))
            )
            predictor = objective.predictor(point.b)
            found = yield from together(
                *(self._certify(predictor, c) for c in candidates)
            )
            for limit in found:
                if limit is not None:
                    raise SeparatedError(limit)

    def _certify(
        self, predictor: Predictor, candidate: Candidate
    ) -> Job[np.ndarray | None]:
        own = self._objective.free[self._objective.free < candidate.direction.size]
        factor = yield from _unsettled(predictor, own, self._norms, candidate)
        if factor.kept.all():
            return None
        wanted = candidate.direction.ravel()[own]
        still = sum(
            wanted[j] * factor.remainder(j) for j in np.flatnonzero(~factor.kept)
        )
        direction = _spread(np.asarray(still), own, candidate.direction)
        sums = yield from ask(Margins(predictor, candidate, direction))
        least = -sums["max behind"]
        return direction / least if 1e5 * sums["max noise"] < least < math.inf else None
