"""The race: `python -m benchmarks.race [NAMES]...`."""

import contextlib
import fnmatch
import json
import os
import platform
import sys
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import psutil

from benchmarks import verdict
from benchmarks.case import Case, Entrant
from benchmarks.cases import CASES, TABLES
from benchmarks.contender import measure, median, prepare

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
@click.option("--peer-repeats", type=click.IntRange(1), help="Fewer, for slow peers.")
@click.option("--rows-scale", type=click.FloatRange(0, min_open=True), default=1)
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--memory", help="fastglm's budget, such as 256MB.")
@click.option("--only", type=click.Choice(["fastglm", "peer"]), help="Run one side.")
@click.option("--limit", default=900.0, help="Seconds allowed for one run.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Another checkout, whose fastglm runs side by side. Its times are not saved.",
)
@click.option("--prepare", "preparing", is_flag=True, help="Write the lakes, and stop.")
@click.option(
    "--merge",
    "partial",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Copy the cases of this results file into --results, and stop.",
)
@click.option("--list", "listing", is_flag=True, help="Name the cases, and stop.")
def main(
    names: tuple[str, ...],
    lakes: Path,
    results: Path,
    repeats: int,
    peer_repeats: int | None,
    baseline: Path | None,
    preparing: bool,
    partial: Path | None,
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
    if partial:
        saved = json.loads(partial.read_text())
        for key, record in saved.pop("cases").items():
            merge(results, key, record, saved)
        return
    if baseline and not (baseline / "fastglm" / "__init__.py").exists():
        raise click.UsageError(f"{baseline} is not a checkout of fastglm")
    suffix = "".join(
        f" {name}={value}"
        for name, value in settings.items()
        if value != SETTINGS[name]
    )
    sound = True
    for case in select(names or ("workloads",)):
        roles = entrants(case, only, baseline, **settings)
        if preparing:
            for entrant in roles.values():
                prepare(entrant, lakes)
            continue
        counts = dict.fromkeys(roles, repeats) | {"peer": peer_repeats or repeats}
        fresh = run(roles, lakes, counts, limit)
        old = fresh.pop("baseline", None)
        record = merge(results, case.name + suffix, fresh, environment())
        row = verdict.cells(case, record)
        if old:
            row["baseline"] = verdict.against_baseline(case, record["fastglm"], old)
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
    case: Case,
    only: str | None,
    baseline: Path | None,
    rows_scale: float,
    seed: int,
    memory: str | None,
) -> dict[str, Entrant]:
    ours, roles = case.fastglm, {}
    if only != "peer":
        if memory and ours.runner == "jobs.fit":
            ours = replace(ours, options=ours.options | {"memory": memory})
        roles["fastglm"] = ours
        if baseline:
            roles["baseline"] = replace(ours, checkout=baseline)
    if only != "fastglm" and case.peer:
        roles["peer"] = case.peer
    if only != "fastglm" and case.floor:
        roles["decode"] = Entrant("one decode", "peers.decode", ours.workload)
    return {role: job.resized(rows_scale, seed) for role, job in roles.items()}


def run(
    roles: dict[str, Entrant], lakes: Path, repeats: dict[str, int], limit: float
) -> verdict.Record:
    """Alternate the contenders, so that a slow spell of the machine hits them all."""
    runs: dict[str, list[dict[str, Any]]] = {role: [] for role in roles}
    started = datetime.now(UTC).isoformat(timespec="seconds")
    for turn in range(max(repeats.values())):
        for role, entrant in roles.items():
            failed = any("error" in earlier for earlier in runs[role])
            if turn < repeats[role] and not failed:
                runs[role].append(measure(entrant, lakes, limit, runs[role]))
    return {
        role: median(runs[role]) | {"rows": entrant.workload.rows, "started": started}
        for role, entrant in roles.items()
    }


def merge(
    path: Path, key: str, fresh: verdict.Record, where: dict[str, Any]
) -> verdict.Record:
    """Add a case's runs and their `environment`; return all that the file has of it."""
    results = json.loads(path.read_text()) if path.exists() else {}
    results["machine"] = where["machine"]
    results.setdefault("versions", {}).update(where["versions"])
    record = results.setdefault("cases", {}).setdefault(key, {})
    record.update(fresh)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)
    return record


def environment() -> dict[str, Any]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"machine": machine(), "versions": versions}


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
