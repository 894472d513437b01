"""The distinct values of the predictors' columns that have few, for a rating table."""

from collections.abc import Mapping, Sequence

import numpy as np

from fastglm.design.layout import VariableLayout
from fastglm.design.narrow import narrow
from fastglm.design.reading import Reading
from fastglm.expressions import columns, numbers
from fastglm.kernels.narrow import count_codes

# More than any age, class or score has, and few enough to print and to save.
FEW_VALUES = 1_000

ColumnValues = Mapping[str, np.ndarray]


def column_values(reading: Reading, layout: VariableLayout) -> ColumnValues:
    """The values in the kept rows, in ascending order, with NaN for a missing one.

    Only a model with a log link has a rating table, so others get none. A column that
    is only a factor is left out, since its levels are its values.
    """
    inputs, found = layout.inputs, {}
    if inputs.family is None or inputs.family.link != "log":
        return {}
    variables = (*layout.measures.values(), *layout.factors)
    used = {name for variable in variables for name in columns(variable.expr)}
    for name in sorted(used - inputs.label_columns):
        if layout.kinds[name] not in ("number", "integer"):
            continue
        column = reading.narrowed.get(name) or narrow(reading.batch.table.column(name))
        if column is None:
            continue
        codes = column.packed().codes
        codes = codes if reading.kept is None else codes[reading.kept]
        has_rows = count_codes(codes, len(column.values)) > 0
        if np.count_nonzero(has_rows) <= FEW_VALUES:
            found[name] = np.unique(numbers(column.values)[has_rows] + 0.0)
    return found


def merge_column_values(parts: Sequence[ColumnValues]) -> ColumnValues:
    """The values of all the parts' rows, for the columns that still have few."""
    merged = {
        name: np.unique(np.concatenate([part[name] for part in parts]))
        for name in sorted(parts[0] if parts else ())
        if all(name in part for part in parts)
    }
    return {name: found for name, found in merged.items() if len(found) <= FEW_VALUES}


def repeated(found: ColumnValues, rows: int) -> ColumnValues:
    """The columns with at least two rows to a value.

    A model keeps these values when it is saved. Of any other column, such as the incomes
    of a few hundred people, they would be the data themselves.
    """
    return {name: values for name, values in found.items() if 2 * len(values) <= rows}
