import datetime as dt
import json
import shutil
import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fastglm.errors import DataError
from fastglm.sources import column_names, dataset
from fastglm.sources.iceberg import deleted_positions

sql = pytest.importorskip("pyiceberg.catalog.sql")
ROWS = pa.table(
    {"a": [1, 2, 3, 4], "b": [10, 20, 30, 40], "k": ["p", "p", "q r", None]}
)


def new_table(tmp_path, rows=ROWS, **properties):
    properties.setdefault("warehouse", (tmp_path / "w").as_uri())
    catalog = sql.SqlCatalog("c", uri=f"sqlite:///{tmp_path}/c.db", **properties)
    catalog.create_namespace("db")
    return catalog.create_table("db.t", rows.schema)


@pytest.fixture
def table(tmp_path):
    table = new_table(tmp_path)
    table.append(ROWS)
    return table


@pytest.fixture
def rows(read):
    def rows(data, columns="a", **options):
        result = read(dataset(data, **options), list(columns))
        found = sorted(zip(*result.values.values()), key=repr)
        assert result.source.rows in (None, len(found))
        return [row[0] for row in found] if len(columns) == 1 else found

    return rows


def folder_of(table):
    return Path(table.location().removeprefix("file://"))


def add_deletes(table, content, columns):
    """Commit a delete file, as Spark's merge-on-read does and pyiceberg cannot."""
    from pyiceberg import manifest as m
    from pyiceberg.table.update import snapshot as s
    from pyiceberg.typedef import Record

    path = folder_of(table) / f"data/deletes-{len(table.snapshots())}.parquet"
    pq.write_table(pa.table(columns), path)
    file = m.DataFile.from_args(
        content=m.DataFileContent[content],
        file_path=path.as_uri(),
        file_format=m.FileFormat.PARQUET,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=path.stat().st_size,
    )
    file.spec_id = 0
    with pytest.MonkeyPatch.context() as patch, table.transaction() as change:
        patch.setattr(
            m.ManifestWriterV2, "content", lambda _: m.ManifestContent.DELETES
        )
        patch.setattr(s.SnapshotSummaryCollector, "add_file", lambda *_, **__: None)
        with change.update_snapshot().fast_append() as append:
            append.append_data_file(file)


def test_each_snapshot_has_its_own_rows_and_columns(table, rows):
    first = table.current_snapshot().snapshot_id
    table.delete("a < 3")
    with table.update_schema() as update:
        update.rename_column("b", "c")
    for data in [table, table.metadata_location]:
        assert rows(data, "C") == [30, 40]
        assert rows(data, "b", version=first) == [10, 20, 30, 40]
        assert column_names(data) == ("a", "c", "k")
    assert rows(folder_of(table), version=first) == [1, 2, 3, 4]
    with pytest.raises(DataError, match=f"no snapshot 1 .*{first}"):
        rows(table, version=1)


def test_columns_follow_their_ids(table, rows):
    from pyiceberg.types import LongType

    for old, new in ["ac", "ba", "cb"]:
        with table.update_schema() as update:
            update.rename_column(old, new)
    assert rows(table, "ab", where="a > 30") == [(40, 4)]
    with table.update_schema() as update:
        update.delete_column("a")
    with table.update_schema() as update:
        update.add_column("a", LongType())
    table.append(pa.table({"b": [5], "k": ["p"], "a": [50]}))
    assert rows(table, "ba", where="b > 3") == [(4, None), (5, 50)]


def test_position_deletes_are_applied(table, rows, read):
    (task,) = table.scan().plan_files()
    for position in (0, 2):
        columns = {"file_path": [task.file.file_path, "other"], "pos": [position, 1]}
        add_deletes(table, "POSITION_DELETES", columns)
    table.append(ROWS[:1])
    assert rows(table) == sorted(table.scan().to_arrow()["a"].to_pylist()) == [1, 2, 4]
    assert rows(table.metadata_location, where="b > 10") == [2, 4]


def test_a_puffin_files_vector_gives_its_rows():
    from pyroaring import BitMap

    body = b"\xd1\xd3\x39\x64" + struct.pack("<qi", 1, 0) + BitMap([1, 5]).serialize()
    blob = struct.pack(">i", len(body)) + body + struct.pack(">I", zlib.crc32(body))
    entry = {"type": "deletion-vector-v1", "fields": [], "offset": 4}
    entry |= {"length": len(blob), "snapshot-id": -1, "sequence-number": -1}
    entry |= {"properties": {"referenced-data-file": "f"}}
    footer = json.dumps({"blobs": [entry]}).encode()
    content = b"PFA1".join(
        [b"", blob, footer + struct.pack("<ii", len(footer), 0), b""]
    )
    ((file, positions),) = deleted_positions(content)
    assert (file, positions.tolist()) == ("f", [1, 5])


def test_equality_deletes_are_refused_by_name(table, rows):
    add_deletes(table, "EQUALITY_DELETES", {"a": [1]})
    with pytest.raises(DataError, match="equality deletes in the Iceberg table"):
        rows(table)


def test_partitions_prune_only_the_files_that_were_written_by_them(table, rows):
    with table.update_spec() as update:
        update.add_identity("k")
    table.append(ROWS)
    assert rows(table, where="is_null(k)") == [4, 4]
    for path in folder_of(table).glob("data/k=q*/*"):
        path.write_bytes(b"broken")
    assert rows(table, where="k == 'p'") == [1, 1, 2, 2]


def test_dates_and_instants_as_partitions(tmp_path, rows):
    days = [dt.datetime(2024, 1, d, tzinfo=dt.UTC) for d in (1, 2)]
    data = pa.table({"a": [1, 2], "t": days, "d": [day.date() for day in days]})
    table = new_table(tmp_path, data)
    with table.update_spec() as update:
        update.add_identity("t").add_identity("d")
    table.append(data)
    assert rows(table, where="t > '2024-01-01' and d == '2024-01-02'") == [2]


def test_imported_files_are_read_through_the_name_mapping(tmp_path, rows):
    table = new_table(tmp_path)
    pq.write_table(ROWS, tmp_path / "old.parquet")
    table.add_files([str(tmp_path / "old.parquet")])
    with table.update_schema() as update:
        update.rename_column("b", "c")
    assert rows(table, "c") == [10, 20, 30, 40]


def test_a_folder_is_read_only_if_its_current_metadata_is_certain(table, rows):
    table.delete("a == 1")
    folder = folder_of(table)
    names = sorted(path.name for path in folder.glob("metadata/*.metadata.json"))
    for hint in ["", names[0]]:
        (folder / "metadata/version-hint.text").write_text(hint)
        with pytest.raises(DataError, match=f"only its catalog.*{names[-1]}"):
            rows(folder)
    (folder / "metadata/version-hint.text").write_text(names[-1])
    assert rows(folder) == [2, 3, 4]
    for number, name in enumerate(names, 8):  # as without a catalog, and a stale hint
        shutil.move(
            folder / "metadata" / name, folder / f"metadata/v{number}.metadata.json"
        )
    assert rows(folder) == [2, 3, 4]


def test_no_path_reads_around_the_metadata(table, rows):
    table.delete("a == 1")
    folder = folder_of(table)
    listed = list(folder.glob("data/*"))
    for data in [folder.parent, folder / "data", folder / "data/*.parquet", listed]:
        with pytest.raises(DataError, match="is an Iceberg table"):
            rows(data)


def test_metadata_that_cannot_be_parsed_is_named(table, rows):
    path = folder_of(table) / "metadata/9.metadata.json"
    path.write_text("{")
    with pytest.raises(DataError, match="Iceberg metadata .*9.metadata.json"):
        rows(path)


def test_a_table_on_s3(tmp_path, s3, rows):
    names = ["s3.access-key-id", "s3.secret-access-key", "s3.region", "s3.endpoint"]
    properties = dict(zip(names, s3.options.values()))
    table = new_table(tmp_path, warehouse=f"{s3.url}/a b", **properties)
    table.append(ROWS)
    table.delete("a == 1")
    assert rows(table) == [2, 3, 4]
    assert rows(table.metadata_location, storage_options=s3.options) == [2, 3, 4]
    with pytest.raises(DataError, match="is an Iceberg table"):
        rows(table.location() + "/data", storage_options=s3.options)
