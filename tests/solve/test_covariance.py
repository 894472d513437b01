"""Sandwiches against dense scores, and the coverage of their intervals."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastglm
from fastglm.passes import meat
from tests.fitting import reference as ref
from tests.fitting.reference import fit, frame, glm, matrix

KINDS = ["gaussian", "cloglog", "gamma", "multinomial", "dirichlet", "beta", "theta"]


def case(kind, rows=1500):
    """Data, a formula, options, and a dense fit's scores and information."""
    family = {"cloglog": "binomial", "theta": "negative_binomial"}.get(kind, kind)
    several = kind in ("multinomial", "dirichlet")
    data = ref.with_classes(frame(rows, "poisson" if several else family))
    rng, x = np.random.default_rng(9), matrix(data, "x", "g")
    for name, count in (("firm", 40), ("year", 31), ("person", rows // 2)):
        data[name] = rng.integers(0, count, rows)
    options, response = {"family": family}, "y"
    if kind == "multinomial":
        response, dense = "k", ref.softmax_fit(pd.get_dummies(data.k), x)
    elif kind == "dirichlet":
        response = "cbind(s0, s1, s2)"
        dense = ref.dirichlet_fit(data[["s0", "s1", "s2"]], x)
    elif kind in ("beta", "theta"):
        dense = (ref.beta_fit if kind == "beta" else ref.theta_fit)(data.y, x)
    else:
        options |= {"weights": "w", "link": kind if kind == "cloglog" else None}
        found = glm(data.y, x, family, options["link"], var_weights=data.w)
        scores = found.model.score_obs(found.params, scale=1)
        information = np.linalg.inv(found.normalized_cov_params)
        dense = ref.Dense(found.params, scores, information, np.nan)
    return data, f"{response} ~ x + g", options, dense


def sandwich(dense, data, cov, keys, count, auxiliary=0):
    """`auxiliary` counts the further parameters that cost HC1 a degree of freedom."""
    rows, bread = len(data), np.linalg.inv(dense.information)
    left = rows - count - auxiliary
    middle = dense.scores.T @ dense.scores * (rows / left) ** (cov == "HC1")
    if keys:
        middle, fewest = 0, data[keys].nunique().min()
        for size in range(1, len(keys) + 1):
            for way in itertools.combinations(keys, size):
                sums = pd.DataFrame(dense.scores).groupby([data[k] for k in way]).sum()
                g = len(sums) if cov == "HC0" else fewest
                middle += (-1) ** (size + 1) * g / (g - 1) * (sums.T @ sums).to_numpy()
        middle *= ((rows - 1) / left) ** (cov == "HC1")
    return (bread @ middle @ bread)[:count, :count]


def assert_cov(model, expected):
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    np.testing.assert_allclose(model.cov / scale, expected / scale, atol=2e-4)


@pytest.mark.filterwarnings("ignore:The multi-way")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cov", ["HC0", "HC1"])
def test_sandwiches_equal_those_of_dense_scores(kind, cov):
    data, formula, options, dense = case(kind)
    plain = fit(formula, data, **options)
    for keys in (
        [],
        ["firm"],
        ["person"],
        ["firm", "year"],
        ["firm", "year", "person"],
    ):
        expected = sandwich(dense, data, cov, keys, plain.coef.size, kind == "beta")
        with ref.pilot_of(400):
            model = fit(formula, data, cov=cov, cluster=keys or None, **options)
        assert_cov(model, expected)
        assert_cov(plain.with_cov(data, cov=cov, cluster=keys or None), expected)


@pytest.mark.parametrize("kind", ["gamma", "multinomial", "theta"])
def test_clusters_in_many_files_and_spilled_buckets_match_by_value(
    kind, tmp_path, monkeypatch
):
    monkeypatch.setattr(meat, "TABLE_BYTES", 2000)
    monkeypatch.setattr(meat, "BUCKET_BYTES", 20_000)
    data, formula, options, dense = case(kind, 3000)
    data["person"] += 2**60  # neighbours that a float cannot tell apart
    data["firm"] = "f" + data.firm.astype(str)
    lake, keys = ref.write_lake(data, tmp_path), ["person", "firm"]
    with ref.pilot_of(1600):
        model = fit(formula, lake, cluster=keys, memory="50kB", **options)
    assert_cov(model, sandwich(dense, data, "HC0", keys, model.coef.size))


def test_a_pair_key_and_frequencies_equal_their_plain_forms():
    data, formula, options, _ = case("gamma")
    long = data.loc[data.index.repeat(data.f)].eval("pair = 100 * firm + year")
    model = fit(
        formula, data, cov="HC1", cluster="firm^year", freq_weights="f", **options
    )
    ref.assert_same(model, fit(formula, long, cov="HC1", cluster="pair", **options))


def test_robust_errors_beside_separated_and_aliased_columns_are_the_limits():
    data = frame(800).assign(firm=np.arange(800) % 40)
    data.loc[data.g == "c", "y"] = 0
    for options in ({"cov": "HC0"}, {"cluster": "firm"}):
        model = fit("y ~ x + I(2 * x) + g", data, family="poisson", **options)
        rest = fit("y ~ x + g", data[data.g != "c"], family="poisson", **options)
        ref.assert_exact(model, rest.coef, rest.std_errors)


def test_few_clusters_warn_and_one_is_refused():
    data = frame(200).assign(one=1)
    model = fit("y ~ x", data, cluster="g")
    assert "g has only 3 clusters" in model.warnings[0]
    table = model.table()
    np.testing.assert_allclose(table.p_value, 2 * stats.t.sf(table.statistic.abs(), 2))
    with pytest.raises(fastglm.DataError, match="one has one value"):
        fit("y ~ x", data, cluster="one")


@pytest.mark.parametrize("kind", ["classical", "robust", "clustered"])
def test_95_percent_intervals_cover_the_truth(kind):
    rng, firm, inside = np.random.default_rng(0), np.arange(600) // 6, []
    options = {"robust": {"cov": "HC1"}, "clustered": {"cluster": "firm"}}.get(kind, {})
    for _ in range(150):
        x = rng.uniform(-1, 1, (100, 3))[firm]
        shocks = rng.gamma(4, 1 / 4, 600)
        shock = {"classical": 1, "robust": shocks, "clustered": shocks[firm]}[kind]
        data = pd.DataFrame(x, columns=["a", "b", "c"]).assign(firm=firm)
        data["y"] = rng.poisson(shock * np.exp(1.5 + x @ [0.3, 0, -0.3]))
        table = fit("y ~ a + b + c", data, family="poisson", **options).table()
        truth = np.array([1.5, 0.3, 0, -0.3])
        inside.append((table.lower < truth) & (truth < table.upper))
    assert 0.92 < np.mean(inside) < 0.98  # three binomial errors of 600 intervals
