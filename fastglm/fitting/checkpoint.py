"""The coefficients that a long fit has reached, kept so that the same call resumes."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np

from fastglm.errors import DataError
from fastglm.files import write_whole
from fastglm.fitting.frame import ModelFrame
from fastglm.fitting.starting import Guess
from fastglm.passes.objective import Objective
from fastglm.version import VERSION

_HEAD = '{"format": "fastglm-checkpoint"'


def check_path(path: str | os.PathLike[str] | None) -> None:
    """Refuse at once a path that cannot be written, or that holds something else."""
    if path is None:
        return
    file = Path(path).expanduser()
    if not file.parent.is_dir() or file.is_dir():
        raise DataError(
            f"The checkpoint {path} must be a file in a folder that exists."
        )
    if file.exists():
        with file.open("rb") as stream:
            if not _HEAD.encode().startswith(stream.read(len(_HEAD))):
                raise DataError(
                    f"{path} is not a fastglm checkpoint, and would be overwritten. "
                    "Remove it, or choose another path."
                )


class Checkpoint:
    """A digest of the data and the model, and the next point of each solver.

    A point is only ever a start, so no checkpoint can change a result. Without a path,
    nothing is kept.
    """

    def __init__(self, path: str | os.PathLike[str] | None, frame: ModelFrame) -> None:
        self._path = None if path is None else Path(path).expanduser()
        self._points: dict[str, dict[str, list]] = {}
        if self._path is None:
            return
        about = (
            VERSION,
            frame.scan.source.identity,
            frame.survey.fingerprint,
            frame.design.width,
        )
        options = frame.options
        model = (options.inputs, options.largest, options.penalty)
        self._identity = hashlib.sha256(repr((about, model)).encode()).hexdigest()
        if self._path.exists():
            try:
                saved = json.loads(self._path.read_bytes())
            except ValueError:
                saved = {}
            if saved.get("identity") == self._identity:
                self._points = saved["points"]
            else:
                frame.warnings.append(
                    f"The checkpoint {self._path.name} is from other data or another model, "
                    "and was replaced."
                )

    def guess(self, name: str) -> Guess | None:
        """Where a solver had got to."""
        if name not in self._points:
            return None
        point = self._points[name]
        return Guess(np.array(point["coefficients"]), np.array(point["extras"]), True)

    def save(self, name: str, objective: Objective, b: np.ndarray) -> None:
        """Keep a solver's next point."""
        if self._path is None or not np.isfinite(b).all():
            return
        predictor = objective.predictor(b)
        self._points[name] = {
            "coefficients": predictor.basis.to_plain(predictor.coefficients).tolist(),
            "extras": predictor.auxiliary.tolist(),
        }
        rest = json.dumps({"identity": self._identity, "points": self._points})
        write_whole(self._path, f"{_HEAD}, {rest[1:]}")

    def finish(self) -> None:
        """Remove the file."""
        if self._path:
            self._path.unlink(missing_ok=True)
