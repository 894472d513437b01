"""Seeded data built to mislead a pilot, and verdicts that share no code with fastglm.

`python -m tests.fitting.adversary 0 2000` tries those seeds on every route.
"""

import sys
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special

import fastglm
from fastglm.fitting import problem
from tests.fitting.reference import fit, pilot_of

ROWS, PILOT_ROWS, ALPHA = 3000, 250, 0.01
FAMILIES = [
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("poisson", "log"),
    ("gamma", "log"),
    ("gaussian", "identity"),
]
ROUTES = ["plain", "absorbed", "ridge", "wide", "path"]


class Case(NamedTuple):
    """The model's columns are `clean @ mixing`, where `clean` is well conditioned."""

    data: pd.DataFrame
    names: list[str]
    clean: np.ndarray
    mixing: np.ndarray
    family: str
    link: str


def _few_rows(rng):
    return np.isin(np.arange(ROWS), rng.choice(ROWS, rng.integers(1, 6)))


def _column(rng, clean):
    """A clean column, and the multiples of earlier ones that its model column adds."""
    multiples, kind = np.zeros(len(clean)), rng.integers(9)
    parent = rng.integers(len(clean))
    size = clean[parent].std() or 1.0
    if kind == 0:
        return rng.lognormal(0, rng.uniform(1, 3), ROWS), multiples
    if kind == 1:
        return rng.standard_t(rng.uniform(1, 3), ROWS), multiples
    if kind == 2:
        multiples[0] = 10 ** rng.uniform(0, 6)
        return rng.normal(size=ROWS), multiples
    if kind == 3:
        return 1.0 * _few_rows(rng), multiples
    if kind == 4:
        some = rng.random(ROWS) < 10 ** rng.uniform(-2.7, -1)
        return some * rng.lognormal(0, rng.uniform(0, 2), ROWS), multiples
    multiples[parent] = rng.choice([1, 1.2, -3])
    noise = size * 10 ** rng.uniform(-6, -2) * rng.normal(size=ROWS)
    planted = size * _few_rows(rng) * rng.uniform(0.5, 2, ROWS)
    return [0 * noise, noise, planted, noise + planted][kind - 5], multiples


def make_case(seed):
    """An intercept, a factor `g` with a rare level, and two to five hard columns."""
    rng = np.random.default_rng(seed)
    family, link = FAMILIES[seed % len(FAMILIES)]
    g = np.where(_few_rows(rng), rng.choice([-1, 9]), rng.integers(4, size=ROWS))
    levels = np.unique(g)[1:]
    clean = [np.ones(ROWS), *(1.0 * (g == level) for level in levels)]
    names = ["Intercept", *(f"C(g)[T.{level}]" for level in levels)]
    eta = rng.uniform(-3, 0.5) + 0.2 * (g % 4)
    data = pd.DataFrame({"g": g, "h": rng.integers(5, size=ROWS)})
    mixing, forced = np.eye(len(clean) + rng.integers(2, 6)), np.zeros(ROWS, bool)
    for at in range(len(clean), len(mixing)):
        own, multiples = _column(rng, clean)
        mixing[:at, at] = multiples
        clean.append(own)
        names.append(f"x{at}")
        data[names[-1]] = np.column_stack(clean) @ mixing[: at + 1, at]
        if own.any():
            typical = np.median(np.abs(own[own != 0]))
            eta += np.clip(rng.normal(0, 0.3) * own / typical, -6, 3)
        far = np.abs(own) > 0.1 * np.abs(own).max()
        if rng.random() < 0.5 and (own != 0).mean() < 0.2:
            forced |= own != 0
        elif rng.random() < 0.3 and far.mean() < 0.01:
            forced |= far
    if family == "binomial":
        y = (rng.random(ROWS) < special.expit(eta)) * ~forced
    elif family == "poisson":
        y = rng.poisson(np.exp(eta)) * ~forced
    else:
        y = rng.gamma(2, np.exp(eta) / 2) if family == "gamma" else rng.normal(eta)
    return Case(
        data.assign(y=1.0 * y), names, np.column_stack(clean), mixing, family, link
    )


def _terms(case, y, eta):
    """Each row's loss, gradient, observed and expected curvature."""
    if case.link == "probit":
        z = (2 * y - 1) * eta
        ratio = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
        other = np.sqrt(2 / np.pi) / special.erfcx(z / np.sqrt(2))
        return (
            -special.log_ndtr(z),
            (1 - 2 * y) * ratio,
            ratio * (ratio + z),
            ratio * other,
        )
    if case.link == "logit":
        z, weight = (2 * y - 1) * eta, special.expit(eta) * special.expit(-eta)
        return -special.log_expit(z), (1 - 2 * y) * special.expit(-z), weight, weight
    if case.family == "poisson":
        return np.exp(eta) - y * eta, np.exp(eta) - y, np.exp(eta), np.exp(eta)
    if case.family == "gamma":
        ratio = y * np.exp(-eta)
        return ratio + eta, 1 - ratio, ratio, 1 + 0 * y
    return (y - eta) ** 2 / 2, eta - y, 1 + 0 * y, 1 + 0 * y


def _inverse_root(x, weights, ridge):
    """`R` with `R R' = (X'WX + diag(ridge))⁻¹`, by QR."""
    stacked = np.r_[x * np.sqrt(weights)[:, None], np.diag(np.sqrt(ridge))]
    return np.linalg.inv(np.linalg.qr(stacked, "r"))


def dense_newton(case, x, y, ridge):
    """The optimum and a root of its covariance, or None if the search does not settle."""
    b = np.zeros(x.shape[1])

    def value(b):
        return _terms(case, y, x @ b)[0].sum() + ridge @ b**2 / 2

    with np.errstate(all="ignore"):
        for _ in range(300):
            _, gradient, observed, expected = _terms(case, y, x @ b)
            try:
                root = _inverse_root(x, observed, ridge)
            except np.linalg.LinAlgError:
                return None
            step = -root @ (root.T @ (x.T @ gradient + ridge * b))
            if (np.abs(x @ step) < 1e-9 * (1 + np.abs(x @ b))).all():
                scale = 1.0
                if case.family in ("gamma", "gaussian"):
                    scale = gradient @ gradient / (len(y) - len(b))
                return b + step, _inverse_root(x, expected, ridge) * np.sqrt(scale)
            now = value(b)
            while not value(b + step) <= now + 1e-13 * abs(now):
                step = np.nan_to_num(step) / 2
            b += step
    return None


def perfectly_fitted(case, x, y):
    """By a linear programme, the rows that some direction of recession moves."""
    if case.family not in ("binomial", "poisson"):
        return np.zeros(len(y), bool)
    side = 2 * y - 1 if case.family == "binomial" else -1.0 * (y == 0)
    free, width = side != 0, x.shape[1]
    count = int(free.sum())
    found = optimize.linprog(
        np.r_[np.zeros(width), -np.ones(count)],
        sparse.hstack([-side[free, None] * x[free], sparse.eye_array(count)]),
        np.zeros(count),
        sparse.hstack([x[~free], sparse.csr_array((len(y) - count, count))]),
        np.zeros(len(y) - count),
        [(None, None)] * width + [(0, 1)] * count,
    )
    if found.x is None:
        return None
    gone = np.zeros(len(y), bool)
    gone[free] = found.x[width:] > 0.5
    return gone


def _independent(x):
    """The columns that earlier ones do not reproduce, and the null space as rows."""
    lengths = np.linalg.norm(x, axis=0)
    unit, kept, null = x / np.where(lengths, lengths, 1), [], []
    for at in range(x.shape[1]):
        multiples = np.linalg.lstsq(unit[:, kept], unit[:, at])[0]
        if np.linalg.norm(unit[:, at] - unit[:, kept] @ multiples) > 1e-10:
            kept.append(at)
        else:
            null.append(np.eye(x.shape[1])[at])
            null[-1][kept] = -multiples * (np.abs(multiples) > 1e-9)
    null = np.array(null).reshape(-1, x.shape[1]) / np.where(lengths, lengths, 1)
    return kept, null


class Verdict(NamedTuple):
    aliased: list[str]
    separated: list[str]
    coef: pd.Series
    errors: pd.Series


def verdicts(case):
    """What each route should give; nothing where plain numerics cannot tell."""
    y, names = case.data.y.to_numpy(), np.array(case.names)
    kept, null = _independent(case.clean)
    # An aliased clean column is a mix of the others, also in later columns that draw on it.
    fold = np.eye(len(names))
    for at, direction in zip(np.setdiff1d(range(len(names)), kept), null):
        fold[:, at] -= direction / direction[at]
    clean, mixing = case.clean[:, kept], (fold @ case.mixing)[np.ix_(kept, kept)]
    x = case.data.reindex(columns=names[kept], fill_value=0).to_numpy()
    left = np.abs(np.linalg.qr(clean, "r").diagonal())
    if (left < 2e-7 * np.sqrt(ROWS) * x.std(axis=0)).any():
        return {}  # either verdict on aliasing is allowed
    back = np.linalg.inv(mixing)
    if (
        gone := perfectly_fitted(case, clean / np.abs(clean).mean(axis=0), y)
    ) is None or gone.all():
        return {}
    staying, still = _independent(clean[~gone])
    shares = np.abs(still @ back.T) > 1e-9 * np.abs(still) @ np.abs(back.T)
    undecided = shares.any(axis=0)
    aliased, finite, out = np.delete(names, kept).tolist(), names[kept][~undecided], {}
    for routes, levels in ((ROUTES[:2], 0), (ROUTES[2:], 5)):
        ridge = np.r_[np.zeros(len(staying)), np.full(levels, ALPHA * ROWS)]
        x = np.c_[clean[:, staying], np.eye(5)[case.data.h, :levels]]
        if found := dense_newton(case, x[~gone], y[~gone], ridge):
            b, root = (
                back[~undecided][:, staying] @ part[: len(staying)] for part in found
            )
            coef, errors = (
                pd.Series(b, finite),
                pd.Series(np.linalg.norm(root, axis=1), finite),
            )
            truth = Verdict(aliased, names[kept][undecided].tolist(), coef, errors)
            out |= dict.fromkeys(routes, truth)
    return out


def fitted(case, route):
    """fastglm's model on one route, with a pilot of a twelfth of the rows."""
    numbers = [name for name in case.names if name.startswith("x")]
    options = {"family": case.family, "link": case.link}
    terms, free = " + ".join(numbers), ["C(g)", *numbers]
    with pilot_of(PILOT_ROWS), ExitStack() as stack:
        if route == "plain":
            return fit(f"y ~ C(g) + {terms}", case.data, **options)
        if route == "absorbed":
            return fit(f"y ~ {terms} | g", case.data, **options)
        formula = f"y ~ C(g) + {terms} + C(h)"
        if route == "path":
            options |= {
                "l1_ratio": 0,
                "alphas": [1.0, ALPHA],
                "folds": None,
                "free": free,
            }
            return fit(formula, case.data, call=fastglm.fit_path, **options).models[1]
        if route == "wide":
            stack.enter_context(mock.patch.object(problem, "MOST_NARROW", 0))
        return fit(
            formula, case.data, penalty=fastglm.Ridge(ALPHA, free=free), **options
        )


def check(case, route, truth):
    """The route gives the verdict's names, and its numbers within the promised bounds."""
    model = fitted(case, route)
    named = [name for name in truth.coef.index if name in model.coef.index]
    separated = [name for name in truth.separated if name in model.coef.index]
    assert model.aliased == truth.aliased, (model.aliased, truth.aliased)
    assert model.separated == separated, (model.separated, separated)
    gaps = (model.coef[named] - truth.coef[named]) / truth.errors[named]
    assert (gaps.abs() < 1e-4).all(), gaps.abs().max()
    if route in ("plain", "absorbed"):
        ratios = model.std_errors[named] / truth.errors[named]
        assert ((ratios - 1).abs() < 1e-4).all(), (ratios - 1).abs().max()
    return model


def main(first, last):
    tried, faults, passes = 0, 0, []
    for seed in range(first, last):
        case = make_case(seed)
        truths = verdicts(case)
        for route in ROUTES:
            if truth := truths.get(route):
                tried += 1
                try:
                    model = check(case, route, truth)
                except Exception as error:
                    faults += 1
                    print(
                        seed,
                        route,
                        case.family,
                        case.link,
                        repr(error)[:150],
                        flush=True,
                    )
                else:
                    if route == "plain" and not truth.separated:
                        passes.append((model.passes, seed))
    print(f"{tried} fits, {faults} faults. Most passes, by seed: {sorted(passes)[-8:]}")
    print(f"{sum(count > 15 for count, _ in passes)} of {len(passes)} took over 15.")
    return faults


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
