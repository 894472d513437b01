"""Times in SQL, whatever the zone of the database's session.

A **clock** time has no zone, and an **instant** has one. Spark's plain `TIMESTAMP` is an
instant, and each cast between the two would pass through the session's zone.
"""

import re
from collections.abc import Mapping

from fastglm.errors import FormulaError
from fastglm.expressions.kinds import moment
from fastglm.expressions.sql_nodes import Node, binary, cast_to, exp, function, operand
from fastglm.expressions.tree import Column, Literal

_OFFSET = re.compile(r"([+-])(\d\d):?(\d\d)")


def clock_type(dialect: str) -> str:
    """sqlglot's name for the type of a time without a zone."""
    return "TIMESTAMPNTZ" if dialect == "spark" else "TIMESTAMP"


def instant(text: str) -> Node:
    """The instant that ISO text with an offset spells."""
    return cast_to(exp.Literal.string(text), "TIMESTAMPTZ")


def _clock_constant(text: str, dialect: str) -> Node:
    return cast_to(exp.Literal.string(text), clock_type(dialect))


def _interval(amount: object, unit: str) -> Node:
    return exp.Interval(this=exp.Literal.string(amount), unit=exp.var(unit))


def _named(zone: str) -> tuple[Node, int]:
    """A zone's name, and minutes to add: databases disagree on the sign of `+02:00`."""
    if not (offset := _OFFSET.fullmatch(zone)):
        return exp.Literal.string(zone), 0
    minutes = 60 * int(offset[2]) + int(offset[3])
    return exp.Literal.string("UTC"), minutes if offset[1] == "+" else -minutes


def _later(time: Node, minutes: int) -> Node:
    if not minutes:
        return time
    return binary("+" if minutes > 0 else "-", time, _interval(abs(minutes), "MINUTE"))


def clock(expr: Column | Literal, zones: Mapping[str, str], dialect: str) -> Node:
    """A time without a zone: for a zoned column, that on its own clock."""
    if isinstance(expr, Literal):
        when = moment(expr.value)
        if when.tzinfo:
            raise FormulaError(
                f"In SQL, {expr.value!r} can be compared only with a column whose "
                "time zone is known: leave the zone out."
            )
        return _clock_constant(when.isoformat(" "), dialect)
    node = exp.column(expr.name, quoted=True)
    if not (zone := zones.get(expr.name)):
        return cast_to(node, clock_type(dialect))
    name, minutes = _named(zone)
    if dialect != "spark":
        local = cast_to(exp.AtTimeZone(this=node, zone=name), "TIMESTAMP")
        return _later(local, minutes)
    # By its count from 1970, as the session's clock shows one hour twice each autumn.
    elapsed = binary(
        "*", function("UNIX_MICROS", node), _interval("0.000001", "SECOND")
    )
    utc = binary("+", _clock_constant("1970-01-01", dialect), elapsed)
    return _later(
        function("CONVERT_TIMEZONE", exp.Literal.string("UTC"), name, utc), minutes
    )


def in_zone(time: Node, zone: str, dialect: str) -> Node:
    """The instant at which a zone's clock shows a time."""
    name, minutes = _named(zone)
    time = _later(time, -minutes)
    if dialect == "spark":
        spelled = function(
            "CONCAT", cast_to(time, "TEXT"), exp.Literal.string(" "), name
        )
        return cast_to(spelled, "TIMESTAMPTZ")
    if dialect == "bigquery":
        return function("TIMESTAMP", time, name)
    if dialect == "snowflake":
        utc = function("CONVERT_TIMEZONE", name, exp.Literal.string("UTC"), time)
        spelled = function(
            "CONCAT", cast_to(utc, "TEXT"), exp.Literal.string(" +00:00")
        )
        return cast_to(spelled, "TIMESTAMPTZ")
    return exp.Paren(this=exp.AtTimeZone(this=operand(time), zone=name))


def _extract(field: str, time: Node, to: str) -> Node:
    return cast_to(exp.Extract(this=exp.var(field), expression=time), to)


def instant_seconds(time: Node, dialect: str) -> Node:
    """The seconds from 1970 to an instant, as a DOUBLE."""
    if dialect in ("duckdb", "postgres"):
        return _extract("EPOCH", time, "DOUBLE")
    if dialect == "snowflake":
        return binary("/", _extract("EPOCH_MICROSECOND", time, "DOUBLE"), 1e6)
    return binary("/", cast_to(function("UNIX_MICROS", time), "DOUBLE"), 1e6)


def clock_seconds(time: Node, dialect: str) -> Node:
    """The seconds from 1970 to a time without a zone, as a DOUBLE."""
    if dialect == "spark":
        return _spark_seconds(binary("-", time, _clock_constant("1970-01-01", dialect)))
    if dialect == "bigquery":
        time = function("TIMESTAMP", time)
    return instant_seconds(time, dialect)


def duration_seconds(column: str, dialect: str) -> Node:
    """The seconds of a column of intervals, as a DOUBLE."""
    node = exp.column(column, quoted=True)
    if dialect == "spark":  # The sum counts in seconds, and refuses a plain integer.
        return _spark_seconds(binary("+", node, _interval(0, "SECOND")))
    if dialect in ("duckdb", "postgres"):
        return _extract("EPOCH", node, "DOUBLE")
    raise FormulaError(
        f"Column {column!r} holds durations, which to_sql cannot read in {dialect}: "
        "store it as a number of days."
    )


def _spark_seconds(interval: Node) -> Node:
    exact = exp.Cast(this=interval, to=exp.DataType.build("DECIMAL(38, 6)"))
    return cast_to(exact, "DOUBLE")


def calendar(name: str, time: Node, dialect: str) -> Node:
    """The year, month, weekday (Monday is 0) or hour of a time without a zone."""
    if name != "weekday":
        return _extract(name.upper(), time, "BIGINT")
    if dialect == "spark":
        return function("WEEKDAY", time)
    if dialect == "bigquery":  # Sunday is 1.
        shifted = binary("+", _extract("DAYOFWEEK", time, "BIGINT"), exp.convert(5))
        return function("MOD", shifted, exp.convert(7))
    field = "DAYOFWEEKISO" if dialect == "snowflake" else "ISODOW"
    return binary("-", _extract(field, time, "BIGINT"), exp.convert(1))
