"""The commands `describe`, `compare` and `rating-table`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm.cli import main


@pytest.fixture
def d(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, n = np.random.default_rng(0), 1500
    d = pd.DataFrame({"x": rng.random(n), "g": rng.choice(["a", "b"], n)})
    d["y"], d["day"] = rng.poisson(1 + d.x), pd.Timestamp("2020-01-01")
    d.to_csv("rows.csv", index=False)
    fastglm.fit("y ~ x + g", d, family="poisson").save("long.json")
    fastglm.fit("y ~ g", d, family="poisson").save("short.json")
    return d


def document(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_describe_prints_the_one_way_tables(d, capsys):
    found = document(capsys, "describe rows.csv --response y")
    observed = [row["observed"] for row in found["by"]["g"]]
    np.testing.assert_allclose(observed, d.groupby("g").y.mean())
    assert [row["distinct"] for row in found["columns"]] == list(d.nunique())


def test_compare_measures_and_draws(d, capsys):
    command = "compare short.json long.json --data rows.csv --double-lift lift.svg"
    for _ in range(2):  # it replaces its own chart
        found = document(capsys, command)
    deviance = fastglm.load("long.json").deviance
    assert found["metrics"]["long"]["deviance"] == pytest.approx(deviance)
    Path("lift.svg").write_text("<?xml version='1.0'?><svg/>")
    assert main(command.split()) == 3
    assert main(["compare", "long.json", "--where", "x > 0"]) == 2


def test_rating_table_takes_a_grid_and_spares_other_files(d, capsys):
    found = document(capsys, "rating-table long.json --grid x=0:1:0.1")
    assert [row["x"] for row in found["tables"]["x"]] == [at / 10 for at in range(11)]
    assert main(["rating-table", "long.json"]) == 2
    assert "with --grid." in capsys.readouterr().err
    for grid in ("x", "x=a", "x=0:1:0", "x=0:1e30", "x=nan"):
        assert main(["rating-table", "long.json", "--grid", grid]) == 2
    assert main(["rating-table", "short.json", "--out", "rows.csv"]) == 3
