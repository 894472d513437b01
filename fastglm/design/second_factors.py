"""`i(f, g)` with a second factor, which only the columns' types can tell from a number."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastglm.design.formula import Formula, Variable
from fastglm.expressions import result_kind, unparse
from fastglm.expressions.resolving import Types


def with_second_factors(formula: Formula, types: Types) -> Formula:
    """The formula in which each `i(f, g)` of two factors is a product of two variables."""
    kinds = {name: own.values or own.kind or "number" for name, own in types.items()}

    def split(variables: Sequence[Variable]) -> Iterator[Variable]:
        for variable in variables:
            other, refs = variable.times, variable.second_refs
            if other is None or (refs is None and result_kind(other, kinds) != "text"):
                yield variable
                continue
            yield replace(variable, times=None, second_refs=None)
            first, *more = refs or (None,)
            name = f"{unparse(other)} of {variable.name}"
            yield Variable(name, other, "i", first, more_refs=tuple(more), second=True)

    terms = (replace(t, variables=tuple(split(t.variables))) for t in formula.terms)
    return replace(formula, terms=tuple(terms))
