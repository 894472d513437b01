"""Maximum likelihood with the whole Hessian."""

from dataclasses import replace

from fastglm.families import Family
from fastglm.fitting.estimate import Estimate, Riders, objective_of
from fastglm.fitting.frame import ModelFrame
from fastglm.fitting.starting import Guess, direct
from fastglm.passes.sweep import Job
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import Bread
from fastglm.solve.newton import newton
from fastglm.solve.rank import Lookout, SeparatedError, Structure, analyse, sharpened


class _MisledError(Exception):
    """Ends a fit whose pilot had columns aliased or separated that are not."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure


def _verify(frame: ModelFrame, family: Family, assumed: Structure) -> Job[None]:
    structure = yield from analyse(frame.design, family, frame.basis)
    if not structure.agrees(assumed):
        raise _MisledError(structure)


def solve(
    frame: ModelFrame, family: Family, riders: Riders, guess: Guess | None
) -> Estimate:
    """Fit the columns that have an estimate, which may take several tries to find.

    What the pilot can tell apart, all the rows can. So only its aliased and separated
    columns need checking, and that rides on the first passes.
    """
    design = frame.design
    structure = frame.local.run(analyse(design, family, frame.basis))
    doubtful = bool(frame.pilot and (structure.aliased or structure.limits))
    sharp = False
    while True:
        objective = objective_of(
            frame, family, structure.basis, structure.free, structure.limits
        )
        method, starts = direct(frame, objective, frame.options.tolerance, guess=guess)
        job = newton(
            method,
            starts,
            Lookout(objective, structure.norms),
            riders.remember("fit", objective),
        )
        try:
            checks = [_verify(frame, family, structure)] * doubtful
            solution = riders.run(family, job, *checks)[0]
            factor = factorise(solution.point.expected)
            if sharp or not (basis := sharpened(design, objective, factor)):
                break
            structure, sharp = replace(structure, basis=basis), True
            guess = Guess.of(objective, solution.b)
        except _MisledError as error:
            structure = error.structure
        except SeparatedError as error:
            found = replace(structure, limits=(*structure.limits, error.limit))
            structure = frame.full.run(analyse(design, family, frame.basis, found))
        doubtful = False
    rank = family.predictors * (len(design.columns.names) - len(structure.aliased))
    bread = Bread(objective.free, factor.inverse())
    return Estimate(
        objective, solution, rank, bread, structure.aliased, structure.separated
    )
