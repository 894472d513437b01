"""Solves `X'WX x = right` for parameters that are too many for a dense matrix.

With absorbed effects, the pairs of levels that a pass has summed may be all of `X'WX`.
Then the driver solves it alone. Otherwise conjugate gradients take a pass for each
iteration, and whatever is known of the matrix preconditions them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastglm.kernels.lanes import LANES
from fastglm.passes.cross_products import CrossProducts, Curvatures, PriorWeights
from fastglm.passes.effect_products import times_effects
from fastglm.passes.pairs import sum_graph
from fastglm.passes.sweep import Job, Sums, together
from fastglm.solve.conjugate_gradients import Iterate, Operator, conjugate_gradients
from fastglm.solve.elimination import Elimination
from fastglm.solve.pair_planning import pair_plan
from fastglm.solve.preconditioner import GraphPreconditioner, Preconditioner

# Well-connected factors need fewer iterations than this. Others get their pairs summed.
MOST_PASSES_WITHOUT_PAIRS = 12
# From this many directions on, looking their levels up together is quicker.
_SEVERAL = 3

Done = Callable[[Iterate], np.ndarray]


class Penalised(NamedTuple):
    """A penalty's Hessian, as its `diagonal` and as a product with each row.

    `projected` keeps a preconditioner off the directions that only the penalty curves.
    """

    diagonal: np.ndarray
    times: Operator
    projected: Callable[[Operator], Operator]


class _SlowError(Exception):
    """Ends conjugate gradients that more pairs would speed up."""


def with_cheapest_weights(products: CrossProducts) -> CrossProducts:
    """The same matrix. The working weights of least squares need no predictor."""
    weights = products.weights
    if isinstance(weights, Curvatures) and weights.predictor.family.quadratic:
        return replace(products, weights=PriorWeights())
    return products


def summed_border(products: CrossProducts) -> Job[Sums]:
    """`CrossProducts.border`, with the `graph` of any absorbed effects."""
    if not products.design.absorbed:
        return (yield from products.border())
    request = pair_plan(products.design).first
    border, graph = yield from together(products.border(), sum_graph(products, request))
    border["graph"] = graph
    return border


@dataclass(frozen=True, eq=False)
class NormalEquations:
    """The equations of the `wanted` parameters, with all others held at zero.

    `border` is as from `summed_border`, and may hold the expected Hessian where
    `products` is the observed one. It keeps what is worked out, for later systems.
    """

    products: CrossProducts
    border: Sums
    wanted: np.ndarray
    penalty: Penalised | None = None

    @classmethod
    def among(
        cls, products: CrossProducts, border: Sums, indices: np.ndarray
    ) -> "NormalEquations":
        """The equations of the parameters at these indices, without a penalty."""
        wanted = np.zeros(products.size, bool)
        wanted[indices] = True
        return cls(products, border, wanted)

    def solve(
        self,
        right: np.ndarray,
        done: Done,
        least: float = 1.0,
        hint: np.ndarray | None = None,
    ) -> Job[Iterate]:
        """As `conjugate_gradients`. The residual means nothing where `x` is held at zero."""
        design, border = self.products.design, self.border
        if "graph" not in border:
            inverse = Preconditioner(design, border, self.wanted, self._ridge)
            return (yield from self._iterated(inverse, right, done, least, hint))
        elimination = self._elimination()
        if self._is_summed and not (self.wanted & ~elimination.columns).any():
            return elimination.solve(right, done)._replace(least=1.0)
        by_graph = GraphPreconditioner(
            design, border, self.wanted, self._ridge, elimination
        )
        fullest = pair_plan(design).fullest
        most = None if border["graph"].request == fullest else MOST_PASSES_WITHOUT_PAIRS
        try:
            return (yield from self._iterated(by_graph, right, done, least, hint, most))
        except _SlowError:
            border["graph"] = yield from sum_graph(self._expected, fullest)
            del border["elimination"]
        return (yield from self.solve(right, done))

    @property
    def _ridge(self) -> np.ndarray:
        return self.penalty.diagonal if self.penalty else np.zeros(len(self.wanted))

    @property
    def _expected(self) -> CrossProducts:
        """The matrix whose border is known: `products` itself, unless that is observed."""
        weights = self.products.weights
        if (
            isinstance(weights, Curvatures)
            and weights.kind != "expected"
            and len(weights.predictor.family.curvatures) > 1
        ):
            return replace(self.products, weights=Curvatures(weights.predictor))
        return self.products

    @property
    def _is_summed(self) -> bool:
        """Whether the border and the graph belong to the very matrix to be solved."""
        has_auxiliary = len(self.wanted) > self.products.design.width
        return self._expected is self.products and not (self.penalty or has_auxiliary)

    @cached_property
    def _has_only_effects(self) -> bool:
        """Whether nothing is wanted but the constant and absorbed effects."""
        design, is_scalar = self.products.design, self.products.weights.shape == (1, 0)
        if self.penalty or not (design.formula.absorbs_intercept and is_scalar):
            return False
        effects = sum(np.count_nonzero(self.wanted[p.span]) for p in design.absorbed)
        return bool(effects == np.count_nonzero(self.wanted[1:]))

    def _elimination(self) -> Elimination:
        design, border = self.products.design, self.border
        wanted, ridge = self.wanted[: design.width], self._ridge[: design.width]
        known = border.get("elimination")
        if known is None or not known.suits(wanted):
            known = Elimination(design, border["expected"], border["graph"], wanted)
            border["elimination"] = known
        return known.restricted(wanted, ridge)

    def _iterated(
        self,
        inverse: Operator,
        right: np.ndarray,
        done: Done,
        least: float,
        hint: np.ndarray | None,
        most: int | None = None,
    ) -> Job[Iterate]:
        """Conjugate gradients on the rows, for at `most` so many passes."""
        matrix, penalty, passes = with_cheapest_weights(self.products), self.penalty, 0

        def times(directions: np.ndarray) -> Job[np.ndarray]:
            nonlocal passes
            if passes == most:
                raise _SlowError
            passes += 1
            if _SEVERAL <= len(directions) <= LANES and self._has_only_effects:
                return (yield from times_effects(matrix, directions))
            products = yield from matrix.times(directions)
            return products + penalty.times(directions) if penalty else products

        inverse = penalty.projected(inverse) if penalty else inverse
        return conjugate_gradients(times, inverse, right, done, least, hint)
