import csv
import datetime as dt
import gzip
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastglm
from fastglm.errors import DataError
from fastglm.sources import column_names, csv_file, dataset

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
        ("x;g\n1,5;a\n2,5;b\n", "'1,5'.*row 1.*decimal point"),
        ("x;g\n1.500;a\n2;b\n", "'1.500'.*thousands"),
        ("x,g\n1,5,a\n", "line 2 has 3 fields"),
        ("x,g\n1,a\nten,b\n", "'ten'.*row 2"),
        ("x,g\n5%,a\n", "'5%'"),
        ("x,g\n01/02/2024,a\n", "2024-01-31"),
        ("x,g\n2 Jan 2024,a\n", "2024-01-31"),
        ("x,g\n007,a\n", r"C\(x\)"),
        ("x,g\n2024-02-31,a\n", "2024-02-31"),
        ("Sales\nx,g\n1,a\n", "title"),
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


@pytest.mark.parametrize("label", ["Total", '"Grand total"', "SUM:"])
def test_a_last_row_of_totals_is_refused(save, label):
    path = save(f"id,y,x\na,1,2.5\nb,2,1\nc,5,4\n{label},8,7.5\n\n")
    with pytest.raises(DataError, match="is the sum of the rows above"):
        fastglm.fit("y ~ x", path)


def test_a_level_called_total_is_data(save):
    path = save("loss,y,x\npartial,1,2.5\ntotal,2,1\npartial,5,4\ntotal,9,3\n")
    assert fastglm.fit("y ~ x", path).nobs == 4


def test_a_line_of_spaces_is_named(save):
    with pytest.raises(DataError, match="line 3 holds only spaces"):
        fastglm.fit("y ~ x", save("y,x\n1,2\n  \n3,5\n4,4\n"))
