"""`update`, `drop1` and `add1` give what separate fits give."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

import fastglm
from fastglm.design.formula import parse_formula
from fastglm.design.rewriting import updated

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


def policies(rows=2_000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.normal(size=rows) for name in "xz"})
    for name in "abc":
        frame[name] = rng.choice(list("pqr"), rows, p=[0.2, 0.5, 0.3])
    mean = np.exp(0.4 * frame.x + 0.3 * (frame.a == "q")) * rng.gamma(4, 0.25, rows)
    return frame.assign(y=rng.poisson(mean), w=rng.uniform(1, 2, rows), copy=frame.x)


@pytest.mark.parametrize(
    ("formula", "change", "expected"),
    [
        ("y ~ a*b", None, "y ~ a*b"),
        ("y ~ a*b | f", "+ x", "y ~ a*b + x | f"),
        ("y ~ a", "x", "y ~ a + x"),
        ("y ~ a | f | d ~ z", "| g", "y ~ a | g | d ~ z"),
        ("y ~ a | d ~ z", ". ~ . + x | f", "y ~ a + x | f | d ~ z"),
        ("y ~ a | f | d ~ z", ". ~ . | d ~ w", "y ~ a | f | d ~ w"),
        ("y ~ a | f", "| d ~ z", "y ~ a | f | d ~ z"),
        ("y ~ a |f|d ~ z", "| . + g", "y ~ a | f + g |d ~ z"),
        ("y ~ a | f | d ~ z", "y ~ a + d | f", "y ~ a + d | f"),
        ("y ~ x", "- x", "y ~ 1"),
        ("y ~ x + offset(log(w))", "- 1", "y ~ 0 + x + offset(log(w))"),
        ("y ~ a + b", ". ~ .^2", "y ~ (a + b)^2"),
        ("y ~ a | f", "z ~ b", "z ~ b"),
        ("y ~ a | f", "| g", "y ~ a | g"),
        ("y ~ `a b`:log(`a b`) + x + z", "- z", "y ~ x + `a b`:log(`a b`)"),
        ("y ~ s(x) + z + (1 | g)", "- z", "y ~ s(x) + (1 | g)"),
        ("y ~ x + z | f | d ~ u", "- z", "y ~ x | f | d ~ u"),
    ],
)
def test_a_change_is_written_into_the_formula(formula, change, expected):
    assert updated(parse_formula(formula), change) == expected


def test_update_keeps_the_options_of_a_saved_model(tmp_path):
    old, new = policies()[[*"yxabw"]], policies(3_000, 1)
    options = {"family": "quasipoisson", "link": "sqrt", "weights": "1 / w"}
    options |= {"cluster": "c", "reference": "largest", "missing": "error"}
    fastglm.fit("y ~ . - b", old.assign(c=old.index % 3), **options).save(
        tmp_path / "m"
    )
    model = fastglm.load(tmp_path / "m")
    found, alone = (
        model.update("+ z", new),
        fastglm.fit("y ~ x + a + c + z", new, **options),
    )
    pd.testing.assert_frame_equal(found.table(), alone.table(), rtol=1e-3, atol=1e-5)
    with pytest.raises(fastglm.DataError, match="x is missing"):
        model.update(None, new.assign(x=new.x.shift()))
    assert model.update(None, new.assign(x=new.x.shift()), missing="drop").nobs == 2_999


@pytest.mark.parametrize(
    ("formula", "family", "rows", "smaller"),
    [
        ("x + a + b", "poisson", 120_000, {"x": "a + b", "a": "x + b", "b": "x + a"}),
        ("x * a + z", "poisson", 2_000, {"z": "x * a", "x:a": "x + a + z"}),
        ("0 + a + b", "poisson", 2_000, {"a": "0 + b", "b": "0 + a"}),
        ("a:b + a:c", "poisson", 2_000, {"a:b": "a:c", "a:c": "a:b"}),
        ("x + copy", "poisson", 2_000, {"x": "copy", "copy": "x"}),
        ("x + z | a", "poisson", 2_000, {"x": "z | a", "z": "x | a"}),
        ("x + a", "negative_binomial", 2_000, {"x": "a", "a": "x"}),
        ("x + a", "ordinal", 2_000, {"x": "a", "a": "x"}),
        ("x", "gaussian", 120_000, {"x": "1"}),
    ],
)
def test_drop1_gives_each_smaller_fit(formula, family, rows, smaller):
    frame = policies(rows)
    model = fastglm.fit(f"y ~ {formula}", frame, family=family)
    table = model.drop1(frame)
    assert list(table.index) == ["<none>", *smaller]
    for term, rest in smaller.items():
        alone = fastglm.fit(f"y ~ {rest}", frame, family=family)
        assert table.aic[term] == pytest.approx(alone.aic, abs=2e-3)
        assert table.df[term] == alone.df_resid - model.df_resid
        if table.df[term]:
            test = model.lr_test(alone, assume_nested=True)
            assert table.statistic[term] == pytest.approx(test.statistic, abs=2e-3)


def test_add1_gives_the_f_tests_of_statsmodels_on_the_complete_rows():
    frame = policies()
    model = fastglm.fit("y ~ x + a:b", frame.assign(z=0))
    frame.loc[:49, "z"] = np.nan
    with pytest.warns(fastglm.FitWarning, match="Only 1,950 of"):
        table = model.add1(frame, ["z", "c", "x * c", "a:c"])
    base = smf.ols("y ~ x + a:b", frame[50:]).fit()
    for term in table.index[1:]:
        test = anova_lm(base, smf.ols(f"y ~ x + a:b + {term}", frame[50:]).fit()).iloc[
            1
        ]
        expected = test.df_diff, test.ssr, test.F, test["Pr(>F)"]
        found = table.loc[term, ["df", "deviance", "statistic", "p_value"]]
        np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert list(model.add1(frame, "c + w").index) == ["<none>", "c", "w"]


@pytest.mark.parametrize(
    "term", ["i(a, b)", "i(a, C(b), ref='p')", "i(a, b, ref2='q')"]
)
def test_add1_keeps_and_adds_a_term_of_two_factors(term):
    frame = policies()
    for own, added in ((term, "x"), ("x", term)):
        table = fastglm.fit(f"y ~ {own}", frame).add1(frame, [added])
        expected = [
            fastglm.fit(f"y ~ {terms}", frame).deviance
            for terms in (own, f"{own} + {added}")
        ]
        np.testing.assert_allclose(table.deviance, expected, rtol=1e-6)


@pytest.mark.parametrize("term", ["cr(age, df=4)", "log(age)", "C(age, levels=[1, 2])"])
def test_removing_a_transformed_column_names_its_term(term):
    with pytest.raises(fastglm.FormulaError) as raised:
        updated(parse_formula(f"y ~ wage + {term}"), "- age")
    assert str(raised.value).endswith(f"Did you mean {term!r}?")


def test_tests_that_would_mislead_are_refused():
    frame = policies()
    model = fastglm.fit("y ~ x", frame)
    with pytest.raises(fastglm.DataError, match="the rows that were fitted"):
        model.drop1(policies(seed=1))
    with pytest.raises(fastglm.FormulaError, match="adds no term"):
        model.add1(frame, ["x"])
    with pytest.raises(fastglm.FormulaError, match="with a penalty"):
        model.update(None, frame, penalty=fastglm.Ridge(0.1)).drop1(frame)
    with pytest.raises(fastglm.FormulaError, match="with smooths"):
        model.update("+ s(z)", frame).drop1(frame)


def test_a_path_takes_a_reference_a_start_and_a_checkpoint(tmp_path):
    frame, file = policies(), tmp_path / "checkpoint"
    options = {"family": "poisson", "alphas": 8, "free": ["a"], "reference": "largest"}
    path = fastglm.fit_path("y ~ x + z + a + b", frame, **options)
    assert "a[T.p]" in path.coef.index
    limit = path.cv_deviance.min() + path.cv_error[path.cv_deviance.idxmin()]
    assert path.best_1se.penalty.alpha == path.alphas[path.cv_deviance <= limit].max()
    with pytest.raises(fastglm.ConvergenceError):
        fastglm.fit_path(
            "y ~ x + z + a + b",
            frame,
            checkpoint=file,
            max_passes=path.passes - 6,
            **options,
        )
    resumed = fastglm.fit_path("y ~ x + z + a + b", frame, checkpoint=file, **options)
    started = fastglm.fit_path("y ~ x + z + a + b", frame, start=path, **options)
    assert resumed.passes < path.passes
    assert not file.exists()
    for other in resumed, started:
        np.testing.assert_allclose(other.coef, path.coef, atol=1e-5)
