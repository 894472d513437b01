"""The first read: count and check the rows, learn the levels, and draw the pilot."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastglm.design.layout import ABSORBED, VariableLayout
from fastglm.design.levels import Tally, merge
from fastglm.design.reading import read
from fastglm.design.rows import Rows, code_type, concatenate
from fastglm.errors import DataError
from fastglm.hashing import uniform
from fastglm.kernels.block import Block, add_transposed
from fastglm.passes.sampling import Sample, Sampler
from fastglm.sources import Batch

MOST_CLASSES = 200
# For a factor that is absorbed, or whose rare levels are pooled.
MOST_LABELS = 50_000_000
_MERGE_EVERY = 32


@dataclass(frozen=True)
class Survey:
    """What some rows hold. `fingerprint` tells apart fits of different rows."""

    rows: int
    nobs: float
    weight: float
    dropped: Counter[str]
    missing: Counter[str]
    heavy: frozenset[int]
    tallies: tuple[Tally, ...]
    sample: Sample
    fingerprint: int


def tally(rows: Rows, layout: VariableLayout) -> tuple[Tally, ...]:
    """The rows and the exposure of each label of each factor."""
    if not rows.labels:
        return ()
    ends = np.cumsum([1, *map(len, rows.labels)])
    slots = np.array([(at, start, -1) for at, start in enumerate(ends[:-1])], np.intp)
    dense = rows.numbers, np.zeros(0, np.intp), np.zeros(0)
    block = Block(*dense, rows.codes, slots, rows.start, rows.stop, int(ends[-1]))
    sums = np.zeros((2, block.width))
    counts = np.ones(len(rows)) * layout.weights(rows).frequency
    add_transposed(block, counts[None], sums[:1])
    if (exposure := layout.exposure(rows)) is None:
        sums[1] = sums[0]
    else:
        add_transposed(block, exposure[None], sums[1:])
    return tuple(map(Tally, rows.labels, np.split(sums, ends[:-1], axis=1)[1:]))


@dataclass(frozen=True)
class Surveyor:
    """Makes and merges surveys. `population` is the source's rows, if they are known."""

    sampler: Sampler
    population: int | None
    refuse_missing: bool
    most_levels: int

    def survey(self, batch: Batch) -> tuple[Rows, Survey]:
        """A batch's rows, and their survey."""
        layout = self.sampler.layout
        reading = read(batch, layout, self.refuse_missing)
        rows, ids = reading.rows, batch.ids()
        draws = uniform(ids if reading.kept is None else ids[reading.kept], 0)
        marks = draws.view(np.uint64)
        for values in rows.numbers[layout.response_rows.start :]:
            marks = marks * (values.view(np.uint64) >> np.uint64(20) | np.uint64(1))
        tallies = tally(rows, layout)
        self._check(tallies)
        population = self._population(len(rows), reading.dropped)
        sample = self.sampler.thin(Sample(rows, draws), reading.heavy, population)
        weights = (layout.weights(rows).frequency, layout.weight(rows))
        nobs, weight = (
            float(w.sum() if isinstance(w, np.ndarray) else len(rows)) for w in weights
        )
        return rows, Survey(
            len(rows),
            nobs,
            weight,
            reading.dropped,
            reading.missing,
            reading.heavy,
            tallies,
            sample,
            int(marks.sum()),
        )

    def gather(self, surveys: Iterator[Survey]) -> Survey | None:
        """One survey of several, merged a few at a time so that memory stays flat."""
        waiting: list[Survey] = []
        for survey in filter(None, surveys):
            waiting.append(survey)
            if len(waiting) >= _MERGE_EVERY or self._oversized(waiting):
                waiting = [self.merged(waiting)]
        return self.merged(waiting) if len(waiting) > 1 else next(iter(waiting), None)

    def _population(self, rows: int, dropped: Counter[str]) -> float:
        """The rows of the whole fit, if the rest of the source loses as many as these."""
        return rows * max((self.population or 0) / (rows + dropped.total()), 1)

    def _oversized(self, surveys: Sequence[Survey]) -> bool:
        target = self.sampler.target(sum(survey.rows for survey in surveys))
        return sum(len(survey.sample.rows) for survey in surveys[1:]) > 3 * target

    def merged(self, surveys: Sequence[Survey]) -> Survey:
        """The survey of all these rows, with only the labels that have rows."""
        merges = [merge(parts) for parts in zip(*(s.tallies for s in surveys))]
        tallies = tuple(total for total, _ in merges)
        self._check(tallies)
        labels = tuple(total.labels for total in tallies)
        kind = code_type(max(map(len, labels), default=0))
        parts = []
        for at, survey in enumerate(surveys):
            rows = survey.sample.rows
            codes = np.empty(rows.codes.shape, kind)
            for out, local, (_, tables) in zip(codes, rows.codes, merges):
                out[:] = tables[at][local]
            parts.append(replace(rows, codes=codes, labels=labels))
        sampling_weight = None
        if any(part.sampling_weight is not None for part in parts):
            sampling_weights = [
                np.ones(len(p)) if p.sampling_weight is None else p.sampling_weight
                for p in parts
            ]
            sampling_weight = np.concatenate(sampling_weights)
        draws = np.concatenate([survey.sample.draws for survey in surveys])
        sample = Sample(
            replace(concatenate(parts), sampling_weight=sampling_weight), draws
        )
        count = sum(survey.rows for survey in surveys)
        heavy = frozenset[int]().union(*(survey.heavy for survey in surveys))
        dropped = sum((survey.dropped for survey in surveys), Counter[str]())
        population = self._population(count, dropped)
        if len(draws) * population > 1.25 * self.sampler.target(population) * count:
            sample = self.sampler.thin(sample, heavy, population)
        return Survey(
            count,
            sum(survey.nobs for survey in surveys),
            sum(survey.weight for survey in surveys),
            dropped,
            sum((survey.missing for survey in surveys), Counter()),
            heavy,
            tallies,
            sample,
            sum(survey.fingerprint for survey in surveys) % 2**64,
        )

    def _check(self, tallies: Sequence[Tally]) -> None:
        layout = self.sampler.layout
        for at, (variable, found) in enumerate(zip(layout.factors, tallies)):
            limit, advice = (
                self.most_levels,
                (
                    "If it is an ID, leave it out; otherwise absorb it (y ~ x | g), pool its "
                    "rare levels with C(g, min_count=50), or add a penalty"
                ),
            )
            if layout.labelled and at == len(tallies) - 1:
                limit, advice = MOST_CLASSES, "A response needs fewer classes"
            elif variable.transform == ABSORBED or variable.min_count:
                limit, advice = MOST_LABELS, "Group its values"
            if len(found.labels) > limit and np.count_nonzero(found.sums[0]) > limit:
                raise DataError(
                    f"{variable.name} has more than {limit:,} levels. {advice}."
                )
