"""Naive Bayes predicts what Bayes' rule gives from each class's own estimates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import fastglm
from fastglm.expfam import naive_bayes


def trees(likelihood, classes):
    rng = np.random.default_rng(classes)
    code = rng.choice(5, 400) % classes
    mean = rng.uniform(0.2, 0.8, (classes, 3))[code]
    draw = {"gaussian": rng.normal, "poisson": rng.poisson}.get(likelihood)
    x = draw(3 * mean) if draw else rng.binomial(1, mean)
    return pd.DataFrame(x, columns=list("uvw")).assign(kind=code)


def bayes_rule(frame, likelihood, new=None):
    x = frame[list("uvw")]
    means, rows = (
        x.groupby(frame.kind).mean(),
        (frame if new is None else new)[list("uvw")],
    )
    if likelihood == "gaussian":
        spread = (x.to_numpy() - means.loc[frame.kind].to_numpy()).std(axis=0)
        each = stats.norm.logpdf(rows.to_numpy()[:, None], means, spread)
    else:
        each = getattr(stats, likelihood).logpmf(rows.to_numpy()[:, None], means)
    shares = special.softmax(np.log(np.bincount(frame.kind)) + each.sum(axis=2), axis=1)
    return shares[:, 1] if len(means) == 2 else shares


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("likelihood", ["gaussian", "poisson", "bernoulli"])
def test_predictions_follow_bayes_rule(lake, likelihood, classes):
    frame = trees(likelihood, classes).sort_values("kind", ascending=False)
    model = naive_bayes(
        "kind ~ .",
        lake(frame[:50].reset_index(drop=True), frame[50:].reset_index(drop=True)),
        likelihood,
    )
    assert_allclose(model.predict(lake(frame)), bayes_rule(frame, likelihood), 1e-10)
    assert (model.nobs, model.reads) == (400, 1)


def test_a_column_far_from_zero_predicts_as_it_does_near_zero(lake):
    near = trees("gaussian", 3)
    far = lake(near.assign(u=near.u + 1.7e9))
    predicted = naive_bayes("kind ~ u + v + w", far).predict(far)
    assert_allclose(predicted, bayes_rule(near, "gaussian"), atol=1e-6)


@pytest.mark.parametrize("ruled_out", [0, 2])
@pytest.mark.parametrize("likelihood", ["poisson", "bernoulli"])
def test_a_value_that_a_class_never_has_rules_it_out(lake, likelihood, ruled_out):
    frame = trees(likelihood, 3)
    frame.loc[frame.kind == ruled_out, "u"] = 0
    if likelihood == "bernoulli":
        frame.loc[frame.kind == 1, "v"] = 1
    with pytest.warns(fastglm.FitWarning, match="in some class: u"):
        model = naive_bayes("kind ~ u + v + w", lake(frame), likelihood)
    assert_allclose(model.predict(lake(frame)), bayes_rule(frame, likelihood), 1e-8)


def test_missing_rows_and_constant_columns_are_reported(lake):
    frame = trees("gaussian", 2).assign(same=0.1)
    holed = frame.assign(u=frame.u.where(frame.index >= 3))
    with pytest.warns(fastglm.FitWarning) as caught:
        model = naive_bayes("kind ~ u + v + w + same", lake(holed))
    assert list(model.warnings) == [str(warning.message) for warning in caught]
    assert (model.dropped["missing"], model.coef["same"]) == (3, 0)
    assert_allclose(
        model.predict(lake(frame)), bayes_rule(frame[3:], "gaussian", frame)
    )


@pytest.mark.parametrize(
    ("formula", "likelihood", "cause"),
    [
        ("kind ~ u", "normal", "Unknown likelihood 'normal'"),
        ("kind ~ u:v", "gaussian", "the term u:v"),
        ("kind ~ C(u)", "gaussian", r"the term C\(u\)"),
        ("kind ~ name", "gaussian", "name holds text"),
        ("kind ~ u + offset(v)", "gaussian", "offset"),
        ("kind ~ 0 + u", "gaussian", "intercept"),
        ("kind ~ 1", "gaussian", "at least one term"),
        ("name ~ u", "gaussian", "only the class 'elm'"),
        ("kind ~ I(2 * kind)", "gaussian", "does not vary within any class"),
        ("kind ~ u", "poisson", "u is .* whole numbers"),
    ],
)
def test_what_naive_bayes_cannot_fit_is_refused_by_name(
    lake, formula, likelihood, cause
):
    with pytest.raises(fastglm.Error, match=cause):
        naive_bayes(formula, lake(trees("gaussian", 2).assign(name="elm")), likelihood)


def test_a_dot_stands_for_odd_names_beside_expressions(lake):
    frame = trees("gaussian", 2)
    data = lake(frame.assign(w=frame.w / 2).rename(columns={"u": "a b", "w": "c~d"}))
    model = naive_bayes("kind ~ I(2 * `c~d`) + . - `c~d`", data)
    assert_allclose(model.predict(data), bayes_rule(frame, "gaussian"), 1e-10)


@pytest.mark.parametrize(
    "labels",
    [
        ["ash", "elm"],
        [False, True],
        [0, 1],
        [3, 7],
        [0.5, 1.5],
        [-1, 2, 10],
        list("abc"),
    ],
    ids=str,
)
def test_the_likeliest_class_is_spelled_as_in_the_data(lake, labels):
    frame = trees("gaussian", len(labels))
    shares = bayes_rule(frame, "gaussian")
    best = shares.argmax(axis=1) if shares.ndim > 1 else (shares > 0.5).astype(int)
    data = lake(frame.assign(kind=np.array(labels)[frame.kind]))
    predicted = naive_bayes("kind ~ u + v + w", data).predict(data, kind="class")
    assert predicted.tolist() == [labels[at] for at in best]
