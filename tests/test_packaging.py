"""A copy of the package with nothing compiled works wherever it is installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastglm

X, Y = [0, 1, 2, 3], [1, 3, 2, 7]

# Runs the command line as if no extra, and no package of the tests, were installed.
PROGRAM = """
import os, runpy, sys
absent = "deltalake duckdb formulaic matplotlib polars sklearn sqlglot statsmodels"
sys.modules.update(dict.fromkeys(absent.split()))
import fastglm
assert fastglm.__file__.startswith(os.environ["PYTHONPATH"]), fastglm.__file__
runpy.run_module("fastglm", run_name="__main__")
"""


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(
        Path(fastglm.__file__).parent,
        tmp_path / "site/fastglm",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    rows = "".join(f"{x},{y}\n" for x, y in zip(X, Y))
    (tmp_path / "rows.csv").write_text(f"x,y\n{rows}")
    return tmp_path


def start(folder, *arguments):
    settings = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("NUMBA_", "XDG_"))
    }
    settings.update(HOME=str(folder / "home"), PYTHONPATH=str(folder / "site"))
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *arguments],
        cwd=folder,
        env=settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def start_fit(folder):
    return start(folder, "fit", "rows.csv", "y ~ x", "--json")


def assert_least_squares(*processes):
    outputs = [process.communicate() for process in processes]
    for process, (out, errors) in zip(processes, outputs):
        assert (process.returncode, errors) == (0, "")
        found = [row["estimate"] for row in json.loads(out)["coefficients"]]
        np.testing.assert_allclose(found, np.polyfit(X, Y, 1)[::-1], rtol=1e-6)


def test_a_fit_needs_no_writable_install_or_home(folder):
    # Root ignores permissions, but nobody can make a folder where a file stands.
    (folder / "home").touch()
    for package in list(folder.glob("site/**/__init__.py")):
        (package.parent / "__pycache__").touch()
    assert_least_squares(start_fit(folder))
    assert not list(folder.glob("**/*.nbi"))


def test_four_cold_processes_at_once_leave_kernels_that_a_fifth_uses(folder):
    def kernels():
        return {path: path.stat().st_mtime_ns for path in folder.glob("**/*.nbc")}

    assert_least_squares(*[start_fit(folder) for _ in range(4)])
    compiled = kernels()
    assert compiled
    assert_least_squares(start_fit(folder))
    assert kernels() == compiled


def test_a_missing_extra_names_itself(folder):
    fastglm.fit("y ~ x", folder / "rows.csv").save(folder / "model.json")
    process = start(folder, "sql", "model.json")
    _, errors = process.communicate()
    assert process.returncode == 2
    assert "pip install '.[sql]'" in errors
