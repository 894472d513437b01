"""Labels in SQL, where a table may spell one otherwise than the model does."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastglm.expressions.sql_nodes import (
    Node,
    binary,
    case,
    cast_to,
    double,
    exp,
    function,
)
from fastglm.expressions.text import nfc

_PADDED = re.compile(r"0[0-9]{1,37}")
_NORMALIZERS = {
    "duckdb": "NFC_NORMALIZE",
    "postgres": "NORMALIZE",
    "bigquery": "NORMALIZE",
}


def text_constant(value: str) -> Node:
    """Text. A NUL would end the query, and Spark would substitute for `${`."""
    pieces = [
        function("CHR", exp.convert(0)) if piece == "\0" else exp.Literal.string(piece)
        for piece in re.split(r"(\0)|(?<=\$)(?=\{)", value)
        if piece is not None
    ]
    joined = functools.reduce(lambda a, b: exp.DPipe(this=a, expression=b), pieces)
    return joined if len(pieces) == 1 else exp.Paren(this=joined)


def _constant(value: str | float) -> Node:
    return text_constant(value) if isinstance(value, str) else double(value)


def lookup(
    subject: Node, pairs: Iterable[tuple[Any, Node]], default: Node | None = None
) -> Node:
    """The value that is paired with the subject's, or else `default` or NULL."""
    node = case(*((_constant(key), value) for key, value in pairs), default=default)
    node.set("this", subject.copy())
    return node


def respelled(subject: Node, spellings: Mapping[Any, Any]) -> Node:
    """The subject, with each key of `spellings` replaced by its value."""
    pairs = [(old, _constant(new)) for old, new in spellings.items() if old != new]
    return lookup(subject, pairs, subject) if pairs else subject


def composed(subject: Node, texts: Sequence[str], dialect: str) -> Node:
    """Text in NFC. Spark and Snowflake cannot compose, so only `texts` are found there."""
    if dialect in _NORMALIZERS:
        return function(_NORMALIZERS[dialect], subject)
    return respelled(subject, {unicodedata.normalize("NFD", t): t for t in texts})


def composed_levels(subject: Node, levels: Sequence[str], dialect: str) -> Node:
    """As `composed`, where it matters. A model of format 1 may have other forms."""
    accented = [level for level in levels if not level.isascii()]
    if accented and all(level == nfc(level) for level in accented):
        return composed(subject, accented, dialect)
    return subject


def padded(column: str, texts: Sequence[str], dialect: str) -> Node:
    """A column as text. Spark reads the folder `month=01` as 1, which gets its zeros back."""
    node = exp.column(column, quoted=True)
    text = cast_to(node, "TEXT")
    spellings = {str(int(t)): t for t in texts if t and _PADDED.fullmatch(t)}
    if dialect != "spark" or not spellings:
        return text
    is_number = binary("!=", function("TYPEOF", node), exp.Literal.string("string"))
    return case((is_number, respelled(text, spellings)), default=text)
