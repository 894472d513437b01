import copy
import inspect
import json
import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.design.basis import CellCentring
from fastglm.model.storage.parts import Saved
from fastglm.model.storage.saving import checksum
from tests.model.every_kind import KINDS, changed, fitted, rows
from tests.model.record_format import SAVED, results_file

# Files of each format, and what their models gave when fitted.
RECORDED = sorted((int(p.parent.name[1:]), p.stem) for p in SAVED.glob("v*/*.json"))

pytestmark = pytest.mark.filterwarnings("ignore::fastglm.FitWarning")


def reloaded(model, folder):
    model.save(folder / "model.json")
    return fastglm.load(folder / "model.json")


def signed(file, path):
    """Write an edited file with a checksum that matches."""
    file.pop("checksum", None)
    path.write_text(json.dumps({**file, "checksum": checksum(file)}))
    return path


def saved(kind, version=1):
    return json.loads((SAVED / f"v{version}" / f"{kind}.json").read_text())


def leaves(value, route=()):
    """Each value in a file that holds no others, by its route."""
    if value and type(value) in (dict, list):
        for step in value if type(value) is dict else range(len(value)):
            yield from leaves(value[step], (*route, step))
    else:
        yield route, value


def edited(file, route, value):
    file = place = copy.deepcopy(file)
    for step in route[:-1]:
        place = place[step]
    place[route[-1]] = value
    return file


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_is_the_one_that_was_saved(kind, tmp_path):
    model = fitted(kind)
    loaded = reloaded(model, tmp_path)
    text = (tmp_path / "model.json").read_text()
    json.loads(text, parse_constant=pytest.fail)
    assert str(loaded.summary()) == str(model.summary())
    assert (loaded.family, loaded.classes) == (model.family, model.classes)
    assert loaded.state.design.layout == model.state.design.layout
    assert loaded.state.history == model.state.history
    assert loaded.state.penalty == model.state.penalty
    assert loaded.state.null_space.tolist() == model.state.null_space.tolist()
    for method in ("table", "relativities"):
        tables = getattr(loaded, method)(), getattr(model, method)()
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    np.testing.assert_array_equal(loaded.predict(rows()), model.predict(rows()))
    reloaded(loaded, tmp_path)
    assert (tmp_path / "model.json").read_text() == text


@pytest.mark.parametrize(("version", "kind"), RECORDED)
def test_a_file_of_any_format_still_predicts_the_same(version, kind):
    recorded = json.loads(results_file(version).read_text())[kind]
    model = fastglm.load(SAVED / f"v{version}" / f"{kind}.json")
    found = model.predict(pq.read_table(SAVED / "rows.parquet"))
    np.testing.assert_allclose(found, np.array(recorded["predictions"], float), 1e-9)
    errors = np.array(recorded["std_errors"], float)
    np.testing.assert_allclose(model.std_errors, errors, 1e-7)


@pytest.mark.parametrize(("version", "kind"), RECORDED)
def test_a_file_of_any_format_opens_whole(version, kind, tmp_path):
    fastglm.load(SAVED / f"v{version}" / f"{kind}.json").save(tmp_path / "m")
    files = saved(kind, version), json.loads((tmp_path / "m").read_text())
    old, new = (
        {
            tuple(step for step in route if step not in ("expr", "basis")): str(value)
            for route, value in leaves(file)
            if value != [] and route[0] not in ("version", "written_by", "checksum")
            if route[0] != "estimates"
        }
        for file in files
    )
    assert old.items() <= new.items()
    np.testing.assert_allclose(*(np.array(f["estimates"], float) for f in files), 1e-9)


def test_a_spline_of_the_first_format_knows_its_range():
    model = fastglm.load(SAVED / "v1" / "splines.json")
    with warnings.catch_warnings(action="error"):
        model.predict(rows())
    with pytest.warns(fastglm.FitWarning, match="1 in x; 1 in z"):
        model.predict(changed(rows(), x=[9.0], z=[0.0]))


@pytest.mark.parametrize(
    "kind", [kind for kind in Saved.__subclasses__() if kind.original is not dict]
)
def test_every_attribute_of_a_part_is_saved(kind):
    attributes = inspect.signature(kind.original).parameters
    # A smooth has partners only while its formula is being read.
    assert set(kind.__struct_fields__) == set(attributes) - {"partners"}


@pytest.mark.parametrize("kind", ["weighted", "absorbed_limits", "theta", "splines"])
def test_a_loaded_model_gives_another_covariance(kind, tmp_path):
    ours, theirs = (
        model.with_cov(rows(), cluster="firm").std_errors
        for model in (reloaded(fitted(kind), tmp_path), fitted(kind))
    )
    pd.testing.assert_series_equal(ours, theirs)


def test_centring_within_cells_is_saved_and_checked(tmp_path):
    model = fitted("trends")
    state, starts = model.state, {p.term: p.start for p in model.state.design.products}
    step = CellCentring(starts[3], starts[0], np.array([2010.0, 2011.0, 2012.0]))
    basis = replace(state.predictor.basis, cells=(*state.predictor.basis.cells, step))
    predictor = replace(state.predictor, basis=basis)
    centred = fastglm.Model(replace(state, predictor=predictor))
    found = reloaded(centred, tmp_path).predict(rows(), unseen="nan")
    np.testing.assert_array_equal(found, centred.predict(rows(), unseen="nan"))
    file = json.loads((tmp_path / "model.json").read_text())
    for name, value in [("start", starts[3] + 1), ("earlier", 0), ("multiples", [1.0])]:
        wrong = edited(file, ["predictor", "basis", "cells", -1, name], value)
        with pytest.raises(fastglm.DataError, match="damaged: cells"):
            fastglm.load(signed(wrong, tmp_path / "m"))


def test_a_loaded_model_is_tested_against_a_fresh_one(tmp_path):
    small, large = fitted("mean"), fitted("splines")
    pd.testing.assert_series_equal(
        reloaded(small, tmp_path).lr_test(large), small.lr_test(large)
    )


def test_spacing_order_and_encoding_do_not_matter(tmp_path):
    text = json.dumps(saved("plain"), indent=4, sort_keys=True, ensure_ascii=False)
    (tmp_path / "m").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert fastglm.load(tmp_path / "m").nobs == 240


def test_any_changed_digit_or_cut_is_refused(tmp_path):
    text, path = (SAVED / "v1/plain.json").read_text(), tmp_path / "m.json"
    firsts = [match.start() for match in re.finditer(r"(?<![\d.])\d", text)]
    edits = [f"{text[:i]}{(int(text[i]) + 1) % 10}{text[i + 1 :]}" for i in firsts]
    for edit in [*edits, *(text[:end] for end in range(0, len(text) - 2, 97))]:
        path.write_text(edit)
        with pytest.raises(fastglm.DataError, match="damaged|later"):
            fastglm.load(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PAR1" * 99, "not a fastglm model"),
        (b'{"a": 1}', "not a fastglm model"),
        (b'{"a":' * 100_000, "damaged"),
        (b'{"format": "fastglm.model", "version": 3}', "version 3.*Upgrade"),
        (b'{"format": "fastglm.model", "version": 1}', "lacks 'checksum'"),
    ],
    ids=["parquet", "other", "deep", "later", "bare"],
)
def test_another_file_is_named_for_what_it_is(tmp_path, content, words):
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(fastglm.DataError, match=words):
        fastglm.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("kind", "route", "value"),
    [
        ("plain", ["predictor", "coefficients"], [[1.0, 2.0]]),
        ("plain", ["predictor", "coefficients", 0, 1], "nan"),
        ("plain", ["predictor", "centre"], []),
        ("plain", ["factors", 0, "reference"], 3),
        ("plain", ["factors", 0, "labels", "values"], ["a", "a", "b"]),
        ("plain", ["covariance", "places", 0], -1),
        ("plain", ["covariance", "matrix"], "AAAA"),
        ("plain", ["aliased"], [99]),
        ("plain", ["kinds", "g"], "integer"),
        ("plain", ["a_later_field"], 1),
        ("unsigned", ["zones"], {"zoned": "Nowhere/Town"}),
        ("plain", ["statistics", "nobs"], -1),
        ("plain", ["statistics", "nobs"], 0),
        ("plain", ["formula", "offsets", 0, "expression"], "__import__('os')"),
        ("long_splines", ["curves", "bs(x, df=13)", "first", 1], 10**6),
        ("bands", ["factors", 0, "labels", "values", 0], 50),
        ("large_numbers", ["predictor", "targets", 0], 0),
        ("separated", ["predictor", "limits", 0], [[1.0]]),
        ("multinomial", ["predictor", "family", "classes"], 2),
    ],
)
def test_a_wrong_shape_or_index_is_refused_despite_its_checksum(
    tmp_path, kind, route, value
):
    file = edited(saved(kind), route, value)
    with pytest.raises(fastglm.DataError, match="damaged: (?!its checksum)"):
        fastglm.load(signed(file, tmp_path / "m"))


@settings(max_examples=400)
@given(st.sampled_from(RECORDED), st.randoms(use_true_random=False))
def test_an_edited_file_is_refused_or_works(tmp_path_factory, recorded, random):
    file = saved(recorded[1], recorded[0])
    part = random.choice([name for name in file if name != "checksum"])
    route, _ = random.choice([*leaves(file[part], (part,))])
    route = route[: max(len(route) - random.choice([0, 0, 0, 1, 2]), 1)]
    file = edited(file, route, random.choice([None, -1, 0, 10**30, "x", [], {}, True]))
    try:
        model = fastglm.load(
            signed(file, tmp_path_factory.getbasetemp() / "edited.json")
        )
    except fastglm.DataError:
        return
    assert "Formula" in model.summary()
    assert len(model.predict(rows(), unseen="nan")) == 240


def test_a_model_replaces_only_a_model(tmp_path):
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(fastglm.DataError, match="never overwritten"):
        fitted("mean").save(tmp_path / "notes.json")
    with pytest.raises(fastglm.DataError, match="never overwritten"):
        fitted("mean").report(rows(), tmp_path / "notes.json")


def test_a_failed_save_is_a_clear_error(tmp_path):
    with pytest.raises(fastglm.DataError, match="Cannot write"):
        fitted("mean").save(tmp_path / "absent" / "m.json")
    with pytest.raises(fastglm.DataError, match="Cannot read"):
        fastglm.load(tmp_path)
    with pytest.raises(fastglm.DataError, match="local file") as caught:
        fitted("mean").save("s3://key:hidden@bucket/m.json")
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("unit", ["ms", "ns"])
def test_times_are_the_same_levels_in_any_unit(unit):
    days = pd.to_datetime(["2024-01-01", "2024-01-01 10:00:00.25"], format="ISO8601")
    data = pd.DataFrame({"y": [1.0, 5.0, 3.0, 7.0], "t": [*days, *days]})
    model = fastglm.fit("y ~ C(t)", data.astype({"t": "datetime64[us]"}))
    assert list(model.coef.index)[1] == "C(t)[T.2024-01-01 10:00:00.25]"
    other = data.astype({"t": f"datetime64[{unit}]"})
    np.testing.assert_allclose(model.predict(other), [2, 6, 2, 6])
    np.testing.assert_allclose(model.predict(other[:1].assign(t=days[0].date())), 2)
