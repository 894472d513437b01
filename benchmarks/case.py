"""What a benchmark is made of: timed jobs, and the targets for their comparison."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from data_gen import WORKLOADS, Workload


@dataclass(frozen=True)
class Entrant:
    """One timed job. `runner` names a function in `jobs.py` or `peers.py`."""

    label: str
    runner: str
    workload: Workload
    options: dict[str, Any] = field(default_factory=dict)
    workers: int = 0  # single-thread worker processes; none means local threads
    threads: int = 0  # local threads; none means all the cores
    checkout: Path | None = None  # another copy of the project, whose fastglm is timed

    def resized(self, scale: float, seed: int) -> "Entrant":
        """Scale the rows, and with them the settings that are counted in rows."""
        old = self.workload
        rows = max(round(old.rows * scale), min(old.rows, 10_000))
        counts = ["clusters", "groups"]
        if old.file_rows != WORKLOADS[old.name].file_rows:
            counts.append("file_rows")
        scaled = {name: -(-getattr(old, name) * rows // old.rows) for name in counts}
        if old.levels != WORKLOADS[old.name].levels:
            scaled["levels"] = tuple(max(n * rows // old.rows, 2) for n in old.levels)
        return replace(self, workload=replace(old, rows=rows, seed=seed, **scaled))


@dataclass(frozen=True)
class Case:
    """A comparison. Targets left at 0 do not apply."""

    name: str
    about: str
    fastglm: Entrant
    peer: Entrant | None = None
    faster: float = 0  # at least this many times as fast as the peer
    slower: float = 0  # at most this many times as long as the peer
    extra: float = 0  # at most this many seconds more than the peer
    peak: float = 0  # at most this many megabytes
    passes: int | None = None  # at most this many passes
    reads: int | None = None  # at most this many reads of the source
    fetched: float = 0  # at most this many times the stored bytes of the used columns
    same_optimum: bool = True
    floor: bool = False  # whether one decode of the lake is timed too
