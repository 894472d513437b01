import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest

from fastglm.errors import DataError
from fastglm.sources import dataset, open_source


def drain(source):
    return [batch for chunk in source.chunks for batch in chunk.batches(2**24)]


@pytest.mark.parametrize(("memory", "threads"), [(1, 1), (2**20, 3), (2**30, 2)])
def test_rows_and_ids_do_not_depend_on_the_chunking(lake, read, memory, threads):
    x = np.arange(70_000)
    table = pa.table({"x": x, "g": (x % 7).astype(str)})
    folder = lake(table[:60_000], table[:0], table[60_000:], row_group_size=9_000)
    result = read(folder, ["g", "x"], memory, threads)
    assert result.values == table.to_pydict()
    assert result.ids == [*range(60_000), *range(2 << 40, (2 << 40) + 10_000)]
    assert result.source.rows == 70_000
    assert len(result.source.chunks) > 1
    assert max(len(pickle.dumps(chunk)) for chunk in result.source.chunks) < 3_000


def test_small_files_join_into_one_batch_that_still_locates_rows(lake, read):
    folder = lake(*[{"x": [3 * i, 3 * i + 1, 3 * i + 2]} for i in range(5)])
    (batch,) = read(dataset(folder, where="x % 2 == 1"), ["x"]).batches
    assert batch.locate(2) == f"{folder}/part-1.parquet, row 3"


def test_no_columns_still_gives_the_rows(lake, read):
    folder = lake({"x": [1, 2]}, {"x": [3]})
    assert len(read(folder, []).ids) == 3
    assert len(read(dataset(folder, where="x > 1"), []).ids) == 2


def test_one_large_row_group_streams(lake):
    x = np.random.default_rng(0).random(3_000_000)
    (chunk,) = open_source(
        lake({"x": x}, row_group_size=len(x)), ["x"], threads=1
    ).chunks
    before = pa.total_allocated_bytes()
    peak = max(pa.total_allocated_bytes() for _ in chunk.batches(2**20))
    assert peak - before < x.nbytes / 4


def test_a_dictionary_of_ids_does_not_grow_along_its_row_group(lake, read):
    ids = pa.array(np.arange(300_000)).cast(pa.string())
    result = read(lake({"id": ids}), ["id"], memory=2**20)
    assert result.values["id"] == ids.to_pylist()
    assert all(len(b.table["id"].dictionary) <= len(b.table) for b in result.batches)


def test_no_rows_is_an_error(lake, read):
    with pytest.raises(DataError, match="no rows"):
        read(lake({"x": pa.array([], "int8")}), ["x"])
    with pytest.raises(DataError, match="no rows with where='x > 5'"):
        read(dataset(lake({"x": [1]}), where="x > 5"), ["x"])


@pytest.mark.parametrize("size", [0, 100])
def test_a_cut_off_file_is_named(lake, read, size):
    path = lake({"x": [1]}, {"x": [2]}) / "part-1.parquet"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DataError, match="part-1.parquet as Parquet"):
        read(path.parent, ["x"])


def test_a_file_that_changes_or_vanishes_is_named(lake):
    folder = lake({"x": [1]})
    source = open_source(folder, ["x"], threads=1)
    lake({"x": [1, 2]})
    with pytest.raises(DataError, match="part-0.parquet changed"):
        drain(source)
    assert open_source(folder, ["x"], threads=1).identity != source.identity
    (folder / "part-0.parquet").unlink()
    with pytest.raises(DataError, match="part-0.parquet vanished"):
        drain(source)
    shutil.rmtree(folder)
    with pytest.raises(DataError, match="shared file system"):
        drain(source)


def test_a_change_during_the_read_is_noticed(lake):
    source = open_source(lake({"x": np.arange(20_000)}), ["x"], threads=1)
    batches = source.chunks[0].batches(1)
    next(batches)
    lake({"x": -np.arange(20_001)})
    with pytest.raises(DataError, match="changed"):
        list(batches)
