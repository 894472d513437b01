import warnings
from dataclasses import replace

import duckdb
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
    with pytest.warns(fastglm.FitWarning, match=r"1 of 2 rows.*1 in C\(g"):
        assert np.isnan(model.predict(new, unseen="nan")).tolist() == [False, True]
    with pytest.warns(fastglm.FitWarning, match="1 of 2 rows"):
        assert np.ptp(model.predict(new, unseen="reference")) == 0


def test_classes_are_spelled_as_in_the_response_even_far_from_the_data():
    data = DATA.assign(k=np.digitize(DATA.x + DATA.z - 5, [-0.4, 0.4]) * 10)
    model = fit("k ~ x", data, family="multinomial")
    far = pd.DataFrame({"x": [-1e6, 1e6]})
    assert model.predict(far, kind="class").tolist() == [0, 20]
    np.testing.assert_allclose(model.predict(far), [[1, 0, 0], [0, 0, 1]], atol=1e-12)


def with_null_space(model, **plain):
    """The model with one direction, given by the coefficients of its named columns."""
    state = model.state
    names, indices, _ = state.design.columns
    direction = np.zeros((1, state.design.width))
    direction[0, indices] = [1e6 * plain.get(name, 0) for name in names]
    working = state.predictor.basis.to_working(direction)
    return fastglm.Model(replace(state, null_space=working))


def without_first_cell():
    """A model that never saw (a, False), and rows of which the second lies there."""
    data = DATA.assign(h=np.where(DATA.f > 1, "q", "p"))
    model = fit("y ~ x + g * h", data[(data.g != "a") | (data.h != "p")])
    signs = {"Intercept": 1, "g[T.b]": -1, "g[T.c]": -1, "h[T.q]": -1}
    model = with_null_space(model, **signs, **{f"g[T.{g}]:h[T.q]": 1 for g in "bc"})
    new = {"x": 0.1, "g": list("baac"), "h": list("ppqq"), "y": 1.0}
    return model, pd.DataFrame(new)


@pytest.mark.parametrize(
    "method", ["predict", "predict_interval", "evaluate", "marginal_effects"]
)
def test_an_empty_cell_is_refused_with_its_terms(method):
    model, new = without_first_cell()
    with pytest.raises(fastglm.DataError, match="combination of g, h, g:h does"):
        getattr(model, method)(new, memory="200MB")


def test_an_empty_cell_is_treated_as_an_unseen_level(tmp_path):
    model, new = without_first_cell()
    model.save(tmp_path / "model.json")
    model = fastglm.load(tmp_path / "model.json")
    with pytest.warns(fastglm.FitWarning, match=r"1 of 4 rows.*\(1 in g, h, g:h\)"):
        found = model.predict(new, unseen="nan")
        assert np.isnan(found).tolist() == [False, True, False, False]
        assert model.evaluate(new, unseen="nan").dropped == {"unseen": 1}
        assert model.predict_to(new, tmp_path / "out", unseen="nan")["unseen"] == 1
        filled = model.predict(new, unseen="reference")
    assert filled[1] == pytest.approx(model.coef["Intercept"] + 0.1 * model.coef["x"])
    np.testing.assert_array_equal(found[[0, 2, 3]], model.predict(new.drop(1)))


@pytest.mark.parametrize("unseen", ["nan", "reference"])
def test_a_row_with_a_new_level_is_counted_once(unseen, tmp_path):
    model, new = without_first_cell()
    with pytest.warns(fastglm.FitWarning) as caught:
        counts = model.predict_to(new.replace({"b": "new"}), tmp_path, unseen=unseen)
    assert counts["unseen"] == 2
    assert [str(w.message)[:11] for w in caught] == ["1 of 4 rows"] * 2


def test_effects_of_unconnected_groups_are_not_added_up():
    half = np.arange(len(DATA)) % 2
    data = DATA.assign(worker=DATA.f + 10 * half, firm=DATA.g + half.astype(str))
    state = fit("y ~ x | worker + firm", data).state
    direction = np.zeros((1, state.design.width))
    workers, firms = (direction[0, effect.span] for effect in state.design.absorbed)
    workers[3:], firms[1::2] = 1e6, -1e6
    model = fastglm.Model(replace(state, null_space=direction))
    new = pd.DataFrame({"x": 0.0, "worker": [1, 11, 11], "firm": ["a0", "a0", "a1"]})
    with pytest.raises(fastglm.DataError, match="combination of worker, firm does"):
        model.predict(new)
    with pytest.warns(fastglm.FitWarning, match="1 of 3 rows"):
        found = model.predict(new, unseen="nan")
    assert np.isnan(found).tolist() == [False, True, False]
    scores = duckdb.from_df(new).select(model.to_sql(unseen="nan")).df()
    np.testing.assert_allclose(scores.iloc[:, 0], found)
    with pytest.raises(duckdb.Error, match="worker, firm"):
        duckdb.from_df(new).select(model.to_sql()).df()


def test_an_aliased_column_must_keep_its_relation():
    data = DATA.assign(twice=2 * DATA.x)
    model = with_null_space(fit("y ~ z + x + twice", data), x=2, twice=-1)
    assert np.isfinite(model.predict(data.assign(x=50, twice=100))).all()
    with pytest.raises(fastglm.DataError, match="combination of x, twice does"):
        model.predict(data.assign(twice=0.0))


@pytest.mark.parametrize("term", ["bs(x, df=5)", "cr(x, df=4)", "poly(x, 2):g"])
def test_rows_beyond_a_curves_range_are_counted_by_column(term, tmp_path):
    model = fit(f"y ~ {term} + bs(log(z), df=4) + scale(w)", DATA)
    with warnings.catch_warnings(action="error"):
        model.predict(DATA.assign(w=99.0))
    new = DATA[:5].assign(x=[-9, 0, 0, 2, None], z=[5, 5, 7, 5, 5])
    words = r"3 of 5 rows lie outside.*\(2 in x; 1 in log\(z\)\)"
    with pytest.warns(fastglm.FitWarning, match=words) as caught:
        model.predict(new, memory="200MB")
    assert [w.filename for w in caught] == [__file__]
    with pytest.warns(fastglm.FitWarning, match=words):
        assert model.predict_to(new, tmp_path)["outside"] == 3


def test_a_new_level_of_a_free_factor_is_its_reference():
    penalty = fastglm.Ridge(0.1, free=["g"])
    model = fit("y ~ g + C(f)", DATA, penalty=penalty)
    with pytest.warns(fastglm.FitWarning):
        found = model.predict(pd.DataFrame({"g": ["new"], "f": 9}), unseen="reference")
    assert found == pytest.approx([model.coef["Intercept"]])
