"""Writing a workload's rows as a folder of files."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from data_gen.population import BLOCK_ROWS, Population, TrueModel
from data_gen.repetitive import Experiment, Motor, Movers
from data_gen.workloads import WORKLOADS, Workload

TRUTH = "_truth.json"  # readers skip a name that starts with an underscore
CSV = "rows.csv"
NAMED_LAKES: dict[str, Callable[[Workload], TrueModel]] = {
    "motor": Motor,
    "experiment": Experiment,
    "movers": Movers,
    "movers_poisson": Movers,
}
# The settings that a named lake takes. The others describe random columns.
NAMED_LAKE_SETTINGS = {
    *("rows", "seed", "mean", "effect", "sort_by"),
    *("file_rows", "row_group_rows", "compression", "csv"),
}
MOST_THREADS = 8  # each holds a row group


def true_model(workload: Workload) -> TrueModel:
    """Return the model that the workload's rows are drawn from."""
    if min(workload.rows, workload.file_rows, workload.row_group_rows) < 1:
        raise ValueError("rows, file rows and row group rows must be at least 1")
    if workload.sort_by and workload.sort_by not in workload.columns:
        raise ValueError(
            f"unknown column {workload.sort_by!r}: use one of {', '.join(workload.columns)}"
        )
    if workload.name not in NAMED_LAKES:
        return Population(workload)
    if fixed := sorted(_changes(workload).keys() - NAMED_LAKE_SETTINGS):
        raise ValueError(f"{workload.name} has no setting {', '.join(fixed)}")
    return NAMED_LAKES[workload.name](workload)


def write(workload: Workload, folder: Path) -> None:
    """Write a lake, whole or not at all, holding one row group for each thread.

    `_truth.json` beside the files has the settings, the formula and the coefficients.
    """
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use: remove it, or name a new folder")
    model = true_model(workload)
    rows = _row_reader(model)
    truth = {
        "workload": dataclasses.asdict(workload),
        "formula": workload.formula,
        "coefficients": model.coefficients().to_dict(),
        **model.other_truths(),
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch, "lake")
        draft.mkdir()
        if workload.csv:
            starts = range(0, workload.rows, BLOCK_ROWS)
            _write_csv((rows(at, at + BLOCK_ROWS) for at in starts), draft / CSV)
        else:
            _write_parquet(rows, workload, draft)
        (draft / TRUTH).write_text(json.dumps(truth, indent=1))
        draft.replace(folder)


def ensure(workload: Workload, root: Path) -> Path:
    """Return the workload's folder (or CSV file) under `root`, written if absent.

    The name spells out each difference from the table, so variants lie side by side.
    """
    changes = [
        "".join(c for c in f"{name}_{value}" if c.isalnum() or c in "_.,")
        for name, value in _changes(workload).items()
    ]
    folder = root / "-".join([workload.name, *changes])
    if not (folder / TRUTH).exists():
        write(workload, folder)
    return folder / CSV if workload.csv else folder


def _changes(workload: Workload) -> dict[str, object]:
    """The settings that differ from those in the table of workloads."""
    usual = dataclasses.asdict(WORKLOADS.get(workload.name, Workload(workload.name)))
    settings = dataclasses.asdict(workload)
    return {name: value for name, value in settings.items() if value != usual[name]}


def _row_reader(model: TrueModel) -> Callable[[int, int], pa.Table]:
    """Return a function that gives the lake's rows from `start` up to `stop`."""
    workload = model.workload
    if workload.sort_by:
        table = pa.concat_tables(model.blocks()).sort_by(workload.sort_by)
        return lambda start, stop: table[start:stop]
    block = lru_cache(MOST_THREADS)(model.block)  # small files share a block

    def rows(start: int, stop: int) -> pa.Table:
        first, last = start // BLOCK_ROWS, (min(stop, workload.rows) - 1) // BLOCK_ROWS
        table = pa.concat_tables(map(block, range(first, last + 1)))
        return table.slice(start - first * BLOCK_ROWS, stop - start)

    return rows


def _write_csv(tables: Iterator[pa.Table], path: Path) -> None:
    first = next(tables)
    with pyarrow.csv.CSVWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_parquet(
    rows: Callable[[int, int], pa.Table], workload: Workload, folder: Path
) -> None:
    write_file = partial(_write_file, rows, workload, folder)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
        list(pool.map(write_file, range(-(-workload.rows // workload.file_rows))))


def _write_file(
    rows: Callable[[int, int], pa.Table], workload: Workload, folder: Path, index: int
) -> None:
    start, size = index * workload.file_rows, workload.row_group_rows
    stop = min(start + workload.file_rows, workload.rows)
    groups = (rows(at, min(at + size, stop)) for at in range(start, stop, size))
    first, path = next(groups), folder / f"part-{index:06d}.parquet"
    with pq.ParquetWriter(path, first.schema, compression=workload.compression) as file:
        for group in chain([first], groups):
            file.write_table(group, row_group_size=len(group))
