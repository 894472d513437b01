"""Exact generalised linear models on data too big for memory."""

import importlib
from typing import TYPE_CHECKING, Any

from fastglm.errors import (
    ConvergenceError,
    DataError,
    Error,
    FitWarning,
    FormulaError,
    TransientError,
)
from fastglm.version import VERSION

if TYPE_CHECKING:
    from fastglm import expfam, families
    from fastglm.engine.store.datasets import Dataset, dataset
    from fastglm.fitting.fit import fit
    from fastglm.fitting.many import fit_many
    from fastglm.fitting.path import fit_path
    from fastglm.model import Model, Models, load
    from fastglm.model.checking.description import describe
    from fastglm.model.comparison import compare
    from fastglm.model.path import Path
    from fastglm.solve.penalties import ElasticNet, GroupLasso, Lasso, Ridge

__version__ = VERSION

__all__ = [
    "ConvergenceError",
    "DataError",
    "Dataset",
    "ElasticNet",
    "Error",
    "FitWarning",
    "FormulaError",
    "GroupLasso",
    "Lasso",
    "Model",
    "Models",
    "Path",
    "Ridge",
    "TransientError",
    "compare",
    "dataset",
    "describe",
    "expfam",
    "families",
    "fit",
    "fit_many",
    "fit_path",
    "load",
]

# The heavy names are imported on first use, so that the command line starts at once.
_HOMES = {
    "engine.store.datasets": ("Dataset", "dataset"),
    "fitting": ("fit",),
    "fitting.many": ("fit_many",),
    "fitting.path": ("fit_path",),
    "model": ("Model", "Models", "load"),
    "model.checking.description": ("describe",),
    "model.comparison": ("compare",),
    "model.path": ("Path",),
    "solve.penalties": ("ElasticNet", "GroupLasso", "Lasso", "Ridge"),
}


def __getattr__(name: str) -> Any:
    if name in ("estimators", "expfam", "families"):
        return importlib.import_module(f"fastglm.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"fastglm.{home}"), name)
    raise AttributeError(f"module 'fastglm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
