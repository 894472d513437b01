"""Maximum likelihood with the whole Hessian."""

from dataclasses import replace

from fastglm.families import Family
from fastglm.fitting.estimate import Estimate, Riders, objective_of
from fastglm.fitting.starting import Guess, direct
from fastglm.fitting.study import Study
from fastglm.passes.sweep import Job
from fastglm.solve.cholesky import factorise
from fastglm.solve.covariance import Bread
from fastglm.solve.newton import newton
from fastglm.solve.rank import Lookout, SeparatedError, Structure, analyse, sharpened


class _MisledError(Exception):
    """Ends a fit whose pilot had columns aliased or separated that are not."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure


def _verify(study: Study, family: Family, assumed: Structure) -> Job[None]:
    structure = yield from analyse(study.design, family, study.basis)
    if not structure.agrees(assumed):
        raise _MisledError(structure)


def solve(
    study: Study, family: Family, riders: Riders, guess: Guess | None
) -> Estimate:
    """Fit the columns that have an estimate, which may take several tries to find.

    What the pilot can tell apart, all the rows can. So only its aliased and separated
    columns need checking, and that rides on the first passes.
    """
    design = study.design
    structure = study.local.run(analyse(design, family, study.basis))
    doubtful = bool(study.pilot and (structure.aliased or structure.limits))
    sharp = False
    while True:
        objective = objective_of(
            study, family, structure.basis, structure.free, structure.limits
        )
        method, starts = direct(study, objective, study.request.tolerance, guess=guess)
        job = newton(
            method,
            starts,
            Lookout(objective, structure.norms),
            riders.remember("fit", objective),
        )
        try:
            checks = [_verify(study, family, structure)] * doubtful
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
            structure = study.full.run(analyse(design, family, study.basis, found))
        doubtful = False
    rank = family.predictors * (len(design.columns.names) - len(structure.aliased))
    bread = Bread(objective.free, factor.inverse())
    return Estimate(
        objective, solution, rank, bread, structure.aliased, structure.separated
    )
