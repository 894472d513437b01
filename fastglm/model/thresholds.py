"""An ordinal model's thresholds, which it holds as an intercept and distances."""

from itertools import pairwise

import numpy as np
import pandas as pd

from fastglm.model.delta import delta_errors
from fastglm.model.state import State
from fastglm.model.tables import wald_table


def table(state: State) -> pd.DataFrame:
    """See `Model.thresholds`. For other families it is empty."""
    if not state.family.is_ordinal:
        return wald_table(state, np.zeros(0), np.zeros(0), 0.95, pd.Index([]))
    estimates = np.append(0.0, state.predictor.auxiliary) - state.estimates[0]
    gradient = np.zeros((len(estimates), len(estimates), state.design.width))
    gradient[:, :, 0] = np.eye(len(estimates))
    gradient[:, 0, 0] = -1
    errors = np.where(np.isfinite(estimates), delta_errors(state, gradient), np.nan)
    names = state.design.factors[-1].names
    index = pd.Index([f"{below}|{above}" for below, above in pairwise(names)])
    return wald_table(state, estimates, errors, 0.95, index)
