"""Exact generalised linear models on data too big for memory."""

from fastglm.errors import (
    ConvergenceError,
    DataError,
    Error,
    FitWarning,
    FormulaError,
    TransientError,
)

__all__ = [
    "ConvergenceError",
    "DataError",
    "Error",
    "FitWarning",
    "FormulaError",
    "TransientError",
]
