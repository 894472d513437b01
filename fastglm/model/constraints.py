"""What a fit's constraints mean for its named coefficients."""

import math
from typing import NamedTuple

import numpy as np

from fastglm.design.constraints import Constraints
from fastglm.design.matrix import Design
from fastglm.solve.inequalities import independent

# A coefficient is pinned if the active constraints leave less than this share of it.
_NOTHING_LEFT = 1e-10


class Held(NamedTuple):
    """Marks among the named coefficients.

    An `active` one is fixed, or part of an active constraint. A `pinned` one is set by
    the constraints alone. Given all the others, the constraints set the `dependent` ones.
    """

    active: np.ndarray
    pinned: np.ndarray
    dependent: np.ndarray


def held(design: Design, constraints: Constraints, indices: np.ndarray) -> Held:
    """Which of the parameters at `indices` a model's constraints hold."""
    columns, rows = constraints.columns, constraints.active
    chosen = [columns[:0]] * 3
    if len(rows):
        shares = (np.linalg.qr(rows.T)[0] ** 2).sum(axis=1)
        chosen = [
            columns[rows.any(axis=0)],
            columns[shares > 1 - _NOTHING_LEFT],
            columns[independent(rows.T)],
        ]
    fixed = constraints.fixed_columns(design)
    return Held(*(np.isin(indices, np.r_[own, fixed]) for own in chosen))


def on_bounds(
    design: Design, constraints: Constraints, named: np.ndarray
) -> np.ndarray:
    """The named coefficients within their bounds.

    One whose column the fit has centred or mixed comes back from that with rounding.
    """
    if not constraints.bounds:
        return named
    anything = -math.inf, math.inf
    ends = [constraints.bounds.get(name, anything) for name in design.columns.names]
    return np.clip(named, *np.transpose(ends))


def active_names(design: Design, marks: Held) -> list[str]:
    """See `Model.active`."""
    names, terms = [], design.formula.terms
    for at in np.flatnonzero(marks.active):
        term = design.columns.terms[at]
        in_smooth = term >= 0 and terms[term].smooth
        names.append(terms[term].name if in_smooth else design.columns.names[at])
    return list(dict.fromkeys(names))


def described(constraints: Constraints) -> str:
    """The fixed values and the bounds, as a summary lists them."""
    parts = [f"{name} = {value:g}" for name, value in constraints.fixed.items()]
    for name, (low, high) in constraints.bounds.items():
        left = f"{low:g} <= " if low > -math.inf else ""
        right = f" <= {high:g}" if high < math.inf else ""
        parts.append(f"{left}{name}{right}")
    return ", ".join(parts)
