"""`cache()`, `columns`, `head` and `count`: a cached dataset answers as its source does."""

import datetime as dt
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster

import fastglm
from fastglm import dataset, fit, spill

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
FORMULA = "y ~ x + z + log(age) + g"


def assert_same(model, other):
    pd.testing.assert_frame_equal(model.table(), other.table(), rtol=1e-4)
    assert model.state.history.fingerprint == other.state.history.fingerprint
    assert model.dropped == other.dropped


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_every_call_works_without_the_files(lake, frame, tmp_path, memory):
    expected = fit(FORMULA, lake, family="poisson")
    with dataset(lake).cache(list(frame), memory) as cached:
        shutil.rmtree(lake)
        model = fit(FORMULA, cached, family="poisson", memory=memory)
        assert_same(model, expected)
        assert model.reads == fastglm.fit_path("y ~ .", cached, folds=None).reads == 0
        np.testing.assert_allclose(model.predict(cached), model.predict(frame))
        metrics = model.evaluate(cached).metrics
        pd.testing.assert_series_equal(metrics, model.evaluate(frame).metrics)
        clustered = model.with_cov(cached, cluster="age").table()
        pd.testing.assert_frame_equal(
            clustered, model.with_cov(frame, cluster="age").table()
        )
        model.predict_to(cached, tmp_path / "out", keep=["id", "g"])
        kept = pd.read_parquet(tmp_path / "out")[["id", "g"]]
        pd.testing.assert_frame_equal(kept, frame[["id", "g"]])
        pd.testing.assert_frame_equal(cached.head(3), frame.head(3))
        assert (cached.columns, cached.count()) == (list(frame), len(frame))
    assert not spill._filling
    with pytest.raises(fastglm.Error, match="is closed"):
        fit("y ~ x", cached)


def test_each_column_is_decoded_when_first_used(lake):
    with dataset(lake).cache(memory="1MB") as cached:
        formulas = ["y ~ x", "y ~ x", FORMULA, "Z ~ G", "id ~ 1", "id ~ x"]
        models = [fit(formula, cached) for formula in formulas]
        assert [model.reads for model in models] == [1, 0, 1, 0, 1, 0]
        for formula, model in zip(formulas, models):
            assert_same(model, fit(formula, lake))


def test_filters_and_splits_pick_the_rows_that_they_do_uncached(lake):
    def sides(data):
        return dataset(data, where="g != 'west'").split(0.3, by="id")

    train, _ = dataset(lake, where="age > 30").split(0.3, by="id")
    with train.cache(["y"]) as cached:
        for side, expected in zip(sides(cached), sides(train)):
            assert side.count() == expected.count() > 0
            pd.testing.assert_frame_equal(side.head(), expected.head())
            assert_same(fit(FORMULA, side), fit(FORMULA, expected))
        assert dataset(cached, where="age < 30").count() == 0


def test_an_error_names_the_row_in_its_file(lake, frame):
    row = frame.index[(frame.age > 70) & (frame.g == "east")][-1]
    with dataset(lake, where="age > 70").cache() as cached:
        east = dataset(cached, where="g == 'east'")
        with pytest.raises(
            fastglm.DataError, match=f"part-3.parquet, row {row - 29_999},"
        ):
            fit(f"I({frame.id[row]} - 1 - id) ~ x", east, family="poisson")


def test_a_changed_file_is_never_mixed_in(lake, frame):
    before = fit("y ~ x", lake)
    with dataset(lake).cache(["y", "x"]) as cached:
        frame[:9000].to_parquet(lake / "part-0.parquet", index=False)
        assert_same(fit("y ~ x", cached), before)
        for use in (lambda: fit("y ~ x + age", cached)), cached.head:
            with pytest.raises(
                fastglm.DataError, match="has changed since it was cached"
            ):
                use()


def test_later_edits_of_a_data_frame_stay_out(frame):
    before = fit(FORMULA, frame)
    with dataset(frame).cache(["x"]) as cached:
        frame.loc[:, ["x", "age"]] = 1
        assert_same(fit(FORMULA, cached), before)


def test_without_room_the_source_is_decoded_again(lake, disk):
    disk.free = 0
    with dataset(lake).cache(["y", "x"], memory=1) as cached:
        model = fit(FORMULA, cached)
    assert model.reads > 1
    assert_same(model, fit(FORMULA, lake))


def test_columns_are_kept_narrow(lake):
    with dataset(lake).cache(["y", "age", "g", "id", "x"]) as cached:
        (read,) = cached.data._kept.reads
        size = sum(segments.__sizeof__() for segments in read.values)
    assert size / 40_000 == pytest.approx(1 + 1 + 1 + 4 + 8, rel=0.03)


def test_any_type_is_scored_and_copied_as_uncached(tmp_path):
    count = 60
    order = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    columns = {
        "y": np.arange(count) % 7,
        "risk": pa.array(pd.Series(["low", "high", "mid"] * 20, dtype=order)),
        "price": [Decimal(k % 11) / 4 for k in range(count)],
        "small": np.float32(np.arange(count) % 5 / 10),
        "day": [dt.date(2020 + k % 2, 1, 1) for k in range(count)],
        "flag": [None, True, False, True] * 15,
        "tags": [[k] for k in range(count)],
        "blank": pa.nulls(count),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet")
    formula = "y ~ risk + price + I(small > 0.1) + year(day) + flag"
    with dataset(path).cache(list(columns)) as cached:
        for data, out in (cached, "a"), (path, "b"):
            chosen = dataset(data, where="risk > 'low'")
            model = fit(formula, chosen)
            model.predict_to(chosen, tmp_path / out, keep=list(columns))
        assert_same(fit(formula, cached), fit(formula, path))
        with pytest.raises(fastglm.DataError, match="tags"):
            fit("y ~ tags", cached)
    assert pq.read_table(tmp_path / "a") == pq.read_table(tmp_path / "b")


def test_a_csv_column_of_codes_serves_as_a_label_only(tmp_path):
    rows = [f"{k % 5},00{k % 3},{k % 4 or 'x'}" for k in range(30)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["y,zip,code", *rows]))
    formulas = ["y ~ C(zip)", "y ~ C(code)"]
    expected = [fit(formula, path) for formula in formulas]
    with dataset(path).cache(["y", "zip", "code"]) as cached:
        path.unlink()
        for formula, other in zip(formulas, expected):
            model = fit(formula, cached)
            assert_same(model, other)
            assert np.isfinite(model.predict(cached)).all()
        with pytest.raises(fastglm.DataError, match="may be a code or a number"):
            fit("y ~ I(zip + 1)", cached)


def test_scores_never_land_in_the_cached_lake(lake):
    with dataset(lake).cache() as cached, pytest.raises(fastglm.Error, match="input"):
        fit("y ~ x", cached).predict_to(cached, lake / "scores")


def test_threads_share_a_cache_and_another_process_decodes_for_itself(lake):
    with dataset(lake).cache() as cached, ThreadPoolExecutor(3) as pool:
        models = list(pool.map(fit, [FORMULA] * 3, [cached] * 3))
        assert sorted(model.reads for model in models) == [0, 0, 1]
        sent = pickle.dumps(cached)
        assert len(sent) < 5000
        assert_same(fit(FORMULA, pickle.loads(sent)), models[0])


def test_a_cluster_keeps_the_columns_until_they_are_closed(lake):
    expected = fit(FORMULA, lake)
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
        with dataset(lake).cache(["y", "x"], memory="1MB") as cached:
            assert_same(fit(FORMULA, cached), expected)
            cluster.scale(1)  # a worker goes, with what it keeps
            model = fit(FORMULA, dataset(cached, where="age > 0"))
            assert model.reads == 0
            assert_same(model, expected)
        for _ in range(100):
            if not (left := client.who_has()):
                break
            time.sleep(0.05)
        assert not left
        outliving = dataset(lake).cache(["y", "x"])
    assert_same(fit(FORMULA, outliving), expected)


def test_head_count_and_columns_of_a_lake(lake, frame):
    old = dataset(lake, where="age > 78")
    expected = frame[frame.age > 78].reset_index(drop=True)
    assert old.count() == len(expected)
    assert old.columns == list(frame)
    for n in 0, 2, 400, 10**6:
        pd.testing.assert_frame_equal(old.head(n), expected.head(n))
    none = dataset(lake, where="age > 100")
    assert (none.count(), none.head().shape) == (0, (0, 6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.cache(["agee"]), "no column 'agee'"),
        (lambda data: data.cache(3), "columns= lists names"),
        (lambda data: data.cache(memory="lots"), "memory is a size"),
        (lambda data: data.head(-1), "n is a number of rows"),
        (lambda data: dataset(data.cache(), version=1), "cached already"),
    ],
)
def test_bad_arguments_are_named(lake, call, message):
    with pytest.raises(fastglm.Error, match=message):
        call(dataset(lake))


def test_totals_that_two_columns_show_are_refused_when_cached_in_turn(tmp_path):
    rows = [(3, -4), (-5, 6), (7, -8), (-2, 9), (4, -5), (-6, 4), (1, 2)]
    pd.DataFrame(rows, columns=["y", "x"]).to_csv(tmp_path / "t.csv", index=False)
    cached = dataset(tmp_path / "t.csv").cache(["y"])
    with cached, pytest.raises(fastglm.DataError, match="holds totals"):
        fit("y ~ x", cached)


def test_a_cached_column_settles_the_decimal_comma_of_a_later_one(tmp_path):
    lines = [f"{i % 5};{i % 7 + 1},500;0,{i}1\n" for i in range(40)]
    (tmp_path / "t.csv").write_text("".join(["y;x;z\n", *lines]))
    with dataset(tmp_path / "t.csv").cache(["z"]) as cached:
        assert_same(fit("y ~ x + z", cached), fit("y ~ x + z", tmp_path / "t.csv"))
