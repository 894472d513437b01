"""What absorbed effects cost in degrees of freedom, and what they leave undetermined."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.passes.components import are_tied, connected_components
from fastglm.passes.cross_products import CrossProducts, EqualWeights
from fastglm.passes.pairs import sum_graph
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Job, together
from fastglm.solve.normal_equations import NormalEquations
from fastglm.solve.pair_planning import pair_plan
from fastglm.solve.reduced_system import reciprocals

# A row of two levels from neighbouring components moves this far along a null direction.
_UNDETERMINED = 1e3
# A random null direction moves all the fitted rows by at most this sum of squares. It is
# then stretched, so that no fitted row nears the bound of 1, and about one undetermined
# row in `_STRETCH` stays within it.
_SQUARED_MOVES, _STRETCH = 1e-13, 1e5

Components = dict[tuple[int, int], np.ndarray]


def _intercepts(design: Design) -> list[int]:
    """The places of the intercepts among the absorbed products."""
    return [at for at, effect in enumerate(design.absorbed) if effect.indicator]


def with_first_levels_at_zero(design: Design, predictor: Predictor) -> Predictor:
    """The same fit, in which the constant has taken each factor's first estimated effect."""
    coefficients = predictor.coefficients.copy()
    plain = predictor.basis.to_plain(coefficients)
    for effect in (effect for effect in design.absorbed if effect.indicator):
        own = plain[0, effect.span]
        first = own[np.argmax(~np.isnan(own))]
        coefficients[0, effect.span] -= first
        coefficients[0, 0] += first
    return replace(predictor, coefficients=coefficients)


def absorbed_components(design: Design) -> Job[Components]:
    """For each two absorbed products of intercepts, the component of each of their levels."""
    effects = design.absorbed
    pairs = list(combinations(_intercepts(design), 2))
    found = yield from connected_components(
        [(effects[a], effects[b]) for a, b in pairs]
    )
    return dict(zip(pairs, found))


def effects_rank(design: Design, levels: list[int], components: Components) -> int:
    """The degrees of freedom of the absorbed products, with this many `levels` in use.

    That is all the levels, less the connected components of the first two factors, less
    one for each further factor. A factor that another refines counts nothing, and every
    slope counts one, as in fixest.
    """
    counts, coarse = {}, set()
    for (a, b), parts in components.items():
        counts[a, b] = int(parts.max()) + 1
        if counts[a, b] in (levels[a], levels[b]):
            coarse.add(b if counts[a, b] == levels[b] else a)
    kept = [at for at in _intercepts(design) if at not in coarse]
    shared = counts[kept[0], kept[1]] + len(kept) - 2 if len(kept) > 1 else 0
    return sum(levels) - sum(levels[at] for at in coarse) - shared


def null_directions(design: Design, components: Components) -> list[np.ndarray]:
    """For each pair of factors that falls apart, a direction that changes no fitted row.

    It moves exactly the rows whose two levels lie in different components.
    """
    found = []
    for (a, b), parts in components.items():
        if parts.max() > 0:
            first, second = design.absorbed[a], design.absorbed[b]
            direction = np.zeros(design.width)
            direction[first.span] = _UNDETERMINED * parts[: first.size]
            direction[second.span] = -_UNDETERMINED * parts[first.size :]
            found.append(direction)
    return found


def is_pairwise(design: Design) -> Job[bool]:
    """Whether these rows, such as a sample's, prove that `null_directions` are all there are.

    They do if all the factors but two have levels that are tied together.
    """
    effects = sorted(design.absorbed, key=lambda effect: -effect.size)
    if any(effect.numbers for effect in effects):
        return len({effect.factors for effect in effects}) == 1
    while len(effects) > 2:
        smallest = effects.pop()
        if not (yield from are_tied(smallest, effects)):
            return False
    return True


def random_null_direction(
    design: Design, basis: Basis, effects: np.ndarray
) -> Job[list[np.ndarray] | None]:
    """A direction among the `effects` that moves every row whose prediction is undetermined.

    It is what least squares on the fitted rows cannot recover of random effects. The list
    is empty if that moves no row at all. None means that the pairs of levels are too many.
    """
    request, products = (
        pair_plan(design).fullest,
        CrossProducts(design, basis, EqualWeights()),
    )
    if any(effect.start not in request.starts for effect in design.absorbed):
        return None
    request = request._replace(starts=tuple(p.start for p in design.absorbed))
    border, graph = yield from together(products.border(), sum_graph(products, request))
    if len(graph.products) < len(design.absorbed):
        return None
    border["graph"], squares = graph, border["expected"].diagonal()
    units = np.ones(design.width)  # the size of each column's values
    for effect in design.absorbed:
        rows = design.factors[effect.factors[0]].rows
        units[effect.span] = (
            np.sqrt(squares[effect.span] / rows) if effect.numbers else 1
        )
    direction = np.zeros((1, design.width))
    normal = np.random.default_rng(0).normal(size=len(effects))
    direction[0, effects] = normal * reciprocals(units[effects])
    equations = NormalEquations.among(products, border, effects)
    for _ in range(2):  # the second round removes the rounding of the first
        images = yield from products.times(direction)
        found = yield from equations.solve(
            images, lambda iterate: iterate.error <= _SQUARED_MOVES
        )
        direction -= found.x
    null = _STRETCH * direction[0]
    reach = sum(
        np.ptp(null[p.span]) if p.indicator else np.abs(null * units)[p.span].max()
        for p in design.absorbed
    )
    return [null] if reach > 1 else []
