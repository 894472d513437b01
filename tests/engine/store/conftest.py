import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fastglm.sources import chunks


@pytest.fixture
def frame():
    rng, rows = np.random.default_rng(0), 40_000
    x, age = rng.normal(size=rows), rng.integers(18, 80, rows)
    return pd.DataFrame(
        {
            "y": rng.poisson(np.exp(x / 3 + age / 100)),
            "x": x,
            "z": np.where(rng.random(rows) < 0.01, np.nan, rng.random(rows)),
            "age": age,
            "g": rng.choice(["east", "north", "west"], rows),
            "id": np.arange(rows) * 7,
        }
    )


@pytest.fixture
def lake(frame, tmp_path, monkeypatch):
    """Four files, each a task of its own."""
    monkeypatch.setattr(chunks, "LONE_CHUNK_ROWS", 5_000)
    (folder := tmp_path / "lake").mkdir()
    for at, rows in enumerate(np.array_split(np.arange(len(frame)), 4)):
        frame.iloc[rows].to_parquet(folder / f"part-{at}.parquet", index=False)
    return folder


@pytest.fixture
def disk(monkeypatch):
    """A temporary folder that seems to have `free` bytes, for `checks` more writes."""
    state = SimpleNamespace(free=2**40, checks=np.inf)

    def usage(path):
        state.checks -= 1
        return SimpleNamespace(free=state.free if state.checks >= 0 else 0)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return state
