import json
import struct
import uuid
from zlib import crc32

import pyarrow as pa
import pytest

from fastglm.errors import ArgumentError, DataError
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


def test_an_earlier_version_is_read_on_request(tmp_path, read):
    deltalake.write_deltalake(tmp_path, TABLE)
    deltalake.write_deltalake(tmp_path, TABLE[:1], mode="overwrite")
    assert read(dataset(tmp_path, version=0), ["X"]).values == {"X": [1, 2, 3]}
    assert read(deltalake.DeltaTable(tmp_path, 0), ["x"]).values == {"x": [1, 2, 3]}
    with pytest.raises(DataError, match="version 2 of the Delta table"):
        read(dataset(tmp_path, version=2), ["x"])
    with pytest.raises(ArgumentError, match="version= is for Delta and Iceberg"):
        read(dataset(TABLE, version=0), ["x"])


def test_named_files_must_be_live(tmp_path, read):
    for mode in ["error", "overwrite"]:
        deltalake.write_deltalake(tmp_path, TABLE[:1], partition_by=["k"], mode=mode)
    live = deltalake.DeltaTable(tmp_path).file_uris()
    assert read(live, ["x", "k"]).values == {"x": [1], "k": ["007"]}
    with pytest.raises(DataError, match="is not a live file"):
        read(list(tmp_path.glob("k=*/*.parquet")), ["x"])


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_follow_a_swap_of_their_names(tmp_path, read, mode):
    table = TABLE.append_column("z", pa.array([10, 20, 30]))
    mapping = {"delta.columnMapping.mode": mode}
    deltalake.write_deltalake(tmp_path, table, partition_by="k", configuration=mapping)
    (action,) = logged(tmp_path, "metaData")
    schema = json.loads(action["schemaString"])
    schema["fields"][0]["name"], schema["fields"][2]["name"] = "z", "x"
    commit(tmp_path, {"metaData": action | {"schemaString": json.dumps(schema)}})
    found = read(dataset(tmp_path, where="x == 20"), ["z", "x", "k"]).values
    assert found == {"z": [2], "x": [20], "k": ["a b%/"]}


def logged(folder, kind):
    lines = (folder / f"_delta_log/{0:020}.json").read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def commit(folder, *actions):
    log = folder / f"_delta_log/{1:020}.json"
    log.write_text("\n".join(map(json.dumps, actions)))


def delete_by_vector(folder, positions):
    """Delete rows of the only file, as the Delta protocol lays a vector out."""
    bitmap = pytest.importorskip("pyroaring").BitMap(positions).serialize()
    body = struct.pack("<iqi", 1681511377, 1, 0) + bitmap
    framed = struct.pack(">bi", 1, len(body)) + body + struct.pack(">I", crc32(body))
    (folder / f"deletion_vector_{uuid.UUID(int=0)}.bin").write_bytes(framed)
    vector = {"storageType": "u", "pathOrInlineDv": "0" * 20, "offset": 1}
    vector |= {"sizeInBytes": len(body), "cardinality": len(positions)}
    features = {f"{side}Features": ["deletionVectors"] for side in ["reader", "writer"]}
    (add,) = logged(folder, "add")
    commit(
        folder,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features},
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    )


@pytest.mark.parametrize("place", ["disk", "link", "s3"])
def test_a_deletion_vector_is_applied_across_row_groups(tmp_path, s3, read, place):
    folder, rows = tmp_path / "a b", 70_000
    table = pa.table({"x": range(rows), "k": ["c d:%"] * rows})
    groups = deltalake.WriterProperties(max_row_group_size=9_001)
    deltalake.write_deltalake(folder, table, partition_by="k", writer_properties=groups)
    deleted = {*range(0, 60_000, 7), *range(9_001, 18_002)}
    delete_by_vector(folder, deleted)
    live = [x for x in range(rows) if x not in deleted]
    data = dataset(folder)
    if place == "link":
        (tmp_path / "link").symlink_to(folder)
        data = dataset(tmp_path / "link")
    elif place == "s3":
        s3.upload(folder, "t=1%3A2 3/")
        data = dataset(f"{s3.url}/t=1%3A2 3", storage_options=s3.options)
    result = read(data, ["x"], memory=2**17, verbatim=["x"])
    assert result.values["x"] == result.ids == result.kept["x"].to_pylist() == live
    assert result.source.rows == len(live)
    odd = read(dataset(data, where="x > 30000 and x % 2 == 1"), ["x"]).values["x"]
    assert odd == [x for x in live if x > 30_000 and x % 2]
    assert read(dataset(data, version=0), ["k"]).source.rows == rows


def test_a_shallow_clone_reads_its_sources_files(tmp_path, read):
    deltalake.write_deltalake(tmp_path / "a b", TABLE)
    (add,) = logged(tmp_path / "a b", "add")
    deltalake.DeltaTable.create(tmp_path / "clone", TABLE.schema)
    url = (tmp_path / "a b" / add["path"]).as_uri()
    commit(tmp_path / "clone", {"add": add | {"path": url}})
    assert read(tmp_path / "clone", ["x"]).values == {"x": [1, 2, 3]}


def test_a_table_on_s3(tmp_path, s3, read):
    deltalake.write_deltalake(tmp_path, TABLE[:1])
    deltalake.write_deltalake(tmp_path, TABLE[1:], mode="overwrite")
    s3.upload(tmp_path, "t/")
    data = dataset(f"{s3.url}/t", storage_options=s3.options)
    assert read(data, ["x"]).values == {"x": [2, 3]}


@pytest.mark.parametrize("prefix", ["", "lake/t/"])
def test_a_path_below_a_table_on_s3_is_refused(tmp_path, s3, read, prefix):
    table = pa.table({"x": [1], "k": [1], "j": [2]})
    deltalake.write_deltalake(tmp_path, table, partition_by=["k", "j"])
    s3.upload(tmp_path, prefix)
    root = f"{s3.url}/{prefix}"
    for path in ["k=1", "k=1/j=2/", "k=1/*/*.parquet", "k=*"]:
        with pytest.raises(DataError, match=f"^{root[:-1]} is a Delta table"):
            read(dataset(root + path, storage_options=s3.options), ["x"])


def test_a_folder_beside_a_table_is_read_without_access_above(tmp_path, s3, read):
    deltalake.write_deltalake(tmp_path, TABLE)
    s3.upload(tmp_path, "lake/t/")
    s3.put("lake/t2/k=1/a.parquet", {"x": [7]})
    data = dataset(f"{s3.url}/lake/t2/k=1", storage_options=s3.options)
    assert read(data, ["x"]).values == {"x": [7]}
    s3.denied = "_delta_log"
    assert read(data, ["x"]).values == {"x": [7]}
