"""Time, peak memory and counts of work for each case.

FASTGLM_BENCH_SIZE is a share of the full rows, or `smoke`: few rows, one run, and
beyond the main workloads only one case for each kind of job. FASTGLM_BENCH_LAKES is
where the lakes are kept.
"""

import json
import os
from pathlib import Path

from benchmarks.case import Case
from benchmarks.cases import TABLES
from benchmarks.contender import ROOT, measure, median

SIZE = os.environ.get("FASTGLM_BENCH_SIZE", "1")
LAKES = Path(os.environ.get("FASTGLM_BENCH_LAKES", ROOT / "lakes"))
SCALE, REPEATS = (0.005, 1) if SIZE == "smoke" else (float(SIZE), 3)
LIMIT = 900


def _cases() -> dict[str, Case]:
    """Leave out the cases that differ from an earlier one only in their peer."""
    kinds: dict[object, Case] = {}
    for table, cases in TABLES.items():
        for case in cases:
            job, brief = case.fastglm, SIZE == "smoke" and table != "workloads"
            kind = (job.runner, job.workers, "memory" in job.options)
            if table == "large":  # minutes for each commit, and nothing new
                continue
            kinds.setdefault(kind if brief else repr(job), case)
    return {case.name: case for case in kinds.values()}


CASES = _cases()


def _tracker(fact: str, unit: str):
    def track(self, name):
        # asv runs each benchmark in a process of its own; they share one measurement.
        saved = Path(f"{name}.json")
        if not saved.exists():
            job = CASES[name].fastglm.resized(SCALE, seed=0)
            runs = []
            for _ in range(REPEATS):
                runs.append(measure(job, LAKES, LIMIT, runs))
            saved.write_text(json.dumps(median(runs)))
        result = json.loads(saved.read_text())
        if "error" in result:
            raise RuntimeError(f"{name}: {result['error']}")
        value = result.get(fact)
        if value is None or (fact == "peak" and not value):
            return float("nan")  # which asv shows as "n/a"
        return value

    track.__name__, track.unit = f"track_{fact}", unit
    return track


class Cases:
    params = (list(CASES),)
    param_names = ("case",)
    timeout = 4 * LIMIT
    version = f"size {SIZE}"  # results at different sizes are never compared

    def setup_cache(self):
        """Have asv make the working folder that one commit's benchmarks share."""

    track_seconds = _tracker("seconds", "seconds")
    track_peak = _tracker("peak", "bytes")
    track_passes = _tracker("passes", "passes")
    track_hessian_passes = _tracker("hessian_passes", "passes")
    track_reads = _tracker("reads", "reads")
    track_tasks = _tracker("tasks", "tasks")
    track_fetched = _tracker("fetched", "bytes")
