import numpy as np
import pyarrow as pa
import pytest
import sqlglot
from scipy import stats

import fastglm
from fastglm.expressions.sql import DIALECTS
from fastglm.families import LINKS
from fastglm.model.output.sql_dialect import Dialect
from tests.databases import RUNNING, connected
from tests.model.every_kind import KINDS, LEVELS, changed, fitted, rows

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")
NAN = float("nan")


@pytest.fixture(scope="module", params=RUNNING)
def database(request):
    with connected(request.param) as connection:
        yield connection


def scored(database, model, table, unseen="error"):
    database.load(table)
    written = model.to_sql(database.dialect, unseen)
    several = isinstance(written, dict)
    assert not several or list(written) == model.classes
    found = [database.select(t) for t in (written.values() if several else [written])]
    assert all(v is None or (type(v) is float and v == v) for c in found for v in c)
    return np.array(found, float).T if several else np.array(found[0], float)


def agree(database, model, table, unseen="error"):
    expected = model.predict(table, unseen=unseen)
    found = scored(database, model, table, unseen)
    np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-30)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_sql_predicts_as_the_model_does(database, kind):
    """Also where inputs are missing, and beyond the range that was fitted."""
    x, z = [None, NAN, 0.5, 0.5, 0.5, -7, 7], [2, 2, NAN, 2, 2, 0.5, 9]
    table = changed(rows(), x=x, z=z, g=[*LEVELS, None], k=[1, 1, 1, 1, None])
    # The edits make new triples, and rows that the aliased fit does not determine.
    unseen = "nan" if kind in ("absorbed", "aliased") else "error"
    agree(database, fitted(kind), table, unseen)


NEW = {
    "g": ["new"],
    "rare": ["a", "new", None],
    "firm": [0, 0, 0, 99],
    "x": [0, 0, 0, 0, -10],
    "gaps": ["a"] * 5 + ["new"],
    "id": [2**53 + 1] * 6 + [2**53],
}
WITH_LEVELS = ["plain", "interactions", "bands", "pooled", "labels", "absorbed"]
WITH_LEVELS += ["long_splines", "ridge", "multinomial", "separated", "no_intercept"]


@pytest.mark.parametrize("kind", WITH_LEVELS)
def test_an_unseen_level_is_an_error_null_or_the_reference(database, kind):
    model, table = fitted(kind), changed(rows(), **NEW)
    nulls, effects = (agree(database, model, table, u) for u in ("nan", "reference"))
    assert np.isnan(nulls).sum() > np.isnan(effects).sum()
    with pytest.raises(Exception, match="fastglm: .* a level that the fit did not see"):
        scored(database, model, table)


def test_null_is_unseen_where_it_could_have_been_a_level(database):
    model = fastglm.fit("y ~ C(g, missing='level')", rows())
    table = changed(rows(), g=[None])
    assert np.isnan(agree(database, model, table, "nan")[0])
    with pytest.raises(Exception, match="did not see: NULL"):
        scored(database, model, table)


def test_a_value_outside_a_cut_or_infinite_has_no_prediction(database):
    model, table = fitted("bands"), changed(rows(), x=[9, np.inf])
    assert np.isnan(scored(database, model, table, "reference")[:2]).all()
    with pytest.raises(Exception, match="outside its breaks: 9"):
        scored(database, model, table)


def test_no_exposure_predicts_zero(database):
    assert agree(database, fitted("plain"), changed(rows(), z=[0.0]))[0] == 0


@pytest.mark.parametrize(
    "kind", ["logit", "probit", "cloglog", "multinomial", "dirichlet", "group_lasso"]
)
def test_extreme_predictors_do_not_overflow(database, kind):
    agree(database, fitted(kind), changed(rows(), x=[-1e9, -3e3, 3e3, 1e9]))


@pytest.mark.parametrize(
    ("link", "reference"),
    [("probit", stats.norm), ("cloglog", stats.gumbel_l), ("cauchit", stats.cauchy)],
)
def test_probabilities_keep_their_digits_in_the_tail(database, link, reference):
    eta = np.linspace(-36, 9, 451)
    database.load(pa.table({"eta": eta}))
    found = database.select(LINKS[link].mean_sql(Dialect(database.dialect), "eta"))
    np.testing.assert_allclose(found, reference.cdf(eta), rtol=2e-12)


@pytest.mark.parametrize("link", LINKS)
def test_every_link_has_its_mean_in_sql(database, link):
    eta = np.linspace(0.1, 3, 30)
    database.load(pa.table({"eta": eta}))
    found = database.select(LINKS[link].mean_sql(Dialect(database.dialect), "eta"))
    np.testing.assert_allclose(found, LINKS[link].mean(eta), rtol=1e-12)


def test_thousands_of_terms_and_levels_stay_shallow(database):
    rng = np.random.default_rng(0)
    columns = {f"x{at}": rng.normal(size=1500) for at in range(50)}
    table = pa.table({"y": rng.normal(size=1500), **columns, "n": np.arange(1500)})
    formula = "y ~ (. - n) ** 2 + C(n)"
    model = fastglm.fit(formula, table, penalty=fastglm.Ridge(10))
    assert len(model.coef) > 2700
    agree(database, model, table[:5])


def test_a_column_is_never_hidden_by_a_name_of_ours(database):
    table = rows().append_column("fastglm_1", rows()["x"])
    model = fastglm.fit("never ~ fastglm_1 + g", table, family="multinomial")
    agree(database, model, table)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_parses_and_keeps_its_levels_as_text(dialect):
    for kind in KINDS:
        written = fitted(kind).to_sql(dialect)
        text = written if isinstance(written, str) else next(iter(written.values()))
        tree = sqlglot.parse_one(text, dialect=dialect)
        if kind == "plain":
            names = {column.name for column in tree.find_all(sqlglot.exp.Column)}
            texts = {literal.this for literal in tree.find_all(sqlglot.exp.Literal)}
            assert names == {"x", "g", "z"}
            assert texts >= {*LEVELS[:2], "west'); -- $", "{x} %s é"}


def test_an_unknown_dialect_or_rule_is_refused():
    for arguments in (["oracle"], ["duckdb", "ignore"]):
        with pytest.raises(fastglm.FormulaError, match=arguments[-1]):
            fitted("mean").to_sql(*arguments)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Europe/Berlin", "-03:30", "UTC"])
@pytest.mark.parametrize(
    "terms",
    [
        "hour(t) + year(t) + C(weekday(t)) + cut(hour(t), [-1, 6, 24])",
        "I(t >= '2024-01-01') + I(t < '2024-01-01 09:00+02:00')",
        "C(t)",
        "coded",
        "C(fill_null(t, '2024-01-01'))",
    ],
)
def test_zoned_times_are_read_in_the_zone_of_the_fit(database, tmp_path, zone, terms):
    """The database's own zone is Lima's, and the times span a new year."""
    seconds = 1_704_067_200 + 3600 * np.tile(np.arange(-30, 30, 2), 2)
    times = pa.array(seconds * 10**6, pa.timestamp("us", zone))
    table = pa.table({"y": np.random.default_rng(0).normal(size=60), "t": times})
    coded = table.append_column("coded", times.dictionary_encode())
    model = fastglm.fit(f"y ~ {terms}", coded)
    model.save(tmp_path / "model.json")
    loaded = fastglm.load(tmp_path / "model.json")
    stored = times.cast(pa.timestamp("us", "UTC"))
    found = scored(database, loaded, pa.table({"t": stored, "coded": stored}))
    np.testing.assert_allclose(found, model.predict(coded), atol=1e-8)
    moved = pa.table({"t": stored, "coded": stored.dictionary_encode()})
    np.testing.assert_allclose(loaded.predict(moved), model.predict(coded), atol=1e-8)
