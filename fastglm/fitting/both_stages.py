"""An instrumented model fitted again, since it keeps nothing of its instruments' columns."""

from dataclasses import replace
from typing import Any

from fastglm.design.instruments import with_instruments
from fastglm.design.layout import Inputs
from fastglm.engine import Engine
from fastglm.fitting.fit import fit_state
from fastglm.fitting.options import fit_options
from fastglm.model.state import State


def with_both_stages(
    state: State, inputs: Inputs, data: Any, kind: str, memory: int | str | None
) -> State:
    """The model's fit to `data`, with the clusters of `inputs` and this kind of covariance."""
    factors = state.design.factors
    options = replace(
        fit_options("y ~ 1", data, cov=kind),  # the defaults
        inputs=replace(inputs, formula=with_instruments(inputs.formula)),
        largest=any(f.reference and f.variable.ref is None for f in factors),
    )
    with Engine(memory) as engine:
        return fit_state(options, data, engine)
