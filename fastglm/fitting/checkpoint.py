"""The coefficients that a long fit has reached, kept so that the same call resumes."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np

from fastglm.files import write_whole
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.options import FitOptions
from fastglm.fitting.starting import Start
from fastglm.passes.sweep import Job, T
from fastglm.version import VERSION

_HEAD = '{"format": "fastglm-checkpoint"'


class Checkpoint:
    """A digest of the data and the model, and the next point of each solver.

    A point is only ever a start, so no checkpoint can change a result. Without a path,
    nothing is kept.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        frame: ModelFrame,
        options: FitOptions,
    ) -> None:
        self._path = None if path is None else Path(path).expanduser()
        self.notes: list[str] = []
        self._points: dict[str, dict[str, list]] = {}
        if self._path is None:
            return
        about = (
            VERSION,
            frame.source.identity,
            frame.survey.fingerprint,
            frame.design.width,
        )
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
                self.notes.append(
                    f"The checkpoint {self._path.name} is from other data or another model, "
                    "and was replaced."
                )

    @property
    def is_kept(self) -> bool:
        """Whether there is a file."""
        return self._path is not None

    def start(self, name: str) -> Start | None:
        """Where a solver had got to."""
        if name not in self._points:
            return None
        point = self._points[name]
        return Start(
            np.array(point["coefficients"]), np.array(point["auxiliary"]), True
        )

    def save(self, name: str, start: Start) -> None:
        """Keep a solver's next point."""
        self.note(name, start)
        self._write()

    def note(self, name: str, start: Start) -> None:
        """Keep a point of a job that `saving` runs."""
        if self._path is None or start.auxiliary is None:
            return
        self._points[name] = {
            "coefficients": start.plain.tolist(),
            "auxiliary": start.auxiliary.tolist(),
        }

    def saving(self, job: Job[T]) -> Job[T]:
        """The same job, with the points that it has noted written before each pass."""
        try:
            queries = next(job)
            while True:
                self._write()
                queries = job.send((yield queries))
        except StopIteration as stop:
            return stop.value

    def _write(self) -> None:
        if self._path is None or not self._points:
            return
        rest = json.dumps({"identity": self._identity, "points": self._points})
        write_whole(self._path, f"{_HEAD}, {rest[1:]}")

    def finish(self) -> None:
        """Remove the file."""
        if self._path:
            self._path.unlink(missing_ok=True)
