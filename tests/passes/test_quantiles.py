import numpy as np
import pytest

from fastglm.design.formula import parse_formula
from fastglm.design.layout import Inputs, VariableLayout, named_expression
from fastglm.design.rows import Rows
from fastglm.engine import LocalStore
from fastglm.passes import quantiles

SHAPES = {
    "smooth": lambda rng: rng.normal(size=3000),
    "ties": lambda rng: rng.poisson(1.5, 3000) * 1.0,
    "spike": lambda rng: np.maximum(rng.normal(size=3000), 0),
    "magnitudes": lambda rng: 10 ** rng.uniform(-40, 40, 3000),
    "neighbours": lambda rng: 1 + rng.integers(0, 200, 3000) * 2.0**-52,
    "two rows": lambda rng: np.array([1.0, 5.0]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("pilot", ["fair", "lowest", "highest"])
@pytest.mark.parametrize("overfull", [False, True])
def test_quantiles_are_numpys_whatever_the_pilot(shape, pilot, overfull, monkeypatch):
    if overfull:
        monkeypatch.setattr(quantiles, "MOST_VALUES", 1)
        monkeypatch.setattr(quantiles, "BINS", 16)
    rng, levels = np.random.default_rng(0), np.linspace(0, 1, 8)
    x = SHAPES[shape](rng)
    counts, size = rng.integers(1, 4, len(x)), len(x)
    frequencies = named_expression("freq_weights", "f", None)
    inputs = Inputs(parse_formula("y ~ x"), frequencies=frequencies)
    layout = VariableLayout(inputs, {"x": "number", "f": "number"})
    empty = np.zeros((0, size), np.uint16), np.zeros((0, size), np.uint64)
    rows = Rows(np.array([x, counts]), *empty, 0, size)
    order = {"fair": np.arange(size), "lowest": x.argsort(), "highest": (-x).argsort()}
    sample = rows.take(order[pilot][:300])
    found = quantiles.learn(
        LocalStore(list(rows.pieces(700)), 2), layout, sample, {0: levels}, {}, {}
    )
    expected = np.quantile(np.repeat(x, counts), levels)
    np.testing.assert_allclose(found.quantiles[0], expected, rtol=4e-16)
