"""One CSV file as batches of text, through Arrow's streaming reader."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv as pacsv

from fastglm.errors import DataError, Error
from fastglm.sources.remote import in_parallel
from fastglm.sources.storage import File

# Arrow needs each line to fit a block, and reads some dozens of blocks ahead.
LINE_BYTES = 256 * 2**10
BLOCK_BYTES = 2**20
# Bounds on the bytes of a file that one task reads.
LEAST_EXTENT_BYTES, MOST_EXTENT_BYTES = 2**19, 16 * 2**20
SEPARATORS = ",\t;|"
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_ERRORS = (OSError, pa.ArrowException)
_SAVE_AS_UTF8 = "is not UTF-8 text. Save it again with that encoding, as 'CSV UTF-8'."


class Header(NamedTuple):
    """A file's first row: the names, their separator, and whether they are quoted."""

    names: tuple[str, ...]
    separator: str
    is_quoted: bool


class Extent(NamedTuple):
    """Whole lines of a file, as a range of bytes."""

    start: int
    end: int


def _codec(file: File) -> str | None:
    return _CODECS.get(file.name.rpartition(".")[2].lower())


def _stream(file: File, extent: Extent | None = None) -> pa.NativeFile:
    handle = file.open()
    stream = (
        handle.get_stream(extent.start, extent.end - extent.start) if extent else handle
    )
    if file.store.is_remote:  # few, large requests
        stream = pa.BufferedInputStream(stream, 8 * BLOCK_BYTES)
    codec = _codec(file)
    return pa.CompressedInputStream(stream, codec) if codec else stream


def read_header(file: File, options: object = None) -> Header:
    """The first row that is not blank, split at its most frequent separator."""
    try:
        with _stream(file) as stream:
            head = stream.read(LINE_BYTES)
    except _ERRORS as error:
        raise file.failure(error, "CSV") from None
    text = head.decode("utf-8-sig", "surrogateescape").lstrip("\r\n")
    if not text:
        raise DataError(f"{file.name} is empty, without even a header. Remove it.")
    if head.startswith(b"PAR1"):
        raise DataError(f"{file.name} is a Parquet file. Name it *.parquet.")
    first = re.split(r"[\r\n]", re.sub(r'"[^"]*"', "", text), maxsplit=1)[0]
    separator = max(SEPARATORS, key=first.count)
    try:
        names = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
    except csv.Error as error:
        raise DataError(f"Cannot read the header of {file.name}: {error}.") from None
    if re.search("[\0\udc80-\udcff]", "".join(names)):
        raise DataError(f"{file.name} {_SAVE_AS_UTF8}")
    return Header(tuple(name.strip() for name in names), separator, text[0] == '"')


def text_batches(
    file: File,
    header: Header,
    names: Sequence[str],
    block: int = BLOCK_BYTES,
    parallel: bool = False,
    extent: Extent | None = None,
) -> Iterator[tuple[dict[str, pa.Array], int]]:
    """The named columns as strings, and their length, a block at a time.

    An extent that starts with a row but ends inside one is a `DataError`.
    """
    places = [str(header.names.index(name)) for name in names]
    last = str(len(header.names) - 1)
    types = dict.fromkeys(places, pa.string())
    types.setdefault(last, pa.binary())
    reading = pacsv.ReadOptions(
        column_names=[str(place) for place in range(len(header.names))],
        block_size=block,
        use_threads=parallel,
    )
    parsing = pacsv.ParseOptions(delimiter=header.separator, newlines_in_values=True)
    # A writer that quotes its text, as R does, means a bare NA as missing.
    converting = pacsv.ConvertOptions(
        include_columns=list(types),
        column_types=types,
        null_values=["", "NA"] if header.is_quoted else [""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    skip = int(extent is None or extent.start == 0)  # the header
    final = None
    file.check()
    try:
        with pacsv.open_csv(
            _stream(file, extent), reading, parsing, converting
        ) as rows:
            for table in rows:
                table, skip = table.slice(skip), skip and not table.num_rows
                if table.num_rows:
                    final = table[last][-1]
                    yield dict(zip(names, table.columns)), table.num_rows
    except _ERRORS as error:
        raise _failure(file, error) from None
    file.check()
    if final is not None and final.is_valid:
        cell = final.as_buffer().to_pybytes()
        if extent and extent.end < file.size and cell.endswith(b"\n"):
            raise DataError(f"In {file.name}, byte {extent.end} is inside a quote.")
        _refuse_open_quote(file, header, cell)


def _refuse_open_quote(file: File, header: Header, cell: bytes) -> None:
    """Arrow ends an open quote with the file, so the last cell may hide many rows."""
    lines = cell.splitlines()
    separators = len(header.names) - 1
    if len(lines) > 1 and lines[-1].count(header.separator.encode()) == separators:
        start = lines[0][:40].decode(errors="replace")
        raise DataError(
            f"In {file.name}, the quote before {start!r} is never closed, and takes in "
            "the rows after it. Close or remove that quote."
        )


def _failure(file: File, error: Exception) -> Error:
    failure = file.failure(error, "CSV")
    if "invalid UTF8" in str(error):
        return DataError(f"{file.name} {_SAVE_AS_UTF8}")
    if ragged := re.search(
        r"(?:Row #(\d+): )?Expected (\d+) columns, got (\d+)", str(error)
    ):
        line = f"line {ragged[1]}" if ragged[1] else "a line"
        if re.search(r"got 1:\s*$", str(error)):
            return DataError(f"In {file.name}, {line} holds only spaces. Remove it.")
        return DataError(
            f"In {file.name}, {line} has {ragged[3]} fields, but the first has "
            f"{ragged[2]}. Remove any title or note around the table, and put quotes "
            "around values that hold the separator, such as a decimal comma."
        )
    if "straddl" in str(error):
        return DataError(
            f"{file.name} has a row of more than {LINE_BYTES // 2**10} KB, or a quote "
            "that is never closed. Repair it, or save the table as Parquet."
        )
    return failure


def extents(file: File, wanted: int) -> Sequence[Extent | None]:
    """A file in extents of about `wanted` bytes, or only None if it stays whole."""
    size = min(max(wanted, LEAST_EXTENT_BYTES), MOST_EXTENT_BYTES)
    count = round(file.size / size)
    if count < 2 or _codec(file):
        return [None]
    try:
        with file.open() as handle:

            def line_after(offset: int) -> int:
                found = handle.read_at(LINE_BYTES, offset).find(b"\n")
                return offset + found + 1 if found >= 0 else 0

            guesses = (file.size * i // count for i in range(1, count))
            cuts = {0, *in_parallel(line_after, guesses), file.size}
    except _ERRORS as error:
        raise file.failure(error, "CSV") from None
    return [Extent(*pair) for pair in pairwise(sorted(cuts))]
