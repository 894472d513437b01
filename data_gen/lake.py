"""Writing a workload's rows as a folder of files."""

import dataclasses
import json
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from data_gen.population import Population
from data_gen.workloads import WORKLOADS, Workload

TRUTH = "_truth.json"  # readers skip a name that starts with an underscore
CSV = "rows.csv"


def write(workload: Workload, folder: Path) -> None:
    """Write a lake, whole or not at all, holding one row group at a time.

    `_truth.json` beside the files has the settings, the formula and the coefficients.
    """
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use: remove it, or name a new folder")
    population = Population(workload)
    tables = population.blocks()
    if workload.sort_by:
        tables = iter([pa.concat_tables(tables).sort_by(workload.sort_by)])
    truth = {
        "workload": dataclasses.asdict(workload),
        "formula": workload.formula,
        "coefficients": population.coefficients().to_dict(),
    }
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        draft = Path(scratch, "lake")
        draft.mkdir()
        if workload.csv:
            _write_csv(tables, draft / CSV)
        else:
            _write_parquet(tables, workload, draft)
        (draft / TRUTH).write_text(json.dumps(truth, indent=1))
        draft.replace(folder)


def ensure(workload: Workload, root: Path) -> Path:
    """Return the workload's folder (or CSV file) under `root`, written if absent.

    The name spells out each difference from the table, so variants lie side by side.
    """
    usual = dataclasses.asdict(WORKLOADS.get(workload.name, Workload(workload.name)))
    changes = [
        "".join(c for c in f"{name}_{value}" if c.isalnum() or c in "_.,")
        for name, value in dataclasses.asdict(workload).items()
        if value != usual[name]
    ]
    folder = root / "-".join([workload.name, *changes])
    if not (folder / TRUTH).exists():
        write(workload, folder)
    return folder / CSV if workload.csv else folder


def _write_csv(tables: Iterator[pa.Table], path: Path) -> None:
    first = next(tables)
    with pyarrow.csv.CSVWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_parquet(
    tables: Iterable[pa.Table], workload: Workload, folder: Path
) -> None:
    for index, numbered in groupby(_row_groups(tables, workload), itemgetter(0)):
        writer = None
        for _, group in numbered:
            writer = writer or pq.ParquetWriter(
                folder / f"part-{index:06d}.parquet",
                group.schema,
                compression=workload.compression,
            )
            writer.write_table(group, row_group_size=len(group))
        assert writer is not None
        writer.close()


def _row_groups(
    tables: Iterable[pa.Table], workload: Workload
) -> Iterator[tuple[int, pa.Table]]:
    """Cut a stream of tables into row groups, each with the number of its file."""
    written, held = 0, []
    for table in tables:
        held.append(table)
        while written < workload.rows:
            file, used = divmod(written, workload.file_rows)
            room = min(workload.file_rows - used, workload.rows - written)
            size = min(workload.row_group_rows, room)
            if sum(map(len, held)) < size:
                break
            rows = pa.concat_tables(held)
            yield file, rows.slice(0, size)
            written, held = written + size, [rows.slice(size)]
