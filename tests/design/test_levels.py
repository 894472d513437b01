"""The options of factors, against columns recoded by hand."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fastglm.design.formula import Variable
from fastglm.design.levels import JOINT, Factor, encode_together
from fastglm.expressions import Column
from tests.fitting import reference as ref
from tests.fitting.reference import assert_exact, fit, frame, glm, matrix

DATA = frame(1500)


def test_rare_levels_are_pooled_by_their_rows_in_the_whole_data(tmp_path):
    data = DATA.copy()
    data.loc[::250, ["g", "f"]] = "spread", 2  # 12 rows, a few in each file
    data.loc[1:9, ["g", "f"]] = "few", 1
    data.loc[10:12, ["g", "f"]] = "fewer", 3
    data["h"] = data.g.replace({"few": "z", "fewer": "z"})
    lake = ref.write_lake(data, tmp_path)
    model = fit("y ~ x * C(g, min_count=12)", lake, freq_weights="f")
    ref.assert_exact(model, *_fitted("y ~ x * h", data, freq_weights="f"))
    new = pd.DataFrame({"x": 0.3, "g": ["few", "never seen"]})
    assert np.ptp(model.predict(new)) == 0


def _fitted(formula, data, **options):
    model = fit(formula, data, **options)
    return model.coef.to_numpy(), model.std_errors.to_numpy()


def test_missing_values_may_be_a_level():
    data = DATA.assign(g=DATA.g.mask(DATA.f == 1), h=DATA.g.mask(DATA.f == 1, "z"))
    model = fit("y ~ C(g, missing='level') * x", data)
    assert (model.nobs, model.warnings) == (1500, [])
    assert_exact(model, *_fitted("y ~ h * x", data))


@pytest.mark.parametrize("term", ["C(g, levels=['c', 'a', 'b'])", "C(g, ref='c')", "g"])
def test_the_reference_is_the_first_listed_the_named_or_the_largest(term):
    data = DATA.assign(w=DATA.w * np.where(DATA.g == "c", 2, 1))
    reference = "largest" if term == "g" else "first"
    model = fit(f"y ~ {term} * x", data, weights="w", reference=reference)
    assert model.coef.index[1] == f"{term}[T.a]"
    recoded = data.assign(g=data.g.replace("c", "_"))
    assert_exact(model, *_fitted("y ~ g * x", recoded, weights="w"))


def test_an_event_study_leaves_out_its_reference_period():
    data = DATA.assign(one=(DATA.f == 1) * DATA.z, three=(DATA.f == 3) * DATA.z)
    expected = glm(data.y, matrix(data, "x", "one", "three"), "poisson")
    model = fit("y ~ x + i(f, z, ref=2)", data, family="poisson")
    assert_exact(model, expected.params.to_numpy(), expected.bse.to_numpy())


def test_levels_come_from_the_rows_fitted():
    data = DATA.assign(
        w=DATA.w * (DATA.g != "a"), g=pd.Categorical(DATA.g, list("zcba"))
    )
    assert list(fit("y ~ g", data, weights="w").coef.index) == ["Intercept", "g[T.c]"]


def _factor(labels):
    counts = np.ones(len(labels))
    return Factor(
        Variable("g", Column("g")), pa.array(labels), False, 0, counts, counts
    )


def test_levels_saved_in_two_unicode_forms_stay_apart():
    forms = ["Gene\u0300ve", "Gen\xe8ve"]
    assert _factor(forms).codes(pa.array(forms[::-1])).tolist() == [1, 0]


def test_a_long_id_that_was_saved_with_an_exponent_is_found():
    saved = _factor([f"7{JOINT}a", f"3.60610001e+10{JOINT}a"])
    _, labels, _ = encode_together([pa.array([36_061_000_100.0]), pa.array(["a"])])
    assert saved.codes(labels).tolist() == [1]
