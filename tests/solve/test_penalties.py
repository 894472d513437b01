"""A penalty's arguments are checked before any row is read."""

import pytest

import fastglm
from fastglm import ElasticNet, GroupLasso, Lasso, Ridge
from fastglm.design.formula import parse_formula


@pytest.mark.parametrize("kind", [Ridge, Lasso, ElasticNet, GroupLasso])
@pytest.mark.parametrize("alpha", [-1, float("nan"), float("inf"), "0.1", None, [1]])
def test_alpha_is_a_number_from_zero_up(kind, alpha):
    with pytest.raises(fastglm.Error, match="alpha must be a number, 0 or more"):
        kind(alpha)


@pytest.mark.parametrize("options", [{"free": "agee"}, {"weights": {"agee": 2}}])
def test_an_unknown_term_gets_a_suggestion(options):
    with pytest.raises(fastglm.FormulaError, match="Did you mean 'age'"):
        fastglm.fit("y ~ age", "no such file", penalty=Lasso(1, **options))


def test_a_term_is_found_whatever_its_spaces_and_order():
    penalty = Ridge(1, free=["g:x", "Intercept"], weights={"bs(x,df=4)": 3})
    formula = parse_formula("y ~ z + bs(x, df=4) + x:g", ())
    assert penalty.term_weights(formula).tolist() == [1, 3, 0, 0]
