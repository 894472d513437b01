"""Bad input gets one line that names its cause."""

import pytest

import fastglm
from tests.fitting.reference import fit, frame

DATA = frame(200)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ xx", {}, "no column 'xx'.*Did you mean 'x'"),
        ("y ~ x", {"family": "gamma"}, "y is 0.0 in .* above 0"),
        ("y ~ log(0 * z)", {}, "is -inf .where z = "),
        ("y ~ x", {"weights": "x"}, "x is -0.* cannot be negative"),
        ("y ~ x", {"weights": DATA.w}, "Put the values in a column"),
        ("y ~ x", {"sample_weight": DATA.w}, "Use weights='column'"),
        ("y ~ x", {"cov": "HC3"}, "'HC0' or 'HC1'"),
        ("y ~ x", {"missing": "raise"}, "'drop' or 'error'"),
        ("g ~ x", {}, "binomial or multinomial"),
        (DATA, {}, "formula comes first"),
    ],
)
def test_a_mistake_is_named_in_one_line(formula, options, message):
    with pytest.raises(fastglm.Error, match=message) as caught:
        fit(formula, DATA, **options)
    assert "\n" not in str(caught.value)


def test_an_id_column_is_refused_as_a_factor():
    data = frame(12_000).assign(id=lambda d: "u" + d.index.astype(str))
    with pytest.raises(fastglm.DataError, match="id has more than 10,000 levels"):
        fit("y ~ id", data)
