"""The commands for many models, paths and splits agree with the library."""

import json

import numpy as np
import pandas as pd
import pytest

import fastglm
from fastglm.cli import main


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600), "z": rng.normal(size=600)})
    frame = frame.assign(id=frame.index, shop=rng.choice(["a", "b c"], 600))
    frame["y"] = frame.x + rng.normal(size=600)
    frame.to_parquet("rows.parquet")
    return frame


@pytest.fixture
def run(capsys):
    def call(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return call


def test_a_model_for_each_group_is_saved_scored_and_refreshed(rows, run, capsys):
    fitted = run("fit", "rows.parquet", "y ~ x", "--by", "shop", "--out", "m.json")
    assert [model["key"] for model in fitted["models"]] == ["a", "b c"]
    run("predict", "m.json", "rows.parquet", "--out", "scores", "--kind", "pearson")
    squares = (pd.read_parquet("scores").prediction ** 2).groupby(rows.shop).sum()
    assert squares.tolist() == pytest.approx([m["deviance"] for m in fitted["models"]])
    run("update", "m.json", "rows.parquet", "--change", "+ z", "--out", "m.json")
    assert run("summary", "m.json", "--group", "b c")["formula"] == "y ~ x + z"
    own = ["rows.parquet", "--group", "a", "--where", "shop == 'a'"]
    dropped = run("drop1", "m.json", *own)
    assert dropped[2]["deviance"] == pytest.approx(fitted["models"][0]["deviance"])
    test = run("wald", "m.json", "z = 0", "--group", "a")
    assert test["p_value"] == pytest.approx(dropped[2]["p_value"])
    assert run("add1", "m.json", *own, "--term", "x:z")[1]["df"] == 1
    assert main(["sql", "m.json"]) == 2
    assert "as in --group a" in capsys.readouterr().err


def test_a_path_saves_the_selected_model_of_one_side(rows, run):
    side = ["--split", "train", "--split-by", "id", "--split-test", "0.3"]
    found = run(
        "path",
        "rows.parquet",
        "y ~ x + z",
        "--alphas",
        "9",
        "--select",
        "1se",
        "--out",
        "m.json",
        *side,
    )
    train, _ = fastglm.dataset("rows.parquet").split(0.3, by="id")
    expected = fastglm.fit_path("y ~ x + z", train, alphas=9).best_1se
    assert found["alpha"] == pytest.approx(expected.penalty.alpha)
    np.testing.assert_allclose(fastglm.load("m.json").coef, expected.coef)
    assert main(["count", "rows.parquet", "--split", "test"]) == 2
