"""Spark's SQL on a real Spark, in two session zones, on files that Spark wrote.

`make test-spark` runs these. They need Java 17 or later.
"""

import datetime as dt
import os
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fastglm
from tests.model import every_kind

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("FASTGLM_TEST_SPARK"), reason="run by make test-spark"
    ),
    pytest.mark.filterwarnings("ignore::fastglm.FitWarning"),
]
ZONES = ["America/New_York", "Asia/Kolkata"]
ROWS = 600
RISK = ["low", "medium", "high"]


def policies():
    """Times around both of New York's changes of the clock, and awkward labels."""
    rng = np.random.default_rng(0)
    starts = [dt.datetime(2024, 3, 10), dt.datetime(2024, 11, 3)]
    times = [s + dt.timedelta(minutes=30 * n) for s in starts for n in range(18)]
    at, local = (rng.choice(times, ROWS) for _ in range(2))
    towns = ["Genève", unicodedata.normalize("NFD", "Genève"), "${x}", "it's"]
    risk = rng.integers(3, size=ROWS)
    return pa.table(
        {
            "row": np.arange(ROWS),
            "y": rng.normal(size=ROWS),
            "x": rng.uniform(1, 9, ROWS),
            "month": rng.choice(["01", "02", "10"], ROWS),
            "at": pa.array(at, pa.timestamp("us", "Europe/Paris")),
            "local": pa.array(local, pa.timestamp("us")),
            "day": pa.array([time.date() for time in rng.choice(times, ROWS)]),
            "gap": pa.array([None, *at[1:]], pa.timestamp("us", "Europe/Paris")),
            "dose": rng.choice([0.1, 0.2, 0.3], ROWS).astype("float32"),
            "town": rng.choice(towns, ROWS),
            "risk": pa.DictionaryArray.from_arrays(risk, RISK, ordered=True),
        }
    )


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.sql.parquet.outputTimestampType": "INT96",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        session = SparkSession.builder.master("local[1]").config(map=settings)
        session = session.getOrCreate()
    yield session
    session.stop()


def rewritten(spark, table, folder, *keys):
    """The folder to which Spark has written the table."""
    pq.write_table(table, folder / "given.parquet")
    given = spark.read.parquet(str(folder / "given.parquet"))
    given.write.partitionBy(*keys).parquet(str(folder / "lake"))
    return folder / "lake"


@pytest.fixture(scope="module")
def lake(spark, tmp_path_factory):
    spark.conf.set("spark.sql.session.timeZone", ZONES[0])
    return rewritten(spark, policies(), tmp_path_factory.mktemp("policies"), "month")


def scored(spark, lake, model):
    written = model.to_sql("spark")
    texts = list(written.values()) if isinstance(written, dict) else [written]
    rows = spark.read.parquet(str(lake)).selectExpr("`row`", *texts).collect()
    return np.array(sorted(map(tuple, rows)), float)[:, 1:].squeeze()


TERMS = [
    "hour(at) + weekday(at) + days(at) + I(at >= '2024-11-03 01:30')",
    "hour(local) + days(local) + I(local < '2024-03-10 02:30') + days(day)",
    "C(at) + C(local) + C(day)",
    "days(at - local) + I(at > local) + I(at < '2024-11-03T05:45Z')",
    "days(fill_null(gap, '2024-03-10 12:00')) + days(gap - at)",
    "month + x:I(month >= 2) + log2(x):I(month == '01') + log10(x):I(month < '10')",
    "x | month^town",
    "town + C(dose) + x:I(town == 'Genève') + x:I(dose <= 0.1)",
]


@pytest.mark.parametrize("terms", TERMS)
def test_scores_are_the_models_in_any_session_zone(spark, lake, terms):
    model = fastglm.fit(f"y ~ {terms}", lake)
    position = pq.read_table(lake, columns=["row"])["row"].to_numpy()
    expected = model.predict(lake)[np.argsort(position)]
    for zone in ZONES:
        spark.conf.set("spark.sql.session.timeZone", zone)
        np.testing.assert_allclose(scored(spark, lake, model), expected, atol=1e-8)


def test_a_model_keeps_the_zone_and_the_order_that_sparks_files_lose(spark, lake):
    model = fastglm.fit("y ~ C(hour(at)) + I(risk > 'low')", policies())
    for zone in ZONES:
        spark.conf.set("spark.sql.session.timeZone", zone)
        found = scored(spark, lake, model)
        np.testing.assert_allclose(found, model.predict(policies()), atol=1e-8)


def test_a_filter_keeps_the_rows_that_spark_does(spark, lake):
    where = "at >= '2024-11-03T05:30Z' and month >= 2"
    count = spark.read.parquet(str(lake)).where(where.replace("30Z", "30:00Z")).count()
    assert 0 < count == fastglm.fit("y ~ 1", fastglm.dataset(lake, where=where)).nobs


@pytest.fixture(scope="module")
def every_column(spark, tmp_path_factory):
    table = every_kind.rows()
    table = table.append_column("row", pa.array(range(len(table))))
    return rewritten(spark, table, tmp_path_factory.mktemp("kinds"))


@pytest.mark.parametrize("kind", every_kind.KINDS)
def test_every_kind_of_model_scores(spark, every_column, kind):
    model = every_kind.fitted(kind)
    expected = model.predict(every_kind.rows())
    found = scored(spark, every_column, model)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-30)
