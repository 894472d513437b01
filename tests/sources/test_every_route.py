"""One table of every supported type, written by each library, and read back alike.

DuckDB says which rows a filter keeps, and NumPy's least squares what the fit is.
"""

import datetime as dt
import uuid
from decimal import Decimal
from functools import cache

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.sources import open_source

ROWS = 400
START = dt.datetime(2024, 3, 30, 22)
RISK = ["low", "medium", "high"]
VALUES = {
    "small": (pa.int8(), [-3, 0, 7]),
    "long": (pa.int64(), [2**53, 2**53 + 1, -5]),
    "ratio": (pa.float64(), [-0.5, 0.1, 2.0]),
    "dose": (pa.float32(), [0.1, 0.2, 0.7]),
    "price": (pa.decimal128(9, 2), [Decimal("0.10"), Decimal("19.99"), Decimal(3)]),
    "flag": (pa.bool_(), [True, False]),
    "town": (pa.string(), ["Genève", "a b/c", "it's"]),
    "coded": (pa.string(), ["u", "v", "w"]),
    "raw": (pa.binary(), [b"ab", b"cd", b"ef"]),
    "user": (pa.uuid(), [uuid.UUID(int=n * 3**79).bytes for n in (1, 3, 5)]),
    "day": (pa.date32(), [dt.date(2024, 2, 28) + dt.timedelta(n) for n in range(3)]),
    "local": (pa.timestamp("us"), [START + dt.timedelta(hours=n) for n in (0, 2, 5)]),
    "stamp": (
        pa.timestamp("us", "UTC"),
        [START + dt.timedelta(hours=n) for n in (0, 3, 4)],
    ),
    "wait": (pa.duration("us"), [dt.timedelta(hours=n) for n in (6, 24, 60)]),
    "risk": (pa.string(), RISK),
}
# Types that only Arrow's own writers and tables carry.
ARROW_ONLY = {"wait", "risk"}


@cache
def table():
    rng = np.random.default_rng(7)
    columns = {"id": np.arange(ROWS), "y": rng.normal(size=ROWS)}
    for name, (kind, values) in VALUES.items():
        # Runs of equal values, so that statistics can rule out some row groups.
        codes = np.repeat(rng.integers(len(values), size=ROWS // 4), 4)
        codes = np.roll(codes, rng.integers(4))
        codes = pa.array(codes, pa.int32(), mask=rng.random(ROWS) < 0.02)
        entries = pa.array(values, kind)
        columns[name] = entries.take(codes)
        if name in ("coded", "risk"):
            ordered = name == "risk"
            columns[name] = pa.DictionaryArray.from_arrays(
                codes, entries, ordered=ordered
            )
    return pa.table(columns)


def portable(**types):
    """The table for a format with fewer types, with some columns cast."""
    rows = table().drop_columns(ARROW_ONLY)
    for name, kind in {"coded": pa.string(), **types}.items():
        rows = rows.set_column(
            rows.column_names.index(name), name, rows[name].cast(kind)
        )
    return rows


def as_pandas():
    whole = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    return table().to_pandas(types_mapper=whole.get)


def as_polars():
    frame = pl.from_arrow(table().drop_columns("risk"))
    return frame.with_columns(
        risk=pl.Series(table()["risk"].to_pylist(), dtype=pl.Enum(RISK))
    )


def by_pyarrow(path, keys):
    options = {"row_group_size": 16} if not keys else {"partition_cols": keys}
    (pq.write_to_dataset if keys else pq.write_table)(table(), path, **options)
    return path


def by_pandas(path, keys):
    as_pandas().to_parquet(path, partition_cols=keys or None)
    return path


def by_polars(path, keys):
    as_polars().write_parquet(path, partition_by=keys or None, row_group_size=50)
    return path


def by_duckdb(path, keys):
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.register("t", portable())
        options = f", PARTITION_BY ({', '.join(keys)})" if keys else ""
        connection.execute(
            f"COPY t TO '{path}' (FORMAT parquet, PARQUET_VERSION V2{options})"
        )
    return path


def by_delta(path, keys):
    from deltalake import write_deltalake

    write_deltalake(path, portable(user=pa.binary(16)), partition_by=keys or None)
    return path


def by_iceberg(path, keys):
    from pyiceberg.catalog.sql import SqlCatalog

    path.mkdir()
    catalog = SqlCatalog("c", uri=f"sqlite:///{path}/c.db", warehouse=path.as_uri())
    catalog.create_namespace("n")
    rows = portable(small=pa.int32())
    written = catalog.create_table("n.t", rows.schema)
    with written.update_spec() as spec:
        for key in keys:
            spec.add_identity(key)
    written.append(rows)
    return written


WRITERS = [by_pyarrow, by_pandas, by_polars, by_duckdb, by_delta, by_iceberg]
KEYS = [[], ["town", "day"], ["flag", "ratio"], ["local"]]
IN_MEMORY = {
    "arrow": lambda path: table(),
    "pandas": lambda path: as_pandas(),
    "polars": lambda path: as_polars(),
    "polars query": lambda path: as_polars().lazy(),
    "arrow dataset": lambda path: ds.dataset(by_pyarrow(path, [])),
}
ROUTES = IN_MEMORY | {
    " ".join([write.__name__, *keys]): lambda path, w=write, k=keys: w(path, k)
    for write in WRITERS
    for keys in KEYS
}


@pytest.fixture(scope="module", params=ROUTES)
def route(request, tmp_path_factory):
    """An input, and the columns that it has."""
    data = ROUTES[request.param](tmp_path_factory.mktemp("route") / "rows")
    lacking = request.param.startswith(("by_duckdb", "by_delta", "by_iceberg"))
    return data, [name for name in VALUES if not (lacking and name in ARROW_ONLY)]


@pytest.fixture(scope="module")
def database():
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.register("given", table())
        connection.execute(
            f"CREATE TABLE t AS SELECT * REPLACE (risk::ENUM{tuple(RISK)} AS risk) FROM given"
        )
        yield connection


def spelled(name, value):
    """A column and one of its values, in a filter and in SQL."""
    if name == "wait":
        days = str(value / dt.timedelta(1))
        return ("days(wait)", days), ("EPOCH(wait) / 86400", days)
    if name in ("user", "raw"):
        value = str(uuid.UUID(bytes=value)) if name == "user" else value.decode()
    ours = theirs = str(value)
    if isinstance(value, str | dt.date):
        ours, theirs = repr(ours), "'{}'".format(ours.replace("'", "''"))
    cast = f"::ENUM{tuple(RISK)}" if name == "risk" else ""
    return (name, ours), (f'"{name}"', theirs + cast)


@st.composite
def comparisons(draw, names):
    name = draw(st.sampled_from(names))
    symbol = draw(st.sampled_from(["==", "!=", "<", "<=", ">", ">=", "in", "is_null"]))
    (column, ours), (quoted, theirs) = spelled(
        name, draw(st.sampled_from(VALUES[name][1]))
    )
    if symbol == "is_null":
        return f"is_null({column})", f"{quoted} IS NULL"
    if symbol == "in":
        ours, theirs = f"[{ours}]", f"({theirs})"
    # In a filter, a comparison with a missing value is false, also under `not`.
    return f"{column} {symbol} {ours}", f"COALESCE({quoted} {symbol} {theirs}, false)"


def joined(word, a, b):
    return tuple(f"({x}) {word} ({y})" for x, y in zip(a, b))


def filters(names):
    return st.recursive(
        comparisons(names),
        lambda inner: (
            st.builds(joined, st.sampled_from(["and", "or"]), inner, inner)
            | inner.map(lambda pair: tuple(f"not ({text})" for text in pair))
        ),
        max_leaves=3,
    )


def ids(data):
    try:
        source = open_source(data, ["id"], threads=1)
    except fastglm.DataError as error:
        assert "has no rows" in str(error)
        return []
    batches = [batch for chunk in source.chunks for batch in chunk.batches(2**26)]
    return [at for batch in batches for at in batch.table["id"].to_pylist()]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_filter_keeps_the_rows_that_duckdb_does(route, database, drawn):
    data, names = route
    where, sql = drawn.draw(filters(names))
    expected = database.execute(f"SELECT id FROM t WHERE {sql} ORDER BY id").fetchall()
    assert sorted(ids(fastglm.dataset(data, where=where))) == [at for (at,) in expected]


# For each column, a term and the SQL of the columns that it spans.
TERMS = {
    "small": ("small", ["small"]),
    "long": ("C(long)", [f"long = {2**53}", f"long = {2**53 + 1}"]),
    "ratio": ("ratio", ["ratio"]),
    "dose": ("C(dose)", ["dose = 0.2", "dose = 0.7"]),
    "price": ("price", ["price"]),
    "flag": ("flag", ["flag"]),
    "town": ("town", ["town = 'a b/c'", "town = 'it''s'"]),
    "coded": ("coded", ["coded = 'v'", "coded = 'w'"]),
    "raw": ("raw", ["raw = 'cd'", "raw = 'ef'"]),
    "user": (
        "user",
        [f"\"user\" = '{uuid.UUID(bytes=v)}'" for v in VALUES["user"][1][1:]],
    ),
    "day": ("days(day)", ["day - DATE '1970-01-01'"]),
    "local": ("hour(local)", ['HOUR("local")']),
    "stamp": (
        "days(stamp - '2024-03-30')",
        ["EPOCH(stamp - TIMESTAMPTZ '2024-03-30') / 86400"],
    ),
    "wait": ("days(wait)", ["EPOCH(wait) / 86400"]),
    "risk": ("risk", ["risk = 'medium'", "risk = 'high'"]),
}


@pytest.mark.filterwarnings("ignore:Dropped:fastglm.FitWarning")
def test_every_route_gives_the_same_fit_and_scores(route, database):
    data, names = route
    formula = "y ~ " + " + ".join(TERMS[name][0] for name in names)
    columns = ", ".join(f"({sql})::DOUBLE" for name in names for sql in TERMS[name][1])
    X = np.array(
        database.execute(f"SELECT 1, {columns} FROM t ORDER BY id").fetchall(), float
    )
    complete = ~np.isnan(X).any(axis=1)
    b = np.linalg.lstsq(X[complete], table()["y"].to_numpy()[complete])[0]

    model, from_arrow = fastglm.fit(formula, data), fastglm.fit(formula, table())
    assert list(model.coef.index) == list(from_arrow.coef.index)
    np.testing.assert_allclose(model.coef, b, rtol=1e-6)
    np.testing.assert_allclose(model.predict(table()), X @ b, atol=1e-7)
    np.testing.assert_allclose(from_arrow.predict(data), (X @ b)[ids(data)], atol=1e-7)
    scores = database.execute(f"SELECT {model.to_sql('duckdb')} FROM t ORDER BY id")
    np.testing.assert_allclose(
        np.array(scores.fetchall(), float)[:, 0], X @ b, atol=1e-7
    )
