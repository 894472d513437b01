import json

import pyarrow as pa
import pytest

from fastglm.errors import DataError
from fastglm.sources import column_names, dataset

deltalake = pytest.importorskip("deltalake")
TABLE = pa.table({"x": [1, 2, 3], "k": ["007", "a b%/", None]})


def test_only_live_rows_are_read_with_their_partition_values(tmp_path, read):
    deltalake.write_deltalake(tmp_path, TABLE, partition_by=["k"])
    deltalake.write_deltalake(tmp_path, TABLE, partition_by=["k"], mode="overwrite")
    values = read(tmp_path, ["x", "k"]).values
    assert sorted(zip(*values.values())) == [(1, "007"), (2, "a b%/"), (3, None)]
    assert read(dataset(tmp_path, where="k == '007'"), ["x"]).values == {"x": [1]}
    assert column_names(tmp_path) == ("x", "k")


def test_the_files_of_a_table_are_never_read_around_its_log(tmp_path, read):
    deltalake.write_deltalake(tmp_path / "t", TABLE, partition_by=["k"])
    for data in [tmp_path, tmp_path / "t/k=007", tmp_path / "t/*/*.parquet"]:
        with pytest.raises(DataError, match="is a Delta table"):
            read(data, ["x"])


def test_a_feature_that_is_not_applied_is_refused_by_name(tmp_path, read):
    feature = "somethingNew"
    deltalake.write_deltalake(tmp_path, TABLE)
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": [feature], "writerFeatures": [feature]}
    log = tmp_path / "_delta_log" / f"{1:020}.json"
    log.write_text(json.dumps({"protocol": protocol}))
    with pytest.raises(DataError, match=feature):
        read(tmp_path, ["x"])


def upload(folder, s3, prefix):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        name = f"{s3.bucket}/{prefix}{path.relative_to(folder)}"
        with s3.system.open_output_stream(name) as stream:
            stream.write(path.read_bytes())


def test_a_table_on_s3(tmp_path, s3, read):
    deltalake.write_deltalake(tmp_path, TABLE[:1])
    deltalake.write_deltalake(tmp_path, TABLE[1:], mode="overwrite")
    upload(tmp_path, s3, "t/")
    data = dataset(f"{s3.url}/t", storage_options=s3.options)
    assert read(data, ["x"]).values == {"x": [2, 3]}


@pytest.mark.parametrize("prefix", ["", "lake/t/"])
def test_a_path_below_a_table_on_s3_is_refused(tmp_path, s3, read, prefix):
    table = pa.table({"x": [1], "k": [1], "j": [2]})
    deltalake.write_deltalake(tmp_path, table, partition_by=["k", "j"])
    upload(tmp_path, s3, prefix)
    root = f"{s3.url}/{prefix}"
    for path in ["k=1", "k=1/j=2/", "k=1/*/*.parquet", "k=*"]:
        with pytest.raises(DataError, match=f"^{root[:-1]} is a Delta table"):
            read(dataset(root + path, storage_options=s3.options), ["x"])


def test_a_folder_beside_a_table_is_read_without_access_above(tmp_path, s3, read):
    deltalake.write_deltalake(tmp_path, TABLE)
    upload(tmp_path, s3, "lake/t/")
    s3.put("lake/t2/k=1/a.parquet", {"x": [7]})
    data = dataset(f"{s3.url}/lake/t2/k=1", storage_options=s3.options)
    assert read(data, ["x"]).values == {"x": [7]}
    s3.denied = "_delta_log"
    assert read(data, ["x"]).values == {"x": [7]}
