import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.errors import FormulaError
from fastglm.expressions import (
    Call,
    Column,
    Literal,
    columns,
    parse,
    result_kind,
    tree,
    unparse,
)

KINDS = {"x": "number", "k": "integer", "b": "boolean", "g": "text", "t": "time"}


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("np.log(x)", "log(x)"),
        ("I(x + 1)", "x + 1"),
        ("2 * x^2 + 1", "2 * (x ** 2) + 1"),
        ("0 < x <= 1", "0 < x and x <= 1"),
        ("x // 2", "floor(x / 2)"),
        ("-inf < x < inf", "-np.inf < x and x < np.inf"),
        ("clip(x, 0, None)", "clip(x, 0, inf)"),
        ("g in ('a', \"b\")", "g in ['a', 'b']"),
        ("  x\n + 1", "x + 1"),
    ],
)
def test_spellings_of_one_meaning_give_one_tree(text, meaning):
    assert parse(text) == parse(meaning)


@pytest.mark.parametrize(
    "name", ["log", "C", "Solar.R", "class", "lambda", "inf", "µg", "ﬁt", "आय", ".x"]
)
def test_a_bare_name_is_a_column(name):
    assert parse(f"log({name})") == Call("log", (Column(name),))
    assert parse(f"{name} > 2") == Call(">", (Column(name), Literal(2)))


def test_text_keeps_what_would_be_syntax_outside_it():
    assert parse("`a 'b` == '`^&('").args == (Column("a 'b"), Literal("`^&("))


def test_columns_are_listed_once_in_order():
    assert columns(parse("b + log(a) * b + 1")) == ("b", "a")


def test_literals_of_different_kinds_differ():
    assert len({Literal(1), Literal(1.0), Literal(True)}) == 3


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("x > 1 & k < 2", "'and'"),
        ("x > 1 | b", "'or'"),
        ("~x > 1", "'not'"),
        ("x > 1 AND b", "lower case"),
        ("x = 1", "'=='"),
        ("x is None", "is_null"),
        ("x == None", "is_null"),
        ("1 if b else 2", "if_else"),
        ("ifelse(b, 1, 2)", "if_else"),
        ("lgo(x)", "'log'"),
        ("x - x.mean()", "center"),
        ("log(x, 2)", r"log\(x\)"),
        ("g == west or g in [east]", "quotes"),
        ("net gain", "backticks"),
        ("log(2x)", "backticks"),
        ("(x", "missing"),
        ("x)", "closes nothing"),
        ("`x", "never closed"),
        ("x[0]", "not in the expression language"),
        ("open('f', 'w').write('1')", "no methods"),
        ("", "empty"),
        (3, "is text"),
        pytest.param("(" * 200 + "x" + ")" * 200, "100", id="brackets"),
        pytest.param("+".join("x" * 20_000), "100", id="chain"),
        pytest.param("-" * 20_000 + "x", "100", id="signs"),
        pytest.param("x" * 1_000_001, "longer", id="length"),
        pytest.param("1" * 5_000, "Cannot read", id="digits"),
        ("0 < (0 < x < 1) < 2", "chains"),
    ],
)
def test_what_the_language_lacks_is_one_line_with_the_right_spelling(text, hint):
    with pytest.raises(FormulaError, match=hint) as caught:
        parse(text)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 400


def test_the_deepest_expression_survives_pickle_and_text():
    expr = parse("+".join("x" * 100))
    assert pickle.loads(pickle.dumps(expr)) == parse(unparse(expr)) == expr


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("k + k", "number"),
        ("fill_null(k, 0)", "integer"),
        ("if_else(b, k, x)", "number"),
        ("if_else(b, g, None)", "text"),
        ("minimum(k, 9)", "integer"),
        ("weekday(t)", "integer"),
        ("t >= '2020-01-01' and g in ['a']", "boolean"),
        ("fill_null(t, '2020-01-01')", "time"),
    ],
)
def test_the_kind_is_known_without_rows(text, kind):
    assert result_kind(parse(text), KINDS) == kind


@pytest.mark.parametrize(
    "text",
    [
        "log(g)",
        "g == 1",
        "k in ['1']",
        "t > 2020",
        "t > 'May'",
        "t + t",
        "year(k)",
        "x and b",
        "t == g",
        "if_else(b, g, 1)",
        "if_else(x, 1, 2)",
        "xx",
    ],
)
def test_a_column_used_against_its_kind_is_refused(text):
    with pytest.raises(FormulaError):
        result_kind(parse(text), KINDS)


values = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text()
leaves = st.builds(Column, st.text(min_size=1)) | st.builds(Literal, values)


def calls(args):
    def call(names, *operands):
        return st.builds(Call, st.sampled_from(names), st.tuples(*operands))

    binary = [*tree.ARITHMETIC[:-1], *tree.COMPARISONS, "and", "or", "minimum"]
    return (
        call(binary, args, args)
        | call(["not", "log"], args)
        | call(["neg"], args.filter(lambda arg: not isinstance(arg, Literal)))
        | call(tree.MEMBERSHIP, args, st.builds(Literal, st.tuples(values, values)))
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.recursive(leaves | st.just(Literal(-math.inf)), calls, max_leaves=8))
def test_unparsed_text_parses_to_the_same_tree(expr):
    assert parse(unparse(expr)) == expr
