import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastglm


@pytest.mark.parametrize("response", ["event", "share", "cbind(won, lost)"])
def test_binomial_counts_that_are_not_whole_are_rounded_as_in_r(response):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.uniform(0.2, 6, (80, 4)), columns=["x", "w", "won", "lost"])
    rows = rows.assign(event=rng.integers(2, size=80), share=rng.uniform(size=80))
    model = fastglm.fit(f"{response} ~ x", rows, family="binomial", weights="w")
    if response in rows:
        successes, trials, repeats = rows[response] * rows.w, rows.w, 1
    else:
        successes, trials, repeats = rows.won, rows.won + rows.lost, rows.w
    each = stats.binom.logpmf(successes.round(), trials.round(), model.predict(rows))
    assert model.loglik == pytest.approx((repeats * each).sum(), rel=1e-9)
