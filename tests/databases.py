"""Real databases for the tests of SQL. Each holds one table, `t`."""

import os
from contextlib import contextmanager

import pyarrow as pa
import pytest

POSTGRES = os.environ.get("FASTGLM_TEST_POSTGRES")
_NEEDS_SERVER = pytest.mark.skipif(
    not POSTGRES, reason="FASTGLM_TEST_POSTGRES holds no connection string"
)
RUNNING = ["duckdb", pytest.param("postgres", marks=_NEEDS_SERVER)]
_TYPES = {
    pa.float64(): "float8",
    pa.float32(): "float4",
    pa.int8(): "int2",
    pa.int32(): "int4",
    pa.int64(): "int8",
    pa.uint64(): "numeric",
    pa.bool_(): "boolean",
    pa.date32(): "date",
    pa.string(): "text",
    pa.large_string(): "text",
}


def _postgres_type(kind):
    if pa.types.is_timestamp(kind):
        return "timestamptz" if kind.tz else "timestamp"
    return _TYPES[kind.value_type if pa.types.is_dictionary(kind) else kind]


class Database:
    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection
        connection.execute("SET TimeZone = 'America/Lima'")

    def load(self, table):
        table = table.append_column("position", pa.array(range(len(table))))
        self.connection.execute("DROP TABLE IF EXISTS t")
        if self.dialect == "duckdb":
            self.connection.from_arrow(table).create("t")
            return
        columns = ", ".join(
            '"{}" {}'.format(f.name.replace('"', '""'), _postgres_type(f.type))
            for f in table.schema
        )
        self.connection.execute(f"CREATE TABLE t ({columns})")
        with self.connection.cursor().copy("COPY t FROM STDIN") as copy:
            for row in table.to_pylist():
                copy.write_row(list(row.values()))

    def select(self, expression):
        query = f'SELECT {expression} FROM t ORDER BY "position"'
        return [value for (value,) in self.connection.execute(query).fetchall()]


@contextmanager
def connected(dialect):
    if dialect == "duckdb":
        import duckdb

        with duckdb.connect() as connection:
            yield Database(dialect, connection)
        return
    import psycopg

    with psycopg.connect(POSTGRES, autocommit=True) as connection:
        connection.execute("SET search_path = pg_temp")  # no table outlives the test
        connection.execute("SET jit = off")
        yield Database(dialect, connection)
