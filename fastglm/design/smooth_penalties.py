"""A design's smooths, and the penalties whose weights REML chooses."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastglm.design.matrix import Design, Product
from fastglm.design.smooths import roughness


class Smooth(NamedTuple):
    """One curve or surface: a smooth term, or its part for one `level` of a factor.

    `columns` are places in a block, with the last curve's varying fastest.
    """

    name: str
    product: Product
    columns: np.ndarray
    level: int | None = None


class TermPenalty(NamedTuple):
    """A diagonal penalty with a smoothing parameter of its own: `weights` on `columns`."""

    name: str
    columns: np.ndarray
    weights: np.ndarray


def smooths(design: Design) -> Iterator[Smooth]:
    """The smooths in the formula's order."""
    for product in design.products:
        if not product.smooth:
            continue
        name, columns = design.formula.terms[product.term].name, np.r_[product.span]
        if not product.factors:
            yield Smooth(name, product, columns)
            continue
        for at, level in enumerate(design.factors[product.factors[0]].names):
            yield Smooth(f"{name}[{level}]", product, columns[at :: product.cells], at)


def smoothing_penalties(design: Design) -> tuple[TermPenalty, ...]:
    """One for each curve of each smooth, and a ridge for each random effect.

    That of a tensor product's margin adds up the roughness along that margin, at each
    knot of the others.
    """
    penalties = []
    for smooth in smooths(design):
        curves = [curve for _, curve in smooth.product.curves]
        for margin in range(len(curves)):
            factors = (
                roughness(curve) if at == margin else np.ones(curve.size)
                for at, curve in enumerate(curves)
            )
            weights = reduce(np.kron, factors)
            name = f"{smooth.name}[{margin + 1}]" if len(curves) > 1 else smooth.name
            rough = weights > 0
            penalties.append(TermPenalty(name, smooth.columns[rough], weights[rough]))
    for effect, own in zip(design.formula.random, design.random):
        penalties.append(TermPenalty(effect.name, np.r_[own.span], np.ones(own.size)))
    return tuple(penalties)
