"""A fit's store: one read where that pays, and the same answer where it has no room."""

import errno
import time

import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm import spill
from fastglm.engine.store import variables
from fastglm.engine.store.passes import even_groups
from fastglm.engine.store.segments import Room

FORMULA = "y ~ bs(x, df=4) + qcut(id, 3) + age + g"


def fit(data, **options):
    return fastglm.fit(FORMULA, data, family="poisson", tol=1e-7, **options)


def assert_same(model, other):
    pd.testing.assert_frame_equal(model.table(), other.table(), rtol=1e-5)


@pytest.fixture
def large(monkeypatch):
    """Treat the small lake as one that is worth the disk."""
    monkeypatch.setattr(variables, "LEAST_SPILLED_VALUES", 0)
    monkeypatch.setattr(variables, "USUAL_REREADS", np.inf)


def test_csv_is_read_once_at_any_budget(frame, tmp_path):
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    model = fit(path, memory="1MB")
    assert model.reads == 1
    assert_same(model, fit(frame))


@pytest.mark.parametrize("writes", [0, 1, 4, np.inf])
def test_a_folder_that_fills_up_costs_only_reads(lake, frame, large, disk, writes):
    disk.checks = writes
    model = fit(lake, memory="1MB")
    assert (model.reads == 1) == (writes == np.inf)
    assert_same(model, fit(frame))
    assert not spill._filling


def test_a_write_that_fails_leaves_the_earlier_ones(lake, frame, large, monkeypatch):
    write = spill._File.write

    def limited(self, buffers):
        if self.size > 200_000:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return write(self, buffers)

    monkeypatch.setattr(spill._File, "write", limited)
    model = fit(lake, memory="1MB")
    assert model.reads > 1
    assert_same(model, fit(frame))


def test_the_last_of_the_disk_is_left_free(disk):
    disk.free = spill.LEAST_FREE_BYTES + 20_000
    kept = spill.SpillFile([np.ones(1000)], mapped=True)
    with pytest.raises(fastglm.TransientError, match="nearly full"):
        kept.append(np.ones(3000))
    assert [item.sum() for item in kept] == [1000]


def test_a_long_fit_stops_decoding(lake):
    path = fastglm.fit_path("y ~ x + g + age", lake, family="poisson", memory="1MB")
    assert 1 < path.reads <= variables.MOST_READS + 1


@pytest.mark.parametrize(("write_seconds", "pays"), [(1, True), (30, False)])
def test_the_disk_is_used_while_writing_beats_reading_again(write_seconds, pays):
    room = Room(0, rereads=2)
    room.record("read", 1000, time.perf_counter() - 10)
    assert room.disk_pays()  # nothing is known of it yet
    room.record("write", 1000, time.perf_counter() - write_seconds)
    assert room.disk_pays() == pays


@pytest.mark.parametrize("count", [1, 3, 50])
def test_even_groups_hold_each_row_once(count):
    lengths = [5, 1, 12, 3]
    groups = even_groups(lengths, count)
    rows = [[(at, r) for at, s in g for r in range(s.start, s.stop)] for g in groups]
    assert sum(rows, []) == [(at, r) for at, n in enumerate(lengths) for r in range(n)]  # noqa: RUF017
    assert len(groups) <= count
    assert max(map(len, rows)) == -(-21 // count)
