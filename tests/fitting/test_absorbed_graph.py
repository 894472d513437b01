"""Effects that are absorbed on the graph of observed pairs, by every route to them."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import splu

import fastglm
from fastglm.solve import (
    elimination,
    information,
    normal_equations,
    pair_planning,
    reduced_system,
)

ITERATED = {(reduced_system, "MOST_DENSE"): 0, (elimination, "_MOST_DENSE"): 0}
LATE = {(pair_planning, "_FEW_BYTES"): -1}
HASHED = {(pair_planning, "_FEW_CELLS"): 0, (pair_planning, "_CELLS_PER_ROW"): 0}
ROUTES = {
    "dense": {},
    "hashed": HASHED,
    "iterated": ITERATED,
    "in two steps": ITERATED
    | {
        (reduced_system, "_FEW_PRODUCTS"): 0,
        (reduced_system, "_PRODUCTS_PER_ENTRY"): 0,
    },
    "factorised": ITERATED
    | {(reduced_system.SchurComplement, "is_worth_factorising"): 1},
    "pairs once slow": LATE | {(normal_equations, "MOST_PASSES_WITHOUT_PAIRS"): 2},
    "no pairs": LATE | {(normal_equations, "MOST_PASSES_WITHOUT_PAIRS"): 10**6},
    "a slope at a time": LATE
    | {(information, "_MOST_ENTRIES"): 1, (information, "_ENTRY_BYTES"): np.inf},
    "pairs given up": HASHED
    | {
        (pair_planning, "_distinct"): lambda *_: 0,
        (pair_planning, "_BUDGET_SHARE"): 0,
        (pair_planning, "_LEVEL_BYTES"): 60,
    },
}


def careers(seed, workers=60, firms=12, years=5):
    """Workers who seldom move, and only among the even firms or among the odd ones."""
    rng = np.random.default_rng(seed)
    moves = 2 * (rng.random((workers, years)) < 0.2)
    moves[:, 0] = rng.integers(firms, size=workers)
    worker, year = np.divmod(np.arange(workers * years), years)
    firm = moves.cumsum(axis=1).ravel() % firms
    data = pd.DataFrame({"worker": worker, "firm": firm, "year": year})
    level = rng.normal(0, 0.3, workers)[worker] + rng.normal(0, 0.3, firms)[firm]
    for name in "xzv":
        data[name] = rng.normal(level)
    data["g"], data["w"] = rng.integers(3, size=len(data)), rng.uniform(1, 2, len(data))
    data["y"] = 1.0 + rng.poisson(np.exp(2 + level + 0.2 * data.x))
    return data[rng.random(len(data)) < 0.85]


def indicators(data, *keys):
    cells = (data.groupby(key.split("^")).ngroup() for key in keys)
    return np.hstack([pd.get_dummies(cell).to_numpy(float) for cell in cells])


def basis(columns):
    u, s, _ = np.linalg.svd(columns, full_matrices=False)
    return u[:, s > 1e-9 * s[0]]


FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=4, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.integers(0, 10**6), st.sampled_from(list(FAMILIES)), st.booleans())
def test_every_route_gives_the_fit_with_dummies(route, seed, family, trends):
    data = careers(seed)
    effects = indicators(data, "worker", "firm", "year")
    if trends:
        effects = np.c_[effects, indicators(data, "firm") * data[["year"]].to_numpy()]
    X = np.c_[data[["x", "z", "v"]], indicators(data, "g")[:, 1:], basis(effects)]
    expected = sm.GLM(data.y, X, FAMILIES[family], var_weights=data.w).fit(tol=1e-13)
    formula = f"y ~ x + z + v + C(g) | worker + firm{'[year]' * trends} + year"
    with pytest.MonkeyPatch.context() as patch:
        for (owner, name), value in ROUTES[route].items():
            patch.setattr(owner, name, value)
        model = fastglm.fit(formula, data, family=family, weights="w")
    errors = np.sqrt(expected.normalized_cov_params.to_numpy().diagonal()[:5])
    assert (
        np.abs(model.coef.to_numpy() - expected.params[:5]).max() < 1e-4 * errors.min()
    )
    unscaled = model.table().iloc[:, 1] / np.sqrt(model.dispersion)
    np.testing.assert_allclose(unscaled, errors, rtol=1e-3)
    np.testing.assert_allclose(model.predict(data), expected.fittedvalues, rtol=1e-4)


def chain(firms):
    """Each worker joins one firm to the next, which is the weakest connection there is."""
    rng = np.random.default_rng(firms)
    worker = np.repeat(np.arange(firms - 1), 4)
    data = pd.DataFrame({"worker": worker, "firm": worker + np.arange(len(worker)) % 2})
    data["x"] = rng.normal(np.sin(data.firm / 50))
    data["y"] = 1 + rng.poisson(np.exp(2 + 0.2 * data.x))
    return data


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_passes_do_not_grow_with_a_chain_of_firms(family):
    short, long = (
        fastglm.fit("y ~ x | worker + firm", chain(firms), family=family)
        for firms in (20, 4000)
    )
    assert long.passes <= short.passes + 3


def test_a_long_chain_is_solved_exactly():
    data, rows = chain(4000), np.arange(4 * 3999)
    workers, firms = (
        sparse.csc_array((np.ones(len(rows)), (rows, data[name])))
        for name in ("worker", "firm")
    )
    X = sparse.hstack([data[["x"]].to_numpy(), workers, firms[:, 1:]], "csc")
    expected = splu((X.T @ X).tocsc()).solve(X.T @ data.y.to_numpy(float))
    model = fastglm.fit("y ~ x | worker + firm", data)
    np.testing.assert_allclose(model.predict(data), X @ expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=15, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    st.integers(0, 10**6),
    st.sampled_from(["a + b + c", "a^b + b^c + a^c", "a + b + cohort"]),
    st.sampled_from([15, 30, 150]),
)
def test_a_prediction_is_refused_just_where_the_fitted_rows_do_not_span_it(
    seed, effects, rows
):
    cells = pd.DataFrame(np.indices((6, 6, 6)).reshape(3, -1).T, columns=list("abc"))
    cells["cohort"] = cells.a - cells.b
    cells["y"] = np.random.default_rng(seed).normal(size=len(cells))
    fitted = cells.sample(rows, random_state=seed)
    X = indicators(cells, *effects.split(" + "))
    spanned = basis(X[fitted.index].T)
    determined = np.abs(X - X @ spanned @ spanned.T).max(axis=1) < 1e-8
    found = fastglm.fit(f"y ~ 1 | {effects}", fitted).predict(cells, unseen="nan")
    np.testing.assert_array_equal(np.isfinite(found), determined)
