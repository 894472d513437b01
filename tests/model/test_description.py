"""`describe` and the one-way tables agree with pandas and statsmodels."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.api as sm
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

import fastglm
from fastglm.model.checking import description

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
SIZES = ["small", "medium", "large"]


@pytest.fixture
def d():
    rng, n = np.random.default_rng(0), 2000
    d = pd.DataFrame({"x": rng.normal(size=n), "age": rng.integers(18, 60, n)})
    d["g"], d["years"] = rng.choice(["a", "b", None], n), rng.uniform(0.5, 1, n)
    d["size"] = pd.Categorical(rng.choice(SIZES, n), SIZES, ordered=True)
    d["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(d.age, "D")
    d["wait"] = pd.to_timedelta(d.age, "h")
    return d.assign(y=rng.poisson(d.years), gappy=d.x.where(d.x > -1), empty=np.nan)


def test_columns_are_summarised_exactly(d):
    found = fastglm.describe(d).columns
    assert found.missing.to_dict() == d.isna().sum().to_dict()
    assert found.distinct.to_dict() == d.nunique().to_dict()
    numbers, measures = ["x", "age", "gappy", "empty"], ["min", "mean", "max"]
    truth = d[numbers].agg(measures).T
    np.testing.assert_allclose(found.loc[numbers, measures].astype(float), truth)
    assert found.loc["day", "max"] == d.day.max()
    assert found.loc["wait", "min"] == d.wait.min()


def test_ids_are_counted_past_the_budget_and_listed_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(description, "MOST_LABELS", 50)
    ids = np.arange(300_000) % 200_000
    rows = pd.DataFrame({"id": ids, "name": ids.astype(str)})
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=50_000)
    found = fastglm.describe(tmp_path, memory="4MB")
    assert list(found.columns.distinct) == [200_000, 200_000]
    assert list(found.by["name"].rows) == [*[2] * 50, 299_900]
    assert (len(found.by["id"]), found.by["id"].rows.sum()) == (20, 300_000)


def test_a_column_that_no_model_can_use_is_only_named():
    found = fastglm.describe(pa.table({"x": [1, 2], "tags": [["a"], []]}))
    assert found.columns.kind["tags"].startswith("list") and list(found.by) == ["x"]


def test_intervals_are_students_wilsons_and_the_sandwichs(d):
    rows = d[d["size"] == "small"]

    def ends(*given):
        table = fastglm.describe(d, *given).by["size"]
        assert list(table.index) == SIZES
        return table.loc["small", ["lower", "upper"]].to_numpy(float)

    np.testing.assert_allclose(
        ends("x"), stats.ttest_1samp(rows.x, 0).confidence_interval()
    )
    wilson = proportion_confint((rows.y > 0).sum(), len(rows), method="wilson")
    np.testing.assert_allclose(ends("y > 0"), wilson, 1e-3)
    glm = sm.GLM(rows.y, np.ones(len(rows)), sm.families.Poisson(), exposure=rows.years)
    sandwich = np.exp(glm.fit(cov_type="HC0").conf_int().iloc[0])
    np.testing.assert_allclose(ends("y / years", "years"), sandwich, 1e-3)


def test_a_frequency_weight_counts_as_repeated_rows(d):
    d["n"] = 1 + d.age % 3
    repeated = d.loc[d.index.repeat(d.n)]
    short = fastglm.fit("y ~ x", d, family="poisson", freq_weights="n")
    long = fastglm.fit("y ~ x", repeated, family="poisson")
    tables = short.evaluate(d, ["g"]).by["g"], long.evaluate(repeated, ["g"]).by["g"]
    pd.testing.assert_frame_equal(*tables, rtol=1e-4)


def test_evaluation_takes_expressions_bands_and_tuples(d):
    model = fastglm.fit("y ~ qcut(x, 3) + offset(log(years))", d, family="poisson")
    bands = "cut(age, [20, 30, 50])"
    keys = [
        "size >= 'medium'",
        bands,
        ("size", "g"),
        "size:g",
        "qcut(x,3)",
        "qcut(years, 4)",
    ]
    by = model.evaluate(d, keys).by
    assert (
        by[keys[0]].actual.to_dict()
        == d.y.groupby(d["size"] >= "medium").sum().to_dict()
    )
    inside = d.y.groupby(pd.cut(d.age, [20, 30, 50]), observed=True).sum()
    truth = dict(zip(map(str, inside.index), inside))
    assert by[bands].actual.to_dict() == truth | {"(outside)": d.y.sum() - inside.sum()}
    d["g"] = d.g.fillna("(missing)")
    truth = d.groupby(["size", "g"], observed=True).y.sum().to_dict()
    assert by["size", "g"].actual.to_dict() == by["size:g"].actual.to_dict() == truth
    assert list(by["size", "g"].index.unique("size")) == SIZES
    assert list(by["qcut(x,3)"].index) == list(model.relativities().level)
    np.testing.assert_allclose(by["qcut(years, 4)"].exposure, d.years.sum() / 4, 0.01)
    small = model.evaluate(d[d["size"] == "small"]).metrics.mean_deviance
    assert model.evaluate(d, "size").by["size"].mean_deviance["small"] == pytest.approx(
        small
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response": "g"}, "g == 'yes'"),
        ({"weights": "x"}, "x is -.*row 2"),
        ({"response": "empty"}, "no rows with a response"),
        ({"by": ["bs(x)"]}, "cannot be 'bs"),
        ({"by": [("qcut(x, 3)", "g")]}, "Give them to cut"),
        ({"by": ["cut(g, [0, 1])"]}, "number"),
        ({"by": ["agee"]}, "no column 'agee'"),
        ({"by": [3]}, "list of column names"),
    ],
)
def test_bad_arguments_are_named(d, options, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.describe(d, **options)


@pytest.mark.filterwarnings("error")
def test_every_one_way_table_can_be_drawn(d):
    by = [("g", "size"), ("g", "age", "size"), "cut(x, [9, 10])"]
    for found in (fastglm.describe(d, by=by), fastglm.describe(d, "y", by=by)):
        for key in found.by:
            found.plot_by(key).draw_without_rendering()
    dots = found.plot_by("age").axes[0].lines[0]
    truth = d.groupby("age").y.mean()
    np.testing.assert_allclose(dots.get_data(), [truth.index, truth])


def test_a_table_follows_the_models_order_of_levels(d):
    d["size"] = d["size"].astype(str)
    model = fastglm.fit(f"y ~ C(size, levels={SIZES})", d)
    assert list(model.evaluate(d, "size").by["size"].index) == SIZES
