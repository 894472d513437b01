"""Which factors of each term drop their reference level, so the design has full rank.

With ``g-`` for a factor less its reference, ``g`` spans ``1 + g-``. So a term spans a
part for each subset of its factors: ``a:b`` spans ``1 + a- + b- + a-:b-``. A term keeps
the parts that no earlier term spans, and merges ``p + p:g-`` back into ``p:g``. The
rule is patsy's, and the order of the pieces is formulaic's.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from fastglm.design.formula import Term, Variable

# The variables of a product in the order of its column names, each with True if it
# drops its reference level.
Piece: TypeAlias = tuple[tuple[Variable, bool], ...]
# Two bit sets over a term's variables: those in the part, and those that drop a level.
_Part: TypeAlias = tuple[int, int]


def codings(
    terms: Sequence[Term],
    intercept: bool,
    factors: frozenset[str],
    instruments: Sequence[Term] = (),
) -> list[list[Piece]]:
    """The pieces of each term. ``factors`` names the variables that span an intercept.

    What the ``instruments`` among the terms span does not count for the later terms.

    Examples
    --------
    >>> from fastglm.design.formula import parse_formula
    >>> (pieces,) = codings(parse_formula("y ~ a:b").terms, True, frozenset("ab"))
    >>> [[(variable.name, drops) for variable, drops in piece] for piece in pieces]
    [[('b', True)], [('a', True), ('b', False)]]
    """
    spanned: set[frozenset[str]] = {frozenset()} if intercept else set()
    names, in_first_stage, pieces = {term.name for term in instruments}, None, []
    for term in terms:
        earlier = spanned
        if term.name in names:
            earlier = in_first_stage = in_first_stage or set(spanned)
        parts = _merged(_new_parts(term, factors, earlier))
        pieces.append([_piece(term, part) for part in parts])
    return pieces


def _new_parts(
    term: Term, factors: frozenset[str], spanned: set[frozenset[str]]
) -> list[_Part]:
    """The term's parts that are not yet spanned, which it adds to ``spanned``."""
    names = [variable.name for variable in term.variables]
    reducible = sum(1 << at for at, name in enumerate(names) if name in factors)
    choices = [(at, None) if n in factors else (at,) for at, n in enumerate(names)]
    parts = []
    for choice in itertools.product(*choices):
        indices = [at for at in choice if at is not None]
        key = frozenset(names[at] for at in indices)
        if key not in spanned:
            spanned.add(key)
            members = sum(1 << at for at in indices)
            parts.append((members, members & reducible))
    return parts


def _merged(parts: Iterable[_Part]) -> list[_Part]:
    """Apply ``p + p:g- = p:g`` until it applies no more, smallest parts first."""
    kept: list[_Part] = []
    for members, reduced in sorted(parts, key=lambda part: part[0].bit_count()):
        for other in kept:
            extra = members ^ other[0]
            if (
                extra.bit_count() == 1
                and extra & reduced
                and reduced ^ extra == other[1]
            ):
                kept.remove(other)
                kept = _merged([*kept, (members, other[1])])
                break
        else:
            kept.append((members, reduced))
    return kept


def _piece(term: Term, part: _Part) -> Piece:
    members, reduced = part
    return tuple(
        (variable, bool(reduced >> at & 1))
        for at, variable in enumerate(term.variables)
        if members >> at & 1
    )
