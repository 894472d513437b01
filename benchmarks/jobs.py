"""fastglm's side of each case. Only what stands under `with clock` is timed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask.threaded
import numpy as np

from benchmarks import object_store, objective, tables
from benchmarks.contender import Clock
from data_gen import Workload, true_model

COMMAND = str(Path(sys.executable).with_name("fastglm"))
COUNTS = ("passes", "hessian_passes", "reads")


def fit(
    workload: Workload,
    lake: Path,
    clock: Clock,
    table: str = "",
    truth: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Fit from the lake, or from a `table` in memory. `truth` checks the coefficients."""
    data = tables.frame(workload, lake, table) if table else str(lake)
    return _timed_fit(workload, lake, data, clock, options, truth)


def refit(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    import fastglm

    with fastglm.dataset(str(lake)).cache() as data:
        workload.fit(data)
        return _timed_fit(workload, lake, data, clock, {})


def fit_from_s3(
    workload: Workload, lake: Path, clock: Clock, **options: Any
) -> dict[str, Any]:
    """Count the bytes fetched. The server shares this process, so there is no peak."""
    import fastglm

    with object_store.serve(lake) as bucket:
        data = fastglm.dataset(bucket.url, storage_options=bucket.storage_options)
        facts = _timed_fit(workload, lake, data, clock, options)
    used = object_store.stored_bytes(lake, workload.columns)
    return facts | {"fetched": sum(bucket.sent), "used": used, "peak": 0}


def _timed_fit(
    workload: Workload,
    lake: Path,
    data: Any,
    clock: Clock,
    options: dict[str, Any],
    truth: bool = False,
) -> dict[str, Any]:
    tasks, run = [], dask.threaded.get  # seen on local threads only

    def counted(graph: dict, *arguments: Any, **settings: Any) -> Any:
        tasks.append(len(graph))
        return run(graph, *arguments, **settings)

    with patch("dask.threaded.get", counted), clock:
        result = workload.fit(data, **options)
        if not (workload.alphas or workload.ridge):
            result.std_errors  # noqa: B018 - in case they are computed on demand
    facts = {name: getattr(result, name, None) for name in COUNTS}
    facts["tasks"] = sum(tasks) or None
    if truth:
        known = true_model(workload).coefficients()
        errors = ((result.coef - known) / result.std_errors)[known.index]
        facts["truth"] = float(errors.abs().max(skipna=False))
    if workload.alphas:
        return facts | {"objective": _path_objectives(workload, lake, result.coef)}
    value = result.deviance
    if workload.ridge:
        slopes = result.coef.drop("Intercept").to_numpy()
        value += objective.ridge(workload, result.nobs, slopes)
    return facts | {"objective": [value]}


def _path_objectives(workload: Workload, lake: Path, coef: Any) -> list[float]:
    table = tables.read(workload, lake)
    numbers = tables.matrix(table, workload.numbers)
    x, names = tables.with_dummies(numbers, table, workload)
    y, exposure = table["y"].to_numpy(), table["exposure"].to_numpy()
    values = []
    for alpha, (_, column) in zip(workload.alphas, coef.items()):
        slopes = column[names].to_numpy()
        mu = exposure * np.exp(column["Intercept"] + x @ slopes)
        penalty = objective.lasso(alpha, len(y), slopes)
        values.append(objective.deviance(workload, y, mu) + penalty)
    return values


def estimator(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    from fastglm.estimators import GLMClassifier, GLMRegressor

    table = tables.read(workload, lake)
    x, y = tables.matrix(table, workload.numbers), table["y"].to_numpy()
    classes = workload.family == "binomial"
    with clock:
        model = (GLMClassifier() if classes else GLMRegressor()).fit(x, y)
    mu = model.predict_proba(x)[:, 1] if classes else model.predict(x)
    return {"objective": [objective.deviance(workload, y, mu)]}


def predict(workload: Workload, lake: Path, clock: Clock, **options: Any) -> None:
    model = _fit_first_file(workload, lake)
    with tempfile.TemporaryDirectory() as scratch, clock:
        model.predict_to(str(lake), f"{scratch}/scores", **options)


def evaluate(workload: Workload, lake: Path, clock: Clock) -> None:
    model = _fit_first_file(workload, lake)
    with clock:
        model.evaluate(str(lake))


def _fit_first_file(workload: Workload, lake: Path) -> Any:
    """A model that is cheap to get, so that the peak is the scoring's own."""
    return workload.fit(str(min(lake.glob("*.parquet"))))


def summarize(workload: Workload, lake: Path, clock: Clock) -> None:
    from fastglm import expfam

    with clock:
        expfam.summarize(expfam.Bernoulli, str(lake), "y", by="group")


def usage(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    with clock:
        subprocess.run([COMMAND, "--help"], check=True)
    return {"peak": 0}  # the process has gone


def command(
    workload: Workload, lake: Path, clock: Clock, compiled: bool = True
) -> dict[str, Any]:
    words = [COMMAND, "fit", str(lake), workload.formula, "--family", workload.family]
    with tempfile.TemporaryDirectory() as empty, clock:
        cache = {} if compiled else {"NUMBA_CACHE_DIR": empty}
        subprocess.run(words, check=True, env=os.environ | cache)
    return {"peak": 0}
