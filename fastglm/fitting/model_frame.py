"""The first step of a fit: read the rows once, and freeze the design."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastglm.design import curves
from fastglm.design.formula import Variable
from fastglm.design.layout import CURVES, Inputs, VariableLayout
from fastglm.design.levels import Factor, Tally, learn_factor, merge
from fastglm.design.matrix import Design
from fastglm.design.reading import binned, read
from fastglm.design.rows import Rows
from fastglm.engine import Engine, Scan, Split
from fastglm.errors import DataError
from fastglm.families import Family
from fastglm.passes import quantiles
from fastglm.passes.derivatives import weighted
from fastglm.passes.sampling import Sampler
from fastglm.passes.survey import Survey, Surveyor, tally
from fastglm.passes.sweep import Sweeper
from fastglm.sources import Batch, Source, open_source

# The values in the pilot below which one thread sweeps it sooner than two.
_VALUES_PER_TASK = 1_000_000


@dataclass(frozen=True)
class ModelFrame:
    """A frozen design, with the means to sweep all its rows and a sample of them.

    `pilot` holds the rows that `sample` sweeps. If they are all the rows, the frame is
    `complete`, and `rows` sweeps them too. `notes` are warnings for the user.
    """

    design: Design
    family: Family
    survey: Survey
    rows: Sweeper
    sample: Sweeper
    pilot: Rows
    complete: bool
    scan: Scan
    notes: tuple[str, ...]

    @property
    def source(self) -> Source:
        """The input."""
        return self.scan.source

    @property
    def reads(self) -> int:
        """The times that the source has been decoded so far."""
        return self.scan.reads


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
) -> ModelFrame:
    """Read the data once, and learn from it all that the design needs.

    A factor with more than `most_levels` levels is refused. With `largest`, a factor's
    reference is its level of greatest exposure; with `every_level`, it has none,
    except in the `free_terms`.
    """
    source = open_source(
        data, inputs.columns, threads=engine.threads, labels=inputs.label_columns
    )
    layout, scan = VariableLayout(inputs, source.kinds), Scan(engine, source)
    sampler = Sampler(layout, scan.sample_bytes)
    surveyor = Surveyor(sampler, source.rows, refuse_missing, most_levels)
    survey = scan.load(
        surveyor.survey,
        partial(_rows, layout),
        surveyor.gather,
        layout.row_bytes,
        "Survey",
    )
    if survey is None or not survey.rows:
        raise DataError(f"{source.name} has no rows to fit{_why_none(survey)}.")
    survey = surveyor.merged([survey]) if layout.factors else survey
    pilot = survey.sample.rows
    complete = len(pilot) == survey.rows and pilot.sampling_weight is None
    own = Split([pilot], 1)
    frozen = _freeze(layout, survey, own, None if complete else scan, largest)
    design = Design(*frozen, every_level, free_terms)
    family = _sized(design, every_level)
    pilot = design.settle(own.items[0])
    if not complete and design.factors:
        scan.transform(design.settle)
    values = len(pilot) * (design.leading + len(design.factors)) * family.predictors
    sample = Sweeper(Split([pilot], values // _VALUES_PER_TASK), design, family)
    rows = Sweeper(sample.store if complete else scan, design, family)
    return ModelFrame(
        design, family, survey, rows, sample, pilot, complete, scan, _notes(survey)
    )


def _notes(survey: Survey) -> tuple[str, ...]:
    if not survey.missing:
        return ()
    dropped, total = survey.dropped["missing"], survey.rows + survey.dropped.total()
    return (
        f"Dropped {dropped:,} of {total:,} rows with a missing value: {_listed(survey)}.",
    )


def _rows(layout: VariableLayout, batch: Batch) -> Rows:
    return read(batch, layout).rows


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


def _freeze(
    layout: VariableLayout,
    survey: Survey,
    own: Split,
    scan: Scan | None,
    largest: bool,
) -> tuple[VariableLayout, tuple[Factor, ...], dict[str, curves.Curve]]:
    """Learn the curves, the bands and the levels. `own` holds the pilot."""
    stateful = [v for v in layout.inputs.predictors if v.transform in (*CURVES, "qcut")]
    shapes, breaks = (
        _learn(layout, stateful, own.items[0], scan or own) if stateful else ({}, {})
    )
    tallies = survey.tallies
    if breaks:
        layout = replace(layout, breaks=breaks)
        own.transform(partial(binned, layout=layout))
        if scan:
            scan.transform(partial(binned, layout=layout))
        tallies = (scan or own).reduce(partial(_tally, layout), _merged, "Bands")
    factors = tuple(
        learn_factor(
            variable,
            found,
            largest and variable not in layout.inputs.response,
            breaks.get(variable.name, variable.breaks),
        )
        for variable, found in zip(layout.factors, tallies)
    )
    return layout, factors, shapes


def _tally(layout: VariableLayout, items: Iterator[Rows]) -> tuple[Tally, ...]:
    total: tuple[Tally, ...] = ()
    for rows in items:
        total = _merged([total, tally(rows, layout)])
    return total


def _merged(parts: Sequence[tuple[Tally, ...]]) -> tuple[Tally, ...]:
    return tuple(merge(tallies)[0] for tallies in zip(*filter(None, parts)))


def _learn(
    layout: VariableLayout, variables: list[Variable], pilot: Rows, store: Scan | Split
) -> tuple[dict[str, curves.Curve], dict[str, tuple[float, ...]]]:
    """Each curve, and the breaks of each `qcut`, from all the rows."""
    rows = {v: layout.number_rows[v.name] for v in variables}
    weight = weighted(
        np.ones(len(pilot)) * layout.weights(pilot).frequency, pilot.sampling_weight
    )
    rough = {
        row: curves.rough_polynomials(pilot.numbers[row], weight, v.size or 1)
        for v, row in rows.items()
        if v.transform in ("poly", "scale", "center")
    }
    levels = {row: curves.quantile_levels(v) for v, row in rows.items()}
    learned = quantiles.learn(store, layout, pilot, levels, rough)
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
                variable, rough[row], learned.grams[row]
            )
        elif variable.transform == "bs":
            shapes[variable.name] = curves.b_spline(variable, found)
        else:
            shapes[variable.name] = curves.natural_spline(found)
    return shapes, breaks
