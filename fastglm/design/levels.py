"""Factors: labels to codes, and the levels that a fit learns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fastglm.design.formula import Variable
from fastglm.design.tallies import Tally
from fastglm.design.transforms import JOINT, MISSING, OTHER, level_name
from fastglm.errors import DataError, FormulaError, suggestion
from fastglm.expressions import kind_of
from fastglm.expressions.arrays import numbers, present, valid, values, wrap
from fastglm.expressions.text import composed, nfc
from fastglm.expressions.times import days

__all__ = [
    "JOINT",
    "MISSING",
    "OTHER",
    "Factor",
    "encode",
    "encode_together",
    "float32_digits",
    "in_order",
    "learn_factor",
    "level_name",
    "positions",
]

# A long whole float among the parts of a label of `a^b`, as models of format 1 spell it.
_WITH_EXPONENT = rf"(?<![^{JOINT}])-?\d(\.\d+)?e\+1\d(?![^{JOINT}])"

# Exposures this close are a tie that the order of summing has blurred. The first wins.
_TIED_EXPOSURE = 1e-12

# Each row's code, the labels that they index, and the rows that have none, if any.
Encoded = tuple[np.ndarray, pa.Array, np.ndarray | None]


def encode(array: pa.Array, missing_level: bool = False) -> Encoded:
    """Codes for any column. With `missing_level`, null is a label like the others."""
    if pa.types.is_null(array.type):
        array = array.cast(pa.string())
    if not pa.types.is_dictionary(array.type):
        array = array.dictionary_encode()
    labels, codes = _plain(array.dictionary), values(array.indices)
    if not array.null_count and present(labels).all():
        return codes, labels, None
    known = present(array)
    if missing_level:
        codes = np.where(known, codes.astype(np.int64), len(labels))
        return codes, pa.concat_arrays([labels, pa.nulls(1, labels.type)]), None
    return np.where(known, codes, 0), labels, ~known


def _plain(labels: pa.Array) -> pa.Array:
    """Labels in the widest type of their kind, so that batches agree."""
    kind = labels.type
    if pa.types.is_floating(kind):
        return wrap(values(labels).astype(float) + 0.0, valid(labels))  # -0 is 0
    if pa.types.is_integer(kind):
        return labels if kind == pa.uint64() else labels.cast(pa.int64())
    if pa.types.is_duration(kind):
        return days(labels)
    if pa.types.is_timestamp(kind):  # no trailing zeros, which depend on the unit
        zeros = r" 00:00:00(?:\.0+)?$|(?:\.0+|(\.\d*[1-9])0+)($|[Z+-])"
        return pc.replace_substring_regex(labels.cast(pa.string()), zeros, r"\1\2")
    return labels if pa.types.is_boolean(kind) else labels.cast(pa.string())


def encode_together(arrays: Sequence[pa.Array]) -> Encoded:
    """Codes for the observed combinations of several columns."""
    codes, labels, absent = encode(arrays[0])
    for array in arrays[1:]:
        more, names, lacking = encode(array)
        if absent is not None or lacking is not None:
            absent = np.any([m for m in (absent, lacking) if m is not None], axis=0)
            if absent.all():
                break
        pairs = wrap(codes.astype(np.int64) * len(names) + more).dictionary_encode()
        left, right = np.divmod(values(pairs.dictionary), len(names))
        parts = (labels.take(wrap(left)), names.take(wrap(right)))
        labels = pc.binary_join_element_wise(*map(_as_text, parts), JOINT)
        codes = values(pairs.indices)
    return codes, labels, absent


def _as_text(labels: pa.Array) -> pa.Array:
    """Labels as text. A whole float is spelled as the integer that it equals."""
    texts = labels.cast(pa.string())
    if not pa.types.is_floating(labels.type):
        return texts
    x = numbers(labels)
    whole = (x == np.floor(x)) & (np.abs(x) < 2.0**63)
    integers = wrap(np.where(whole, x, 0).astype(np.int64))
    return pc.if_else(wrap(whole), integers.cast(pa.string()), texts)


def float32_digits(labels: pa.Array) -> pa.Array:
    """Each number as the shortest decimal with the same float32: 0.1 for 0.10000000149."""
    single = labels.cast(pa.float64(), safe=False).cast(pa.float32(), safe=False)
    return single.cast(pa.string()).cast(pa.float64())


def _canonical(variable: Variable, labels: pa.Array) -> pa.Array:
    """The label of each one's level: text in NFC, and float32 in its own digits."""
    is_number = kind_of(labels.type) in ("number", "integer")
    if variable.float32 and is_number and variable.transform != "cut":
        return float32_digits(labels)
    return composed(labels)


def positions(labels: pa.Array, among: pa.Array) -> np.ndarray:
    """Where each label stands in `among`, or -1. Numbers match by value."""
    if labels.type != among.type:
        places = {label: at for at, label in enumerate(among.to_pylist())}
        return np.array([places.get(label, -1) for label in labels.to_pylist()], int)
    found = pc.index_in(labels, among, skip_nulls=False)
    return np.where(valid(found), values(found), -1)


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor's levels, in order: its `labels`, and then `(other)` if it is `pooled`.

    The labels of a binned variable count its intervals between `breaks`. A merged level
    has the label of one of its members.
    """

    variable: Variable
    labels: pa.Array
    pooled: bool
    reference: int
    rows: np.ndarray
    exposure: np.ndarray
    breaks: tuple[float, ...] | None = None

    @property
    def size(self) -> int:
        """The number of levels."""
        return len(self.labels) + self.pooled

    @cached_property
    def names(self) -> list[str]:
        """Each level as column names spell it."""
        names = [self.spell(label) for label in self.labels.to_pylist()]
        return [*names, OTHER] if self.pooled else names

    @cached_property
    def _bands(self) -> list[str]:
        return _intervals(self.variable, self.breaks) if self.breaks else []

    @cached_property
    def _in_plain_digits(self) -> pa.Array | None:
        """The labels of `a^b` with long ids written out, if any has an exponent."""
        if self.labels.type != pa.string() or not (
            pc.any(pc.match_substring(self.labels, "e+1")).as_py()
        ):
            return None
        return pa.array(
            re.sub(_WITH_EXPONENT, lambda found: f"{float(found[0]):.0f}", label)
            if label and JOINT in label
            else label
            for label in self.labels.to_pylist()
        )

    def index(self, level: object) -> int:
        """The place of a level that the formula names."""
        wanted = nfc(level_name(level))
        if wanted not in self.names:
            raise FormulaError(
                f"{self.variable.name} has no level {level!r} in the rows fitted."
                f"{suggestion(wanted, self.names)} Its levels start with "
                f"{', '.join(map(repr, self.names[:5]))}."
            )
        return self.names.index(wanted)

    def left_out(self, drops: bool) -> list[int]:
        """The levels without a column, in a product that `drops` a reference or not."""
        variable = self.variable
        if drops or (variable.transform == "i" and variable.ref is not None):
            return [self.reference, *map(self.index, variable.more_refs)]
        return []

    def spell(self, label: Any) -> str:
        """The name of a label."""
        if self._bands:
            return self._bands[label]
        name = level_name(label)
        return self._groups.get(name, name)

    @cached_property
    def _groups(self) -> dict[str, str]:
        return _group_names(self.variable)

    @property
    def merges(self) -> bool:
        """Whether a level may stand for several values."""
        return self.pooled or bool(self._groups)

    @cached_property
    def members(self) -> tuple[pa.Array, np.ndarray]:
        """Every label that has a level, with that level. `groups=` may list unseen ones."""
        level_of = {name: at for at, name in enumerate(self.names)}
        own = set(map(level_name, self.labels.to_pylist()))
        labels, levels = [self.labels], list(range(len(self.labels)))
        for member, name in self._groups.items():
            if name in level_of and member not in own:
                with suppress(pa.ArrowInvalid):  # no value of this column is spelled so
                    labels.append(pa.array([member]).cast(self.labels.type))
                    levels.append(level_of[name])
        return pa.concat_arrays(labels), np.array(levels, int)

    def codes(self, labels: pa.Array) -> np.ndarray:
        """The level of each label, or -1 for one that the fit did not see."""
        known = self.members[0] if self._groups else self.labels
        found = positions(labels, known)
        if (found < 0).any():
            again = positions(_canonical(self.variable, labels), known)
            found = np.where(found < 0, again, found)
        if self._groups:
            found = np.r_[self.members[1], -1][found]
        if (found < 0).any() and self._in_plain_digits is not None:
            found = np.where(found < 0, positions(labels, self._in_plain_digits), found)
        return np.where(found < 0, self.size - 1, found) if self.pooled else found


def _group_names(variable: Variable) -> dict[str, str]:
    """The merged level of each name that `groups=` lists."""
    return {m: name for name, members in variable.groups or () for m in members}


def _intervals(variable: Variable, breaks: tuple[float, ...]) -> list[str]:
    if variable.labels:
        if len(variable.labels) != len(breaks) - 1:
            raise DataError(
                f"Tied values leave {variable.name} only {len(breaks) - 1} bands for its "
                "labels. Leave out labels=, or give the breaks to cut()."
            )
        return list(variable.labels)
    if variable.float32:
        breaks = tuple(float32_digits(pa.array(breaks)).to_pylist())
    digits = 15 if variable.transform == "cut" else 4
    while len({f"{edge:.{digits}g}" for edge in breaks}) < len(set(breaks)):
        digits += 1
    edges = [level_name(float(f"{edge:.{digits}g}")) for edge in breaks]
    pattern = "({}, {}]" if variable.right else "[{}, {})"
    names = [pattern.format(*pair) for pair in pairwise(edges)]
    if variable.transform == "qcut":
        names[0] = "[" + names[0][1:]
    return names


def learn_factor(
    variable: Variable,
    tally: Tally,
    largest: bool = False,
    breaks: tuple[float, ...] | None = None,
) -> Factor:
    """Order the labels, pool the rare ones and choose the reference."""
    tally = _by_level(variable, tally)
    order = _order(variable, tally.labels)
    if variable.groups:
        tally, order = _merged(variable, tally, order)
    rare = tally.sums[0, order] < (variable.min_count or 0)
    sums = tally.sums[:, order[~rare]]
    if pooled := bool(rare.any()) or tally.rare is not None:
        other = tally.sums[:, order[rare]].sum(axis=1)
        sums = np.c_[sums, other if tally.rare is None else other + tally.rare]
    labels = tally.labels.take(wrap(order[~rare]))
    most = int(np.argmax(sums[1] >= sums[1].max() * (1 - _TIED_EXPOSURE)))
    reference = most if largest else 0
    factor = Factor(variable, labels, pooled, reference, sums[0], sums[1], breaks)
    if (pooled and OTHER in factor.names[:-1]) or (
        labels.null_count and factor.names.count(MISSING) > 1
    ):
        raise DataError(
            f"{variable.name} already has a level named {OTHER} or {MISSING}, which its "
            "options would repeat. Rename that level."
        )
    if variable.ref is None:
        return factor
    reference, *_ = map(factor.index, (variable.ref, *variable.more_refs))
    return Factor(variable, labels, pooled, reference, sums[0], sums[1], breaks)


def _by_level(variable: Variable, tally: Tally) -> Tally:
    """The tally with one label for those that are the same level."""
    labels = _canonical(variable, tally.labels)
    if labels is tally.labels:
        return tally
    levels = labels.dictionary_encode(null_encoding="encode")
    codes, size = values(levels.indices), len(levels.dictionary)
    sums = np.array([np.bincount(codes, row, size) for row in tally.sums])
    return tally._replace(labels=levels.dictionary, sums=sums)


def _merged(
    variable: Variable, tally: Tally, order: np.ndarray
) -> tuple[Tally, np.ndarray]:
    """The tally with each group's sums under one member, and the order of the levels.

    Text is sorted by the new names. Under any other order, a group stands where its first
    member does. A level that already has a group's name joins it.
    """
    groups, labels = _group_names(variable), tally.labels.to_pylist()
    names = list(map(level_name, labels))
    if groups.keys().isdisjoint(names):
        raise FormulaError(
            f"None of the values in the groups of {variable.name} is in the rows fitted. "
            f"Its levels start with {', '.join(repr(names[at]) for at in order[:5])}."
        )
    members: dict[str, list[int]] = {}
    for at in order.tolist():
        members.setdefault(groups.get(names[at], names[at]), []).append(at)
    sums, first = tally.sums.copy(), {}
    for name, places in members.items():
        # The level of that name leads, since no list will say where it belongs.
        first[name] = next((at for at in places if names[at] == name), places[0])
        sums[:, first[name]] = tally.sums[:, places].sum(axis=1)
    merged = list(first)
    if variable.levels is None and kind_of(tally.labels.type) == "text":
        merged.sort(key=lambda name: (labels[first[name]] is None, name))
    return tally._replace(sums=sums), np.array(
        [first[name] for name in merged], np.intp
    )


def in_order(labels: pa.Array, order: Sequence[Any] | None) -> np.ndarray:
    """The indices that put labels in a category's order, with any others at the end."""
    if not order:
        return np.arange(len(labels))
    place = {label: at for at, label in enumerate(order)}
    places = [place.get(label, len(order)) for label in composed(labels).to_pylist()]
    return np.argsort(places, kind="stable")


def _order(variable: Variable, labels: pa.Array) -> np.ndarray:
    if variable.levels is None:
        return values(pc.sort_indices(labels)).astype(np.intp)
    rank = {MISSING: len(variable.levels)}
    rank |= {nfc(level_name(level)): at for at, level in enumerate(variable.levels)}
    groups = _group_names(variable)  # the order may name the groups, or their members
    names = [level_name(label) for label in labels.to_pylist()]
    names = [groups[name] if groups.get(name) in rank else name for name in names]
    for name in names:
        if name not in rank:
            raise DataError(
                f"{variable.name} has the level {name!r}, which is not in its order, from "
                "levels= or from an ordered category. Add it, or filter out its rows."
            )
    return np.argsort([rank[name] for name in names], kind="stable")
