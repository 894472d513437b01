"""Each transform gives the fit of columns that were built by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline, CubicSpline

import fastglm
from tests.fitting import reference as ref
from tests.fitting.reference import assert_exact, fit, frame, glm

DATA = frame(2500).assign(t=lambda d: 1e6 + d.x.round(2) ** 3)
LONG = DATA.loc[DATA.index.repeat(DATA.f)].reset_index(drop=True)
BEYOND = pd.DataFrame({"t": 1e6 + np.array([-1.5, 0.1, 1.2]), "g": ["a", "b", "c"]})


def splines(t, inner, degree=3):
    low, high = LONG.t.min(), LONG.t.max()
    knots = np.r_[[low] * (degree + 1), inner, [high] * (degree + 1)]
    return BSpline(knots, np.eye(len(inner) + degree + 1), degree)(t)[:, 1:]


def quantiles(count):
    return np.unique(np.quantile(LONG.t, np.linspace(0, 1, count)))


def natural(t, knots):
    spline = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    inside = np.clip(t, knots[0], knots[-1])
    return (spline(inside) + spline(inside, 1) * (t - inside)[:, None])[:, 1:]


def orthonormal(t, degree):
    r = np.linalg.qr(np.vander(LONG.t - 1e6, degree + 1, True), "r")
    r *= np.sign(r.diagonal())[:, None]
    return (np.vander(t - 1e6, degree + 1, True) @ np.linalg.inv(r))[:, 1:]


def bands(t, inner, side="left"):
    return np.eye(len(inner) + 1)[np.searchsorted(inner, t, side)][:, 1:]


COLUMNS = {
    "bs(t, df=5)": lambda t: splines(t, quantiles(4)[1:-1]),
    "bs(t, df=14)": lambda t: splines(t, quantiles(13)[1:-1]),
    "bs(t, knots=[1000000.2])": lambda t: splines(t, [1000000.2]),
    "cr(t, df=4)": lambda t: natural(t, quantiles(4)),
    "cr(t, knots=[999999.7, 1e6, 1000000.1, 1000000.4])": lambda t: natural(
        t, [999999.7, 1e6, 1000000.1, 1000000.4]
    ),
    "bs(t, df=4, degree=1)": lambda t: splines(t, quantiles(5)[1:-1], 1),
    "bs(t, degree=1)": lambda t: splines(t, [], 1),
    "bs(t, df=14, degree=2)": lambda t: splines(t, quantiles(14)[1:-1], 2),
    "bs(t, knots=[1e6], degree=5)": lambda t: splines(t, [1e6], 5),
    "poly(t, 3)": lambda t: orthonormal(t, 3),
    "scale(t)": lambda t: (t[:, None] - LONG.t.mean()) / LONG.t.std(),
    "center(t)": lambda t: t[:, None] - LONG.t.mean(),
    "qcut(t, 4)": lambda t: bands(t, quantiles(5)[1:-1]),
    "cut(t, [0, 1000000, inf])": lambda t: bands(t, [1e6]),
    "cut(t, [0, 1000000, inf], right=False)": lambda t: bands(t, [1e6], "right"),
}


@pytest.mark.parametrize("term", COLUMNS)
@pytest.mark.parametrize("crossed", [False, True])
@pytest.mark.filterwarnings("ignore:.*outside the range")
def test_state_is_learned_from_all_the_repeated_rows(term, crossed):
    def design(data):
        own = COLUMNS[term](data.t.to_numpy())
        b, c = ((data.g == level).to_numpy()[:, None] for level in "bc")
        return np.hstack([b**0, own, b, c, *[own * b, own * c] * crossed]).astype(float)

    expected = glm(LONG.y.to_numpy(), design(LONG), "poisson")
    formula = f"y ~ {term} {'*' if crossed else '+'} g"
    for rows, memory in ((20_000, None), (1200, "50kB")):
        with ref.pilot_of(rows):
            model = fit(
                formula, DATA, family="poisson", freq_weights="f", memory=memory
            )
        assert_exact(model, expected.params, expected.bse)
        beyond = model.predict(BEYOND, kind="link")
        np.testing.assert_allclose(beyond, design(BEYOND) @ model.coef, rtol=1e-6)


def test_two_curves_multiply_column_by_column():
    model = fit("y ~ poly(t, 2):poly(I(t + 0), 2):z + bs(t, df=5):cr(z, df=3)", LONG)
    residuals = LONG.y - model.predict(LONG)
    for column in (orthonormal(LONG.t.to_numpy(), 2) ** 2).T:
        assert abs(np.corrcoef(residuals, column * LONG.z)[0, 1]) < 1e-6


def test_tied_quantiles_give_fewer_bands_and_knots():
    data = DATA.assign(t=np.maximum(DATA.x, 0.3))
    edges = np.unique(np.quantile(data.t, np.linspace(0, 1, 11)))
    assert len(fit("y ~ qcut(t, 10)", data).coef) == len(edges) - 1
    assert len(fit("y ~ bs(t, df=12)", data).coef) == len(edges) + 2


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("poly(f, 3)", "more distinct values"),
        ("bs(x, knots=[7])", "inside the range"),
        ("scale(0 * x)", "needs a column that varies"),
        ("cut(x, [0, 1])", "outside the breaks"),
        ("bs(g)", "must be a number"),
    ],
)
def test_a_transform_that_the_data_cannot_bear_is_refused(term, message):
    with pytest.raises(fastglm.Error, match=message):
        fit(f"y ~ {term}", DATA)
