import traceback

import numpy as np
import pyarrow.fs as pafs
import pytest

from fastglm.errors import ArgumentError, DataError, TransientError
from fastglm.sources import dataset, open_source, remote
from fastglm.sources.storage import Store


def at(s3, path, **options):
    return dataset(f"{s3.url}/{path}", storage_options=s3.options | options)


def test_folders_globs_and_files_on_s3(s3, read):
    for name, x in [("k=1/a.parquet", 1), ("k=2/a.parquet", 2), ("_tmp/a.parquet", 3)]:
        s3.put(f"lake/{name}", {"x": [x]})
    for path in ["lake", "lake/", "lake/*/*.parquet", "lake/k=?", "lake/**"]:
        assert read(at(s3, path), ["k", "x"]).values == {"k": [1, 2], "x": [1, 2]}
    result = read(at(s3, "lake/k=2/a.parquet"), ["x"])
    assert result.source.paths == (f"{s3.url}/lake/k=2/a.parquet",)
    with pytest.raises(DataError, match="no data file"):
        read(at(s3, "pond"), ["x"])


def test_csv_on_s3(s3, read):
    with s3.system.open_output_stream(f"{s3.bucket}/t.csv") as stream:
        stream.write(b"x\n" + b"1\n" * 60_000)
    assert read(at(s3, "t.csv"), ["x"]).values == {"x": [1] * 60_000}


@pytest.mark.parametrize("memory", [2**18, 2**28])
@pytest.mark.parametrize("group", [7_000, 10**6])
def test_large_files_give_their_rows_under_any_budget(
    s3, read, monkeypatch, memory, group
):
    monkeypatch.setattr(remote, "REQUEST_BYTES", 300_000)
    columns = dict(zip("abc", np.random.default_rng(0).random((3, 90_000))))
    s3.put("t.parquet", columns, row_group_size=group)
    values = read(at(s3, "t.parquet"), ["c", "a"], memory, parallel=True).values
    assert values == {name: columns[name].tolist() for name in "ca"}


def test_requests_are_few_and_overlap(s3):
    columns = dict(zip("abcdefgh", np.random.default_rng(0).random((8, 3_000))))
    for number in range(12):
        s3.put(f"lake/{number}.parquet", columns, row_group_size=500)
    source = open_source(at(s3, "lake"), list("aceg"), threads=1)
    s3.requests.clear()
    s3.delay, s3.busiest = 0.05, 0
    (chunk,) = source.chunks
    assert sum(batch.table.num_rows for batch in chunk.batches(2**28)) == 36_000
    assert len(s3.requests) == 12 * 4  # the size, footer, columns and last check
    assert s3.busiest > 1


def test_an_object_that_changes_or_vanishes_is_named(s3):
    s3.put("t.parquet", {"x": [1]})
    (chunk,) = open_source(at(s3, "t.parquet"), ["x"], threads=1).chunks
    s3.put("t.parquet", {"x": [2]})
    with pytest.raises(DataError, match="t.parquet changed"):
        list(chunk.batches(2**20))
    s3.system.delete_file(f"{s3.bucket}/t.parquet")
    with pytest.raises(DataError, match="t.parquet vanished"):
        list(chunk.batches(2**20))


@pytest.mark.parametrize(
    ("status", "kind"), [("503 Busy", TransientError), ("403 Forbidden", DataError)]
)
def test_failures_are_sorted_by_whether_a_retry_may_work(s3, status, kind):
    s3.put("t.parquet", {"x": [1]})
    data = at(s3, "t.parquet", retry_strategy=pafs.AwsStandardS3RetryStrategy(1))
    source = open_source(data, ["x"], threads=1)
    s3.status = status
    with pytest.raises(kind, match="t.parquet"):
        open_source(data, ["x"], threads=1)
    with pytest.raises(kind, match="t.parquet") as caught:
        list(source.chunks[0].batches(2**20))
    shown = [
        *traceback.format_exception(caught.value),
        repr((source, source.chunks, data)),
    ]
    assert s3.options["secret"] not in "".join(shown)


def test_options_in_other_libraries_spellings(s3, read):
    s3.put("t.parquet", {"x": [1]})
    place = {"endpoint_url": s3.options["endpoint_url"], "region_name": "us-east-1"}
    options = {
        "AWS_ACCESS_KEY_ID": "a",
        "aws_secret_access_key": "b",
        "client_kwargs": place,
    }
    data = dataset(f"{s3.url}/t.parquet", storage_options=options)
    assert read(data, ["x"]).values == {"x": [1]}
    with pytest.raises(ArgumentError, match="'secrt'. Did you mean 'secret'"):
        read(at(s3, "t.parquet", secrt="c"), ["x"])


def test_the_endpoint_may_come_from_the_environment(s3, read, monkeypatch):
    s3.put("t.parquet", {"x": [1]})
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    data = at(s3, "t.parquet", endpoint_url=None)
    settings = Store(data.data, data.storage_options).s3_settings
    assert settings["endpoint_override"] == s3.options["endpoint_url"]
    assert read(data, ["x"]).values == {"x": [1]}


def test_empty_objects_that_mark_folders_are_not_files(s3, read):
    s3.put("lake.v2/k=0.5/a.parquet", {"x": [1]})
    for marker in ["lake.v2", "lake.v2/k=0.5", "lake.v2/k=2", "lake.v2/old"]:
        s3.system.open_output_stream(f"{s3.bucket}/{marker}").close()
    for path in ["lake.v2", "lake.v2/k=0.5", "lake.v2/*"]:
        assert read(at(s3, path), ["x"]).values == {"x": [1]}
