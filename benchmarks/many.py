"""Jobs of many models, each beside glum in a loop that loads the rows once."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import objective, tables
from benchmarks.contender import Clock
from benchmarks.peers import glum_inputs, glum_model
from data_gen import Workload
from data_gen.workloads import Variables

NUMBERS = ("age", "car_age", "bonus", "power", "density")
FACTORS = ("fuel", "brand", "region")
SEGMENT = "agency"


def _linear(motor: Workload, *more: str) -> Workload:
    """The model of `motor` on five numbers, three factors and any more."""
    return replace(motor, variables=Variables("claims", NUMBERS, (*FACTORS, *more)))


def drop1(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    workload = _linear(workload, SEGMENT)
    with clock:
        table = workload.fit(str(lake)).drop1(str(lake))
    return {"objective": table.deviance.tolist()}


def glum_drop1(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    workload, fits = _linear(workload, SEGMENT), []
    with clock:
        x, y, _, offset = glum_inputs(workload, lake)
        for dropped in [[], *([name] for name in x.columns)]:
            own = x.drop(columns=dropped)
            fits.append((glum_model(workload, {}).fit(own, y, offset=offset), dropped))
    means = (fit.predict(x.drop(columns=lost), offset=offset) for fit, lost in fits)
    return {"objective": [objective.deviance(workload, y, mu) for mu in means]}


def segments(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    import fastglm

    workload = _linear(workload)
    with clock:
        models = fastglm.fit_many(
            workload.formula, str(lake), by=SEGMENT, family=workload.family
        )
    deviance = sum(model.deviance for model in models.values())
    return {"objective": [deviance], "reads": models.reads}


def glum_segments(workload: Workload, lake: Path, clock: Clock) -> dict[str, Any]:
    workload, fits = _linear(workload), []
    with clock:
        table = tables.read(workload, lake, [*workload.columns, SEGMENT])
        for _, rows in table.to_pandas().groupby(SEGMENT):
            x = rows[workload.numbers + workload.factors]
            y = rows[workload.responses[0]].to_numpy(float)
            offset = np.log(rows["exposure"].to_numpy())
            fits.append(
                (glum_model(workload, {}).fit(x, y, offset=offset), x, y, offset)
            )
    deviance = sum(
        objective.deviance(workload, y, model.predict(x, offset=offset))
        for model, x, y, offset in fits
    )
    return {"objective": [deviance]}
