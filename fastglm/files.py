"""Local files that are written whole or not at all."""

import os
import uuid
from pathlib import Path

from fastglm.errors import DataError


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """Write to a neighbour and rename it, so that no reader sees half a file."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(draft, "x", encoding="utf-8") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()
