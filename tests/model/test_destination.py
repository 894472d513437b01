"""Publishing that is cut short at each of its steps, locally and in an object store."""

import io
import itertools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import fsspec
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import fastglm
from fastglm.model.output.destination import Destination
from tests.model.every_kind import fitted, rows

OLD, NEW = [b"old 0", b"old 1", b"old 2"], [b"new 0", b"new 1"]


def publish(out, contents):
    place = Destination.at(str(out), {}, overwrite=True)
    place.recover()
    with place.staging():
        drafts = []
        for content in [*contents, b"from a task that ran twice"]:
            name, stream = place.draft()
            with stream:
                stream.write(content)
            drafts.append(name)
        place.publish(drafts[:-1])


def visible(out):
    system, path = fsspec.core.url_to_fs(str(out))
    names = sorted(system.ls(path, detail=False))
    parts = [system.cat_file(name) for name in names if name.endswith(".parquet")]
    return parts, system.exists(f"{path}/_SUCCESS")


def check_cut_short(out):
    """Never a mixture; marked only if whole; and whole again after a recovery."""
    parts, is_marked = visible(out)
    assert set(parts) <= set(OLD) or set(parts) <= set(NEW)
    assert parts in (OLD, NEW) or not is_marked
    Destination.at(str(out), {}, overwrite=False).recover()
    assert visible(out) in ((OLD, True), (NEW, True))
    return parts


class FlatStore(MemoryFileSystem):
    """A store that cannot move a file, and fails for good after `steps` changes."""

    protocol = "flat"
    store, pseudo_dirs, steps = {}, [""], None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flat://"))

    def _step(self):
        if FlatStore.steps is not None and next(FlatStore.steps) <= 0:
            raise ConnectionError("the store is down")

    def mv(self, *paths, **options):
        raise NotImplementedError("no hierarchical namespace")

    def cp_file(self, *paths, **options):
        self._step()
        super().cp_file(*paths, **options)

    def rm(self, *paths, **options):
        self._step()
        super().rm(*paths, **options)

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self._step()
            file = super()._open(path, mode, **options)
            file.mode = mode
            return file
        file = io.BytesIO(self.cat_file(path))
        file.mode = mode
        return file


fsspec.register_implementation("flat", FlatStore)


def test_scores_reach_a_store_that_cannot_move_files():
    for _ in range(2):
        fitted("plain").predict_to(rows(), "flat://box/scores", overwrite=True)
    (part,), is_marked = visible("flat://box/scores")
    scores = pq.read_table(io.BytesIO(part))["prediction"].to_pylist()
    assert is_marked and scores == fitted("plain").predict(rows()).tolist()
    assert len(FlatStore().find("/box/scores")) == 2


def test_an_outage_at_any_step_neither_mixes_nor_loses_rows(monkeypatch):
    seen = []
    for steps in range(13):
        publish(out := f"flat://box/{steps}/scores", OLD)
        with monkeypatch.context() as patch:
            patch.setattr(FlatStore, "steps", itertools.count(steps, -1))
            with suppress(fastglm.TransientError, ConnectionError):
                publish(out, NEW)
        seen.append(check_cut_short(out))
    assert seen[0] == OLD and seen[-1] == NEW and [] in seen


# Forks one child for each step, which dies there without any cleaning up.
KILL = """
import os, re, sys
from fastglm.model.output import destination
from tests.model.test_destination import NEW, OLD, publish

def fail(*folders):
    raise OSError

def dying(lines):
    def trace(frame, event, argument):
        nonlocal lines
        is_step = re.search("exchange|replace|move|write|lambda", frame.f_code.co_name)
        if is_step and frame.f_code.co_filename == destination.__file__:
            if lines == 0:
                os._exit(9)
            lines -= event == "line"
            return trace
    return trace

def traced(self, drafts, publish=destination.Destination.publish):
    sys.settrace(dying(step))
    publish(self, drafts)

if sys.argv[2] == "False":
    destination.exchange = fail
for step in range(1000):
    publish(out := f"{sys.argv[1]}/{step}/scores", OLD)
    if not os.fork():
        destination.Destination.publish = traced
        publish(out, NEW)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and swaps folders")
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_line_neither_mixes_nor_loses_rows(tmp_path, can_exchange):
    command = [sys.executable, "-c", KILL, str(tmp_path), str(can_exchange)]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    seen = [check_cut_short(job / "scores") for job in tmp_path.iterdir()]
    assert OLD in seen and NEW in seen
    assert all(parts in (OLD, NEW) for parts in seen) == can_exchange
    for job in tmp_path.iterdir():
        publish(job / "scores", NEW)
        assert os.listdir(job) == ["scores"]
        assert len(os.listdir(job / "scores")) == len(NEW) + 1


def test_the_folder_keeps_its_mode_and_hidden_files(tmp_path, monkeypatch):
    publish(out := tmp_path / "scores", OLD)
    out.chmod(0o750)
    (out / ".gitkeep").write_text("mine")
    publish(out, NEW)
    assert (out / ".gitkeep").read_text() == "mine"
    assert out.stat().st_mode & 0o777 == 0o750
    monkeypatch.chdir(out)
    publish(".", OLD)
    assert visible(".") == (OLD, True)
