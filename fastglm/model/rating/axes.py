"""Which columns each table of a tariff is looked up by, and the values that it lists."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fastglm.design.column_values import FEW_VALUES
from fastglm.design.formula import Variable
from fastglm.design.layout import BINNED
from fastglm.design.levels import JOINT, OTHER, Factor, float32_digits
from fastglm.design.matrix import Design, Product
from fastglm.errors import ArgumentError, suggestion
from fastglm.expressions import (
    Call,
    Column,
    Expr,
    Kind,
    columns,
    kind_of,
    result_kind,
    unparse,
)
from fastglm.expressions.syntax import column_name, tokens
from fastglm.model.grids import expressions, variables_of

# The rows of a sheet in Excel, less its heading.
MOST_ROWS = 2**20 - 1
_PART_TYPES = {"integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


class Listing(NamedTuple):
    """The values at which a key is evaluated, and how a table shows them.

    They differ for a band, and for `(other)`, where any one value stands for all.
    """

    points: pa.Array
    shown: pd.Series

    @classmethod
    def of(cls, points: pa.Array) -> "Listing":
        """Values that are shown as they are."""
        return cls(points, points.to_pandas())

    def take(self, indices: np.ndarray) -> "Listing":
        """The values at these positions."""
        shown = self.shown.take(indices).reset_index(drop=True)
        return Listing(self.points.take(indices), shown)


def key_name(key: Expr) -> str:
    """A key as a table's column."""
    return key.name if isinstance(key, Column) else unparse(key)


class Axes:
    """The keys of a design's terms: columns, or expressions of columns with no list.

    So `I(x > 3)` is looked up by `x` if that has few values, and else by `x > 3`.
    """

    def __init__(self, design: Design, grid: Mapping[str, Any]) -> None:
        self._design, self._kinds = design, design.layout.kinds
        self._variables = [v for p in design.products for v in variables_of(design, p)]
        self._exprs = list(
            dict.fromkeys(part for v in self._variables for part in expressions(v))
        )
        names = dict.fromkeys(name for expr in self._exprs for name in columns(expr))
        known = {key_name(key): key for key in [*self._exprs, *map(Column, names)]}
        for name in grid:
            if name not in known:
                raise ArgumentError(
                    f"grid= names {name!r}, which no term of the model uses."
                    f"{suggestion(str(name), known)}"
                )
        self.given = {known[n]: self._checked(known[n], x) for n, x in grid.items()}
        found = {Column(name): self._values(Column(name)) for name in names}
        self._listed: dict[Expr, Listing] = {
            key: own for key, own in found.items() if own
        }

    def _checked(self, key: Expr, given: Any) -> Listing:
        name, points = key_name(key), None
        if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
            with suppress(pa.ArrowException, TypeError):
                points = pc.unique(pa.array(list(given), from_pandas=True))
        if points is None or points.null_count == len(points):
            raise ArgumentError(f"grid= needs a list of values for {name}.")
        now, then = (
            kind if kind in ("text", "time", "duration") else "number"
            for kind in (kind_of(points.type), result_kind(key, self._kinds))
        )
        # A category has the kind of text, whatever its values are.
        if now != then and then != "text":
            raise ArgumentError(
                f"grid= gives {now} values for {name}, which is a {then}."
            )
        return Listing.of(points)

    def _values(self, key: Expr) -> Listing | None:
        """The values that a key has in the grid or had in the fit, if they are known."""
        kind = result_kind(key, self._kinds)
        if key in self.given:
            return self.given[key]
        fitted = self._design.layout.column_values
        if isinstance(key, Column) and key.name in fitted:
            points = pa.array(fitted[key.name], from_pandas=True)
            whole = kind == "integer" and not (fitted[key.name] % 1 > 0).any()
            return Listing.of(points.cast(pa.int64()) if whole else points)
        factors = [f for f in self._factors if key in expressions(f.variable)]
        # A factor that pools its rare levels lists fewer than one that does not.
        for factor in sorted(factors, key=lambda factor: factor.pooled):
            if len(expressions(factor.variable)) > 1:
                return Listing.of(pc.unique(self._parts(factor)[key].points))
            if factor.variable.transform not in BINNED:
                return _levels(factor)
        if kind != "boolean":
            return None
        takes_missing = any(_takes_missing(expr, key) for expr in self._exprs)
        return Listing.of(
            pa.array([False, True, None] if takes_missing else [False, True])
        )

    @property
    def _factors(self) -> list[Factor]:
        return [f for f in self._design.factors if f.variable in self._variables]

    def _parts(self, factor: Factor) -> dict[Expr, Listing]:
        """The columns of `a^b`, with a row for each combination that was fitted."""
        split, found = pc.split_pattern(factor.labels, JOINT), {}
        for at, part in enumerate(expressions(factor.variable)):
            points = pc.list_element(split, at)
            with suppress(KeyError, pa.ArrowInvalid):  # it stays text
                points = points.cast(_PART_TYPES[result_kind(part, self._kinds)])
            found[part] = Listing.of(points)
        return found

    def _keys(self, variable: Variable) -> list[Expr]:
        keys: list[Expr] = []
        for expr in expressions(variable):
            own = [Column(name) for name in columns(expr)]
            listed = expr not in self.given and all(c in self._listed for c in own)
            keys += own if own and listed else [expr]
        return keys

    def tables(self) -> dict[tuple[Expr, ...], list[Product]]:
        """The products that share keys, by those keys, all in the formula's order."""
        groups: dict[frozenset[Expr], list[Product]] = {}
        place: dict[Expr, tuple[int, int]] = {}
        right = self._design.formula.text.partition("~")[2]
        words = [column_name(t[0]) for t in tokens(right) if t.lastgroup == "name"]
        for product in self._design.products:
            keys = [
                k for v in variables_of(self._design, product) for k in self._keys(v)
            ]
            for key in keys:
                used = (words.index(name) for name in columns(key) if name in words)
                place.setdefault(key, (min(used, default=len(words)), len(place)))
            tied = [other for other in groups if not other.isdisjoint(keys)]
            products = [earlier for other in tied for earlier in groups.pop(other)]
            groups[frozenset(keys).union(*tied)] = [*products, product]
        ordered = {
            tuple(sorted(k, key=place.__getitem__)): p for k, p in groups.items()
        }
        return dict(sorted(ordered.items(), key=lambda item: place[item[0][0]]))

    def _listing(self, key: Expr) -> Listing:
        if listing := self._listed.get(key) or self._values(key):
            return listing
        users = [v for v in self._variables if key in expressions(v)]
        if all(v.transform in BINNED and v.right == users[0].right for v in users):
            return _bands([f for f in self._factors if f.variable in users])
        names = [name for name in columns(key) if Column(name) not in self._listed]
        raise ArgumentError(
            f"A rating table needs the values to list for {' and '.join(names)}. The "
            f"model keeps those of a number with at most {FEW_VALUES:,}, if they repeat. "
            "Give the others with grid=."
        )

    def rows(self, keys: Sequence[Expr]) -> dict[Expr, Listing]:
        """Every combination of the keys' values; for `a^b`, those that were fitted."""
        blocks: list[dict[Expr, Listing]] = []
        free = [key for key in keys if key not in self.given]
        for factor in self._factors:
            parts = expressions(factor.variable)
            if len(parts) > 1 and all(part in free for part in parts):
                blocks.append(self._parts(factor))
                free = [key for key in free if key not in parts]
        covered = {key for block in blocks for key in block}
        blocks += [{key: self._listing(key)} for key in keys if key not in covered]
        blocks.sort(key=lambda block: min(map(keys.index, block)))
        sizes = [len(next(iter(block.values())).points) for block in blocks]
        if len(blocks) > 1 and (count := np.prod(sizes, dtype=float)) > MOST_ROWS:
            raise ArgumentError(
                f"The table of {':'.join(map(key_name, keys))} would have {count:,.0f} "
                f"rows, and the limit is {MOST_ROWS:,}. List fewer values with grid=."
            )
        indices = np.indices(sizes).reshape(len(sizes), -1)
        found = {
            key: listing.take(own)
            for block, own in zip(blocks, indices)
            for key, listing in block.items()
        }
        return {
            key: _in_own_type(found[key], result_kind(key, self._kinds)) for key in keys
        }


def _takes_missing(expr: Expr, key: Expr) -> bool:
    """Whether an expression gives a missing value of the key a meaning."""
    if not isinstance(expr, Call):
        return False
    if expr.name in ("fill_null", "is_null") and key in expr.args:
        return True
    return any(_takes_missing(arg, key) for arg in expr.args)


def _in_own_type(listing: Listing, kind: Kind) -> Listing:
    """A listing that shows dates as dates, and float32's values with its own digits."""
    shown, points = listing.shown, listing.points
    if kind == "time" and kind_of(points.type) == "text":
        with suppress(ValueError):  # with `(other)`, or several offsets, they stay text
            shown = pd.to_datetime(shown, format="ISO8601")
    elif shown.dtype == np.float64:
        single = shown.astype(np.float32)
        if single.astype(float).equals(shown) and not float32_digits(points).equals(
            points
        ):
            shown = single
    return Listing(points, shown)


def _levels(factor: Factor) -> Listing:
    """Each value that has a level, and then `(other)` for all the rest."""
    labels, levels = factor.members if factor.variable.groups else (factor.labels, None)
    if levels is not None:
        labels = labels.take(np.argsort(levels, kind="stable"))
    if factor.variable.float32 and pa.types.is_floating(labels.type):
        labels = labels.cast(pa.float32(), safe=False)
    if not factor.pooled:
        return Listing.of(labels)
    shown = pd.Series([*labels.to_pylist(), OTHER], dtype=object)
    taken = set(shown)
    candidates = [OTHER] if kind_of(labels.type) == "text" else range(len(labels) + 1)
    unlisted = next(x for x in candidates if x == OTHER or x not in taken)
    stand_in = pa.array([unlisted]).cast(labels.type)
    return Listing(pa.concat_arrays([labels, stand_in]), shown)


def _bands(factors: Sequence[Factor]) -> Listing:
    """The intervals within which none of these binned factors changes."""
    edges: set[float] = set()
    for factor in factors:
        breaks = list(factor.breaks or ())
        if factor.variable.transform == "qcut":
            breaks = [-np.inf, *breaks[1:-1], np.inf]
        edges.update(breaks)
    right = factors[0].variable.right
    bands = pd.IntervalIndex.from_breaks(sorted(edges), "right" if right else "left")
    closed_ends = np.nan_to_num(np.array(bands.right if right else bands.left, float))
    return Listing(pa.array(closed_ends), pd.Series(bands))
