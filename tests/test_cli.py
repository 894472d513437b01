import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import fastglm
from fastglm.cli import main
from fastglm.cli.commands import fit
from fastglm.cli.options import parse_penalty
from fastglm.cli.spelling import respelled
from tests.model.every_kind import changed, fitted, rows

COMMANDS = ["fit", "predict", "summary", "evaluate", "report", "sql", "head", "count"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder with `data`, `odd` data and a model `m.json`."""
    monkeypatch.chdir(tmp_path)
    pq.write_table(rows(), "data")
    pq.write_table(changed(rows(), x=[None], g=["l'est", "new"]), "odd")
    fitted("plain").save("m.json")

    def run(*words):
        status = main(words)
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run


def document(done):
    assert done.status == 0, done.err
    return json.loads(done.out, parse_constant=pytest.fail)


def test_help_imports_nothing_heavy():
    code = "import sys, fastglm.cli as c; c.main(['fit', '-h']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "--family" in words
    assert not {"numpy", "pandas", "pyarrow", "dask", "numba"} & set(words)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_with_an_example(run, command):
    assert command in run().out
    assert f"Example:\n    fastglm {command} " in run(command, "--help").out


def test_fit_gives_the_least_squares_line_on_several_paths(run):
    pq.write_table(rows()[:100], "a")
    pq.write_table(rows()[100:], "b")
    done = run("fit", "a", "b", "y ~ x", "--where", "k > 1", "--weights", "z", "--json")
    frame = rows().to_pandas().query("k > 1")
    line = np.polyfit(frame.x, frame.y, 1, w=np.sqrt(frame.z))
    found = {row["column"]: row["estimate"] for row in document(done)["coefficients"]}
    assert found == pytest.approx({"Intercept": line[1], "x": line[0]})


def test_summary_repeats_what_fit_printed(run):
    options = ["--cluster", "firm", "--cluster", "year", "--out", "new.json"]
    done = run("fit", "odd", "claims ~ x", "--family", "poisson", *options)
    assert "firm (6 clusters), year (25 clusters)" in done.out
    assert done.err.startswith("Warning: Dropped 1 of 240")
    assert run("summary", "new.json").out == done.out
    assert document(run("summary", "new.json", "--json"))["dropped"] == {"missing": 1}
    assert run("fit", "data", "claims ~ x", "--start", "new.json").status == 0


@pytest.mark.parametrize(
    "kind", ["separated_classes", "infinite_theta", "absorbed", "ridge", "naive_bayes"]
)
def test_json_is_standard_for_any_model(run, kind):
    fitted(kind).save("k.json")
    found = document(run("summary", "k.json", "--json"))
    assert len(found["coefficients"]) == fitted(kind).coef.size
    assert found["warnings"] == fitted(kind).warnings
    assert [row["edf"] for row in found["smooths"]] == fitted(kind).smooths.edf.tolist()


@pytest.mark.parametrize(
    ("text", "penalty"),
    [
        ("ridge(1e-6)", fastglm.Ridge(1e-6)),
        (" Lasso(alpha=1, free=['x'])", fastglm.Lasso(1, free=["x"])),
        ("elastic_net(1, 0.2)", fastglm.ElasticNet(1, 0.2)),
        (
            "GroupLasso(1, standardize=True, weights={'g': 2})",
            fastglm.GroupLasso(1, standardize=True, weights={"g": 2}),
        ),
    ],
)
def test_a_penalty_is_read_from_its_call(run, text, penalty):
    assert parse_penalty(text) == penalty
    done = run("fit", "data", "y ~ x + g", "--penalty", text, "--json")
    assert document(done)["penalty"] == str(penalty)


FIT = ["fit", "data", "y ~ x"]
BAD_PENALTIES = ["ridge", "ridge()", "rigde(1)", "ridge(open('made', 'w'))", "(" * 999]
BAD_PENALTIES += ["ridge(1, free=3)", "ridge(1, standardize='no')", "ridge(**{})"]


@pytest.mark.parametrize(
    ("words", "status", "word"),
    [
        (["fti"], 2, "fti"),
        (["fit"], 2, "Missing argument"),
        (["fit", "y ~ x", "data"], 2, "comes first"),
        ([*FIT, "--famly", "x"], 2, "--family"),
        ([*FIT, "--tol", "small"], 2, "small"),
        ([*FIT, "--memory", "lots"], 2, "lots"),
        ([*FIT, "--storage-options", "a=b"], 2, "JSON"),
        ([*FIT, "--scheduler", "nothing://127.0.0.1:1"], 2, "tcp://host"),
        *(([*FIT, "--penalty", text], 2, "--penalty") for text in BAD_PENALTIES),
        (["fit", "data", "y ~ x +\n(z"], 2, "y ~ x"),
        (["fit", "nowhere", "y ~ x"], 3, "nowhere"),
        (["fit", "nowhere", "y ~ x", "--out", "no/m.json"], 3, "Cannot write"),
        ([*FIT, "--out", "."], 3, "folder"),
        ([*FIT, "--out", "./data"], 3, "not a fastglm model"),
        (["fit", "odd", "y ~ x", "--strict", "--out", "made"], 3, "Dropped 1"),
        (["fit", "data", "sold ~ x", "--family=binomial", "--max-passes=1"], 4, "pass"),
        ([*FIT, "--tol", "0"], 2, "--tol is"),
        ([*FIT, "--version", "1"], 2, "--version is for Delta"),
        ([*FIT, "--decimal", ","], 2, "--delimiter and its like"),
        ([*FIT, "--checkpoint", "m.json"], 3, "not a fastglm checkpoint"),
        (["fit", ".", "y ~ x", "--out", "made"], 3, "the input"),
        (["report", "m.json", ".", "--out", "made"], 3, "the input"),
        (["predict", "m.json", "odd", "--out", "made"], 3, "Use --unseen nan or"),
        (["summary", "data"], 3, "not a fastglm model"),
        (["predict", "m.json", "odd", "--out", "made"], 3, "'new'"),
        (
            ["predict", "m.json", "odd", "--out=made", "--unseen=nan", "--strict"],
            3,
            "1",
        ),
        (["report", "m.json", "data", "--out", "m.json"], 3, "not a fastglm report"),
        (["sql", "m.json", "--dialect", "oracle"], 2, "oracle"),
    ],
    ids=lambda value: " ".join(value)[:60] if isinstance(value, list) else "",
)
def test_a_mistake_is_one_line_and_writes_nothing(run, words, status, word):
    done = run(*words)
    assert (done.status, done.out) == (status, "")
    assert done.err.count("\n") == 1 and word in done.err
    assert sorted(os.listdir()) == ["data", "m.json", "odd"]


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [
        (fastglm.TransientError("Try\nagain."), 75, "Error: Try again.\n"),
        (KeyboardInterrupt(), 128 + signal.SIGINT, ""),
    ],
)
def test_an_outage_or_an_interrupt_has_its_status(
    run, monkeypatch, error, status, text
):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(fastglm, "fit", fail)
    done = run(*FIT)
    assert (done.status, done.err) == (status, text)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fastglm", "--help"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_predict_writes_scores_and_counts_them(run):
    options = ["--out", "out", "--keep", "id", "--keep", "g", "--unseen", "nan"]
    done = run("predict", "m.json", "odd", *options, "--json")
    assert document(done) == {"rows": 240, "missing": 1, "unseen": 1}
    assert done.err.startswith("Warning: 1 of 240")
    assert "240 rows" in run("predict", "m.json", "data", *options, "--overwrite").out
    scores = pq.read_table("out")
    assert scores.column_names == ["id", "g", "prediction"]
    # A Poisson fit with an intercept reproduces the total.
    assert np.sum(scores["prediction"]) == pytest.approx(np.sum(rows()["claims"]))


def test_a_scheduler_does_the_work(run):
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, processes=False, protocol="tcp", **local) as cluster:
        words = ["predict", "m.json", "data", "--out", "out", "--json"]
        done = run(*words, "--scheduler", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 0
    assert document(done)["rows"] == 240


def test_sql_is_ready_to_follow_select(run):
    for kind, names in (("plain", 1), ("multinomial", 3)):
        fitted(kind).save("k.json")
        found = duckdb.sql(
            f"SELECT {run('sql', 'k.json').out} FROM read_parquet('data')"
        )
        expected = fitted(kind).predict(rows()).reshape(-1, names)
        np.testing.assert_allclose(found.fetchall(), expected)
    assert found.columns[-1] == "prediction_it's"
    assert list(document(run("sql", "k.json", "--json"))) == ["bus", "car", "it's"]


@pytest.mark.parametrize("kind", ["plain", "logit", "multinomial"])
def test_evaluate_prints_the_fitted_deviance_and_each_group(run, kind):
    fitted(kind).save("k.json")
    words = ["evaluate", "k.json", "data", "--by", "g", "--by", "day"]
    found = document(run(*words, "--json"))
    assert found["metrics"]["deviance"] == pytest.approx(fitted(kind).deviance)
    assert "l'est" in {row["g"] for row in found["by"]["g"]}
    assert all(word in run(*words).out for word in ("deviance", "Lift", "By day"))


def test_report_writes_a_page(run, tmp_path):
    done = run("report", "m.json", "data", "--out", "r.html")
    assert done.status == 0, done.err
    assert "Intercept" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_csv_file_is_read_with_the_options_that_the_messages_name(run, tmp_path):
    lines = ["día\ty", "01/02/2024\t1,500", "01/03/2024\t2,000", "01/04/2024\t2,500"]
    (tmp_path / "t.csv").write_text("\n".join(["a\tb", *lines]), "cp1252")
    words = ["fit", "t.csv", "y ~ month(día)", "--delimiter=tab", "--skip-rows=1"]
    for option in ["--encoding cp1252", "--date-format %d/%m/%Y", "--decimal ,"]:
        assert option in run(*words).err
        words += option.split()
    found = document(run(*words, "--json"))["coefficients"]
    assert [row["estimate"] for row in found] == pytest.approx([0.5, 0.5])


def test_a_table_is_fitted_at_an_earlier_version(run):
    deltalake = pytest.importorskip("deltalake")
    for count in (100, 200):
        table = rows().select(["x", "y"])[:count]
        deltalake.write_deltalake("table", table, mode="overwrite")
    assert (
        document(run("fit", "table", "y ~ x", "--version=0", "--json"))["nobs"] == 100
    )


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("Fill it in, or use missing='drop'.", "Fill it in, or use --missing drop."),
        ("Remove cov= and cluster=.", "Remove --cov and --cluster."),
        ("after max_passes=3 passes", "after --max-passes 3 passes"),
        ("no rows with where='x > 1'.", "no rows with --where 'x > 1'."),
        ("Check the URL and storage_options.", "Check the URL and --storage-options."),
        ("Write C(g, levels=[1], missing='level').", None),
        ("missing= can only be 'level'", None),
        ("lake/version=3/a.parquet and version=3/b.parquet differ", None),
        ("There is no column 'cov=' here", None),
    ],
)
def test_messages_name_options_and_leave_formulas_and_paths_alone(python, shell):
    assert respelled(python, fit.params) == (shell or python)


def test_head_and_count_show_the_rows_that_meet_a_filter(run, tmp_path):
    (tmp_path / "t.csv").write_text("Title\ng;x\na;0,5\nb;1,5\nc;2,5\n")
    words = ["t.csv", "--where", "x > 1", "--memory", "64MB"]
    assert run("head", *words, "-n", "1").out.split() == ["g", "x", "b", "1.5"]
    assert run("count", *words).out == "2\n"
