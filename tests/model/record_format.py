"""Write a file of each kind of model in the present format, and what each predicts.

Run `python -m tests.model.record_format` until the format is released, and never after:
from then on these files stand for those that users have.
"""

import json
from pathlib import Path

import pyarrow.parquet as pq

from fastglm.model.storage.migration import FORMAT_VERSION
from tests.model.every_kind import KINDS, fitted

SAVED = Path(__file__).parent / "saved"


def results_file(version):
    return SAVED / ("results.json" if version == 1 else f"results_v{version}.json")


def record():
    folder, rows = SAVED / f"v{FORMAT_VERSION}", pq.read_table(SAVED / "rows.parquet")
    folder.mkdir(exist_ok=True)
    lines = []
    for kind in KINDS:
        model = fitted(kind)
        model.save(folder / f"{kind}.json")
        results = {
            "predictions": model.predict(rows, unseen="nan").tolist(),
            "std_errors": model.std_errors.to_numpy().tolist(),
        }
        lines.append(f'"{kind}": {json.dumps(results)}')
    results_file(FORMAT_VERSION).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
