"""What a large Hessian means for a fit: whether it has room, and whether a pilot pays."""

from dataclasses import replace

from fastglm.engine import Engine
from fastglm.engine.memory import free_memory
from fastglm.errors import FormulaError
from fastglm.fitting.model_frame import ModelFrame

SMALLER_MODEL = (
    "Absorb its large factors (y ~ x | g), pool their rare levels with "
    "C(g, min_count=50), or add a penalty."
)
# Up to this many coefficients, all the Hessians of a fit take under 200 MB.
_FEW_COEFFICIENTS = 1_500
# The matrices that a fit holds at once: the Hessian, its Cholesky factor and its inverse,
# with the tasks' tables. An observed Hessian beside the expected one adds two.
_HELD, _HELD_PER_CURVATURE = 1.5, 2
# The pilot's fits and the surrogate hold this many more, and factorise about this often
# for each pass that they save.
_HELD_FOR_PILOT, _FACTORISATIONS_PER_PASS = 7, 8
# A Hessian's pass takes about as long for a row as this many multiplications in BLAS,
# apart from the products of its dense columns.
_ROW_COST = 1_000


def sized(frame: ModelFrame, engine: Engine) -> ModelFrame:
    """The frame for an unpenalised fit, without its pilot if the Hessian is too large.

    Raises `FormulaError` if the process has no room for the fit's Hessians.
    """
    design, family = frame.design, frame.family
    columns = design.width - sum(
        effect.size for effect in (*design.absorbed, *design.eliminated)
    )
    coefficients = columns * family.predictors
    if coefficients <= _FEW_COEFFICIENTS:
        return frame
    hessian = 8 * coefficients**2
    needed = hessian * (_HELD + _HELD_PER_CURVATURE * len(family.curvatures))
    if needed > (free := free_memory(engine.threads)):
        raise FormulaError(
            f"The model has about {coefficients:,} coefficients, whose Hessians need "
            f"{needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free beside the rows "
            f"kept. {SMALLER_MODEL} A lower memory= keeps fewer rows."
        )
    if frame.complete or design.absorbed:
        return frame
    room = min(engine.budget(coefficients**2), free - needed)
    row = (_ROW_COST + design.leading**2) * family.predictors**2 / 2
    pays = _FACTORISATIONS_PER_PASS * coefficients**3 / 6 < frame.survey.rows * row
    if pays and _HELD_FOR_PILOT * hessian <= room:
        return frame
    return replace(frame, sample=frame.rows, complete=True)
