"""Merged levels and labelled bands are those of a column that was recoded beforehand."""

import numpy as np
import pandas as pd
import pytest

import fastglm

RNG = np.random.default_rng(3)
DATA = pd.DataFrame(
    {
        "g": RNG.choice(list("abcde"), 400),
        "k": RNG.integers(8, 13, 400),
        "x": RNG.uniform(0, 9, 400),
        "y": RNG.normal(size=400),
    }
)


def levels(model):
    return model.relativities().level.tolist()


@pytest.mark.parametrize("memory", [None, "50kB"])
def test_merged_text_is_the_recoded_column(memory):
    term = "C(g, groups={'south': ['a', 'b', 'unseen'], 'c': 'e'})"
    model = fastglm.fit(f"y ~ {term} * x", DATA, memory=memory)
    recoded = DATA.replace({"g": {"a": "south", "b": "south", "e": "c"}})
    expected = fastglm.fit("y ~ g * x", recoded)
    assert [n.replace(term, "g") for n in model.coef.index] == list(expected.coef.index)
    np.testing.assert_allclose(model.table(), expected.table())
    assert model.relativities().rows.equals(expected.relativities().rows)
    np.testing.assert_allclose(
        model.predict(DATA.replace("b", "unseen")), expected.predict(recoded)
    )


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("C(k, groups={'mid': [10, 9]})", ["8", "mid", "11", "12"]),
        ("C(k / 1, groups={'top': [11, 12.0, 1.5]})", ["8", "9", "10", "top"]),
        ("C(g, groups={'z': ['a', 'd']}, levels=['e', 'z', 'c', 'b'])", [*"ezcb"]),
        ("C(g, groups={'z': ['a', 'd']}, levels=['e', 'd', 'c', 'b', 'a'])", [*"ezcb"]),
        ("C(g, groups={'z': ['a', 'd']}, min_count=120)", ["z", "(other)"]),
        ("cut(x, [0, 3, 6, 9], labels=['low', 'mid', 'high'])", ["low", "mid", "high"]),
        ("cut(x, [-9, 0, 6, 9], labels=[1, 2, 3], ref=3)", ["2", "3"]),
        ("qcut(x, 2, labels=['young', 'old'])", ["young", "old"]),
    ],
)
def test_levels_are_named_and_ordered(term, expected):
    assert levels(fastglm.fit(f"y ~ {term}", DATA)) == expected


def test_merging_is_nested_in_finer_levels_and_not_in_others():
    whole, two, three, crossing = (
        fastglm.fit(f"y ~ C(g{groups})", DATA)
        for groups in (
            "",
            ", groups={'z': ['a', 'b']}",
            ", groups={'z': ['a', 'b', 'c']}",
            ", groups={'z': ['b', 'c', 'd']}",
        )
    )
    assert (two.lr_test(whole).df, three.lr_test(two).df) == (1, 1)
    with pytest.raises(fastglm.Error, match="may not be nested"):
        crossing.lr_test(two)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("C(g, groups=['a'])", "needs new levels"),
        ("C(g, groups={'z': []})", "needs new levels"),
        ("C(g, groups={'z': ['a'], 'w': ['a']})", "lists 'a' twice"),
        ("C(g, groups={'z': ['A']})", "None of the values"),
        ("cut(x, [0, 5, 9], labels=['a'])", "each of the 2 bands"),
        ("cut(x, [0, 5, 9], labels=['a', 'a'])", "same name"),
        ("qcut(k > 11, 3, labels=['a', 'b', 'c'])", "Tied values"),
        ("cr(x, knots=[1])", "outer ones"),
        ("bs(x, df=1, degree=2)", "from 2 to"),
    ],
)
def test_mistakes_are_named(term, message):
    with pytest.raises(fastglm.Error, match=message):
        fastglm.fit(f"y ~ {term}", DATA)
