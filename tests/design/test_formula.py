import pickle
from dataclasses import replace
from math import inf

import formulaic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastglm.design.formula import (
    Key,
    Variable,
    needs_columns,
    parse_formula,
    parse_key,
)
from fastglm.errors import FormulaError
from fastglm.expressions import Column, parse


def names(text, available=()):
    formula = parse_formula(text, available)
    return ["1"] * formula.intercept + [term.name for term in formula.terms]


def formulaic_names(text):
    terms = formulaic.Formula(text).rhs
    return [":".join(factor.expr for factor in term.factors) for term in terms]


@pytest.mark.parametrize(
    "right",
    [
        *("1", "0 + a", "a - 1", "-1 + a", "a + 0 + 1", "a + -1", "b:a + a:b + a"),
        *("a*b*c - a:b:c", "(a + b + c)^2", "(a + b + c)**5", "a/b/c", "b %in% a"),
        *("(a + b)/c", "a:b*c", "np.log( x )+I(x**2)", 'C(g,ref="b"):x', "{x+1}"),
        *("`net gain` + log(`net gain`)", "bs(x,knots=[.5,1.])", "Solar.R + 401k"),
        "scale + exp + C + offset + log + inf + class",
    ],
)
def test_terms_have_the_names_and_order_of_formulaic(right):
    assert names(f"y ~ {right}") == formulaic_names(f"y ~ {right}")


def grow(part):
    forms = [
        "{} + {}",
        "{}:{}",
        "{} * {}",
        "({}) / ({})",
        "({}):({})",
        "({} + e + {})^2",
    ]
    return st.builds(str.format, st.sampled_from(forms), part, part)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.recursive(st.sampled_from("abcd"), grow, max_leaves=6))
def test_any_expansion_agrees_with_formulaic(right):
    try:
        ours = names(f"y ~ {right}")
    except FormulaError as error:
        assert "with itself" in str(error)
    else:
        assert ours == formulaic_names(f"y ~ {right}")


def test_a_formula_is_split_into_its_parts():
    formula = parse_formula("n / t ~ x + offset(log(t)) | firm + a^b + b^a + year(d)")
    assert formula.response == (Variable("n / t", parse("n / t")),)
    assert [term.name for term in formula.terms] == ["x"]
    assert formula.offsets == (Variable("offset(log(t))", parse("log(t)")),)
    assert [key.name for key in formula.absorbed] == ["firm", "a^b", "year(d)"]
    assert pickle.loads(pickle.dumps(formula)) == formula


def test_cbind_gives_its_arguments_in_order():
    response = parse_formula("cbind(`s 1`, n - `s 1`) ~ n").response
    assert [variable.name for variable in response] == ["s 1", "n - `s 1`"]


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("C(x, ref=')', levels=['(', ')'])", {"ref": ")", "levels": ("(", ")")}),
        ("C(x, missing='level', min_count=5)", {"missing_level": True, "min_count": 5}),
        ("i(x, treated, ref=-1)", {"times": Column("treated"), "ref": -1}),
        ("cut(x, [-inf, 0, inf], False)", {"breaks": (-inf, 0, inf), "right": False}),
        ("qcut(x, 4)", {"size": 4}),
        ("bs(x, df=5)", {"size": 5}),
        ("bs(x, knots=[2, 1])", {"breaks": (1.0, 2.0)}),
        ("cr(x, df=4)", {"size": 4}),
        ("poly(x, degree=3)", {"size": 3}),
        ("scale(x)", {}),
    ],
)
def test_a_transform_carries_its_options(term, options):
    (variable,) = parse_formula(f"y ~ {term}").terms[0].variables
    assert variable == Variable(term, Column("x"), term.partition("(")[0], **options)


def test_a_dot_stands_for_the_other_columns():
    assert needs_columns("y ~ . - id")
    assert not needs_columns("y ~ Solar.R + I(x * .5) + `.`")
    available = ("a b", "y", "id", "firm", "x")
    assert names("log(y) ~ .-id | firm", available) == ["1", "a b", "x"]


def test_a_key_is_a_column_or_pairs():
    assert parse_key("`a b` ^ c") == Key("a b^c", (Column("a b"), Column("c")))
    with pytest.raises(FormulaError, match=r"a\^b"):
        parse_key("a:b")


def test_five_thousand_columns_parse_and_cross():
    many = " + ".join(f"x{i}" for i in range(5000))
    assert len(parse_formula(f"y ~ ({many}) * g").terms) == 10_001


REFUSED = {
    "y ~ x^2": "I(x ** 2)",
    "y ~ log(x)**3": "I(log(x) ** 3)",
    "y ~ x * x": "I(x ** 2)",
    "y ~ (a + b)^0.5": "whole number",
    "y ~ 2 * x": "I(2 * x)",
    "y ~ x / 100": "inside I()",
    "y ~ x > 0": "I(x > 0)",
    "y ~ x - z": "I(a - b)",
    "y ~ a * (b - 1)": "outside all brackets",
    "y ~ C(g, Sum)": "ref='b'",
    "y ~ C(g, contr.sum)": "ref='b'",
    "y ~ C(g, reference='b')": "ref='b'",
    "y ~ C(g, ref=b)": "quotes",
    "y ~ C(g, ref='c', levels=['a'])": "not among",
    "y ~ C(g, levels=['a', 'a'])": "twice",
    "y ~ C(g, min_count=0.5)": "whole number",
    "y ~ C()": "arguments",
    "y ~ as.factor(g)": "C(x)",
    "y ~ ns(x, 3)": "cr(x",
    "y ~ poly(x, 2, raw=TRUE)": "I(x ** 2)",
    "y ~ bs(x, df=2)": "from 3",
    "y ~ bs(x, df=5, knots=[1])": "not both",
    "y ~ bs(x, df=5, degree=0)": "from 1 to 5",
    "y ~ cr(x)": "df=",
    "y ~ cut(x, 5)": "qcut",
    "y ~ cut(x, [2, 1])": "increase",
    "y ~ bs(scale(x), df=4)": "stands alone",
    "y ~ I(center(x) ** 2)": "stands alone",
    "y ~ g:offset(x)": "interaction",
    "y ~ g - offset(x)": "offset(-x)",
    "y ~ x * (1 | g)": "added on its own",
    "y ~ x - (1 | g)": "no (1 | g) to subtract",
    "y ~ (x | g)": "(x || g)",
    "y ~ (0 + bs(x) | g)": "one number",
    "y ~ (0 | g)": "one number",
    "y ~ (1 | )": "(0 + x | g)",
    "y ~ (1 | a + b)": "a^b",
    "y ~ (1 | y)": "is the response",
    "y ~ x | a | b": "firm + year",
    "y ~ x | firm[]": "absorbed slope",
    "y ~ x | a +": "absorbed effect",
    "y ~ x + y": "is the response",
    "y ~ Intercept": "Two terms",
    "y ~ `log(x)` + log(x)": "both",
    "scale(y) ~ x": "without scale()",
    "cbind(y) ~ x": "two counts",
    "y + x": "one '~'",
    "~ x": "response is missing",
    "y ~": "y ~ 1",
    "y ~ x +\n": "missing",
    "y ~ x + (z": "')' is missing",
    "y ~ net gain": "backticks",
    "y ~ .": "other columns",
    "y ~ {}": "Cannot read",
    "y ~ " + "*".join("abcdefghijklmnopqrstuvwx"): "more than 10",
    "y ~ (" + "+".join(f"x{i}" for i in range(300)) + ")**9": "too many terms",
    "y ~ " + "(" * 40 + "x" + ")" * 40: "more than 30",
    None: "is text",
}


@pytest.mark.parametrize("text", REFUSED, ids=lambda text: str(text)[:40])
def test_a_bad_formula_is_one_line_with_the_right_spelling(text):
    with pytest.raises(FormulaError) as caught:
        parse_formula(text)
    assert REFUSED[text] in str(caught.value)
    assert str(caught.value).isprintable()


WORDS = "x z C I cut bs i offset ( ( ) ) [ ] { } , = + - * : ^ | . 0 1 2 'a' ` ref in"


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=9), st.booleans())
def test_any_text_parses_or_raises_a_formula_error(words, left):
    text = " ".join(words) + " ~ w" if left else "y ~ " + " ".join(words)
    try:
        assert parse_formula(text, ("x", "z")).response
    except FormulaError as error:
        assert str(error).isprintable()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("C(g, Treatment('b'))", "C(g, ref='b')"),
        ("C(g, Treatment(reference=2), min_count=5)", "C(g, ref=2, min_count=5)"),
        ("C(g, contrasts=contr.treatment(base='b'))", "C(g, ref='b')"),
        ("C(g, contr.treatment)", "C(g)"),
        ("C(Q('unit price'), Treatment())", "C(`unit price`)"),
        ("np.power(x, 2)", "I(x ** 2)"),
        ("I((x > 0) & ~(g == 'a') | flag)", "I(x > 0 and not g == 'a' or flag)"),
        ("I(((x > 0) & flag) == other)", "I((x > 0 and flag) == other)"),
    ],
)
def test_other_libraries_spellings_mean_the_same(theirs, ours):
    (a,), (b,) = (parse_formula(f"y ~ {t}").terms[0].variables for t in (theirs, ours))
    assert a == replace(b, name=a.name)


@pytest.mark.parametrize("term", ["bs(x, knots={})", "cut(x, {})"])
def test_too_many_knots_are_refused_as_the_formula_is_read(term):
    with pytest.raises(FormulaError, match="12,000 numbers, and the limit is 1,00"):
        parse_formula("y ~ " + term.format(list(range(12_000))))


def test_a_dot_leaves_out_a_response_that_is_named_in_another_case():
    assert [term.name for term in parse_formula("Y ~ .", ("y", "x")).terms] == ["x"]
    assert [term.name for term in parse_formula("Y ~ .", ("y", "Y")).terms] == ["y"]
