"""The operators on the right of a formula, which expand it to a list of terms.

The grammar and the order are formulaic's. Its own parser takes quadratic time in the
terms and cannot be stopped before an expansion explodes, so the tests compare with it.
"""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from fastglm.design.transforms import Variable, function_name, variable
from fastglm.errors import FormulaError, suggestion
from fastglm.expressions import Column, columns
from fastglm.expressions.parser import convert
from fastglm.expressions.syntax import column_name, read, shown, unreadable

MAX_TERMS = 50_000
MAX_DEGREE = 10  # Variables in one interaction.
MAX_GROUPING = 30  # Brackets around terms.
_MAX_WORK = 10 * MAX_TERMS  # Terms formed on the way, repeats included.

OFFSET = "offset"

Token: TypeAlias = re.Match[str]
# Each term's variable names in the order written, keyed by the set of them.
Terms: TypeAlias = dict[frozenset[str], tuple[str, ...]]

_INTERCEPT: frozenset[str] = frozenset()
BARS = ("|", "||")


def is_name(token: Token) -> bool:
    """Whether a token that stands alone is a column, as ``x`` and ``401k`` are."""
    if token.lastgroup == "number":
        return not re.fullmatch(r"[0-9.]+([eE][+-]?[0-9]+)?", token[0])
    return token.lastgroup == "name"


def span(tokens: Sequence[Token]) -> str:
    """The text that a run of tokens covers."""
    return tokens[0].string[tokens[0].start() : tokens[-1].end()] if tokens else ""


class Bracket(NamedTuple):
    """What stands inside the brackets of a random effect, and whether it is subtracted."""

    inside: Sequence[Token]
    is_subtracted: bool


def split_random(run: Sequence[Token]) -> tuple[list[Token], list[Bracket]]:
    """The tokens without whole terms such as ``(1 | g)``, and each of those terms."""
    words = [*(token[0] for token in run), ""]
    kept: list[Token] = []
    random: list[Bracket] = []
    depth, start, has_bar = 0, 0, False
    for at, word in enumerate(words[:-1]):
        if not depth:
            start, has_bar = at, False
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        has_bar |= depth == 1 and word in BARS
        kept.append(run[at])
        is_whole = {words[start - 1], words[at + 1]} <= {"+", "-", ""}
        if has_bar and not depth and is_whole and words[start] == "(":
            random.append(Bracket(run[start + 1 : at], words[start - 1] == "-"))
            del kept[max(len(kept) - (at - start + 2), 0) :]  # with the sign before it
    return kept, random


class Expansion:
    """Reads one right-hand side by recursive descent, a method for each precedence."""

    def __init__(self, tokens: Sequence[Token], rest: Sequence[str]) -> None:
        self.variables: dict[str, Variable] = {}
        self._tokens, self._rest = tokens, rest
        self._words = [*(token[0] for token in tokens), ""]
        self._at = self._depth = self._work = 0

    def terms(self) -> Terms:
        """All the terms as written, the intercept as the empty one."""
        if not self._tokens:
            return {_INTERCEPT: ()}
        terms = self._sum({_INTERCEPT: ()})
        if self._words[self._at]:
            raise self._unexpected()
        return terms

    def _take(self, *words: str) -> str | None:
        if self._words[self._at] not in words:
            return None
        self._at += 1
        return self._words[self._at - 1]

    def _since(self, start: int) -> str:
        return span(self._tokens[start : self._at])

    def _error(self, reason: str) -> FormulaError:
        return unreadable(self._tokens[0].string, reason)

    def _unexpected(self) -> FormulaError:
        word = self._words[self._at]
        if not word:
            return self._error(f"a term is missing after {shown(self._words[-2])}")
        if word in ("==", "!=", "<", "<=", ">", ">=", "%", "and", "or", "in"):
            return self._error(f"{word!r} belongs inside I(), as in I(x > 0)")
        if word in BARS:
            return self._error(
                "a random effect is added on its own, as in y ~ x + (1 | g); absorbed "
                "effects follow one '|' at the end, as in y ~ x | firm"
            )
        return self._error(
            f"{shown(word)} is out of place; join terms with '+', and put backticks "
            "around a column name that holds spaces or symbols"
        )

    def _sum(self, terms: Terms) -> Terms:
        while True:
            adding = True
            while sign := self._take("+", "-"):
                adding ^= sign == "-"
            start = self._at
            operand: Terms = {_INTERCEPT: ()}
            if self._take("0"):
                adding = not adding
            else:
                operand = self._product()
            if adding:
                self._extend(terms, operand)
            else:
                self._remove(terms, operand, start)
            if self._words[self._at] not in ("+", "-"):
                return terms

    def _remove(self, terms: Terms, operand: Terms, start: int) -> None:
        if _INTERCEPT in operand and self._depth:
            raise self._error("write '0 +' or '- 1' outside all brackets")
        names = {name for term in operand for name in term}
        if any(self.variables[name].transform == OFFSET for name in names):
            raise self._error("an offset cannot be subtracted: write + offset(-x)")
        if _INTERCEPT not in operand and not any(term in terms for term in operand):
            text = self._since(start)
            others = [name for term in terms for name in term if name not in names]
            # `- age` is often meant for a term that transforms it: `s(age)`.
            users = [n for n in others if text in columns(self.variables[n].expr)]
            hint = f" Did you mean {users[0]!r}?" if users else suggestion(text, others)
            raise FormulaError(
                f"Subtracting {shown(text)} in a formula removes a term, but there is "
                f"no such term before it: for a difference, write I(a - b).{hint}"
            )
        for term in operand:
            terms.pop(term, None)

    def _product(self) -> Terms:
        terms = self._interaction()
        while symbol := self._take("*", "/", "%in%"):
            other = self._interaction()
            if symbol == "%in%":
                terms, other = other, terms
            if symbol == "*":
                self._check_operands(terms, other)
                crossed = self._cross(terms, other)
                self._extend(terms, other)
            else:  # b is nested in all of a's variables at once.
                self._check_operands(terms, other, "x / 2")
                names = tuple(dict.fromkeys(n for t in terms.values() for n in t))
                crossed = self._cross({frozenset(names): names}, other)
            self._extend(terms, crossed)
        return terms

    def _interaction(self) -> Terms:
        terms = self._power()
        while self._take(":"):
            other = self._power()
            self._check_operands(terms, other)
            terms = self._cross(terms, other)
        return terms

    def _check_operands(self, a: Terms, b: Terms, example: str = "2 * x") -> None:
        if {_INTERCEPT} in (a.keys(), b.keys()):
            raise self._error(f"arithmetic belongs inside I(), as in I({example})")
        if len(a) == 1 and a.keys() == b.keys() and len(names := next(iter(a))) == 1:
            (name,) = names
            raise self._error(
                f"{shown(name)} with itself is only itself; for its square, write "
                f"I({name[:80]} ** 2)"
            )

    def _power(self) -> Terms:
        start = self._at
        base = self._atom()
        end = self._at
        if not self._take("^", "**"):
            return base
        text = " ".join(span(self._tokens[start:end]).split())[:80]
        exponent = (self._take("-") or "") + self._words[self._at]
        if len(base) == 1 and text != ".":
            exponent = exponent if re.fullmatch(r"-?[\w.]{1,20}", exponent) else "2"
            raise self._error(
                f"outside I(), a power crosses terms and leaves one term as it is; "
                f"write I({text} ** {exponent})"
            )
        if not re.fullmatch("[1-9][0-9]{0,8}", exponent):
            raise self._error(
                "the power of a sum of terms must be a whole number from 1 up; for "
                "arithmetic, write I((a + b) ** 0.5)"
            )
        self._at += 1
        terms = base
        for _ in range(int(exponent) - 1):
            terms, before = self._cross(terms, base), terms
            if list(terms.values()) == list(before.values()):
                break
        return terms

    def _extend(self, terms: Terms, more: Terms) -> None:
        self._spend(len(more))
        for key, names in more.items():
            terms.setdefault(key, names)
        if len(terms) > MAX_TERMS:
            raise self._too_many()

    def _cross(self, left: Terms, right: Terms) -> Terms:
        self._spend(len(left) * len(right))
        terms: Terms = {}
        for left_key, a in left.items():
            for right_key, b in right.items():
                key = left_key | right_key
                if len(key) > MAX_DEGREE:
                    raise self._error(
                        f"an interaction has more than {MAX_DEGREE} variables"
                    )
                if key not in terms:
                    terms[key] = tuple(dict.fromkeys(a + b))
            if len(terms) > MAX_TERMS:
                raise self._too_many()
        return terms

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise self._too_many()

    def _too_many(self) -> FormulaError:
        return self._error(
            f"it expands to too many terms (the limit is {MAX_TERMS:,}); write only "
            "the interactions that you need"
        )

    def _atom(self) -> Terms:
        if self._take("("):
            return self._group()
        if self._take("1"):
            return {_INTERCEPT: ()}
        if self._take("."):
            return self._single(*(Variable(n, Column(n)) for n in self._rest))
        word = self._words[self._at]
        named = bool(word) and is_name(self._tokens[self._at])
        if word == "{":
            return self._single(_term_variable(read(self._bracketed("{}")[1:-1])))
        if named and self._words[self._at + 1] == "(":
            return self._single(_term_variable(read(self._bracketed("()"))))
        if named:
            self._at += 1
            name = column_name(word)
            return self._single(Variable(name, Column(name)))
        if word and self._tokens[self._at].lastgroup == "number":
            raise self._error(
                f"the number {word[:20]} is not a term; write arithmetic inside I(), "
                "as in I(2 * x), and a column with such a name in backticks"
            )
        raise self._unexpected()

    def _group(self) -> Terms:
        self._depth += 1
        if self._depth > MAX_GROUPING:
            raise self._error(f"it nests terms in more than {MAX_GROUPING} brackets")
        terms = self._sum({})
        if not self._take(")"):
            raise self._unexpected()
        self._depth -= 1
        return terms

    def _bracketed(self, pair: str) -> str:
        """The text from here to the bracket that closes the next one opened."""
        start, depth = self._at, 0
        while True:
            word = self._words[self._at]
            self._at += 1
            depth += (word == pair[0]) - (word == pair[1])
            if word == pair[1] and not depth:
                return self._since(start)

    def _single(self, *variables: Variable) -> Terms:
        self._spend(len(variables))
        for new in variables:
            if self.variables.setdefault(new.name, new) != new:
                raise self._error(
                    f"{shown(new.name)} names both a column and an expression; wrap "
                    "the column in I()"
                )
        return {frozenset((v.name,)): (v.name,) for v in variables}


def _term_variable(node: ast.expr) -> Variable:
    if not isinstance(node, ast.Call) or function_name(node) != OFFSET:
        return variable(node)
    name = ast.unparse(node)
    if len(node.args) != 1 or node.keywords:
        raise unreadable(name, "offset() takes one expression, as in offset(log(x))")
    return Variable(name, convert(node.args[0]), OFFSET)
