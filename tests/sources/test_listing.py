import os

import pytest

from fastglm.errors import DataError, FormulaError
from fastglm.sources import column_names, dataset


def test_folder_glob_list_and_file_url_agree(lake, read):
    folder = lake(("run [1]/a", {"x": [1]}), ("run [1]/b", {"x": [2]})) / "run [1]"
    files = [folder / "a.parquet", str(folder / "b.parquet")]
    for data in [folder, f"{folder}/*.parquet", f"{folder}/**", files, folder.as_uri()]:
        result = read(data, ["x"])
        assert result.values == {"x": [1, 2]}
        assert result.source.paths == tuple(map(str, files))


def test_hidden_names_are_skipped_unless_named(lake, read):
    folder = lake(("a/p", {"x": [1]}), ("_temporary/p", {"x": [2]}), (".p", {"x": [3]}))
    assert read(folder, ["x"]).values == {"x": [1]}
    assert read(f"{folder}/*/*.parquet", ["x"]).values == {"x": [1]}
    assert read(folder / "_temporary", ["x"]).values == {"x": [2]}


def test_a_file_listed_twice_is_refused(lake, read):
    folder = lake({"x": [1]})
    with pytest.raises(DataError, match="part-0.parquet is listed twice"):
        read([folder, folder / "part-0.parquet"], ["x"])
    os.symlink(folder / "part-0.parquet", folder / "latest.parquet")
    with pytest.raises(DataError, match="listed twice"):
        read(folder, ["x"])


@pytest.mark.parametrize("name", ["nowhere", "*.parquet", "."])
def test_a_path_without_files_is_refused(tmp_path, read, name):
    with pytest.raises(DataError, match="no data file"):
        read(tmp_path / name, ["x"])


def test_an_unknown_column_is_both_errors_and_suggests_a_name(lake, read):
    with pytest.raises(FormulaError, match="Did you mean 'mileage'") as caught:
        read(lake({"mileage": [1]}), ["milage"])
    assert isinstance(caught.value, DataError)


def test_hive_keys_are_decoded_and_typed(lake, read):
    folder = lake(
        ("year=2020/shop=007/r=a%20b/p", {"x": [1]}),
        ("year=2021/shop=8/r=__HIVE_DEFAULT_PARTITION__/p", {"x": [2]}),
    )
    assert read(folder, ["year", "shop", "r"]).values == {
        "year": [2020, 2021],
        "shop": ["007", "8"],
        "r": ["a b", None],
    }
    assert column_names(folder) == ("x", "year", "shop", "r")
    assert column_names(folder / "year=2020") == ("x", "shop", "r")
    scored = read(folder / "year=2021", ["shop", "year"], kinds={"shop": "text"})
    assert scored.values == {"shop": ["8"], "year": [2021]}


def test_a_files_own_column_beats_its_folders_name(lake, read):
    folder = lake(("r=0.5/p", {"r": [0.5]}), ("r=10.5/p", {"r": [10.5]}))
    assert read(dataset(folder, where="r > 2"), ["r"]).values == {"r": [10.5]}


def test_a_filter_on_keys_never_opens_other_partitions(lake, read):
    folder = lake(("year=2019/p", {"x": [1]}), ("year=2020/p", {"x": [2]}))
    (folder / "year=2019/p.parquet").write_bytes(b"broken")
    result = read(dataset(folder, where="year % 2 == 0 and x > 0"), ["x"])
    assert (result.values, result.ids) == ({"x": [2]}, [1 << 40])
