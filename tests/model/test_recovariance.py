import numpy as np
import pytest

import fastglm
from tests.fitting.reference import assert_same, fit, frame


@pytest.mark.parametrize("family", ["gamma", "poisson", "beta", "negative_binomial"])
def test_other_rows_or_responses_are_refused(family):
    data = frame(400, family)
    model = fit("y ~ x + g", data, family=family)
    for other in (data[1:], data.assign(y=data.y.to_numpy()[::-1])):
        with pytest.raises(fastglm.DataError, match="rows that were fitted"):
            model.with_cov(other, cov="HC0")


@pytest.mark.parametrize("tol", [1e-4, 0.1])
def test_it_follows_curves_gaps_weights_and_limits_and_can_go_back(tol):
    data = frame(600).assign(firm=np.arange(600) % 50)
    data.loc[data.g == "c", "y"] = 0
    data.loc[:5, "x"], data.loc[6:9, "w"] = np.nan, 0
    formula = "y ~ bs(x, df=4) + qcut(z, 3) + g"
    options = {"family": "quasipoisson", "weights": "w", "tol": tol}
    plain = fit(formula, data, **options)
    clustered = plain.with_cov(data, cov="HC1", cluster="firm")
    expected = fit(formula, data, cov="HC1", cluster="firm", **options)
    np.testing.assert_allclose(clustered.std_errors, expected.std_errors, rtol=2 * tol)
    back = clustered.with_cov(data)
    np.testing.assert_allclose(back.std_errors, plain.std_errors, rtol=2 * tol)
    assert "classical" in plain.summary()


def test_a_warning_about_clusters_goes_with_its_covariance():
    data = frame(200)
    with pytest.warns(fastglm.FitWarning, match="only 3 clusters"):
        few = fit("y ~ x", data).with_cov(data, cluster="g")
    assert few.with_cov(data).warnings == []
    assert_same(few, fit("y ~ x", data, cluster="g"))
