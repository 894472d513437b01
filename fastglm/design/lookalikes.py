"""Levels that are probably one, written in two ways."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fastglm.design.layout import ABSORBED
from fastglm.design.levels import JOINT, Factor
from fastglm.expressions import kind_of

# An absorbed effect with more levels is an ID, and comparing them would slow the fit.
MOST_ABSORBED_LEVELS = 10_000
_GROUPS_SHOWN = 5
_CODE_CHARACTERS = re.compile(rb"[a-z0-9_/\x1f-]*|[A-Z0-9_/\x1f-]*")
_SPACES = re.compile(r"[\s\u200b\ufeff]+")
# Not `+`, `-` or `*`, which tell grades such as `A+` and `A-` apart.
_FINAL_PUNCTUATION = ".,;:!?\u3002\u3001"


def lookalike_notes(factors: Sequence[Factor]) -> list[str]:
    """A warning for each factor with levels that differ only in how they are written.

    That is, in case, width, spacing or final punctuation.
    """
    notes = []
    for factor in factors:
        absorbed = factor.variable.transform == ABSORBED
        if kind_of(factor.labels.type) != "text" or (
            absorbed and factor.size > MOST_ABSORBED_LEVELS
        ):
            continue
        if _is_uniform(factor.labels):
            continue
        groups: dict[str, list[str]] = {}
        for label in factor.labels.drop_null().to_pylist():
            groups.setdefault(_folded(label), []).append(factor.spell(label))
        alike = [names for names in groups.values() if len(names) > 1]
        if alike:
            listed = [" and ".join(map(repr, names[:4])) for names in alike]
            more = len(listed) - _GROUPS_SHOWN
            notes.append(
                f"{factor.variable.name} has levels that differ only in case, width, "
                f"spacing or final punctuation: {'; '.join(listed[:_GROUPS_SHOWN])}"
                f"{f'; and {more:,} more' if more > 0 else ''}. Each is fitted as a "
                "level of its own. If they mean the same, make them equal in the data."
            )
    return notes


def _is_uniform(labels: pa.Array) -> bool:
    """Whether all labels are codes in one case, such as `sku_17`, which cannot be alike."""
    data = np.frombuffer(labels.buffers()[2] or b"", np.uint8)
    used = bytes(np.flatnonzero(np.bincount(data)).tolist())
    return _CODE_CHARACTERS.fullmatch(used) is not None


def _folded(label: str) -> str:
    parts = unicodedata.normalize("NFKC", label).casefold().split(JOINT)
    bare = (_SPACES.sub("", part) for part in parts)
    return JOINT.join(part.rstrip(_FINAL_PUNCTUATION) or part for part in bare)
