"""Fits on worker processes: the same answers, faults survived, and nothing left."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import fastglm
from fastglm.engine import Engine, connect, spill
from fastglm.engine.executor import TaskInput
from fastglm.passes.sweep import Sweeper
from fastglm.sources import chunks

FORMULA = "y ~ x + g"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            config={"temporary-directory": str(scratch)},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client, scratch


def open_files(client):
    found = client.run(lambda: list(spill._filling))
    return [key for keys in found.values() for key in keys]


@pytest.fixture
def client(shared):
    """The active client. Each test must leave no key and no file behind."""
    client, scratch = shared
    client.wait_for_workers(2, timeout=60)
    yield client
    for _ in range(100):
        keys = client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.tasks)
        )
        if not (left := keys + open_files(client) + list(scratch.rglob("fastglm-*"))):
            break
        time.sleep(0.1)
    assert not left


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x, firm = rng.normal(size=28_000), rng.integers(40, size=28_000)
    y = rng.poisson(np.exp(x / 3 + firm / 80))
    g = np.sort(rng.choice(list("abcd"), 28_000))
    return pd.DataFrame({"y": y, "x": x, "g": g, "firm": firm, "id": range(28_000)})


@pytest.fixture
def lake(frame, tmp_path, monkeypatch):
    """Four files, each a task of its own."""
    monkeypatch.setattr(chunks, "LONE_CHUNK_ROWS", 5_000)
    (folder := tmp_path / "lake").mkdir()
    for at in range(4):
        frame[7000 * at : 7000 * (at + 1)].to_parquet(folder / f"part-{at}.parquet")
    return folder


def before_pass(monkeypatch, number, action):
    """Act once, just before this pass over all the rows."""
    begin, waiting = Sweeper.begin, [action]

    def hooked(sweeper):
        if hasattr(sweeper.store, "reads") and sweeper.passes + 1 == number and waiting:
            waiting.pop()()
        return begin(sweeper)

    monkeypatch.setattr(Sweeper, "begin", hooked)


def fit(data, formula=FORMULA, **options):
    return fastglm.fit(formula, data, family="poisson", **options)


def assert_exact(model, frame, factor="g", cluster=None):
    """Against Newton's method in NumPy, for the slope of x."""
    X = np.c_[frame.x, pd.get_dummies(frame[factor], dtype=float)]
    y, b = frame.y.to_numpy(), np.zeros(X.shape[1])
    for _ in range(10):
        mean = np.exp(X @ b)
        cov = np.linalg.inv(X.T * mean @ X)
        b += cov @ (X.T @ (y - mean))
    if cluster:
        scores = pd.DataFrame(X * (y - mean)[:, None]).groupby(frame[cluster]).sum()
        cov = cov @ (scores.T @ scores).to_numpy() @ cov / (1 - 1 / len(scores))
    assert model.coef["x"] == pytest.approx(b[0], abs=1e-4 * cov[0, 0] ** 0.5)
    assert model.std_errors["x"] == pytest.approx(cov[0, 0] ** 0.5, rel=1e-4)


@pytest.mark.parametrize("memory", [None, "1MB"])
@pytest.mark.parametrize("cluster", ["firm", "id"])
def test_clustered_errors(client, lake, frame, memory, cluster):
    assert_exact(fit(lake, cluster=cluster, memory=memory), frame, cluster=cluster)


def test_absorbed_effects_spill_on_the_workers(client, lake, frame, monkeypatch):
    files = []
    before_pass(monkeypatch, 3, lambda: files.extend(open_files(client)))
    model = fit(lake, "y ~ x | firm", memory="1MB", cluster="firm")
    assert_exact(model, frame, "firm", "firm")
    assert files
    assert model.reads == 2


def test_predictions_keep_the_order_of_the_rows(client, lake, frame, tmp_path):
    model = fit(lake, "y ~ 0 + x")
    expected = np.exp(model.coef["x"] * frame.x)
    np.testing.assert_allclose(model.predict(lake), expected)
    model.predict_to(lake, tmp_path / "out", keep=["id"])
    written = pd.read_parquet(tmp_path / "out").sort_values("id")
    np.testing.assert_allclose(written.prediction, expected)


@pytest.mark.parametrize("persisted", [False, True])
def test_a_dask_dataframe(client, lake, frame, persisted):
    import dask.dataframe as dd

    table = dd.read_parquet(lake).query("firm > 3")
    table = table.persist() if persisted else table
    assert_exact(fit(table, memory="1MB"), frame[frame.firm > 3])


def test_two_fits_at_once(client, lake, frame):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fit, [lake] * 2, [FORMULA, "y ~ x | firm"])
    assert_exact(first, frame)
    assert_exact(second, frame, "firm")


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_ctrl_c_leaves_nothing(client, lake, monkeypatch, memory):
    before_pass(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    # A job that a shell starts in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(lake, "y ~ x | firm", memory=memory)
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("change", ["vanishes", "changes"])
def test_a_file_that_does_not_stay_is_named(client, lake, frame, monkeypatch, change):
    file = lake / "part-2.parquet"
    rewrite = lambda: frame[:7000].to_parquet(file)  # noqa: E731
    before_pass(monkeypatch, 1, file.unlink if change == "vanishes" else rewrite)
    with pytest.raises(fastglm.DataError, match="part-2.parquet"):
        fit(lake, memory="1MB")


def test_a_path_that_workers_cannot_see(client, lake, monkeypatch):
    """The lake is there while the driver lists it, and no longer for the workers."""
    hold = Engine.hold

    def hidden(engine, *arguments):
        lake.rename(lake.with_name("elsewhere"))
        return hold(engine, *arguments)

    monkeypatch.setattr(Engine, "hold", hidden)
    with pytest.raises(fastglm.DataError, match=r"part-\d.parquet.*worker"):
        fit(lake)


def test_another_version_is_refused(client, lake, monkeypatch):
    monkeypatch.setattr(fastglm, "__version__", "0.0.0")
    with pytest.raises(fastglm.Error, match="Install the same version"):
        fit(lake)


def test_the_bar_does_not_disturb_a_cluster(client, lake, frame):
    assert_exact(fit(lake, progress=True), frame)


def test_a_task_error_is_not_taken_for_a_cluster_failure(client):
    with Engine() as engine, pytest.raises(ZeroDivisionError):
        engine.reduce(lambda x: 1 / x, [TaskInput(0), TaskInput(1)], sum)


def test_a_killed_worker_changes_nothing_and_leaves_no_file(
    client, lake, frame, monkeypatch
):
    def kill():
        held = client.run(lambda dask_worker: (len(dask_worker.data), os.getpid()))
        os.kill(max(held.values())[1], signal.SIGKILL)

    before_pass(monkeypatch, 3, kill)
    assert_exact(fit(lake, "y ~ x | firm", memory="1MB"), frame, "firm")


def test_a_closed_client_is_transient(shared, lake, monkeypatch):
    with connect(shared[0].scheduler.address) as second:
        before_pass(monkeypatch, 1, second.close)
        with pytest.raises(fastglm.TransientError, match="cluster failed"):
            fit(lake)
