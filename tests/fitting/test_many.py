"""Each of many models is the fit of its own formula to its own rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.engine.store import groups

FORMULA = "claims ~ x + fuel + offset(log(years))"
pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


def policies(rows=6_000, shops=4, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=rows),
            "z": rng.normal(size=rows),
            "fuel": rng.choice(["diesel", "gas", "petrol"], rows),
            "shop": rng.integers(shops, size=rows),
            "years": rng.integers(1, 5, rows) / 4,
        }
    )
    mean = frame.years * np.exp(0.3 * frame.x + frame.shop / shops)
    return frame.assign(claims=rng.poisson(mean))


def lake(folder, frame, files=3):
    folder.mkdir()
    for at, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
        frame.iloc[rows].to_parquet(folder / f"{at}.parquet", index=False)
    return folder


def assert_same(model, alone):
    assert list(model.coef.index) == list(alone.coef.index)
    np.testing.assert_allclose(model.coef, alone.coef, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(model.std_errors, alone.std_errors, rtol=3e-4)
    assert (model.nobs, model.dropped) == (alone.nobs, alone.dropped)


@pytest.mark.parametrize("most_rows", [groups.MOST_BUNDLE_ROWS, 1_200])
@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_group_has_its_own_levels_knots_and_missing_values(
    tmp_path, monkeypatch, most_rows, memory
):
    monkeypatch.setattr(groups, "MOST_BUNDLE_ROWS", most_rows)
    frame = policies().query("shop != 1 or fuel != 'diesel'").copy()
    frame["x"] = (frame.x + frame.shop).mask(frame.z > 2)
    formula, data = "claims ~ cr(x, df=4) + fuel", lake(tmp_path / "lake", frame)
    options = {"family": "poisson", "cov": "HC1", "reference": "largest"}
    models = fastglm.fit_many(formula, data, by="shop", memory=memory, **options)
    assert (list(models), models.reads) == ([0, 1, 2, 3], 1)
    for shop, model in models.items():
        rows = fastglm.dataset(data, where=f"shop == {shop}")
        assert_same(model, fastglm.fit(formula, rows, **options))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 30))
def test_group_means_are_those_of_pandas(seed, shops):
    frame = policies(600, shops, seed)
    models = fastglm.fit_many("x ~ 1", frame, by=["shop", "fuel"])
    means = frame.groupby(["shop", "fuel"]).x
    assert list(models) == list(means.mean().index)
    np.testing.assert_allclose(
        models.predict(frame), means.transform("mean"), atol=1e-9
    )
    assert models.table().index.names == ["shop", "fuel", "column"]


def test_formulas_keep_their_own_rows_and_errors(tmp_path):
    frame = policies()
    frame.loc[:99, "z"] = np.nan
    formulas = {"a": "claims ~ x", "typo": "claims ~ zz", "b": "years ~ z + fuel"}
    data = lake(tmp_path / "lake", frame)
    with pytest.warns(fastglm.FitWarning, match="1 of 3 .* For 'typo': .*'zz'"):
        models = fastglm.fit_many(formulas, data)
    assert (list(models), list(models.errors), models.reads) == (
        ["a", "b"],
        ["typo"],
        1,
    )
    both = fastglm.fit_many(formulas, data, by="shop")
    assert both.reads == 1
    for name in "ab":
        assert_same(models[name], fastglm.fit(formulas[name], frame))
        assert_same(both[name, 2], fastglm.fit(formulas[name], frame[frame.shop == 2]))
    with pytest.raises(fastglm.Error, match="several formulas"):
        both.predict(frame)


def test_a_bad_group_spoils_no_other_and_is_saved_with_them(tmp_path):
    frame = policies().astype({"shop": float})
    frame.loc[4_321, ["shop", "claims"]] = 3, -1
    frame.loc[:9, "shop"] = np.nan
    frame.loc[frame.index[frame.shop == 0][:5], "x"] = np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = fastglm.fit_many(
            FORMULA, lake(tmp_path / "lake", frame), by="shop", family="poisson"
        )
    lacking, dropped, failed = (str(each.message) for each in caught)
    assert "10 rows without a value of shop" in lacking
    assert dropped.startswith("For shop=0: Dropped 5 ")
    assert "shop=3: claims is -1" in failed
    assert "2.parquet, row 322" in failed
    models.save(tmp_path / "models.json")
    loaded = fastglm.load(tmp_path / "models.json")
    assert isinstance(loaded.errors[3], fastglm.DataError)
    with pytest.raises(fastglm.DataError, match="no model for shop=3"):
        loaded.predict(frame)
    expected = np.full(len(frame), np.nan)
    for shop, model in models.items():
        expected[frame.shop == shop] = model.predict(frame[frame.shop == shop])
    np.testing.assert_array_equal(loaded.predict(frame, unseen="nan"), expected)
    counts = loaded.predict_to(tmp_path / "lake", tmp_path / "out", ["z"], unseen="nan")
    assert counts == {"rows": 6_000, "missing": 15, "unseen": (frame.shop == 3).sum()}
    written = pd.read_parquet(tmp_path / "out")
    np.testing.assert_allclose(written.prediction, expected, rtol=1e-12)
    np.testing.assert_array_equal(written.z, frame.z)


def test_a_class_that_a_group_lacks_has_no_share():
    frame = policies(shops=2).query("shop == 1 or fuel != 'gas'")
    models = fastglm.fit_many("fuel ~ 1", frame, by="shop", family="multinomial")
    shares = pd.crosstab(frame.shop, frame.fuel, normalize="index")
    np.testing.assert_allclose(models.predict(frame), shares.loc[frame.shop], atol=1e-6)
    likeliest = shares.idxmax(axis=1)[frame.shop]
    assert list(models.predict(frame, "class")) == list(likeliest)


def test_keys_match_however_they_are_stored(tmp_path):
    frame = policies().assign(
        day=lambda d: pd.Timestamp("2020-01-01") + pd.to_timedelta(400 * d.shop, "D"),
        town=lambda d: np.where(d.z > 0, "Malm\u00f6", "Malmo\u0308"),
        code=lambda d: "00" + d.shop.astype(str),
    )
    frame.to_csv(tmp_path / "rows.csv", index=False)
    for by, count in ("year(day)", 4), ("town", 1), ("code", 4), ("day", 4):
        models = fastglm.fit_many("x ~ 1", frame, by=by)
        assert len(models) == count
        np.testing.assert_array_equal(
            models.predict(tmp_path / "rows.csv"), models.predict(frame)
        )
    coded = fastglm.fit_many("x ~ 1", frame.astype({"shop": "category"}), by="shop")
    assert coded.predict(frame)[0] == pytest.approx(
        frame.x[frame.shop == frame.shop[0]].mean()
    )


@pytest.mark.parametrize("rows", [500, 30_000])
def test_an_id_is_refused_as_a_group(rows):
    with pytest.raises(fastglm.DataError, match=r"value of z, .* an ID"):
        fastglm.fit_many(FORMULA, policies(rows), by="z")


def test_a_mistake_that_no_group_escapes_is_raised():
    with pytest.raises(fastglm.FormulaError, match="no column 'shp'"):
        fastglm.fit_many(FORMULA, policies(), by="shp")
    with pytest.raises(fastglm.DataError, match="No group could be fitted"):
        fastglm.fit_many("x ~ z", policies(), by="shop", family="poisson")
    with pytest.raises(fastglm.FormulaError, match="no argument 'famly'"):
        fastglm.fit_many(FORMULA, policies(), famly="poisson")


def test_groups_are_fitted_on_a_cluster(tmp_path, monkeypatch):
    from distributed import Client

    monkeypatch.setattr(groups, "MOST_BUNDLE_ROWS", 2_000)
    frame = policies().assign(shop=lambda d: d.shop.clip(1))
    data = lake(tmp_path / "lake", frame)
    local = fastglm.fit_many(FORMULA, data, by="shop", family="poisson")
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with Client(n_workers=2, threads_per_worker=1, processes=False, **loopback):
        models = fastglm.fit_many([FORMULA, "z ~ 1"], data, by="shop", family="poisson")
        np.testing.assert_allclose(
            models.predict(data), local.predict(frame), rtol=1e-6
        )
    assert len(models.errors) == 3
