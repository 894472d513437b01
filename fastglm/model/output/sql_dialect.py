"""The pieces of a prediction's SQL that depend on the database.

sqlglot prints every name, level and expression. The pieces are then joined as text,
which stays quick and shallow for models with thousands of terms.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from fastglm.errors import choose, require
from fastglm.expressions.sql import DIALECTS, Node, double, exp
from fastglm.expressions.sql_labels import text_constant

# A sum of more terms is bracketed into a tree, since parsers limit their depth.
FLAT_TERMS = 16
_ALIASES = {"postgresql": "postgres"}
# The arguments for which EXP is a normal float.
_EXP_RANGE = (-708.0, 709.78)


def case(branches: Iterable[tuple[str, str]], default: str, subject: str = "") -> str:
    """The value of the first branch that holds, or that equals `subject`."""
    listed = "".join(f" WHEN {test} THEN {value}" for test, value in branches)
    head = f"CASE {subject}".rstrip()
    return f"{head}{listed} ELSE {default} END" if listed else default


def total(terms: Sequence[str]) -> str:
    """The sum of one term or more, as an operand."""
    while len(terms) > 1:
        runs = (terms[at : at + FLAT_TERMS] for at in range(0, len(terms), FLAT_TERMS))
        terms = [f"({' + '.join(run)})" for run in runs]
    return terms[0]


class Dialect:
    """Writes operands for one database.

    `columns` are names that it must not hide, and `zones` their time zones in the fit.
    """

    case = staticmethod(case)
    total = staticmethod(total)

    def __init__(
        self,
        name: str,
        columns: Collection[str] = (),
        zones: Mapping[str, str] | None = None,
    ) -> None:
        self.zones = zones or {}
        spelled = _ALIASES.get(str(name).lower(), str(name).lower())
        self.name = choose("dialect", spelled, DIALECTS)
        dialect = require("sqlglot", "sql").Dialect.get_or_raise(self.name)
        self._generator = dialect.generator()
        self._double = self.print(exp.DataType.build("DOUBLE"))
        self._prefix, self._bound = "fastglm_", itertools.count(1)
        while any(column.lower().startswith(self._prefix) for column in columns):
            self._prefix += "_"

    def print(self, node: Node) -> str:
        """A sqlglot node's text."""
        return self._generator.generate(node)

    def cast(self, operand: str, kind: str) -> str:
        """The operand in the type that sqlglot calls `kind`."""
        return f"CAST({operand} AS {self.print(exp.DataType.build(kind))})"

    def number(self, value: float) -> str:
        """A DOUBLE, exactly."""
        if not math.isfinite(value):
            return self.print(double(float(value)))
        digits = repr(float(value) + 0.0)
        digits = digits if "e" in digits else f"{digits}e0"
        if self.name in ("postgres", "snowflake"):  # they read any digits as a decimal
            return f"CAST({digits} AS {self._double})"
        return f"({digits})" if value < 0 else digits

    def text(self, value: str) -> str:
        """Text, which stays text whatever it holds."""
        return self.print(text_constant(value))

    def constant(self, value: Any) -> str:
        """A level."""
        if isinstance(value, str):
            return self.text(value)
        return self.number(value) if isinstance(value, float) else str(value).upper()

    def clip(self, x: str, low: float, high: float) -> str:
        """An operand that is not NULL, held within bounds."""
        return f"LEAST(GREATEST({x}, {self.number(low)}), {self.number(high)})"

    def exp(self, x: str) -> str:
        """EXP, where a database would raise on overflow or underflow too."""
        ieee = self.name in ("duckdb", "spark")
        return f"EXP({x if ieee else self.clip(x, *_EXP_RANGE)})"

    def polynomial(self, rising: Sequence[float], t: str) -> str:
        """A polynomial in `t`, by Horner's rule within each four coefficients."""
        *lower, top = rising[:4]
        text = self.number(top)
        for coefficient in reversed(lower):
            text = f"({text} * {t} + {self.number(coefficient)})"
        if len(rising) <= 4:
            return text
        return f"({self.polynomial(rising[4:], t)}{f' * {t}' * 4} + {text})"

    def failure(self, message: str, value: str) -> str:
        """A DOUBLE that stops the query and shows `value`; NULL in Snowflake."""
        shown = f"COALESCE({self.cast(value, 'TEXT')}, 'NULL')"
        text = f"{self.text(f'fastglm: {message}: ')} || {shown}"
        return {
            "duckdb": f"ERROR({text})",
            "bigquery": f"ERROR({text})",
            "spark": f"RAISE_ERROR({text})",
            "postgres": self.cast(text, "DOUBLE"),  # its error quotes the text
        }.get(self.name, "NULL")

    def let(self, values: Sequence[str], body: Callable[[list[str]], str]) -> str:
        """`body` of short names for DOUBLE values, each of which is computed once."""
        row, places = f"{self._prefix}{next(self._bound)}", range(len(values))
        listed = ", ".join(values)
        if self.name == "duckdb":
            inner = body([f"{row}[{at + 1}]" for at in places])
            return f"LIST_TRANSFORM([[{listed}]], LAMBDA {row}: {inner})[1]"
        if self.name == "spark":
            inner = body([f"{row}[{at}]" for at in places])
            return f"TRANSFORM(ARRAY(ARRAY({listed})), {row} -> {inner})[0]"
        if self.name == "snowflake":
            inner = body([self.cast(f"GET({row}, {at})", "DOUBLE") for at in places])
            found = f"GET(TRANSFORM([[{listed}]], {row} -> {inner}), 0)"
            return self.cast(found, "DOUBLE")
        names = [f"{row}_{at}" for at in places]
        named = ", ".join(f"{value} AS {name}" for value, name in zip(values, names))
        if self.name == "bigquery":
            return f"(SELECT {body(names)} FROM UNNEST([STRUCT({named})]))"
        # OFFSET keeps PostgreSQL from copying each value to all its uses.
        return f"(SELECT {body(names)} FROM (SELECT {named} OFFSET 0) AS {row})"
