"""The pilot: a sample that favours the rows a uniform one would miss.

Each row has a uniform number, seeded by its file and position, and stays while that is
below its chance. Chances only fall as samples merge, so they merge in any order, and a
row's inverse chance is always its right weight.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastglm.design.layout import VariableLayout
from fastglm.design.rows import Rows
from fastglm.engine import Split
from fastglm.kernels.block import product
from fastglm.kernels.columns import favour_rare
from fastglm.passes.predictor import Predictor
from fastglm.passes.sweep import Sweeper

SHARE = 1 / 32
LEAST_ROWS, MOST_ROWS = 20_000, 150_000
ROWS_PER_NUMBER = 40
# The rows wanted of each cell and response class, and of each column's outliers.
CELL_ROWS, LEAST_CELL_ROWS, OUTLIER_ROWS = 128, 16, 256
# The other parts of a source may hold no usable row, so each keeps a few of its own.
LEAST_PART_ROWS = 32
_MOST_STRATA = 2**16


class Sample(NamedTuple):
    """Rows with their uniform numbers. Without a boost, they are all the rows."""

    rows: Rows
    draws: np.ndarray


def tilted(pilot: Sweeper, tilt: Predictor) -> Sweeper:
    """The pilot with each row's weight times about one plus its predictor under `tilt`."""
    assert isinstance(pilot.store, Split)
    (rows,) = pilot.store.items
    parts = (tilt.basis.apply(pilot.design.block(part)) for part in rows.pieces(2**14))
    change = np.concatenate([product(block, tilt.coefficients)[0] for block in parts])
    sampling_weight = np.maximum(1 + change, 0.1) * (
        1 if rows.sampling_weight is None else rows.sampling_weight
    )
    return replace(
        pilot,
        store=Split(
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
        affordable = self.memory / max(self.layout.row_bytes, 1)
        if affordable < least:
            least = max(LEAST_ROWS // 4, least // 4, int(affordable))
        return max(least, min(self._share * rows, MOST_ROWS, affordable))

    @cached_property
    def _share(self) -> float:
        """One step ends least squares from any start, so its pilot can be the least."""
        inputs = self.layout.inputs
        bracketed = any(v.transform in ("bs", "cr", "qcut") for v in inputs.predictors)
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
        return [group for group in dict.fromkeys(found) if group]

    def thin(self, sample: Sample, heavy: frozenset[int], population: float) -> Sample:
        """Thin rows that are part of `population` rows; `heavy` numbers have outliers."""
        rows = sample.rows
        if population <= self.target(population) or not len(rows):
            return sample
        chance = self._chance(rows, heavy, population)
        if rows.sampling_weight is not None:
            chance = np.minimum(chance, 1 / rows.sampling_weight)
        kept = np.flatnonzero(sample.draws < chance)
        sampling_weight = 1 / np.minimum(chance[kept], 1)
        return Sample(
            replace(rows.take(kept), sampling_weight=sampling_weight),
            sample.draws[kept],
        )

    def _chance(
        self, rows: Rows, heavy: frozenset[int], population: float
    ) -> np.ndarray:
        layout, target = self.layout, self.target(population)
        sampling_weight = (
            np.ones(len(rows)) if rows.sampling_weight is None else rows.sampling_weight
        )
        part = (
            target * sampling_weight.sum() / population
        )  # of the target, for these rows
        chance = np.full(
            len(rows), max(target / population, LEAST_PART_ROWS / sampling_weight.sum())
        )

        classes, count = self._classes(rows)
        # A prime, so that rows in a repeating order are still counted fairly.
        stride = 7 if rows.sampling_weight is None and len(rows) > 50_000 else 1
        if count > 1:
            quota = part / (2 * count)
            favour_rare(
                0 * classes,
                classes,
                sampling_weight,
                np.zeros((1, count)),
                quota,
                chance,
                stride,
            )
            heavy -= set(range(layout.offset_rows.stop, layout.response_rows.stop))
        shapes = {
            group: sizes
            for group in self._strata
            if math.prod(sizes := [len(rows.labels[at]) for at in group]) * count
            <= _MOST_STRATA
        }
        strata = sum(map(math.prod, shapes.values())) * count
        quota = min(CELL_ROWS, 3 * target / max(strata, 1))
        # A cell's rows may all be here, as in a sorted lake, so it gets over its share.
        quota = max(quota * part / target, min(quota, LEAST_CELL_ROWS))
        for group, sizes in shapes.items() if quota >= 1 else ():
            cells = rows.codes[group[0]]
            for at, size in zip(group[1:], sizes[1:]):
                cells = cells * size + rows.codes[at]
            counts = np.zeros((math.prod(sizes), count))
            favour_rare(
                cells, classes, sampling_weight, counts, float(quota), chance, stride
            )

        measures = [(layout.weight(replace(rows, sampling_weight=None)), part / 4)]
        for at in heavy:
            x = rows.numbers[at]
            spread = (
                x - np.einsum("i,i", x, sampling_weight) / sampling_weight.sum()
            ) ** 2
            measures.append((spread, min(OUTLIER_ROWS, part / 4 / len(heavy))))
        for measure, quota in measures:
            if (
                measure is not None
                and (total := np.einsum("i,i", measure, sampling_weight)) > 0
            ):
                np.maximum(chance, measure * (quota / total), out=chance)
        return chance

    def _classes(self, rows: Rows) -> tuple[np.ndarray, int]:
        """Each row's class of response, and their number."""
        family = self.layout.inputs.family
        if self.layout.labelled:
            return rows.codes[-1], len(rows.labels[-1])
        if family is None or not family.can_separate:
            return np.zeros(len(rows), rows.codes.dtype), 1
        sides = family.sides(rows.numbers[self.layout.response_rows])
        return (sides + 1).astype(rows.codes.dtype), 3
