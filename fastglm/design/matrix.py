"""The frozen design: which columns a formula has, and how rows become a block."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np

from fastglm.design.coding import Piece, codings
from fastglm.design.curves import Curve
from fastglm.design.formula import Formula, RandomEffect, Term, Variable
from fastglm.design.layout import ABSORBED, VariableLayout
from fastglm.design.levels import Factor
from fastglm.design.pair_plan import PairPlan
from fastglm.design.rows import Rows, code_type
from fastglm.design.transforms import SMOOTHS
from fastglm.errors import FormulaError
from fastglm.expressions import unparse
from fastglm.kernels.block import Block
from fastglm.kernels.columns import recode
from fastglm.kernels.tabulated import MOST_LOOKED_UP, SharedEntries, Tabulated, Tensor

INTERCEPT = "Intercept"
# The term of a random effect's product.
RANDOM = -3
# From this many columns on, a spline is cheaper as its four values than as all of them.
SPARSE_SPLINE = 13
# Curves are tabulated from this many columns on; fewer are as quick written out.
LEAST_TABULATED = 4
# The ways to tabulate a product, which are all compared, triple with each curve.
MOST_TABULATED_CURVES = 3


class Product(NamedTuple):
    """One product of variables, and its columns `start:start + size` in a block.

    It has a column for every level, also those that the formula drops. `numbers` and
    `factors` are places in `Rows`. The first curve or factor varies slowest, and the
    curves slower than the factors.
    """

    term: int
    piece: Piece
    numbers: tuple[int, ...]
    curves: tuple[tuple[int, Curve], ...]
    factors: tuple[int, ...]
    cells: int
    start: int = 0

    @property
    def size(self) -> int:
        """The number of columns."""
        return self.cells * math.prod(curve.size for _, curve in self.curves)

    @property
    def local(self) -> bool:
        """Whether it is a spline that is kept as its values that are not zero."""
        if len(self.curves) != 1 or not self.curves[0][1].local:
            return False
        return bool(self.factors) or self.size >= SPARSE_SPLINE

    @property
    def dense(self) -> bool:
        """Whether its columns are among the dense ones."""
        return not self.factors and not self.local

    @property
    def is_spline(self) -> bool:
        """Whether it is a smooth, or multiplies splines and nothing else."""
        transforms = {variable.transform for variable, _ in self.piece}
        return bool(self.smooth) or transforms <= {"bs", "cr"}

    @property
    def smooth(self) -> str | None:
        """`"s"` or `"te"` if it is the product of a smooth term."""
        transform = self.piece[0][0].transform if self.piece else None
        return transform if transform in SMOOTHS else None

    @property
    def indicator(self) -> bool:
        """Whether its columns only mark the cells of factors."""
        return not self.numbers and not self.curves

    @property
    def span(self) -> slice:
        """Its columns in a block."""
        return slice(self.start, self.start + self.size)


class Columns(NamedTuple):
    """The named columns in order, each with its place in a block and its term.

    The intercept's term is -1.
    """

    names: list[str]
    indices: np.ndarray
    terms: np.ndarray


@dataclass(frozen=True, eq=False)
class Design:
    """A formula with all that was learned from the rows fitted.

    `factors` follows `layout.factors`. With `every_level`, as in a penalised fit, no term
    drops a reference, except the `free_terms`. Those are given by their indices, and are
    coded as in an unpenalised model of them alone. `pair_plan` only speeds up a fit with
    absorbed effects, and is not saved. The `empty` columns, cells of `i()` that no row
    fitted has, get no name.
    """

    layout: VariableLayout
    factors: tuple[Factor, ...]
    curves: Mapping[str, Curve]
    every_level: bool = False
    free_terms: tuple[int, ...] = ()
    pair_plan: PairPlan | None = None
    empty: tuple[int, ...] = ()

    @property
    def formula(self) -> Formula:
        """The parsed formula."""
        return self.layout.inputs.formula

    @property
    def constant(self) -> bool:
        """Whether the constant has a coefficient, named or among the absorbed effects."""
        return self.formula.intercept or self.formula.absorbs_intercept

    # Layout

    @property
    def spanning(self) -> frozenset[str]:
        """The names of the variables whose columns add up to the constant."""
        return frozenset(
            v.name
            for v in self.layout.inputs.predictors
            if v.transform == "cr"
            or (v.name in self.layout.factor_rows and v.transform != "i")
        )

    def _pieces(self) -> list[list[Piece]]:
        terms = self.formula.terms
        pieces = [[tuple((v, False) for v in term.variables)] for term in terms]
        if not (spanning := self.spanning):
            return pieces
        chosen = self.free_terms if self.every_level else range(len(terms))
        coded = [at for at in chosen if not terms[at].smooth]
        found = codings(
            [terms[at] for at in coded],
            self.constant,
            spanning,
            self.formula.instruments,
        )
        for at, own in zip(coded, found):
            _check_references(terms[at], own)
            pieces[at] = own
        return pieces

    def has_reference(self, factor: int) -> bool:
        """Whether the factor at this index has a level that the others are measured from."""
        variable = self.factors[factor].variable
        if variable.transform in (ABSORBED, "i"):
            return False
        return not self.every_level or all(
            at in self.free_terms
            for at, term in enumerate(self.formula.terms)
            if variable in term.variables
        )

    def _product(self, term: int, piece: Piece) -> Product:
        numbers, curves, factors = [], [], []
        for variable, _ in piece:
            name, layout = variable.name, self.layout
            if name in layout.factor_rows:
                factors.append(layout.factor_rows[name])
            if name in self.curves:
                curves.append((layout.number_rows[name], self.curves[name]))
            elif name not in layout.factor_rows or variable.times is not None:
                numbers.append(layout.number_rows[name])
        cells = math.prod(self.factors[at].size for at in factors)
        return Product(
            term, piece, tuple(numbers), tuple(curves), tuple(factors), cells
        )

    def _random_product(self, effect: RandomEffect) -> Product:
        at, piece = self.layout.group_rows[effect.group], ()
        own = self._product(RANDOM, ((effect.slope, False),) if effect.slope else piece)
        return own._replace(piece=piece, factors=(at,), cells=self.factors[at].size)

    @cached_property
    def products(self) -> list[Product]:
        """The terms' products in order, then absorbed effects, as term -2, or random ones.

        In a block, the dense products come first, and the largest random factor's last.
        """
        found = [
            self._product(term, piece)
            for term, pieces in enumerate(self._pieces())
            for piece in pieces
        ]
        for at, key in enumerate(self.formula.absorbed, len(self.layout.factor_rows)):
            numbers = [(self.layout.number_rows[slope.name],) for slope in key.slopes]
            found += [
                Product(-2, (), own, (), (at,), self.factors[at].size)
                for own in ([(), *numbers] if key.intercept else numbers)
            ]
        random = [self._random_product(effect) for effect in self.formula.random]
        found += random
        largest = max(
            (product.factors for product in random),
            key=lambda group: sum(p.size for p in random if p.factors == group),
            default=None,
        )
        ranks, start = [(not p.dense, p.factors == largest) for p in found], 1
        for at in sorted(range(len(found)), key=ranks.__getitem__):
            found[at] = found[at]._replace(start=start)
            start += found[at].size
        return found

    @property
    def absorbed(self) -> list[Product]:
        """The products of the absorbed effects: each factor's intercepts, then its slopes."""
        return [product for product in self.products if product.term == -2]

    def effect_name(self, effect: Product) -> str:
        """An absorbed product's name: `firm`, or `firm[[t]]` for slopes, as in fixest."""
        name = self.factors[effect.factors[0]].variable.name
        if effect.numbers:
            return f"{name}[[{list(self.layout.measures)[effect.numbers[0]]}]]"
        return name

    @cached_property
    def random(self) -> list[Product]:
        """The products of the formula's random effects, in their order."""
        return [product for product in self.products if product.term == RANDOM]

    @cached_property
    def eliminated(self) -> list[Product]:
        """Those of the group with the most columns, which a fit eliminates."""
        last = max(self.random, key=lambda product: product.start, default=None)
        return [p for p in self.random if last and p.factors == last.factors]

    def name_of(self, product: Product) -> str:
        """The name of a product's term, or of its absorbed or random effect."""
        if product.term == RANDOM:
            starts = [own.start for own in self.random]
            effect = self.formula.random[starts.index(product.start)]
            return f"({effect.name})" if effect.slope else f"(1 | {effect.name})"
        if product.piece:
            return self.formula.terms[product.term].name
        return self.effect_name(product)

    @cached_property
    def width(self) -> int:
        """The number of columns of a block."""
        return 1 + sum(product.size for product in self.products)

    @cached_property
    def leading(self) -> int:
        """The number of its columns that are the constant or dense."""
        return 1 + sum(product.size for product in self.products if product.dense)

    # Names

    @cached_property
    def columns(self) -> Columns:
        """The columns that have coefficients of their own."""
        named = self.formula.intercept and not self.formula.absorbs_intercept
        found = [(INTERCEPT, 0, -1)] * named
        for product in self.products:
            if product.piece:
                named_columns = self._numbered if product.smooth else self._named
                found += [(*column, product.term) for column in named_columns(product)]
        if empty := set(self.empty):
            found = [column for column in found if column[1] not in empty]
        names, indices, terms = zip(*found) if found else ((), (), ())
        return Columns(list(names), np.array(indices, int), np.array(terms, int))

    def names_at(self, indices: Sequence[int]) -> list[str]:
        """The names of the columns at these places, in any predictor."""
        if not len(indices):
            return []
        chosen = np.isin(self.columns.indices, np.array(indices) % self.width)
        return list(itertools.compress(self.columns.names, chosen))

    def _numbered(self, product: Product) -> Iterator[tuple[str, int]]:
        """A smooth's columns. The first of a `te()` is constant, and is not estimated."""
        name, skipped = product.piece[0][0].name, int(product.smooth == "te")
        levels = [f"[{n}]" for at in product.factors for n in self.factors[at].names]
        for cell, level in enumerate(levels or [""]):
            columns = range(product.start + cell, product.span.stop, product.cells)
            for number, column in enumerate(columns[skipped:], 1):
                yield f"{name}{level}[{number}]", column

    def _named(self, product: Product) -> Iterator[tuple[str, int]]:
        choices, within, across = [], product.cells, product.size
        for variable, drops in product.piece:
            if variable.name in self.layout.factor_rows:
                factor = self.factors[self.layout.factor_rows[variable.name]]
                within //= factor.size
                options = [(n, at * within) for n, at in _levels(factor, drops)]
            elif variable.name in self.curves:
                size = self.curves[variable.name].size
                across //= size
                options = [(n, at * across) for n, at in _parts(variable, size, drops)]
            else:
                options = [(variable.name, 0)]
            choices.append(options)
        for choice in itertools.product(*choices[::-1]):  # the first varies fastest
            name = ":".join(name for name, _ in choice[::-1])
            yield name, product.start + sum(step for _, step in choice)

    # Rows

    def settle(self, rows: Rows) -> Rows:
        """The rows with each code as a level of the design. Unseen labels become 0."""
        if not len(rows.codes):
            return rows
        factors = self.factors[: len(rows.codes)]
        codes = np.empty(rows.codes.shape, code_type(max(f.size for f in factors)))
        for factor, labels, local, out in zip(factors, rows.labels, rows.codes, codes):
            recode(local, np.maximum(factor.codes(labels), 0).astype(np.uint32), out)
        classes = (factors[-1].labels,) if self.layout.labelled else ()
        return replace(rows, codes=codes, labels=classes)

    @property
    def _predictors(self) -> slice:
        """The places of the predictors' numbers."""
        return slice(0, len(self.layout.measures))

    @cached_property
    def _direct(self) -> tuple[np.ndarray, np.ndarray] | None:
        """A block's `dense` and `slots`, if it can use the matrices of `Rows` as they are."""
        products = self.products
        if any(p.curves or len(p.numbers) > 1 or len(p.factors) > 1 for p in products):
            return None
        dense = [p.numbers[0] for p in products if p.dense]
        slots = [
            (p.factors[0], p.start, *(p.numbers or [-1])) for p in products if p.factors
        ]
        return np.array(dense, np.intp), _ordered(slots)

    @cached_property
    def _ends(self) -> tuple[int, ...]:
        """The column after each sparse product."""
        return tuple(sorted(p.span.stop for p in self.products if not p.dense))

    @cached_property
    def tensors(self) -> dict[int, Tensor]:
        """The products of curves that a fit's passes tabulate, by their first columns."""
        curves = {
            at: curve for product in self.products for at, curve in product.curves
        }
        margins = {at: c.margin(self.layout.tables.get(at)) for at, c in curves.items()}
        tensors = {}
        for product in self.products:
            own = [margin for at, _ in product.curves if (margin := margins[at])]
            if (
                len(own) == len(product.curves) <= MOST_TABULATED_CURVES
                and product.size >= LEAST_TABULATED * product.cells
            ):
                tensor = Tensor(product.start, tuple(own), product.cells)
                if tensor.forms[0].size <= MOST_LOOKED_UP:
                    tensors[product.start] = tensor
        return tensors

    @cached_property
    def row_values(self) -> int:
        """About how many numbers a row of a tabulated block takes."""
        count = self.leading + len(self.factors)
        for product in self.products:
            if tensor := self.tensors.get(product.start):
                # A table with a large factor may need the curves written out.
                count += max(tensor.forms[0].values, product.size // product.cells // 4)
                count -= product.size if product.dense else 0
        return count

    def block(self, rows: Rows, known: Mapping[int, np.ndarray] | None = None) -> Block:
        """Settled rows as a block. A factor has no effect where `known` says it is not."""
        if self._direct is None or known:
            return self._expand(rows, known or {}, {})
        dense, slots = self._direct
        numbers, codes, start = rows.numbers, rows.codes, rows.start
        if any(at < self._predictors.stop for at in rows.coded):
            numbers, start = rows.matrix(self._predictors), 0
            codes = np.ascontiguousarray(codes[:, rows.window])
        centre, window = np.zeros(len(dense)), (start, start + len(rows))
        return Block(
            numbers, dense, centre, codes, slots, *window, self.width, self._ends
        )

    def tabulated_block(self, rows: Rows) -> Block:
        """The same block for a fit's passes, with the `tensors` not written out."""
        if self.tensors and self.layout.tables.keys() <= rows.coded.keys():
            return self._expand(rows, {}, self.tensors)
        return self.block(rows)

    def _cells(self, rows: Rows, product: Product) -> np.ndarray | None:
        """Each row's combination of the levels of a product's factors, if it has any."""
        cell, kind = None, code_type(self.width)
        for at in product.factors:
            level = rows.codes[at, rows.window].astype(kind, copy=False)
            cell = level if cell is None else cell * kind(self.factors[at].size) + level
        return cell

    def _curve_numbers(self, rows: Rows, product: Product) -> tuple[np.ndarray, ...]:
        """The number under each of a product's curves, as codes if it has a table."""
        return tuple(
            rows.coded[at].codes[rows.window]
            if at in self.layout.tables
            else rows.number(at)
            for at, _ in product.curves
        )

    def _expand(
        self, rows: Rows, known: Mapping[int, np.ndarray], tensors: Mapping[int, Tensor]
    ) -> Block:
        """Evaluate the interactions, and the curves outside `tensors`, into new matrices."""
        number = cache(rows.number)
        numbers: list[np.ndarray] = []
        codes: list[np.ndarray] = []
        shared: SharedEntries = {}
        dense, slots, tabulated = [], [], []
        for product in self.products:
            scales = [number(at) for at in product.numbers]
            scales += [known[at] for at in product.factors if at in known]
            scale, cell = reduce(_times, scales, None), self._cells(rows, product)
            if tensor := tensors.get(product.start):
                own = self._curve_numbers(rows, product)
                tabulated.append(Tabulated(tensor, own, cell, scale, shared=shared))
                if product.dense:
                    dense += [-1] * product.size
                continue
            values = [scale]
            for at, curve in product.curves:
                if product.local:
                    parts, first = curve.nonzeros(number(at))
                    cell = first * product.cells + (0 if cell is None else cell)
                else:
                    parts = curve.columns(number(at))
                values = [_times(value, part) for value in values for part in parts]
            codes += [] if cell is None else [cell]
            for n, value in enumerate(values):
                row = -1 if value is None else len(numbers)
                numbers += [] if value is None else [value]
                if cell is None:
                    dense.append(row)
                else:
                    slots.append(
                        (len(codes) - 1, product.start + n * product.cells, row)
                    )
        return Block(
            np.array(numbers, float).reshape(len(numbers), len(rows)),
            np.array(dense, np.intp),
            np.zeros(len(dense)),
            np.array(codes, code_type(self.width)).reshape(len(codes), len(rows)),
            _ordered(slots),
            0,
            len(rows),
            self.width,
            self._ends,
            tuple(tabulated),
        )


def _times(value: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    return other if value is None else value * other


def _ordered(slots: list) -> np.ndarray:
    """Slots as a block takes them: those of ones first."""
    return np.array(sorted(slots, key=lambda slot: slot[2] >= 0), np.intp).reshape(
        -1, 3
    )


def _levels(factor: Factor, drops: bool) -> Iterator[tuple[str, int]]:
    variable, left_out = factor.variable, factor.left_out(drops)
    name = unparse(variable.expr) if variable.second else variable.name
    for at, level in enumerate(factor.names):
        if at not in left_out:
            yield f"{name}[{'T.' * drops}{level}]", at


def _parts(variable: Variable, size: int, drops: bool) -> list[tuple[str, int]]:
    """The named columns of a curve. The first of `bs` and `poly` is the intercept's."""
    if variable.transform in ("scale", "center"):
        return [(variable.name, 0)]
    natural = variable.transform == "cr"
    kept = range(drops or not natural, size)
    return [(f"{variable.name}[{at + natural}]", at) for at in kept]


def _check_references(term: Term, pieces: list[Piece]) -> None:
    dropping = {variable for piece in pieces for variable, drops in piece if drops}
    for variable in term.variables:
        idle = variable.ref is not None and variable not in dropping
        if idle and variable.transform != "i":
            raise FormulaError(
                f"The term {term.name} keeps every level, so its ref= would do "
                "nothing. Remove ref=, add the intercept or the other main effect, "
                f"or write i(factor, x, ref={variable.ref!r}) to leave that level out."
            )
