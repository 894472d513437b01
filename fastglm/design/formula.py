"""A formula's text to its response, terms, offsets, and absorbed or random effects."""

import ast
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fastglm.design.terms import (
    OFFSET,
    Bracket,
    Expansion,
    Token,
    is_name,
    span,
    split_random,
)
from fastglm.design.transforms import SMOOTHS, Variable, function_name, variable
from fastglm.errors import FormulaError
from fastglm.expressions import Call, Column, Expr, columns, unparse
from fastglm.expressions.syntax import column_name, read, shown, tokens, unreadable

__all__ = [
    "Formula",
    "Key",
    "RandomEffect",
    "Term",
    "Variable",
    "cbind_advice",
    "needs_columns",
    "parse_formula",
    "parse_key",
    "requested_columns",
]


@dataclass(frozen=True)
class Term:
    """A product of variables, named by their names joined by ":".

    A smooth has the name of its first variable. The others are its `by=` or its margins.
    """

    name: str
    variables: tuple[Variable, ...]

    @classmethod
    def of(cls, variables: tuple[Variable, ...]) -> "Term":
        """The term of these variables."""
        is_smooth = variables[0].transform in SMOOTHS
        named = variables[:1] if is_smooth else variables
        return cls(":".join(v.name for v in named if not v.second), variables)

    @property
    def smooth(self) -> str | None:
        """`"s"` or `"te"` for a smooth."""
        transform = self.variables[0].transform
        return transform if transform in SMOOTHS else None


@dataclass(frozen=True)
class Key:
    """An absorbed effect or a cluster: ``firm``, or ``a^b`` for observed pairs.

    Each level of ``firm[t, u]`` also has `slopes`; one of ``firm[[t]]`` has no `intercept`.
    """

    name: str
    parts: tuple[Expr, ...]
    slopes: tuple[Variable, ...] = ()
    intercept: bool = True


@dataclass(frozen=True)
class RandomEffect:
    """A normal effect for each level of a `group`: an intercept, or else a `slope`."""

    group: Key
    slope: Variable | None = None

    @property
    def name(self) -> str:
        """``g`` for ``(1 | g)``, and ``x | g`` for ``(0 + x | g)``."""
        if self.slope is None:
            return self.group.name
        return f"{self.slope.name} | {self.group.name}"


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Its terms are in order of degree, then as written.

    The last few terms are the `endogenous` ones, in such an order of their own.
    """

    text: str
    response: tuple[Variable, ...]  # One, or the arguments of cbind().
    intercept: bool  # As written, even where absorbed effects take its place.
    terms: tuple[Term, ...]  # Without the intercept and the offsets.
    offsets: tuple[Variable, ...]
    absorbed: tuple[Key, ...]
    random: tuple[RandomEffect, ...] = ()
    endogenous: int = 0
    instruments: tuple[Term, ...] = ()

    @property
    def absorbs_intercept(self) -> bool:
        """Whether absorbed effects take the intercept's place, as slopes alone do not."""
        return any(key.intercept for key in self.absorbed)

    @property
    def absorbed_slopes(self) -> tuple[Variable, ...]:
        """The numbers that have a slope for each level of an absorbed effect."""
        return tuple(slope for key in self.absorbed for slope in key.slopes)

    @property
    def groups(self) -> tuple[Key, ...]:
        """The distinct keys of the random effects."""
        return tuple(dict.fromkeys(effect.group for effect in self.random))


def parse_formula(text: str, available: tuple[str, ...] = ()) -> Formula:
    """Read a formula, without running any of it.

    Parameters
    ----------
    text
        The formula.
    available
        The data's columns. A ``.`` stands for those that are not the response, an
        absorbed effect or the group of a random effect.

    Examples
    --------
    >>> [term.name for term in parse_formula("y ~ a * log(b)").terms]
    ['a', 'log(b)', 'a:log(b)']
    """
    _require_text(text)
    return _parse(text, tuple(available))


def needs_columns(text: str) -> bool:
    """Whether the formula holds a ``.``, so that parsing needs the data's columns."""
    _require_text(text)
    return "." in text and any(token[0] == "." for token in tokens(text))


def parse_key(text: str) -> Key:
    """Read a cluster or an absorbed effect.

    Examples
    --------
    >>> parse_key("state ^ year").name
    'state^year'
    """
    if not isinstance(text, str):
        raise FormulaError(
            f"A cluster is named by text, such as 'firm', not {type(text).__name__}."
        )
    return _key(list(tokens(text)), text)


def requested_columns(formula: Formula) -> int:
    """The columns that the terms ask for by `df`, knots or degree, before any is built.

    Levels and bands come from the data, so a factor counts as one.

    Examples
    --------
    >>> requested_columns(parse_formula("y ~ g + bs(x, df=5):poly(z, 2)"))
    11
    """

    def size(variable: Variable) -> int:
        if variable.transform not in ("bs", "cr", "poly", *SMOOTHS):
            return 1
        degree = variable.degree if variable.transform == "bs" else 0
        return variable.size or len(variable.breaks or ()) + degree

    return sum(math.prod(map(size, term.variables)) for term in formula.terms)


def cbind_advice(response: Sequence[Variable]) -> str:
    """Advice to end an error with, for `dead + alive ~`, as statsmodels spells counts."""
    match [outcome.expr for outcome in response]:
        case [Call("+", (successes, failures))]:
            counts = f"{unparse(successes)}, {unparse(failures)}"
            return f". For counts of successes and failures, write cbind({counts})"
    return ""


def _require_text(text: object) -> None:
    if not isinstance(text, str):
        raise FormulaError(
            f"A formula is text, such as 'y ~ x', not {type(text).__name__}: "
            "the formula comes first, and then the data."
        )


@functools.lru_cache(maxsize=128)
def _parse(text: str, available: tuple[str, ...]) -> Formula:
    left, right, effects, stages = _sides(text)
    response = _response(left, text)
    absorbed = _absorbed(effects, text)
    taken = {name for outcome in response for name in columns(outcome.expr)}
    taken |= {key.name for key in absorbed}
    taken |= {slope.name for key in absorbed for slope in key.slopes}
    right, bracketed = split_random(right)
    random = _random_effects(bracketed, text)
    taken |= {n for e in random for part in e.group.parts for n in columns(part)}
    known: dict[str, Variable] = {}
    endogenous, instruments = (_stage_terms(run, known, text) for run in stages)
    taken |= {name for v in known.values() for name in columns(v.expr)}
    other_case = {name.lower() for name in taken.difference(available)}
    rest = [n for n in available if n not in taken and n.lower() not in other_case]
    if not rest and any(token[0] == "." for token in right):
        raise unreadable(text, "'.' stands for the other columns, and there are none")
    products = _products(right, rest, known)
    terms, offsets = _without_offsets([t for t in products if t.variables], text)
    intercept = bool(products) and not products[0].variables
    terms = tuple(_with_partners(term, intercept, text) for term in terms)
    formula = Formula(text, response, intercept, terms, offsets, absorbed, random)
    if endogenous:
        formula = _instrumented(formula, endogenous, instruments)
    _check_repeats(formula)
    return formula


def _products(
    run: Sequence[Token], rest: Sequence[str], known: dict[str, Variable]
) -> list[Term]:
    """The terms of a sum in order of degree. Their variables are added to the `known`."""
    expansion = Expansion(run, rest)
    expansion.variables = known
    return [
        Term(":".join(names), tuple(known[name] for name in names))
        for names in sorted(expansion.terms().values(), key=len)
    ]


def _stage_terms(
    run: Sequence[Token], known: dict[str, Variable], text: str
) -> tuple[Term, ...]:
    """The endogenous terms or the instruments."""
    products = _products(run, (), known)
    terms, offsets = _without_offsets([t for t in products if t.variables], text)
    if run and (offsets or not terms or products[0].variables):
        raise unreadable(
            text,
            "the endogenous terms and their instruments are named as in 'y ~ x | d ~ z'; "
            "'0 +', '.' and offset() belong before the first '|'",
        )
    return terms


def _instrumented(
    formula: Formula, endogenous: tuple[Term, ...], instruments: tuple[Term, ...]
) -> Formula:
    """The formula with its first stage. An exogenous term is its own instrument anyway."""
    exogenous = {frozenset(term.variables) for term in formula.terms}
    given = {frozenset(term.variables) for term in instruments}
    for term in endogenous:
        if frozenset(term.variables) in exogenous | given:
            raise FormulaError(
                f"{shown(term.name)} is endogenous, so it cannot be an instrument or "
                "stand before the first '|' too. Name it once, as d is in 'y ~ x | d ~ z'."
            )
    return dataclasses.replace(
        formula,
        terms=(*formula.terms, *endogenous),
        endogenous=len(endogenous),
        instruments=tuple(
            term for term in instruments if frozenset(term.variables) not in exogenous
        ),
    )


def _sides(
    text: str,
) -> tuple[list[Token], list[Token], list[Token], list[list[Token]]]:
    """The tokens of the response, the terms, the absorbed effects and the first stage.

    The first stage is two runs, both empty if there is none: those around a second ``~``.
    """
    sides = _split(list(tokens(text)), "~")
    if len(sides) not in (2, 3):
        raise unreadable(text, "a formula has one '~', as in 'y ~ x + z'")
    right, *effects = _split(sides[1], "|")
    stages: list[list[Token]] = [[], []]
    if len(sides) == 3:
        stages = [effects.pop() if effects else [], sides[2]]
        if not all(stages) or len(_split(sides[2], "|")) > 1:
            raise unreadable(
                text,
                "a formula has one '~', unless it ends in instruments, as in "
                "'y ~ x | d ~ z' or 'y ~ x | firm + year | d ~ z'",
            )
    if not sides[0]:
        raise unreadable(text, "the response is missing before '~', as in 'y ~ x'")
    if not right:
        raise unreadable(text, "no term follows '~'; write 'y ~ 1' for the mean alone")
    if len(effects) > 1 or effects == [[]]:
        raise unreadable(
            text,
            "write absorbed effects as in 'y ~ x | firm + year', and instruments "
            "as in 'y ~ x | firm | d ~ z'",
        )
    return sides[0], right, effects[0] if effects else [], stages


def _split(run: Sequence[Token], symbol: str) -> list[list[Token]]:
    """The runs of tokens between the symbols that lie outside all brackets."""
    parts: list[list[Token]] = [[]]
    depth = 0
    for token in run:
        word = token[0]
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        if word == symbol and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _bare(run: Sequence[Token]) -> Variable | None:
    """The column that a lone name stands for, even if it is a word of the language."""
    if len(run) != 1 or not is_name(run[0]):
        return None
    name = column_name(run[0][0])
    return Variable(name, Column(name))


def _response(run: Sequence[Token], text: str) -> tuple[Variable, ...]:
    if column := _bare(run):
        return (column,)
    braced = run[0][0] == "{" and run[-1][0] == "}"
    node = read(span(run[1:-1] if braced else run))
    allowed: tuple[str | None, ...] = (None, "C")
    nodes = [node]
    if isinstance(node, ast.Call) and function_name(node) == "cbind":
        if len(node.args) < 2 or node.keywords:
            raise unreadable(
                text, "cbind() takes two counts or more: cbind(successes, failures)"
            )
        allowed, nodes = (None,), node.args
    response = tuple(map(variable, nodes))
    for outcome in response:
        if outcome.transform not in allowed:
            raise unreadable(
                text, f"the response is an expression, without {outcome.transform}()"
            )
        if outcome.groups or outcome.monotone:
            raise unreadable(
                text,
                "a response takes no groups= or monotone=; merge classes with if_else()",
            )
    if not any(columns(outcome.expr) for outcome in response):
        raise unreadable(
            text, "the response uses no column; quote an odd name with backticks"
        )
    if len({outcome.name for outcome in response}) < len(response):
        raise unreadable(text, "cbind() names a column twice")
    return response


def _absorbed(run: Sequence[Token], text: str) -> tuple[Key, ...]:
    keys: dict[frozenset[Expr], Key] = {}
    for piece in _split(run, "+") if run else ():
        key = _with_slopes(piece, text)
        known = keys.setdefault(frozenset(key.parts), key)
        keys[frozenset(key.parts)] = dataclasses.replace(
            known,
            slopes=tuple(dict.fromkeys(known.slopes + key.slopes)),
            intercept=known.intercept or key.intercept,
        )
    return tuple(keys.values())


def _with_slopes(run: Sequence[Token], text: str) -> Key:
    """``firm``, or fixest's ``firm[t, u]`` and ``firm[[t, u]]``."""
    words = [token[0] for token in run]
    if words[-1:] != ["]"] or "[" not in words:
        return _key(run, text)
    at = words.index("[")
    depth = 2 if words[at + 1] == "[" and words[-2] == "]" else 1
    slopes = []
    for piece in _split(run[at + depth : -depth], ","):
        slope = _bare(piece) or (variable(read(span(piece))) if piece else None)
        if slope is None or slope.transform or not columns(slope.expr):
            raise unreadable(
                text,
                "an absorbed slope is a column of numbers or an expression, as in "
                "firm[year] or firm[year, I(year ** 2)]",
            )
        slopes.append(slope)
    key = _key(run[:at], text)
    return dataclasses.replace(key, slopes=tuple(slopes), intercept=depth == 1)


def _key_part(run: Sequence[Token], text: str) -> Variable:
    if column := _bare(run):
        return column
    if len(run) > 2 and run[1][0] == "(" and function_name(node := read(span(run))):
        part = variable(node)
        plain = [Variable(part.name, part.expr, wrapper) for wrapper in (None, "C")]
        if part in plain and columns(part.expr):
            return part
    raise unreadable(
        text,
        "a group, an absorbed effect or a cluster is a column (an odd name in "
        "backticks), a function such as year(day), or a^b for pairs",
    )


def _key(run: Sequence[Token], text: str) -> Key:
    parts = [_key_part(piece, text) for piece in _split(run, "^")]
    name = "^".join(part.name for part in parts)
    return Key(name, tuple(dict.fromkeys(part.expr for part in parts)))


def _random_effects(brackets: Sequence[Bracket], text: str) -> tuple[RandomEffect, ...]:
    """The distinct effects of some terms such as ``1 | g``, which have lme4's grammar."""
    groups: dict[frozenset[Expr], Key] = {}
    effects: list[RandomEffect] = []
    for run, is_subtracted in brackets:
        independent = len(_split(run, "||")) > 1
        sides = _split(run, "||" if independent else "|")
        if len(sides) != 2 or not all(sides):
            raise unreadable(text, "write a random effect as (1 | g) or (0 + x | g)")
        slopes = _slopes(sides[0], text)
        if len(slopes) > 1 and not independent:
            left, right = map(span, sides)
            raise unreadable(
                text,
                f"({left} | {right}) asks for correlated effects, which are not "
                f"available; for independent ones, write ({left} || {right})",
            )
        own = [
            RandomEffect(groups.setdefault(frozenset(key.parts), key), slope)
            for key in _nested_groups(sides[1], text)
            for slope in slopes
        ]
        if not is_subtracted:
            effects += own
        elif set(own).isdisjoint(effects):
            raise unreadable(text, f"there is no ({span(run)}) to subtract")
        else:
            effects = [effect for effect in effects if effect not in own]
    return tuple(dict.fromkeys(effects))


def _slopes(run: Sequence[Token], text: str) -> list[Variable | None]:
    """What varies by group: None for the intercept, and the variable of each slope."""
    expansion = Expansion(run, ())
    terms = [[expansion.variables[n] for n in t] for t in expansion.terms().values()]
    numbers = (None, "scale", "center")
    if not terms or any(
        len(t) > 1 or t[0].transform not in numbers for t in terms if t
    ):
        raise unreadable(
            text,
            "what varies by group is the intercept or the slope of one number, as in "
            "(1 | g) or (0 + x | g); for a factor f within g, write (1 | g^f)",
        )
    return [term[0] if term else None for term in terms]


def _nested_groups(run: Sequence[Token], text: str) -> list[Key]:
    """The groups of ``g``, ``a^b`` or ``a:b``; ``a/b`` gives ``a`` and ``a^b``."""
    groups, pieces = [], []
    for nested in _split(run, "/"):
        pieces += [_key(piece, text) for piece in _split(nested, ":")]
        parts = dict.fromkeys(part for piece in pieces for part in piece.parts)
        groups.append(Key("^".join(piece.name for piece in pieces), tuple(parts)))
    return groups


def _without_offsets(
    products: Sequence[Term], text: str
) -> tuple[tuple[Term, ...], tuple[Variable, ...]]:
    terms, offsets = [], []
    for term in products:
        if all(factor.transform != OFFSET for factor in term.variables):
            terms.append(term)
        elif len(term.variables) == 1:
            offsets.append(dataclasses.replace(term.variables[0], transform=None))
        else:
            raise unreadable(
                text, "an offset cannot be in an interaction; add it with + offset(x)"
            )
    return tuple(terms), tuple(offsets)


def _with_partners(term: Term, intercept: bool, text: str) -> Term:
    """A smooth as the product of its variables, and any other term as it is."""
    if all(variable.transform not in SMOOTHS for variable in term.variables):
        return term
    if len(term.variables) > 1:
        raise unreadable(
            text,
            "a smooth cannot be in an interaction; write s(x, by=f) for a curve in each "
            "level or times a number, and te(x, z) for a surface",
        )
    (first,) = term.variables
    variables = (dataclasses.replace(first, partners=()), *first.partners)
    if first.transform == "te" and not intercept:
        raise unreadable(text, "te() needs the intercept; remove the '0 +' or '- 1'")
    if first.transform == "te" and len({v.expr for v in variables}) < len(variables):
        raise unreadable(text, "te() names a number twice")
    return Term.of(variables)


def _check_repeats(formula: Formula) -> None:
    outcomes = {outcome.expr for outcome in formula.response}
    terms = (*formula.terms, *formula.instruments)
    variables = [variable for term in terms for variable in term.variables]
    used = [(v.name, v.expr) for v in variables]
    used += [(unparse(v.times), v.times) for v in variables if v.times is not None]
    used += [(key.name, part) for key in formula.absorbed for part in key.parts]
    used += [(slope.name, slope.expr) for slope in formula.absorbed_slopes]
    used += [(key.name, part) for key in formula.groups for part in key.parts]
    used += [(e.slope.name, e.slope.expr) for e in formula.random if e.slope]
    for name, expr in used:
        if expr in outcomes:
            raise FormulaError(
                f"{shown(name)} is the response, so it cannot be on the right of '~' "
                "too: remove it there."
            )
    names = Counter(term.name for term in formula.terms)
    names["Intercept"] += formula.intercept
    for name, count in names.items():
        if count > 1:
            raise FormulaError(
                f"Two terms would be named {shown(name)}: wrap the column of that "
                "name in I(), or leave it out."
            )
