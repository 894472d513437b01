"""Timing one entrant in a process of its own, so that its peak memory is its own."""

import contextlib
import importlib
import json
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.case import Entrant
from data_gen import Workload, ensure

ROOT = Path(__file__).parents[1]
WARM_UP_CELLS, WARM_UP_LEVELS = 3_000_000, 300
QUICK = 0.15  # seconds: a shorter job is timed again, until a second has been spent

# The checkout goes last on the path, so that the fastglm which asv installed wins.
CHILD = "import sys; sys.path.append(sys.argv[1]); import benchmarks.contender as c; "


class Clock:
    """Times its `with` block, and notes the peak memory up to the block's end."""

    def __enter__(self) -> None:
        self.start = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.seconds = time.perf_counter() - self.start
        self.peak = _peak_bytes()


def prepare(entrant: Entrant, lakes: Path) -> list[tuple[Entrant, Path]]:
    """Return the warm-up and the job, each with its lake, which is written if absent."""
    warm_up = replace(entrant, workload=_miniature(entrant.workload))
    return [(job, ensure(job.workload, lakes.resolve())) for job in (warm_up, entrant)]


def measure(
    entrant: Entrant, lakes: Path, limit: float, earlier: list[dict[str, Any]]
) -> dict[str, Any]:
    """Run once. Gives `seconds`, `peak` and what the runner reports, or `error`.

    As much memory as its `earlier` runs took is touched and freed just before.
    """
    needs = max((int(run.get("peak", 0)) for run in earlier), default=0)
    jobs = prepare(entrant, lakes)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "jobs").write_bytes(pickle.dumps((*jobs, needs)))
        variables = {"PYTHONDONTWRITEBYTECODE": ""}  # installs have bytecode
        if entrant.checkout:
            # Only its fastglm goes on the path: the benchmarks stay this checkout's.
            Path(scratch, "fastglm").symlink_to(entrant.checkout.resolve() / "fastglm")
            paths = [scratch, *filter(None, [os.environ.get("PYTHONPATH")])]
            variables["PYTHONPATH"] = os.pathsep.join(paths)
        child = subprocess.Popen(
            [sys.executable, "-c", CHILD + "c.main()", ROOT],
            cwd=scratch,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            output, _ = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            return {"error": f"over {limit:g} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # its workers or its JVM too
            child.wait()
        if child.returncode:
            print(output, file=sys.stderr)
            return {"error": f"failed with status {child.returncode}"}
        return json.loads(Path(scratch, "result").read_text())


def median(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Join runs of one entrant: the first error, or the median time and peak.

    Of an even number it takes the lower middle time, since a first run is cold.
    """
    for run in runs:
        if "error" in run:
            return run
    return runs[-1] | {
        "seconds": statistics.median_low(run["seconds"] for run in runs),
        "peak": statistics.median(run["peak"] for run in runs),
        "runs": [run["seconds"] for run in runs],
    }


def main() -> None:
    """In the child: warm up on the small lake, then time the real one."""
    jobs = pickle.loads(Path("jobs").read_bytes())
    (warm_up, small_lake), (entrant, lake), needs = jobs
    module, name = entrant.runner.split(".")
    runner = getattr(importlib.import_module(f"benchmarks.{module}"), name)

    def run(job: Entrant, data: Path) -> dict[str, Any]:
        clock = Clock()
        facts = runner(job.workload, data, clock, **job.options) or {}
        return {"seconds": clock.seconds, "peak": clock.peak} | facts

    with _scheduler(entrant):
        run(warm_up, small_lake)
        _touch(needs)
        start, runs = time.perf_counter(), [run(entrant, lake)]
        while runs[0]["seconds"] < QUICK and time.perf_counter() - start < 1:
            runs.append(run(entrant, lake))
    result = runs[0] | {"seconds": median(runs)["seconds"]}
    Path("result").write_text(json.dumps(result))


def _touch(size: int) -> None:
    """A virtual machine may hand its free pages back to the host. Their next use then
    costs twenty times as much, which would fall on the contenders at random.
    """
    if size:
        script = f"import numpy; numpy.ones({size // 8})"
        subprocess.run([sys.executable, "-c", script], check=True)


def _miniature(workload: Workload) -> Workload:
    """Other rows of the same kind, enough to import and compile what the job uses."""
    rows = min(WARM_UP_CELLS // len(workload.columns), 200_000)
    if workload.rows <= rows:
        return replace(workload, seed=workload.seed + 1)
    # A long text, or thousands of dense coefficients, would set the peak by themselves.
    if workload.note_bytes:
        workload = replace(workload, note_bytes=1)
    if not (workload.ridge or workload.absorbed):
        levels = tuple(min(count, WARM_UP_LEVELS) for count in workload.levels)
        workload = replace(workload, levels=levels)
    return replace(workload, rows=rows, file_rows=-(-rows // 4))


@contextlib.contextmanager
def _scheduler(entrant: Entrant) -> Iterator[None]:
    if entrant.workers:
        from distributed import Client, LocalCluster

        cluster = LocalCluster(
            n_workers=entrant.workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # the scheduler's HTTP port, always open
            scheduler_kwargs={"dashboard": False},
        )
        with cluster, Client(cluster):
            yield
    elif entrant.threads:
        import dask

        with dask.config.set(num_workers=entrant.threads):
            yield
    else:
        yield


def _peak_bytes() -> int:
    """Add the resident high-water marks of this process and its children, on Linux.

    `ru_maxrss` would not do: a child starts with its parent's.
    """
    total, process = 0, psutil.Process()
    for member in process, *process.children(recursive=True):
        with contextlib.suppress(OSError, IndexError):
            status = Path(f"/proc/{member.pid}/status").read_text()
            total += int(status.split("VmHWM:")[1].split()[0]) * 1024
    return total
