import csv
import datetime as dt
import gzip
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.errors import ArgumentError, DataError, TransientError
from fastglm.sources import column_names, csv_file, dataset, open_source
from fastglm.spill import SpillFile

CLEAN = "x,g\n1.5,east\n,NA\n2,\n"


@pytest.fixture
def save(tmp_path):
    def save(content, name="t.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\n"),
        "\ufeff" + CLEAN.rstrip(),
        CLEAN.replace("\n,", "\nN/A,"),
        "Sales\n\n" + CLEAN,
        "Sales,\n,\n" + CLEAN,
        "# Exported: May 4, 2024\r\n# Source: a; b\r\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace("\n", "\n  \n"),
        '"x","g"\n1.5,"east"\nNA,"NA"\n2,NA\n',
    ],
)
def test_ways_to_save_a_file_agree(save, read, content):
    expected = {"x": [1.5, None, 2], "g": ["east", "NA", None]}
    assert read(save(content), ["x", "g"]).values == expected
    assert (
        read(save(gzip.compress(content.encode()), "t.csv.gz"), ["x", "g"]).values
        == expected
    )
    assert column_names(save(content)) == ("x", "g")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('x,g\n"1,5",a\n', "'1,5'.*row 1.*decimal"),
        ("x;g\n1,5;a\n2.5;b\n", "'2.5'.*'1,5'"),
        ("x;g\n1,500;a\n2;b\n", "'1,500'.*thousands"),
        ("x;g\n1.500;a\n2;b\n", "'1.500'.*thousands"),
        ("x,g\n1,5,a\n", "line 2 has 3 fields"),
        ("x,g\n1,a\nten,b\n", "'ten'.*row 2"),
        ("x,g\n5%,a\n", "'5%'"),
        ("x,g\n01/02/2024,a\n", "date_format"),
        ("x,g\n13/02/2024,a\n02/13/2024,a\n", "date_format"),
        ("x,g\n31/12/24,a\n", "date_format"),
        ("x,g\n31.02.2024,a\n", "31.02.2024"),
        ("x,g\n007,a\n", r"C\(x\)"),
        ("x,g\n2024-02-31,a\n", "2024-02-31"),
        ("1,a\n2,b\n", "Line 1 .* header"),
        ("x,g,x\n1,a,2\n", "two columns"),
        ('x,g\n1,"a\n2,b\n3,c\n', "quote"),
        ("x,g\n1,é\n".encode("cp1252"), "UTF-8"),
        ("x,g\n1,a\n".encode("utf-16"), "UTF-8"),
        ("x,g\n", "no rows"),
        ("", "empty"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(save, read, content, cause):
    with pytest.raises(DataError, match=cause):
        read(save(content), ["x", "g"])


@pytest.mark.parametrize("note", ["plain", '"two\nlines"'])
def test_types_and_ids_hold_for_the_whole_of_a_long_file(save, read, note):
    rows = "".join(f"{i},{note}\n" for i in range(120_000))
    result = read(save(f"x,note\n{rows}0.5,last"), ["x"], memory=2**20)
    assert result.values["x"] == [*range(120_000), 0.5]
    assert result.ids == list(range(120_001))
    assert len(result.source.chunks) > 1 or note != "plain"


def test_booleans_times_and_long_integers_are_typed(save, read):
    path = save(f"b,d,t,u\nTRUE,2024-01-31,2024-01-31 06:00,{2**64 - 1}\nfalse,,,+1\n")
    assert read(path, ["b", "d", "t", "u"]).values == {
        "b": [True, False],
        "d": [dt.date(2024, 1, 31), None],
        "t": [dt.datetime(2024, 1, 31, 6), None],
        "u": [2**64 - 1, 1],
    }


def test_labels_and_fitted_kinds_keep_codes_as_text(save, read):
    path = save("a,b,c,n\n007,3+,1.10,10\n7,1,1.1,9\n")
    expected = {"a": ["007", "7"], "b": ["3+", "1"], "c": ["1.10", "1.1"], "n": [10, 9]}
    assert read(path, list("abcn"), labels="abcn").values == expected
    assert read(path, [], verbatim=list("abcn")).kept.to_pydict() == expected
    assert read(dataset(path, where="b == '3+'"), ["n"]).values == {"n": [10]}
    fitted = read(path, ["n", "a"], kinds={"n": "text", "a": "integer"})
    assert fitted.values == {"n": ["10", "9"], "a": [7, 7]}


def test_a_folder_of_files_has_keys_and_one_type(save, read):
    save("x,g\n1,a\n", "k=1/p.csv")
    folder = save("g;x\nb;0.5\n", "k=2/p.csv").parent.parent
    assert read(folder, ["k", "x"]).values == {"k": [1, 2], "x": [1, 0.5]}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(*[st.text('ab,"\n', max_size=5)] * 2), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.integers(8, 40),
)
def test_a_cut_anywhere_gives_the_same_rows(tmp_path_factory, read, cells, end, size):
    rows = [[f"<{a}", f"{b}>{b}"] for a, b in cells] + [["last", "row"]]
    path = tmp_path_factory.mktemp("cut") / "t.csv"
    with path.open("w", newline="") as stream:
        csv.writer(stream, lineterminator=end).writerows([["g", "h"], *rows])
    with mock.patch.multiple(csv_file, LEAST_EXTENT_BYTES=size, MOST_EXTENT_BYTES=size):
        result = read(path, ["g", "h"], labels="gh")
    assert list(zip(*result.values.values())) == [
        (left.strip(), right.strip()) for left, right in rows
    ]
    assert result.ids == list(range(len(rows)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1.5,oops,a", r"'oops' .*row 150001\)"),
        ("1.5,007,a", r"'007' .*row 150001\)"),
        ("1.5,0x10,a", r"'0x10' .*row 150001\)"),
        ("2%,3,a", r"'2%' .*row 150001\)"),
        ("1.5,3,12", r"'12' .*row 150001\)"),
        ("1.5,3", "line 150002 has 2 fields"),
    ],
)
def test_a_fault_deep_in_a_long_file_is_named_with_its_row(save, read, line, cause):
    rows = "1.5,3,a\nNA,4,b\n" * 75_000
    with pytest.raises(DataError, match=cause):
        read(save(f"x,k,g\n{rows}{line}\n{rows}"), ["x", "k", "g"])


@pytest.mark.parametrize("label", ["Total", "All", "合計", ""])
def test_a_last_row_of_totals_is_refused(save, label):
    path = save(f"id,y,x\na,1,2.5\nb,2,1\nc,5,4\n{label},8,7.5\n\n")
    with pytest.raises(DataError, match="is the sum of the rows above"):
        fastglm.fit("y ~ x", path)


def test_a_level_called_total_is_data(save):
    path = save("loss,y,x\npartial,1,2.5\ntotal,2,1\npartial,5,4\ntotal,9,3\n")
    assert fastglm.fit("y ~ x", path).nobs == 4


def test_totals_are_found_across_the_blocks_of_a_compressed_file(save):
    y = np.random.default_rng(0).normal(size=200_000)
    rows = "".join(f"{v:.6f},{i % 7}\n" for i, v in enumerate(y))
    path = save(
        gzip.compress(f"y,x\n{rows}{y.sum():.2f},3\n,\n".encode(), 1), "t.csv.gz"
    )
    with pytest.raises(DataError, match="last row"):
        fastglm.fit("y ~ x", path)


def test_small_counts_in_many_files_are_not_taken_for_totals(save, read):
    counts = np.random.default_rng(0).negative_binomial(0.3, 0.2, (300, 10))
    for number, values in enumerate(counts):
        path = save("y\n" + "\n".join(map(str, values)), f"many/{number:03}.csv")
    assert read(path.parent, ["y"]).values["y"] == counts.ravel().tolist()


@pytest.mark.parametrize(
    "form", ["%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d %B %Y", "%b %d, %Y", "%d-%b-%Y"]
)
@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p"])
def test_dates_with_one_reading_are_read(save, read, form, clock):
    times = [dt.datetime(2024, 1, 2, 15, 4), dt.datetime(2024, 3, 13, 0, 5)]
    path = save("d;x\n" + "".join(f"{t.strftime(form + clock)};1\n" for t in times))
    assert read(path, ["d"]).values["d"] == [t if clock else t.date() for t in times]


def test_one_late_date_settles_the_order_of_day_and_month(save, read):
    path = save("d\n" + "01/02/2024\n" * 200_000 + "01/13/2024\n")
    assert set(read(path, ["d"]).values["d"]) == {
        dt.date(2024, 1, 2),
        dt.date(2024, 1, 13),
    }


def test_dates_that_could_swap_are_never_filtered_as_text(save, read):
    path = save("d,x\n01/02/2024,1\n")
    with pytest.raises(DataError, match="date_format"):
        read(dataset(path, where="d > '2024-01-15'"), ["x"])


@pytest.mark.parametrize(
    ("content", "options", "value"),
    [
        ("x\n01/02/24\n", {"date_format": "%d/%m/%y"}, dt.date(2024, 2, 1)),
        ("x\n20240201\n", {"date_format": "%Y%m%d"}, dt.date(2024, 2, 1)),
        ("x;g\n1.500;a\n", {"decimal": "."}, 1.5),
        ('x,g\n"1,500",a\n', {"decimal": ","}, 1.5),
        ("g x\na 2\n", {"delimiter": " "}, 2),
        ("a,b\nx,g\n3,a\n", {"skip_rows": 1}, 3),
        ("X,g\n3,a\n", {}, 3),
        ("x,g\né,a\n".encode("cp1252"), {"encoding": "cp1252"}, "é"),
        ("x\tg\né\ta\n".encode("utf-16"), {"encoding": "utf-16"}, "é"),
    ],
)
def test_options_settle_what_is_ambiguous(save, read, content, options, value):
    assert read(dataset(save(content), csv=options), ["x"]).values == {"x": [value]}


@pytest.mark.parametrize(
    "options",
    [{"sep": ";"}, {"delimiter": ";;"}, {"encoding": "none"}, {"skip_rows": -1}],
)
def test_a_bad_option_is_named(save, read, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        read(dataset(save(CLEAN), csv=options), ["x"])


@pytest.mark.parametrize(("has_room", "reads"), [(True, 1), (False, 3)])
def test_a_file_is_decoded_once_if_there_is_room(save, monkeypatch, has_room, reads):
    rows = [(i / 4, i, f"g{i % 3}") for i in range(150_000)]
    text = "x;k;g\n" + "".join(f"{x};{k};{g}\n" for x, k, g in rows).replace(".", ",")
    path = save(gzip.compress(text.encode(), 1), "t.csv.gz")
    monkeypatch.setattr("fastglm.sources.csv.MEMORY_BYTES", 0)
    monkeypatch.setattr(
        csv_file, "text_batches", mock.Mock(wraps=csv_file.text_batches)
    )
    if not has_room:
        monkeypatch.setattr(SpillFile, "append", mock.Mock(side_effect=TransientError))
    source = open_source(path, ["x", "k", "g"], threads=2)
    tables = [b.table for chunk in source.chunks for b in chunk.batches(2**22)]
    assert [r for t in tables for r in zip(*t.to_pydict().values())] == rows
    assert csv_file.text_batches.call_count == reads
