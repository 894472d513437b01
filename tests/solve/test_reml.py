"""The REML criterion and its optimiser, against the marginal likelihood written out in full."""

import numpy as np
import pytest
from scipy import optimize, sparse

from fastglm.solve.reml import Criterion, DenseWorkingModel, Smoothing

# Two unpenalised columns. The first two penalties overlap, as those of a tensor product do.
PENALTIES = np.array(
    [
        [0, 0, 1, 4, 9, 0, 0, 0, 0, 0],
        [0, 0, 0, 2, 1, 3, 0, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 1, 1, 1, 1.0],
    ]
)


def regression(seed, rows=60):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 10))
    return x, x @ rng.normal(size=10) + rng.normal(size=rows)


def working_model(x, y, at=None):
    at = np.zeros(x.shape[1]) if at is None else at
    residuals = y - x @ at
    return DenseWorkingModel(at, -x.T @ residuals, x.T @ x, residuals @ residuals)


def marginal(logs, x, y, dispersion):
    """Minus twice the restricted log-likelihood, from the covariance of the rows."""
    fixed, random = x[:, :2], x[:, 2:]
    covariance = np.eye(len(y)) + random / (np.exp(logs) @ PENALTIES)[2:] @ random.T
    precision = np.linalg.inv(covariance)
    information = fixed.T @ precision @ fixed
    residuals = y - fixed @ np.linalg.solve(information, fixed.T @ precision @ y)
    squares = residuals @ precision @ residuals
    misfit = squares / dispersion if dispersion else (len(y) - 2) * np.log(squares)
    return misfit + np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1]


@pytest.mark.parametrize("dispersion", [None, 1.7])
def test_criterion_and_derivatives_are_those_of_the_marginal_likelihood(dispersion):
    x, y = regression(0)
    model = working_model(x, y, at=np.linspace(-1, 1, 10))
    criterion = Criterion(model, sparse.csr_array(PENALTIES), len(y), dispersion)
    logs = np.array([0.5, 2.0, 3.0])
    trial = criterion.at(logs)
    assert trial.value == pytest.approx(marginal(logs, x, y, dispersion))
    gradient, hessian, _ = criterion.derivatives(trial)
    for at, step in enumerate(1e-5 * np.eye(3)):
        up, down = criterion.at(logs + step), criterion.at(logs - step)
        assert gradient[at] == pytest.approx((up.value - down.value) / 2e-5, rel=1e-5)
        change = criterion.derivatives(up)[0] - criterion.derivatives(down)[0]
        assert hessian[at] == pytest.approx(change / 2e-5, rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("dispersion", [None, 1.0])
@pytest.mark.parametrize("seed", range(4))
def test_update_finds_the_optimum(seed, dispersion):
    x, y = regression(seed)
    smoothing = Smoothing(sparse.csr_array(PENALTIES), len(y), dispersion)
    fit = smoothing.update(working_model(x, y))
    best = optimize.minimize(marginal, np.zeros(3), (x, y, dispersion))
    assert marginal(np.log(smoothing.parameters), x, y, dispersion) <= best.fun + 1e-7
    ridge = np.linalg.solve(x.T @ x + np.diag(smoothing.diagonal), x.T @ y)
    assert fit.b == pytest.approx(ridge)


def one_way(spread):
    """Eight groups of five, whose means have exactly this standard deviation."""
    rng = np.random.default_rng(1)
    noise, means = rng.normal(size=(8, 5)), rng.normal(size=8)
    noise -= noise.mean(axis=1, keepdims=True)
    y = (noise + spread * (means / means.std(ddof=1))[:, None]).ravel()
    x = np.c_[np.ones(40), np.repeat(np.eye(8), 5, axis=0)]
    return working_model(x, y), (noise**2).sum() / 32


def test_balanced_groups_give_the_analysis_of_variance_and_may_end_at_zero():
    smoothing = Smoothing(sparse.csr_array([[0.0] + [1] * 8]), 40, None)
    for spread in (2.0, 0.1, 0.6):  # into the boundary, and out of it again
        model, within = one_way(spread)
        fit = smoothing.update(model)
        between = max(spread**2 - within / 5, 0)
        assert smoothing.at_boundary[0] == (between == 0)
        assert 1 / smoothing.parameters[0] == pytest.approx(
            between / within, 1e-4, 1e-8
        )
        assert (np.abs(fit.b[1:]).max() < 1e-8) == (between == 0)


def test_the_scale_of_a_penalty_changes_only_its_parameter():
    x, y = regression(5)
    plain, scaled = (
        Smoothing(sparse.csr_array(PENALTIES * units), len(y), None)
        for units in (1, np.array([[1e12], [1e-9], [1]]))
    )
    first, second = (s.update(working_model(x, y)).b for s in (plain, scaled))
    assert first == pytest.approx(second, rel=1e-6)


def test_working_models_that_alternate_are_damped():
    smoothing, logs = Smoothing(sparse.csr_array([[0.0] + [1] * 8]), 40, None), []
    for step in range(60):
        smoothing.update(one_way(1 + step % 2)[0])
        logs.append(np.log(smoothing.parameters[0]))
    assert abs(logs[3] - logs[2]) > 1
    assert abs(logs[-1] - logs[-2]) < 1e-6
