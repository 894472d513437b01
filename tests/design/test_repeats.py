"""Merging equal rows: the counts are a naive loop's, and it stops where it cannot pay."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.design import repeats
from fastglm.design.repeats import CountedBatch, merge_repeats
from fastglm.sources.chunks import Batch, Span


def batches_of(*tables):
    made = [pa.record_batch(table) for table in tables]
    return [
        Batch(table, table.select([]), (Span("file", at, 0, table.num_rows),))
        for at, table in enumerate(made)
    ]


def totals(counted):
    """Each distinct row's count, and its sum of marks."""
    counts, marks = Counter(), Counter()
    for some in counted:
        rows = zip(*(map(repr, column.to_pylist()) for column in some.batch.table))
        times = np.ones(len(some.marks())) if some.repeats is None else some.repeats
        for row, count, mark in zip(rows, times, some.marks().tolist(), strict=True):
            counts[row] += count
            marks[row] = (marks[row] + mark) % 2**64
    return counts, marks


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    most_cells=st.sampled_from([8, 64, 2**20]),
    sizes=st.lists(st.integers(1, 300), min_size=1, max_size=6),
)
def test_merged_rows_count_every_row_once(seed, most_cells, sizes):
    rng = np.random.default_rng(seed)

    def table(size):
        level = rng.integers(rng.integers(1, 5), size=size) + rng.integers(3)
        names = pa.array([None if k == 3 else f"g{k}" for k in level], pa.string())
        return {
            "g": names.dictionary_encode(),
            "k": pa.array(level * 10**6, mask=rng.random(size) < 0.1),
            "x": rng.choice([0.1, np.nan, 1e300], size),
        }

    batches = batches_of(*map(table, sizes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(repeats, "MOST_CELLS", most_cells)
        patch.setattr(repeats, "_TILE_ROWS", 64)
        found = totals(merge_repeats(iter(batches), 10**6))
    assert found == totals(CountedBatch(batch, None) for batch in batches)


def test_nested_factors_merge_though_their_combinations_are_many():
    city = np.random.default_rng(0).integers(2000, size=(3, 50_000))
    tables = [{"city": c, "region": c // 2, "zone": c // 3} for c in city]
    (merged,) = merge_repeats(iter(batches_of(*tables)), 150_000)
    assert sorted(merged.repeats) == sorted(np.bincount(city.ravel()))


@pytest.mark.parametrize("values", [None, 1000])
def test_rows_that_do_not_repeat_pass_untouched(values):
    rng = np.random.default_rng(0)
    draw = (
        rng.random((2, 40_000))
        if values is None
        else rng.integers(values, size=(2, 40_000))
    )
    batches = batches_of(*[dict(zip("ab", draw))] * 2)
    found = list(merge_repeats(iter(batches), 80_000))
    assert [(some.batch is b, some.repeats) for some, b in zip(found, batches)] == [
        (True, None)
    ] * 2
