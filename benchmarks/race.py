"""The race: `python -m benchmarks.race [NAMES]...`."""

import contextlib
import fnmatch
import json
import os
import platform
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks import verdict
from benchmarks.cases import CASES, TABLES, Case, Entrant
from benchmarks.contender import measure, median

RESULTS = Path(__file__).with_name("results.json")
PACKAGES = (
    *("fastglm", "numpy", "scipy", "numba", "pyarrow", "pandas", "dask", "glum"),
    *("scikit-learn", "pyfixest", "duckdb", "polars", "pyspark", "dask-glm"),
)
SETTINGS = {"rows_scale": 1, "seed": 0, "memory": None}  # of the published results


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1)
@click.option("--lakes", type=Path, default="lakes", help="Absent ones are written.")
@click.option("--results", type=Path, default=RESULTS, show_default=False)
@click.option("--repeats", type=click.IntRange(1), default=3)
@click.option("--rows-scale", type=click.FloatRange(0, min_open=True), default=1)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--memory", help="fastglm's budget, such as 256MB.")
@click.option("--only", type=click.Choice(["fastglm", "peer"]), help="Run one side.")
@click.option("--limit", default=900.0, help="Seconds allowed for one run.")
@click.option("--list", "listing", is_flag=True, help="Name the cases, and stop.")
def main(
    names: tuple[str, ...],
    lakes: Path,
    results: Path,
    repeats: int,
    only: str | None,
    limit: float,
    listing: bool,
    **settings: Any,
) -> None:
    """Race fastglm against its peers, from Parquet folder to result.

    NAMES are cases, tables of cases, or patterns such as '*-streamed'; the default is
    the table `workloads`. Results are merged into benchmarks/results.json, where runs
    with another scale, seed or budget are kept apart. The exit status is 1 if a run
    failed, or if two optima differ.
    """
    if listing:
        for table, cases in TABLES.items():
            click.echo(f"{table}: {' '.join(case.name for case in cases)}")
        return
    suffix = "".join(
        f" {name}={value}"
        for name, value in settings.items()
        if value != SETTINGS[name]
    )
    sound = True
    for case in select(names or ("workloads",)):
        fresh = run(entrants(case, only, **settings), lakes, repeats, limit)
        record = merge(results, case.name + suffix, fresh)
        row = verdict.cells(case, record)
        click.echo(f"{case.name}{suffix}")
        for heading, text in list(row.items())[1:]:
            if text:
                click.echo(f"  {heading:<26} {text.replace('**', '')}")
        sound &= verdict.agrees(case, record)
        sound &= not any("error" in result for result in fresh.values())
    sys.exit(0 if sound else 1)


def select(names: tuple[str, ...]) -> list[Case]:
    chosen = {}
    for name in names:
        found = TABLES.get(name) or [CASES[n] for n in fnmatch.filter(CASES, name)]
        if not found:
            raise click.UsageError(f"no case is named {name!r}: see --list")
        chosen |= {case.name: case for case in found}
    return list(chosen.values())


def entrants(
    case: Case, only: str | None, rows_scale: float, seed: int, memory: str | None
) -> dict[str, Entrant]:
    ours, roles = case.fastglm, {}
    if only != "peer":
        if memory and ours.runner == "jobs.fit":
            ours = replace(ours, options=ours.options | {"memory": memory})
        roles["fastglm"] = ours
    if only != "fastglm" and case.peer:
        roles["peer"] = case.peer
    if only != "fastglm" and case.floor:
        roles["decode"] = Entrant("one decode", "peers.decode", ours.workload)
    return {role: job.resized(rows_scale, seed) for role, job in roles.items()}


def run(
    roles: dict[str, Entrant], lakes: Path, repeats: int, limit: float
) -> verdict.Record:
    """Alternate the contenders, so that a slow spell of the machine hits them all."""
    runs: dict[str, list[dict[str, Any]]] = {role: [] for role in roles}
    for _ in range(repeats):
        for role, entrant in roles.items():
            if not any("error" in earlier for earlier in runs[role]):
                runs[role].append(measure(entrant, lakes, limit, runs[role]))
    return {
        role: median(runs[role]) | {"rows": entrant.workload.rows}
        for role, entrant in roles.items()
    }


def merge(path: Path, key: str, fresh: verdict.Record) -> verdict.Record:
    """Add to the file, and return all that it now holds for the case."""
    results = json.loads(path.read_text()) if path.exists() else {}
    results["machine"] = machine()
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            results.setdefault("versions", {})[package] = metadata.version(package)
    record = results.setdefault("cases", {}).setdefault(key, {})
    record.update(fresh)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)
    return record


def machine() -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
        processor = line.partition(":")[2].strip()
    return (
        f"{processor}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


if __name__ == "__main__":
    main()
