"""What the ordinal family asks of a formula."""

from fastglm.design.formula import Formula
from fastglm.errors import FormulaError
from fastglm.expressions import Kind, unparse


def check_ordinal(formula: Formula, kind: Kind) -> None:
    """Refuse a formula whose response, of this kind, has no order, or that lacks an intercept."""
    response, *others = formula.response
    if others:
        raise FormulaError(
            "The response of the ordinal family is one column. For counts, give each class "
            "a row of its own, and name the counts in freq_weights=."
        )
    if kind == "text" and response.levels is None:
        raise FormulaError(
            f"The response {response.name} is text, which has no order. Give one, lowest "
            f"first, as in C({unparse(response.expr)}, levels=['low', 'medium', 'high'])."
        )
    if response.min_count or response.missing_level:
        raise FormulaError(
            f"In {response.name}, pooled or missing values would have no place in the "
            "order of the classes. Leave out min_count= and missing=."
        )
    if not formula.intercept:
        raise FormulaError(
            "An ordinal model's thresholds take the place of its intercept, and cannot be "
            "removed. Leave out the 0 or the -1."
        )
