"""From a batch of columns to checked `Rows`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pyarrow as pa

from fastglm.design.formula import Variable
from fastglm.design.layout import ABSORBED, BINNED, VariableLayout
from fastglm.design.levels import Encoded, encode, encode_together
from fastglm.design.rows import Rows, code_type
from fastglm.errors import DataError
from fastglm.expressions import Call, Column, columns, evaluate, numbers
from fastglm.expressions.arrays import present, wrap
from fastglm.hashing import hash_values, mix
from fastglm.kernels.columns import copy_column
from fastglm.sources import Batch

# A column with a kurtosis above this has rows that a uniform sample must not miss.
HEAVY_TAILS = 8


@dataclass
class Reading:
    """The usable rows of a batch, and what was left out.

    `kept` holds their positions in the batch, unless all were kept. `heavy` lists the
    numbers that have outliers.
    """

    batch: Batch
    rows: Rows
    heavy: frozenset[int]
    kept: np.ndarray | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)

    def position(self, row: int) -> int:
        """Where one of the kept rows stands in the batch."""
        return int(row if self.kept is None else self.kept[row])

    def refuse(self, good: np.ndarray, about: Sequence[Variable], rule: str) -> None:
        """Raise for the first of the kept rows that is not `good`."""
        if not good.all():
            row = self.position(int(np.argmin(good)))
            raise DataError(f"{_described(self.batch, row, about)}, but {rule}.")


def _described(batch: Batch, row: int, variables: Sequence[Variable]) -> str:
    one, parts = batch.table.slice(row, 1), []
    for variable in variables:
        value = evaluate(variable.expr, one)[0].as_py()
        text = f"{variable.name} is {value!r}"
        if not isinstance(variable.expr, Column) or variable.transform:
            sources = (f"{n} = {one[n][0].as_py()!r}" for n in columns(variable.expr))
            text += f" (where {', '.join(sources)})"
        parts.append(text)
    return f"{' and '.join(parts)} in {batch.locate(row)}"


def read(batch: Batch, layout: VariableLayout, refuse_missing: bool = False) -> Reading:
    """Evaluate the variables, leave out rows that lack one, and check the others."""
    table, count = batch.table, batch.table.num_rows
    matrix = np.empty((layout.height, count))
    kurtosis = np.empty(len(layout.numbers))
    for at, variable in enumerate(layout.numbers):
        values = numbers(evaluate(variable.expr, table))
        values.flags.writeable = False  # one signature for Numba
        kurtosis[at] = copy_column(values, matrix[at])
    suspects = np.flatnonzero(~np.isfinite(kurtosis))
    gaps = [(layout.numbers[at].name, np.isnan(matrix[at])) for at in suspects]
    codes, labels = _codes(layout, table, gaps)
    rows = Rows(matrix, codes, _keys(layout, batch, gaps), 0, count, labels)
    reading = Reading(batch, rows, frozenset())

    keep = _rows_to_keep(reading, layout, gaps, refuse_missing)
    if keep is not None:
        reading.kept = np.flatnonzero(keep)
        reading.rows = rows.take(reading.kept)
    if len(reading.rows):
        for at in suspects.tolist():
            kurtosis[at] = _check_finite(reading, layout, at)
        reading.heavy = frozenset(np.flatnonzero(kurtosis > HEAVY_TAILS).tolist())
        _check_outcome(reading, layout)
        _check_cuts(reading, layout)
        reading.rows = binned(reading.rows, layout)
    return reading


Gaps = list[tuple[str, np.ndarray]]


def _codes(
    layout: VariableLayout, table: pa.RecordBatch, gaps: Gaps
) -> tuple[np.ndarray, tuple[pa.Array, ...]]:
    encoded: list[Encoded] = []
    for variable in layout.factors:
        if variable.transform in BINNED:  # filled in once the numbers are checked
            encoded.append((np.zeros(1, int), wrap(np.zeros(1, int)), None))
        elif variable.transform == ABSORBED:
            assert isinstance(variable.expr, Call)
            parts = [evaluate(part, table) for part in variable.expr.args]
            encoded.append(encode_together(parts))
        else:
            array = evaluate(variable.expr, table)
            encoded.append(encode(array, variable.missing_level))
    labels = tuple(found for _, found, _ in encoded)
    kind = code_type(max(map(len, labels), default=0))
    codes = np.empty((len(encoded), table.num_rows), kind)
    for out, variable, (indices, _, absent) in zip(codes, layout.factors, encoded):
        out[:] = indices
        if absent is not None:
            gaps.append((variable.name, absent))
    return codes, labels


def _keys(layout: VariableLayout, batch: Batch, gaps: Gaps) -> np.ndarray:
    keys = np.empty((len(layout.inputs.keys), batch.table.num_rows), np.uint64)
    for out, key in zip(keys, layout.inputs.keys):
        arrays = [evaluate(part, batch.table) for part in key.parts]
        out[:] = reduce(mix, map(hash_values, arrays)) if arrays else batch.ids()
        known = reduce(np.logical_and, map(present, arrays), np.array(True))
        if not known.all():
            gaps.append((key.name, ~known))
    return keys


def _rows_to_keep(
    reading: Reading, layout: VariableLayout, gaps: Gaps, refuse_missing: bool
) -> np.ndarray | None:
    """Rows of weight zero go first, whatever else they hold, then incomplete ones."""
    matrix = reading.rows.numbers
    if "trials" in layout.weight_rows:
        # Magnitudes, so that a negative count cannot cancel and pass as no trials.
        matrix[-1] = np.abs(matrix[layout.response_rows]).sum(axis=0)
    weights = matrix[layout.response_rows.stop :]
    gaps = [(name, mask) for name, mask in gaps if mask.any()]
    if not gaps and weights.all():
        return None
    counted = np.logical_and.reduce(weights != 0)
    by_name: dict[str, np.ndarray] = {}
    for name, mask in gaps:
        by_name[name] = mask & counted | by_name.get(name, False)
    keep = counted.copy()
    for name, mask in by_name.items():
        if refuse_missing and mask.any():
            raise DataError(
                f"{name} is missing in {reading.batch.locate(int(np.argmax(mask)))}. "
                "Fill it in, or use missing='drop'."
            )
        reading.missing += {name: int(np.count_nonzero(mask))}
        keep &= ~mask
    counts = np.count_nonzero(counted), np.count_nonzero(keep)
    reading.dropped += {
        "zero weight": int(len(keep) - counts[0]),
        "missing": int(counts[0] - counts[1]),
    }
    return keep


def _check_finite(reading: Reading, layout: VariableLayout, at: int) -> float:
    """Refuse infinities in one number, and return its kurtosis in the kept rows."""
    values = reading.rows.numbers[at].view()
    good = np.abs(values) < 1e150  # so that squares are finite too
    if layout.inputs.family is None and at >= layout.offset_rows.start:
        good |= values == -np.inf  # no exposure, which predicts nothing
    rule = "it must be finite, and below 1e150. Fix or filter out such rows"
    reading.refuse(good, [layout.numbers[at]], rule)
    values.flags.writeable = False
    return copy_column(values, np.empty(len(values)))


def _check_outcome(reading: Reading, layout: VariableLayout) -> None:
    """Check the weights and the response, and turn counts into shares."""
    matrix, family = reading.rows.numbers, layout.inputs.family
    for at in range(layout.response_rows.stop, len(layout.numbers)):
        rule = "a weight cannot be negative. Fix or filter out such rows"
        reading.refuse(matrix[at] >= 0, [layout.numbers[at]], rule)
    if family is None or layout.labelled:
        return
    y, response = matrix[layout.response_rows], layout.inputs.response
    if "trials" in layout.weight_rows:
        rule = "counts in cbind() cannot be negative. Fix or filter out such rows"
        reading.refuse(y.min(axis=0) >= 0, response, rule)
    else:
        rule = (
            f"the response of the {family.name} family must be {family.support}. "
            "Filter out such rows, or choose another family"
        )
        reading.refuse(family.valid(y), response, rule)
    if len(y) > 1:
        y /= y.sum(axis=0)


def _check_cuts(reading: Reading, layout: VariableLayout) -> None:
    for variable in layout.factors:
        if variable.transform == "cut" and variable.breaks:
            x = reading.rows.numbers[layout.number_rows[variable.name]]
            low, high = variable.breaks[0], variable.breaks[-1]
            inside = (
                (x > low) & (x <= high) if variable.right else (x >= low) & (x < high)
            )
            rule = "that is outside the breaks. Widen them; they may be -inf and inf"
            reading.refuse(inside, [variable], rule)


def binned(rows: Rows, layout: VariableLayout) -> Rows:
    """The rows with a code for each `cut`, and each `qcut` whose breaks are known."""
    codes, labels = None, list(rows.labels)
    for at, variable in enumerate(layout.factors):
        breaks = layout.breaks.get(variable.name, variable.breaks)
        if variable.transform in BINNED and breaks:
            codes = rows.codes.copy() if codes is None else codes
            x = rows.numbers[layout.number_rows[variable.name]]
            side = "left" if variable.right else "right"
            codes[at] = np.array(breaks[1:-1]).searchsorted(x, side)  # type: ignore[call-overload]
            labels[at] = wrap(np.arange(max(len(breaks) - 1, 1)))
    return rows if codes is None else replace(rows, codes=codes, labels=tuple(labels))
