import numpy as np
import pyarrow as pa
import pytest

from fastglm.errors import ArgumentError, FormulaError
from fastglm.sources import dataset

TABLE = pa.table({"id": np.arange(20_000) // 2, "x": np.arange(20_000)})


def test_filters_combine(read):
    data = dataset(dataset(TABLE, where="x > 2"), where="id < 3")
    result = read(data, ["x"])
    assert (result.values, result.source.rows) == ({"x": [3, 4, 5]}, None)


def test_a_filter_must_be_a_condition(read):
    with pytest.raises(FormulaError, match="condition"):
        read(dataset(TABLE, where="x + 1"), ["x"])


def test_a_split_divides_the_keys_whatever_the_layout(lake, read):
    train, test = (
        read(side, ["id"]).values["id"] for side in dataset(TABLE).split(0.2, by="id")
    )
    assert sorted(train + test) == TABLE["id"].to_pylist()
    assert not set(train) & set(test)
    assert len(test) / len(TABLE) == pytest.approx(0.2, abs=0.015)
    floats = {"id": TABLE["id"].to_numpy()[::-1].astype(float)}
    again = read(dataset(lake(floats)).split(0.2, by="id")[1], ["id"])
    assert sorted(again.values["id"]) == test


def test_a_side_splits_again_with_the_same_seed(read):
    train = dataset(TABLE).split(0.5, by="id")[0]
    share = len(read(train.split(0.5, by="id")[1], []).ids) / len(TABLE)
    assert share == pytest.approx(0.25, abs=0.015)


def test_the_identity_tells_selections_apart(lake, read):
    whole = dataset(lake(TABLE))
    views = [whole, dataset(whole, "x > 1"), *whole.split(by="id")]
    views += whole.split(by="id", seed=1)
    assert len({read(view, []).source.identity for view in views}) == 6


@pytest.mark.parametrize("wrong", [{"test": 20}, {"by": []}, {"seed": 0.5}])
def test_a_wrong_split_is_refused(wrong):
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        dataset(TABLE).split(**{"by": "id", **wrong})


def test_the_repr_holds_no_secret():
    data = dataset(
        "s3://me:hu/sh@lake/a?token=hush", storage_options={"secret": "hush"}
    )
    assert repr(data) == "Dataset(s3://lake/a)"
