"""`i()` with several references or a second factor, its figure, and R²."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastglm

EVENTS = "i(since, ref=[-1, -1000])"


@cache
def panel():
    rng = np.random.default_rng(3)
    firm, year = np.divmod(np.arange(600), 10)
    cohort = np.array([3, 6, 0])[firm % 3]
    since = np.where(cohort > 0, year - cohort, -1000)
    data = pd.DataFrame({"firm": firm, "year": year, "cohort": cohort, "since": since})
    data["wave"] = np.array(["early", "late", "never"])[firm % 3]
    data["x"], data["w"] = rng.normal(size=600), rng.uniform(1, 2, 600)
    data["y"] = (
        (since >= 0) * (1 + since / 5) + data.x + firm / 30 + rng.normal(size=600)
    )
    data["count"] = rng.poisson(np.exp(1 + data.x / 3))
    return data


def least_squares(data, *columns):
    """The slopes beside dummies for firms and years, the fitted values and the deviance."""
    effects = pd.get_dummies(data[["firm", "year"]].astype(str)).to_numpy(float)
    matrix, root = np.column_stack([*columns, effects]), np.sqrt(data.w.to_numpy())
    b = np.linalg.lstsq(matrix * root[:, None], data.y * root, rcond=None)[0]
    return b[: len(columns)], matrix @ b, data.w @ (data.y - matrix @ b) ** 2


def test_several_references_are_left_out():
    data, periods = panel(), [k for k in range(-6, 7) if k != -1]
    model = fastglm.fit(f"y ~ {EVENTS} | firm + year", data, weights="w")
    assert list(model.coef.index) == [f"{EVENTS}[{k}]" for k in periods]
    expected = least_squares(data, *(data.since == k for k in periods))[0]
    assert_allclose(model.coef, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("second", "column"),
    [("wave", "wave"), ("C(cohort)", "cohort"), ("cohort", "cohort")],
)
def test_a_second_factor_names_only_the_cells_that_occur(second, column, tmp_path):
    data = panel()
    term = f"i(since, {second}, ref=[-1, -1000]{', ref2=0' * (second == 'cohort')})"
    model = fastglm.fit(f"y ~ {term} | firm + year", data, weights="w")
    cells = data[~data.since.isin([-1, -1000])].groupby([column, "since"]).indices
    assert list(model.coef.index) == [f"{term}[{k}]:{column}[{g}]" for g, k in cells]
    marks = ((data[column] == g) & (data.since == k) for g, k in cells)
    b, fitted, _ = least_squares(data, *marks)
    assert_allclose(model.coef, b, atol=1e-5)
    assert model.aliased == model.warnings == []
    model.save(tmp_path / "model.json")
    loaded = fastglm.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(data), fitted, atol=1e-4)
    assert loaded.term_tests().df.to_dict() == {term: 18}
    with pytest.raises(fastglm.DataError, match="does not determine"):
        loaded.predict(data[:1].assign(since=-6))


def test_a_level_whose_number_is_always_zero_has_no_row():
    data = panel().assign(treated=lambda t: t.cohort > 0)
    model = fastglm.fit("y ~ i(since, treated, ref=-1) | firm + year", data)
    assert_allclose(model.coef, fastglm.fit(f"y ~ {EVENTS} | firm + year", data).coef)


def test_several_references_do_not_span_the_factor():
    small = fastglm.fit("y ~ C(year)", panel())
    large = fastglm.fit("y ~ i(year, ref=[0, 1]) + x + w", panel())
    with pytest.raises(fastglm.Error, match="may not be nested"):
        small.lr_test(large)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("i(since, ref=[-1, -99])", "no level -99"),
        ("i(since, y)", "is the response"),
        ("i(since, ref=[])", "needs a level"),
        ("i(since, ref2=1)", "belongs to a second factor"),
        ("i(since, wave, ref2='erly')", "Did you mean 'early'"),
        ("i(since, C(wave, ref='late'))", "no options but ref2="),
    ],
)
def test_wrong_references_are_named(term, message):
    with pytest.raises(fastglm.FormulaError, match=message):
        fastglm.fit(f"y ~ {term}", panel())


def test_r2_and_r2_within():
    data = panel()
    model = fastglm.fit("y ~ x | firm + year", data, weights="w")
    left, within = least_squares(data, data.x)[2], least_squares(data)[2]
    total = data.w @ (data.y - np.average(data.y, weights=data.w)) ** 2
    assert_allclose([model.r2, model.r2_within], [1 - left / total, 1 - left / within])
    assert f"{model.r2:.4g}   Within: {model.r2_within:.4g}" in model.summary()
    assert fastglm.fit("y ~ 1 | firm", data).r2_within == 0
    plain = fastglm.fit("y ~ x", data)
    assert_allclose(plain.r2, data.y.corr(data.x) ** 2)
    assert np.isnan(plain.r2_within)
    assert np.isnan(fastglm.fit("count ~ x | firm", data, family="poisson").r2_within)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("x + w", {"fixed": {"x": 0.5}}),
        ("x", {"fixed": {"x": 0.5}}),
        ("x + w", {"bounds": {"x": (None, 0.5)}}),
        ("bs(x, df=4, monotone='decreasing')", {}),
    ],
)
def test_r2_within_under_constraints(terms, options):
    data = panel()
    model = fastglm.fit(f"y ~ {terms} | firm + year", data, weights="w", **options)
    left = data.w @ (data.y - model.predict(data)) ** 2
    assert_allclose(model.r2_within, 1 - left / least_squares(data)[2], atol=1e-6)


def drawn(figure):
    """Each series' points and its intervals' ends, and the references' points."""
    (axis,) = figure.axes
    *series, references = (
        n.get_xydata() for n in axis.lines if n.get_marker() != "None"
    )
    ends = [[s[:, 1] for s in c.get_segments() if len(s)] for c in axis.collections]
    return [s[~np.isnan(s).any(axis=1)] for s in series], ends, references.tolist()


@pytest.mark.parametrize("term", [None, "since", "i(since,ref=[-1,-1000])"])
def test_the_figure_shows_the_table_and_the_near_reference_at_zero(term):
    model = fastglm.fit(f"y ~ {EVENTS} + x | firm + year", panel(), cluster="firm")
    (points,), (ends,), references = drawn(model.plot_coefficients(term, level=0.9))
    table = model.table(0.9)[:-1]
    assert points[:, 0].tolist() == [k for k in range(-6, 7) if k != -1]
    assert_allclose(points[:, 1], table.estimate)
    assert_allclose(ends, table[["lower", "upper"]])
    assert references == [[-1, 0]]


def test_the_figure_has_a_series_for_each_level_of_a_second_factor():
    model = fastglm.fit("y ~ i(since, wave, ref=[-1, -1000]) | firm + year", panel())
    figure = model.plot_coefficients()
    assert_allclose(np.vstack(drawn(figure)[0])[:, 1], model.coef)
    assert [text.get_text() for text in figure.legends[0].texts] == ["early", "late"]


def test_the_figure_takes_any_factor_and_lists_the_terms_that_it_can_draw():
    model = fastglm.fit("y ~ x + wave + C(year)", panel())
    figure = model.plot_coefficients("wave")
    ticks = [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert (ticks, drawn(figure)[2]) == (["early", "late", "never"], [[0, 0]])
    for term in (None, "x"):
        with pytest.raises(fastglm.Error, match=r"with levels: wave, C\(year\)"):
            model.plot_coefficients(term)
