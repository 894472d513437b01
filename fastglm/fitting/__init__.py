"""The steps of a fit, from a formula and data to a model."""

from fastglm.fitting.fit import fit
from fastglm.fitting.implied import implied_model

__all__ = ["fit", "implied_model"]
