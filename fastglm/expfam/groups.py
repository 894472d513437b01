"""A distribution for each group, held in arrays."""

from bisect import bisect_left
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from fastglm.expfam.keys import key_at
from fastglm.expfam.parameters import Parameters
from fastglm.kernels.groups import Keys

if TYPE_CHECKING:
    import pandas as pd

# The keys that are turned into Python's values at a time.
_PAGE = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Groups(Mapping[Any, Any]):
    """A mapping from each group to its distribution, in the order of the keys.

    A key is a value, or a tuple where `by` was a list. A distribution is made when it
    is looked up, so use `table` for many groups. A posterior has its `prior`.

    Examples
    --------
    >>> import pandas as pd
    >>> from fastglm import expfam
    >>> calls = pd.DataFrame({"desk": ["b", "a", "b"], "calls": [2, 7, 3]})
    >>> rates = expfam.summarize(expfam.Poisson, calls, "calls", by="desk").mle()
    >>> rates["b"]
    Poisson(rate=2.5)
    >>> rates.table()
          rate
    desk
    a      7.0
    b      2.5
    """

    _stack: Parameters
    _keys: Keys
    _by: str | tuple[str, ...]
    _columns: tuple[str, ...]
    prior: Any = None

    def __len__(self) -> int:
        return len(self._keys[0])

    def __iter__(self) -> Iterator[Any]:
        for at in range(0, len(self), _PAGE):
            page = [column[at : at + _PAGE].to_pylist() for column in self._keys]
            yield from page[0] if isinstance(self._by, str) else zip(*page)

    def __getitem__(self, key: Any) -> Any:
        parts = (key,) if isinstance(self._by, str) else key
        if isinstance(parts, tuple):
            # NumPy would compare a large integer with its own scalars as a float.
            wanted = tuple(p.item() if isinstance(p, np.number) else p for p in parts)
            try:
                at = bisect_left(
                    range(len(self)), wanted, key=partial(key_at, self._keys)
                )
            except TypeError:  # of another type than the keys
                at = len(self)
            if at < len(self) and key_at(self._keys, at) == wanted:
                return self._stack._member(at)
        raise KeyError(key)

    def __repr__(self) -> str:
        name = type(self._stack).__name__
        return f"<{name} for each of {len(self):,} groups by {self._by!r}>"

    def values(self) -> ValuesView[Any]:
        """The distributions, without a search for each."""
        return _Values(self)

    def items(self) -> ItemsView[Any, Any]:
        """The keys with their distributions, without a search for each."""
        return _Items(self)

    def table(self) -> "pd.DataFrame":
        """A row for each group, and a column for each scalar parameter.

        The entries of vectors and matrices are named by the data's columns, as in
        `mean[age]` and `cov[age, income]`, or else by position.
        """
        import pandas as pd

        found = {}
        for name, value in self._stack.parameters.items():
            size = value.shape[-1]
            labels = self._columns if size == len(self._columns) else range(size)
            for place in product(range(size), repeat=value.ndim - 1):
                entry = ", ".join(str(labels[at]) for at in place)
                found[f"{name}[{entry}]" if place else name] = value[:, *place]
        names = [self._by] if isinstance(self._by, str) else self._by
        levels = [pd.Index(k.to_pandas(), name=n) for k, n in zip(self._keys, names)]
        index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
        return pd.DataFrame(found, index=index)


class _Values(ValuesView[Any]):
    _mapping: Groups

    def __iter__(self) -> Iterator[Any]:
        return map(self._mapping._stack._member, range(len(self._mapping)))


class _Items(ItemsView[Any, Any]):
    _mapping: Groups

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, self._mapping.values())
