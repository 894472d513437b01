"""The local engine, its progress bar and its temporary files."""

import pickle
import weakref
from itertools import chain

import dask
import numpy as np
import pytest

import fastglm
from fastglm import spill
from fastglm.engine import Engine, progress
from fastglm.engine.executor import TaskInput, Together
from fastglm.spill import SpillFile


@pytest.mark.parametrize("threads", [1, 3])
def test_the_tree_keeps_the_order_of_the_inputs(threads):
    with dask.config.set(num_workers=threads), Engine() as engine:
        found = engine.reduce(str, [TaskInput(at) for at in range(100)], ",".join)
    assert found == ",".join(map(str, range(100)))


def test_few_results_wait_to_be_combined():
    alive, counts = weakref.WeakValueDictionary(), []

    def result(value):
        alive[object()] = array = np.array([np.sum(value)])
        counts.append(len(alive))
        return array

    with dask.config.set(num_workers=1):
        total = Engine().reduce(result, [TaskInput(at) for at in range(64)], result)
    assert total == sum(range(64))
    assert max(counts) <= 2 + np.log2(64)


def test_an_error_starts_no_further_inputs():
    started = []

    def fail(value):
        started.append(value)
        raise KeyboardInterrupt

    with dask.config.set(num_workers=2), pytest.raises(KeyboardInterrupt):
        Engine().reduce(fail, [TaskInput(at) for at in range(100)], sum)
    assert len(started) <= 2


@pytest.mark.parametrize("shown", [None, True, False])
def test_the_bar_stays_out_of_pipes_unless_asked_for(capsys, monkeypatch, shown):
    monkeypatch.setattr(progress, "DELAY", 0)
    Engine(progress=shown).reduce(
        abs, [TaskInput(1, 500), TaskInput(2, 700)], sum, "Pass 7"
    )
    out, err = capsys.readouterr()
    assert not out
    assert ("Pass 7" in err and "1.20k" in err) if shown else not err


@pytest.mark.parametrize("count", [1, 2])
def test_values_that_belong_together_arrive_as_a_tuple(count):
    inputs = [TaskInput(Together("a", [at])) for at in range(count)]
    found = Engine().reduce(lambda pair: [pair], inputs, lambda lists: [*chain(*lists)])
    assert found == [("a", [at]) for at in range(count)]


def test_a_spill_file_travels_with_its_items_and_takes_its_file_along(tmp_path):
    items = [np.arange(size) for size in (10, 5000, 0, 300)]
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        spilled = SpillFile(items)
        copy = pickle.loads(pickle.dumps(spilled))
    del spilled
    assert spill._filling
    assert not list(tmp_path.iterdir())  # a killed process would leave nothing
    assert [x.tolist() for x in copy] == [x.tolist() for x in items]
    del copy
    assert not spill._filling


def test_an_unusable_temporary_folder_is_transient(tmp_path):
    (tmp_path / "file").touch()
    with (
        dask.config.set({"temporary-directory": str(tmp_path / "file")}),
        pytest.raises(fastglm.TransientError, match="temporary folder"),
    ):
        SpillFile([np.ones(3)])
