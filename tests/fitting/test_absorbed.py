"""Absorbed effects equal explicit dummies, and pyfixest."""

import warnings

import dask
import numpy as np
import pandas as pd
import pytest
from scipy import special

import fastglm
from fastglm import spill

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
RESPONSES = {
    "gaussian": "normal",
    "poisson": "count",
    "quasipoisson": "count",
    "binomial": "sold",
    "gamma": "cost",
    "inverse_gaussian": "cost",
    "tweedie(1.5)": "count",
    "negative_binomial(2.0)": "count",
    "negative_binomial": "count",
    "beta": "share",
}


def outcomes(frame, eta, rng):
    mean = special.expit(eta)
    return frame.assign(
        normal=eta + rng.normal(size=len(eta)),
        count=rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, len(eta))),
        sold=1 * (rng.uniform(size=len(eta)) < mean),
        cost=rng.gamma(4, np.exp(eta) / 4),
        share=rng.beta(12 * mean, 12 * (1 - mean)),
    )


def panel(rows=900, firms=20, seed=0):
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(firms, size=rows), rng.integers(2001, 2007, rows)
    effect = rng.normal(0, 0.4, firms)[firm]
    frame = pd.DataFrame(
        {
            "firm": firm,
            "year": year,
            "sector": firm // 4,
            "town": rng.integers(35, size=rows),
            "kind": rng.choice(["a", "b", "c"], rows),
            "x": rng.normal(size=rows) + effect,
            "z": rng.uniform(size=rows),
            "o": rng.normal(0, 0.2, rows),
            "w": rng.uniform(0.5, 2, rows),
            "n": rng.integers(1, 4, rows),
        }
    )
    return outcomes(frame, (0.3 * frame.x + effect + year % 3 / 5).to_numpy(), rng)


PANEL = panel()


def assert_same_slopes(model, estimates, errors):
    names = model.coef.dropna().index
    assert len(names)
    assert (abs(model.coef - estimates)[names] <= 2e-4 * errors[names]).all()
    np.testing.assert_allclose(model.std_errors[names], errors[names], rtol=2e-4)


def against_dummies(formula, effects, frame, rows=None, **options):
    """The absorbed fit of `frame`, checked against that with dummies on some `rows`."""
    model = fastglm.fit(f"{formula} | {' + '.join(effects)}", frame, **options)
    rows = frame if rows is None else rows
    left, right = formula.split("~")
    dummies = " + ".join(f"C({name})" for name in effects)
    plain = fastglm.fit(f"{left} ~ {dummies} + {right}", rows, tol=1e-6, **options)
    if model.coef.notna().any():
        assert_same_slopes(model, plain.coef, plain.std_errors)
    for name in "nobs", "df_resid", "deviance", "null_deviance", "aic", "dispersion":
        assert getattr(model, name) == pytest.approx(
            getattr(plain, name), rel=1e-4, nan_ok=True
        ), name
    np.testing.assert_allclose(model.predict(rows), plain.predict(rows), 2e-4, 1e-4)
    return model


@pytest.fixture(scope="module")
def fixest():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip("pyfixest")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "w", "cov": "HC1"},
        {"freq_weights": "n", "cov": "HC0"},
        {"cluster": ["town", "firm"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("family", RESPONSES)
def test_every_family_and_covariance_equals_dummies(family, options):
    formula = f"{RESPONSES[family]} ~ x + kind + offset(o)"
    against_dummies(formula, ["firm", "year"], PANEL, family=family, **options)


@pytest.mark.parametrize(
    ("family", "link"),
    [("binomial", "probit"), ("binomial", "cloglog"), ("gamma", "inverse")],
)
def test_other_links_use_the_expected_information(family, link):
    formula = f"{RESPONSES[family]} ~ z + kind"
    against_dummies(formula, ["firm", "year"], PANEL, family=family, link=link)


@pytest.mark.parametrize(
    "effects",
    [
        ["firm"],
        ["sector", "firm"],
        ["firm", "sector", "year"],
        ["year", "town", "firm"],
    ],
    ids="+".join,
)
def test_any_factors_cost_their_rank(effects):
    against_dummies("count ~ bs(x, df=4) + z:kind", effects, PANEL, family="poisson")


def test_a_disconnected_panel_gets_its_degrees_of_freedom():
    frame = PANEL.assign(year=PANEL.year + 10 * (PANEL.firm % 3))
    model = against_dummies("normal ~ x", ["firm", "year"], frame)
    assert model.df_resid == 900 - 1 - (20 + 18 - 3)


@pytest.mark.parametrize("family", ["gaussian", "poisson", "negative_binomial"])
@pytest.mark.parametrize("cluster", [None, "town"])
def test_effects_need_no_slopes(family, cluster):
    formula, effects = f"{RESPONSES[family]} ~ 1", ["firm", "year"]
    model = against_dummies(formula, effects, PANEL, family=family, cluster=cluster)
    assert model.coef.empty
    assert "firm" in str(model.summary())


@pytest.mark.parametrize("family", ["gaussian", "poisson", "gamma"])
def test_slopes_that_the_effects_absorb_are_aliased(family):
    frame = PANEL.assign(age=PANEL.year - 1950 - PANEL.firm, twice=2 * PANEL.x + 1)
    formula = f"{RESPONSES[family]} ~ age + x + twice + C(sector) + z"
    model = against_dummies(formula, ["firm", "year"], frame, family=family)
    sectors = [f"C(sector)[T.{at}]" for at in range(1, 5)]
    assert model.aliased == ["age", "twice", *sectors]
    assert "age" in model.warnings[0]


def test_a_timestamp_keeps_its_digits():
    frame = PANEL.assign(t=1.7e9 + 100 * PANEL.z)
    against_dummies("count ~ x + t", ["firm", "year"], frame, family="poisson")


def test_dropping_one_group_can_drop_another():
    frame = PANEL.copy()
    frame.loc[frame.year == 2001, "sold"] = 0
    frame.loc[(frame.firm == 3) & (frame.year != 2001), "sold"] = 1
    frame.loc[(frame.firm != 3) & (frame.year == 2002), "sold"] = 0
    rows = frame[(frame.year > 2002) & (frame.firm != 3)]
    model = against_dummies(
        "sold ~ x", ["firm", "year"], frame, rows, family="binomial"
    )
    assert model.dropped == {"perfectly fitted": 900 - len(rows)}


@pytest.mark.parametrize("slope", ["rare", "C(rare)", "I(rare * z)"])
def test_a_separated_slope_is_named_and_the_others_are_the_limit(slope):
    frame = PANEL.assign(rare=1 * ((PANEL["count"] == 0) & (PANEL.town < 4)))
    model = fastglm.fit(f"count ~ x + {slope} | firm + year", frame, family="poisson")
    rest = fastglm.fit(
        "count ~ x + C(firm) + C(year)", frame[frame.rare == 0], family="poisson"
    )
    assert model.separated == [model.coef.index[1]]
    assert model.std_errors.isna().tolist() == [False, True]
    assert model.coef["x"] == pytest.approx(rest.coef["x"], abs=1e-5)
    assert model.std_errors["x"] == pytest.approx(rest.std_errors["x"], rel=2e-4)


def test_effects_that_run_off_together_are_dropped():
    """Two blocks of firms and years that only zeros join."""
    frame = PANEL.assign(year=PANEL.year + 10 * (PANEL.firm % 2))
    bridge = frame[frame.firm == 0][:5].assign(year=2011, count=0)
    both = pd.concat([frame, bridge])
    against_dummies("count ~ x", ["firm", "year"], both, frame, family="poisson")


def test_an_outcome_that_never_varies_within_groups_is_refused():
    with pytest.raises(fastglm.DataError, match="never varies"):
        fastglm.fit("I(firm > 5) ~ x | firm", PANEL, family="binomial")


def test_fixed_effects_and_slopes_add_up_to_the_predictor():
    formula = "count ~ x + offset(o) | firm + year + kind"
    model = fastglm.fit(formula, PANEL, family="poisson")
    effects = sum(PANEL[name].map(e) for name, e in model.fixed_effects.items())
    eta = effects + model.coef["x"] * PANEL.x + PANEL.o
    np.testing.assert_allclose(model.predict(PANEL, kind="link"), eta, atol=1e-10)
    with pytest.raises(fastglm.DataError, match="firm"):
        model.predict(PANEL.assign(firm=99))


@pytest.mark.parametrize(
    "family", ["gaussian", "gamma", "poisson", "negative_binomial"]
)
@pytest.mark.parametrize("options", [{"cov": "HC1"}, {"cov": "HC1", "cluster": "firm"}])
def test_with_cov_equals_a_fit_with_that_covariance(family, options):
    frame = PANEL.assign(count=PANEL["count"] * (PANEL.firm != 2))
    formula = f"{RESPONSES[family]} ~ x + kind | firm + year"
    later = fastglm.fit(formula, frame, family=family).with_cov(frame, **options)
    direct = fastglm.fit(formula, frame, family=family, **options)
    assert_same_slopes(later, direct.coef, direct.std_errors)


@pytest.mark.parametrize("cluster", [["firm"], ["sector"], ["town"], ["firm", "town"]])
def test_clustered_hc1_is_the_default_of_fixest(fixest, cluster):
    formula = "normal ~ x + z | firm + year"
    model = fastglm.fit(formula, PANEL, weights="w", cov="HC1", cluster=cluster)
    peer = fixest.feols(
        formula, PANEL, {"CRV1": "+".join(cluster)}, weights="w", fixef_tol=1e-10
    )
    assert_same_slopes(model, peer.coef(), peer.se())
    np.testing.assert_allclose(model.table().p_value, peer.pvalue(), 1e-3, 1e-15)


def test_workers_and_firms_with_few_movers(fixest):
    rng = np.random.default_rng(5)
    worker = np.repeat(np.arange(1500), 4)
    moved = (rng.uniform(size=1500) < 0.08)[worker] & (np.arange(6000) % 4 > 1)
    firm = worker // 25 + moved  # a chain of firms: the worst conditioning
    effect = np.cumsum(rng.normal(size=61))[firm] + rng.normal(size=1500)[worker]
    frame = pd.DataFrame({"worker": worker, "firm": firm})
    frame["x"] = effect + rng.normal(size=6000)
    frame["y"] = frame.x + effect + rng.normal(size=6000)
    model = fastglm.fit("y ~ x | worker + firm", frame)
    within = pd.get_dummies(frame, columns=["firm"], dtype=float)
    within = within.drop(columns="worker") - within.groupby("worker").transform("mean")
    X = within.drop(columns="y").to_numpy()
    b, _, rank, _ = np.linalg.lstsq(X, within.y)
    assert model.df_resid == 6000 - 1500 - rank
    variance = np.sum((within.y - X @ b) ** 2) / model.df_resid
    error = np.sqrt(variance * np.linalg.pinv(X.T @ X, 1e-10)[0, 0])
    assert_same_slopes(model, pd.Series({"x": b[0]}), pd.Series({"x": error}))


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_few_movers_and_effects_that_run_off_take_few_passes(family):
    """One mover, with zeros at the new firm, is all that joins two labour markets."""
    rng = np.random.default_rng(0)
    worker, late = np.repeat(np.arange(400), 10), np.arange(4000) % 10 > 4
    moved = (worker % 10 == 3) & late
    firm = np.where(moved, (worker // 10 + 1) % 20 + worker // 200 * 20, worker // 10)
    frame = pd.DataFrame({"worker": worker, "firm": firm, "x": rng.normal(size=4000)})
    eta = 0.3 * frame.x + rng.normal(0, 0.4, 400)[worker] + rng.normal(0, 0.6, 40)[firm]
    frame["y"] = outcomes(frame, eta.to_numpy(), rng)[RESPONSES[family]]
    frame.loc[frame.index % 5 < 2, "y"] = frame.index[frame.index % 5 < 2] % 5
    bridge = frame[:3].assign(firm=30, y=0)
    model = against_dummies(
        "y ~ x", ["worker", "firm"], pd.concat([frame, bridge]), frame, family=family
    )
    assert model.dropped["perfectly fitted"] == 3
    assert model.passes < {"poisson": 700, "binomial": 400}[family]


def test_three_way_gravity_with_many_zeros(fixest):
    rng = np.random.default_rng(7)
    flows = pd.MultiIndex.from_product([range(14), range(14), range(6)])
    frame = flows.to_frame(False, ["a", "b", "year"]).query("a != b")
    frame["pair"] = 14 * frame.a + frame.b
    frame["deal"] = 1.0 * (frame.year >= rng.integers(9, size=196)[frame.pair])
    eta = 0.4 * frame.deal + rng.normal(-0.5, 1.5, 196)[frame.pair]
    frame["flow"] = rng.poisson(np.exp(eta)) * rng.gamma(5, 2, len(frame))
    assert (frame.flow == 0).mean() > 0.4
    formula = "flow ~ deal | a^year + b^year + a^b"
    model = fastglm.fit(formula, frame, family="poisson", cov="HC1", cluster="a^b")
    with warnings.catch_warnings(action="ignore"):
        peer = fixest.fepois(
            formula,
            frame,
            {"CRV1": "pair"},
            fixef_rm="none",
            fixef_tol=1e-10,
            iwls_tol=1e-12,
            iwls_maxiter=100,
        )
    assert model.nobs == len(peer.resid())
    assert_same_slopes(model, peer.coef(), peer.se())


def test_streamed_blocks_wait_in_private_files_that_go_afterwards(
    tmp_path, monkeypatch
):
    frame, scratch, seen = panel(30_000, 60), tmp_path / "scratch", set()
    frame.loc[frame.firm == 7, "count"] = 0
    frame.to_parquet(tmp_path / "panel.parquet", row_group_size=8_000)
    read = spill.SpillFile.__iter__

    def watched(file):
        seen.add((len(spill._filling), *scratch.iterdir()))
        return read(file)

    monkeypatch.setattr(spill.SpillFile, "__iter__", watched)
    options = {"family": "poisson", "cluster": "town"}
    formula, data = "count ~ x + kind | firm + year", tmp_path / "panel.parquet"
    with dask.config.set({"temporary-directory": str(scratch), "num_workers": 1}):
        model = fastglm.fit(formula, data, memory="1MB", **options)
        assert not spill._filling
        with pytest.raises(fastglm.ConvergenceError) as caught:
            fastglm.fit(formula, data, memory="1MB", max_passes=4, **options)
        assert not spill._filling, caught
    assert seen == {(1,)}  # one open file, which has no name
    assert model.reads == 1
    rows = frame[frame.firm != 7]
    plain = fastglm.fit("count ~ x + kind + C(firm) + C(year)", rows, **options)
    assert_same_slopes(model, plain.coef, plain.std_errors)
