"""Evaluations against scikit-learn, pandas and the fit's own measures."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics

import fastglm
from fastglm.model.checking.bins import Binner, float_keys, key_floats, merge_bins


def policies(n=3000):
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"x": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    d["w"], d["f"], d["t"] = rng.uniform(1, 2, n), rng.integers(1, 4, n), rng.random(n)
    d["y"] = rng.poisson(d.t * np.exp(0.5 * d.x + (d.g == "b")))
    d["hit"], d["kind"] = d.y > 0, np.array(list("pqr"))[d.y.clip(0, 2)]
    d[["s1", "s2", "s3"]] = rng.dirichlet([2, 3, 4], n)
    return d.assign(pure=d.y * (d.g != "c"))


@pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
@pytest.mark.parametrize(
    ("formula", "family", "options"),
    [
        ("x ~ g + t", "gaussian", {"weights": "w", "cluster": "f"}),
        ("y ~ x + offset(log(t))", "negative_binomial", {"freq_weights": "f"}),
        ("y ~ x + g", "poisson", {"penalty": fastglm.Lasso(0.01)}),
        ("y ~ x | g", "poisson", {}),
        ("pure ~ x | g", "poisson", {}),
        ("pure ~ x + g + offset(log(t))", "poisson", {}),
        ("cbind(y, f) ~ x", "binomial", {}),
        ("kind ~ x + g", "multinomial", {"weights": "w"}),
        ("s1 ~ x", "beta", {}),
        ("cbind(s1, s2, s3) ~ x", "dirichlet", {}),
    ],
)
def test_every_kind_of_model_gives_its_own_deviance(formula, family, options):
    d = policies()
    model = fastglm.fit(formula, d, family=family, **options)
    found = model.evaluate(d, by=["g"])
    assert found.metrics["deviance"] == pytest.approx(model.deviance, rel=1e-6)
    assert found.metrics.notna().all()
    total = found.by["g"][["exposure", "actual", "expected"]].sum()
    for table in (found.lift, found.calibration):
        np.testing.assert_allclose(table[total.index].sum(), total, atol=1e-8)


def test_groups_and_gini_use_weights_and_exposure():
    d = policies()
    model = fastglm.fit("y ~ x + offset(log(t))", d, family="poisson", weights="w")
    found, mean = model.evaluate(d, by="g"), model.predict(d)
    d = d.assign(exposure=d.w * d.t, actual=d.w * d.y, expected=d.w * mean)
    truth = d.groupby("g")[["exposure", "actual", "expected"]].sum()
    np.testing.assert_allclose(found.by["g"][truth.columns], truth)
    ranked = d.sort_values("x")
    x, y = (np.r_[0, v.cumsum() / v.sum()] for v in (ranked.exposure, ranked.actual))
    assert found.metrics["gini"] == pytest.approx(1 - 2 * np.trapezoid(y, x))
    np.testing.assert_allclose(found.lift.exposure, d.exposure.sum() / 10, rtol=0.02)
    rmse = metrics.root_mean_squared_error(d.y, mean, sample_weight=d.w)
    assert found.metrics["rmse"] == pytest.approx(rmse)


@pytest.mark.parametrize(("base", "spread"), [(0, 1), (-7.4, 1), (7.4, 1), (0, 1e-6)])
def test_auc_is_within_its_small_bound(base, spread):
    rng = np.random.default_rng(1)
    d = pd.DataFrame({"x": rng.normal(size=120_000)})
    d["y"] = rng.random(len(d)) < expit(base + d.x)
    model = fastglm.fit("y ~ x", d, family="binomial")
    d["x"] *= spread
    found, p = model.evaluate(d).metrics, model.predict(d)
    assert (
        abs(found["auc"] - metrics.roc_auc_score(d.y, p)) <= found["auc_error"] < 1e-3
    )
    assert found["log_loss"] == pytest.approx(metrics.log_loss(d.y, p))


def test_classes_and_naive_bayes_match_scikit_learn():
    d = policies()
    model = fastglm.expfam.naive_bayes("kind ~ x + t", d)
    found, p = model.evaluate(d).metrics, model.predict(d)
    auc = metrics.roc_auc_score(d.kind, p, multi_class="ovr")
    assert found["auc"] == pytest.approx(auc)
    assert found["log_loss"] == pytest.approx(metrics.log_loss(d.kind, p))
    assert found["accuracy"] == pytest.approx(
        (model.predict(d, "class") == d.kind).mean()
    )


def test_by_takes_every_kind_of_column_and_stays_bounded():
    d = policies(60_000)
    d["big"], d["id"] = 2**60 + d.f, np.arange(len(d))
    d["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(d.f, "D")
    d.loc[:9, "w"], d.loc[:4, "kind"] = np.nan, None
    names = ["big", "id", "day", "w", "kind", "hit"]
    by = fastglm.fit("y ~ x", d).evaluate(d, by=names).by
    for name in ("big", "day", "hit"):
        assert by[name].actual.to_dict() == d.groupby(name).y.sum().to_dict()
    assert (len(by["id"]), len(by["w"])) == (20, 21)
    assert (by["w"].rows["(missing)"], by["kind"].rows["(missing)"]) == (10, 5)
    assert {table.rows.sum() for table in by.values()} == {len(d)}


def test_rows_left_out_are_counted():
    d = policies()
    model = fastglm.fit("y ~ x + g", d, weights="w")
    d.loc[:2, "x"], d.loc[3:4, "g"], d.loc[5, "w"] = np.nan, "new", 0
    with pytest.warns(fastglm.FitWarning):
        found = model.evaluate(d, by=["f"], unseen="nan")
    assert found.dropped == {"missing": 3, "unseen": 2, "zero weight": 1}
    assert found.by["f"].rows.to_dict() == d[6:].f.value_counts().to_dict()
    with pytest.raises(fastglm.DataError, match="no rows to evaluate"):
        model.evaluate(d[:3])


def test_a_cluster_gives_the_same_results():
    from distributed import Client

    d = policies(60_000)
    model = fastglm.fit("hit ~ x + g", d, family="binomial")
    here = model.evaluate(d, by=["g", "x"]), model.marginal_effects(d)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 1}
    with warnings.catch_warnings(action="ignore"), Client(**options):
        there = model.evaluate(d[::-1], by=["g", "x"]), model.marginal_effects(d)
    pd.testing.assert_series_equal(here[0].metrics, there[0].metrics)
    pd.testing.assert_frame_equal(here[0].by["x"], there[0].by["x"])
    pd.testing.assert_frame_equal(here[1], there[1])


@given(
    st.lists(st.floats(allow_nan=False), min_size=2, max_size=80), st.integers(1, 79)
)
def test_bins_count_their_ranges_however_the_rows_are_split(values, cut):
    def bins(x):
        binner = Binner(4, 1)
        binner.add(float_keys(x), np.ones((1, len(x))))
        return binner.bins()

    x = np.array(values)
    whole, merged = bins(x), merge_bins([bins(x[cut:]), bins(x[:cut])])
    ends = zip(key_floats(whole.low), key_floats(whole.high))
    assert whole.sums[0].tolist() == [((x >= a) & (x <= b)).sum() for a, b in ends]
    assert whole.sums.sum() == len(x) and len(whole) <= 4
    assert whole.low.tolist() == merged.low.tolist()
