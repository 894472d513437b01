"""Exact generalised linear models on data too big for memory."""

from fastglm.errors import (
    ConvergenceError,
    DataError,
    Error,
    FitWarning,
    FormulaError,
    TransientError,
)
from fastglm.version import VERSION

__version__ = VERSION

__all__ = [
    "ConvergenceError",
    "DataError",
    "Error",
    "FitWarning",
    "FormulaError",
    "TransientError",
]
