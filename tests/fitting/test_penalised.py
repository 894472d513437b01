"""Penalised fits meet the optimality conditions on all rows, by every solver."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fastglm
from fastglm import ElasticNet, GroupLasso, Lasso, Ridge
from fastglm.fitting import problem

TERMS = "x + big + noise + region + city + x:region"
# Each row's loss from its response, its linear predictors and the fitted family.
LOSSES = {
    "gaussian": ("normal", lambda y, e, f: (y - e)[:, 0] ** 2 / 2),
    "poisson": ("count", lambda y, e, f: (np.exp(e) - y * e)[:, 0]),
    "binomial": ("sold", lambda y, e, f: (np.logaddexp(0, e) - y * e)[:, 0]),
    "gamma": ("cost", lambda y, e, f: (y * np.exp(-e) + e)[:, 0]),
    "tweedie(1.5)": (
        "count",
        lambda y, e, f: 2 * (y * np.exp(-e / 2) + np.exp(e / 2))[:, 0],
    ),
    "negative_binomial": (
        "count",
        lambda y, e, f: -stats.nbinom.logpmf(y, f, f / (f + np.exp(e)))[:, 0],
    ),
    "beta": (
        "s1",
        lambda y, e, f: (
            -stats.beta.logpdf(y, f * special.expit(e), f * special.expit(-e))[:, 0]
        ),
    ),
    "multinomial": (
        "cbind(c1, c2, c3)",
        lambda y, e, f: -(y * special.log_softmax(e, axis=1)).sum(axis=1),
    ),
    "dirichlet": (
        "cbind(s1, s2, s3)",
        lambda y, e, f: (
            (special.gammaln(np.exp(e)) - np.exp(e) * np.log(y)).sum(axis=1)
            - special.gammaln(np.exp(e).sum(axis=1))
        ),
    ),
}
PENALTIES = [
    Ridge(0.01),
    Lasso(0.004),
    ElasticNet(0.01, 0.3, standardize=True, free=["x"]),
    GroupLasso(0.004, weights={"city": 0.5}),
    GroupLasso(0.01, standardize=True, free=["region"]),
]


def sample(rows, cities=12, seed=0):
    rng = np.random.default_rng(seed)
    city, x = rng.integers(cities, size=rows), rng.normal(size=rows)
    big = rng.normal(500, 40, rows)
    eta = 0.4 * x + (big - 500) / 200 + (city % 3) / 4 + 0.5 * (city % 7 == 0) - 0.3
    shares = rng.gamma(np.exp(np.c_[1 + eta, 1 - eta / 2, 1 + 0 * eta]))
    shares /= shares.sum(axis=1, keepdims=True)
    return pd.DataFrame(
        {
            "x": x,
            "big": big,
            "noise": rng.uniform(size=rows),
            "city": [f"c{at:04}" for at in city],
            "region": np.array(["n", "s", "w"])[city % 3],
            "w": rng.uniform(0.5, 3, rows),
            "n": rng.integers(1, 4, rows),
            "normal": eta + rng.normal(size=rows),
            "count": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, rows)),
            "sold": 1 * (rng.uniform(size=rows) < special.expit(eta)),
            "cost": rng.gamma(2, np.exp(eta) / 2),
            **dict(zip(["s1", "s2", "s3"], shares.T)),
            **dict(zip(["c1", "c2", "c3"], rng.multinomial(1, shares).T)),
        }
    )


SMALL = sample(600)


def column(frame, name):
    out = np.ones(len(frame))
    for part in name.split(":") if name != "Intercept" else ():
        variable, _, level = part.rstrip("]").replace("[T.", "[").partition("[")
        out = out * (frame[variable] == level if level else frame[variable]).to_numpy()
    return out


def assert_optimal(model, frame, family, penalty, weight=None):
    """No coefficient's subgradient is off by more than 0.001 of its sampling noise."""
    response, loss = LOSSES[family]
    y = frame[response.removeprefix("cbind(").rstrip(")").split(", ")].to_numpy()
    share = np.ones(len(frame)) if weight is None else np.asarray(weight, float)
    total, share = share.sum(), share / share.sum()
    names = model.coef.index
    X = np.column_stack([column(frame, name) for name in names])
    b = model.coef.to_numpy().reshape(len(names), -1)
    extra = getattr(model.family, "theta", getattr(model.family, "precision", None))
    eta, steps = X @ b, 1e-5 * np.eye(b.shape[1])
    slopes = [loss(y, eta + h, extra) - loss(y, eta - h, extra) for h in steps]
    means = share @ X
    spread = np.sqrt(share @ (X - means) ** 2)
    gradient = (X - means * (spread > 1e-9)).T @ (share * slopes).T / 2e-5
    bound = 1e-3 * np.where(spread > 1e-9, spread, 1) / np.sqrt(total)
    terms = names.str.replace(r"\[.*?\]", "", regex=True)
    for term in terms.unique():
        at = np.asarray(terms == term)
        free = term == "Intercept" or term in penalty.free
        alpha = 0 if free else penalty.alpha * penalty.weights.get(term, 1)
        unit = (spread[at] if penalty.standardize else np.ones(at.sum()))[:, None]
        g, z = gradient[at], b[at] * unit
        if not isinstance(penalty, GroupLasso):
            l1 = alpha * penalty.lasso_share * unit
            g = g + alpha * (1 - penalty.lasso_share) * unit * z
            off = np.where(z, g + l1 * np.sign(z), np.maximum(np.abs(g) - l1, 0))
        elif z.any():
            off = g + alpha * np.sqrt(at.sum()) * unit * z / np.linalg.norm(z)
        else:
            off = g * max(1 - alpha * np.sqrt(at.sum()) / np.linalg.norm(g / unit), 0)
        assert (np.abs(off) <= bound[at, None]).all(), term
    if extra:
        rise = loss(y, eta, extra * 1.00001) - loss(y, eta, extra / 1.00001)
        assert abs(share @ rise / 2e-5) < 1e-3 / np.sqrt(total)


def fit(frame, family, penalty, terms=TERMS, **options):
    formula = f"{LOSSES[family][0]} ~ {terms}"
    return fastglm.fit(formula, frame, family=family, penalty=penalty, **options)


@pytest.fixture(params=["narrow", "wide"])
def solver(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(problem, "MOST_NARROW", 0)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """More rows than a pilot holds, in files that differ in their levels."""
    frame, folder = sample(45_000, 30).sort_values("city"), tmp_path_factory.mktemp("l")
    for at in range(3):
        frame[at * 15_000 : (at + 1) * 15_000].to_parquet(folder / f"{at}.parquet")
    return frame, folder


@pytest.mark.parametrize("penalty", PENALTIES, ids=str)
@pytest.mark.parametrize("family", LOSSES)
def test_every_family_and_penalty_reaches_its_optimum(solver, family, penalty):
    model = fit(SMALL, family, penalty, freq_weights="n")
    assert_optimal(model, SMALL, family, penalty, SMALL.n)


@pytest.mark.parametrize("penalty", PENALTIES[:4], ids=str)
@pytest.mark.parametrize(
    ("family", "memory"), [("poisson", "1MB"), ("gamma", None), ("multinomial", None)]
)
def test_the_optimum_is_that_of_all_rows(solver, lake, family, memory, penalty):
    frame, folder = lake
    model = fit(folder, family, penalty, weights="w", memory=memory)
    assert_optimal(model, frame, family, penalty, frame.w)
    assert (model.reads > 1) == bool(memory)


@pytest.mark.parametrize("penalty", PENALTIES[:4], ids=str)
@pytest.mark.parametrize("family", ["binomial", "multinomial"])
def test_wide_and_narrow_solvers_agree(monkeypatch, family, penalty):
    narrow = fit(SMALL, family, penalty)
    monkeypatch.setattr(problem, "MOST_NARROW", 0)
    wide = fit(SMALL, family, penalty)
    np.testing.assert_allclose(wide.predict(SMALL), narrow.predict(SMALL), atol=1e-4)
    assert wide.deviance == pytest.approx(narrow.deviance, rel=1e-5)


@pytest.mark.parametrize("penalty", [Ridge(1e-5), Lasso(3e-4)], ids=str)
def test_thousands_of_cities_nested_in_regions(penalty):
    frame = sample(5_000, 2_000)
    model = fit(frame, "poisson", penalty, "x + region + city")
    assert len(model.coef) > problem.MOST_NARROW
    assert_optimal(model, frame, "poisson", penalty)


@pytest.mark.parametrize("penalty", PENALTIES[:4], ids=str)
def test_without_an_intercept_every_column_is_penalised(solver, penalty):
    penalty = type(penalty)(0.02)
    frame = SMALL.assign(one="a")
    model = fit(frame, "poisson", penalty, "0 + x + city")
    X = np.column_stack([column(frame, name) for name in model.coef.index])
    b, pull = model.coef.to_numpy(), X.T @ (frame["count"] - model.predict(frame)) / 600
    # At an optimum, stretching b gains in the loss what it costs in the penalty.
    cost = penalty.lasso_share * np.abs(b).sum() + (1 - penalty.lasso_share) * b @ b
    if isinstance(penalty, GroupLasso):
        cost = abs(b[0]) + np.sqrt(12) * np.linalg.norm(b[1:])
    assert pull @ b == pytest.approx(0.02 * cost, rel=1e-4)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "gamma"])
def test_agrees_with_glum(family):
    glum = pytest.importorskip("glum")
    model = fit(SMALL, family, ElasticNet(0.02, 0.6), weights="w")
    X = np.column_stack([column(SMALL, name) for name in model.coef.index[1:]])
    peer = glum.GeneralizedLinearRegressor(
        family=family, alpha=0.02, l1_ratio=0.6, gradient_tol=1e-9
    ).fit(X, SMALL[LOSSES[family][0]].to_numpy(float), SMALL.w.to_numpy())
    np.testing.assert_allclose(
        model.coef, np.r_[peer.intercept_, peer.coef_], atol=2e-5
    )
    assert list(model.coef[1:] == 0) == list(peer.coef_ == 0)


@pytest.mark.parametrize("kind", [Ridge, Lasso, GroupLasso])
def test_alpha_zero_predicts_as_no_penalty_does(solver, kind):
    plain = fit(SMALL, "poisson", None, "x + city")
    model = fit(SMALL, "poisson", kind(0), "x + region + city")
    np.testing.assert_allclose(model.predict(SMALL), plain.predict(SMALL), rtol=1e-4)


@pytest.mark.parametrize("kind", [Ridge, Lasso, GroupLasso])
@pytest.mark.parametrize("standardize", [False, True])
def test_a_constant_column_gets_no_coefficient(solver, kind, standardize):
    frame = SMALL.assign(flat=0.3, only="a")
    penalty = kind(0.01, standardize=standardize)
    model = fit(frame, "poisson", penalty, "x + flat + only + city")
    rest = fit(frame, "poisson", penalty, "x + city")
    np.testing.assert_allclose(model.coef[["flat", "only[a]"]], 0, atol=1e-6)
    np.testing.assert_allclose(model.predict(frame), rest.predict(frame), rtol=1e-4)


@pytest.mark.parametrize("kind", [Ridge, Lasso, GroupLasso])
def test_a_penalty_tames_separation(solver, kind):
    frame = SMALL.assign(sold=1 * (SMALL.x > 0))
    assert_optimal(fit(frame, "binomial", kind(1e-4)), frame, "binomial", kind(1e-4))


@pytest.mark.parametrize("kind", [Ridge, Lasso])
def test_more_columns_than_rows(solver, kind):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(30, 80))).add_prefix("v")
    terms = " + ".join(frame)
    frame["normal"] = frame.v0 - frame.v1 + rng.normal(size=30)
    model = fit(frame, "gaussian", kind(0.003), terms)
    assert_optimal(model, frame, "gaussian", kind(0.003))


def test_a_start_changes_nothing(solver):
    start = fit(SMALL[:200], "poisson", Ridge(1e-3))
    model = fit(SMALL, "poisson", Lasso(0.01), start=start)
    assert_optimal(model, SMALL, "poisson", Lasso(0.01))


def test_a_wide_model_without_a_penalty_is_told_what_to_do():
    frame = pd.DataFrame({"y": np.arange(12_000.0), "id": np.arange(12_000)})
    with pytest.raises(fastglm.Error, match="absorb.*or add a penalty"):
        fastglm.fit("y ~ C(id)", frame)


def test_a_penalised_fit_has_no_standard_errors():
    with pytest.raises(fastglm.FormulaError, match="no standard errors"):
        fit(SMALL, "poisson", Ridge(1), cov="HC1")


def test_a_measurement_is_not_taken_for_a_multinomial_response():
    rows = pd.DataFrame(
        np.random.default_rng(0).normal(size=(60, 2)), columns=["y", "x"]
    )
    with pytest.raises(fastglm.DataError, match="60 classes"):
        fastglm.fit("y ~ x", rows, family="multinomial", penalty=fastglm.Ridge(1))
