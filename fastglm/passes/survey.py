"""The first read: count and check the rows, count the levels, and draw the pilot."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fastglm.design.column_values import (
    ColumnValues,
    column_values,
    merge_column_values,
)
from fastglm.design.layout import ABSORBED, VariableLayout
from fastglm.design.packing import pack
from fastglm.design.reading import HEAVY_TAILS, Reading, read, worth_coding
from fastglm.design.repeats import CountedBatch, merge_repeats
from fastglm.design.rows import Rows
from fastglm.design.tallies import Tally, used_labels
from fastglm.engine import Run, Segment
from fastglm.engine.aggregation import SAMPLE_SHARE, Aggregator
from fastglm.errors import DataError
from fastglm.kernels.block import Block, add_transposed
from fastglm.kernels.narrow import count_codes, weigh_marks
from fastglm.passes.moments import Moments, MomentSummer
from fastglm.passes.sampling import Sample, Sampler, join_samples

MOST_CLASSES = 200
MOST_ABSORBED_LEVELS = 50_000_000
# The codes of a number that all the rows share are at most two bytes.
MOST_SHARED_VALUES = 2**16
# A source of fewer rows is fitted sooner as floats than it is coded.
LEAST_CODED_ROWS = 50_000
# Surveys are merged this many at a time, so that memory stays flat.
_MERGE_EVERY = 32
# Joining samples copies them, so they wait until they are this many times their share of
# the pilot. The pilot itself is thinned once more if it is over its size by less.
_MERGE_SLACK, _PILOT_SLACK = 2.0, 1.25
# Surveys also merge once their moments, or their batches' labels, take this much.
_MOST_WAITING_BYTES = 2**22
# Rows are counted in pieces whose temporaries stay in the processor's cache.
_PIECE_ROWS = 2**16


class ValueCounts(NamedTuple):
    """A number's distinct values in ascending order, and the frequency of each."""

    values: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, counts: np.ndarray) -> "ValueCounts":
        """From values in any order, of which some may repeat or have no rows."""
        used = counts > 0
        distinct, places = np.unique(values[used], return_inverse=True)
        return cls(distinct, np.bincount(places, counts[used], len(distinct)))

    def kurtosis(self) -> float:
        """The fourth central moment over the square of the second; 0 for a constant."""
        if len(self.values) < 2:
            return 0.0
        shares = self.counts / self.counts.sum()
        deviations = self.values - shares @ self.values
        squares = (deviations / np.abs(deviations).max()) ** 2
        return float(shares @ squares**2 / (shares @ squares) ** 2)


@dataclass(frozen=True)
class Survey:
    """What some rows hold.

    Attributes
    ----------
    rows, nobs, weight
        The source's rows that are used, and the sums of their frequencies and weights.
    dropped, missing
        The rows left out, by the reason and by the variable that they lack.
    heavy
        The places of the numbers that have outliers.
    tallies
        For each factor, the rows and the exposure of each label.
    values
        By their places, the predictors' numbers that every row has as a code.
    samples
        The pilot, in parts that `Surveyor.pilot` joins.
    fingerprint
        A sum of hashes of the rows' positions, responses and weights, which tells apart
        fits of different rows.
    moments
        For least squares, its sufficient statistics, unless they are too many.
    column_values
        The distinct values of the predictors' columns that have few.
    """

    rows: int
    nobs: float
    weight: float
    dropped: Counter[str]
    missing: Counter[str]
    heavy: frozenset[int]
    tallies: tuple[Aggregator, ...]
    values: dict[int, ValueCounts]
    samples: tuple[Sample, ...]
    fingerprint: int
    moments: Moments | None = None
    column_values: ColumnValues = field(default_factory=dict)


def tally(rows: Rows, layout: VariableLayout) -> tuple[Tally, ...]:
    """The rows and the exposure of each label of each factor."""
    if not rows.labels:
        return ()
    ends = np.cumsum([1, *map(len, rows.labels)])
    slots = np.array([(at, start, -1) for at, start in enumerate(ends[:-1])], np.intp)
    dense = rows.numbers, np.zeros(0, np.intp), np.zeros(0)
    whole = Block(*dense, rows.codes, slots, 0, 0, int(ends[-1]))
    sums = np.zeros((2, whole.width))
    for piece in rows.pieces(_PIECE_ROWS):
        block = whole._replace(start=piece.start, stop=piece.stop)
        exposure = layout.exposure(piece)
        vectors = np.empty((1 if exposure is None else 2, len(piece)))
        vectors[0] = layout.weights(piece).frequency
        if exposure is not None:
            vectors[1] = exposure
        add_transposed(block, vectors, sums[: len(vectors)])
        if exposure is None:
            sums[1] = sums[0]
    return tuple(map(Tally, rows.labels, np.split(sums, ends[:-1], axis=1)[1:]))


@dataclass(frozen=True)
class Surveyor:
    """Reads runs of a source into segments to keep, and makes and merges their surveys.

    `population` is the source's rows, if they are known. With a `summer`, surveys have
    moments, and rows are kept only where those look too inexact for the fit.
    """

    sampler: Sampler
    population: int | None
    refuse_missing: bool
    most_levels: int
    summer: MomentSummer | None = None

    @property
    def layout(self) -> VariableLayout:
        """The variables that are read."""
        return self.sampler.layout

    @property
    def may_decline(self) -> bool:
        """Whether `first` may leave out segments."""
        return self.summer is not None

    def first(self, run: Run) -> Iterator[tuple[Segment | None, Survey]]:
        """The run's segments, or None for those not worth keeping, with their surveys."""
        keeps = None
        for counted, reading in self._readings(run):
            marks = counted.marks()
            survey = self._survey(
                reading, marks if reading.kept is None else marks[reading.kept]
            )
            if keeps is None and survey.rows:  # merged rows are few, and cheap to keep
                keeps = counted.repeats is not None or not self._needs_no_rows(survey)
            yield None if keeps is False else Segment(*pack(reading.rows)), survey
            del counted, reading  # or they would outlive the decoding of the next

    def _needs_no_rows(self, survey: Survey) -> bool:
        if not (self.summer and survey.moments):
            return False
        nobs = survey.nobs * self._population(survey.rows, survey.dropped) / survey.rows
        return self.summer.look_sufficient(survey.moments, nobs)

    def again(self, run: Run) -> Iterator[Segment]:
        """The run's segments."""
        for counted, reading in self._readings(run):
            yield Segment(*pack(reading.rows))
            del counted, reading

    def _readings(self, run: Run) -> Iterator[tuple[CountedBatch, Reading]]:
        layout = self.layout
        if all(key.parts for key in layout.inputs.keys):
            batches = merge_repeats(run.batches(), run.rows)
        else:  # folds are drawn by each row's position, so equal rows differ
            batches = (CountedBatch(batch, None) for batch in run.batches())
        is_small = self.population is not None and self.population < LEAST_CODED_ROWS
        coded = frozenset[int]() if is_small or self.summer else None
        for counted in batches:
            batch, repeats = counted.batch, counted.repeats
            coded = worth_coding(batch.table, layout) if coded is None else coded
            try:
                reading = read(
                    batch, layout, self.refuse_missing, coded=coded, repeats=repeats
                )
            except DataError:
                if repeats is not None:
                    self._raise_at_source_row(run)
                raise
            yield counted, reading
            del counted, batch, reading

    def _raise_at_source_row(self, run: Run) -> None:
        """Read a run that has a bad value without merging, so the error names its row."""
        for batch in run.batches():
            try:
                read(batch, self.layout, self.refuse_missing)
            except DataError as error:
                raise error from None

    def _survey(self, reading: Reading, marks: np.ndarray) -> Survey:
        layout, rows = self.layout, reading.rows
        tallies = tally(rows, layout)
        used = [used_labels(found) for found in tallies]
        self._check([len(table) for table in used])
        allowance = SAMPLE_SHARE * self.sampler.memory
        frequency, weight = layout.weights(rows).frequency, layout.weight(rows)
        values = _count_values(rows, frequency)
        heavy = reading.heavy.union(
            at for at, counts in values.items() if counts.kurtosis() > HEAVY_TAILS
        )
        count = len(rows) if rows.repeats is None else int(rows.repeats.sum())
        population = self._population(count, reading.dropped)
        sample = self.sampler.thin(Sample.of(rows, marks), heavy, population)
        outcome = slice(layout.response_rows.start, layout.height)
        fingerprint = sum(
            int(weigh_marks(marks[piece.window], _bits(piece.matrix(outcome))))
            for piece in rows.pieces(_PIECE_ROWS)
        )
        return Survey(
            count,
            float(frequency.sum() if isinstance(frequency, np.ndarray) else count),
            float(count if weight is None else weight.sum()),
            reading.dropped,
            reading.missing,
            heavy,
            tuple(Aggregator.of(table, allowance) for table in used),
            {at: found for at, found in values.items() if at < len(layout.measures)},
            (sample,),
            fingerprint % 2**64,
            self.summer.of(rows, tallies) if self.summer and count else None,
            column_values(reading, layout),
        )

    def gather(self, summaries: Iterator[Survey | None]) -> Survey | None:
        """One survey of several, or None if there is none."""
        waiting: list[Survey] = []
        for survey in filter(None, summaries):
            waiting.append(survey)
            if len(waiting) >= _MERGE_EVERY or self._oversized(waiting):
                waiting = [self._merged(waiting)]
        return self._merged(waiting) if len(waiting) > 1 else next(iter(waiting), None)

    def _population(self, rows: int, dropped: Counter[str]) -> float:
        """The rows of the whole fit, if the rest of the source loses as many as these."""
        return rows * max((self.population or 0) / (rows + dropped.total()), 1)

    def _oversized(self, surveys: Sequence[Survey]) -> bool:
        target = self.sampler.target(sum(survey.rows for survey in surveys))
        moments = sum(s.moments.matrix.nbytes for s in surveys[1:] if s.moments)
        rows = sum(map(_sample_rows, surveys[1:]))
        return rows > _MERGE_SLACK * target or moments > _MOST_WAITING_BYTES

    def _merged_moments(self, surveys: Sequence[Survey]) -> Moments | None:
        parts = [survey.moments for survey in surveys if survey.rows]
        known = [moments for moments in parts if moments]
        if self.summer and parts and len(known) == len(parts):
            return self.summer.merged(known)
        return None

    def _merged(self, surveys: Sequence[Survey]) -> Survey:
        tallies = tuple(map(Aggregator.merged, zip(*(s.tallies for s in surveys))))
        self._check([counts.at_least for counts in tallies])
        total = Survey(
            sum(survey.rows for survey in surveys),
            sum(survey.nobs for survey in surveys),
            sum(survey.weight for survey in surveys),
            sum((survey.dropped for survey in surveys), Counter()),
            sum((survey.missing for survey in surveys), Counter()),
            frozenset[int]().union(*(survey.heavy for survey in surveys)),
            tallies,
            _shared_values([survey.values for survey in surveys if survey.rows]),
            tuple(sample for survey in surveys for sample in survey.samples),
            sum(survey.fingerprint for survey in surveys) % 2**64,
            self._merged_moments(surveys),
            merge_column_values([s.column_values for s in surveys if s.rows]),
        )
        labels = sum(x.nbytes for part in total.samples for x in part.rows.labels)
        if (
            len(total.samples) > _MERGE_EVERY
            or labels > _MOST_WAITING_BYTES
            or _sample_rows(total) > _MERGE_SLACK * self._share(total)
        ):
            return replace(total, samples=(self.pilot(total),))
        return total

    def pilot(self, survey: Survey) -> Sample:
        """The samples of a survey as one, of about its share of the pilot's rows."""
        samples = survey.samples
        sample = join_samples(samples) if len(samples) > 1 else samples[0]
        if len(samples) > 1 and len(sample.rows) > _PILOT_SLACK * self._share(survey):
            population = self._population(survey.rows, survey.dropped)
            return self.sampler.thin(sample, survey.heavy, population)
        return sample

    def _share(self, survey: Survey) -> float:
        """The rows of the pilot that should come from those of a survey."""
        population = self._population(survey.rows, survey.dropped)
        return self.sampler.target(population) * survey.rows / max(population, 1)

    def _check(self, levels: Sequence[int]) -> None:
        """Refuse a factor that has too many levels, given at least how many each has."""
        layout = self.layout
        for at, (variable, found) in enumerate(zip(layout.factors, levels)):
            if layout.labelled and at == len(levels) - 1:
                limit, advice = MOST_CLASSES, "A response needs fewer classes"
            elif variable.min_count:
                continue  # its rare labels are counted on disk, and then pooled
            elif variable.transform == ABSORBED:
                limit, advice = MOST_ABSORBED_LEVELS, "Group its values"
            else:
                limit = self.most_levels
                advice = (
                    "If it is an ID, leave it out; otherwise absorb it (y ~ x | g), pool "
                    "its rare levels with C(g, min_count=50), or add a penalty"
                )
            if found > limit:
                raise DataError(
                    f"{variable.name} has more than {limit:,} levels. {advice}."
                )


def _sample_rows(survey: Survey) -> int:
    return sum(len(sample.rows) for sample in survey.samples)


def _bits(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix).view(np.uint64)


def _count_values(rows: Rows, frequency: np.ndarray | float) -> dict[int, ValueCounts]:
    return {
        at: ValueCounts.of(
            values,
            np.bincount(codes, frequency, len(values))
            if isinstance(frequency, np.ndarray)
            else count_codes(codes, len(values)),
        )
        for at, (codes, values) in rows.coded.items()
    }


def _shared_values(parts: Sequence[dict[int, ValueCounts]]) -> dict[int, ValueCounts]:
    """The counts of the numbers that all the parts have coded, if their values are few."""
    shared = {}
    for at in parts[0] if parts else ():
        if all(at in part for part in parts):
            values, counts = map(np.concatenate, zip(*(part[at] for part in parts)))
            shared[at] = ValueCounts.of(values, counts)
    return {at: c for at, c in shared.items() if len(c.values) <= MOST_SHARED_VALUES}
