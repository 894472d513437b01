"""The other libraries' side of each case. Only what stands under `with clock` is timed.

Each gets factors as dictionaries or sparse columns, and scaled numbers where its solver
is first-order. Unlike fastglm, only pyfixest, R and Spark compute standard errors.
"""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import objective, tables
from benchmarks.contender import Clock
from data_gen import Workload
from data_gen.responses import MEANS

OFFSET = " + offset(log(exposure))"
SPLINE_KNOTS = 10  # as in the formula of `motor`
GLUM_SCRIPT = """
import sys, glum, pandas
rows = pandas.read_parquet(sys.argv[1])
model = glum.GeneralizedLinearRegressor(family="binomial", alpha=0)
print(model.fit(rows.drop(columns="y"), rows["y"]).coef_)
"""
CLM_SCRIPT = """
library(ordinal)
rows <- read.csv("rows.csv", stringsAsFactors = TRUE)
rows$grade <- ordered(rows$grade)
time <- system.time(model <- clm(as.formula(commandArgs(TRUE)[1]), data = rows))
cat(time[["elapsed"]], sprintf("%.17g", -2 * model$logLik))
"""
BAM_SCRIPT = """
suppressPackageStartupMessages(library(mgcv))
rows <- read.csv("rows.csv", stringsAsFactors = TRUE)
given <- commandArgs(TRUE)
time <- system.time(model <- bam(
  as.formula(given[1]), poisson(), rows, discrete = TRUE, nthreads = as.integer(given[2])
))
cat(time[["elapsed"]], sprintf("%.17g", deviance(model)))
"""


def decode(workload: Workload, lake: Path, clock: Clock) -> None:
    """The floor: read each used column once, a file on each core, and keep nothing."""

    def rows(path: Path) -> int:
        file = pq.ParquetFile(path, read_dictionary=tables.text_columns(workload))
        return len(file.read(workload.columns, use_threads=False))

    with ThreadPoolExecutor(os.cpu_count()) as pool, clock:
        total = sum(pool.map(rows, lake.glob("*.parquet")))
    assert total == workload.rows


def copy(workload: Workload, lake: Path, clock: Clock) -> None:
    """Read what a prediction needs, and write one column of floats."""
    with tempfile.TemporaryDirectory() as scratch, clock:
        table = tables.read(workload, lake, workload.columns[1:])
        pq.write_table(table.select(["x0"]), f"{scratch}/scores.parquet")


def group_by(workload: Workload, lake: Path, clock: Clock) -> None:
    with clock:
        table = pq.read_table(lake, columns=["y", "group"])
        table.group_by("group").aggregate([("y", "sum"), ("y", "count")])


def duckdb(workload: Workload, lake: Path, clock: Clock) -> None:
    import duckdb

    query = 'SELECT "group", sum(y), count(y) FROM read_parquet(?) GROUP BY 1'
    with duckdb.connect() as connection, clock:
        connection.execute(query, [f"{lake}/*.parquet"]).to_arrow_table()


def glum(
    workload: Workload,
    lake: Path,
    clock: Clock,
    table: str = "",
    formula: str = "",
    **options: Any,
) -> dict[str, Any]:
    """Fit with glum. It starts from memory where fastglm's `table` is in memory."""
    if formula:
        options["formula"] = formula.removeprefix("y ~ ").replace(OFFSET, "")
    model = glum_model(workload, options)
    held = glum_inputs(workload, lake) if table not in ("", "dask") else None
    with clock:
        x, y, weights, offset = held or glum_inputs(workload, lake)
        model.fit(x, y, sample_weight=weights, offset=offset)
    if not workload.alphas:
        mu = model.predict(x, offset=offset)
        return {"objective": [objective.deviance(workload, y, mu, weights)]}
    values = [
        objective.deviance(workload, y, model.predict(x, offset=offset, alpha_index=i))
        + objective.lasso(alpha, len(y), model.coef_path_[i])
        for i, alpha in enumerate(workload.alphas)
    ]
    return {"objective": values}


def glum_model(workload: Workload, options: dict[str, Any]) -> Any:
    from glum import GeneralizedLinearRegressor, TweedieDistribution, TweedieLink

    power, link = objective.POWERS.get(workload.family), workload.link_name
    named = {None: "binomial", 0: "normal", 1: "poisson", 2: "gamma"}
    if workload.alphas:
        penalty = {"alpha": list(workload.alphas), "alpha_search": True, "l1_ratio": 1}
    else:
        penalty = {"alpha": 0, "drop_first": True}
    return GeneralizedLinearRegressor(
        family=named.get(power) or TweedieDistribution(power),
        link=TweedieLink(2) if link == "inverse" else link,  # mu ** (1 - 2)
        **penalty,
        **options,
    )


def glum_inputs(workload: Workload, lake: Path) -> tuple:
    table = tables.complete(workload, lake)
    if workload.factors:
        x = table.select(workload.numbers + workload.factors).to_pandas()
    else:
        x = tables.matrix(table, workload.numbers)
    weights = table["w"].to_numpy() if workload.weights else None
    offset = np.log(table["exposure"].to_numpy()) if workload.exposure else None
    return x, table[workload.responses[0]].to_numpy().astype(float), weights, offset


def glum_splines(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    """Fit glum's natural splines, with their knots where fastglm puts them."""
    with clock:
        x, y, _, offset = glum_inputs(workload, lake)
        terms = [_natural_spline(name, x[name].to_numpy()) for name in workload.numbers]
        model = glum_model(workload, {"formula": " + ".join(terms + workload.factors)})
        model.fit(x, y, offset=offset)
    mu = model.predict(x, offset=offset)
    return {"objective": [objective.deviance(workload, y, mu)]}


def _natural_spline(name: str, values: np.ndarray) -> str:
    knots = np.unique(np.quantile(values, np.linspace(0, 1, SPLINE_KNOTS)))
    return f"cr({name}, knots={knots[1:-1].tolist()}, constraints='center')"


def glum_on_cells(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    """Count each cell's rows and events with DuckDB, and fit their shares with glum."""
    import duckdb

    predictors = workload.numbers + workload.factors
    query = (
        f"SELECT {', '.join(predictors)}, avg(y) AS share, count(*) AS trials "
        "FROM read_parquet(?) GROUP BY ALL"
    )
    model = glum_model(workload, {"gradient_tol": 1e-8})
    with duckdb.connect() as connection, clock:
        cells = connection.execute(query, [f"{lake}/*.parquet"]).df()
        x = cells[predictors].astype(dict.fromkeys(workload.factors, "category"))
        model.fit(x, cells.share, sample_weight=cells.trials)
    value = objective.deviance(workload, cells.share, model.predict(x), cells.trials)
    return {"objective": [value]}


def glum_script(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    with clock:
        subprocess.run([sys.executable, "-c", GLUM_SCRIPT, lake], check=True)
    return {"peak": 0}


def sklearn(
    workload: Workload, lake: Path, clock: Clock, solver: str, tol: float
) -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression

    classes = workload.family == "multinomial"
    with clock:
        table = tables.read(workload, lake)
        x, scale = tables.matrix(table, workload.numbers), 1.0
        y = tables.codes(table, "y")[0] if classes else table["y"].to_numpy()
        if solver != "newton-cholesky":
            x -= x.mean(axis=0)
            x /= (scale := x.std(axis=0))
        if workload.factors:
            x, _ = tables.with_dummies(x, table, workload)
        del table
        strength = 1 / (workload.ridge * len(y)) if workload.ridge else np.inf
        model = LogisticRegression(C=strength, solver=solver, tol=tol, max_iter=10_000)
        model.fit(x, y)
    mu, slopes = model.predict_proba(x), model.coef_.copy()
    slopes[:, : workload.numeric] /= scale
    value = objective.deviance(workload, y, mu if classes else mu[:, 1])
    return {"objective": [value + objective.ridge(workload, len(y), slopes)]}


def pyfixest(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    from pyfixest import fepois

    with clock:
        table = tables.read(workload, lake)
        codes = {name: tables.codes(table, name)[0] for name in workload.factors}
        rows = table.drop_columns(workload.factors).to_pandas().assign(**codes)
        cluster = {"CRV1": workload.factors[0]}
        model = fepois(workload.formula, rows, cluster, copy_data=False, lean=True)
    return {"objective": [float(np.squeeze(model.deviance))]}


def pyfixest_linear(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    from pyfixest import LsmrDemeaner, feols

    cluster = {"CRV1": workload.factors[0]}
    with clock:
        rows = tables.read(workload, lake).to_pandas()
        model = feols(
            workload.formula,
            rows,
            cluster,
            demeaner=LsmrDemeaner(),
            copy_data=False,
            store_data=False,
        )
    return {"objective": [float(np.sum(model.resid() ** 2))]}


def pyfixest_instruments(
    workload: Workload, lake: Path, clock: Clock, formula: str, endogenous: str
) -> dict[str, Any]:
    """Two-stage least squares, where `d` in the formula is the expression `endogenous`."""
    from pyfixest import feols

    with clock:
        table = tables.read(workload, lake)
        codes = {name: tables.codes(table, name)[0] for name in workload.factors}
        rows = table.drop_columns(workload.factors).to_pandas().assign(**codes)
        rows["d"] = rows.eval(endogenous)
        model = feols(formula, rows, {"CRV1": workload.factors[0]}, copy_data=False)
    return {"objective": [float(np.sum(model.resid() ** 2))]}


def clm(workload: Workload, lake: Path, clock: Clock, formula: str) -> dict[str, Any]:
    """Fit with R's `ordinal::clm`."""
    return _in_r(lake, clock, CLM_SCRIPT, formula)


def bam(workload: Workload, lake: Path, clock: Clock, formula: str) -> dict[str, Any]:
    """Fit a Poisson model with mgcv's discrete `bam`, on all the cores."""
    return _in_r(lake, clock, BAM_SCRIPT, formula, str(os.cpu_count()))


def _in_r(lake: Path, clock: Clock, script: str, *arguments: str) -> dict[str, Any]:
    """R times itself, and leaves out reading the file."""
    pyarrow.csv.write_csv(pq.read_table(lake), "rows.csv")
    with clock:
        output = subprocess.check_output(
            ["Rscript", "-e", script, *arguments], text=True
        )
    seconds, deviance = map(float, output.split())
    return {"seconds": seconds, "peak": 0, "objective": [deviance]}


def spark(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    from pyspark.ml.feature import RFormula
    from pyspark.ml.regression import GeneralizedLinearRegression
    from pyspark.sql import SparkSession, functions

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": f"{psutil.virtual_memory().total // 2**21}m",  # half
        "spark.local.dir": str(Path.cwd()),
        "spark.ui.enabled": "false",
    }
    session = SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()
    learner = GeneralizedLinearRegression(family=workload.family)
    with clock:
        rows = session.read.parquet(str(lake))
        formula = RFormula(formula=workload.formula.replace(OFFSET, ""))
        rows, kept = formula.fit(rows).transform(rows), ["label", "features"]
        if workload.exposure:
            kept.append(functions.log("exposure").alias("offset"))
            learner.setOffsetCol("offset")
        model = learner.fit(rows.select(*kept).cache())
    value = model.summary.deviance
    session.catalog.clearCache()
    return {"objective": [value]}


def dask_glm(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    import dask.array as da
    from dask_glm import algorithms, families
    from threadpoolctl import threadpool_limits

    base = families.Poisson if workload.family == "poisson" else families.Logistic
    with threadpool_limits(1), clock:  # Dask's threads supply the parallelism
        table = tables.read(workload, lake)
        x = _dask_design(table, workload)
        y = da.from_array(table["y"].to_numpy(), x.chunks[:1], name=False)
        logs = np.log(table["exposure"].to_numpy()) if workload.exposure else 0
        offset = da.from_array(logs, y.chunks, name=False) if workload.exposure else 0

        class Family:  # dask-glm has no offset of its own
            gradient = staticmethod(lambda eta, x, y: base.gradient(eta + offset, x, y))
            hessian = staticmethod(lambda eta, x: base.hessian(eta + offset, x))

        coef = algorithms.newton(x, y, tol=1e-3, family=Family, normalize=False)
    mu = MEANS[workload.link_name]((x @ coef + offset).compute())
    return {"objective": [objective.deviance(workload, y.compute(), mu)]}


def _dask_design(table: Any, workload: Workload) -> Any:
    """A dense design. Its dummies would not fit in memory, so blocks expand on use."""
    import dask.array as da

    factors = [tables.codes(table, name) for name in workload.factors]
    numbers = tables.matrix(table, workload.numbers)
    compact = np.column_stack([np.ones(len(table)), numbers, *(c for c, _ in factors)])
    blocks = da.from_array(compact, (25_000, -1), name=False)
    if not factors:
        return blocks
    first = 1 + workload.numeric
    starts = np.cumsum([first, *(len(levels) - 1 for _, levels in factors)])

    def expand(block: np.ndarray) -> np.ndarray:
        x = np.zeros((len(block), starts[-1]))
        x[:, :first] = block[:, :first]
        for start, code in zip(starts, block[:, first:].T.astype(int)):
            x[code > 0, start + code[code > 0] - 1] = 1
        return x

    chunks = blocks.chunks[0], (int(starts[-1]),)
    return blocks.map_blocks(expand, chunks=chunks, meta=np.empty((0, 0)))
