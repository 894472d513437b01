"""The first step of a fit: survey the rows, and freeze the design."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.engine import Engine, Scan
from fastglm.engine.process import one_blas_thread
from fastglm.errors import FormulaError
from fastglm.families import Family
from fastglm.fitting.model_frame import model_frame
from fastglm.fitting.options import FitOptions
from fastglm.kernels.block import add_transposed
from fastglm.passes.derivatives import weighted
from fastglm.passes.survey import Survey
from fastglm.passes.sweep import Sums, Sweeper, View, ask

# Coefficients of a fit that forms their Hessian, and of one that does not.
MOST_COEFFICIENTS, MOST_PENALISED = 10_000, 5_000_000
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


def prepare(options: FitOptions, data: Any, engine: Engine) -> ModelFrame:
    """Read the data once, and learn from it all that the design needs."""
    most = MOST_PENALISED if options.penalty else MOST_COEFFICIENTS
    _check_size(len(options.inputs.formula.terms), most)
    frame = model_frame(
        options.inputs,
        data,
        engine,
        most_levels=most,
        refuse_missing=options.refuse_missing,
        largest=options.largest,
        every_level=options.penalty is not None,
    )
    design, family, whole = frame.design, frame.family, frame.complete
    sparse = sum(effect.size for effect in design.absorbed)
    references = sum(bool(product.factors) for product in design.products)
    _check_size((design.width - references - sparse) * family.predictors, most)
    size = design.width * family.predictors
    if (size >= _SEVERAL_BLAS_THREADS or not whole) and (
        size < _WORTH_BLAS_THREADS or sparse or options.penalty
    ):
        engine.cleanup.enter_context(one_blas_thread())
    frame.rows.max_passes = options.max_passes
    basis = Basis(np.zeros(design.leading - 1))
    if design.constant:
        sums = frame.sample.run(ask(_Centres()))["sums"][0]
        basis = Basis(sums[1:] / sums[0])
    return ModelFrame(
        options,
        design,
        family,
        frame.survey,
        frame.scan,
        frame.pilot,
        frame.rows,
        None if whole else frame.sample,
        frame.sample,
        basis,
        dict(frame.survey.dropped),
        list(frame.notes),
    )


class _Centres:
    """The weighted sums of the constant and the dense columns."""

    def add(self, sums: Sums, view: View) -> None:
        block = view.block()
        weights = weighted(np.ones((1, block.rows)), view.weight)
        out = sums.zeros("sums", (1, view.design.leading))
        add_transposed(block._replace(slots=block.slots[:0]), weights, out)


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
