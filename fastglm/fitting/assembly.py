"""From the driver's results to models: their measures, covariance and warnings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastglm.design.lookalikes import lookalike_notes
from fastglm.design.matrix import Design
from fastglm.families import Family
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.measures import Baseline, baseline, statistics
from fastglm.fitting.model_frame import ModelFrame
from fastglm.fitting.result import FitResult
from fastglm.fitting.structure import Structure
from fastglm.fitting.two_stage import for_prediction, two_stage_least_squares
from fastglm.model import Model
from fastglm.model.state import History, State, Statistics
from fastglm.passes.sweep import Job, T, together
from fastglm.solve.covariance import SampleSizes, covariance
from fastglm.solve.penalties import Penalty
from fastglm.sources.places import Place

PERFECT = "perfectly fitted"


def _without_empty_cells(design: Design, structure: Structure) -> Design:
    """The design that does not name the columns of `i()` that are zero in every row."""
    indicators = np.zeros(design.width, bool)
    for product in design.products:
        indicators[product.span] = any(v.transform == "i" for v, _ in product.piece)
    empty = [
        at for at in structure.aliased if indicators[at] and not structure.spreads[at]
    ]
    return replace(design, empty=tuple(sorted(empty))) if empty else design


class Assembly(NamedTuple):
    """Turns the results of fits of one frame into models.

    `baselines` holds those that are known already, on all the rows, by family.
    """

    frame: ModelFrame
    checkpoint: Checkpoint
    places: tuple[Place, ...]
    baselines: dict[Family, Baseline]

    def run(self, job: Job[T]) -> T:
        """Run a job, and find the baseline in the same passes if it needs no estimate."""
        frame, family = self.frame, self.frame.family
        if family.estimates_deviance or family in self.baselines:
            return frame.rows.run(job)
        both = together(job, baseline(frame, family, None, self.checkpoint))
        result, self.baselines[family] = frame.rows.run(both)
        return result

    def models(
        self,
        results: Sequence[FitResult],
        penalties: Sequence[Penalty | None],
        cov: str = "classical",
    ) -> list[Model]:
        """A model for each result, whose measures share their passes."""
        frame = self.frame
        frame.rows.count.most = None  # it bounds the search, which is over
        measures = frame.rows.run(together(*map(self._statistics, results)))
        return [
            self._model(result, found, penalty, cov)
            for result, found, penalty in zip(results, measures, penalties)
        ]

    def _statistics(self, result: FitResult) -> Job[Statistics]:
        known = None if result.mask else self.baselines.get(result.predictor.family)
        return statistics(self.frame, result, known, self.checkpoint)

    def _model(
        self, result: FitResult, measures: Statistics, penalty: Penalty | None, cov: str
    ) -> Model:
        frame, matrix, first_stage = self.frame, None, None
        if frame.design.formula.endogenous:
            result, measures, matrix, first_stage = two_stage_least_squares(
                frame, result, measures, cov
            )
        structure = result.structure
        design = _without_empty_cells(frame.design, structure)
        dropped, rows = dict(frame.survey.dropped), frame.survey.rows
        if result.mask and structure.level_rows is not None:
            dropped[PERFECT] = rows - int(structure.level_rows[0])
        if result.bread:
            sizes = SampleSizes(
                rows,
                measures.nobs,
                measures.df_resid,
                measures.dispersion,
                len(result.constraints.active),
            )
            sweeper = replace(frame.rows, mask=result.mask)
            matrix = covariance(
                sweeper, result.predictor, result.bread, cov, sizes, frame.pilot
            )
            if result.smoothed:
                matrix = result.smoothed.with_bias(matrix, measures.dispersion)
        count = frame.rows.count
        history = History(
            dropped,
            tuple(self._notes(design, result, dropped.get(PERFECT, 0))),
            count.passes,
            count.hessian_passes,
            frame.reads,
            frame.survey.fingerprint,
        )
        state = State(
            design,
            result.predictor,
            measures,
            history,
            matrix,
            tuple(sorted(structure.aliased)),
            structure.separated,
            penalty,
            frame.source.zones,
            result.null_space,
            self.places,
            constraints=result.constraints,
        )
        if found := result.smoothed:
            state = replace(state, smooths=found.smooths, smoothing=found.parameters)
            if found.random:
                state = replace(state, random=found.random.scaled(measures.dispersion))
        if first_stage:
            state = for_prediction(replace(state, first_stage=first_stage))
        return Model(state)

    def _notes(self, design: Design, result: FitResult, perfect: int) -> list[str]:
        structure = result.structure
        notes = [*self.frame.notes, *lookalike_notes(design.factors)]
        notes += [*self.checkpoint.notes, *result.notes]
        if perfect:
            notes.append(
                f"Dropped {perfect:,} rows in groups that are fitted perfectly, with an "
                "infinite effect. They say nothing of the slopes."
            )
        if names := design.names_at(structure.aliased):
            earlier = "the absorbed effects or " if design.absorbed else ""
            notes.append(
                f"Aliased with {earlier}earlier columns, so without an estimate: "
                f"{', '.join(names)}."
            )
        if names := design.names_at(list(structure.separated)):
            notes.append(
                f"Separated, so without a finite estimate: {', '.join(names)}. Some rows "
                "are fitted perfectly; the other estimates are those of the limit."
            )
        return notes
