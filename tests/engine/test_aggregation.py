import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from fastglm.engine import aggregation
from fastglm.engine.aggregation import Aggregator
from fastglm.kernels.groups import GroupSums


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(aggregation, "LEAST_BYTES", 0)
    monkeypatch.setattr(aggregation, "PARTITIONS", 4)


def counted(batches, allowance):
    counts = Aggregator(allowance)
    for keys in batches:
        counts.add(GroupSums((pa.array(keys),), np.ones((len(keys), 1))))
    return counts


def as_counter(counts):
    table = counts.result()
    found = Counter(dict(zip(table.keys[0].to_pylist(), table.sums[:, 0])))
    assert len(found) == len(table)
    return found


@pytest.mark.parametrize("allowance", [0, 600, 4000, np.inf])
@pytest.mark.parametrize("seed", range(6))
def test_counts_are_the_same_at_any_allowance_and_merging_changes_no_part(
    allowance, seed
):
    rng = np.random.default_rng(seed)
    kind, distinct = (int, str)[seed % 2], (5, 200, 10**12)[seed % 3]
    tasks = [
        [
            [kind(key) for key in rng.integers(distinct, size=rng.integers(1, 90))]
            for _ in range(rng.integers(1, 9))
        ]
        for _ in range(5)
    ]
    expected = [Counter(key for batch in task for key in batch) for task in tasks]
    parts = [counted(task, allowance) for task in tasks]
    travelled = pickle.loads(pickle.dumps(Aggregator.merged(parts[:3])))
    total = Aggregator.merged([travelled, *parts[3:]])
    whole = sum(expected, Counter())
    assert as_counter(total) == whole
    assert total.at_least <= len(whole)
    total.compact()
    assert (as_counter(total), total.at_least) == (whole, len(whole))
    assert list(map(as_counter, parts)) == expected


def test_memory_stays_within_the_allowance_and_disk_follows_the_distinct_keys():
    rng = np.random.default_rng(0)
    counts = counted((rng.integers(2000, size=100) for _ in range(300)), 8000)
    assert sum(table.__sizeof__() for table in counts._tables) <= 8000
    assert 0 < sum(run.groups for run in counts._runs) <= 4 * 2000
    assert counts.result().sums.sum() == 30_000
