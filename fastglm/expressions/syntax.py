"""Text to Python's syntax tree, with column names of any spelling."""

import ast
import re
from collections.abc import Iterator

from fastglm.errors import FormulaError

MAX_LENGTH = 1_000_000
MAX_DEPTH = 100

_TOKEN = re.compile(
    r"""
    (?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")
    |(?P<name>`(?:[^`]|``)++`|(?:\.(?!\d))*+(?![0-9])@@(?:\.|@@)*+)
    |(?P<number>(?:[0-9][0-9_]*+\.?|\.[0-9])[0-9_]*+(?:[eE][+-]?[0-9]++)?+@@*+)
    |(?P<symbol>\*\*|//|&&|\|\||%in%|[=!<>]=|<>|\.++|\S)
    """.replace("@@", r"(?:\w|[^\x00-\x7f\s\u2010-\u201f\u2212\u2264\u2265\u00d7])"),
    re.VERBOSE | re.DOTALL,
)
_KEYWORDS = {"and", "or", "not", "in", "True", "False", "None"}
_SYMBOL_HINTS = {
    "&&": "write 'and' in place of '&&'",
    "||": "write 'or' in place of '||'",
    "!": "write 'not' in place of '!'",
    "<>": "write '!=' in place of '<>'",
    "%in%": "write x in [...] in place of %in%",
    "$": "name the column alone, and put backticks around a name that holds '$'",
    "#": "it cannot hold a comment; put backticks around a name that holds '#'",
}
_WORD_HINTS = {
    "if": "write if_else(condition, a, b)",
    "is": "test for missing values with is_null(x) or not is_null(x)",
    "between": "write low <= x <= high",
    "AND": "write 'and' in lower case",
    "OR": "write 'or' in lower case",
    "NOT": "write 'not' in lower case",
    "IN": "write 'in' in lower case",
    "IS": "test for missing values with is_null(x) or not is_null(x)",
    "BETWEEN": "write low <= x <= high",
    "=": "compare with '==', not '='",
}


def shown(text: str) -> str:
    """Users' text as a message shows it: quoted, on one line, and short."""
    text = " ".join(text.split())
    return repr(text if len(text) <= 80 else text[:77] + "...")


def unreadable(text: str, reason: str) -> FormulaError:
    """The error for text that breaks the grammar."""
    return FormulaError(f"Cannot read {shown(text)}: {reason}.")


def tokens(text: str) -> Iterator[re.Match[str]]:
    """Each text, name, number and symbol; the match's ``lastgroup`` says which."""
    if len(text) > MAX_LENGTH:
        raise unreadable(text[:200], f"it is longer than {MAX_LENGTH:,} characters")
    closers: list[str] = []
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word in ("'", '"', "`"):
            raise unreadable(text, f"a {word} is never closed, or holds nothing")
        if word in ("(", "[", "{"):
            closers.append(")]}"["([{".index(word)])
            if len(closers) > MAX_DEPTH:
                raise too_deep(text)
        elif word in (")", "]", "}") and (not closers or closers.pop() != word):
            raise unreadable(text, f"the bracket '{word}' closes nothing")
        yield token
    if closers:
        raise unreadable(text, f"a closing bracket '{closers[-1]}' is missing")


def column_name(spelling: str) -> str:
    """A name without its backticks."""
    return spelling[1:-1].replace("``", "`") if spelling[0] == "`" else spelling


def too_deep(text: str) -> FormulaError:
    """The error for text past the limit on nesting."""
    return unreadable(text, f"it nests or chains more than {MAX_DEPTH} operations")


def read(text: str) -> ast.expr:
    """Python's tree for the text, in which each name keeps its own spelling."""
    # Python sees numbered stand-ins, so Solar.R, class and `a b` are all plain names.
    spellings: dict[str, str] = {}
    words = []
    for token in tokens(text):
        word = token[0]
        if word in _SYMBOL_HINTS:
            raise unreadable(text, _SYMBOL_HINTS[word])
        if token.lastgroup == "number" and not _is_number(word):
            raise unreadable(text, f"put backticks around the name {shown(word)}")
        if token.lastgroup == "name" and word not in _KEYWORDS:
            stand_in = f"n{len(spellings)}"
            spellings[stand_in], word = word, stand_in
        words.append({"^": "**"}.get(word, word))
    try:
        tree = ast.parse(" ".join(words), mode="eval").body
    except (RecursionError, MemoryError):
        raise too_deep(text) from None
    except (SyntaxError, ValueError):
        raise unreadable(text, _syntax_hint([*spellings.values(), *words])) from None
    _restore_names(tree, spellings, text)
    if not {"&", "|", "~"}.isdisjoint(words):
        _require_brackets(tree, " ".join(words).encode(), text)
    return tree


def _require_brackets(tree: ast.expr, source: bytes, text: str) -> None:
    """Refuse `x > 0 & z < 1`, which Python reads as `x > (0 & z) < 1` and R does not."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Compare):
            continue
        for side in (node.left, *node.comparators):
            if isinstance(
                getattr(side, "op", None), ast.BitAnd | ast.BitOr | ast.Invert
            ):
                before = source[: side.col_offset].rstrip()
                after = source[side.end_col_offset :].lstrip()
                if not (before.endswith(b"(") and after.startswith(b")")):
                    raise unreadable(
                        text,
                        "put brackets around each comparison beside '&', '|' or '~', "
                        "as in (x > 0) & (z < 1), or write 'and', 'or' and 'not'",
                    )


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _syntax_hint(words: list[str]) -> str:
    if any(word[0] == "." and word[1:].isidentifier() for word in words):
        return "the language has no methods, only functions such as log(x)"
    return next(
        (_WORD_HINTS[word] for word in words if word in _WORD_HINTS),
        "it is not a whole expression; put quotes around text, and backticks around "
        "a column name that holds spaces or symbols",
    )


def _restore_names(tree: ast.expr, spellings: dict[str, str], text: str) -> None:
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH + 2):
        for node in level:
            if isinstance(node, ast.Name):
                node.id = spellings.get(node.id, node.id)
            elif isinstance(node, ast.Attribute):
                node.attr = spellings.get(node.attr, node.attr)
            elif isinstance(node, ast.keyword) and node.arg:
                node.arg = spellings.get(node.arg, node.arg)
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return
    raise too_deep(text)
