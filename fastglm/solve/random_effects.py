"""What a fit knows of its random effects, beside their estimates."""

from dataclasses import dataclass, replace

import numpy as np

from fastglm.design.matrix import Design
from fastglm.kernels.bordered import Border, block_product
from fastglm.solve.bordered import EliminatedLevels


@dataclass(frozen=True, eq=False)
class RandomPosterior:
    """The variances of `Design.random`, and the posterior of each level's effect.

    Attributes
    ----------
    variances
        One for each effect.
    std_errors, credibility
        For each effect, one for each level.
    conditional
        The covariance of each level's effects of the eliminated factor, were all other
        parameters known.
    regressions
        How far those effects fall as each other parameter rises. Its columns are those of
        the model's covariance `V`. With these as `M⁻¹` and `C`, a function with the
        gradients `x` and `z` has the variance `(x - C'z)' V (x - C'z) + z'M⁻¹z`.
    """

    variances: np.ndarray
    std_errors: tuple[np.ndarray, ...]
    credibility: tuple[np.ndarray, ...]
    conditional: np.ndarray
    regressions: Border

    def scaled(self, dispersion: float) -> "RandomPosterior":
        """The same at this dispersion, from that at a dispersion of 1."""
        return replace(
            self,
            variances=self.variances * dispersion,
            std_errors=tuple(own * dispersion**0.5 for own in self.std_errors),
            conditional=self.conditional * dispersion,
        )

    def variance_of(
        self, others: np.ndarray, levels: np.ndarray, covariance: np.ndarray
    ) -> np.ndarray:
        """The variances of functions, with their gradients `x` and `z` on the last axis."""
        out = np.empty(others.shape[:-1])
        for at in np.ndindex(out.shape):
            z = levels[at].reshape(len(self.conditional), -1)
            x = others[at] - self.regressions.transposed(z)
            out[at] = (
                x @ covariance @ x + (z * block_product(self.conditional, z)).sum()
            )
        return out


def random_posterior(
    design: Design,
    positions: np.ndarray,
    elimination: EliminatedLevels,
    inverse: np.ndarray,
    precisions: np.ndarray,
) -> tuple[RandomPosterior, np.ndarray]:
    """The posterior at a dispersion of 1, and the diagonal of `(H + S)⁻¹`.

    `positions` has each column's place among the free parameters, and `inverse` is the
    covariance of those that are not eliminated. `precisions` has each effect's smoothing
    parameter, which is infinite where its variance is zero. A level's credibility is
    Bühlmann's: its information over the sum of that and the precision.
    """
    hessian, conditional = elimination.hessian, elimination.inverse
    regressions = hessian.border.mixed(conditional)
    by_level = conditional.diagonal().T + regressions.quadratic_forms(inverse)
    diagonal = hessian.joined(inverse.diagonal(), by_level)
    information, errors, credibility = hessian.diagonal(), [], []
    for effect, precision in zip(design.random, precisions, strict=True):
        own = positions[effect.span]
        errors.append(np.sqrt(diagonal[own]) * np.isfinite(precision))
        credibility.append(information[own] / (information[own] + precision))
    posterior = RandomPosterior(
        1 / precisions, tuple(errors), tuple(credibility), conditional, regressions
    )
    return posterior, diagonal
