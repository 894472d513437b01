import numpy as np
import pytest
from scipy import stats

import fastglm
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
        ("g", "town"),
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
