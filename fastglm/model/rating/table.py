"""A model with a log link as a base rate times one relativity from each table."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fastglm.design.matrix import Product
from fastglm.errors import ArgumentError, FitWarning
from fastglm.expressions import Expr, kind_of
from fastglm.files import check_output
from fastglm.model import grids
from fastglm.model.rating.axes import Axes, key_name
from fastglm.model.state import State
from fastglm.model.tables import critical_value
from fastglm.sources.places import Place

RESULTS = ("relativity", "lower", "upper")
# `print` shows this many rows of each table.
_PRINTED_ROWS = 60


@dataclass(frozen=True, eq=False, repr=False)
class RatingTable:
    """What `Model.rating_table` returns.

    Attributes
    ----------
    base
        The rate per unit of exposure, where every relativity is 1.
    tables
        By their columns joined with `:`, tables of those columns, `relativity`, `lower`
        and `upper`. The intervals are those of the ratio to the table's base row.
    facts
        The formula, the family and the like, which the workbook states.

    Examples
    --------
    >>> import fastglm, pandas as pd
    >>> data = pd.DataFrame({"claims": [1, 3, 6, 6], "fuel": ["a", "a", "b", "b"]})
    >>> rating = fastglm.fit("claims ~ fuel", data, family="poisson").rating_table()
    >>> round(rating.base, 3), rating.tables["fuel"].relativity.round(3).tolist()
    (2.0, [1.0, 3.0])
    """

    base: float
    tables: dict[str, pd.DataFrame]
    facts: dict[str, str]
    _input_places: tuple[Place, ...] = ()

    def __repr__(self) -> str:
        return self.to_string(_PRINTED_ROWS)

    def to_string(self, max_rows: int | None = None) -> str:
        """The base rate and the tables, as text."""
        tables = (
            table.to_string(index=False, max_rows=max_rows)
            for table in self.tables.values()
        )
        return "\n\n".join([f"Base rate: {self.base:.6g}", *tables])

    def to_excel(self, path: str | os.PathLike[str]) -> None:
        """Write a workbook: a sheet with the base rate, and then one for each table.

        It needs the `tables` extra, and replaces only a workbook that it wrote itself.
        """
        from fastglm.model.rating import workbook

        check_output(path, "workbook", self._input_places or None)
        workbook.write(self.base, self.tables, self.facts, path)


class _Table:
    """The rows of one table, and their part `eta` of the linear predictor."""

    def __init__(
        self, state: State, axes: Axes, keys: Sequence[Expr], products: list[Product]
    ) -> None:
        self.state, self.products, self.listings = state, products, axes.rows(keys)
        self.name = ":".join(map(key_name, keys))
        if clash := set(RESULTS).intersection(map(key_name, keys)):
            raise ArgumentError(
                f"A rating table has its own column {min(clash)!r}. Rename the data's."
            )
        points = {key: listing.points for key, listing in self.listings.items()}
        self.matrix, self.levels = grids.grid_rows(state.design, products, points)
        self.random = [p for p in products if p in state.design.random]
        # A new level of a random effect is zero. Any other factor needs a level.
        self.factors = {
            at for p in products if p not in self.random for at in p.factors
        }
        unseen = np.zeros(self.matrix.shape[0], bool)
        for at in self.factors:
            unseen |= self.levels[at] < 0
        self.listed = ~unseen | any(key in axes.given for key in keys)
        self.eta = self.matrix @ state.plain[0]
        self.eta[unseen | grids.undetermined(state, products, self.matrix)] = np.nan
        if not np.isfinite(self.eta).any():
            raise ArgumentError(
                f"The model has no rate for any value listed for {self.name}. Give "
                "grid= values like those that were fitted."
            )

    def _base_row(self) -> int:
        """The row with a rate that has most factors at their reference, and then its
        numbers nearest the middle of their lists; a flag is off.
        """
        factors = self.state.design.factors
        away = np.zeros(len(self.eta))
        for at in self.factors:
            away += self.levels[at] != factors[at].reference
        distance = np.zeros(len(self.eta))
        for listing in self.listings.values():
            if kind_of(listing.points.type) != "text":
                ranks, values = pd.factorize(listing.points.to_pandas(), sort=True)
                distance += np.abs(ranks - (len(values) - 1) // 2) / len(values)
        return int(np.lexsort([distance, away, ~np.isfinite(self.eta)])[0])

    def against_base(self, reach: float) -> tuple[float, pd.DataFrame]:
        """The base row's predictor without any random effect, and the table."""
        state, base = self.state, self.matrix[[self._base_row()]]
        for effect in self.random:
            base.data[np.isin(base.indices, np.r_[effect.span])] = 0
        (base_eta,) = base @ state.plain[0]
        errors = self._errors(grids.less_row(self.matrix, base))
        eta = self.eta - base_eta
        errors[~np.isfinite(eta)] = np.nan
        columns = {key_name(key): own.shown for key, own in self.listings.items()}
        ends = np.exp([eta, eta - reach * errors, eta + reach * errors])
        table = pd.DataFrame(columns | dict(zip(RESULTS, ends)))
        return base_eta, table[self.listed].reset_index(drop=True)

    def _errors(self, contrasts: Any) -> np.ndarray:
        """NaN with effects that have no covariance, except for a lone random effect."""
        state = self.state
        if self.random and len(self.products) == 1 and state.random:
            (effect,) = self.random
            errors = state.random.std_errors[state.design.random.index(effect)]
            return abs(contrasts[:, effect.span]) @ errors
        if any(product.term < 0 for product in self.products):
            return np.full(len(self.eta), np.nan)
        return grids.contrast_errors(state, contrasts)


def _take_limits(state: State, tables: Sequence[_Table]) -> None:
    """Give a relativity of zero to the rows that separation takes to a rate of zero.

    A direction's move is a sum over the tables. If its greatest value is zero, a row is
    at the limit just when some table is below its own greatest.
    """

    def is_pushed(move: np.ndarray) -> np.ndarray:
        return state.family.at_limit(np.zeros((1, len(move))), move[None])[0] != 0

    for limit in state.predictor.recession:
        (direction,) = state.predictor.basis.to_plain(limit)
        greatest = direction[0]
        for table in tables:
            move = table.matrix @ direction
            top = move[np.isfinite(table.eta)].max()
            table.eta[is_pushed(move - top) & ~np.isnan(table.eta)] = -np.inf
            greatest += top
        if is_pushed(np.array([greatest]))[0]:
            names = ", ".join(state.design.names_at(list(state.separated))[:5])
            raise ArgumentError(
                f"No rating table reproduces this model, which is separated in {names}. "
                "Merge the levels that have no events, or add a penalty."
            )


def _warn_of_shared_directions(state: State, tables: Sequence[_Table]) -> None:
    shared = np.ones(len(state.null_space), bool)
    for table in tables:
        shared &= ~grids.confined_directions(state, table.products)
    if shared.any():
        terms = dict.fromkeys(np.array(state.null_space_terms)[shared])
        warnings.warn(
            f"The fit cannot tell apart the effects of {'; '.join(list(terms)[:5])}. Their "
            "relativities hold only together, in combinations like those fitted.",
            FitWarning,
            stacklevel=4,
        )


def _facts(state: State, level: float) -> dict[str, str]:
    formula = state.design.formula
    facts = {
        "Formula": " ".join(formula.text.split()),
        "Family": f"{state.family}, log link",
        "Rows fitted": f"{state.statistics.nobs:,.15g}",
        "Left out of the rate": ", ".join(offset.name for offset in formula.offsets),
        "Intervals": f"{100 * level:g}%, against the base" if state.covariance else "",
    }
    return {name: value for name, value in facts.items() if value}


def rating_table(
    state: State, grid: Mapping[str, Any] | None, level: float
) -> RatingTable:
    """See `Model.rating_table`."""
    family = state.family
    if family.link != "log" or family.is_multiclass:
        has = "several classes" if family.is_multiclass else f"the {family.link} link"
        raise ArgumentError(
            "A rating table multiplies relativities, so it needs one rate under the log "
            f"link, and this model has {has}. Use table() or to_sql()."
        )
    if grid is not None and not isinstance(grid, Mapping):
        raise ArgumentError("grid= is a dict of lists, such as {'age': range(18, 91)}.")
    reach, axes = critical_value(state, level), Axes(state.design, grid or {})
    with np.errstate(all="ignore"):
        tables = [_Table(state, axes, *item) for item in axes.tables().items()]
        _take_limits(state, tables)
        found = {table.name: table.against_base(reach) for table in tables}
    _warn_of_shared_directions(state, tables)
    base = np.exp(state.plain[0, 0] + sum(eta for eta, _ in found.values()))
    frames = {name: frame for name, (_, frame) in found.items()}
    return RatingTable(float(base), frames, _facts(state, level), state.input_places)
