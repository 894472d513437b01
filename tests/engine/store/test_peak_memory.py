"""A whole fit stays within its budget, in a process of its own."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

FILES, FILE_ROWS, NUMBERS = 24, 250_000, 16
# The interpreter and its libraries take about 300 MB. The rows alone would take 770 MB.
MOST_BYTES = 700 * 2**20

# The kernel's own high-water mark, since `getrusage` inherits the parent's.
CHILD = """
import sys, dask, fastglm
dask.config.set(num_workers=2)
model = fastglm.fit("y ~ .", sys.argv[1], family="binomial", memory="256MB")
(line,) = (line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(model.nobs, int(line.split()[1]) * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_lake_three_times_the_budget_is_fitted_under_700_mb(tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.normal(size=FILE_ROWS) for j in range(NUMBERS)}
    columns["y"] = rng.random(FILE_ROWS) < 1 / (1 + np.exp(-columns["x0"]))
    columns["g"] = rng.choice(list("abcde"), FILE_ROWS)
    pq.write_table(pa.table(columns), tmp_path / "0.parquet", use_dictionary=["g"])
    for at in range(1, FILES):
        (tmp_path / f"{at}.parquet").hardlink_to(tmp_path / "0.parquet")
    command = [sys.executable, "-c", CHILD, str(tmp_path)]
    rows, peak = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert float(rows) == FILES * FILE_ROWS
    assert int(peak) < MOST_BYTES
