import itertools

import formulaic
import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastglm.design.coding import codings
from fastglm.design.formula import parse_formula

FACTORS = frozenset("abcd")
FRAME = pd.DataFrame(
    {name: pd.Categorical(list("pqr")) for name in FACTORS}
    | {name: [1.0, 2.0, 4.0] for name in "xyz"}
)


def labels(name, drops):
    if name not in FACTORS:
        return [name]
    return (
        [f"{name}[T.{v}]" for v in "qr"] if drops else [f"{name}[{v}]" for v in "pqr"]
    )


def column_names(text):
    formula = parse_formula(text)
    names = ["Intercept"] * formula.intercept
    for pieces in codings(formula.terms, formula.intercept, FACTORS):
        for piece in pieces:
            each = [labels(variable.name, drops) for variable, drops in piece]
            # The first variable varies fastest.
            names += [":".join(p[::-1]) for p in itertools.product(*each[::-1])]
    return names


term = st.lists(st.sampled_from("abcdxz"), min_size=1, max_size=4, unique=True)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(term, min_size=1, max_size=5), st.sampled_from("01"))
@example([["a", "b", "c", "d"]], "1")
@example([["a", "b", "c", "d"]], "0")
@example([["x", "a"], ["b"], ["a"]], "0")
def test_columns_are_those_of_formulaic(terms, intercept):
    text = f"y ~ {intercept} + " + " + ".join(map(":".join, terms))
    assert column_names(text) == list(formulaic.model_matrix(text, FRAME).rhs.columns)
