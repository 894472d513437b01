"""A rating table gives the prediction, and its workbook keeps text as text."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fastglm

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


@pytest.fixture(scope="module")
def d():
    rng, n = np.random.default_rng(0), 3000
    d = pd.DataFrame(
        {
            "age": rng.integers(18, 60, n),
            "power": rng.integers(4, 12, n) / 2,
            "x": rng.uniform(1, 3, n),
            "g": rng.choice(["a", "b", "c"], n),
            "zone": rng.integers(12, size=n),
            "flag": rng.random(n) < 0.3,
            "years": rng.uniform(0.5, 1, n),
        }
    )
    d["gappy"] = d.age.where(d.x > 1.2)
    d["maybe"], d["single"] = (
        d.flag.astype("boolean").where(d.x > 1.2),
        (d.power / 10).astype("f4"),
    )
    d["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(d.zone, "D")
    risk = np.exp(0.3 * d.flag + 8 / d.age + np.sin(d.zone) / 3)
    d["y"] = rng.poisson(d.years * risk)
    return d.assign(pure=d.y * (d.g != "a") * (d.zone != 3))


def looked_up(rating, rows):
    rates = np.full(len(rows), rating.base)
    for key, table in rating.tables.items():
        rates *= rows.merge(table, "left", on=key.split(":")).relativity.to_numpy()
    return rates


@pytest.mark.parametrize(
    ("formula", "keys"),
    [
        ("y ~ 1", []),
        ("y ~ cr(age, df=4) + g * flag + log(power)", ["age", "g:flag", "power"]),
        ("y ~ 0 + g + age + I(age > 30) + clip(power, 3, 5)", ["g", "age", "power"]),
        ("y ~ power:g + g + bs(age, df=5):flag", ["power:g", "age:flag"]),
        ("y ~ cut(age, [0, 25, 40, inf]) + qcut(power, 3)", ["age", "power"]),
        ("y ~ I(age / power) + fill_null(gappy, 40)", ["age:power", "gappy"]),
        ("y ~ C(g, groups={'ab': ['a', 'b']}) + I(g == 'a'):age", ["g:age"]),
        ("y ~ C(gappy, missing='level') + i(g, power)", ["gappy", "g:power"]),
        ("y ~ s(age, by=g) + g + poly(power, 2)", ["age:g", "power"]),
        ("y ~ te(age, power, k=3)", ["age:power"]),
        ("y ~ age | zone + g^flag", ["age", "zone", "g:flag"]),
        ("y ~ age + (1 | zone)", ["age", "zone"]),
        ("y ~ power + (1 | g^zone) + (0 + power | flag)", ["power:flag", "g:zone"]),
        (
            "y ~ fill_null(maybe, False) + C(single) + C(day)",
            ["maybe", "single", "day"],
        ),
        ("y ~ log(single) | zone[power]", ["single", "zone:power"]),
        ("pure ~ g + C(zone) + age", ["g", "zone", "age"]),
    ],
)
def test_the_base_times_the_look_ups_is_the_prediction(d, tmp_path, formula, keys):
    formula = formula.replace("~", "~ offset(log(years)) +")
    model = fastglm.fit(formula, d, family="poisson")
    model.save(tmp_path / "model.json")
    rating = fastglm.load(tmp_path / "model.json").rating_table()
    assert list(rating.tables) == keys
    expected = model.predict(d, offset=False)
    np.testing.assert_allclose(looked_up(rating, d), expected, 1e-9, 1e-14)


def test_intervals_are_those_of_the_ratio_to_the_base_row(d):
    model = fastglm.fit("y ~ g + age", d, family="poisson", reference="largest")
    tables, results = model.rating_table().tables, ["relativity", "lower", "upper"]
    np.testing.assert_allclose(tables["g"][results], model.relativities()[results])
    older = tables["age"].set_index("age").loc[39]  # the base is 38
    slope = model.table().loc["age", ["estimate", "lower", "upper"]]
    np.testing.assert_allclose(older, np.exp(slope))


def test_a_number_with_many_values_takes_a_grid(d):
    model = fastglm.fit("y ~ log(x) + g", d, family="poisson")
    with pytest.raises(fastglm.Error, match="list for x.*grid="):
        model.rating_table()
    rows = d.assign(x=d.x.round())
    rating = model.rating_table(grid={"x": [1.0, 2.0, 3.0]})
    np.testing.assert_allclose(looked_up(rating, rows), model.predict(rows))
    for grid in (
        {"z": [1]},
        {"x": []},
        {"x": 3},
        {"x": ["a"]},
        {"x": d.day},
        {"x": [-1]},
        [1],
    ):
        with pytest.raises(fastglm.Error, match="grid="):
            model.rating_table(grid=grid)


def test_bands_steps_and_pooled_levels_need_no_grid(d):
    d = d.assign(wide=d.x * d.age, brand=d.zone.where(d.x < 2.9, d.age + 100))
    formula = "y ~ qcut(x, 4) + I(wide > 70) + C(brand, min_count=50)"
    model = fastglm.fit(formula, d, family="poisson")
    rating = model.rating_table()
    bands, step, brands = rating.tables.values()
    by_band = bands.relativity[pd.IntervalIndex(bands.x).get_indexer(d.x)].to_numpy()
    by_step = step.set_index("wide > 70").relativity.reindex(d.wide > 70).to_numpy()
    brands = brands.set_index("brand").relativity
    by_brand = d.brand.map(brands).fillna(brands["(other)"])
    rates = rating.base * by_band * by_step * by_brand
    np.testing.assert_allclose(rates, model.predict(d))


def test_values_are_those_of_every_file_without_the_dropped_rows(d, tmp_path):
    rows = pd.concat([d] * 20, ignore_index=True).sort_values("age")
    rows.loc[rows.age == 30, "years"] = np.nan
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=10_000)
    model = fastglm.fit("y ~ log(age) + offset(years)", tmp_path, family="poisson")
    assert list(model.rating_table().tables["age"].age) == [
        *range(18, 30),
        *range(31, 60),
    ]


def test_an_empty_cell_has_no_relativity(d):
    rows = d[~((d.g == "b") & d.flag)]
    table = fastglm.fit("y ~ g * flag", rows, family="poisson").rating_table()
    missing = table.tables["g:flag"].set_index(["g", "flag"]).relativity.isna()
    assert list(missing[missing].index) == [("b", True)]


def test_another_link_is_refused(d):
    with pytest.raises(fastglm.Error, match="log link.*identity link"):
        fastglm.fit("y ~ g", d).rating_table()


def test_text_stays_text_in_the_workbook(d, tmp_path):
    odd = {"a": "=1+1", "b": "007", "c": "http://example.com"}
    rows = d.assign(**{"a/b": d.g.map(odd), "id": d.zone + 2**60})
    model = fastglm.fit("y ~ `a/b` + C(id) + flag", rows, family="poisson")
    rating, path = model.rating_table(), tmp_path / "tariff.xlsx"
    rating.to_excel(path)
    rating.to_excel(path)
    book = openpyxl.load_workbook(path)
    assert book.sheetnames == ["Base rate", "a_b", "id", "flag"]
    assert book["Base rate"]["B1"].value == pytest.approx(rating.base, 1e-14)
    cells = book["a_b"]["A"][1:]
    assert [(c.value, c.data_type, c.hyperlink) for c in cells] == [
        (text, "s", None) for text in sorted(odd.values())
    ]
    assert book["id"]["A3"].value == str(2**60 + 1)
    written = [cell.value for cell in book["a_b"]["B"][1:]]
    np.testing.assert_allclose(written, rating.tables["a/b"].relativity, 1e-14)
    book.save(path)  # now it is the user's
    with pytest.raises(fastglm.DataError, match="never overwritten"):
        rating.to_excel(path)


def test_a_saved_model_holds_no_column_of_its_rows(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"income": 70_001 + 7 * rng.permutation(300), "y": rng.poisson(2, 300)}
    )
    fastglm.fit("y ~ income", data, family="poisson").save(tmp_path / "model.json")
    assert "70008" not in (tmp_path / "model.json").read_text()
