"""One CSV file: where its table starts, and its cells as text, through Arrow."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice, pairwise
from shutil import copyfileobj
from statistics import median, multimode
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv as pacsv

from fastglm.errors import ArgumentError, DataError, Error, choose
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File

# Arrow needs each row to fit a block, and reads some dozens of blocks ahead.
BLOCK_BYTES = 2**20
_HEAD_BYTES = 256 * 2**10
# Bounds on the bytes of a file that one task reads.
LEAST_EXTENT_BYTES, MOST_EXTENT_BYTES = 2**19, 16 * 2**20
# The header is looked for among this many rows.
_FIRST_ROWS = 200
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_ERRORS = (OSError, pa.ArrowException, UnicodeError)
# Each option's type, the pattern of its values, and that pattern in words.
_OPTIONS = {
    "delimiter": (str, r'[\t -~](?<!")', "one character"),
    "decimal": (str, "[.,]", "'.' or ','"),
    "encoding": (str, ".+", "a name such as 'cp1252'"),
    "skip_rows": (int, r"\d{1,9}", "the number of lines above the header"),
    "date_format": (str, ".*%.+", "a format such as '%d/%m/%Y'"),
}


class Header(NamedTuple):
    """A file's column names, the number of lines above them, and how it is written."""

    file: File
    names: tuple[str, ...]
    skipped: int
    delimiter: str
    encoding: str
    is_quoted: bool


def _codec(file: File) -> str | None:
    return _CODECS.get(file.name.rpartition(".")[2].lower())


def _stream(file: File, extent: range | None = None) -> pa.NativeFile:
    stream = file.open().get_stream(extent[0], len(extent)) if extent else file.open()
    if file.store.is_remote:  # few, large requests
        stream = pa.BufferedInputStream(stream, 8 * BLOCK_BYTES)
    return pa.CompressedInputStream(stream, _codec(file)) if _codec(file) else stream


def read_header(file: File, options: Mapping[str, Any]) -> Header:
    """The header, by the delimiter that gives most rows an equal number of fields."""
    for name, value in options.items():
        kind, pattern, words = _OPTIONS[choose("A key of csv=", name, [*_OPTIONS])]
        if not (isinstance(value, kind) and re.fullmatch(pattern, str(value))):
            raise ArgumentError(f"csv={{{name!r}: ...}} is {words}, not {value!r:.40}.")
    try:
        encoding = codecs.lookup(options.get("encoding", "utf-8")).name
        with _stream(file) as stream:
            head = stream.read(_HEAD_BYTES)
        text = head.decode(encoding, "replace").removeprefix("\ufeff")
    except LookupError as error:
        raise ArgumentError(f"csv={{'encoding': ...}}: {error}.") from None
    except _ERRORS as error:
        raise _failure(file, error) from None
    if head.startswith(b"PAR1"):
        raise DataError(f"{file.name} is a Parquet file. Name it *.parquet.")
    declared = re.match(r'"?sep=([\t -~])"?[\r\n]', text)  # a hint for Excel
    skipped = options.get("skip_rows", int(bool(declared)))
    lines = io.StringIO(text, newline="").readlines()
    delimiters = options.get("delimiter") or (declared[1] if declared else ",\t;|")
    tables = [_table(lines[skipped:], d, "skip_rows" in options) for d in delimiters]
    (_, above, names), delimiter = max(zip(tables, delimiters), key=lambda t: t[0][0])
    if not names:
        raise DataError(f"{file.name} is empty, or has no header in its first 256 KB.")
    if re.search("[\0\ufffd]", "".join(names)):
        raise _failure(file, UnicodeError())
    is_quoted = lines[skipped + above].startswith('"')
    return Header(file, tuple(names), skipped + above, delimiter, encoding, is_quoted)


def _table(
    lines: list[str], delimiter: str, is_at_header: bool
) -> tuple[tuple[int, ...], int, list[str]]:
    """How well a delimiter fits, the number of lines above the header, and its names.

    A title or comment has another number of fields than the table, or is padded to it
    with empty ones, or starts with "# ".
    """
    reader, rows, line = csv.reader(lines, delimiter=delimiter), {}, 0
    with suppress(csv.Error):  # a cell too long for Python is left to Arrow
        for row in islice(reader, _FIRST_ROWS):
            if "".join(row).strip():
                rows[line] = [cell.strip() for cell in row]
            line = reader.line_num
    if not rows:
        return (), 0, []
    body = list(rows.values())[(len(rows) - 1) // 2 :]
    width = max(multimode(map(len, body)))
    filled = {line: sum(map(bool, row)) for line, row in rows.items()}
    usual = max(median(sum(map(bool, row)) for row in body), 2)
    regular = [line for line, row in rows.items() if len(row) == width]
    untitled = (n for n in regular if rows[n][-1] or filled[n] >= usual)
    first = next((n for n in untitled if rows[n][0][:2] != "# "), regular[0])
    if any(re.fullmatch(r"[-+]?[\d.,]+", cell) for cell in rows[first]):  # it is data
        first = max((n for n in rows if n < first and filled[n] > 1), default=first)
    first = min(rows) if is_at_header else first
    return (len(rows[first]) > 1, len(regular), width), first, rows[first]


@contextmanager
def _as_utf8(stream: pa.NativeFile, header: Header) -> Iterator[pa.NativeFile]:
    """Arrow's own `encoding=` runs Python in a thread that can abort it as it exits."""
    with TemporaryDirectory(prefix="fastglm-", ignore_cleanup_errors=True) as folder:
        with open(f"{folder}/text", "w", encoding="utf-8", newline="") as copy:
            copyfileobj(io.TextIOWrapper(stream, header.encoding, newline=""), copy)
        yield pa.OSFile(copy.name)


def text_batches(
    header: Header, names: Sequence[str], extent: range | None
) -> Iterator[tuple[dict[str, pa.Array], int]]:
    """Those of the named columns that the file has, as text, and their length.

    `extent` is a range of bytes. One that ends inside a row is a `DataError`.
    """
    file, names = header.file, [name for name in names if name in header.names]
    places = {name: str(header.names.index(name)) for name in names}
    last = str(len(header.names) - 1)
    types = {last: pa.binary()} | dict.fromkeys(places.values(), pa.string())
    has_header = not (extent and extent.start)
    reading = pacsv.ReadOptions(
        column_names=[str(place) for place in range(len(header.names))],
        skip_rows=header.skipped if has_header else 0,
        block_size=BLOCK_BYTES,
        use_threads=False,
    )
    blank = " \t\xa0" + header.delimiter
    parsing = pacsv.ParseOptions(
        delimiter=header.delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
    )
    # A writer that quotes its text, as R does, means a bare NA as missing.
    converting = pacsv.ConvertOptions(
        include_columns=list(types),
        column_types=types,
        null_values=["", "NA"] if header.is_quoted else [""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    cell, options = b"", (reading, parsing, converting)
    try:
        stream, is_utf8 = _stream(file, extent), header.encoding == "utf-8"
        with nullcontext(stream) if is_utf8 else _as_utf8(stream, header) as source:
            for table in pacsv.open_csv(source, *options):
                if has_header and table.num_rows:
                    table, has_header = table.slice(1), False
                if table.num_rows:
                    cell = table[last][-1].cast(pa.binary()).as_py() or b""
                    yield {name: table[places[name]] for name in names}, table.num_rows
    except _ERRORS as error:
        raise _failure(file, error) from None
    # Arrow ends an open quote with its input, so the last cell may hide many rows.
    lines = cell.decode(errors="replace").splitlines()
    is_cut = extent and extent.stop < file.size and cell.endswith(b"\n")
    if is_cut or (len(lines) > 1 and lines[-1].count(header.delimiter) == int(last)):
        raise DataError(
            f"In {file.name}, the quote before {lines[0][:40]!r} is never closed, and "
            "takes in the rows after it. Close or remove that quote."
        )


def _failure(file: File, error: Exception) -> Error:
    failure = file.failure(error, "CSV")
    if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
        return DataError(
            f"{file.name} is not in UTF-8, or in the encoding given. Name its own, as "
            'in csv={"encoding": "cp1252"} or csv={"encoding": "utf-16"}.'
        )
    if ragged := re.search(r"Row #(\d+): Expected (\d+) col\w+, got (\d+)", str(error)):
        return DataError(
            f"In {file.name}, line {ragged[1]} has {ragged[3]} fields, but the header "
            f"has {ragged[2]}. Remove any note in or below the table, and put quotes "
            "around values that hold the delimiter, such as a decimal comma."
        )
    if "straddl" in str(error):
        return DataError(
            f"{file.name} has a row of more than 1 MB, or a quote that is never "
            "closed. Repair it, or save the table as Parquet."
        )
    return failure


def extents(header: Header, wanted: int) -> Sequence[range | None]:
    """Runs of whole lines of about `wanted` bytes, or only None for the whole file."""
    file = header.file
    count = round(file.size / min(max(wanted, LEAST_EXTENT_BYTES), MOST_EXTENT_BYTES))
    if count < 2 or header.encoding != "utf-8" or _codec(file):
        return [None]
    try:
        with file.open() as handle:

            def line_after(offset: int) -> int:
                found = handle.read_at(_HEAD_BYTES, offset).find(b"\n")
                return offset + found + 1 if found >= 0 else 0

            guesses = (file.size * i // count for i in range(1, count))
            cuts = {0, *in_parallel(line_after, guesses), file.size}
    except _ERRORS as error:
        raise _failure(file, error) from None
    return [range(*pair) for pair in pairwise(sorted(cuts))]
