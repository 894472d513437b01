"""The exceptions and warnings that users can catch."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class Error(Exception):
    """The base of every error that fastglm raises on purpose."""


class FormulaError(Error):
    """A formula or an expression is not valid, or does not suit the data."""


class ArgumentError(FormulaError, ValueError, TypeError):
    """An argument that describes the model is unknown, or has an impossible value."""


class DataError(Error):
    """The data cannot be read, or holds a value that the model cannot take."""


class ConvergenceError(Error):
    """The fit did not reach the optimum."""


class TransientError(Error):
    """Storage or the cluster failed, so that a retry may work."""


class MissingExtraError(Error, ImportError):
    """A feature needs an optional package that is not installed."""


class FitWarning(UserWarning):
    """The base of every warning that fastglm gives."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known word, or ""."""
    spellings = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def choose(argument: str, value: object, choices: Sequence[str]) -> str:
    """The value of an argument that must be one of some words."""
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ArgumentError(
            f"{argument} is {listed} or {choices[-1]!r}, and not {value!r}."
        )
    return value


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module.partition('.')[0]}, which comes with fastglm's "
            f"{extra!r} extra. In fastglm's folder, run: pip install '.[{extra}]'"
        ) from error
