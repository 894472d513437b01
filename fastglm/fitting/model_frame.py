"""The first step of a fit: read the rows once, and freeze the design."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastglm.design import curves
from fastglm.design.column_values import repeated
from fastglm.design.layout import CURVES, Inputs, VariableLayout
from fastglm.design.levels import Factor, learn_factor
from fastglm.design.matrix import Design
from fastglm.design.packing import Unpacker
from fastglm.design.reading import band_labels, fill_bands
from fastglm.design.rows import Rows
from fastglm.design.tallies import Tally, final_tally
from fastglm.design.transforms import SMOOTHS
from fastglm.design.typed import typed_inputs
from fastglm.engine import Engine, LocalStore, Scan, Store, VariableStore
from fastglm.errors import DataError
from fastglm.expressions.arrays import wrap
from fastglm.families import Family
from fastglm.fitting.knots import learn_smooths
from fastglm.passes import quantiles
from fastglm.passes.least_squares import MomentSweeper
from fastglm.passes.moments import MomentSummer, has_moments
from fastglm.passes.sampling import Sampler
from fastglm.passes.survey import Survey, Surveyor
from fastglm.passes.sweep import Sums, Sweeper, combine
from fastglm.sources import Source, open_source

# The values in the pilot below which one thread sweeps it sooner than two.
_VALUES_PER_TASK = 1_000_000


@dataclass(frozen=True)
class ModelFrame:
    """A frozen design, with the means to sweep all its rows and a sample of them.

    `pilot` holds the rows that `sample` sweeps. If they stand for all the rows exactly,
    the frame is `complete`, and `rows` sweeps them too; otherwise it sweeps `store`.
    `notes` are warnings for the user.
    """

    design: Design
    family: Family
    survey: Survey
    rows: Sweeper
    sample: Sweeper
    pilot: Rows
    complete: bool
    store: VariableStore
    notes: tuple[str, ...]

    @property
    def source(self) -> Source:
        """The input."""
        return self.store.source

    @property
    def reads(self) -> int:
        """The times that the source has been decoded so far."""
        return self.store.reads


def model_frame(
    inputs: Inputs,
    data: Any,
    engine: Engine,
    *,
    most_levels: int,
    refuse_missing: bool = False,
    largest: bool = False,
    every_level: bool = False,
    free_terms: tuple[int, ...] = (),
    least_squares_tol: float | None = None,
) -> ModelFrame:
    """Read the data once, and learn from it all that the design needs.

    A factor with more than `most_levels` levels is refused. With `largest`, a factor's
    reference is its level of greatest exposure; with `every_level`, it has none,
    except in the `free_terms`. `least_squares_tol` says that only the optimum and its
    classical errors are wanted, to this tolerance. Least squares then keeps no rows.
    """
    source = open_source(
        data, inputs.columns, threads=engine.threads, labels=inputs.label_columns
    )
    layout = VariableLayout(*typed_inputs(inputs, source.types))
    scan = Scan(engine, source)
    sampler = Sampler(layout, scan.sample_bytes)
    summer = None
    is_small = source.rows is not None and source.rows <= sampler.target(source.rows)
    if least_squares_tol and has_moments(layout.inputs) and not is_small:
        summer = MomentSummer(layout, least_squares_tol)
    surveyor = Surveyor(sampler, source.rows, refuse_missing, most_levels, summer)
    store = VariableStore(scan, surveyor, "Survey", bool(inputs.formula.absorbed))
    survey, store.summary = store.summary, None
    if survey is None or not survey.rows:
        raise DataError(f"{source.name} has no rows to fit{_why_none(survey)}.")
    drawn, survey = surveyor.pilot(survey).rows, replace(survey, samples=())
    complete = drawn.sampling_weight is None
    if complete:
        store.close()

    unlevelled = LocalStore([drawn], 1) if complete else store
    shapes, breaks = _learn_curves(layout, survey, drawn, unlevelled)
    shapes |= learn_smooths(layout, survey, drawn, unlevelled)
    tables = {at: counts.values for at, counts in survey.values.items()}
    layout = replace(
        layout,
        breaks=breaks,
        tables=tables,
        column_values=repeated(survey.column_values, survey.rows),
    )
    factors = _learn_factors(layout, survey, unlevelled, largest)
    design = Design(layout, factors, shapes, every_level, free_terms)
    family = _sized(design, every_level)

    unpacker = Unpacker(layout, factors)
    store.decode_with(unpacker)
    pilot = unpacker(drawn)
    values = len(pilot) * (design.leading + len(factors)) * family.predictors
    sample = Sweeper(LocalStore([pilot], values // _VALUES_PER_TASK), design, family)
    rows = Sweeper(sample.store if complete else store, design, family)
    if summer and survey.moments and not complete:
        moments = summer.in_design(survey.moments, design)
        rows = (
            MomentSweeper(store, design, family, moments=moments) if moments else rows
        )
    return ModelFrame(
        design, family, survey, rows, sample, pilot, complete, store, _notes(survey)
    )


def _notes(survey: Survey) -> tuple[str, ...]:
    if not survey.missing:
        return ()
    dropped, total = survey.dropped["missing"], survey.rows + survey.dropped.total()
    return (
        f"Dropped {dropped:,} of {total:,} rows with a missing value: {_listed(survey)}.",
    )


def _listed(survey: Survey) -> str:
    return ", ".join(
        f"{count:,} in {name}" for name, count in survey.missing.most_common()
    )


def _why_none(survey: Survey | None) -> str:
    if survey is None:
        return ""
    if survey.missing:
        return f", as each has a missing value: {_listed(survey)}"
    return ", as each has a weight of zero"


def _sized(design: Design, every_class: bool) -> Family:
    """The family for the response's classes."""
    family, response = design.layout.inputs.family, design.formula.response
    assert family is not None
    classes = len(response)
    if design.layout.labelled:
        classes, names = design.factors[-1].size, design.factors[-1].names
        advice = None
        if classes < 2:
            advice = f"The {family.name} family needs two"
        elif classes > family.columns[1]:
            advice = "For more than two, use family='multinomial'"
        elif classes > max(20, design.factors[-1].rows.sum() / 2):
            advice = "That is about one for each row, as a measurement or an ID has"
        if advice:
            shown = ", ".join(map(repr, names[:5])) + ", ..." * (classes > 5)
            raise DataError(
                f"The response {response[0].name} has {classes} "
                f"{'class' if classes == 1 else 'classes'} ({shown}). {advice}."
            )
    return family.sized(classes, every_class)


def _learn_factors(
    layout: VariableLayout, survey: Survey, store: Store, largest: bool
) -> tuple[Factor, ...]:
    """The levels of each factor. The bands of `qcut` take a pass to count."""
    bands = Sums()
    if layout.breaks:
        (bands,) = store.reduce(partial(_count_bands, layout), combine, "Bands")
    factors = []
    for variable, counts in zip(layout.factors, survey.tallies):
        if breaks := layout.breaks.get(variable.name):
            sums = bands[f"bands {variable.name}"]
            tally = Tally(
                band_labels(breaks).filter(wrap(sums[0] > 0)), sums[:, sums[0] > 0]
            )
        else:
            tally, breaks = final_tally(counts.partitions(), variable), variable.breaks
        by_exposure = largest and variable not in layout.inputs.response
        factors.append(learn_factor(variable, tally, by_exposure, breaks))
    return tuple(factors)


def _count_bands(layout: VariableLayout, items: Iterator[Rows]) -> list[Sums]:
    """The rows and the exposure in each band of each `qcut`."""
    sums = Sums()
    for rows in items:
        frequency = np.ones(len(rows)) * layout.weights(rows).frequency
        exposure, bands = layout.exposure(rows), np.empty(len(rows), np.uint16)
        for variable in layout.factors:
            if breaks := layout.breaks.get(variable.name):
                fill_bands(rows, layout, variable, bands)
                measures = frequency, frequency if exposure is None else exposure
                size = len(band_labels(breaks))
                counts = [np.bincount(bands, measure, size) for measure in measures]
                sums.add(f"bands {variable.name}", np.array(counts))
    return [sums]


def _learn_curves(
    layout: VariableLayout, survey: Survey, pilot: Rows, store: Store
) -> tuple[dict[str, curves.Curve], dict[str, tuple[float, ...]]]:
    """Each curve, and the breaks of each `qcut`, from all the rows."""
    rows = {
        variable: layout.number_rows[variable.name]
        for variable in layout.inputs.predictors
        if variable.transform in {*CURVES, "qcut"}.difference(SMOOTHS)
    }
    if not rows:
        return {}, {}
    weight = np.ones(len(pilot)) * layout.weights(pilot).frequency
    if pilot.sampling_weight is not None:
        weight *= pilot.sampling_weight
    rough = {
        row: curves.rough_polynomials(pilot.number(row), weight, v.size or 1)
        for v, row in rows.items()
        if v.transform in ("poly", "scale", "center")
    }
    levels = {row: curves.quantile_levels(v) for v, row in rows.items()}
    learned = quantiles.learn(store, layout, pilot, levels, rough, survey.values)
    shapes, breaks = {}, {}
    for variable, row in rows.items():
        found = learned.quantiles[row]
        if found[0] == found[-1] and variable.transform != "center":
            raise DataError(
                f"{variable.name} needs a column that varies, but it is {found[0]:g} in "
                "every row fitted."
            )
        if variable.transform == "qcut":
            breaks[variable.name] = tuple(np.unique(found).tolist())
        elif row in rough:
            shapes[variable.name] = curves.polynomials(
                variable, rough[row], learned.grams[row], found
            )
        elif variable.transform == "bs":
            shapes[variable.name] = curves.b_spline(variable, found)
        else:
            shapes[variable.name] = curves.natural_spline(found, variable.breaks)
    return shapes, breaks
