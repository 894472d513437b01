"""What a column's type means in a fit, a filter, a saved model and its SQL."""

import unicodedata
import warnings

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import fastglm
from fastglm import DataError, FitWarning, FormulaError

RISK = ["low", "medium", "high"]
ROWS = 120
NFC, NFD = (unicodedata.normalize(form, "Genève") for form in ("NFC", "NFD"))


def frame(**columns):
    """Each column's values, repeated, beside a random `x` and `y`."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=ROWS), "y": rng.normal(size=ROWS)})
    for name, values in columns.items():
        data[name] = pd.Series(values).array.take(rng.integers(len(values), size=ROWS))
    return data


def ordered(values, order=RISK):
    return pd.Categorical(values, order, ordered=True)


def rows(data, where):
    return fastglm.fit("y ~ 1", fastglm.dataset(data, where=where)).nobs


def assert_scores(model, data, mask, tmp_path, y):
    """Saved, and in SQL, the model gives the means of `y` on each side of `mask`."""
    expected = np.where(mask, y[mask].mean(), y[~mask].mean())
    model.save(tmp_path / "model.json")
    model = fastglm.load(tmp_path / "model.json")
    np.testing.assert_allclose(model.predict(data), expected)
    found = duckdb.from_df(data).select(model.to_sql("duckdb")).fetchall()
    np.testing.assert_allclose(np.ravel(found), expected)


def test_an_order_holds_for_levels_and_responses():
    data = frame(risk=ordered(RISK), two=ordered(["low", "high"]))
    assert list(fastglm.fit("y ~ risk", data).coef.index[1:]) == [
        "risk[T.medium]",
        "risk[T.high]",
    ]
    assert fastglm.fit("risk ~ x", data, family="multinomial").classes == RISK
    share = fastglm.fit("two ~ 1", data, family="binomial").predict(data)[0]
    assert share == pytest.approx((data.two == "high").mean())


@pytest.mark.parametrize("test", ["risk >= 'medium'", "'low' < risk"])
def test_a_model_keeps_an_order_for_plain_text(test, tmp_path):
    data = frame(risk=ordered(RISK))
    model = fastglm.fit(f"y ~ I({test})", data)
    assert_scores(
        model, data.astype({"risk": object}), data.risk != "low", tmp_path, data.y
    )
    with pytest.raises(DataError, match="'new', which has no place"):
        model.predict(data.assign(risk="new"))


def test_a_model_of_plain_text_takes_no_order_from_new_rows(tmp_path):
    data = frame(risk=RISK)
    model = fastglm.fit("y ~ I(risk >= 'low')", data)
    new = data.assign(risk=ordered(data.risk))
    assert_scores(model, new, data.risk != "high", tmp_path, data.y)


def test_ordered_columns_compare_with_each_other_and_only_with_their_values():
    data = frame(a=ordered(RISK), b=ordered(RISK), c=ordered(RISK, RISK[::-1]))
    assert rows(data, "a < b") == (data.a < data.b).sum()
    assert rows(data, "a != 'none'") == ROWS
    with pytest.raises(FormulaError, match="orders differ"):
        rows(data, "a < c")
    with pytest.raises(FormulaError, match="'hihg' has no place.*'high'"):
        rows(data, "a < 'hihg'")


def test_files_share_one_order_unless_they_contradict(tmp_path):
    ends, every = (
        frame(risk=ordered(["low", "high"], ["low", "high"])),
        frame(risk=RISK),
    )
    ends.to_parquet(tmp_path / "a.parquet", row_group_size=7)
    enum = pl.from_pandas(every).with_columns(pl.col("risk").cast(pl.Enum(RISK)))
    enum.write_parquet(tmp_path / "b.parquet")
    expected = (ends.risk == "high").sum() + (every.risk != "low").sum()
    assert rows(tmp_path, "risk >= 'medium'") == expected
    frame(risk=ordered(RISK, sorted(RISK))).to_parquet(tmp_path / "c.parquet")
    with pytest.raises(DataError, match="'risk'.*contradict.*c.parquet"):
        fastglm.fit("y ~ risk", tmp_path)


def test_an_evaluation_lists_groups_in_their_order():
    data = frame(risk=ordered([*RISK, None]), wait=pd.to_timedelta([2, 1], "D"))
    by = fastglm.fit("y ~ x", data).evaluate(data, by=["risk", "wait"]).by
    assert list(by["risk"].index) == [*RISK, "(missing)"]
    assert list(by["wait"].index) == list(pd.to_timedelta([1, 2], "D"))


def test_naive_bayes_reads_orders_as_a_fit_does():
    data = frame(risk=ordered(RISK), kind=ordered(["low", "high"]))
    model = fastglm.expfam.naive_bayes("kind ~ I(risk > 'low')", data, "bernoulli")
    assert model.classes == ["low", "high"]
    shares = (data.kind == "high").groupby(data.risk > "low").transform("mean")
    np.testing.assert_allclose(model.predict(data.astype({"risk": object})), shares)


def test_a_dask_table_keeps_its_order():
    import dask.dataframe as dd

    data = frame(risk=ordered(RISK))
    assert rows(dd.from_pandas(data, 2), "risk > 'low'") == (data.risk > "low").sum()


@pytest.mark.parametrize("test", ["k > 9", "k > '9'", "k + 1 >= 11", "k in [10, 100]"])
def test_categories_of_numbers_compare_as_numbers(test, tmp_path):
    data = frame(k=pd.Categorical([2, 9, 10, 100]))
    large = data.k.astype(int) > 9
    data.to_parquet(tmp_path / "rows.parquet", row_group_size=5)
    assert rows(data, test) == rows(tmp_path / "rows.parquet", test) == large.sum()
    model = fastglm.fit(f"y ~ I({test})", data)
    assert_scores(model, data.astype({"k": float}), large, tmp_path, data.y)
    assert len(fastglm.fit("y ~ k", data).coef) == 4


def test_a_category_of_numbers_can_be_filled_with_a_word():
    data = frame(k=pd.Categorical([2, None]))
    names = fastglm.fit("y ~ fill_null(k, 'none')", data).coef.index
    assert names[1].endswith("[T.none]")


@pytest.mark.parametrize(
    "term",
    [
        "I(dose <= 0.1)",
        "I(dose == 0.1)",
        "I(dose not in [0.7])",
        "I(0.7 > fill_null(dose, 0))",
        "C(dose)",
        "cut(dose, [0, 0.1, 1])",
        "cut(dose, [0, 0.7, 1], right=False)",
    ],
)
def test_float32_meets_a_constant_however_new_rows_store_it(term, tmp_path):
    decimals = frame(dose=[0.1, 0.7])  # one rounds up in float32, and one down
    single = decimals.astype({"dose": "float32"})
    model = fastglm.fit(f"y ~ {term}", single)
    assert "0000" not in model.coef.index[1] and "9999" not in model.coef.index[1]
    for data in (single, decimals, single.astype(float)):
        assert_scores(model, data, decimals.dose == 0.1, tmp_path, decimals.y)


@pytest.mark.parametrize(
    "term",
    ["g", f"C(g, ref='{NFD}')", f"I(g == '{NFD}')", f"I(g in ['{NFC}'])", "1 | g"],
)
def test_text_in_two_unicode_forms_is_one_value(term, tmp_path):
    data = frame(g=[NFC, NFD, "Gf"])
    model = fastglm.fit(f"y ~ {term}", data)
    assert_scores(model, data, data.g != "Gf", tmp_path, data.y)


@pytest.mark.filterwarnings("ignore:g has only:fastglm.FitWarning")
def test_unicode_forms_are_one_key_and_are_never_pruned_apart(tmp_path):
    data = frame(g=[NFC, NFD, "Gf", "a", "b"])
    data.sort_values("g").to_parquet(tmp_path / "rows.parquet", row_group_size=10)
    assert rows(tmp_path, f"g == '{NFC}'") == data.g.isin([NFC, NFD]).sum()
    mixed, clean = (
        fastglm.fit("y ~ x", d, cluster="g") for d in (data, data.replace(NFD, NFC))
    )
    np.testing.assert_allclose(mixed.std_errors, clean.std_errors)


@pytest.mark.parametrize("other", ["North", "north ", "north.", "nor th", "\uff4eorth"])
def test_levels_that_look_alike_are_named(other):
    with pytest.warns(FitWarning, match="g has levels that differ only") as caught:
        fastglm.fit("y ~ g", frame(g=["north", other, "south"]))
    assert repr(other) in str(caught[0].message) and "south" not in str(
        caught[0].message
    )


def test_grades_and_numbers_do_not_look_alike():
    with warnings.catch_warnings(action="error"):
        fastglm.fit("y ~ g", frame(g=["A", "A+", "A-", "1.5", "15", "?", "."]))


def test_a_padded_key_is_a_factor_that_compares_as_a_number(tmp_path):
    data = frame(month=["01", "02", "10"])
    data.to_parquet(lake := tmp_path / "lake", partition_cols=["month"])
    assert (
        rows(lake, "month >= 2")
        == rows(lake, "month != '01'")
        == (data.month != "01").sum()
    )
    assert list(fastglm.fit("y ~ month", lake).coef.index[1:]) == [
        "month[T.02]",
        "month[T.10]",
    ]
    model = fastglm.fit("y ~ I(month > 2)", lake)
    assert_scores(model, data, data.month == "10", tmp_path, data.y)
    with pytest.raises(FormulaError, match="mixes kinds"):
        rows(data, "month >= 2")


@pytest.mark.parametrize(("fitted", "scored"), [(int, float), (float, int)])
def test_long_ids_match_their_pairs_as_floats_or_integers(fitted, scored):
    data = frame(tract=[36_061_000_100, 10**15, 7], g=["a", "b"])
    model = fastglm.fit("y ~ 1 | tract^g", data.astype({"tract": fitted}))
    means = data.groupby(["tract", "g"]).y.transform("mean")
    np.testing.assert_allclose(model.predict(data.astype({"tract": scored})), means)


def test_dates_and_durations_are_numbers_only_through_days():
    start = pd.to_datetime(["2024-01-01 00:00", "2024-02-01 06:00", "1960-01-01 12:00"])
    data = frame(start=start, wait=pd.to_timedelta([1, 36, 100], "h"))
    data["end"] = data.start + data.wait
    slope = np.polyfit(data.wait / pd.Timedelta(days=1), data.y, 1)[0]
    for term in ("days(wait)", "days(end - start)"):
        assert fastglm.fit(f"y ~ {term}", data).coef[term] == pytest.approx(slope)
    with pytest.raises(FormulaError, match=r"days\(start\).*C\(start\)"):
        fastglm.fit("y ~ start", data)
    with pytest.raises(FormulaError, match=r"days\(wait\)"):
        fastglm.fit("y ~ wait", data)


def test_a_duration_can_be_a_factor(tmp_path):
    data = frame(wait=pd.to_timedelta([12, 24], "h"))
    model = fastglm.fit("y ~ C(wait)", data)
    new = data.assign(wait=data.wait.dt.as_unit("ms"))
    assert_scores(model, new, data.wait.dt.days == 1, tmp_path, data.y)


def test_a_sum_of_counts_suggests_cbind():
    with pytest.raises(DataError, match=r"cbind\(dead, alive\)"):
        fastglm.fit(
            "dead + alive ~ x", frame(dead=[1, 2], alive=[3]), family="binomial"
        )


def test_a_product_of_large_splines_is_refused_before_any_is_built():
    with pytest.raises(FormulaError, match="810,000 coefficients"):
        fastglm.fit("y ~ cr(x, df=900):cr(z, df=900)", frame(z=[1.0, 2.0]))
