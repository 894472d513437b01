from datetime import UTC, date, datetime
from math import inf, nan

import numpy as np
import pyarrow as pa
import pytest
import sqlglot
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import FormulaError
from fastglm.expressions import evaluate, kind_of, numbers, parse
from fastglm.expressions.sql import DIALECTS, to_number, to_sqlglot
from tests.databases import RUNNING, connected

MOMENTS = [datetime(2023, 12, 31, h, tzinfo=UTC) for h in range(13, 20)] + [None]
TABLE = pa.record_batch(
    {
        "x": [2.5, 0.0, -1.0, nan, None, inf, 1e-12, -3.5],
        "z": pa.array([0.1, 0, 2, 1, 3, None, nan, -2], pa.float32()),
        "k": pa.array([100, 0, -100, 7, None, 3, 2, -1], pa.int8()),
        "id": [2**53 + 1, 2**53, 2**62, 0, None, 1, 2, 3],
        "b": [True, False, None, True, False, None, True, False],
        "g": pa.array(["a", "it's", "\\", None, "B", "é", "a", ""]).dictionary_encode(),
        'odd" name': [1.0] * 8,
        "day": [date(2024, 1, d) for d in range(1, 8)] + [None],
        "at": pa.array(MOMENTS, pa.timestamp("us", "Asia/Tokyo")),
        "shifted": pa.array(MOMENTS, pa.timestamp("us", "+05:30")),
    }
)
KINDS = {field.name: kind_of(field.type) for field in TABLE.schema}
ZONES = {"at": "Asia/Tokyo", "shifted": "+05:30"}
TEXTS = [
    *(f"{name}(x)" for name in ("log", "log1p", "exp", "sqrt", "abs", "floor", "-")),
    *(f"x {symbol} z" for symbol in ("+", "-", "*", "/", "%", "//", "**", "<", "!=")),
    *(
        "k * k * id",
        "k / 3",
        "k % -3",
        "k ** -1",
        "x ** 0",
        "x ** 0.5",
        "- -k",
        "b + b",
    ),
    *("exp(k * 10)", "x - (z - k)", "(-2) ** k", "z == 0.1", "x < inf", "0.1 + 0.2"),
    *("minimum(x, z)", "maximum(k, b)", "clip(x, -1, k)", "is_null(x / x)", "None"),
    *("fill_null(log(x), 9)", "fill_null(id, -1)", "if_else(x > 0, k, None)"),
    *("id == 9007199254740993", "id > 9007199254740992.0", "k in [7, 0.5, 3.0]"),
    *("x not in [0, 2.5]", "k in []", "b in [True]", "not (b and x > 0) or z > 1"),
    *('g == "it\'s"', r"g in ['\\', 'a']", "g < 'a'", "fill_null(g, '; --')"),
    *('`odd" name` + 1', "if_else(b, 'y', g)", "(x > 0) == b", "is_null(not b)"),
    *(f"{f}({t})" for f in ("year", "month", "weekday", "hour") for t in ("day", "at")),
    *("hour(shifted)", "at >= '2024-01-01'", "at < '2023-12-31T15:00Z'", "at > day"),
    *("log2(x)", "log10(k)", "power(k, 2)", "(x > 0) & ~b | (z > 1)", "nfc(g)"),
    *(
        "days(day)",
        "days(at)",
        "days(shifted - at)",
        "days(at - day)",
        "is_null(at - at)",
    ),
    *("days(day - '2024-01')", "days(fill_null(at, '2024-01-01'))", "as_number(k)"),
    *(
        "days(if_else(b, shifted, day))",
        "g == '${x}'",
        "rank(if_else(b, 'y', 'n'), ['y', 'n'])",
    ),
    *("at == shifted", "day in ['2024-01-02']", "year(fill_null(day, '1999-01-01'))"),
]


@pytest.fixture(scope="module", params=RUNNING)
def database(request):
    with connected(request.param) as connection:
        connection.load(pa.Table.from_batches([TABLE]))
        yield connection


def run(database, printer, expr, zones=None):
    dialect = database.dialect
    return database.select(printer(expr, KINDS, dialect, zones).sql(dialect))


def expected(array):
    values = [None if value != value else value for value in array.to_pylist()]
    return [pytest.approx(v, 1e-10, 0) if type(v) is float else v for v in values]


@pytest.mark.parametrize("text", TEXTS)
def test_a_database_gives_what_evaluate_gives(database, text):
    expr = parse(text)
    result = evaluate(expr, TABLE)
    assert run(database, to_sqlglot, expr, ZONES) == expected(result)
    if kind_of(result.type) != "text":
        doubles = run(database, to_number, expr, ZONES)
        assert {type(value) for value in doubles} <= {float, type(None)}
        np.testing.assert_allclose(np.array(doubles, float), numbers(result), 1e-10)


def grow(part):
    forms = [
        *("({} + {})", "({} - {})", "({} * {})", "({} > {})", "minimum({}, {})"),
        *("fill_null({}, {})", "if_else(b, {}, {})", "if_else({} == 0, x, {})"),
        *("sqrt({})", "floor({})", "is_null({})", "({} in [0, 2])", "({} / 4)"),
    ]
    return st.builds(str.format, st.sampled_from(forms), part, part)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.recursive(st.sampled_from([*"xzkb2", "-0.5"]), grow, max_leaves=5))
def test_nested_expressions_agree_with_a_database(database, text):
    expr = parse(text)
    result = run(database, to_sqlglot, expr)
    assert result == expected(evaluate(expr, TABLE))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_names_and_text_stay_text_in_each_dialect(dialect):
    name, value = 'a"`b; --', "it's \\' OR 1=1 --"
    expr = parse(f"`{name.replace('`', '``')}` == {value!r}")
    text = to_sqlglot(expr, {name: "text"}, dialect).sql(dialect)
    back = sqlglot.parse_one(text, dialect=dialect)
    assert [column.name for column in back.find_all(sqlglot.exp.Column)] == [name]
    assert [literal.this for literal in back.find_all(sqlglot.exp.Literal)] == [value]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_parses_its_own_text(dialect):
    for text in TEXTS:
        printed = to_sqlglot(parse(text), KINDS, dialect, ZONES).sql(dialect)
        back = sqlglot.parse_one(printed, dialect=dialect)
        assert {column.name for column in back.find_all(sqlglot.exp.Column)} <= {*KINDS}


def test_a_long_sum_prints_and_a_tower_of_guards_is_refused(database):
    total = run(database, to_number, parse("+".join("k" * 100)))
    assert total[0] == 10_000
    with pytest.raises(FormulaError, match="nests too many"):
        to_number(parse("log(" * 30 + "x" + ")" * 30), KINDS, "duckdb")


def test_an_unknown_dialect_gets_the_nearest_name():
    with pytest.raises(FormulaError, match="'postgres'"):
        to_number(parse("x"), KINDS, "postgresql")
