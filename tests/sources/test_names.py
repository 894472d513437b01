import pandas as pd
import pyarrow as pa
import pytest

from fastglm.errors import DataError
from fastglm.sources import column_names, dataset


def test_a_name_matches_another_case_in_every_file(lake, read):
    folder = lake({"Age": [1, 2], "g": ["a", "b"]}, {"G": ["c", "d"], "AGE": [3, 4]})
    found = read(dataset(folder, where="age > 1"), ["g"], verbatim=["age"])
    assert found.values == {"g": ["b", "c", "d"]}
    assert found.kept.to_pydict() == {"age": [2, 3, 4]}
    assert column_names(folder) == ("Age", "g")


def test_names_that_one_file_has_in_both_cases_are_two_columns(lake, read):
    folder = lake({"ab": [1]}, {"ab": [2], "AB": [3]})
    assert read(folder, ["AB"]).values == {"AB": [None, 3]}
    assert read(folder, ["ab", "AB"]).values == {"ab": [1, 2], "AB": [None, 3]}
    assert column_names(folder) == ("ab", "AB")
    with pytest.raises(DataError, match="has both 'ab' and 'AB'"):
        read(folder, ["Ab"])


def test_a_filter_may_spell_a_column_otherwise_than_the_formula(read):
    data = dataset(pa.table({"age": [1, 2, 3]}), where="AGE > 1 and age < 3")
    assert read(data, ["Age"]).values == {"Age": [2]}
    both = dataset(pa.table({"x": [1, 2], "X": [2, 1]}), where="X > 1")
    assert read(both, ["x"]).values == {"x": [1]}


def test_a_saved_index_can_be_used_but_is_not_a_predictor(tmp_path, read):
    frame = pd.DataFrame({"x": [1, 2]}, index=pd.Index([7, 3], name="id"))
    frame.to_parquet(path := tmp_path / "t.parquet")
    for data in [path, pa.Table.from_pandas(frame)]:
        assert column_names(data) == ("x", "id")
        assert column_names(data, index=False) == ("x",)
        assert read(data, ["id"]).values == {"id": [7, 3]}
