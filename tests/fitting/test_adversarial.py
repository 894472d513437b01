"""Data built to mislead the pilot give the right fit, on every route."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import fastglm
from fastglm.fitting import problem
from tests.fitting import adversary
from tests.fitting import reference as ref
from tests.fitting.reference import fit

# The first seeds, and those on which a longer search has found a fault.
SEEDS = [*range(15), 28, 35, 38, 58, 60, 76, 443, 450, 556, 578, 935]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_route_agrees_with_dense_newton_and_a_linear_programme(seed):
    case = adversary.make_case(seed)
    truths = adversary.verdicts(case)
    assert truths
    for route, truth in truths.items():
        adversary.check(case, route, truth)


@pytest.mark.parametrize("rows", [400, 6000])
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_number_that_barely_varies_within_one_level_keeps_its_digits(rows, level):
    data = ref.frame(rows, "gaussian")
    data["z"] = np.where(data.g == level, 5 + 1e-5 * data.x, data.z)
    with ref.pilot_of(500):
        model = fit("y ~ g * z", data)
    x = ref.matrix(data, "g", "z")
    x = x.assign(**{f"{name}:z": x[name] * x.z for name in x.columns[1:3]})
    ref.assert_exact(model, *ref.least_squares(data.y, x))


@pytest.mark.parametrize("absorbed", [False, True])
def test_a_quadratic_trend_for_each_firm_is_the_same_in_calendar_years(absorbed):
    rng, at = np.random.default_rng(0), np.arange(1200)
    data = pd.DataFrame(
        {"firm": at // 12, "t": at % 12 - 5.5, "x": rng.normal(size=1200)}
    )
    data["y"] = rng.poisson(np.exp(1 + 0.2 * data.x + 0.03 * data.t))
    data["year"] = data.t + 2015.5
    formula = "y ~ x + C(firm) * ({0} + I({0}**2))"
    if absorbed:
        formula = "y ~ x + C(firm):{0} + C(firm):I({0}**2) | firm"
    calendar, centred = (
        fit(formula.format(t), data, family="poisson") for t in ("year", "t")
    )
    assert (calendar.aliased, calendar.separated) == (
        centred.aliased,
        centred.separated,
    )
    ref.assert_exact(calendar, centred.coef, centred.std_errors, ["x"])
    np.testing.assert_allclose(calendar.predict(data), centred.predict(data), 1e-5)


@pytest.mark.parametrize("spread", [1, 4, 8])
@pytest.mark.parametrize("formula", ["y ~ x + refund", "y ~ x + refund | g"])
def test_a_separating_column_may_span_many_orders_of_magnitude(spread, formula):
    data = ref.frame(3000, "binomial")
    amounts = np.random.default_rng(0).lognormal(0, spread, 3000)
    data["refund"] = amounts * (data.y == 0) * (data.f == 1)
    model = fit(formula, data, family="binomial")
    rest = fit(
        formula.replace(" + refund", ""), data[data.refund == 0], family="binomial"
    )
    assert model.coef[model.separated].to_dict() == {"refund": -np.inf}
    ref.assert_exact(model, rest.coef, rest.std_errors)


def leverage_rows(seed):
    """A few far rows whose responses have stopped growing."""
    rng = np.random.default_rng(seed)
    x = np.r_[rng.normal(size=2995), rng.uniform(15, 40, 5)]
    return pd.DataFrame(
        {"x": x, "y": rng.wald(np.exp(-0.3 * np.where(x > 9, 0, x)), 3)}
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_loss_that_is_not_convex_gets_its_best_optimum_in_any_order(seed):
    data = leverage_rows(seed)

    def deviance(b):
        mu = np.exp(b[0] + b[1] * data.x)
        return ((data.y - mu) ** 2 / (mu**2 * data.y)).sum()

    starts = [(0, slope) for slope in (-0.4, -0.1, 0, 0.1)]
    best = min(optimize.minimize(deviance, b, method="Nelder-Mead").fun for b in starts)
    with ref.pilot_of(300):
        first, *others = (
            fit(
                "y ~ x",
                data.sample(frac=1, random_state=order),
                family="inverse_gaussian",
                link="log",
            )
            for order in range(4)
        )
    assert first.deviance == pytest.approx(best, rel=1e-6)
    for other in others:
        ref.assert_same(other, first)


def hard(name, rows, seed=0):
    """A formula, data and options whose optimum is plain, but far from a constant."""
    rng = np.random.default_rng(seed)
    x = rng.lognormal(0, 2, rows)
    if name == "gamma":
        y = rng.gamma(2, (1 + x) / 2)
    elif name == "negative_binomial":
        y = rng.poisson(rng.gamma(1, 1 + x))
    elif name == "binomial":
        y = 1 * (rng.random(rows) < special.expit(np.log(x) - 2))
    else:
        x, shares = np.log(x), 0.85 ** np.arange(30)
        eta = np.log(shares) + 0.3 * x[:, None] * rng.normal(size=30)
        y = (eta + rng.gumbel(size=eta.shape)).argmax(axis=1)
    return pd.DataFrame({"x": x, "y": y})


@pytest.mark.parametrize(
    "family", ["gamma", "negative_binomial", "binomial", "multinomial"]
)
def test_a_long_tail_takes_few_passes(family):
    assert fit("y ~ x", hard(family, 60_000), family=family).passes <= 15


def test_cauchit_with_few_events_takes_few_passes():
    rng = np.random.default_rng(1)
    x = rng.normal(size=60_000)
    data = pd.DataFrame({"x": x, "y": 1 * (rng.random(60_000) < special.expit(x - 7))})
    assert fit("y ~ x", data, family="binomial", link="cauchit").passes <= 15


def test_predictions_across_unconnected_groups_are_refused():
    rng, worker = np.random.default_rng(0), np.arange(400) // 4
    firm = rng.integers(5, size=400) + 5 * (worker >= 50)
    data = pd.DataFrame({"worker": worker, "firm": firm, "x": rng.normal(size=400)})
    model = fit("y ~ x | worker + firm", data.assign(y=rng.normal(size=400)))
    new = pd.DataFrame({"worker": [0, 0, 99, 99], "firm": [4, 5, 4, 5], "x": 0.0})
    with pytest.warns(fastglm.FitWarning):
        assert np.isnan(model.predict(new, unseen="nan")).tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("penalty", [fastglm.Ridge, fastglm.Lasso])
@pytest.mark.parametrize("family", ["poisson", "multinomial"])
def test_a_large_free_factor_gives_the_fit_of_a_small_one(monkeypatch, family, penalty):
    data = ref.with_classes(ref.frame(2000)).assign(shop=np.arange(2000) % 20)
    data.loc[data.shop == 3, "y"] = 0
    formula = f"{'y' if family == 'poisson' else 'k'} ~ x + C(shop) + g"
    options = {"family": family, "penalty": penalty(0.01, free=["x", "C(shop)"])}
    small = fit(formula, data, **options)
    monkeypatch.setattr(problem, "MOST_EXAMINED", 5)
    large = fit(formula, data, **options)
    assert large.separated == small.separated
    np.testing.assert_allclose(large.coef, small.coef, atol=1e-4)


def test_a_fold_without_a_success_is_named():
    data = ref.frame(300).assign(y=lambda d: d.index == 0)
    with pytest.raises(fastglm.DataError, match="fold"):
        fit("y ~ x", data, call=fastglm.fit_path, family="binomial", alphas=3)


def test_a_fold_that_separates_a_free_level_still_validates():
    data = ref.frame(600)
    data.loc[data.g == "c", "y"] = 0
    data.loc[data.index[data.g == "c"][0], "y"] = 1
    with pytest.warns(fastglm.FitWarning, match="leaves out 1 held-out"):
        path = fastglm.fit_path(
            "y ~ x + g", data, family="poisson", free=["g"], alphas=3
        )
    assert np.isfinite(path.cv_deviance).all()
