import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture
def lake(tmp_path):
    """A function that writes each of its tables as one file of a new folder."""
    numbers = itertools.count()

    def write(*parts):
        folder = tmp_path / f"lake-{next(numbers)}"
        folder.mkdir()
        for at, part in enumerate(parts):
            pq.write_table(pa.table(part), folder / f"part-{at}.parquet")
        return str(folder)

    return write
