"""Models side by side, and on the rows that all can score."""

import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest

import fastglm

ODD = r"z <b>50% \input{w}|[a](b)"


@pytest.fixture(scope="module")
def d():
    rng, n = np.random.default_rng(0), 3000
    d = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n)})
    d["g"], d["firm"] = rng.choice(["a", ODD], n), rng.integers(40, size=n)
    d["y"] = rng.poisson(np.exp(d.x / 3 + d.z / 4))
    return d.assign(z=d.z.where(d.index >= 100))


@pytest.fixture(scope="module")
def models(d):
    with pytest.warns(fastglm.FitWarning):
        long = fastglm.fit("y ~ x + z | firm", d, family="poisson", cluster="firm")
    return {"short": fastglm.fit("y ~ x + g", d, family="poisson"), "long": long}


def test_the_table_has_estimates_effects_and_covariances(models):
    table = ET.fromstring(fastglm.compare(models).to_html())
    rows = [[(cell.text or "").strip() for cell in row] for row in table.iter("tr")]
    at = [row[0] for row in rows].index("x")
    assert rows[at][1:] == [f"{m.coef['x']:.3f}***" for m in models.values()]
    assert rows[at + 1][1:] == [f"({m.std_errors['x']:.3f})" for m in models.values()]
    assert ["Absorbed: firm", "No", "Yes"] in rows
    assert ["Standard errors", "classical", "clustered by firm"] in rows
    assert f"g[T.{ODD}]" in [row[0] for row in rows]


def printed(models):
    table = ET.fromstring(fastglm.compare(models).to_html())
    rows = [[(cell.text or "").strip() for cell in row] for row in table.iter("tr")]
    return {name: cells for name, *cells in rows}


def test_two_stage_least_squares_is_told_from_ordinary(d):
    d = d.assign(price=d.x + d.y)
    ordinary, two_stage = (
        fastglm.fit(formula, d) for formula in ("y ~ price", "y ~ 1 | price ~ x")
    )
    rows = printed([ordinary, two_stage])
    assert (rows["Instrumented"], rows["Instruments"]) == (["", "price"], ["", "x"])
    explained = d.price.corr(d.x) ** 2
    statistic = (len(d) - 2) * explained / (1 - explained)
    assert rows["First-stage F: price"] == ["", f"{statistic:,.1f}"]
    assert "Instruments" not in printed([ordinary])


def test_a_share_of_the_deviance_is_not_called_r2(d, models):
    linear = fastglm.fit("y ~ x", d)
    assert printed([linear])["R²"] == [f"{d.y.corr(d.x) ** 2:.3f}"]
    mixed = printed([linear, models["short"]])
    assert "Deviance R²" in mixed and "R²" not in mixed


def test_a_product_has_one_row_in_whichever_order_it_is_written(d):
    first, second = (fastglm.fit(formula, d) for formula in ("y ~ x * g", "y ~ g * x"))
    table = fastglm.compare([first, second]).coefficients
    assert list(table.index) == list(first.coef.index)
    np.testing.assert_allclose(table["(2)"], first.coef)


def test_names_stay_text(models):
    both = fastglm.compare({"[a]_": models["short"]})
    assert r"z \<b\>50% \\input{w}\|[a]\(b)" in both.to_markdown()
    assert r"50\% \textbackslash{}input\{w\}\textbar{}" in both.to_latex()


def test_metrics_and_double_lift_use_the_common_rows(d, models):
    with pytest.warns(fastglm.FitWarning, match="leaves out 100 of 3,000"):
        both = fastglm.compare(models, d)
    rows = d[100:]
    for name, model in models.items():
        np.testing.assert_allclose(both.metrics[name], model.evaluate(rows).metrics)
    for names in (["short", "long"], ["long", "short"]):
        table = both.double_lift(*names)
        first, second = (models[name].predict(rows) for name in names)
        groups = (table.upper.to_numpy() * (1 + 1e-12)).searchsorted(second / first)
        truth = pd.DataFrame({"observed": rows.y, "first": first, "second": second})
        np.testing.assert_allclose(table[truth.columns], truth.groupby(groups).mean())
        assert len(table) == 10
    drawn = both.plot_double_lift(*names).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(drawn, table.observed)


def test_what_cannot_be_compared_is_named(d, models):
    other = fastglm.fit("x ~ g", d)
    with pytest.raises(fastglm.Error, match=r"different responses \(y; x\)"):
        fastglm.compare([models["short"], other], d)
    with pytest.raises(fastglm.Error, match=r"compare\(models, data\)"):
        fastglm.compare([models["short"], other]).plot_double_lift()
    for given in ([], other, ["y ~ x"]):
        with pytest.raises(fastglm.Error, match="list or a dict of fitted models"):
            fastglm.compare(given)
