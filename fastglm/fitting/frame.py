"""The first step of a fit: survey the rows, and freeze the design."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fastglm.design import curves
from fastglm.design.basis import Basis
from fastglm.design.formula import Variable
from fastglm.design.layout import CURVES, VariableLayout
from fastglm.design.levels import Tally, learn_factor, merge
from fastglm.design.matrix import Design
from fastglm.design.reading import binned, read
from fastglm.design.rows import Rows
from fastglm.engine import Engine, Scan, Split
from fastglm.engine.process import one_blas_thread
from fastglm.errors import DataError, FormulaError
from fastglm.families import Family
from fastglm.fitting.options import FitOptions
from fastglm.kernels.block import add_transposed
from fastglm.passes import quantiles
from fastglm.passes.derivatives import weighted
from fastglm.passes.sampling import Sampler
from fastglm.passes.survey import Survey, Surveyor, tally
from fastglm.passes.sweep import Sums, Sweeper, View, ask
from fastglm.sources import Batch, open_source

# Coefficients of a fit that forms their Hessian, and of one that does not.
MOST_COEFFICIENTS, MOST_PENALISED = 10_000, 5_000_000
# Nanoseconds of work on the pilot below which one thread is quicker than two.
_WORTH_THREADS = 4e6
# Coefficients from which BLAS starts threads, and from which their Hessian needs them.
_SEVERAL_BLAS_THREADS, _WORTH_BLAS_THREADS = 32, 2_000


@dataclass
class ModelFrame:
    """A frozen design, with the means to sweep all its rows and the pilot's.

    Where the pilot is all the rows, `pilot` is None and `full` sweeps those.
    """

    options: FitOptions
    design: Design
    family: Family
    survey: Survey
    scan: Scan
    sample: Rows
    full: Sweeper
    pilot: Sweeper | None
    local: Sweeper
    basis: Basis
    dropped: dict[str, int]
    warnings: list[str] = field(default_factory=list)
    # The directions along which rows of absorbed groups were dropped.
    limits: list[np.ndarray] = field(default_factory=list)

    def saves(self, gradients: float, hessians: float) -> bool:
        """Whether this many passes for a gradient cost less than those for a Hessian."""
        gradient, hessian = _costs(self.design, self.family)
        return gradients * gradient < hessians * (gradient + hessian)


def _costs(design: Design, family: Family) -> tuple[float, float]:
    """About the nanoseconds that a row takes in a gradient, and its Hessian on top."""
    dense, k = design.leading, family.predictors
    slots = sum(not product.dense for product in design.products)
    gradient = 0.5 * dense + k * (0.3 * dense + slots + 8)
    gram = dense**2 / 40 + 0.5 * dense + slots * (1 + dense / 5 + slots / 3)
    return gradient, gram * k * (k + 1) / 2 * (
        2 - (family.link == family.canonical_link)
    )


def _rows(layout: VariableLayout, batch: Batch) -> Rows:
    return read(batch, layout).rows


def prepare(options: FitOptions, data: Any, engine: Engine) -> ModelFrame:
    """Read the data once, and learn from it all that the design needs."""
    inputs = options.inputs
    source = open_source(
        data, inputs.columns, threads=engine.threads, labels=inputs.label_columns
    )
    layout, scan = VariableLayout(inputs, source.kinds), Scan(engine, source)
    most = MOST_PENALISED if options.penalty else MOST_COEFFICIENTS
    _check_size(len(inputs.formula.terms), most)
    sampler = Sampler(layout, scan.sample_bytes)
    surveyor = Surveyor(sampler, source.rows, options.refuse_missing, most)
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
    sample = survey.sample.rows
    whole = len(sample) == survey.rows and sample.sampling_weight is None
    own = Split([sample], 1)
    design = _freeze(options, layout, survey, own, None if whole else scan)

    family = _sized(options, design)
    sparse = sum(effect.size for effect in design.absorbed)
    references = sum(bool(product.factors) for product in design.products)
    _check_size((design.width - references - sparse) * family.predictors, most)
    size = design.width * family.predictors
    if (size >= _SEVERAL_BLAS_THREADS or not whole) and (
        size < _WORTH_BLAS_THREADS or sparse or options.penalty
    ):
        engine.cleanup.enter_context(one_blas_thread())
    sample = design.settle(own.items[0])
    if not whole and design.factors:
        scan.transform(design.settle)
    tasks = int(len(sample) * sum(_costs(design, family)) / _WORTH_THREADS)
    local = Sweeper(Split([sample], tasks), design, family)
    full = Sweeper(local.store if whole else scan, design, family, options.max_passes)
    basis = Basis(np.zeros(design.leading - 1))
    if design.constant:
        sums = local.run(ask(_Centres()))["sums"][0]
        basis = Basis(sums[1:] / sums[0])
    frame = ModelFrame(
        options,
        design,
        family,
        survey,
        scan,
        sample,
        full,
        None if whole else local,
        local,
        basis,
        dict(survey.dropped),
    )
    if survey.missing:
        frame.warnings.append(
            f"Dropped {survey.dropped['missing']:,} of {survey.rows + survey.dropped.total():,} "
            f"rows with a missing value: {_listed(survey)}."
        )
    return frame


class _Centres:
    """The weighted sums of the constant and the dense columns."""

    def add(self, sums: Sums, view: View) -> None:
        block = view.block()
        weights = weighted(np.ones((1, block.rows)), view.weight)
        out = sums.zeros("sums", (1, view.design.leading))
        add_transposed(block._replace(slots=block.slots[:0]), weights, out)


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


def _check_size(coefficients: int, most: int) -> None:
    if coefficients > most:
        raise FormulaError(
            f"The model has about {coefficients:,} coefficients, and the limit is {most:,}. "
            + (
                "Absorb its large factors (y ~ x | g), pool their rare levels with "
                "C(g, min_count=50), or add a penalty."
                if most == MOST_COEFFICIENTS
                else "Leave out its largest interactions."
            )
        )


def _sized(options: FitOptions, design: Design) -> Family:
    """The family for the response's classes."""
    family, response = options.family, design.formula.response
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
    return family.sized(classes, options.penalty is not None)


def _freeze(
    options: FitOptions,
    layout: VariableLayout,
    survey: Survey,
    own: Split,
    scan: Scan | None,
) -> Design:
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
            options.largest and variable not in layout.inputs.response,
            breaks.get(variable.name, variable.breaks),
        )
        for variable, found in zip(layout.factors, tallies)
    )
    return Design(layout, factors, shapes, options.penalty is not None)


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
