"""An instrumented model fitted again, since it keeps nothing of its instruments' columns."""

from dataclasses import replace
from typing import Any

from fastglm.design.instruments import with_instruments
from fastglm.design.layout import Inputs
from fastglm.engine import Engine
from fastglm.fitting.assembly import Assembly
from fastglm.fitting.checkpoint import Checkpoint
from fastglm.fitting.driver import solve
from fastglm.fitting.opening import open_frame
from fastglm.fitting.options import fit_options
from fastglm.fitting.problem import Problem
from fastglm.model.state import State


def with_both_stages(
    state: State, inputs: Inputs, data: Any, kind: str, memory: int | str | None
) -> State:
    """The model's fit to `data`, with the clusters of `inputs` and this kind of covariance."""
    options = replace(
        fit_options("y ~ 1", data),  # the defaults
        inputs=replace(inputs, formula=with_instruments(inputs.formula)),
        largest=any(
            f.reference and f.variable.ref is None for f in state.design.factors
        ),
    )
    with Engine(memory) as engine:
        frame = open_frame(options, data, engine, kind == "classical")
        assembly = Assembly(frame, Checkpoint(None, frame, options), (), {})
        result = assembly.run(solve(Problem(frame, frame.family, options.rule)))
        (model,) = assembly.models([result], [None], kind)
    return model.state
