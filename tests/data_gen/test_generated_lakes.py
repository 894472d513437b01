import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.api as sm
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from data_gen import WORKLOADS, Population, Workload, ensure, true_model, write
from data_gen.__main__ import main

TINY = Workload("tiny", rows=20_000, numeric=3, levels=(3, 5), signal=0.3)
FAMILIES, LINKS = sm.families, sm.families.links


def frame(workload):
    return pa.concat_tables(true_model(workload).blocks()).to_pandas()


def design(rows, workload):
    predictors = rows[workload.numbers + workload.factors]
    dummies = pd.get_dummies(predictors, prefix_sep="[T.", drop_first=True, dtype=float)
    named = dummies.rename(columns=lambda name: name + "]" * ("[" in name))
    return named.assign(Intercept=1.0)


@pytest.mark.parametrize(
    ("changes", "family"),
    [
        ({"family": "gaussian"}, FAMILIES.Gaussian()),
        ({"family": "gaussian", "dtype": "int32"}, FAMILIES.Gaussian()),
        ({"family": "binomial"}, FAMILIES.Binomial()),
        ({"family": "binomial", "link": "probit"}, FAMILIES.Binomial(LINKS.Probit())),
        ({"family": "binomial", "link": "cloglog"}, FAMILIES.Binomial(LINKS.CLogLog())),
        ({"family": "poisson", "exposure": True}, FAMILIES.Poisson()),
        ({"family": "gamma"}, FAMILIES.Gamma(LINKS.Log())),
        ({"family": "inverse_gaussian"}, FAMILIES.InverseGaussian(LINKS.Log())),
        ({"family": "tweedie(1.5)"}, FAMILIES.Tweedie(var_power=1.5)),
        ({"family": "negative_binomial"}, FAMILIES.NegativeBinomial(alpha=0.5)),
    ],
)
def test_statsmodels_recovers_the_known_coefficients(changes, family):
    workload = replace(TINY, **changes)
    rows = frame(workload)
    x = design(rows, workload)
    fit = sm.GLM(rows.y, x, family, exposure=rows.get("exposure")).fit()
    z = (fit.params - Population(workload).coefficients()) / fit.bse
    assert (z.abs() < 4).all()


def test_statsmodels_recovers_the_softmax_coefficients():
    workload = replace(TINY, family="multinomial", classes=3)
    rows = frame(workload)
    x = design(rows, workload)
    fit = sm.MNLogit(rows.y.astype("category").cat.codes, x).fit(disp=False)
    truth = Population(workload).coefficients().loc[x.columns]
    assert (
        np.abs((fit.params.to_numpy() - truth.to_numpy()) / fit.bse).to_numpy().max()
        < 4
    )


def test_columns_have_the_stated_shape():
    workload = replace(WORKLOADS["clicks"], rows=100_000)
    rows = frame(workload)
    numbers = rows[workload.numbers]
    assert np.diag(numbers.corr(), 1) == pytest.approx(0.7, abs=0.01)
    assert numbers.std().agg(["min", "max"]).tolist() == pytest.approx([0.1, 100], 0.02)
    assert (numbers.mean().abs() > 0.9 * numbers.std()).all()
    counts = rows.f0.value_counts().to_numpy()
    assert counts[0] / counts == pytest.approx(np.arange(1, 8), rel=0.05)
    assert rows.y.mean() == pytest.approx(0.05, rel=0.1)


def test_statsmodels_recovers_the_experiment():
    workload = replace(WORKLOADS["experiment"], rows=1_000_000)
    cells = frame(workload).groupby(workload.columns[1:]).y.agg(["sum", "size"])
    assert 24_000 < len(cells) <= 25_200
    outcomes = np.c_[cells["sum"], cells["size"] - cells["sum"]]
    x = design(cells.reset_index(), workload)
    fit = sm.GLM(outcomes, x, FAMILIES.Binomial()).fit()
    z = (fit.params - true_model(workload).coefficients()) / fit.bse
    assert (z.abs() < 4).all()


def test_statsmodels_recovers_the_motor_curves_and_grades():
    workload = replace(WORKLOADS["motor"], rows=40_000, mean=1.0)
    rows, model = frame(workload), true_model(workload)
    assert (rows.bonus == 50).mean() > 0.5
    assert 900 < rows.density.nunique() < 1_100
    assert rows[["car", "agency", "grade"]].nunique().tolist() == [500, 200, 5]
    x, truths = design(rows, workload), model.other_truths()
    curves = {name: rows[name].map(curve) for name, curve in truths["curves"].items()}
    poisson = sm.GLM(
        rows.claims, x.assign(**curves), FAMILIES.Poisson(), exposure=rows.exposure
    ).fit(scale="X2")
    expected = pd.Series(dict.fromkeys(curves, 1.0) | model.coefficients().to_dict())
    z = (poisson.params - expected) / poisson.bse
    assert (z.drop("Intercept").abs() < 4).all()
    # Each cut of the grades is a logistic model with the same slopes.
    x = x.drop(columns="density").assign(power=rows.power)
    cut = sm.Logit(rows.grade > 2, x).fit(disp=False)
    grade = truths["grade"]
    expected = pd.Series(grade["coefficients"] | {"Intercept": -grade["thresholds"][1]})
    assert (((cut.params - expected) / cut.bse).abs() < 4).all()


def test_workers_move_rarely_and_mostly_nearby():
    workload = replace(WORKLOADS["movers"], rows=200_000)
    rows = frame(workload)
    assert rows[workload.factors].nunique().tolist() == [20_000, 1_000, 10]
    steps = rows.groupby("worker").firm.diff().dropna().abs()
    distances = np.minimum(steps, 1_000 - steps)[steps > 0]
    assert len(distances) / len(steps) == pytest.approx(0.03, rel=0.1)
    assert 0.98 < (distances <= 50).mean() < 1
    # Within a worker's spell at one firm, only the slopes and the years remain.
    x = pd.get_dummies(rows[["y", "x0", "x1", "year"]], columns=["year"], dtype=float)
    x -= x.groupby([rows.worker, rows.firm]).transform("mean")
    fit = sm.OLS(x.y, x.drop(columns=["y", "year_2010"])).fit()
    z = (fit.params - true_model(workload).coefficients()) / fit.bse
    assert (z[["x0", "x1"]].abs() < 4).all()


def test_a_named_lake_refuses_a_setting_that_it_would_ignore(tmp_path):
    with pytest.raises(ValueError, match="motor has no setting nulls"):
        write(replace(WORKLOADS["motor"], nulls=0.1), tmp_path / "lake")


def test_variants_change_what_they_name():
    changes = {"nulls": 0.1, "dtype": "float32", "clusters": 50, "groups": 20}
    rows = frame(replace(TINY, **changes))
    assert rows[["x0", "f0"]].isna().mean().tolist() == pytest.approx([0.1] * 2, 0.1)
    assert rows.x0.dtype == "float32"
    assert (rows.policy_id.nunique(), rows.group.nunique()) == (50, 20)
    texts = frame(replace(TINY, rare_ids=0.9, note_bytes=200))
    assert (texts.id.value_counts() > 1).sum() == 100
    assert texts.id.nunique() == pytest.approx(0.9 * len(texts), rel=0.02)
    assert texts.note.is_unique
    assert texts.note.str.len().between(200, 210).all()
    nested = frame(replace(TINY, levels=(2, 6, 30), nested=True))
    assert nested.groupby("f2").f1.nunique().max() == 1
    assert nested.groupby("f1").f0.nunique().max() == 1


@settings(max_examples=8)
@given(st.integers(5_000, 200_000), st.integers(5_000, 200_000))
def test_the_layout_changes_no_row(tmp_path_factory, file_rows, row_group_rows):
    workload = replace(TINY, rows=130_000, numeric=1, levels=())
    layout = replace(workload, file_rows=file_rows, row_group_rows=row_group_rows)
    folder = ensure(layout, tmp_path_factory.mktemp("lakes"))
    assert pq.read_table(folder).to_pandas().equals(frame(workload))
    footers = [pq.read_metadata(path) for path in sorted(folder.glob("*.parquet"))]
    assert all(footer.num_rows == file_rows for footer in footers[:-1])
    assert footers[0].row_group(0).num_rows == min(file_rows, row_group_rows, 130_000)


def test_each_variant_has_its_own_folder(tmp_path):
    plain = pd.read_parquet(ensure(TINY, tmp_path))
    assert not plain.equals(pd.read_parquet(ensure(replace(TINY, seed=1), tmp_path)))
    ordered = pd.read_parquet(ensure(replace(TINY, sort_by="y"), tmp_path))
    assert ordered.y.tolist() == sorted(plain.y)
    text = pd.read_csv(ensure(replace(TINY, csv=True), tmp_path))
    pd.testing.assert_frame_equal(text, plain)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_command_writes_each_workload(tmp_path, name):
    result = CliRunner().invoke(main, [name, str(tmp_path / "lake"), "--rows", "50"])
    truth = json.loads((tmp_path / "lake" / "_truth.json").read_text())
    assert result.output.strip() == truth["formula"] == WORKLOADS[name].formula
    table = pq.read_table(tmp_path / "lake")
    unused = {"power", "car", "agency", "grade"} if name == "motor" else set()
    assert len(table) == 50
    assert set(table.column_names) == {*WORKLOADS[name].columns, *unused}


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(FileExistsError, match="in use"):
        write(TINY, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("option", "value", "word"),
    [
        ("--family", "cauchy", "cauchy"),
        ("--rows", "0", "rows"),
        ("--sort-by", "q", "q"),
    ],
)
def test_a_bad_setting_is_named_and_writes_nothing(tmp_path, option, value, word):
    result = CliRunner().invoke(main, ["small", str(tmp_path / "lake"), option, value])
    assert result.exit_code == 1
    assert word in result.output
    assert not any(tmp_path.iterdir())
