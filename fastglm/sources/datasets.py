"""The public description of an input: where it is, and which of its rows count."""

import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fastglm import expressions
from fastglm.errors import ArgumentError
from fastglm.expressions import Expr
from fastglm.expressions.arrays import values
from fastglm.hashing import hash_values, mix, uniform
from fastglm.sources.storage import public_name

if TYPE_CHECKING:
    from fastglm.sources.chunks import Source
    from fastglm.sources.layout import Request
    from fastglm.sources.places import Place


class SplitSide(NamedTuple):
    """One side of a split by the hash of some columns."""

    by: tuple[str, ...]
    share: float
    seed: int
    is_test: bool


@dataclass(frozen=True)
class RowFilter:
    """The conditions that a row must all meet.

    `earlier_splits` counts those that a cache of the rows has applied already.
    """

    filters: tuple[Expr, ...] = ()
    splits: tuple[SplitSide, ...] = ()
    earlier_splits: int = 0

    def __bool__(self) -> bool:
        return bool(self.filters or self.splits)

    def __str__(self) -> str:
        filters = [f"where={expressions.unparse(test)!r}" for test in self.filters]
        splits = [
            f"{'test' if s.is_test else 'training'} side of "
            f"split(test={s.share}, by={list(s.by)}, seed={s.seed})"
            for s in self.splits
        ]
        return ", ".join(filters + splits)

    @property
    def compared(self) -> list[str]:
        """The columns that the filters use."""
        return sorted({c for test in self.filters for c in expressions.columns(test)})

    @property
    def keys(self) -> list[str]:
        """The columns that the splits hash."""
        return [name for split in self.splits for name in split.by]

    def mask(self, table: pa.RecordBatch) -> npt.NDArray[np.bool_]:
        """Which rows meet the conditions."""
        mask = np.ones(table.num_rows, bool)
        for test in self.filters:
            mask &= values(expressions.selects(test, table))
        for depth, split in enumerate(self.splits, self.earlier_splits):
            # With the depth in the hash, a side can be split again by the same seed.
            key = np.full(table.num_rows, depth, np.uint64)
            for name in split.by:
                key = mix(key, hash_values(table.column(name)))
            mask &= (uniform(key, split.seed) < split.share) == split.is_test
        return mask


class ColumnSupplier(ABC):
    """An input that opens itself, as the engine's cache of the columns of `origin` does.

    `places` are those of `origin` when it was opened, whatever the working folder is now.
    """

    origin: "Dataset"
    places: "tuple[Place, ...]" = ()

    @abstractmethod
    def names(self, index: bool = True) -> tuple[str, ...]:
        """The names of the columns; without `index`, not a data frame's saved one."""

    @abstractmethod
    def open(self, request: "Request") -> "Source":
        """The source for a request."""


@dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """An input with a row filter and storage options.

    Users get the engine's subclass, which can also read.
    """

    data: Any
    selection: RowFilter
    storage_options: Mapping[str, Any]
    version: int | None = None
    csv: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        origin = self.origin
        parts = [self.name, str(origin.selection)]
        if origin.version is not None:
            parts.insert(1, f"version={origin.version}")
        if origin is not self:
            parts += ["cached", str(self.selection)]
        return f"Dataset({', '.join(filter(None, parts))})"

    @property
    def origin(self) -> "Dataset":
        """The dataset whose cache this one reads, or else itself."""
        return self.data.origin if isinstance(self.data, ColumnSupplier) else self

    @property
    def locations(self) -> list[str] | None:
        """The paths, globs and URLs as given, or None for a table."""
        items = self.data if isinstance(self.data, list | tuple) else [self.data]
        if all(isinstance(item, str | os.PathLike) for item in items):
            return [os.fspath(item) for item in items]
        return None

    @property
    def name(self) -> str:
        """What messages call this input."""
        if isinstance(self.data, ColumnSupplier):
            return self.origin.name
        locations = self.locations
        if not locations:
            kind = type(self.data)
            library = kind.__module__.partition(".")[0].replace("builtins", "given")
            return f"the {library} {kind.__name__}"
        more = f" and {len(locations) - 1} more" if len(locations) > 1 else ""
        return public_name(locations[0]) + more

    def split(
        self, test: float = 0.2, *, by: str | Sequence[str], seed: int = 0
    ) -> tuple[Self, Self]:
        """Divide the rows into a training and a test dataset, by the hash of a key.

        A key stays on its side whatever the order of the rows, the layout of the
        files or the rows added later.

        Parameters
        ----------
        test : float
            The expected share of the keys that go to the test dataset.
        by : str or list of str
            The column or columns of the key.
        seed : int
            Another seed gives an independent split.

        Examples
        --------
        >>> train, test = dataset("lake/policies").split(test=0.2, by="id")
        >>> test
        Dataset(lake/policies, test side of split(test=0.2, by=['id'], seed=0))
        """
        if not isinstance(test, numbers.Real) or not 0 < float(test) < 1:
            raise ArgumentError(f"test= must lie between 0 and 1, but is {test!r}.")
        keys = tuple(by) if isinstance(by, list | tuple) else (by,)
        if not keys or not all(isinstance(key, str) for key in keys):
            raise ArgumentError(f"by= must name one or more columns, but is {by!r}.")
        if not hasattr(seed, "__index__"):
            raise ArgumentError(f"seed= must be an integer, but is {seed!r}.")

        def side(is_test: bool) -> Self:
            split = SplitSide(tuple(map(str, keys)), float(test), int(seed), is_test)
            splits = (*self.selection.splits, split)
            return replace(self, selection=replace(self.selection, splits=splits))

        return side(False), side(True)


def dataset(
    data: Any,
    where: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    version: int | None = None,
    csv: Mapping[str, Any] | None = None,
) -> Dataset:
    """Any input as a `Dataset`, with these further options. See `fastglm.dataset`."""
    if where is not None and not isinstance(where, str):
        raise ArgumentError(
            f"where= must be text, such as 'year >= 2020', not {type(where).__name__}."
        )
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise ArgumentError("storage_options= must be a dict.")
    if version is not None and (
        isinstance(version, bool) or not isinstance(version, numbers.Integral)
    ):
        raise ArgumentError(
            "version= must be a whole number, a Delta version or an Iceberg snapshot "
            f"id, but is {version!r}."
        )
    if csv is not None and not isinstance(csv, Mapping):
        raise ArgumentError("csv= must be a dict, such as {'delimiter': ';'}.")
    base = data if isinstance(data, Dataset) else Dataset(data, RowFilter(), {})
    if base.origin is not base and (version is not None or csv or storage_options):
        raise ArgumentError(
            f"{base.name} is cached already, so only where= can be added. Give version=, "
            "csv= and storage_options= before cache()."
        )
    selection = base.selection
    if where is not None:
        filters = (*selection.filters, expressions.parse(where))
        selection = replace(selection, filters=filters)
    return replace(
        base,
        selection=selection,
        storage_options={**base.storage_options, **(storage_options or {})},
        version=base.version if version is None else int(version),
        csv={**base.csv, **(csv or {})},
    )
