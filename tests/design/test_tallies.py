from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from fastglm.design.formula import Variable
from fastglm.design.rows import Rows
from fastglm.design.tallies import Tally, final_tally, share_labels, used_labels
from fastglm.engine import aggregation
from fastglm.expressions import Column


@pytest.mark.parametrize("allowance", [0, np.inf])
@pytest.mark.parametrize("min_count", [None, 4, 1000])
def test_a_label_is_rare_by_its_rows_in_all_batches(monkeypatch, allowance, min_count):
    monkeypatch.setattr(aggregation, "LEAST_BYTES", 0)
    rng, expected, parts = np.random.default_rng(0), Counter(), []
    for _ in range(7):
        labels, rows = rng.permutation(90)[:40].astype(str), rng.integers(3, size=40)
        expected += dict(zip(labels, rows))
        tally = Tally(pa.array(labels), np.array([rows, rows / 2]))
        parts.append(aggregation.Aggregator.of(used_labels(tally), allowance))
    variable = Variable("g", Column("g"), "C", min_count=min_count)
    found = final_tally(aggregation.Aggregator.merged(parts).partitions(), variable)
    frequent = {label: n for label, n in expected.items() if n >= (min_count or 0)}
    assert dict(zip(found.labels.to_pylist(), found.sums[0])) == frequent
    rest = expected.total() - sum(frequent.values())
    assert list(found.rare) == [rest, rest / 2] if rest else found.rare is None


def test_shared_labels_keep_each_rows_label_and_drop_the_unused():
    def part(labels, codes):
        none = np.empty((0, len(codes)))
        codes = np.array([codes], np.uint16)
        return Rows(none, codes, none, 0, codes.shape[1], (pa.array(labels),))

    parts = [
        part(["a", "x", None], [2, 0, 0]),
        part(["y"], []),
        part(["b", "a"], [1, 0]),
    ]
    shared = share_labels(parts)
    assert all(rows.labels[0].to_pylist() == ["a", None, "b"] for rows in shared)
    assert [rows.codes[0].tolist() for rows in shared] == [[1, 0, 0], [], [0, 2]]


def test_two_spellings_of_a_label_count_together():
    tally = Tally(pa.array(["Gen\xe8ve", "Bern", "Gene\u0300ve"]), np.full((2, 3), 2.0))
    counts = aggregation.Aggregator.of(used_labels(tally), np.inf)
    found = final_tally(counts.partitions(), Variable("g", Column("g"), min_count=3))
    assert (found.labels.to_pylist(), found.sums[0, 0]) == (["Gen\xe8ve"], 4)
