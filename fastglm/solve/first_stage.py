"""The strength of instruments: F statistics from the first stage's coefficients."""

import math
from dataclasses import dataclass

import numpy as np

from fastglm.solve.cholesky import factorise

# Staiger and Stock's (1997) rule of thumb for the first stage's F.
WEAK = 10
# A residual this small beside what the instruments explain, in squares, is rounding.
_PERFECT_FIT = 1e-14
_MOST_NAMED = 10


@dataclass(frozen=True)
class FirstStage:
    """For each endogenous column, the Wald F of its `instruments`, over `df`.

    `conditional` is Sanderson and Windmeijer's (2016) F, of what the other endogenous
    columns leave of this one. With one column it is the `statistic`.
    """

    columns: tuple[str, ...]
    statistic: tuple[float, ...]
    conditional: tuple[float, ...]
    instruments: int
    df: float

    @property
    def warnings(self) -> tuple[str, ...]:
        """A warning, if the instruments are weak for some column."""
        weak = [
            f"{name} ({least:.3g})"
            for name, least in zip(
                self.columns, np.fmin(self.statistic, self.conditional)
            )
            if least < WEAK
        ]
        if not weak:
            return ()
        if len(weak) > _MOST_NAMED:
            weak[_MOST_NAMED:] = ["and more"]
        which = "F, or conditional F," if len(self.columns) > 1 else "F"
        note = (
            f"Weak instruments: the first stage's {which} is below {WEAK} for "
            f"{', '.join(weak)}. The estimates may be biased toward least squares, and "
            "their intervals too narrow."
        )
        return (note,)


def first_stage(
    columns: list[str],
    coefficients: np.ndarray,
    residuals: np.ndarray,
    covariance: np.ndarray,
    df: float,
) -> FirstStage:
    """The tests of `coefficients`, which has a row for each endogenous column.

    They belong to instruments that are orthonormal, and orthogonal to the exogenous
    columns. A row of `residuals` holds the coordinates of what is left. `covariance` is
    that of the coefficients, row after row or, where errors are classical, of the
    residuals alone.
    """
    count, instruments = coefficients.shape

    def wald(mix: np.ndarray) -> float:
        b, left = mix @ coefficients, mix @ residuals
        if left @ left <= _PERFECT_FIT * (b @ b):
            return math.inf
        if len(covariance) == count:
            return float(b @ b / (mix @ covariance @ mix))
        blocks = covariance.reshape(count, instruments, count, instruments)
        factor = factorise(np.einsum("aibj,a,b->ij", blocks, mix, mix))
        # Fewer clusters than instruments leave a covariance that cannot test them all.
        return float(b @ factor.solve(b)) if factor.kept.all() else math.nan

    # Row j of the inverse, scaled, is column j less its two-stage fit on the others.
    triangle = np.linalg.inv(np.linalg.qr(coefficients.T, mode="r"))
    inverse = triangle @ triangle.T
    remainders = inverse / inverse.diagonal()[:, None]
    return FirstStage(
        tuple(columns),
        tuple(wald(mix) / instruments for mix in np.eye(count)),
        tuple(wald(mix) / (instruments - count + 1) for mix in remainders),
        instruments,
        float(df),
    )
