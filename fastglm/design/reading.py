"""From a batch of columns to checked `Rows`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastglm.design.formula import Variable, cbind_advice
from fastglm.design.layout import ABSORBED, BINNED, CURVES, VariableLayout
from fastglm.design.levels import Encoded, encode, encode_together
from fastglm.design.narrow import MOST_VALUES, NarrowColumn, may_be_narrow, narrow
from fastglm.design.rows import Coded, Rows, code_type
from fastglm.errors import DataError
from fastglm.expressions import Call, Column, Expr, columns, evaluate, numbers
from fastglm.expressions.arrays import present, values, wrap
from fastglm.hashing import hash_values, mix
from fastglm.kernels.columns import copy_column, recode
from fastglm.kernels.narrow import band
from fastglm.sources import Batch

# A column with a kurtosis above this has rows that a uniform sample must not miss.
HEAVY_TAILS = 8
# Numbers stay below this, so that their squares are finite too.
LARGEST = 1e150
# A batch's labels are sorted where that is cheap beside its rows. Its codes are then
# mostly the design's levels already, and passes need not look them up.
_ROWS_PER_SORTED_LABEL = 200


@dataclass
class Reading:
    """The usable rows of a batch, and what was left out.

    `kept` holds their positions in the batch, unless all were kept. `heavy` lists the
    numbers that have outliers. `narrowed` has the columns that were tried as codes.
    """

    batch: Batch
    rows: Rows
    heavy: frozenset[int]
    kept: np.ndarray | None = None
    dropped: Counter[str] = field(default_factory=Counter)
    missing: Counter[str] = field(default_factory=Counter)
    narrowed: Mapping[str, NarrowColumn | None] = field(default_factory=dict)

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


def read(
    batch: Batch,
    layout: VariableLayout,
    refuse_missing: bool = False,
    *,
    required: Mapping[str, pa.Array] | None = None,
    coded: Collection[int] = (),
    repeats: np.ndarray | None = None,
) -> Reading:
    """Evaluate the variables, leave out rows that lack one, and check the others.

    `required` are other columns that a row must have. The numbers at the places in
    `coded` are held as codes if their column has few values. `repeats` counts the
    source's rows that each of the batch's stands for.
    """
    table, gaps = batch.table, Gaps()
    on_table = _OnTable(table)
    matrix, tables, kurtosis = _numbers(layout, on_table, coded, gaps)
    codes, labels = _codes(layout, on_table, gaps)
    keys = _keys(layout, batch, gaps)
    rows = Rows(matrix, codes, keys, 0, table.num_rows, labels, None, repeats, tables)
    reading = Reading(batch, rows, frozenset(), narrowed=on_table.narrowed)
    gaps += [(name, ~present(array)) for name, array in (required or {}).items()]

    keep = _rows_to_keep(reading, layout, gaps, refuse_missing)
    if keep is not None:
        reading.kept = np.flatnonzero(keep)
        reading.rows = rows.take(reading.kept)
    if len(reading.rows):
        for at in np.flatnonzero(~np.isfinite(kurtosis)).tolist():
            kurtosis[at] = _check_finite(reading, layout, at)
        reading.heavy = frozenset(np.flatnonzero(kurtosis > HEAVY_TAILS).tolist())
        _check_outcome(reading, layout)
        _check_cuts(reading, layout)
        reading.rows = binned(reading.rows, layout)
    return reading


def worth_coding(table: pa.RecordBatch, layout: VariableLayout) -> frozenset[int]:
    """The places of the numbers to try as codes, judged from the first rows.

    Kernels read plain predictors where they lie, unless one is coded or a curve. So
    where most are plain and none is a curve, they all stay plain.
    """

    def may_be_coded(at: int) -> bool:
        names = columns(layout.numbers[at].expr)
        return len(names) == 1 and may_be_narrow(table.column(*names))

    count = len(layout.measures)
    has_curves = any(v.transform in CURVES for v in layout.inputs.predictors)
    found: list[int] = []
    for at in range(count):
        if may_be_coded(at):
            found.append(at)
        elif not has_curves and at + 1 - len(found) > count / 2:
            found = []
            break
    others = set(range(count, len(layout.numbers)))
    if len(layout.inputs.response) > 1:  # counts become shares, row by row
        others -= set(range(layout.response_rows.start, layout.response_rows.stop))
    return frozenset([*found, *filter(may_be_coded, others)])


Gaps = list[tuple[str, np.ndarray]]


class _OnTable:
    """Evaluates a function of one column on that column's distinct values alone."""

    def __init__(self, table: pa.RecordBatch) -> None:
        self.table = table
        self.narrowed: dict[str, NarrowColumn | None] = {}

    def __call__(self, expr: Expr) -> tuple[np.ndarray, pa.Array] | None:
        """Each row's code and the result for each code, if the values are few."""
        if len(names := columns(expr)) != 1:
            return None
        (name,) = names
        if name not in self.narrowed:
            self.narrowed[name] = narrow(self.table.column(name))
        column = self.narrowed[name]
        if column is None or len(column.values) > MOST_VALUES + 1:
            return None
        schema = pa.schema([self.table.schema.field(name)])
        distinct = pa.RecordBatch.from_arrays([column.table()], schema=schema)
        return column.packed().codes, evaluate(expr, distinct)


def _numbers(
    layout: VariableLayout, on_table: _OnTable, coded: Collection[int], gaps: Gaps
) -> tuple[np.ndarray, dict[int, Coded], np.ndarray]:
    """The plain numbers and the coded ones, and the kurtosis of each.

    That is NaN where a value may not be finite, and else 0 for a coded number.
    """
    table = on_table.table
    tables = {
        at: Coded(found[0], np.array(numbers(found[1])))
        for at in sorted(coded)
        if (found := on_table(layout.numbers[at].expr))
    }
    matrix = np.empty((layout.height - len(tables), table.num_rows))
    kurtosis, free_rows = np.zeros(len(layout.numbers)), iter(matrix)
    for at, variable in enumerate(layout.numbers):
        if column := tables.get(at):
            if not (np.abs(column.values) < LARGEST).all():
                kurtosis[at] = np.nan
                gaps.append((variable.name, np.isnan(column.values)[column.codes]))
            continue
        x = numbers(evaluate(variable.expr, table))
        x.flags.writeable = False  # one signature for Numba
        kurtosis[at] = copy_column(x, next(free_rows))
        if not np.isfinite(kurtosis[at]):
            gaps.append((variable.name, np.isnan(x)))
    return matrix, tables, kurtosis


def _codes(
    layout: VariableLayout, on_table: _OnTable, gaps: Gaps
) -> tuple[np.ndarray, tuple[pa.Array, ...]]:
    encoded = [_encoded(variable, on_table) for variable in layout.factors]
    kind = code_type(max((len(labels) for _, labels, _ in encoded), default=0))
    codes = np.empty((len(encoded), on_table.table.num_rows), kind)
    all_labels = []
    for out, variable, (indices, labels, absent) in zip(codes, layout.factors, encoded):
        if len(indices) > max(
            MOST_VALUES, _ROWS_PER_SORTED_LABEL * len(labels)
        ) and len(labels):
            order = pc.sort_indices(labels)
            recode(indices, np.argsort(values(order)).astype(kind), out)
            labels = labels.take(order)
        else:
            out[:] = indices
        all_labels.append(labels)
        if absent is not None:
            gaps.append((variable.name, absent))
    return codes, tuple(all_labels)


def _encoded(variable: Variable, on_table: _OnTable) -> Encoded:
    table, expr = on_table.table, variable.expr
    if variable.transform in BINNED:  # filled in once the numbers are checked
        return np.zeros(1, int), wrap(np.zeros(1, int)), None
    if variable.transform == ABSORBED:
        assert isinstance(expr, Call)
        if len(expr.args) > 1:
            return encode_together([evaluate(part, table) for part in expr.args])
        (expr,) = expr.args
    is_coded = isinstance(expr, Column) and pa.types.is_dictionary(
        table.schema.field(expr.name).type
    )
    if is_coded or table.num_rows <= MOST_VALUES or not (found := on_table(expr)):
        return encode(evaluate(expr, table), variable.missing_level)
    codes, results = found
    numbering, labels, absent = encode(results, variable.missing_level)
    indices = np.empty(len(codes), np.uint16)
    recode(codes, numbering.astype(np.uint16), indices)
    return indices, labels, None if absent is None else absent[codes]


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
    rows = reading.rows
    if "trials" in layout.weight_rows:
        # Magnitudes, so that a negative count cannot cancel and pass as no trials.
        rows.numbers[-1] = np.abs(rows.matrix(layout.response_rows)).sum(axis=0)
    weights = rows.matrix(slice(layout.response_rows.stop, layout.height))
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
        reading.missing += {name: _source_rows(rows, mask)}
        keep &= ~mask
    reading.dropped += {
        "zero weight": _source_rows(rows, ~counted),
        "missing": _source_rows(rows, counted & ~keep),
    }
    return keep


def _source_rows(rows: Rows, mask: np.ndarray) -> int:
    if rows.repeats is None:
        return int(np.count_nonzero(mask))
    return int(rows.repeats[mask].sum())


def _check_finite(reading: Reading, layout: VariableLayout, at: int) -> float:
    """Refuse infinities in one number, and return its kurtosis in the kept rows."""
    x = reading.rows.number(at).view()
    good = np.abs(x) < LARGEST
    if layout.inputs.family is None and at >= layout.offset_rows.start:
        good |= x == -np.inf  # no exposure, which predicts nothing
    rule = "it must be finite, and below 1e150. Fix or filter out such rows"
    reading.refuse(good, [layout.numbers[at]], rule)
    x.flags.writeable = False
    return copy_column(x, np.empty(len(x)))


def _check_outcome(reading: Reading, layout: VariableLayout) -> None:
    """Check the weights and the response, and turn counts into shares."""
    rows, family = reading.rows, layout.inputs.family
    for at in range(layout.response_rows.stop, len(layout.numbers)):
        rule = "a weight cannot be negative. Fix or filter out such rows"
        reading.refuse(rows.number(at) >= 0, [layout.numbers[at]], rule)
    if family is None or layout.labelled:
        return
    y, response = rows.matrix(layout.response_rows), layout.inputs.response
    if "trials" in layout.weight_rows:
        rule = "counts in cbind() cannot be negative. Fix or filter out such rows"
        reading.refuse(y.min(axis=0) >= 0, response, rule)
    else:
        rule = (
            f"the response of the {family.name} family must be {family.support}. "
            "Filter out such rows, or choose another family"
        )
        if family.counts_trials:
            rule += cbind_advice(response)
        reading.refuse(family.valid(y), response, rule)
    if len(y) > 1:
        y /= y.sum(axis=0)


def _check_cuts(reading: Reading, layout: VariableLayout) -> None:
    for variable in layout.factors:
        if variable.transform == "cut" and variable.breaks:
            x = reading.rows.number(layout.number_rows[variable.name])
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
            labels[at] = band_labels(breaks)
            if codes is None:
                codes = rows.codes.astype(np.promote_types(rows.codes.dtype, np.uint16))
            fill_bands(rows, layout, variable, codes[at, rows.window])
    return rows if codes is None else replace(rows, codes=codes, labels=tuple(labels))


def band_labels(breaks: Sequence[float]) -> pa.Array:
    """The labels of the intervals between some breaks, which count them from 0."""
    return wrap(np.arange(max(len(breaks) - 1, 1)))


def fill_bands(
    rows: Rows, layout: VariableLayout, variable: Variable, out: np.ndarray
) -> None:
    """Write the interval of each row, for a binned variable whose breaks are known."""
    breaks = layout.breaks.get(variable.name) or variable.breaks or ()
    inner, at = np.array(breaks[1:-1], float), layout.number_rows[variable.name]
    if column := rows.coded.get(at):
        bands = np.empty(len(column.values), out.dtype)
        band(column.values, inner, variable.right, bands)
        recode(column.codes[rows.window], bands, out)
    else:
        band(rows.number(at), inner, variable.right, out)
