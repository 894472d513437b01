"""A model's random effects as tables, and their share in the variance of a prediction."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fastglm.design.basis import slot_values
from fastglm.design.matrix import Design
from fastglm.design.rows import Rows
from fastglm.kernels.block import Block, product
from fastglm.model.state import State
from fastglm.passes.bordered import eliminated_entries, without_eliminated
from fastglm.solve.random_effects import RandomPosterior
from fastglm.solve.roots import signed_root

# The rows of the covariance's root that multiply a block together, to bound memory.
_AT_ONCE = 16
# With fewer 0/1 outcomes than this in a typical level, a variance is notably too small.
FEW_TRIALS = 20


def variances(state: State) -> pd.Series:
    """See `Model.variances`."""
    names = [effect.name for effect in state.design.formula.random]
    values = state.random.variances if state.random else ()
    return pd.Series(values, pd.Index(names, dtype=str), float, "variance")


def overview(state: State) -> pd.DataFrame:
    """For each random effect, its levels, its variance and their mean credibility."""
    credibility, variance = (
        state.random.credibility if state.random else (),
        variances(state),
    )
    return pd.DataFrame(
        {
            "levels": [len(own) for own in credibility],
            "variance": variance,
            "std_dev": np.sqrt(variance),
            "mean_credibility": [own.mean() for own in credibility],
        }
    )


def bias_notes(state: State) -> list[str]:
    """A note for the summary if 0/1 responses are few in the levels of some group."""
    design, family = state.design, state.family
    few = [
        group.name
        for group, at in design.layout.group_rows.items()
        if np.median(design.factors[at].exposure) < FEW_TRIALS
    ]
    if not (few and family.counts_trials and family.link != "log"):
        return []
    note = (
        f"Note: most levels of {', '.join(few)} have under {FEW_TRIALS} outcomes. Variances "
        "from a working linear model are then too small, and coefficients too near zero."
    )
    return [note]


def by_level(state: State) -> dict[str, pd.DataFrame]:
    """See `Model.random_effects`."""
    design, posterior, tables = state.design, state.random, {}
    for at, (effect, own) in enumerate(zip(design.formula.random, design.random)):
        assert posterior is not None
        factor = design.factors[own.factors[0]]
        joint, whole = len(effect.group.parts) > 1, (factor.rows % 1 == 0).all()
        labels = factor.names if joint else factor.labels.to_numpy(zero_copy_only=False)
        tables[effect.name] = pd.DataFrame(
            {
                "estimate": state.plain[0, own.span],
                "std_error": posterior.std_errors[at],
                "rows": factor.rows.astype(int) if whole else factor.rows,
                "exposure": factor.exposure,
                "credibility": posterior.credibility[at],
            },
            pd.Index(labels, name=effect.group.name),
        )
    return tables


@dataclass(frozen=True, eq=False)
class PredictorVariance:
    """The posterior variance of rows' predictors, by the formula in `RandomPosterior`.

    `V` is the sum of `r r'` over the rows `r` of `root`. `by_column` is the same, in the
    columns of a block without the eliminated factor.
    """

    design: Design
    posterior: RandomPosterior
    root: np.ndarray
    by_column: np.ndarray

    @classmethod
    def of(cls, state: State) -> "PredictorVariance":
        """The function for a model with random effects."""
        assert state.random is not None and state.covariance is not None
        width, indices = state.design.eliminated[0].start, state.covariance.indices
        root, _ = signed_root(state.covariance.matrix)
        by_column = np.zeros((len(root), width))
        by_column[:, indices[indices < width]] = root[:, indices < width]
        return cls(state.design, state.random, root, by_column)

    def __call__(self, rows: Rows, block: Block) -> np.ndarray:
        """The variances, given the rows' block in working columns."""
        design, posterior = self.design, self.posterior
        levels, values = eliminated_entries(design, block)
        others, variance = without_eliminated(design, block), np.zeros(len(rows))
        regressions = posterior.regressions.of_rows(levels, values)
        for at in range(0, len(self.root), _AT_ONCE):
            parts = product(others, self.by_column[at : at + _AT_ONCE])
            parts -= regressions.times_each(self.root[at : at + _AT_ONCE])
            variance += np.einsum("in,in->n", parts, parts)
        conditional = posterior.conditional[..., levels]
        variance += np.einsum("in,ijn,jn->n", values, conditional, values)
        # A new level is zero in the block, and has all the variance of its prior.
        with_new = design.block(rows)
        for effect, prior in zip(design.random, posterior.variances):
            known, every = (slot_values(b, effect.start)[1] for b in (block, with_new))
            variance += prior * (every - known) ** 2
        return variance
