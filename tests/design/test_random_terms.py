import pytest

from fastglm.design.formula import parse_formula


@pytest.mark.parametrize(
    ("text", "terms", "intercept", "random"),
    [
        ("y ~ (1 | g)", [], True, ["g"]),
        ("y ~ (1|g) + x + (0 + x | g)", ["x"], True, ["g", "x | g"]),
        ("y ~ (1|g) + (1|h) - 1", [], False, ["g", "h"]),
        ("y ~ 0 + (a + b):c + (x - 1 | g)", ["a:c", "b:c"], False, ["x | g"]),
        ("y ~ (1 + log(x) || g)", [], True, ["g", "log(x) | g"]),
        ("y ~ (1 + x || g) + z - (1 | g)", ["z"], True, ["x | g"]),
        ("y ~ (1 | a/b/c)", [], True, ["a", "a^b", "a^b^c"]),
        ("y ~ (1 | a:b) + (1 | b^a) + (0 + x | b:a)", [], True, ["a^b", "x | a^b"]),
        ("y ~ (1 | year(day)) + (1 | `a b`)", [], True, ["year(day)", "a b"]),
        ("y ~ I((a > 0) | (b > 0))", ["I((a > 0) | (b > 0))"], True, []),
        ("y ~ (a + b) | g", ["a", "b"], True, []),
    ],
)
def test_random_effects_have_the_grammar_of_lme4(text, terms, intercept, random):
    formula = parse_formula(text)
    assert [term.name for term in formula.terms] == terms
    assert formula.intercept == intercept
    assert [effect.name for effect in formula.random] == random


def test_a_dot_leaves_out_the_groups():
    formula = parse_formula("y ~ . + (1 | a/b)", ("y", "a", "b", "x"))
    assert [term.name for term in formula.terms] == ["x"]
