"""No output lands where its input would read it, whatever form the input has."""

import glob
import os

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow.dataset as ds
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.sources.places import input_places, would_read

FRAME = pd.DataFrame({"x": [1.0, 2, 3, 5], "y": [1.0, 3, 2, 7], "k": [1, 1, 2, 2]})


@pytest.fixture(autouse=True)
def lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_parquet("lake", partition_cols=["k"])


def files():
    return {name: os.stat(name).st_mtime_ns for name in glob.glob("**", recursive=True)}


def delta(open_it):
    import deltalake

    os.rename("lake", "plain")
    deltalake.write_deltalake("lake", FRAME)
    return open_it("lake")


def csv_files():
    os.rename("lake", "plain")
    dd.from_pandas(FRAME, npartitions=2).to_csv("lake/*.csv")
    return dd.read_csv("lake/*")


def linked():
    os.mkdir("links")
    os.symlink("../lake", "links/all")
    return "links"


FORMS = {
    "folder": lambda: "lake",
    "glob": lambda: "la*/**/*",
    "list": lambda: [os.path.abspath("lake")],
    "url": lambda: f"file://{os.getcwd()}/lake",
    "dataset": lambda: fastglm.dataset("lake", where="x > 0"),
    "cached": lambda: fastglm.dataset("lake").cache(),
    "link": linked,
    "arrow": lambda: ds.dataset("lake", partitioning="hive"),
    "polars folder": lambda: pl.scan_parquet("lake").filter(pl.col("x") > 0),
    "polars glob": lambda: pl.scan_parquet("lake/**/*"),
    "polars join": lambda: pl.scan_parquet("lake").join(
        pl.LazyFrame({"k": [1, 2]}), "k"
    ),
    "dask": lambda: dd.read_parquet("lake").query("x > 0"),
    "dask csv": csv_files,
    "delta": lambda: delta(str),
    "polars delta": lambda: delta(pl.scan_delta),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_output_is_refused_inside_its_input(form):
    data = FORMS[form]()
    model, before = fastglm.fit("y ~ x", data), files()
    for write in [
        lambda: model.predict_to(data, "lake/scores"),
        lambda: model.report(data, "lake/report.html"),
        lambda: model.save("lake/model.json"),
        lambda: fastglm.fit("y ~ x", data, checkpoint="lake/checkpoint.json"),
    ]:
        with pytest.raises(fastglm.DataError, match="the input"):
            write()
    assert files() == before
    assert model.predict_to(data, "scores")["rows"] == 4


def test_a_place_that_the_reader_skips_is_free():
    assert would_read(pl.scan_parquet("lake"), "lake/_more/a.parquet")
    model = fastglm.fit("y ~ x", "lake")
    model.save("lake/_model.json")
    model.predict_to("lake", "lake/_scores", keep=["x", "y"])
    assert fastglm.fit("y ~ x", "lake").nobs == 4
    assert would_read("lake", "lake/_k=3/a.parquet")
    assert would_read("lake", "lake/_delta_log/9.json")


def test_the_neighbours_of_a_named_file_are_free():
    FRAME.to_parquet("a.parquet")
    for data in ["a.parquet", ds.dataset("a.parquet"), pl.scan_parquet("a.parquet")]:
        assert would_read(data, "a.parquet")
        assert not would_read(data, "scores/part-0.parquet")
    assert input_places(FRAME) == input_places(pl.from_pandas(FRAME).lazy()) == ()


def test_urls_compare_without_their_secrets():
    places = input_places("s3a://key:secret@box/lake/*/?region=eu")
    assert "secret" not in repr(places)
    assert would_read(places, "s3://box/lake/scores/a.parquet")
    assert not would_read(places, "s3://box/lake2/scores/a.parquet")
    assert would_read("s3://box/t/metadata/1.metadata.json", "s3://box/t/data/a")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.sampled_from(["a", "*", "**", "b*", "_*"]), min_size=1, max_size=3),
    st.lists(st.sampled_from(["a", "b", "_c"]), min_size=1, max_size=4),
)
def test_a_pattern_would_read_what_it_then_does(tmp_path_factory, pattern, names):
    root = tmp_path_factory.mktemp("glob")
    data, file = f"{root}/{'/'.join(pattern)}", root.joinpath(*names)
    foreseen = would_read(data, str(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    FRAME.to_parquet(file)
    try:
        is_read = bool(fastglm.sources.column_names(data))
    except fastglm.DataError:
        is_read = False
    assert foreseen or not is_read
    assert foreseen == is_read or "**" in pattern


def test_a_cache_guards_its_lake_from_another_working_folder(monkeypatch):
    with fastglm.dataset("lake").cache(["x", "y"]) as cached:
        monkeypatch.chdir("lake")
        model = fastglm.fit("y ~ x", cached)
        with pytest.raises(fastglm.DataError, match="where the input is read"):
            model.predict_to(cached, "scores")


def test_a_table_librarys_other_objects_are_refused_by_name():
    expressions = pytest.importorskip("pyiceberg.expressions")
    with pytest.raises(fastglm.DataError, match="Cannot read data of type AlwaysTrue"):
        fastglm.fit("y ~ x", expressions.AlwaysTrue())


def test_a_workbook_and_a_naive_bayes_model_stay_out_of_the_lake():
    before = files()
    rating = fastglm.fit("y ~ C(k)", "lake", family="poisson").rating_table()
    bayes = fastglm.expfam.naive_bayes("k ~ x", "lake", likelihood="gaussian")
    for write, name in (rating.to_excel, "rates.xlsx"), (bayes.save, "bayes.json"):
        with pytest.raises(fastglm.DataError, match="where the input is read"):
            write(f"lake/{name}")
    assert files() == before
