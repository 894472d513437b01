"""Fits on worker processes: the same answers, faults survived, and nothing left."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from traceback import format_exception

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from pyarrow.fs import S3FileSystem

import fastglm
from fastglm import spill
from fastglm.engine import Engine, connect
from fastglm.engine.executor import TaskInput, Together, release
from fastglm.passes.sweep import Sweeper
from fastglm.sources import chunks

FORMULA, PENALISED = "y ~ x + g", "y ~ x + firm + noise"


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
    x, firm = rng.normal(size=44_000), rng.integers(40, size=44_000)
    y = rng.poisson(np.exp(x / 3 + firm / 80))
    g = np.sort(rng.choice(list("abcd"), 44_000))
    columns = {"y": y, "x": x, "g": g, "firm": firm, "id": range(44_000)}
    return pd.DataFrame(columns | {"noise": rng.normal(size=44_000)})


@pytest.fixture
def lake(frame, tmp_path, monkeypatch):
    """Four files, each a task of its own."""
    monkeypatch.setattr(chunks, "LONE_CHUNK_ROWS", 5_000)
    (folder := tmp_path / "lake").mkdir()
    for at in range(4):
        frame[11_000 * at : 11_000 * (at + 1)].to_parquet(folder / f"part-{at}.parquet")
    return folder


def before_pass(monkeypatch, number, action):
    """Act once, just before this pass over all the rows."""
    begin, waiting = Sweeper.begin, [action]

    def hooked(sweeper):
        if (
            hasattr(sweeper.store, "reads")
            and sweeper.count.passes + 1 == number
            and waiting
        ):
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
    assert model.reads == 1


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
    rewrite = lambda: frame[:11_000].to_parquet(file)  # noqa: E731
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


@contextmanager
def counted_tasks(client):
    """Yield a list that gets the number of tasks in each graph that is submitted."""
    counts, get = [], client.get

    def counting(graph, *arguments, **options):
        counts.append(len(graph))
        return get(graph, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "get", counting)
        yield counts


def joined(lists):
    return [*chain(*lists)]


def keep_numbers(engine, count):
    inputs = [TaskInput(number, 100) for number in range(count)]
    _, kept = engine.hold(lambda number: (number, 0), inputs, sum)
    return [TaskInput(value, 100) for value in kept]


@pytest.mark.parametrize("ballast", [0, 2**22], ids=["copied", "shared"])
def test_a_sum_over_kept_values_takes_two_tasks_a_thread_at_most(client, ballast):
    padding = bytes(ballast)
    with Engine() as engine:
        kept = keep_numbers(engine, 37)
        with counted_tasks(client) as counts:
            found = engine.reduce(
                lambda x: [x, padding][:1], kept, joined, any_order=True
            )
        assert sorted(found) == list(range(37))
        assert sum(counts) <= 2 * engine.threads
        assert engine.reduce(lambda x: [x], kept, joined) == list(range(37))


def test_a_fit_takes_two_tasks_a_thread_for_each_pass(
    client, frame, tmp_path, monkeypatch
):
    monkeypatch.setattr(chunks, "LONE_CHUNK_ROWS", 500)
    for at in range(40):
        frame[1100 * at : 1100 * (at + 1)].to_parquet(tmp_path / f"part-{at}.parquet")
    with counted_tasks(client) as counts:
        model = fit(tmp_path)
    assert_exact(model, frame)
    assert counts[0] > 16  # the first read has tasks for each chunk
    assert max(counts[-model.passes :]) <= 4


def test_consumed_inputs_are_forgotten(client):
    with Engine() as engine:
        old = keep_numbers(engine, 6)
        _, new = engine.hold(lambda x: (2 * x, 0), old, sum, consume=True)
        assert engine.reduce(abs, [*map(TaskInput, new)], sum) == 30
        held = set(chain(*client.has_what().values()))
        assert held >= {value.key for value in new}
        assert not held & {each.value.key for each in old}


def test_detached_values_outlive_their_engine_and_a_worker(client):
    with Engine() as first:
        kept = keep_numbers(first, 6)
        first.detach(each.value for each in kept)
    os.kill(max(client.run(os.getpid).values()), signal.SIGKILL)
    with Engine() as second:
        assert second.reaches(kept[0].value)
        assert not Engine(local=True).reaches(kept[0].value)
        pairs = [TaskInput(Together(each.value, 10)) for each in kept]
        assert second.reduce(sum, pairs, sum, any_order=True) == 75
        release(each.value for each in kept)


def assert_lasso_optimum(coef, frame, alpha):
    """The Karush-Kuhn-Tucker conditions of a Poisson lasso on numbers."""
    X = frame[["x", "firm", "noise"]]
    residual = frame.y - np.exp(coef["Intercept"] + X @ coef[X.columns])
    gradient, signs = X.T @ residual / len(X), np.sign(coef[X.columns])
    assert residual.mean() == pytest.approx(0, abs=1e-6)
    np.testing.assert_allclose(
        gradient[signs != 0], alpha * signs[signs != 0], atol=5e-5
    )
    assert (gradient[signs == 0].abs() <= alpha).all()


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_penalised_fit(client, lake, frame, memory):
    model = fit(lake, PENALISED, penalty=fastglm.Lasso(0.05), memory=memory)
    assert model.coef["noise"] == 0
    assert_lasso_optimum(model.coef, frame, 0.05)


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_a_cross_validated_path(client, lake, frame, memory):
    alphas = [1.0, 0.05, 1e-4]
    path = fastglm.fit_path(
        PENALISED, lake, family="poisson", alphas=alphas, folds=3, memory=memory
    )
    for alpha, (_, coef) in zip(alphas, path.coef.items(), strict=True):
        assert_lasso_optimum(coef, frame, alpha)
    assert path.best.coef["x"] > 0.2


def test_storage_options_stay_secret(client, frame, tmp_path, caplog, monkeypatch):
    """In task names and their text, logs, the saved model, and a worker's error."""
    moto = pytest.importorskip("moto.server")
    monkeypatch.setattr(chunks, "LONE_CHUNK_ROWS", 5_000)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    secret, endpoint = (
        "dummy-secret-value",
        "http://{}:{}".format(*server.get_host_and_port()),
    )
    store = S3FileSystem(
        access_key="dummy",
        secret_key=secret,
        endpoint_override=endpoint,
        region="us-east-1",
        allow_bucket_creation=True,
    )
    options = {
        "key": "dummy",
        "secret": secret,
        "endpoint_url": endpoint,
        "region": "us-east-1",
    }
    shown, get = [], client.get

    def recording(graph, *arguments, **settings):
        shown.append(repr(graph))
        return get(graph, *arguments, **settings)

    def vanishing(*arguments, **settings):
        store.delete_dir_contents("private")
        return recording(*arguments, **settings)

    try:
        store.create_dir("private")
        for at in range(4):
            rows = frame[11_000 * at : 11_000 * (at + 1)]
            rows.to_parquet(f"private/part-{at}.parquet", filesystem=store)
        data = fastglm.dataset("s3://private", storage_options=options)
        monkeypatch.setattr(client, "get", recording)
        model = fit(data)
        monkeypatch.setattr(client, "get", vanishing)
        with pytest.raises(fastglm.DataError, match="part-") as caught:
            fit(data)
    finally:
        server.stop()
    assert_exact(model, frame)
    model.save(tmp_path / "model.json")
    shown += [(tmp_path / "model.json").read_text(), *format_exception(caught.value)]
    shown += [repr(client.get_worker_logs()), repr(client.get_scheduler_logs())]
    shown += [repr(client.get_events()), caplog.text, repr(pickle.dumps(model))]
    assert "fastglm-pass" in shown[0]
    assert not [text for text in shown if secret in text]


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
