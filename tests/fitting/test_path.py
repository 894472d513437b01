"""Paths equal separate fits, and so does their cross-validation."""

import dask
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import fastglm
from fastglm.fitting import problem
from tests.fitting.reference import pilot_of

FORMULA = "y ~ x + z + g"


def sample(rows, seed=0):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=rows), rng.integers(6, size=rows)
    return pd.DataFrame(
        {
            "y": rng.poisson(np.exp(0.3 * x + (g == 2) / 2) * rng.gamma(2, 0.5, rows)),
            "x": x,
            "z": rng.normal(5, 10, rows),
            "g": np.array(list("abcdef"))[g],
            "w": rng.uniform(0.5, 2, rows),
            "site": rng.integers(3, size=rows),
            "label": np.array(list("pqr"))[(x + rng.normal(size=rows) > 0) + g % 2],
        }
    )


SMALL = sample(500)


@pytest.fixture(autouse=True)
def small_pilot():
    """So that the larger of these data sets have a pilot, which guides their paths."""
    with pilot_of(10_000):
        yield


@pytest.fixture(params=["narrow", "wide"])
def solver(request, monkeypatch):
    if request.param == "wide":
        monkeypatch.setattr(problem, "MOST_NARROW", 0)


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    frame, folder = sample(30_000), tmp_path_factory.mktemp("lake")
    for at in range(3):
        frame[at::3].to_parquet(folder / f"{at}.parquet")
    return frame, folder


@pytest.mark.parametrize(
    "options",
    [{}, {"l1_ratio": 0.4, "weights": "w"}, {"standardize": True, "free": ["x"]}],
    ids=str,
)
@pytest.mark.parametrize("family", ["gaussian", "poisson", "negative_binomial"])
def test_the_first_alpha_is_the_least_that_leaves_all_zeros(solver, family, options):
    options = {"family": family, "folds": None, **options}
    path = fastglm.fit_path(FORMULA, SMALL, alphas=3, **options)
    below = fastglm.fit_path(FORMULA, SMALL, alphas=path.alphas[:1] * 0.999, **options)
    free = ["Intercept", *options.get("free", [])]
    assert not path.coef.drop(free).iloc[:, 0].any()
    assert below.coef.drop(free).iloc[:, 0].any()
    assert path.alphas[2] == pytest.approx(path.alphas[0] * 1e-4)
    assert path.best is path.cv_deviance is None


def test_the_ridge_starts_where_a_lasso_share_of_a_thousandth_would():
    lasso, ridge = (
        fastglm.fit_path(FORMULA, SMALL, l1_ratio=share, alphas=1, folds=None).alphas[0]
        for share in (1, 0)
    )
    X = pd.get_dummies(SMALL[["x", "z", "g"]], dtype=float)
    assert lasso == pytest.approx(abs((SMALL.y - SMALL.y.mean()) @ X).max() / 500)
    assert ridge == pytest.approx(1000 * lasso)


@pytest.mark.parametrize(
    ("response", "family"), [("y", "poisson"), ("label", "multinomial")]
)
def test_a_list_of_alphas_keeps_its_order(solver, response, family):
    alphas, formula = [0.01, 0.2, 0.001, 0.01], f"{response} ~ x + z + g"
    path = fastglm.fit_path(formula, SMALL, family=family, l1_ratio=0.5, alphas=alphas)
    assert list(path.alphas) == list(path.coef.columns) == alphas
    for at, alpha in enumerate(alphas):
        penalty = fastglm.ElasticNet(alpha, 0.5)
        alone = fastglm.fit(formula, SMALL, family=family, penalty=penalty)
        np.testing.assert_allclose(
            path.coef.iloc[:, at], alone.table().estimate, 0, 1e-4
        )
        assert path.models[at].deviance == pytest.approx(alone.deviance, rel=1e-5)
    assert path.best is path.models[np.argmin(path.cv_deviance)]


@pytest.mark.parametrize(("rows", "share"), [(500, 0), (500, 0.8), (25_000, 0.8)])
@pytest.mark.parametrize("family", ["gaussian", "poisson", "negative_binomial"])
def test_cv_deviance_is_that_of_separate_fits(solver, rows, share, family):
    """With as many folds as sites, each site is a fold."""
    frame, alphas = sample(rows), [0.1, 0.003]
    options = {"family": family, "weights": "w"}
    path = fastglm.fit_path(
        FORMULA,
        frame,
        l1_ratio=share,
        alphas=alphas,
        folds=3,
        fold_by="site",
        **options,
    )
    for alpha in alphas:
        total = 0
        for site, out in frame.groupby("site"):
            penalty = fastglm.ElasticNet(alpha, share)
            rest = frame[frame.site != site]
            model = fastglm.fit(FORMULA, rest, penalty=penalty, **options)
            total += out.w @ held_out_loss(out.y, model.predict(out), model.family)
        assert path.cv_deviance[alpha] == pytest.approx(total / frame.w.sum(), rel=1e-5)


def held_out_loss(y, mean, family):
    """The deviance; where theta is estimated, from the saturated Poisson model."""
    if family.name == "gaussian":
        return (y - mean) ** 2
    if theta := getattr(family, "theta", None):
        own = stats.nbinom.logpmf(y, theta, theta / (theta + mean))
        return 2 * (stats.poisson.logpmf(y, y) - own)
    return 2 * (special.xlogy(y, y / mean) - y + mean)


def test_folds_depend_on_neither_threads_nor_memory(lake):
    found = []
    for threads, memory in (1, None), (3, None), (2, "1MB"):
        with dask.config.set(num_workers=threads):
            path = fastglm.fit_path(FORMULA, lake[1], alphas=[0.01], memory=memory)
        found.append([path.cv_deviance.iloc[0], path.cv_error.iloc[0]])
    np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=1e-5)


def test_the_default_path_reads_a_streamed_lake_at_most_15_times(lake):
    frame, folder = lake
    path = fastglm.fit_path(FORMULA, folder, family="poisson", memory="1MB")
    assert 1 < path.reads <= 15
    assert path.coef.shape == (9, 50)
    X = pd.get_dummies(frame[["x", "z", "g"]], dtype=float)
    for alpha, model in list(zip(path.alphas, path.models))[::7]:
        pull, b = (
            (frame.y - model.predict(frame)) @ X / 30_000,
            model.coef[1:].to_numpy(),
        )
        off = np.where(b, pull - alpha * np.sign(b), np.maximum(abs(pull) - alpha, 0))
        assert (abs(off) < 1e-3 * X.std() / np.sqrt(30_000)).all()


def test_a_level_that_one_fold_holds_has_no_effect_there(solver):
    formula, total = "y ~ x + C(site)", 0
    path = fastglm.fit_path(
        formula, SMALL, l1_ratio=0, alphas=[0.01], folds=3, fold_by="site"
    )
    for site, out in SMALL.groupby("site"):
        model = fastglm.fit(
            formula, SMALL[SMALL.site != site], penalty=fastglm.Ridge(0.01)
        )
        with pytest.warns(fastglm.FitWarning):
            total += ((out.y - model.predict(out, unseen="reference")) ** 2).sum()
    assert path.cv_deviance.iloc[0] == pytest.approx(total / 500, rel=1e-5)


def test_the_plot_draws_each_coefficient_and_the_deviance(tmp_path):
    pytest.importorskip("matplotlib")
    path = fastglm.fit_path(FORMULA, SMALL, alphas=4)
    figure = path.plot()
    figure.savefig(tmp_path / "path.png")
    top, bottom = figure.axes
    curves = {tuple(line.get_ydata()) for line in top.lines}
    assert {tuple(row[::-1]) for row in path.coef[1:].to_numpy()} <= curves
    assert list(bottom.lines[0].get_ydata()) == list(path.cv_deviance)[::-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": [0.1, -1]}, "alpha must be a number, 0 or more"),
        ({"alphas": [np.nan]}, "alpha must be"),
        ({"alphas": []}, "alphas is a count"),
        ({"alphas": 0.1}, "alphas is a count"),
        ({"alphas": True}, "alphas is a count"),
        ({"alphas": [[1], [1, 2]]}, "alpha"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"folds": 1}, "folds is None, or from 2"),
        ({"folds": 4, "fold_by": "site"}, "3 groups of site, too few for 4 folds"),
        ({"folds": None, "fold_by": "site"}, "needs folds"),
        ({"fold_by": "sight"}, "sight"),
        ({"free": ["xx"]}, "no term of the formula"),
        ({"free": ["x", "z", "g"]}, "no penalised term"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit_path(FORMULA, SMALL, **options)
