import numpy as np
import pytest
from scipy import stats

from tests.fitting.reference import fit, frame, glm, matrix


@pytest.mark.parametrize(("family", "df"), [("poisson", np.inf), ("gamma", 36)])
def test_tests_use_t_only_where_the_dispersion_is_estimated(family, df):
    data = frame(40, family)
    table = fit("y ~ x + g", data, family=family, tol=1e-8).table(0.9)
    found = glm(data.y, matrix(data, "x", "g"), family)
    np.testing.assert_allclose(
        table.p_value, 2 * stats.t.sf(abs(found.tvalues), df), 1e-5
    )
    upper = found.params + stats.t.ppf(0.95, df) * found.bse
    np.testing.assert_allclose(table.upper, upper, rtol=1e-6)


@pytest.mark.parametrize("reference", ["first", "largest"])
def test_relativities_are_ratios_of_rates_with_rows_and_exposure(reference):
    data = frame(300).assign(w=lambda d: d.w * np.where(d.g == "b", 3, 1))
    options = {"family": "poisson", "freq_weights": "f", "reference": reference}
    table = fit("y ~ g + offset(log(w))", data, **options).relativities()
    sums = data[["y", "w"]].assign(n=1).mul(data.f, axis=0).groupby(data.g).sum()
    rate, base = sums.y / sums.w, "a" if reference == "first" else "b"
    reach = stats.norm.ppf(0.975) * np.sqrt(1 / sums.y + 1 / sums.y[base])
    reach[base] = 0
    assert table.level.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(table.relativity, rate / rate[base], rtol=1e-5)
    np.testing.assert_allclose(
        table.upper, rate / rate[base] * np.exp(reach), rtol=1e-4
    )
    np.testing.assert_allclose(table[["rows", "exposure"]], sums[["n", "w"]])


def test_a_level_without_claims_has_a_relativity_of_zero():
    data = frame(300).assign(y=lambda d: d.y * (d.g != "c"))
    last = fit("y ~ g", data, family="poisson").relativities().iloc[-1]
    assert last.relativity == 0
    assert np.isnan(last.upper)


def test_a_multinomial_table_follows_its_coefficients():
    model = fit("g ~ x", frame(300), family="multinomial")
    assert list(model.coef.columns) == ["b", "c"]
    assert model.table().estimate["c", "x"] == model.coef.loc["x", "c"]
    variance = model.cov.loc[("c", "x"), ("c", "x")]
    assert variance == pytest.approx(model.std_errors.loc["x", "c"] ** 2)
