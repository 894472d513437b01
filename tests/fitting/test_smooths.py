"""Smooth terms, against a dense fit in mgcv's own bases and by simulation."""

import warnings
from functools import reduce

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, optimize, stats
from scipy.interpolate import CubicSpline

import fastglm
from fastglm.model.checking.effects import main_effects, surfaces
from fastglm.model.smooth_tests import _tail

pytestmark = pytest.mark.filterwarnings("ignore:These smooths use nearly all")


def sample(seed, rows=400):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(0, 1, rows), rng.gamma(4, 0.25, rows)
    g = rng.choice(["a", "b"], rows)
    signal = np.sin(5 * x) * np.where(g == "a", 1, 0.6) + 0.5 * np.cos(2 * z) * x
    columns = {"x": x, "z": z, "g": g, "signal": signal, "w": rng.integers(1, 4, rows)}
    return pd.DataFrame(columns).assign(
        y=signal + rng.normal(0, 0.4, rows),
        count=rng.poisson(np.exp(1 + signal)),
        cost=rng.gamma(5, np.exp(signal) / 5),
        spread=rng.negative_binomial(3, 3 / (3 + np.exp(1 + signal))),
        sold=rng.random(rows) < 1 / (1 + np.exp(-2 * signal)),
    )


def cardinal(x, k, ends=None):
    """The splines that are 1 at one knot, and their penalty by quadrature."""
    knots = np.quantile(np.unique(np.r_[x, ends or []]), np.linspace(0, 1, k))
    values = np.eye(k - 1)[np.arange(k) % (k - 1)] if ends else np.eye(k)
    spline = CubicSpline(knots, values, bc_type="periodic" if ends else "natural")
    nodes, masses = np.polynomial.legendre.leggauss(2)
    half = np.diff(knots)[:, None] / 2
    second = spline((knots[:-1, None] + half * (1 + nodes)).ravel(), 2)
    return spline(x), [second.T * (half * masses).ravel() @ second]


def tensor(*margins):
    basis = reduce(lambda a, b: linalg.khatri_rao(a.T, b.T).T, [m[0] for m in margins])
    return basis, [
        reduce(
            np.kron, [m[1][0] if m is own else np.eye(len(m[1][0])) for m in margins]
        )
        for own in margins
    ]


def centred(basis, penalties, times=1):
    keep = linalg.null_space(basis.mean(axis=0)[None])
    return basis @ keep * np.reshape(times, (-1, 1)), [
        keep.T @ s @ keep for s in penalties
    ]


def dense_fit(fixed, smooths, y, variance=None, known=False):
    """Performance iteration under a log link or, without a `variance`, least squares."""
    x = np.hstack([fixed, *(basis for basis, _ in smooths)])
    penalties, start = [], fixed.shape[1]
    for basis, own in smooths:
        stop = start + basis.shape[1]
        penalties += [np.pad(s / s.max(), (start, x.shape[1] - stop)) for s in own]
        start = stop
    rank = np.linalg.matrix_rank(sum(penalties), 1e-10)
    eta, logs = np.log(y + 0.5) if variance else y, np.zeros(len(penalties))
    for _ in range(12 if variance else 1):
        mean = np.exp(eta)
        w = mean**2 / variance(mean) if variance else np.ones(len(y))
        working = eta + (y - mean) / mean if variance else y
        hessian = x.T * w @ x

        def solved(logs, w=w, working=working, hessian=hessian):
            s = np.tensordot(np.exp(logs), penalties, 1)
            b = np.linalg.solve(hessian + s, x.T @ (w * working))
            squares = w @ (working - x @ b) ** 2 + b @ s @ b
            misfit = squares if known else (len(y) - len(b) + rank) * np.log(squares)
            prior = np.log(np.linalg.eigvalsh(s)[-rank:]).sum()
            return misfit + np.linalg.slogdet(hessian + s)[1] - prior, b, s

        bounds = [(-8, 16)] * len(logs)
        logs = optimize.minimize(
            lambda logs: solved(logs)[0], logs, jac="3-point", bounds=bounds, tol=1e-12
        ).x
        _, b, s = solved(logs)
        eta = x @ b
    inverse = np.linalg.inv(hessian + s)
    edf = np.trace(inverse @ hessian)
    dispersion = 1 if known else w @ (working - eta) ** 2 / (len(y) - edf)
    errors = np.sqrt(dispersion * np.einsum("ij,ij->i", x @ inverse, x))
    return eta, errors, edf, b[0], np.sqrt(dispersion * inverse[0, 0])


def link_errors(model, data):
    level = 2 * stats.t.cdf(1, model.state.reference_df) - 1
    interval = model.predict_interval(data, level)
    ends = interval if model.family.link == "identity" else np.log(interval)
    return ((ends.upper - ends.lower) / 2).to_numpy()


def assert_same_fit(model, data, expected):
    eta, errors, edf, intercept, its_error = expected
    assert np.abs((model.predict(data, kind="link") - eta) / errors).max() < 0.01
    assert link_errors(model, data) == pytest.approx(errors, rel=0.005)
    assert model.nobs - model.df_resid == pytest.approx(edf, abs=0.02)
    assert model.coef["Intercept"] == pytest.approx(intercept, abs=0.01 * its_error)
    assert model.std_errors["Intercept"] == pytest.approx(its_error, rel=0.005)


SMOOTHS = {
    "s(x) + s(z, k=6)": lambda d: [
        centred(*cardinal(d.x, 10)),
        centred(*cardinal(d.z, 6)),
    ],
    "s(x, by=g)": lambda d: [centred(*cardinal(d.x, 10), d.g == g) for g in "ab"],
    "s(x, cyclic=[0, 1])": lambda d: [centred(*cardinal(d.x, 10, [0, 1]))],
    "te(x, z, k=[5, 4])": lambda d: [
        centred(*tensor(cardinal(d.x, 5), cardinal(d.z, 4)))
    ],
    "s(x, by=z)": lambda d: [
        (cardinal(d.x, 10)[0] * d[["z"]].to_numpy(), cardinal(d.x, 10)[1])
    ],
}


@pytest.mark.parametrize("terms", SMOOTHS)
def test_a_gaussian_fit_is_exact_reml(terms):
    data = sample(1)
    model = fastglm.fit(f"y ~ {terms} + g", data)
    fixed = np.c_[np.ones(len(data)), data.g == "b"]
    assert_same_fit(
        model, data, dense_fit(fixed, SMOOTHS[terms](data), data.y.to_numpy())
    )
    assert list(model.coef.index) == list(model.cov.index) == ["Intercept", "g[T.b]"]
    assert model.smooths.edf.sum() + 2 == pytest.approx(len(data) - model.df_resid)


@pytest.mark.parametrize(
    ("response", "family", "terms"),
    [
        ("count", "poisson", "te(x, z, k=[5, 4])"),
        ("count", "quasipoisson", "s(x, by=g)"),
        ("cost", "gamma", "s(x) + s(z, k=6)"),
        ("spread", "negative_binomial", "s(x) + s(z, k=6)"),
    ],
)
def test_other_families_have_the_reml_of_their_working_model(response, family, terms):
    data = sample(2)
    model = fastglm.fit(f"{response} ~ {terms}", data, family=family)
    y, theta = data[response].to_numpy(), getattr(model.family, "theta", np.inf)

    def variance(mean):
        return mean**2 if family == "gamma" else mean + mean**2 / theta

    known = family in ("poisson", "negative_binomial")
    expected = dense_fit(np.ones((len(y), 1)), SMOOTHS[terms](data), y, variance, known)
    assert_same_fit(model, data, expected)
    if theta < np.inf:
        mean = model.predict(data)
        best = optimize.minimize_scalar(
            lambda t: -stats.nbinom.logpmf(y, t, t / (t + mean)).sum(), bounds=(1, 20)
        )
        assert theta == pytest.approx(best.x, rel=1e-3)


def test_an_ordinal_model_of_two_classes_is_the_binomial_one():
    data = sample(3).assign(grade=lambda d: d.sold.astype(int))
    ordinal = fastglm.fit("grade ~ s(x) + z", data, family="ordinal")
    binomial = fastglm.fit("grade ~ s(x) + z", data, family="binomial")
    assert ordinal.predict(data)[:, 1] == pytest.approx(
        binomial.predict(data), abs=1e-4
    )
    assert ordinal.smooths.to_numpy() == pytest.approx(
        binomial.smooths.to_numpy(), 1e-3
    )


def test_bands_cover_the_true_curve_at_about_their_level():
    covered = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame({"x": rng.uniform(0, 1, 300)})
        truth = np.exp(1 + np.sin(5 * data.x))
        model = fastglm.fit(
            "y ~ s(x)", data.assign(y=rng.poisson(truth)), family="poisson"
        )
        band = model.predict_interval(data)
        covered.append(np.mean((band.lower <= truth) & (truth <= band.upper)))
    assert 0.93 < np.mean(covered) < 0.985


@pytest.mark.parametrize("df", [1.3, 2.0, 2.5, 6.9])
def test_p_values_are_those_of_the_weighted_sum_of_chi_squares(df):
    part, weights = df % 1, [1.0] * int(df)
    if part:
        weights[-1:] = [(1 + part + s * np.sqrt(1 - part**2)) / 2 for s in (1, -1)]
    draws = np.random.default_rng(0).chisquare(1, (400_000, len(weights))) @ weights
    for statistic in (df, 2 * df + 2):
        share = (draws > statistic).mean()
        assert _tail(statistic, df, np.inf) == pytest.approx(share, rel=0.02)
    mean, _ = integrate.quad(lambda t: _tail(t, df, 30), 0, np.inf)
    assert mean == pytest.approx(df * 30 / 28, rel=1e-4)


def test_a_curve_does_not_follow_the_rounding_of_an_exact_line():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(12, size=(1500, 3)), columns=["x", "z", "g"])
    model = fastglm.fit("y ~ s(x) + s(z) + (1 | g)", data.assign(y=2 * data.x + 1))
    assert list(model.smooths.edf) == pytest.approx([1, 1], abs=1e-3)
    assert model.variances["g"] == 0
    assert not model.warnings


def test_a_response_far_from_zero_is_smoothed_as_one_near_it():
    data = sample(4)
    near, far = (
        fastglm.fit("y ~ s(x)", data.assign(y=data.y + shift)) for shift in (0, 1e12)
    )
    assert far.smooths.edf["s(x)"] == pytest.approx(near.smooths.edf["s(x)"], abs=0.01)


def test_with_cov_does_not_advise_what_a_random_effect_refuses():
    data = sample(4)
    with pytest.raises(fastglm.Error, match="Add a random effect for the cluster"):
        fastglm.fit("y ~ x + (1 | g)", data).with_cov(data, cluster="w")


def test_a_straight_line_is_a_result():
    data = sample(4)
    basis = cardinal(data.x, 10)[0]
    noise = data.y - basis @ np.linalg.lstsq(basis, data.y)[0]
    data["y"] = 2 * data.x + noise
    smooth, line = (fastglm.fit(f"y ~ {term}", data) for term in ("s(x)", "x"))
    assert smooth.predict(data) == pytest.approx(line.predict(data), abs=1e-7)
    assert link_errors(smooth, data) == pytest.approx(link_errors(line, data))
    edf, df, statistic, p_value = smooth.smooths.loc["s(x)"]
    assert (edf, df) == pytest.approx((1, 1))
    assert statistic == pytest.approx(line.table().statistic["x"] ** 2, rel=1e-4)
    assert p_value == pytest.approx(line.table().p_value["x"], rel=0.01)
    assert not smooth.warnings


def test_a_perfect_fit_is_a_result():
    data = sample(4).assign(y=lambda d: 3 * d.x, flat=2.0)
    for response in ("y", "flat"):
        model = fastglm.fit(f"{response} ~ s(x) + s(z)", data)
        assert model.predict(data) == pytest.approx(data[response], abs=1e-8)


def test_the_line_of_a_smooth_is_aliased_like_any_column():
    data = sample(5)
    alone = fastglm.fit("y ~ s(x)", data)
    for formula, lost in (("y ~ s(x) + x", "x"), ("y ~ x + s(x)", "s(x)[1]")):
        with pytest.warns(fastglm.FitWarning, match="Aliased"):
            model = fastglm.fit(formula, data)
        assert model.aliased == [lost]
        assert model.predict(data) == pytest.approx(alone.predict(data), abs=1e-5)


def test_a_separated_level_leaves_the_fit_of_the_other_rows():
    data = sample(6).assign(x=lambda d: d.x.round(1))
    data.loc[:19, ["g", "count"]] = "none", 0
    with pytest.warns(fastglm.FitWarning, match="Separated"):
        model = fastglm.fit("count ~ s(x) + g", data, family="poisson")
    rest = fastglm.fit("count ~ s(x) + g", data[20:], family="poisson")
    assert model.separated == ["g[T.none]"]
    assert model.predict(data[20:]) == pytest.approx(rest.predict(data[20:]), rel=1e-4)
    assert model.smooths.edf.to_numpy() == pytest.approx(rest.smooths.edf, abs=1e-3)
    terms = model.predict(data, kind="terms")
    assert terms.sum(axis=1).to_numpy() == pytest.approx(
        model.predict(data, kind="link")
    )
    assert terms.g[:20].max() < -30 < -3 < terms["s(x)"].min()


def test_a_separated_line_has_no_test():
    data = sample(6).assign(sold=lambda d: d.x > 0.5)
    with pytest.warns(fastglm.FitWarning, match=r"Separated.*s\(x\)\[1\]"):
        model = fastglm.fit("sold ~ s(x)", data, family="binomial")
    assert model.smooths.p_value.isna().all()
    assert model.predict(data) == pytest.approx(data.sold.astype(float), abs=1e-9)


@pytest.mark.parametrize("unit", [1e-80, 1e80])
def test_units_change_nothing(unit):
    data = sample(6)
    usual = fastglm.fit("y ~ s(x) + te(z, signal, k=3)", data)
    scaled = fastglm.fit(usual.formula, data.assign(y=data.y * unit, x=data.x / unit))
    assert scaled.smooths.to_numpy() == pytest.approx(
        usual.smooths.to_numpy(), rel=1e-4
    )


def test_frequencies_are_repeated_rows():
    data, formula = sample(7), "cost ~ s(x) + te(z, signal, k=3)"
    counted = fastglm.fit(formula, data, family="gamma", freq_weights="w")
    repeated = fastglm.fit(formula, data.loc[data.index.repeat(data.w)], family="gamma")
    for read in (fastglm.Model.table, lambda m: m.predict(data, kind="terms")):
        pd.testing.assert_frame_equal(read(counted), read(repeated), atol=1e-5)


@pytest.mark.parametrize("decimals", [2, 4, 9], ids=["coded", "distinct", "continuous"])
def test_the_pilot_and_the_budget_change_nothing(decimals, tmp_path):
    data = sample(8, 80_000).round(decimals)
    data.sort_values("z").to_parquet(tmp_path / "rows.parquet", row_group_size=9_000)
    formula = "count ~ s(x) + s(z, k=5) + g"
    whole = fastglm.fit(formula, data, family="poisson")
    streamed = fastglm.fit(
        formula, tmp_path / "rows.parquet", family="poisson", memory="2MB"
    )
    gap = streamed.predict(data, kind="link") - whole.predict(data, kind="link")
    assert np.abs(gap / link_errors(whole, data)).max() < 1e-3
    values = data.x if data.x.nunique() > 2**16 else np.unique(data.x)
    knots = np.quantile(values, np.linspace(0, 1, 10))
    assert streamed.state.design.curves["s(x)"].starts[1:] == pytest.approx(knots)
    terms = streamed.predict(data, kind="terms")
    assert terms[["s(x)", "s(z, k=5)"]].mean().abs().max() < 1e-10


def test_terms_add_up_to_the_link_and_smooths_sum_to_zero():
    data = sample(9)
    formula = "count ~ te(x, z, k=4) + s(signal) + g * w + offset(log(w))"
    model = fastglm.fit(formula, data, family="poisson")
    terms = model.predict(data, kind="terms")
    smooths = ["te(x, z, k=4)", "s(signal)"]
    assert list(terms) == ["Intercept", *smooths, "g", "w", "g:w", "offset"]
    assert terms.sum(axis=1).to_numpy() == pytest.approx(
        model.predict(data, kind="link")
    )
    assert terms[smooths].mean().abs().max() < 1e-12
    assert terms.w.to_numpy() == pytest.approx(model.coef["w"] * data.w)
    assert terms.Intercept[0] == pytest.approx(model.coef["Intercept"])
    assert not model.predict(data, kind="terms", offset=False).offset.any()


def test_a_smooth_goes_on_as_a_line_and_a_cyclic_one_repeats():
    data = sample(10)
    for term in ("s(x)", "s(x, knots=[0.2, 0.4, 0.6, 0.9])"):
        with pytest.warns(fastglm.FitWarning, match="outside the range"):
            far = fastglm.fit(f"y ~ {term}", data).predict(
                pd.DataFrame({"x": [-2, -1, 0, 1, 2, 3]})
            )
        assert np.diff(far, 2)[[0, 3]] == pytest.approx(0, abs=1e-9)
    cyclic = fastglm.fit("y ~ s(x, cyclic=[0, 1])", data)
    for shift in (-1, 3):
        assert cyclic.predict(data.assign(x=data.x + shift)) == pytest.approx(
            cyclic.predict(data)
        )


def test_robust_errors_are_close_to_the_bayesian_ones_when_the_model_is_true():
    data = sample(11, 5000)
    classical, robust = (
        fastglm.fit("y ~ te(x, z) + s(signal)", data, cov=cov)
        for cov in ("classical", "HC1")
    )
    ratio = link_errors(robust, data) / link_errors(classical, data)
    assert np.median(ratio) == pytest.approx(1, abs=0.03)
    assert ratio.std() > 0.005


def test_a_smooth_that_uses_nearly_all_its_k_says_so_if_k_can_grow():
    data = sample(12, 3000).assign(y=lambda d: d.y + np.sin(20 * d.x))
    with pytest.warns(
        fastglm.FitWarning, match=r"nearly all .* s\(x, k=8\) \(\d.\d of 7\)"
    ):
        fastglm.fit("y ~ s(x, k=8)", data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fastglm.fit("y ~ s(x, k=40)", data)
        few = fastglm.fit("y ~ s(floor(5 * x))", data)
    assert few.smooths.edf.iloc[0] == pytest.approx(4, abs=0.05)


def test_the_summary_and_the_term_tests_list_each_smooth():
    model = fastglm.fit("count ~ s(x, by=g) + g", sample(13), family="poisson")
    names = ["s(x, by=g)[a]", "s(x, by=g)[b]"]
    assert list(model.smooths.index) == names
    assert list(model.term_tests().index) == [*names, "g"]
    assert f"{names[1]}  {model.smooths.edf.iloc[1]:.2f}" in model.summary()
    assert "[a][1]" not in model.summary()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(sold)", {}, "at least 3 distinct values, but the rows fitted have 2"),
        ("y ~ te(x, 0 * z)", {}, "at least 3 distinct values"),
        ("y ~ s(g)", {}, "number"),
        ("y ~ s(x, k=2)", {}, "k= needs a whole number from 3"),
        ("y ~ s(x, z)", {}, r"te\(x, z\) for a surface"),
        ("y ~ s(x, by='g')", {}, "without quotes"),
        ("y ~ s(x, cyclic=True)", {}, "two ends"),
        ("y ~ s(x, cyclic=[0, 1], knots=[0.2, 0.5, 2])", {}, "between the ends"),
        ("y ~ te(x)", {}, "two or three"),
        ("y ~ te(x, x)", {}, "twice"),
        ("y ~ te(x, z, k=[3])", {}, "one for each margin"),
        ("y ~ te(x, z, k=1000)", {}, "limit"),
        ("y ~ 0 + te(x, z)", {}, "needs the intercept"),
        ("y ~ s(x):g", {}, "by=f"),
        ("y ~ log(s(x))", {}, "stands alone"),
        ("y ~ s(x) | g", {}, "absorbed"),
        ("y ~ s(x)", {"penalty": fastglm.Ridge(1)}, "its own penalty"),
        ("g ~ s(x)", {"family": "multinomial"}, "one linear predictor"),
    ],
)
def test_what_cannot_be_smoothed_is_refused_by_name(formula, options, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit(formula, sample(14, 50), **options)


def test_plots_show_the_terms_that_predictions_add_up():
    data = sample(15).assign(when=lambda d: d.z + 1e6)
    model = fastglm.fit("y ~ s(signal, by=g) + g + te(x, when, k=3)", data)
    (curves, _), (surface,) = main_effects(model.state, {}), surfaces(model.state, {})
    rows = {"signal": curves.at[40], "g": "b", "x": surface.x[7], "when": surface.y[30]}
    (terms,) = model.predict(pd.DataFrame([rows]), kind="terms").to_dict("records")
    assert curves.classes == ["a", "b"]
    assert curves.estimates[1, 40] == pytest.approx(terms["s(signal, by=g)"])
    assert surface.estimates[30, 7] == pytest.approx(terms["te(x, when, k=3)"])
    assert list(model.plot_effects(data)) == [
        "s(signal, by=g)",
        "g",
        "te(x, when, k=3)",
    ]
