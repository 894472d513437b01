import numpy as np
import pytest
from scipy import stats

import fastglm
from tests.fitting.reference import LINKS, fit, frame, matrix


@pytest.mark.parametrize(
    ("family", "link", "options", "df"),
    [
        ("poisson", "log", {}, np.inf),
        ("gamma", "inverse", {"cov": "HC1"}, 495),
        ("binomial", "probit", {"cluster": "firm"}, 39),
        ("beta", "logit", {}, np.inf),
    ],
)
def test_intervals_are_built_on_the_link_scale(family, link, options, df):
    data = frame(500, family, link).assign(firm=np.arange(500) % 40)
    model = fit("y ~ x + z + g + offset(o)", data, family=family, link=link, **options)
    x = matrix(data, "x", "z", "g").to_numpy()
    eta = x @ model.coef.to_numpy() + data.o.to_numpy()
    reach = stats.t.ppf(0.95, df) * np.sqrt(
        ((x @ model.cov.to_numpy()) * x).sum(axis=1)
    )
    ends = np.sort(LINKS[link]().inverse(np.c_[eta - reach, eta + reach]))
    found = model.predict_interval(data, level=0.9)
    np.testing.assert_allclose(found[["lower", "upper"]], ends, rtol=1e-8)
    np.testing.assert_allclose(found["mean"], model.predict(data))


def test_rows_at_a_limit_or_with_a_gap_have_no_interval():
    data = frame(300)
    data.loc[data.g == "c", "y"] = 0
    model = fit("y ~ x + g", data, family="poisson")
    rest = fit("y ~ x + g", data[data.g != "c"], family="poisson")
    data.loc[0, "x"] = np.nan
    found = model.predict_interval(data)
    assert (found.lower.isna() == (data.g == "c") | data.x.isna()).all()
    expected = rest.predict_interval(data[data.g != "c"])
    np.testing.assert_allclose(found[data.g != "c"], expected, rtol=1e-4)


def test_a_level_in_percent_and_several_classes_are_refused():
    data = frame(100)
    with pytest.raises(fastglm.Error, match="between 0 and 1"):
        fit("y ~ x", data).predict_interval(data, level=95)
    with pytest.raises(fastglm.Error, match="several classes"):
        fit("g ~ x", data, family="multinomial").predict_interval(data)
