from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fastglm
from fastglm.model.inference.nesting import outside
from tests.fitting.reference import fit, frame, glm, matrix, with_classes

DATA = with_classes(frame(400)).assign(town=lambda d: d.g + d.f.astype(str))


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_term_tests_are_wald_statistics_under_the_models_covariance(cov):
    model = fit("y ~ x + g + I(2 * x)", DATA, family="poisson", cov=cov)
    names, tests = ["g[T.b]", "g[T.c]"], model.term_tests()
    b = model.coef[names]
    wald = b @ np.linalg.solve(model.cov.loc[names, names], b)
    assert tests.loc["g"].tolist() == pytest.approx([wald, 2, stats.chi2.sf(wald, 2)])
    assert tests.df["I(2 * x)"] == 0
    assert np.isnan(tests.p_value["I(2 * x)"])


def test_a_multinomial_term_is_tested_in_every_class_and_few_clusters_cannot():
    assert fit("k ~ x + g", DATA, family="multinomial").term_tests().df.tolist() == [
        2,
        4,
    ]
    few = fit("y ~ poly(x, 4)", DATA, cluster="g")
    assert few.term_tests().statistic.isna().all()


@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
def test_the_likelihood_ratio_is_chi_square_or_f(family):
    small, large = (glm(DATA.y, matrix(DATA, *c), family) for c in ("x", "xg"))
    gain = (small.deviance - large.deviance) / large.scale
    p = stats.chi2.sf(gain, 2) if family == "poisson" else stats.f.sf(gain / 2, 2, 396)
    one, other = (fit(f, DATA, family=family) for f in ("y ~ x", "y ~ x + g"))
    assert one.lr_test(other).p_value == pytest.approx(p, rel=1e-3)
    assert other.lr_test(one).df == 2


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("x", "bs(x, df=5)"),
        ("x + I(x ** 2)", "poly(x, 3)"),
        ("scale(x)", "cr(x, df=4)"),
        ("bs(x, df=4)", "bs(x, df=6)"),
        ("cr(x, df=3)", "bs(x, df=4)"),
        ("I(x + z)", "x + z"),
        ("I(x * z)", "x * z"),
        ("offset(x)", "x"),
        ("log(f)", "C(f)"),
        ("x", "poly(x, 2)"),
        ("poly(x, 3)", "bs(x, df=4)"),
        ("bs(x, df=3)", "poly(x, 4)"),
        ("cr(x, df=3)", "cr(x, df=5)"),
        ("poly(x, 2) * g", "bs(x, df=4) * g"),
        ("x", "I(x + z) + I(x - z)"),
        ("C(f)", "x + poly(f, 2)"),
        ("C(x > 0)", "I(x > 0) + z"),
        ("I(g == 'a')", "g"),
        ("f * x", "C(f) * scale(x)"),
        ("g:x", "x + i(g, x, ref='a') + z"),
        ("C(town, min_count=47)", "town"),
        ("C(town, min_count=47)", "C(town, min_count=42)"),
        ("x | g", "x | g^f"),
        ("g * C(f)", "x | g^f"),
        ("x | g", "x + g + z"),
        ("cut(f, [-1, 1, 9])", "C(f)"),
        ("g + x", "g * x"),
        ("x", "g:x"),
        ("qcut(x, 2)", "qcut(x, 4)"),
        ("I(x > 0)", "cut(x, [-1, 0, 0.5, 1])"),
        ("x + C(f)", "x + z | f"),
        ("1", "0 + g"),
    ],
)
def test_nested_models_may_be_spelled_differently(small, large):
    few, many = (
        fit(f"y ~ {terms}", DATA, family="poisson") for terms in (small, large)
    )
    assert few.lr_test(many).statistic == pytest.approx(few.deviance - many.deviance)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("z", "x + g"),
        ("log(z)", "x + z"),
        ("x:z", "x + z"),
        ("g", "x + z + C(f)"),
        ("bs(z, df=4)", "x + bs(z, df=5)"),
        ("qcut(z, 3)", "x + qcut(z, 4)"),
        ("z", "x + qcut(z, 4)"),
        ("g:z", "x + g + z + w"),
        ("z + offset(w)", "x + z"),
        ("g", "town"),
        ("g", "C(f)"),
        ("x | g", "x | town"),
        ("x", "I(x + z) + w"),
        ("C(f)", "f + x + z + w + o"),
        ("f", "C(f, min_count=1000) + x + z"),
        ("C(f)", "cut(f, [-1, 1, 9]) + x + z + w"),
        ("poly(x, 2)", "cr(x, df=5)"),
        ("cr(x, df=4)", "cr(x, df=5)"),
        ("1", "0 + bs(x, df=4)"),
        ("0 + x", "0 + scale(x) + z"),
        ("x", "i(g, x, ref='a')"),
        ("I(f >= 1)", "cut(f, [-1, 1, 9]) + x"),
        ("I(x > 0.3)", "cut(x, [-1, 0, 0.5, 1])"),
    ],
)
def test_models_that_are_not_nested_are_refused(small, large):
    few, many = (
        fit(f"y ~ {terms}", DATA, family="poisson") for terms in (small, large)
    )
    with pytest.raises(fastglm.FormulaError, match="cannot reproduce"):
        few.lr_test(many)


def test_other_rows_responses_weights_or_families_are_refused():
    large = fit("y ~ x + z", DATA)
    for other in (
        fit("y ~ x", DATA[1:]),
        fit("w ~ x", DATA),
        fit("y ~ x", DATA, weights="w"),
    ):
        with pytest.raises(fastglm.DataError, match="different rows"):
            other.lr_test(large)
    with pytest.raises(fastglm.FormulaError, match="same family"):
        fit("y ~ x", DATA, family="poisson").lr_test(large)
    one, other = (fit(f, DATA, family="multinomial") for f in ("g ~ x", "k ~ x + z"))
    with pytest.raises(fastglm.DataError, match="responses"):
        one.lr_test(other)


def test_a_user_can_vouch_for_nesting_that_only_the_rows_show():
    few, many = (fit(f"y ~ {t}", DATA, family="poisson") for t in ("g", "town"))
    test = few.lr_test(many, assume_nested=True)
    assert test.statistic == pytest.approx(few.deviance - many.deviance)
    worse = fit("x ~ g", DATA), fit("x ~ I(x > 0)", DATA)
    with pytest.raises(fastglm.FormulaError, match="at least as well"):
        worse[0].lr_test(worse[1], assume_nested=True)


TERMS = [
    *("x", "z", "f", "g", "C(f)", "I(x + z)", "I(x ** 2)", "I(x > 0)", "scale(x)"),
    *("poly(x, 2)", "bs(x, df=4)", "cr(x, df=3)", "cr(x, df=5)", "poly(f, 2)", "g:x"),
    *("qcut(x, 2)", "qcut(x, 4)", "cut(x, [-9, 0, 9])", "i(g, x, ref='a')", "f:x"),
    *("g:bs(x, df=4)", "C(f):scale(x)", "g:C(f)", "g:f", "i(f, ref=1)"),
]
TERM_SETS = st.tuples(
    st.sampled_from("01"), st.sets(st.sampled_from(TERMS), max_size=4)
)


@settings(max_examples=20)
@given(TERM_SETS)
def test_terms_shown_to_be_nested_are_reproduced_on_the_rows(terms):
    right = " + ".join([terms[0], "w", *sorted(terms[1])])
    large = fit(f"o ~ {right}", DATA)
    for term in TERMS:
        small = alone(term)
        if not outside(small.state.design, large.state.design):
            fitted = DATA.assign(o=small.predict(DATA))
            assert fit(f"o ~ {right}", fitted).deviance < 1e-12, term


@cache
def alone(term):
    return fit(f"y ~ 0 + {term}", DATA)


@pytest.mark.parametrize("options", [{}, {"cluster": "town", "family": "poisson"}])
def test_a_term_is_tested_under_f_where_the_table_uses_t(options):
    model = fit("y ~ x + g", DATA, **options)
    tests, df = model.term_tests(), DATA.town.nunique() - 1 if options else 396
    assert tests.p_value["x"] == pytest.approx(model.table().p_value["x"])
    assert tests.p_value["g"] == pytest.approx(
        stats.f.sf(tests.statistic["g"] / 2, 2, df)
    )
