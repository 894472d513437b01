"""The pilot: a sample that favours the rows a uniform one would miss.

Each row has a uniform number, seeded by its file and position, and stays while that is
below its chance. Chances only fall as samples merge, so they merge in any order, and a
row's inverse chance is always its right weight.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastglm.design.layout import VariableLayout
from fastglm.design.rows import Rows, concatenate
from fastglm.design.tallies import share_labels
from fastglm.engine import LocalStore
from fastglm.expressions.arrays import wrap
from fastglm.hashing import uniform
from fastglm.kernels.block import product
from fastglm.kernels.columns import favour_rare, recode
from fastglm.kernels.groups import group
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sweeper

# The uniform part of the pilot: this share of the rows, within these bounds.
SHARE = 1 / 32
LEAST_ROWS, MOST_ROWS = 20_000, 150_000
# A pilot's own fit costs more than it saves unless the rows are this many times its size.
_LEAST_THINNING = 2
# With fewer rows than this for each number, the pilot's Hessian is a poor guide.
ROWS_PER_NUMBER = 40
# The rows wanted of each cell and response class, and of each column's outliers.
CELL_ROWS, LEAST_CELL_ROWS, OUTLIER_ROWS = 128, 16, 256
# The other parts of a source may hold no usable row, so each keeps a few of its own.
LEAST_PART_ROWS = 32
# A term with more cells than this has too many to give each its rows.
_MOST_STRATA = 2**16
# In a batch this long, one row in `_STRIDE` tells which cells are rare. That is a prime,
# so that rows in a repeating order are still counted fairly.
_LONG_BATCH_ROWS, _STRIDE = 50_000, 7


class Sample(NamedTuple):
    """Rows with their uniform numbers. Without sampling weights, they are all the rows."""

    rows: Rows
    draws: np.ndarray

    @classmethod
    def of(cls, rows: Rows, marks: np.ndarray) -> "Sample":
        """All of some rows, given each one's sum of marks."""
        # A lone mark is the bits of a uniform number, but a sum of them is not.
        return cls(
            rows, marks.view(float) if rows.repeats is None else uniform(marks, 0)
        )


def join_samples(samples: Sequence[Sample]) -> Sample:
    """One sample of several. Merged rows that are equal and all present become one."""
    rows = concatenate(share_labels([sample.rows for sample in samples]))
    draws = np.concatenate([sample.draws for sample in samples])
    if rows.repeats is None or rows.sampling_weight is not None:
        return Sample(rows, draws)
    variables = (*rows.codes, *rows.keys, *rows.expanded().numbers)
    cells, count, _ = group([wrap(variable) for variable in variables], len(rows))
    members = np.empty(count, np.intp)
    members[cells] = np.arange(len(rows))
    repeats = np.bincount(cells, rows.repeats, count)
    return Sample(replace(rows.take(members), repeats=repeats), draws[members])


def tilted(pilot: Sweeper, tilt: Predictor) -> Sweeper:
    """The pilot with each row's weight times about one plus its predictor under `tilt`."""
    assert isinstance(pilot.store, LocalStore)
    (rows,) = pilot.store.items
    parts = (tilt.basis.apply(pilot.design.block(part)) for part in rows.pieces(2**14))
    change = np.concatenate([product(block, tilt.coefficients)[0] for block in parts])
    sampling_weight = np.maximum(1 + change, 0.1) * (
        1 if rows.sampling_weight is None else rows.sampling_weight
    )
    return replace(
        pilot,
        store=LocalStore(
            [replace(rows, sampling_weight=sampling_weight)], pilot.store.tasks
        ),
    )


@dataclass(frozen=True)
class Sampler:
    """Draws the pilot, in about `memory` bytes."""

    layout: VariableLayout
    memory: int

    def target(self, rows: float) -> float:
        """The size of the uniform part of a sample from this many rows."""
        least = max(LEAST_ROWS, ROWS_PER_NUMBER * len(self.layout.numbers))
        affordable = self._affordable
        if affordable < least:
            least = max(LEAST_ROWS // 4, least // 4, int(affordable))
        return max(least, min(self._share * rows, MOST_ROWS, affordable))

    @cached_property
    def _affordable(self) -> float:
        return self.memory / max(self.layout.row_bytes, 1)

    @cached_property
    def _share(self) -> float:
        """One step ends least squares from any start, so its pilot can be the least."""
        inputs = self.layout.inputs
        bracketed = any(
            v.transform in ("bs", "cr", "s", "te", "qcut") for v in inputs.predictors
        )
        plain = not (bracketed or inputs.keys)
        return 0 if plain and inputs.family and inputs.family.quadratic else SHARE

    @cached_property
    def _strata(self) -> list[tuple[int, ...]]:
        """The factors of each term, whose cells must all be in the sample."""
        indices = self.layout.factor_rows
        found = (
            tuple(sorted(indices[v.name] for v in term.variables if v.name in indices))
            for term in self.layout.inputs.formula.terms
        )
        return [factors for factors in dict.fromkeys(found) if factors]

    def thin(self, sample: Sample, heavy: frozenset[int], population: float) -> Sample:
        """Thin rows that are part of `population` rows; `heavy` numbers have outliers.

        Merged rows are all kept while they are no more than a pilot may be, since the
        fit then needs no other rows.
        """
        rows = sample.rows
        target = self.target(population)
        whole = max(target, min(_LEAST_THINNING * target, self._affordable))
        if population <= whole or not len(rows):
            return sample
        is_merged = rows.repeats is not None and rows.sampling_weight is None
        if is_merged and len(rows) <= min(MOST_ROWS, self._affordable):
            return sample
        chance = self._chance(rows, heavy, population)
        if rows.repeats is not None:
            chance *= rows.repeats
        if rows.sampling_weight is not None:
            chance = np.minimum(chance, 1 / rows.sampling_weight)
        kept = np.flatnonzero(sample.draws < chance)
        weight = 1 / np.minimum(chance[kept], 1)
        return Sample(
            replace(rows.take(kept), sampling_weight=weight), sample.draws[kept]
        )

    def _chance(
        self, rows: Rows, heavy: frozenset[int], population: float
    ) -> np.ndarray:
        """The chance that each row would have if it stood for one row of the source."""
        layout, target = self.layout, self.target(population)
        stands_for = rows.counts()
        if rows.sampling_weight is not None:
            stands_for = stands_for * rows.sampling_weight
        total = stands_for.sum()
        part = target * total / population  # of the target, for these rows
        chance = np.full(len(rows), max(target / population, LEAST_PART_ROWS / total))

        classes, count = self._classes(rows)
        is_plain = rows.sampling_weight is None and rows.repeats is None
        stride = _STRIDE if is_plain and len(rows) > _LONG_BATCH_ROWS else 1

        def favour(cells: np.ndarray, size: int, quota: float) -> None:
            counts = np.zeros((size, count))
            favour_rare(cells, classes, stands_for, counts, quota, chance, stride)

        if count > 1:
            favour(np.zeros_like(classes), 1, part / (2 * count))
            heavy -= set(range(layout.offset_rows.stop, layout.response_rows.stop))
        shapes = {
            factors: sizes
            for factors in self._strata
            if math.prod(sizes := [len(rows.labels[at]) for at in factors]) * count
            <= _MOST_STRATA
        }
        strata = sum(map(math.prod, shapes.values())) * count
        quota = min(CELL_ROWS, 3 * target / max(strata, 1))
        # A cell's rows may all be here, as in a sorted lake, so it gets over its share.
        quota = max(quota * part / target, min(quota, LEAST_CELL_ROWS))
        for factors, sizes in shapes.items() if quota >= 1 else ():
            cells = rows.codes[factors[0]]
            for at, size in zip(factors[1:], sizes[1:]):
                cells = cells * size + rows.codes[at]
            favour(cells, math.prod(sizes), float(quota))

        weight = layout.weight(replace(rows, sampling_weight=None, repeats=None))
        if weight is not None:
            _favour_large(weight, stands_for, part / 4, chance)
        for at in heavy:
            x = rows.number(at)
            squares = (x - np.einsum("i,i", x, stands_for) / total) ** 2
            quota = min(OUTLIER_ROWS, part / 4 / len(heavy))
            _favour_large(squares, stands_for, quota, chance)
        return chance

    def _classes(self, rows: Rows) -> tuple[np.ndarray, int]:
        """Each row's class of response, and their number."""
        family, response = self.layout.inputs.family, self.layout.response_rows
        if self.layout.labelled:
            return rows.codes[-1], len(rows.labels[-1])
        classes = np.zeros(len(rows), rows.codes.dtype)
        if family is None or not family.can_separate:
            return classes, 1
        if column := rows.coded.get(response.start):
            sides = family.limit_sides(column.values[None])
            recode(column.codes, (sides + 1).astype(classes.dtype), classes)
        else:
            classes[:] = family.limit_sides(rows.matrix(response)) + 1
        return classes, 3


def _favour_large(
    measure: np.ndarray, stands_for: np.ndarray, quota: float, chance: np.ndarray
) -> None:
    """Raise chances to be in proportion to `measure`, so that they draw `quota` rows."""
    if (total := np.einsum("i,i", measure, stands_for)) > 0:
        np.maximum(chance, measure * (quota / total), out=chance)
