import json
import shutil
import uuid
from urllib.parse import quote

import pytest

from fastglm.errors import DataError
from fastglm.sources import commit_logs, dataset


def log_batch(folder, name, *files):
    """An entry as Spark writes it, on a machine where the folder was elsewhere."""
    lines = [
        json.dumps({"path": quote(f"/mnt/old/{file}.parquet"), "action": "add"})
        for file in files
    ]
    (folder / "_spark_metadata").mkdir(exist_ok=True)
    (folder / "_spark_metadata" / name).write_text("\n".join(["v1", *lines]))


@pytest.fixture
def stream(lake):
    names = ["k=a b/p", "k=c%3A/p", "k=c%3A/q", "k=d/p"]
    folder = lake(*((f"s/{name}", {"x": [x]}) for x, name in enumerate(names))) / "s"
    log_batch(folder, "8", "k=d/p")  # dropped by the compaction
    log_batch(folder, "9.compact", "k=a b/p")
    log_batch(folder, "10", "k=c%3A/p")
    log_batch(folder, ".11.tmp", "k=c%3A/q")
    return folder


def test_a_stream_has_only_the_files_of_its_log(stream, read):
    everything = sorted(stream.glob("k=*/*.parquet"))
    for data in [stream, stream.parent, stream / "*/*.parquet", everything]:
        assert read(data, ["x", "k"]).values == {"x": [0, 1], "k": ["a b", "c:"]}
    assert read(stream / "k=c%3A", ["x"]).values == {"x": [1]}
    with pytest.raises(DataError, match="No file is committed.*_spark_metadata"):
        read(stream / "k=d/p.parquet", ["x"])


def test_a_stream_on_s3(stream, s3, read):
    s3.upload(stream, "s/")
    whole = dict.fromkeys(["s", "*", "s/*/*.parquet"], (0, 1))
    for path, rows in (whole | {"s/k=c%3A": [1], "*/k=c*": [1]}).items():
        data = dataset(f"{s3.url}/{path}", storage_options=s3.options)
        assert read(data, ["x"]).values == {"x": list(rows)}


def test_a_batch_committed_during_the_listing_is_read_whole(stream, read, monkeypatch):
    stream_files = commit_logs._stream_files

    def commit_first(root):
        shutil.copy(stream / "k=d/p.parquet", stream / "k=d/r.parquet")
        log_batch(stream, "11", "k=c%3A/q", "k=d/r")
        return stream_files(root)

    monkeypatch.setattr(commit_logs, "_stream_files", commit_first)
    assert read(stream, ["x"]).values == {"x": [0, 1, 2, 3]}


def test_a_stream_whose_log_does_not_hold_is_refused(stream, read):
    log_batch(stream, "12", "k=d/gone")
    with pytest.raises(DataError, match="lacks batch 11"):
        read(stream, ["x"])
    log_batch(stream, "11")
    with pytest.raises(DataError, match="gone.parquet is in the _spark_metadata log"):
        read(stream, ["x"])
    (stream / "_spark_metadata/11").write_text("v2\n")
    with pytest.raises(DataError, match="11 is not an entry of version 1"):
        read(stream, ["x"])


@pytest.fixture
def jobs(lake):
    """Job 1 was replaced by 2, 3 failed, 4's markers are cleaned up, 2 ran a task twice."""
    names = [f"part-0-tid-{job}-c0" for job in (1, 2, 3, 4)] + ["part-0-tid-2-c1"]
    folder = lake(*((f"k=1/{name}", {"x": [x]}) for x, name in enumerate(names, 1)))
    for job in (1, 2, 3):
        (folder / f"k=1/_started_{job}").touch()
    first, second = (f"{name}.parquet" for name in names[:2])
    (folder / "k=1/_committed_1").write_text(json.dumps({"added": [first]}))
    change = {"added": [second], "removed": [first]}
    (folder / "k=1/_committed_2").write_text(json.dumps(change))
    return folder


def test_databricks_markers_choose_the_files(jobs, s3, read):
    s3.upload(jobs, "t/")
    remote = [f"{s3.url}/t", f"{s3.url}/t/k=1/*.parquet"]
    listed = sorted(jobs.glob("k=1/*.parquet"))
    for data in [jobs, jobs / "*/*.parquet", listed, *remote]:
        data = dataset(data, storage_options=s3.options)
        assert read(data, ["x"]).values == {"x": [2, 4]}


def test_a_marker_that_is_being_written_is_named(jobs, read):
    (jobs / "k=1/_committed_3").touch()
    with pytest.raises(DataError, match="_committed_3 is not a whole"):
        read(jobs, ["x"])


@pytest.mark.parametrize("path", ["", "t", "t/k=1", "t/*/*", "t/k=1/p.parquet"])
def test_every_path_into_a_hudi_table_is_refused(lake, read, path):
    folder = lake(("t/k=1/p", {"x": [1]}))
    (folder / "t/.hoodie").mkdir()
    with pytest.raises(DataError, match="t is a Hudi table"):
        read(folder / path, ["x"])


def test_a_folder_named_metadata_does_not_make_a_table(lake, read):
    folder = lake(("metadata/p", {"x": [1]}), ("data/p", {"x": [2]}))
    assert read(folder, ["x"]).values == {"x": [2, 1]}


@pytest.mark.parametrize(
    ("name", "format"),
    [
        (f"ducklake-{uuid.UUID(int=1)}", "DuckLake"),
        (f"bucket-0/data-{uuid.UUID(int=1)}-0", "Paimon"),
        ("delta_0000002_0000002_0000/000000_0", "transactional Hive"),
    ],
)
def test_files_of_other_logs_are_refused_by_name(lake, read, name, format):
    with pytest.raises(DataError, match=f"a {format} table"):
        read(lake((name, {"x": [1]})), ["x"])
