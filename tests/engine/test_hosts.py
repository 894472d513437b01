"""Places where a fit could wait for ever: forks, Dask's tasks and idle clusters."""

import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, pairwise

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_client, worker_client
from distributed.core import Status

import fastglm
from fastglm.engine import Engine, cluster, kept
from fastglm.engine.executor import TaskInput, Together
from fastglm.spill import SpillFile

SECONDS = 120  # only a hang takes this long
ROWS = pd.DataFrame({"x": np.arange(2000.0), "y": np.arange(2000.0) % 7})
SLOPE = pytest.approx(np.polyfit(ROWS.x, ROWS.y, 1)[0])


def slope(data=ROWS):
    return fastglm.fit("y ~ x", data).coef["x"]


@contextmanager
def threaded_cluster(workers, threads=1, **options):
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=threads,
            processes=False,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            **options,
        ) as local,
        Client(local) as client,
    ):
        yield client


@pytest.fixture(scope="class")
def client():
    with threaded_cluster(2, memory_limit="1TB") as client:
        yield client


FORKS = """
import multiprocessing, dask, numpy as np, pandas as pd

def check(seed):
    import fastglm
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"x": rng.normal(size=200_000), "y": rng.normal(size=200_000)})
    found = fastglm.fit("y ~ x", rows).coef["x"]
    assert np.isclose(found, np.polyfit(rows.x, rows.y, 1)[0])

def fork():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map_async(check, [1, 2]).get(100)

dask.config.set(num_workers=2)
"""
PARENTS = {
    "has fitted": "check(0); fork(); check(3)",
    "has a client": """
        from distributed import Client
        loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0")
        with Client(n_workers=1, processes=False, protocol="tcp://", **loopback):
            fork()
        """,
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize("parent", PARENTS)
def test_a_forked_child_fits_without_its_parents_threads(parent):
    command = [sys.executable, "-c", FORKS + textwrap.dedent(PARENTS[parent])]
    subprocess.run(command, check=True, timeout=SECONDS)


class TestInsideTasks:
    def test_more_fits_than_threads(self, client):
        futures = [client.submit(slope, pure=False) for _ in range(4)]
        assert [future.result(SECONDS) for future in futures] == [SLOPE] * 4

    def test_a_task_has_one_thread_and_its_workers_budget(self, client):
        def resources():
            engine = Engine()
            return engine.cluster, engine.threads, engine.budget(10**9)

        limit = client.cluster.workers[0].memory_manager.memory_limit
        assert client.submit(resources).result(SECONDS) == (None, 1, int(0.4 * limit))

    def test_a_task_that_gives_up_its_thread_uses_the_cluster(self, client):
        def task():
            with worker_client():
                return Engine().processes, slope()

        futures = [client.submit(task, pure=False) for _ in range(3)]
        assert [future.result(SECONDS) for future in futures] == [(2, SLOPE)] * 3

    def test_a_data_frame_that_the_workers_keep(self, client):
        import dask.dataframe as dd

        def task():
            get_client()
            return slope(dd.from_pandas(ROWS, npartitions=3).persist())

        futures = [client.submit(task, pure=False) for _ in range(2)]
        assert [future.result(SECONDS) for future in futures] == [SLOPE] * 2

    def test_a_grid_search_on_joblibs_backend(self, client):
        import joblib
        from sklearn.model_selection import GridSearchCV

        from fastglm.estimators import GLMRegressor

        def scores(jobs):
            grid = {"family": ["gaussian", "poisson"]}
            search = GridSearchCV(GLMRegressor(), grid, cv=2, n_jobs=jobs, refit=False)
            return search.fit(ROWS[["x"]], ROWS.y).cv_results_["mean_test_score"]

        with joblib.parallel_config("dask"):
            found = scores(-1)
        np.testing.assert_allclose(found, scores(1), atol=1e-6)


def test_a_thread_of_a_task_does_not_wait_on_the_workers_client():
    def task():
        get_client()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(slope).result(SECONDS)

    with threaded_cluster(1) as first:
        local = first.cluster
        first.close()  # so that the worker makes its own, as in a process of its own
        with Client(local, set_as_default=False) as client:
            assert client.submit(task).result(SECONDS) == SLOPE


def test_fits_inside_local_dask_tasks():
    rows = pd.concat([ROWS] * 60)
    tasks = [dask.delayed(lambda: slope(rows))() for _ in range(4)]
    assert list(dask.compute(*tasks, scheduler="threads", num_workers=2)) == [SLOPE] * 4


def test_an_adaptive_cluster_starts_a_worker():
    with threaded_cluster(0) as client:
        client.cluster.adapt(maximum=2, interval="100ms", wait_count=100)
        assert slope() == SLOPE
        assert client.nthreads()


@pytest.fixture
def impatient(monkeypatch):
    for name in "WATCH_SECONDS", "PAUSE_SECONDS", "WORKER_WAIT_SECONDS":
        monkeypatch.setattr(cluster, name, 0.2)


def test_a_cluster_that_gets_no_worker_is_named(impatient):
    with threaded_cluster(0), pytest.raises(fastglm.TransientError, match="no workers"):
        slope()


def test_work_goes_on_after_every_worker_was_replaced(monkeypatch):
    monkeypatch.setattr(cluster, "WATCH_SECONDS", 0.1)
    with threaded_cluster(1) as client, Engine() as engine:
        _, values = engine.hold(lambda x: (x, 0), [TaskInput(3), TaskInput(4)], sum)
        for count in 0, 1:
            client.cluster.scale(count)
            client.cluster.sync(client.cluster._correct_state)
        assert engine.reduce(abs, [*map(TaskInput, values)], sum, any_order=True) == 7


def test_a_worker_runs_no_more_tasks_at_once_than_the_budget_allows():
    def interval(_):
        start = time.monotonic()
        time.sleep(0.03)
        return [(start, time.monotonic())]

    with threaded_cluster(1, threads=4), Engine() as engine:
        engine.threads = 1
        spans = engine.reduce(interval, [TaskInput(0)] * 6, lambda s: sorted(chain(*s)))
    assert len(spans) == 6
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


def test_dasks_spilling_leaves_rows_on_disk_where_they_are(monkeypatch):
    def evict(dask_worker):
        while dask_worker.data.fast:
            assert dask_worker.data.evict() >= 0
        return dask_worker.data.spilled_total.disk

    def read(allowance):
        return SpillFile([np.ones(100_000)], allowance), 0

    def total(values):
        return sum(rows[0].sum() for rows in values)

    monkeypatch.setattr(kept, "SWEEP_SECONDS", 0.05)
    with threaded_cluster(2, memory_limit="1TB") as client:
        with Engine() as engine:
            _, values = engine.hold(read, [TaskInput(n) for n in (0, 0, 10**6)], sum)
            assert 800_000 < sum(client.run(evict).values()) < 810_000
            # One task for all three, so that some must travel.
            assert engine.reduce(total, [TaskInput(Together(*values))], sum) == 300_000
        for _ in range(200):
            time.sleep(0.05 if kept._pinned else 0)
        assert not kept._pinned


def test_a_worker_too_small_for_the_libraries_is_named(impatient):
    with (
        threaded_cluster(1, memory_limit="50MB"),  # this process is far past that
        pytest.raises(fastglm.TransientError, match="paused.*limit of 50 MB"),
    ):
        for _ in range(100):  # the worker looks at its memory ten times a second
            slope()


def set_status(dask_worker, status):
    dask_worker.status = Status[status]


def test_a_paused_worker_resumes_once_its_free_memory_is_returned(monkeypatch):
    monkeypatch.setattr(cluster, "WATCH_SECONDS", 0.1)
    with threaded_cluster(1, memory_limit=0) as client:
        client.run(set_status, status="paused")
        # Without a limit the worker has no monitor, so this stands in for that too.
        resume = lambda dask_worker: set_status(dask_worker, "running")  # noqa: E731
        monkeypatch.setattr(cluster, "return_free_memory", resume)
        assert slope() == SLOPE


@pytest.mark.parametrize("limit", [450e6, 600e6, 1e9, 64e9])
def test_the_default_budget_leaves_a_worker_below_its_pause(limit):
    assert 0 < cluster.worker_budget(limit) <= min(0.8 * limit - 300e6, 0.4 * limit)
