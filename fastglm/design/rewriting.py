"""A fitted formula as text again, changed as `Model.update` is asked to."""

import re
from itertools import pairwise

from fastglm.design.formula import Formula, Term, Variable, needs_columns, parse_formula
from fastglm.errors import ArgumentError
from fastglm.expressions import Column, columns, unparse
from fastglm.expressions.syntax import tokens

_BRACKETS = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}


def updated(formula: Formula, change: str | None) -> str:
    """The text of a formula after a change.

    That is None, terms to add and remove, or a whole formula. As in R, a `.` there stands
    for the same side of the old one, whose absorbed effects and instruments then stay,
    each unless the change gives its own.

    Examples
    --------
    >>> updated(parse_formula("y ~ a * b | firm"), "- a:b + c")
    'y ~ a + b + c | firm'
    >>> updated(parse_formula("y ~ a"), "log(.) ~ . + b")
    'log(y) ~ a + b'
    """
    if change is not None and not isinstance(change, str):
        raise ArgumentError(
            "The change comes first, and then the data: '+ fuel - brand', a whole "
            "formula, or None for the same one."
        )
    left, right, tail = _sides(formula.text)
    if needs_columns(formula.text):  # it keeps the columns that it stood for
        right = _terms_text(formula)
    if change is None or not change.strip():
        return (
            f"{left} ~ {right}{tail}" if needs_columns(formula.text) else formula.text
        )
    marks = _marks(change)
    if not marks or marks[0][0] == "|":  # a `~` after it is that of the instruments
        sign = "" if change.lstrip().startswith(("+", "-", "|")) else "+ "
        change = f". ~ . {sign}{change.strip()}"
    new_left, new_right, new_tail = _sides(change)
    left = _with_dot(new_left or ".", left)
    if not needs_columns(new_right):
        return f"{left} ~ {new_right}{new_tail}"
    is_sum = re.match(r"\.\s*([+-]|$)", new_right) is not None
    right, tail = (
        _with_dot(new_right, right if is_sum else f"({right})"),
        _changed_tail(tail, new_tail),
    )
    if any(token[0] == "-" for token in tokens(new_right)):
        right = _terms_text(parse_formula(f"{left} ~ {right}{tail}"))
    return f"{left} ~ {right}{tail}"


def _marks(text: str) -> list[tuple[str, int]]:
    """Each `~` and `|` outside brackets, with its position."""
    depth, marks = 0, []
    for token in tokens(text):
        depth += _BRACKETS.get(token[0], 0)
        if token[0] in ("~", "|") and not depth:
            marks.append((token[0], token.start()))
    return marks


def _sides(text: str) -> tuple[str, str, str]:
    """The response, the terms, and all that follows them from the first `|` on."""
    marks = _marks(text)
    tilde = next(at for mark, at in marks if mark == "~")
    bar = next((at for mark, at in marks if mark == "|" and at > tilde), len(text))
    return (
        text[:tilde].strip(),
        text[tilde + 1 : bar].strip(),
        f" {text[bar:]}".rstrip(),
    )


def _changed_tail(old: str, new: str) -> str:
    """The absorbed effects and the instruments: those of `new`, or else of `old`."""
    (effects, instruments), (new_effects, new_instruments) = map(_parts, (old, new))
    if needs_columns(new_effects) and effects:
        new_effects = _with_dot(new_effects, effects.lstrip(" |"))
    return (new_effects or effects) + (new_instruments or instruments)


def _parts(tail: str) -> tuple[str, str]:
    """A tail's absorbed effects, and its instruments, each with the `|` before it."""
    for (_, bar), (mark, _) in pairwise(_marks(tail)):
        if mark == "~":
            return tail[:bar].rstrip(), f" {tail[bar:]}"
    return tail, ""


def _with_dot(text: str, meaning: str) -> str:
    for dot in reversed([token for token in tokens(text) if token[0] == "."]):
        text = text[: dot.start()] + meaning + text[dot.end() :]
    return text


def _terms_text(formula: Formula) -> str:
    """What stands between `~` and any `|`, with every term written out."""
    own = formula.terms[: len(formula.terms) - formula.endogenous]
    parts = [] if formula.intercept else ["0"]
    parts += map(_term_text, own)
    for effect in formula.random:
        varying = f"0 + {_variable_text(effect.slope)}" if effect.slope else "1"
        bare = Column(effect.group.name)
        is_bare = [*map(columns, effect.group.parts)] == [(bare.name,)]
        parts.append(f"({varying} | {unparse(bare) if is_bare else bare.name})")
    parts += [offset.name for offset in formula.offsets]
    return " + ".join(parts) or "1"


def _term_text(term: Term) -> str:
    if term.smooth:
        return term.name
    return ":".join(_variable_text(v) for v in term.variables if not v.second)


def _variable_text(variable: Variable) -> str:
    if variable.name in columns(variable.expr):
        return unparse(Column(variable.name))
    is_call = re.fullmatch(r"[\w.]+\(.*\)", variable.name, re.DOTALL)
    return variable.name if is_call else f"{{{variable.name}}}"
