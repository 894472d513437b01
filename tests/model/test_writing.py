import os
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastglm
from fastglm.model.output import writing
from fastglm.model.output.destination import Destination
from tests.model.every_kind import KINDS, changed, fitted, rows
from tests.sources.conftest import s3, s3_server  # noqa: F401

MANY = 120_000  # enough for several chunks


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    table = rows().select(["x", "g", "z"]).take(np.arange(MANY) % 240)
    table = table.append_column("n", pa.array(range(MANY)))
    for at in range(12):
        pq.write_table(table.slice(at * 10_000, 10_000), folder / f"{at:02}.parquet")
    return folder


def contents(folder):
    return {p.name: p.is_file() and p.read_bytes() for p in folder.iterdir()}


def check_lake_scores(table):
    assert table["n"].to_pylist() == list(range(MANY))
    expected = np.resize(fitted("plain").predict(rows()), MANY)
    np.testing.assert_allclose(table["prediction"], expected, 1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_the_files_hold_what_predict_gives(kind, tmp_path):
    model, table = fitted(kind), changed(rows(), x=[None, float("nan")])
    counts = model.predict_to(table, tmp_path)
    found, expected = pq.read_table(tmp_path), model.predict(table).reshape(240, -1)
    several = [f"prediction_{name}" for name in model.classes]
    assert found.column_names == (several if len(expected.T) > 1 else ["prediction"])
    np.testing.assert_array_equal(found.to_pandas(), expected)
    lacking = np.isnan(expected[:, 0]).sum()
    assert found[0].null_count == lacking
    assert counts == {"rows": 240, "missing": lacking, "unseen": 0}


def test_kept_columns_are_unchanged(tmp_path):
    table = rows().append_column("nested", pa.array([[n, None] for n in range(240)]))
    keep = ["nested", "huge", "k", "g", "coded", "day", "gaps"]
    fitted("plain").predict_to(table, tmp_path, keep, name="rate")
    found = pq.read_table(tmp_path)
    assert found.drop(["rate"]).to_pylist() == table.select(keep).to_pylist()
    assert found["k"].type == pa.int8()


def test_classes_links_and_rates(tmp_path):
    table, model = changed(rows(), x=[None]), fitted("multinomial")
    model.predict_to(table, tmp_path / "a", kind="class")
    labels = [None, *model.predict(table, "class")[1:]]
    assert pq.read_table(tmp_path / "a")["prediction"].to_pylist() == labels
    model.predict_to(table, tmp_path / "b", kind="link", name="eta")
    assert pq.read_table(tmp_path / "b").column_names == ["eta_car", "eta_it's"]
    fitted("plain").predict_to(rows().drop(["z"]), tmp_path / "c", offset=False)
    rates = fitted("plain").predict(rows()) / rows()["z"].to_numpy()
    np.testing.assert_allclose(pq.read_table(tmp_path / "c")["prediction"], rates)


def test_parts_follow_the_input_and_overwriting_leaves_none(
    lake, tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "GROUP_BYTES", 1)
    monkeypatch.setattr(writing, "PART_BYTES", 1)
    model = fitted("plain")
    model.predict_to(lake, tmp_path, keep="n")
    assert len(contents(tmp_path)) > 4
    check_lake_scores(pq.read_table(tmp_path))
    with pytest.raises(fastglm.DataError, match="overwrite"):
        model.predict_to(rows(), tmp_path)
    model.predict_to(rows(), tmp_path, overwrite=True)
    assert [name[:8] for name in sorted(contents(tmp_path))] == ["_SUCCESS", "part-000"]
    assert len(pq.read_table(tmp_path)) == 240


def test_a_filter_that_leaves_no_row_leaves_the_schema(tmp_path):
    nothing = fastglm.dataset(rows(), where="x > 99")
    assert fitted("plain").predict_to(nothing, tmp_path, ["k"])["rows"] == 0
    assert pq.read_table(tmp_path).column_names == ["k", "prediction"]


def test_a_failure_leaves_the_earlier_output(tmp_path):
    model, odd = fitted("plain"), changed(rows(), g=["new"])
    model.predict_to(rows(), tmp_path)
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / "fresh"):
        with pytest.raises(fastglm.DataError, match="'new'"):
            model.predict_to(odd, out, overwrite=True)
    with warnings.catch_warnings(action="error"), pytest.raises(fastglm.FitWarning):
        model.predict_to(odd, tmp_path, overwrite=True, unseen="nan")
    assert contents(tmp_path) == before
    with pytest.warns(fastglm.FitWarning, match="1 of 240"):
        counts = model.predict_to(odd, tmp_path, overwrite=True, unseen="nan")
    assert counts == {"rows": 240, "missing": 0, "unseen": 1}


def test_a_lost_draft_leaves_the_earlier_output(lake, tmp_path, monkeypatch):
    fitted("plain").predict_to(rows(), tmp_path)
    before, publish = contents(tmp_path), Destination.publish

    def lose_the_last(self, drafts):
        os.remove(f"{self._stage}/{drafts[-1]}")
        publish(self, drafts)

    monkeypatch.setattr(Destination, "publish", lose_the_last)
    with pytest.raises(fastglm.DataError, match="Cannot write"):
        fitted("plain").predict_to(lake, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_task_that_runs_twice_writes_each_row_once(lake, tmp_path, monkeypatch):
    call = writing._Writer.__call__

    def twice(self, batches):
        kept = list(batches)
        call(self, iter(kept))
        return call(self, iter(kept))

    monkeypatch.setattr(writing._Writer, "__call__", twice)
    (tmp_path / "_fastglm-0123456789ab").mkdir()  # what a killed run leaves
    fitted("plain").predict_to(lake, tmp_path, ["n"])
    check_lake_scores(pq.read_table(tmp_path))
    assert [name for name in contents(tmp_path) if name[0] == "_"] == ["_SUCCESS"]


@pytest.mark.parametrize("name", ["notes.txt", "part-00000.parquet", "_SUCCESS"])
def test_a_folder_with_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(fastglm.DataError, match=name):
            fitted("mean").predict_to(rows(), out, overwrite=True)
    assert contents(tmp_path) == {name: b"mine"}


def test_the_input_is_never_written_to(tmp_path):
    model, own = fitted("plain"), tmp_path / "own"
    model.predict_to(rows(), own, ["x", "g", "z"])
    (tmp_path / "link").symlink_to(own)
    before = contents(own)
    for data, out in [
        (own, own),
        (own, tmp_path / "link"),
        (f"{tmp_path}/o*/*.parquet", f"file://{own}/"),
        (own, own / "scores"),
    ]:
        with pytest.raises(fastglm.DataError, match="the input"):
            model.predict_to(data, out, overwrite=True)
    assert contents(own) == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": ["x"], "name": "x"}, "name="),
        ({"keep": ["firn"]}, "firm"),
        ({"keep": [1]}, "column names"),
        ({"kind": "class"}, "no classes"),
    ],
)
def test_a_bad_argument_writes_nothing(tmp_path, options, words):
    with pytest.raises(fastglm.Error, match=words):
        fitted("plain").predict_to(rows(), tmp_path / "out", **options)
    assert not contents(tmp_path)


def test_an_object_store_is_written_and_replaced(lake, s3):  # noqa: F811
    model, out, path = fitted("plain"), f"{s3.url}/scores", f"{s3.bucket}/scores"
    s3.put("in/a.parquet", rows().select(["x", "g", "z"]))
    data = fastglm.dataset(f"{s3.url}/in", storage_options=s3.options)
    model.predict_to(data, out)
    with pytest.raises(fastglm.DataError, match="the input"):
        model.predict_to(data, f"{s3.url}/in/", overwrite=True)
    model.predict_to(lake, out, ["n"], overwrite=True, storage_options=s3.options)
    check_lake_scores(pq.read_table(path, filesystem=s3.system))
    listed = s3.system.get_file_info(pa.fs.FileSelector(path))
    assert [f.base_name for f in listed if f.base_name[0] == "_"] == ["_SUCCESS"]
    s3.status = "403 Forbidden"
    with pytest.raises(fastglm.DataError, match="Cannot write s3://") as caught:
        model.predict_to(lake, out, overwrite=True, storage_options=s3.options)
    assert s3.options["secret"] not in str(caught.value)


def test_a_cluster_writes_the_same_rows(lake, tmp_path, s3):  # noqa: F811
    from distributed import Client, LocalCluster

    model, local = fitted("plain"), {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as c, Client(c):
        assert model.predict_to(lake, tmp_path, ["n"])["rows"] == MANY
        model.predict_to(lake, f"{s3.url}/out", ["n"], storage_options=s3.options)
    check_lake_scores(pq.read_table(tmp_path))
    check_lake_scores(pq.read_table(f"{s3.bucket}/out", filesystem=s3.system))


def test_an_output_named_like_a_csv_file_is_refused(tmp_path):
    with pytest.raises(fastglm.Error, match="folder of Parquet files"):
        fitted("plain").predict_to(rows(), tmp_path / "scores.csv")
    assert not list(tmp_path.iterdir())
