"""A fit's inputs, rewritten once so that they say what the columns' types mean."""

from collections.abc import Iterator
from dataclasses import replace

from fastglm.design.formula import Key, RandomEffect, Variable
from fastglm.design.layout import Inputs
from fastglm.design.levels import level_name
from fastglm.design.second_factors import with_second_factors
from fastglm.expressions import Call, Column, Expr, Kind, Literal, resolve
from fastglm.expressions.resolving import Types, as_operand, float32_span, is_float32
from fastglm.expressions.tree import CONVERSIONS


def typed_inputs(inputs: Inputs, types: Types) -> tuple[Inputs, dict[str, Kind]]:
    """The inputs of a fit on columns of these types, and the columns' kinds.

    A model keeps the result, so that it scores alike however new rows are stored. A
    category of numbers becomes `C()` of a column of numbers, and an ordered category
    gets its `levels=`.
    """

    def variables(given: tuple[Variable, ...]) -> tuple[Variable, ...]:
        return tuple(_variable(variable, types) for variable in given)

    def number(variable: Variable) -> Variable:
        return replace(variable, expr=as_operand(variable.expr, types))

    def key(given: Key) -> Key:
        parts = tuple(resolve(part, types) for part in given.parts)
        return replace(given, parts=parts, slopes=variables(given.slopes))

    inputs = replace(inputs, formula=with_second_factors(inputs.formula, types))
    formula, response = inputs.formula, inputs.formula.response
    predictors = {v.name: v for v in variables(inputs.predictors)}
    formula = replace(
        formula,
        response=tuple(map(number, response)) if response[1:] else variables(response),
        terms=tuple(
            replace(term, variables=tuple(predictors[v.name] for v in term.variables))
            for term in formula.terms
        ),
        offsets=tuple(map(number, formula.offsets)),
        absorbed=tuple(map(key, formula.absorbed)),
        random=tuple(
            RandomEffect(key(e.group), e.slope and predictors[e.slope.name])
            for e in formula.random
        ),
    )
    typed = replace(
        inputs,
        formula=formula,
        weights=inputs.weights and number(inputs.weights),
        frequencies=inputs.frequencies and number(inputs.frequencies),
        clusters=tuple(map(key, inputs.clusters)),
        fold_by=inputs.fold_by and key(inputs.fold_by),
    )
    used = [v.expr for v in (*typed.predictors, *typed.response)]
    used += [part for k in (*typed.coded_keys, *typed.keys) for part in k.parts]
    as_text = {name for expr in used for name in _unconverted(expr)}
    kinds = {
        name: (None if name in as_text else own.values) or own.kind or "number"
        for name, own in types.items()
    }
    return typed, kinds


def _unconverted(expr: Expr) -> Iterator[str]:
    """The columns that a function takes as they are, as `fill_null(k, 'none')` does."""
    if isinstance(expr, Call) and expr.name not in (*CONVERSIONS, "is_null"):
        for arg in expr.args:
            yield from [arg.name] if isinstance(arg, Column) else _unconverted(arg)


def _variable(variable: Variable, types: Types) -> Variable:
    expr, transform = variable.expr, variable.transform
    if transform == "cut" and variable.breaks and is_float32(expr, types):
        # A value that is a break in float32 falls on the closed side of that break.
        side = max if variable.right else min
        breaks = tuple(side(float32_span(edge)) for edge in variable.breaks)
        breaks = tuple(dict.fromkeys(breaks))
        return replace(
            variable, expr=as_operand(expr, types), breaks=breaks, float32=True
        )
    if transform not in (None, "C", "i"):
        return replace(variable, expr=as_operand(expr, types))
    own = types.get(expr.name) if isinstance(expr, Column) else None
    if transform is None and own and own.values:
        transform = "C"
    return replace(
        variable,
        expr=resolve(expr, types),
        transform=transform,
        levels=variable.levels or _levels(expr, types),
        times=variable.times and as_operand(variable.times, types),
        float32=transform is not None and is_float32(expr, types),
    )


def _levels(expr: Expr, types: Types) -> tuple[str, ...] | None:
    """The names of an ordered category's levels. A new filling for its gaps is last."""
    match expr:
        case Column(name) if name in types and (order := types[name].order):
            return tuple(map(level_name, order))
        case Call("fill_null", (column, Literal(str() as filling))):
            levels = _levels(column, types)
            return levels and tuple(dict.fromkeys((*levels, level_name(filling))))
    return None
