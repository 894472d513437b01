"""Counts of the scored rows that the fit says little or nothing about, and their warnings.

One `Counter` holds them all, so that batches add up. Beside the totals `rows`, `missing`,
`unseen`, `undetermined` and `outside`, it has a count for each cause of the last three.
The undetermined rows are among the `unseen`, as are the `unmodelled`, whose group has no
model.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from fastglm.errors import FitWarning

# A warning lists this many causes.
MOST_CAUSES = 10


def count_rows(
    counts: Counter[str], total: str, marks: Mapping[str, np.ndarray]
) -> None:
    """Count the rows that each cause marks, and under `total` those that any does."""
    if marks:
        counts[total] += int(np.count_nonzero(np.any(list(marks.values()), axis=0)))
    for cause, marked in marks.items():
        counts[f"{total}: {cause}"] += int(np.count_nonzero(marked))


def totals(counts: Counter[str]) -> Counter[str]:
    """What `predict_to` returns. `outside` is listed only if there are such rows."""
    names = ["rows", "missing", "unseen"]
    if counts["outside"]:
        names.append("outside")
    return Counter({name: int(counts[name]) for name in names})


def _causes(counts: Counter[str], total: str) -> str:
    prefix = f"{total}: "
    found = [
        f"{count:,} in {key.removeprefix(prefix)}"
        for key, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
        if count and key.startswith(prefix)
    ]
    if len(found) > MOST_CAUSES:
        found[MOST_CAUSES:] = ["and more"]
    return "; ".join(found)


def warn_about_rows(counts: Counter[str], unseen: str, stacklevel: int = 4) -> None:
    """One warning each for new levels, undetermined rows and extrapolated curves."""
    for text in _warnings(counts, unseen):
        warnings.warn(text, FitWarning, stacklevel)


def _warnings(counts: Counter[str], unseen: str) -> Iterator[str]:
    refused = unseen == "nan"
    if count := counts["unseen"] - counts["undetermined"] - counts["unmodelled"]:
        outcome = (
            "no prediction" if refused else "no effect from it beyond the reference's"
        )
        yield (
            f"{count:,} of {counts['rows']:,} rows have a level that the fit did not see "
            f"({_causes(counts, 'unseen')}), and get {outcome}."
        )
    if count := counts["unmodelled"]:
        yield (
            f"{count:,} of {counts['rows']:,} rows are in a group that has no model, and "
            "get no prediction."
        )
    if count := counts["undetermined"]:
        outcome = (
            "no prediction" if refused else "one that rests on the choice of references"
        )
        yield (
            f"{count:,} of {counts['rows']:,} rows combine values in a way that the fit "
            f"does not determine ({_causes(counts, 'undetermined')}), and get {outcome}."
        )
    if count := counts["outside"]:
        yield (
            f"{count:,} of {counts['rows']:,} rows lie outside the range on which a spline "
            f"or polynomial was fitted ({_causes(counts, 'outside')}), so their "
            "predictions are extrapolated. Use clip() in the formula to hold the curve "
            "level there."
        )
