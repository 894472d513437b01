"""Which coefficients have an estimate. The others are aliased, or separated.

The pilot proposes an answer. What it calls aliased or separated is then checked on all
the rows, and what it calls estimable is checked by the fit's own information.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from fastglm.design.basis import Basis
from fastglm.errors import DataError
from fastglm.fitting.problem import Problem
from fastglm.passes.components import connected_components
from fastglm.passes.cross_products import CrossProducts, EqualWeights
from fastglm.passes.objective import Objective, parameter_indices
from fastglm.passes.predictor import Predictor
from fastglm.passes.recession import (
    NotSeparated,
    OutcomeCounts,
    SquaredMoves,
    StayingRows,
)
from fastglm.passes.sweep import Job, ask, masked, together
from fastglm.solve.centring import cell_centrings, centres
from fastglm.solve.cholesky import factorise
from fastglm.solve.information import information
from fastglm.solve.level_slopes import level_slopes
from fastglm.solve.rank import (
    ALIASED,
    PIVOT_ERROR,
    RankCheck,
    check_rank,
    column_spreads,
)
from fastglm.solve.separation import indicator_cells, pure_cells

_MOST_ROUNDS = 10
# Columns are refined before the fit with this margin, since its weights and any absorbed
# effects make their pivots worse.
_MARGIN, _MARGIN_WITH_EFFECTS = 10, 1e4
# Up to this many null directions are kept apart. More are summed with random weights,
# unless constraints must be checked along each.
_MOST_DIRECTIONS = 4
# The scale of the null direction of a column of zeros, which any value should exceed.
_EMPTY = 1e12
# In a direction, a column's share below this is rounding.
_NO_SHARE = 1e-6
_NONE = np.zeros(0, int)


@dataclass(frozen=True, eq=False)
class Structure:
    """The working columns of a fit, and what is known of its unpenalised coefficients.

    Attributes
    ----------
    spreads
        Each column's sum of squares about its mean, which aliasing is measured against.
    aliased
        The columns that earlier ones reproduce.
    null_space
        Directions that prove it, in plain columns. Their squared moves sum to at most 1.
    recession
        The directions of recession, in working columns, the farthest first.
    level_rows
        With effects and separation, each column's rows that are not at their limit.
    held
        The parameters that are held at zero, since only rows at their limit need them.
    still
        Directions that prove it, like `null_space`.
    separated
        The parameters without a finite estimate, and the infinity that each runs to, or NaN.
    """

    basis: Basis
    spreads: np.ndarray
    aliased: tuple[int, ...] = ()
    null_space: tuple[np.ndarray, ...] = ()
    recession: tuple[np.ndarray, ...] = ()
    level_rows: np.ndarray | None = None
    held: tuple[int, ...] = ()
    still: tuple[np.ndarray, ...] = ()
    separated: dict[int, float] = field(default_factory=dict)

    def in_basis(self, basis: Basis) -> "Structure":
        """The same structure in other working columns."""
        if basis is self.basis:
            return self
        plain = map(self.basis.to_plain, self.recession)
        return replace(self, basis=basis, recession=tuple(map(basis.to_working, plain)))

    def estimable(self, problem: Problem, columns: np.ndarray) -> np.ndarray:
        """The parameters of these unpenalised columns that are left to estimate."""
        if self.aliased:
            columns = columns[~np.isin(columns, self.aliased)]
        if self.level_rows is not None:
            is_effect = np.isin(columns, problem.effects)
            columns = columns[~is_effect | (self.level_rows[columns] > 0)]
        indices = problem.unpenalised_parameters(columns)
        return indices[~np.isin(indices, self.held)] if self.held else indices

    def objective(self, problem: Problem) -> Objective:
        """The loss over all the parameters that are left to estimate."""
        design, family, nobs = problem.design, problem.family, problem.frame.survey.nobs
        free = self.estimable(problem, np.r_[problem.effects, problem.examined])
        if family.symmetric and not problem.narrow and problem.penalty.smooth:
            # Conjugate gradients converge sooner if no class is a reference.
            free = np.r_[np.unique(free % design.width), free]
        k = family.predictors
        penalised = parameter_indices(design.width, k, problem.penalised)
        auxiliary = k * design.width + np.arange(family.auxiliary)
        free = np.r_[free, penalised, auxiliary]
        residual_df = nobs - min(len(free), nobs / 2)
        return Objective(
            design, family, self.basis, design.width, free, residual_df, self.recession
        )

    def at_rest(self, problem: Problem) -> Predictor:
        """Coefficients of zero, with this basis and these directions of recession."""
        family = problem.family
        zeros = np.zeros((family.predictors, problem.design.width))
        return Predictor(
            family, self.basis, zeros, np.zeros(family.auxiliary), self.recession
        )


def first_structure(problem: Problem) -> Job[Structure]:
    """Centre the columns, and find what is aliased or separated before any fit."""
    design, sample = problem.design, problem.sample
    centre = problem.frame.sample.run(centres(design))  # the same for every fold
    if 0 in problem.excluded:  # a fixed intercept cannot make up for centring
        centre = np.zeros_like(centre)
    slopes = yield from level_slopes(design)
    unpenalised = np.r_[problem.effects, problem.examined]
    others = unpenalised[~np.isin(unpenalised, slopes.columns)]
    cells = slopes.cells + cell_centrings(design, problem.frame.pilot, others)
    spreads = sample.run(column_spreads(design, centre))
    spreads[slopes.columns] = slopes.squares
    structure = Structure(Basis(centre, cells=cells), spreads)
    if len(problem.large_terms) > 1:
        structure = yield from _with_unconnected_levels(problem, structure)
    structure = yield from with_recession(problem, structure)
    return replace(
        structure,
        aliased=structure.aliased + slopes.aliased,
        null_space=structure.null_space + slopes.null_space,
    )


def with_recession(
    problem: Problem, structure: Structure, *directions: np.ndarray
) -> Job[Structure]:
    """The structure with more directions of recession, and all that follows from them."""
    structure = replace(structure, recession=(*structure.recession, *directions))
    sample, counting = problem.sample, _with_pure_cells(problem, structure)
    if len(
        problem.effects
    ):  # the pilot has too few rows of each level to propose cells
        counted = guessed = yield from counting
        proposed = sample.run(_examine(problem, guessed, with_effects=False))
        holds = yield from _holds_on_all_rows(problem, proposed)
    else:
        guessed = sample.run(_with_pure_cells(problem, structure))
        proposed = sample.run(_examine(problem, guessed, with_effects=False))
        if not problem.pilot:
            return proposed
        counted, holds = yield from together(
            counting, _holds_on_all_rows(problem, proposed)
        )
    if holds and np.array_equal(counted.recession, guessed.recession):
        return proposed
    return (yield from _examine(problem, counted, with_effects=False))


def examine_fully(problem: Problem, structure: Structure) -> Job[Structure]:
    """What is aliased or separated on all the rows, beside any effects."""
    return _examine(problem, structure, with_effects=True)


def with_aliased(structure: Structure, check: RankCheck, width: int) -> Structure:
    """The structure without the redundant columns of a check on all its rows."""
    lost = check.information.indices[check.redundant]
    directions = _null_directions(structure.basis, check, width, width)
    structure = replace(
        structure,
        spreads=check.spreads,
        aliased=(*structure.aliased, *lost.tolist()),
        null_space=(*structure.null_space, *directions),
    )
    return structure.in_basis(structure.basis.without(lost))


def _with_pure_cells(problem: Problem, structure: Structure) -> Job[Structure]:
    """Add the cells that have one kind of outcome, as one direction of recession.

    Taking out one factor's pure cells can leave another's pure, so with effects the
    count is repeated until none is left.
    """
    design, family = problem.design, problem.family
    cells = indicator_cells(design, np.r_[problem.effects, problem.examined])
    cells &= ~_constrained_cells(problem)
    if not (family.can_separate and cells.any()):
        return structure
    repeats = len(problem.effects) > 0 and not family.is_multiclass
    if structure.recession and not repeats:
        return structure
    query, earlier = OutcomeCounts(family), structure.recession
    if not earlier:  # each row of the pilot is a row of the data, so it can bar a cell
        counts = problem.sample.run(ask(query)).get("counts", np.zeros((2, len(cells))))
        if counts[1:, cells].all():
            return structure
    direction = np.zeros((family.predictors, design.width))
    while True:
        mask = NotSeparated(structure.basis, structure.recession)
        sums = yield from masked(ask(query), mask if structure.recession else None)
        if "counts" not in sums and design.absorbed:
            raise DataError(
                "Every row is in a group whose outcome never varies, so no slope can be "
                "estimated. Absorb fewer effects."
            )
        counts = sums.get(
            "counts", np.zeros((1 + len(family.cell_directions), len(cells)))
        )
        pure = pure_cells(family, counts) * cells
        if pure.any():
            # Earlier rounds outweigh all the cells that one row can have in this one.
            direction = direction * (len(design.products) + 2) + pure
            recession = (*earlier, structure.basis.to_working(direction))
            structure = replace(structure, recession=recession)
        if not (repeats and pure.any()):
            known = repeats and structure.recession
            return replace(structure, level_rows=counts[0] if known else None)


def _constrained_cells(problem: Problem) -> np.ndarray:
    """Marks the cells that a constraint may keep from running off. The detector asks it.

    A cell without a coefficient of its own moves others: a reference level moves its
    factor's and the intercept.
    """
    design, rows = problem.design, problem.inequalities
    marks = np.zeros(design.width, bool)
    marks[problem.constraints.fixed_columns(design)] = True
    if rows is not None:
        marks[rows.columns] = True
    if not marks.any():
        return marks
    implied = np.ones(design.width, bool)
    implied[np.r_[design.columns.indices, problem.effects]] = False
    intercept_is_free = design.constant and not marks[0]
    for product in design.products:
        if (
            not (intercept_is_free and len(product.piece) == 1)
            or marks[product.span].any()
        ):
            marks[product.span] |= implied[product.span]
    return marks


def _with_unconnected_levels(problem: Problem, structure: Structure) -> Job[Structure]:
    """Alias a level for each connected component of two large factors but the first."""
    factors = [product for product in problem.large_terms if product.indicator]
    pairs, aliased, null_space = list(combinations(factors, 2)), [], []
    for (a, b), parts in zip(pairs, (yield from connected_components(pairs))):
        own, columns = parts[a.size :], np.r_[b.span]
        references = own[~np.isin(columns, problem.effects)]
        last = len(own) - 1 - np.unique(own[::-1], return_index=True)[1]
        aliased += columns[last[~np.isin(own[last], [-1, *references])]].tolist()
        if parts.max() > 0:
            null_space.append(np.zeros(problem.design.width))
            null_space[-1][np.r_[a.span, b.span]] = (
                _EMPTY**0.5 * np.r_[parts[: a.size], -own]
            )
    return replace(structure, aliased=tuple(set(aliased)), null_space=tuple(null_space))


def _examine(
    problem: Problem, structure: Structure, with_effects: bool
) -> Job[Structure]:
    """Find the aliased columns, and then the parameters that separation leaves open.

    Without the effects, which the pilot has too few rows for, only the first is done.
    """
    design, effects, columns = problem.design, problem.effects, problem.examined
    most_error = PIVOT_ERROR / _MARGIN
    if len(effects) and not with_effects:
        columns, effects = np.r_[effects[:1][effects[:1] == 0], columns], _NONE
        most_error = PIVOT_ERROR / _MARGIN_WITH_EFFECTS
    structure = replace(structure, held=(), still=(), separated={})
    for _ in range(_MOST_ROUNDS if columns.any() else 0):
        basis, left = structure.basis, columns[~np.isin(columns, structure.aliased)]
        products = CrossProducts(design, basis, EqualWeights())
        found = yield from information(products, left, effects)
        at_rest = Predictor(problem.family, basis, np.zeros((1, design.width)), _NONE)
        check = yield from check_rank(design, at_rest, found, structure.spreads)
        refined = check.refined(basis, design.width, most_error)
        structure = with_aliased(structure, check, design.width)
        del found, check  # each holds a matrix of the Hessian's size
        if structure.basis is basis and refined is basis:
            break
        if structure.basis is basis:
            structure = structure.in_basis(refined)
    if structure.recession and (with_effects or not len(problem.effects)):
        structure = yield from _with_separated(problem, structure)
    return structure


def _with_separated(problem: Problem, structure: Structure) -> Job[Structure]:
    """Hold at zero the parameters that the rows which stay cannot tell apart."""
    design = problem.design
    indices = structure.estimable(problem, problem.examined)
    if not len(indices):
        return structure
    structure, check = yield from _check_staying_rows(problem, structure, indices)
    if not check.redundant.any():
        return structure
    size = problem.family.predictors * design.width
    apart = _MOST_DIRECTIONS if problem.inequalities is None else len(indices)
    structure = replace(
        structure,
        spreads=check.spreads,
        held=tuple(indices[check.redundant].tolist()),
        still=tuple(
            _null_directions(structure.basis, check, design.width, size, apart)
        ),
    )
    moving = np.zeros(size, bool)
    for remainder in check.remainders(check.redundant, size):
        moving |= _shares(structure, remainder.reshape(-1, design.width)).ravel() != 0
    moving &= np.isin(np.arange(size) % design.width, problem.examined)
    del check
    signs = yield from _signs(problem, structure)
    separated = {
        int(at): math.copysign(math.inf, signs[at]) if signs[at] else math.nan
        for at in np.flatnonzero(moving)
    }
    return replace(structure, separated=separated)


def _check_staying_rows(
    problem: Problem, structure: Structure, indices: np.ndarray
) -> Job[tuple[Structure, RankCheck]]:
    """The rank check on the rows that are not at their limit, in columns that suit them."""
    design, rounds = problem.design, 0
    effects = structure.estimable(problem, problem.effects)
    while True:
        basis, at_rest = structure.basis, structure.at_rest(problem)
        products = CrossProducts(design, basis, StayingRows(at_rest))
        found = yield from information(products, indices, effects)
        check = yield from check_rank(design, at_rest, found, structure.spreads)
        refined = basis
        if problem.family.predictors == 1:  # no working column may draw on a held one
            refined = basis.without(indices[check.redundant])
        if refined is basis:
            refined = check.refined(basis, design.width, PIVOT_ERROR / _MARGIN)
        rounds += 1
        if refined is basis or rounds == _MOST_ROUNDS:
            return structure, check
        structure = structure.in_basis(refined)
        del found, check


def _signs(problem: Problem, structure: Structure) -> Job[np.ndarray]:
    """The way that each parameter runs, once the directions use only named columns."""
    design, family = problem.design, problem.family
    columns = problem.examined[~np.isin(problem.examined, structure.aliased)]
    products = CrossProducts(design, structure.basis, EqualWeights())
    directions = np.array(structure.recession)
    if family.symmetric:
        directions -= directions[:, :1]
    directions[..., problem.effects] = 0
    found, images = yield from together(
        information(products, columns, problem.effects),
        products.times(directions.reshape(-1, design.width)),
    )
    right = (
        images[:, columns] if found.projection is None else images @ found.projection.T
    )
    named = np.zeros(images.shape)
    named[:, columns] = factorise(found.matrix).solve(right)
    signs = np.zeros(family.predictors * design.width)
    for direction in named.reshape(directions.shape)[
        ::-1
    ]:  # the first has the last word
        shares = _shares(structure, direction).ravel()
        signs = np.where(shares, np.sign(shares), signs)
    return signs


def _shares(structure: Structure, direction: np.ndarray) -> np.ndarray:
    """A direction in the formula's own columns, with mere rounding as zero."""
    basis, lengths = structure.basis, np.sqrt(structure.spreads)

    def cleaned(values: np.ndarray) -> np.ndarray:
        sizes = np.abs(values) * lengths
        return np.where(sizes > _NO_SHARE * sizes.max(), values, 0)

    centred = replace(basis, centre=0 * basis.centre).to_plain(direction)
    return cleaned(Basis(basis.centre).to_plain(cleaned(centred)))


def _null_directions(
    basis: Basis, check: RankCheck, width: int, size: int, apart: int = _MOST_DIRECTIONS
) -> list[np.ndarray]:
    """The redundant columns' remainders in plain columns, each scaled to its bound."""
    count = int(check.redundant.sum())
    if not count:
        return []
    lost = check.information.indices[check.redundant]
    bounds = np.sqrt(ALIASED * check.spreads[lost % width])
    scales = np.divide(1, bounds, out=np.full(count, _EMPTY), where=bounds > 0)
    groups = np.arange(count) * min(count, apart) // count
    if count > apart:
        scales *= np.random.default_rng(0).uniform(0.5, 1, count)
    mixes = np.zeros((groups.max() + 1, len(check.redundant)))
    positions = np.flatnonzero(check.redundant)
    np.add.at(mixes, (groups[bounds == 0], positions[bounds == 0]), scales[bounds == 0])
    remainders = check.factor.remainders(positions[bounds > 0])
    np.add.at(mixes, groups[bounds > 0], remainders * scales[bounds > 0, None])
    spread = check.information.spread(mixes, size + 1)[:, :size]
    plain = basis.to_plain(spread.reshape(len(spread), -1, width))
    return list(plain.reshape(len(spread), size))


def _holds_on_all_rows(problem: Problem, proposed: Structure) -> Job[bool]:
    """Whether the directions that are null on the pilot are so on all the rows."""
    design, at_rest = problem.design, proposed.at_rest(problem)
    lost = np.array([*proposed.aliased, *proposed.held], int) % design.width
    if not (len(lost) and problem.pilot):
        return True

    def squares(predictor: Predictor, plain: tuple[np.ndarray, ...]) -> Job[float]:
        working = [
            proposed.basis.to_working(v.reshape(-1, design.width)) for v in plain
        ]
        sums = yield from ask(SquaredMoves(predictor, np.array(working)))
        return sums["squares"].max(initial=0)

    on_all, on_staying, spreads = yield from together(
        squares(replace(at_rest, recession=()), proposed.null_space),
        squares(at_rest, proposed.still),
        column_spreads(design, proposed.basis.centre),
    )
    # The bounds came from the pilot's spreads, and hold up to 4 times the true ones.
    before, now = proposed.spreads[lost], spreads[lost]
    alike = (before <= 4 * now) & ((before > 0) | (now == 0))
    return max(on_all, on_staying) <= 1 and bool(alike.all())
