"""Files of earlier formats, brought up to the present one a version at a time."""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 2


def _from_first(fields: dict[str, Any]) -> None:
    """Format 1 had no fitted ranges, but a spline's outer knots are its own.

    Nor had it `null_space`, `free_terms` or `cells`, which keep their defaults.
    """
    formula, predictor = fields["formula"], fields["predictor"]
    variables = [*formula["response"], *formula["variables"], *formula["offsets"]]
    for variable in filter(
        None, [*variables, fields["weights"], fields["freq_weights"]]
    ):
        key = "column" if "column" in variable else "expression"
        variable["expr"] = {key: variable.pop(key)}
        if variable.get("transform") in ("bs", "cr"):
            curve = fields["curves"][variable["name"]]
            low = curve["starts"][0]
            curve["fitted_range"] = [low, low + curve["unit"]]
    predictor["basis"] = {
        key: predictor.pop(key) for key in ("centre", "targets", "mixes")
    }
    fields["history"]["fingerprint"] = int(fields["history"]["fingerprint"])


# For each earlier version, what changes its fields into those of the next.
_STEPS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_first}


def migrate(fields: dict[str, Any], version: int) -> None:
    """Change the fields of a file of this version into those of `FORMAT_VERSION`."""
    for earlier in range(version, FORMAT_VERSION):
        _STEPS[earlier](fields)
