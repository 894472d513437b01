"""What `monotone=`, `bounds=` and `fixed=` say about the coefficients of a block's columns."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastglm.design.curves import Curve
from fastglm.design.formula import Formula, Variable
from fastglm.design.levels import Factor
from fastglm.design.matrix import INTERCEPT, Design, Product
from fastglm.errors import ArgumentError, FormulaError, suggestion
from fastglm.families import Family

MOST_CONSTRAINED = 1_500
# A polynomial is at least its least Bernstein coefficient, and on a short interval that
# bound is all but exact. So each term's curves are cut into about this many parts in all,
# within a limit for the model. Under a penalty a part costs as much as a coefficient.
_PARTS, _PARTS_IN_MODEL, _PARTS_WITH_PENALTY = 1_024, 4_096, 128
# An entry below this share of the largest in its row is rounding.
_ROUNDING = 1e-12


class Rows(NamedTuple):
    """The inequalities `matrix @ b[columns] >= lower`."""

    columns: np.ndarray
    matrix: np.ndarray
    lower: np.ndarray


@dataclass(frozen=True, eq=False)
class Constraints:
    """A fit's `fixed` values and `bounds`, by name, and the inequalities that it ended on.

    Each row of `active` mixes the coefficients of the plain `columns` into something that
    a bound or `monotone=` holds. The rows are linearly independent.
    """

    fixed: dict[str, float] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    columns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.intp))
    active: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))

    def fixed_columns(self, design: Design) -> np.ndarray:
        """The place of each fixed coefficient in a block."""
        return _places(design, "fixed", list(self.fixed))


UNCONSTRAINED = Constraints()


def given_constraints(bounds: Any, fixed: Any) -> Constraints:
    """A caller's arguments, checked. Equal bounds fix a coefficient."""
    values, limits = {}, {}
    for name, value in _named("fixed", fixed, "{'fuel[T.diesel]': 0.18}").items():
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise ArgumentError(
                f"fixed holds {name} at a finite number, and not {value!r}."
            )
        values[name] = float(value)
    for name, pair in _named("bounds", bounds, "{'age': (0, None)}").items():
        low, high = _interval(name, pair)
        if name in values and not low <= values[name] <= high:
            raise ArgumentError(
                f"{name} is fixed at {values[name]:g}, outside its bounds. Remove one of the two."
            )
        if low == high:
            values[name] = low
        elif name not in values:
            limits[name] = low, high
    return Constraints(values, limits) if values or limits else UNCONSTRAINED


def _named(argument: str, given: Any, example: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not hasattr(given, "items") or not all(
        isinstance(n, str) for n, _ in given.items()
    ):
        raise ArgumentError(
            f"{argument} is a dict by coefficient's name, such as {example}."
        )
    return dict(given.items())


def _interval(name: str, pair: Any) -> tuple[float, float]:
    ends = list(pair) if isinstance(pair, tuple | list | np.ndarray) else []
    if len(ends) != 2 or not all(end is None or isinstance(end, Real) for end in ends):
        raise ArgumentError(
            f"The bounds of {name} are (lower, upper), with None for no limit, and not {pair!r}."
        )
    low = -math.inf if ends[0] is None else float(ends[0])
    high = math.inf if ends[1] is None else float(ends[1])
    if not (low <= high and low < math.inf and high > -math.inf):
        raise ArgumentError(
            f"No number lies within the bounds of {name}, {pair!r}. The lower one comes first."
        )
    return low, high


def monotone_variables(formula: Formula) -> list[Variable]:
    """The variables with `monotone=`."""
    used = (
        variable
        for term in (*formula.terms, *formula.instruments)
        for variable in term.variables
    )
    return list(dict.fromkeys(variable for variable in used if variable.monotone))


def check_constrainable(formula: Formula, family: Family, given: Constraints) -> None:
    """Refuse constraints with instruments, or where each class has its own coefficients."""
    constrained = given.fixed or given.bounds or monotone_variables(formula)
    if constrained and formula.instruments:
        raise ArgumentError(
            "Two-stage least squares takes no monotone=, bounds= or fixed=. Remove them. "
            "For a known coefficient, write offset(0.5 * x)."
        )
    if constrained and family.is_multiclass and not family.is_ordinal:
        raise ArgumentError(
            f"A {family.name} model has coefficients for each class, so it takes no "
            "monotone=, bounds= or fixed=. Remove them, or use family='ordinal'."
        )


def _places(design: Design, argument: str, names: Sequence[str]) -> np.ndarray:
    if not names:
        return np.zeros(0, np.intp)
    if INTERCEPT in names and any(term.smooth == "te" for term in design.formula.terms):
        raise ArgumentError(
            f"{argument} cannot name the Intercept beside te(), which is centred by moving "
            f"it. Leave it out of {argument}, or use s() terms."
        )
    smooths = [at for at, term in enumerate(design.formula.terms) if term.smooth]
    known = {name: at for name, at, term in zip(*design.columns) if term not in smooths}
    family = design.layout.inputs.family
    if family and family.is_ordinal:
        known.pop(INTERCEPT, None)
    for name in names:
        if name not in known:
            own = [
                other for other in known if other.startswith(f"{name.split('[')[0]}[")
            ]
            listed = ", ".join(map(repr, (own or list(known))[:6]))
            raise ArgumentError(
                f"{argument} names {name!r}, which is no coefficient of this model."
                f"{suggestion(name, known)} Spell it as coef does, such as {listed}."
                + (" A reference level has none." if own else "")
            )
    return np.array([known[name] for name in names], np.intp)


def inequalities(design: Design, given: Constraints) -> Rows | None:
    """All the inequalities on the coefficients that are not fixed, if there are any."""
    blocks, variables = (
        [*_bounds(design, given.bounds)],
        monotone_variables(design.formula),
    )
    parts = _PARTS_WITH_PENALTY if design.every_level else _PARTS_IN_MODEL
    for variable in variables:
        blocks += _monotone(design, variable, min(_PARTS, parts // len(variables)))
    if not any(len(block.lower) for block in blocks):
        return None
    columns = np.unique(np.concatenate([block.columns for block in blocks]))
    if len(columns) > MOST_CONSTRAINED:
        raise _too_many()
    lower = np.concatenate([block.lower for block in blocks])
    matrix, row = np.zeros((len(lower), len(columns))), 0
    for block in blocks:
        own = slice(row, row + len(block.lower))
        matrix[own, np.searchsorted(columns, block.columns)] = block.matrix
        row = own.stop
    values = np.zeros(design.width)
    fixed = given.fixed_columns(design)
    values[fixed] = list(given.fixed.values())
    lower -= matrix @ values[columns]
    # A reference level is zero, as is what is left of a fixed coefficient.
    unknown = np.isin(columns, design.columns.indices) & ~np.isin(columns, fixed)
    return Rows(columns[unknown], matrix[:, unknown], lower)


def _too_many() -> FormulaError:
    return FormulaError(
        f"monotone= and bounds= can hold {MOST_CONSTRAINED:,} coefficients. "
        "Use fewer levels or knots, or bands from cut()."
    )


def _bounds(
    design: Design, bounds: Mapping[str, tuple[float, float]]
) -> Iterator[Rows]:
    for column, (low, high) in zip(
        _places(design, "bounds", list(bounds)), bounds.values()
    ):
        for sign, end in ((1.0, low), (-1.0, high)):
            if math.isfinite(end):
                yield Rows(
                    np.array([column]), np.array([[sign]]), np.array([sign * end])
                )


def _monotone(design: Design, variable: Variable, parts: int) -> list[Rows]:
    """A variable's whole effect is monotone in each cell of the factors that it meets."""
    products = [p for p in design.products if variable in (v for v, _ in p.piece)]
    own = design.layout.factor_rows.get(variable.name)
    if any(p.numbers or len(p.curves) > (own is None) for p in products):
        raise FormulaError(
            f"{variable.name} is multiplied by a number, whose sign could turn it. A "
            "monotone term may only interact with factors."
        )
    others = sorted({at for p in products for at in p.factors if at != own})
    sizes = [design.factors[at].size for at in others]
    size = (
        design.curves[variable.name].size if own is None else design.factors[own].size
    )
    if size * math.prod(sizes) > MOST_CONSTRAINED:
        raise _too_many()
    rises = (
        _slopes(design.curves[variable.name], parts // math.prod(sizes))
        if own is None
        else _steps(design.factors[own])
    )
    if variable.monotone == "decreasing":
        rises = -rises
    found = []
    for cell in itertools.product(*map(range, sizes)) if products else ():
        levels = dict(zip(others, cell))
        columns = np.concatenate([_columns(design, p, levels) for p in products])
        found.append(Rows(columns, np.tile(rises, len(products)), np.zeros(len(rises))))
    return found


def _columns(design: Design, product: Product, levels: Mapping[int, int]) -> np.ndarray:
    """A product's columns at these levels, along its curve or its one other factor."""
    shape = [curve.size for _, curve in product.curves]
    shape += [design.factors[at].size for at in product.factors]
    chosen = [levels.get(at, slice(None)) for at in product.factors]
    return np.r_[product.span].reshape(shape)[..., *chosen].ravel()


def _steps(factor: Factor) -> np.ndarray:
    """Each level less the one before. `(missing)` and `(other)` have no place in the order."""
    ordered = [at for at, label in enumerate(factor.labels) if label.is_valid]
    return np.diff(np.eye(factor.size)[ordered], axis=0)


def _slopes(curve: Curve, total_parts: int) -> np.ndarray:
    """The Bernstein coefficients of a spline's derivative, as mixes of its columns.

    Its last piece is a straight line, whose slope is that at the end of the piece before.
    """
    degree = curve.table.shape[2] - 2  # of the derivative
    parts = max(total_parts // len(curve.starts), 1) if degree > 1 else 1
    # A polynomial's Bernstein coefficients follow from its values at `degree + 1` points.
    shares, powers = np.linspace(0, 1, degree + 1)[:, None], np.arange(degree + 1)
    binomials = np.array([math.comb(degree, n) for n in powers])
    from_values = np.linalg.inv(
        binomials * shares**powers * (1 - shares) ** (degree - powers)
    )
    rows: list[np.ndarray] = []
    for width, first, table in zip(np.diff(curve.starts), curve.first, curve.table):
        for part in range(parts if width > 0 else 0):
            t = (part + shares) * width / parts / curve.unit
            values = np.zeros((degree + 1, curve.size))
            values[:, first : first + len(table)] = (
                (powers + 1) * t**powers @ table[:, -2::-1].T
            )
            # The first coefficient is the last of the part before, where the slope is smooth.
            rows.append((from_values @ values)[1 if rows and degree else 0 :])
    slopes = np.vstack(rows)
    slopes /= np.abs(slopes).max(axis=1, keepdims=True)
    return np.where(np.abs(slopes) > _ROUNDING, slopes, 0.0)
