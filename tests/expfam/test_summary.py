"""Sums by group, and the maximum-likelihood estimates that they give."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import fastglm
from fastglm import expfam
from fastglm.engine import aggregation
from fastglm.errors import ArgumentError
from fastglm.expfam import summarize, summing
from fastglm.sources import dataset

pytestmark = pytest.mark.filterwarnings(
    "error::fastglm.FitWarning", "error::RuntimeWarning"
)

SCALE = np.array([[2.0, 0.5], [0.5, 1.0]])
DRAWS = {
    "Bernoulli": lambda rng, n: rng.binomial(1, 0.4, n),
    "Binomial": lambda rng, n: rng.multinomial(6, [0.3, 0.7], n),
    "Multinomial": lambda rng, n: rng.multinomial(6, [0.2, 0.3, 0.5], n),
    "Poisson": lambda rng, n: rng.poisson(3, n),
    "Exponential": lambda rng, n: rng.exponential(2, n),
    "Gamma": lambda rng, n: rng.gamma(0.1, 2, n),
    "Beta": lambda rng, n: rng.beta(0.5, 3, n),
    "Dirichlet": lambda rng, n: rng.dirichlet([0.3, 2, 40], n),
    "Normal": lambda rng, n: rng.normal(5, 2, n),
    "MultivariateNormal": lambda rng, n: rng.multivariate_normal([1, 2], SCALE, n),
    "Wishart": lambda rng, n: stats.wishart(3, SCALE).rvs(n, random_state=rng),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_groups_estimate_solves_the_likelihood_equations(lake, name):
    rng = np.random.default_rng(1)
    x, shop, times = (
        DRAWS[name](rng, 300),
        rng.integers(3, size=300),
        rng.poisson(2, 300),
    )
    frame = pd.DataFrame(x.reshape(300, -1)).add_prefix("x")
    columns, frame = list(frame), frame.assign(shop=shop, times=times)
    old, new = (
        summarize(getattr(expfam, name), data, columns, by="shop", weights="times")
        for data in (lake(frame[:40], frame[40:100]), lake(frame[100:]))
    )
    fits, x = (old + new).mle(), x[:, 0] if name == "Binomial" else x
    assert list(fits) == [0, 1, 2]
    for key, fitted in fits.items():
        rows = np.repeat(x[shop == key], times[shop == key], axis=0)
        assert_allclose(fitted.moments(), fitted.statistics(rows).mean(axis=0), 1e-10)


KEYS = {
    "small": pa.array([-128, 0, 127], pa.int8()),
    "sparse": pa.array([-(2**63), 2**53, 2**53 + 1, 2**63 - 1]),
    "unsigned": pa.array([0, 2**63, 2**64 - 1], pa.uint64()),
    "text": pa.array(["", "B", "a", "é", "😀"]),
    "flag": pa.array([False, True]),
    "number": pa.array([-1.5, -0.0, 0.0, 1e300]),
    "day": pa.array([dt.date(1960, 1, 1), dt.date(2024, 2, 29)]),
    "moment": pa.array([dt.datetime(2024, 1, 1, h, tzinfo=dt.UTC) for h in (1, 2)]),
}


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(list(KEYS)), min_size=1, max_size=3, unique=True),
    st.integers(1, 60),
)
def test_keys_of_any_type_group_as_a_dictionary_would(by, rows):
    rng = np.random.default_rng(rows)
    keys = {
        name: KEYS[name].take(rng.integers(len(KEYS[name]), size=rows)) for name in by
    }
    table = pa.table(keys | {"y": rng.poisson(3, rows)})
    expected = {}
    for row in table.to_pylist():
        expected.setdefault(tuple(row[name] for name in by), []).append(row["y"])
    parts = [part for part in (table[: rows // 2], table[rows // 2 :]) if len(part)]
    fits = sum(summarize(expfam.Poisson, part, "y", by=by) for part in parts).mle()
    assert list(fits) == sorted(expected)
    assert [fits[key].rate for key in expected] == [
        np.mean(y) for y in expected.values()
    ]
    assert fits.table().index.names == by
    assert fits.table()["rate"].tolist() == [fit.rate for fit in fits.values()]


def test_an_absent_key_of_any_type_is_a_key_error(lake):
    data = lake({"shop": [2**53, 2**53 + 1], "y": [1, 2]})
    fits = summarize(expfam.Poisson, data, "y", by="shop").mle()
    assert fits[np.int64(2**53 + 1)] == expfam.Poisson(2)
    assert not any(key in fits for key in (5, 2**60, "a", None, (2**53,), np.nan))


def test_many_runs_and_chunks_give_the_sums_of_one(lake, monkeypatch):
    monkeypatch.setattr(summing, "_RUN_VALUES", 1000)
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"shop": rng.integers(900, size=600_000).astype(str)})
    frame["x"] = rng.normal(1e6, 1, len(frame))
    data = lake(*(frame[at : at + 20_000] for at in range(0, len(frame), 20_000)))
    table = summarize(expfam.Normal, data, "x", by="shop").mle().table()
    groups = (frame.x - 1e6).groupby(frame.shop)
    assert table.index.tolist() == sorted(set(frame.shop))
    assert_allclose(table["mean"] - 1e6, groups.mean(), atol=1e-9)
    assert_allclose(table["variance"], groups.var(ddof=0), 1e-12)


@pytest.mark.parametrize("name", ["Poisson", "Binomial", "Gamma", "MultivariateNormal"])
def test_sums_that_spill_give_the_estimates_of_those_in_memory(lake, monkeypatch, name):
    monkeypatch.setattr(aggregation, "LEAST_BYTES", 0)
    monkeypatch.setattr(aggregation, "PARTITIONS", 4)
    rng, kind = np.random.default_rng(6), getattr(expfam, name)
    frame = pd.DataFrame(DRAWS[name](rng, 9000).reshape(9000, -1)).add_prefix("x")
    columns, by = list(frame), ["shop", "day"]
    frame["shop"] = rng.integers(100, size=9000).astype(str)
    frame["day"] = rng.integers(3, size=9000)
    data = lake(*(frame[at : at + 1000] for at in range(0, 9000, 1000)))
    held = summarize(kind, data, columns, by)
    spilled = summarize(kind, data, columns, by, memory="100kB")
    assert spilled._sums._runs
    assert not held._sums._runs
    assert repr(spilled).endswith("9,000 rows in 300 groups>")
    for summary in (spilled, pickle.loads(pickle.dumps(spilled)), spilled + held):
        pd.testing.assert_frame_equal(
            summary.mle().table(), held.mle().table(), rtol=1e-9
        )


def test_a_column_may_be_named_twice(lake):
    data = lake({"a": [2.0, 3.0, 5.0], "b": [1.0, 0.0, -1.0], "c": [1.0, 4.0, 2.0]})
    fitted = summarize(expfam.Wishart, data, ["a", "b", "b", "c"]).mle()
    assert_allclose(fitted.df * fitted.scale, [[10 / 3, 0], [0, 7 / 3]], atol=1e-12)


def test_a_duration_is_a_key_but_has_no_unit_to_be_summed_in():
    data = pd.DataFrame({"wait": pd.to_timedelta([1, 1, 2], "D"), "y": [1, 2, 6]})
    fits = summarize(expfam.Poisson, data, "y", by="wait").mle()
    assert fits[dt.timedelta(1)].rate == 1.5
    with pytest.raises(fastglm.DataError, match="wait holds durations"):
        summarize(expfam.Exponential, data, "wait")


def test_a_cluster_gives_the_local_result(lake):
    from distributed import Client

    data = lake(*({"shop": ["a", "b", k], "x": [1.0, 2.0, 4.0]} for k in "abb"))
    local = summarize(expfam.Gamma, data, "x", by="shop").mle()
    loopback = {
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with Client(processes=False, n_workers=1, **loopback):
        remote = summarize(expfam.Gamma, data, "x", by="shop")
    assert pickle.loads(pickle.dumps(remote)).mle() == local


def test_sums_keep_their_digits_far_from_zero(lake):
    noise = np.sort(np.random.default_rng(3).normal(size=500) + 1.7e9) - 1.7e9
    data = [lake({"x": 1.7e9 + part}) for part in np.split(noise, 5)]
    normal = sum(summarize(expfam.Normal, part, "x") for part in data).mle()
    gamma = sum(summarize(expfam.Gamma, part, "x") for part in data).mle()
    assert normal.variance == pytest.approx(noise.var(), 1e-13)
    # So narrow a gamma is normal, and its estimate is that of the moments.
    assert gamma.shape / gamma.rate**2 == pytest.approx(noise.var(), 1e-8)


def test_tiny_shares_are_fitted_like_the_gamma_that_they_tend_to(lake):
    x = np.random.default_rng(4).gamma(2, 1, 400)
    shape, _, scale = stats.gamma.fit(x, floc=0)
    fitted = summarize(expfam.Beta, lake({"x": x * 1e-13}), "x").mle()
    assert_allclose([fitted.a, fitted.b], [shape, 1e13 / scale], 1e-8)


def test_narrow_integers_do_not_wrap(lake):
    full = np.full(1000, 127, np.int8)
    data = lake({"won": full, "lost": full, "times": full})
    sums = summarize(expfam.Binomial, data, ["won", "lost"], weights="times")
    assert sums.mle() == expfam.Binomial(254, 0.5)
    assert sums.posterior(expfam.Beta(1, 1)).a == 1 + 1000 * 127 * 127


def test_trials_are_known_only_where_the_rows_agree(lake):
    old = lake({"shop": list("aab"), "won": [1, 3, 2], "lost": [3, 1, 0]})
    new = lake({"shop": list("ab"), "won": [2, 1], "lost": [2, 5]})
    old, new = (
        summarize(expfam.Binomial, d, ["won", "lost"], "shop") for d in (old, new)
    )
    fits = (old + new).mle()
    assert fits["a"] == expfam.Binomial(4, 0.5)
    assert (fits["b"].n, fits["b"].p) == (None, 0.375)
    with pytest.raises(ArgumentError, match="differed in their trials"):
        fits["b"].entropy()


@pytest.mark.parametrize(
    "name", ["Gamma", "Beta", "Dirichlet", "Normal", "MultivariateNormal", "Wishart"]
)
def test_a_group_of_equal_rows_is_reported_and_spoils_no_other(lake, name):
    x = DRAWS[name](np.random.default_rng(5), 30).reshape(30, -1)
    frame = pd.DataFrame(np.r_[x, x[[0] * 7], x[:1]]).add_prefix("x")
    columns, kind = list(frame), getattr(expfam, name)
    frame["shop"] = ["large"] * 30 + ["flat"] * 7 + ["lone"]
    with pytest.warns(fastglm.FitWarning, match=r"2 of 3 groups \('flat', 'lone'\)"):
        fits = summarize(kind, lake(frame), columns, by="shop").mle()
    assert fits.table().isna().any(axis=1).tolist() == [True, False, True]
    alone = summarize(kind, lake(frame[:30]), columns).mle()
    assert_allclose(fits["large"].natural, alone.natural, 1e-9)
    with pytest.raises(fastglm.DataError, match=f"too little in x0.*{name} needs"):
        summarize(kind, lake(frame[30:37]), columns).mle()


def test_vectors_and_matrices_are_named_by_the_columns(lake):
    data = lake({"g": [1] * 4, "u": [0, 0, 2, 2], "v": [0, 4, 0, 4]})
    table = summarize(expfam.MultivariateNormal, data, ["u", "v"], "g").mle().table()
    names = ["mean[u]", "mean[v]", "cov[u, u]", "cov[u, v]", "cov[v, u]", "cov[v, v]"]
    assert table.loc[1].to_dict() == dict(zip(names, [1, 2, 1, 0, 0, 4]))


def test_missing_values_are_dropped_with_one_warning(lake):
    data = lake(
        {"g": ["a", None, "a", "a"], "y": [2, 9, np.nan, -1], "w": [1, 1, 1, 0]},
        {"g": ["a", "z", "z"], "y": [5.0, None, 1.0], "w": [2, 0, None]},
    )
    with pytest.warns(fastglm.FitWarning) as caught:
        sums = summarize(expfam.Poisson, data, "y", by="g", weights="w")
    (message,) = (str(warning.message) for warning in caught)
    assert all(part in message for part in ("3 rows", "y: 1", "g: 1", "w: 1"))
    assert dict(sums.mle()) == {"a": expfam.Poisson(4)}


def test_weights_may_be_an_odd_name_or_an_expression_of_filtered_rows(lake):
    data = dataset(lake({"y": [1, 4, 9], "row count": [1, 2, 1]}), where="y < 5")
    for weights, rate in [("row count", 3), ("`row count` ** 2", 3.4)]:
        assert summarize(expfam.Poisson, data, "y", weights=weights).mle().rate == rate


@pytest.mark.parametrize(
    ("name", "good", "bad", "cause"),
    [
        ("Bernoulli", [1], [0.5], "x0 is 0.5 .* 0 or 1"),
        ("Poisson", [1], [2.5], "x0 is 2.5 .* whole"),
        ("Gamma", [1], [0], "x0 is 0.0 .* above 0"),
        ("Beta", [0.5], [1], "x0 is 1.0 .* below 1"),
        ("Normal", [1], [-1e200], "below 1e150"),
        ("Binomial", [1, 1], [3, -1], "x1 is -1.0"),
        ("MultivariateNormal", [1, 1], [3, np.inf], "x1 is inf"),
        ("Dirichlet", [0.5, 0.5], [0.5, 0.6], "x0 is 0.5 and x1 is 0.6 .* sum to 1"),
        ("Wishart", [1, 0, 0, 1], [1, 2, 2, 1], "positive definite"),
        ("Wishart", [1, 0, 0, 1], [1, 0, 0.5, 1], "symmetric"),
    ],
)
def test_a_value_outside_the_support_is_located(lake, name, good, bad, cause):
    rows = [good, good, [np.nan] * len(good), bad]
    frame = pd.DataFrame(rows, dtype=float).add_prefix("x")
    with pytest.raises(fastglm.DataError, match=cause) as caught:
        summarize(getattr(expfam, name), lake(frame[:1], frame[1:]), list(frame))
    assert "part-1.parquet, row 3" in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"distribution": expfam.Poisson(1)}, ArgumentError, "a class first"),
        ({"distribution": expfam.NormalWishart}, ArgumentError, "a class first"),
        (
            {"distribution": expfam.Binomial},
            ArgumentError,
            "successes and the failures",
        ),
        ({"memory": "plenty"}, ArgumentError, "memory is a size"),
        ({"columns": []}, ArgumentError, "one column"),
        ({"by": 3}, ArgumentError, "by is a column's name"),
        ({"weights": [1, 1]}, ArgumentError, "weights names a column"),
        ({"columns": "text"}, fastglm.DataError, "text holds text"),
        ({"by": "txet"}, fastglm.DataError, "Did you mean 'text'"),
        ({"weights": "-y"}, fastglm.DataError, "-y is -1.* cannot be negative"),
        ({"weights": "0 * y"}, fastglm.DataError, "no rows to sum"),
    ],
)
def test_bad_arguments_are_refused_by_name(lake, arguments, error, cause):
    data = lake({"y": [1, 2], "text": ["a", "b"]})
    usual = {"distribution": expfam.Poisson, "data": data, "columns": "y"}
    with pytest.raises(error, match=cause):
        summarize(**usual | arguments)


def test_summaries_match_keys_by_value_across_types(lake):
    def day(*keys, kind=None):
        data = lake({"shop": pa.array(keys, kind), "y": [1] * len(keys)})
        return summarize(expfam.Poisson, data, "y", by="shop")

    assert list((day(7, kind=pa.int8()) + day(7.0, 0.5)).mle()) == [0.5, 7]
    assert list((day(2**53 + 1) + day(2.0**53)).mle()) == [2**53, 2**53 + 1]
    assert list((day(-1) + day(5, kind=pa.uint64())).mle()) == [-1, 5]
    for other in (day("7"), day(0.5)):
        with pytest.raises(fastglm.DataError, match="'shop'"):
            day(2**53 + 1) + other


def test_summaries_of_different_things_do_not_add(lake):
    data = lake({"won": [1], "lost": [0]})
    sums = summarize(expfam.Binomial, data, ["won", "lost"])
    for other in (
        summarize(expfam.Binomial, data, ["lost", "won"]),
        summarize(expfam.Multinomial, data, ["won", "lost"]),
        summarize(expfam.Binomial, data, ["won", "lost"], by="won"),
    ):
        with pytest.raises(ArgumentError, match="does not add"):
            sums + other
