import numpy as np
import pandas as pd
import pytest

import fastglm
from tests.fitting.reference import fit, frame, write_lake

DATA = frame(900)


def test_predictions_keep_the_order_of_rows_and_need_no_response(tmp_path):
    model = fit("y ~ x + g + offset(o)", DATA, family="poisson")
    new = DATA[["x", "g", "o"]].mask(DATA.f.eq(1) & DATA.x.gt(0.9), axis=0)
    b = model.coef
    eta = b["Intercept"] + b["x"] * new.x
    eta += new.g.map({"a": 0, "b": b["g[T.b]"], "c": b["g[T.c]"]})
    lake = write_lake(new, tmp_path, 4, 100)
    np.testing.assert_allclose(model.predict(lake), np.exp(eta + new.o))
    np.testing.assert_allclose(model.predict(new, kind="link", offset=False), eta)


def test_an_unseen_level_is_refused_missing_or_the_reference():
    model = fit("y ~ x * C(g, ref='b')", DATA)
    new = pd.DataFrame({"x": 0.5, "g": ["b", "new"]})
    with pytest.raises(fastglm.DataError, match="'new'"):
        model.predict(new)
    with pytest.warns(fastglm.FitWarning, match="1 of 2 rows"):
        assert np.isnan(model.predict(new, unseen="nan")).tolist() == [False, True]
    with pytest.warns(fastglm.FitWarning, match="1 of 2 rows"):
        assert np.ptp(model.predict(new, unseen="reference")) == 0


def test_classes_are_spelled_as_in_the_response_even_far_from_the_data():
    data = DATA.assign(k=np.digitize(DATA.x + DATA.z - 5, [-0.4, 0.4]) * 10)
    model = fit("k ~ x", data, family="multinomial")
    far = pd.DataFrame({"x": [-1e6, 1e6]})
    assert model.predict(far, kind="class").tolist() == [0, 20]
    np.testing.assert_allclose(model.predict(far), [[1, 0, 0], [0, 0, 1]], atol=1e-12)
