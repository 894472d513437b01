"""`Models`: what `fit_many` returns."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastglm.errors import ArgumentError, Error
from fastglm.model.collection import Collection
from fastglm.model.model import Model

if TYPE_CHECKING:
    import pandas as pd

    from fastglm.model.output.routing import GroupModels


class Models(Mapping[Hashable, Model]):
    """A mapping to a `Model`: by formula, by group, or by `(formula, group)`.

    A formula's key is its text, or its key in the dict of formulas. A group's key is its
    value, or a tuple for several columns.

    Examples
    --------
    >>> import fastglm, pandas as pd
    >>> data = pd.DataFrame({"y": [1.0, 3.0, 4.0, 8.0], "zone": ["a", "a", "b", "b"]})
    >>> models = fastglm.fit_many("y ~ 1", data, by="zone")
    >>> list(models), models.predict(data).round(3).tolist()
    (['a', 'b'], [2.0, 2.0, 6.0, 6.0])
    """

    def __init__(self, collection: Collection) -> None:
        self.collection = collection
        self._models = {
            collection.key(place): Model(state)
            for place, state in collection.states.items()
        }

    def __getitem__(self, key: Hashable) -> Model:
        if key not in self._models and key in (errors := self.errors):
            raise KeyError(f"{key!r} could not be fitted: {errors[key]}")
        return self._models[key]

    def __contains__(self, key: object) -> bool:
        return key in self._models

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def __repr__(self) -> str:
        by = f" by {', '.join(self.by)}" if self.by else ""
        failed = f", {len(self.errors):,} failed" if self.collection.errors else ""
        return f"<fastglm.Models, {len(self):,} fitted{by}{failed}>"

    @property
    def by(self) -> list[str]:
        """The columns that define the groups, if there are any."""
        grouping = self.collection.grouping
        return grouping.names if grouping else []

    @property
    def errors(self) -> dict[Hashable, Error]:
        """The error of each key that could not be fitted."""
        collection = self.collection
        return {collection.key(at): error for at, error in collection.errors.items()}

    @property
    def reads(self) -> int:
        """The times that the source was decoded, for all the models together."""
        return self.collection.reads

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Every model's `table()`, under an index level for the formula and each of `by`."""
        import pandas as pd

        collection = self.collection
        tables = [model.table(level) for model in self.values()]
        keys = [collection.levels(place) for place in collection.states]
        if len({table.index.nlevels for table in tables}) > 1:
            raise ArgumentError("Only some of these models have classes.")
        inner = [name or "column" for name in tables[0].index.names]
        return pd.concat(tables, keys=keys, names=[*collection.level_names, *inner])

    def measures(self) -> "pd.DataFrame":
        """A line for each model: its `nobs`, `deviance`, `null_deviance` and `aic`, and
        the number of its `warnings`.
        """
        import pandas as pd

        collection, names = (
            self.collection,
            ["nobs", "deviance", "null_deviance", "aic"],
        )
        keys = [collection.levels(member) for member in collection.states]
        index = pd.MultiIndex.from_tuples(keys, names=collection.level_names)
        return pd.DataFrame(
            [[*(getattr(m, n) for n in names), len(m.warnings)] for m in self.values()],
            index if index.nlevels > 1 else index.get_level_values(0),
            [*names, "warnings"],
        )

    def update(self, change: str | None, data: Any, **options: Any) -> "Models":
        """As `Model.update`, for every formula and for the groups that `data` has."""
        from fastglm.fitting import refits

        return refits.update_many(self, change, data, options)

    def predict(
        self,
        data: Any,
        kind: str = "response",
        unseen: str = "error",
        offset: bool = True,
        *,
        memory: int | str | None = None,
    ) -> np.ndarray:
        """As `Model.predict`, with each row scored by the model of its group.

        A group without a model is an error by default, and otherwise NaN.
        """
        if (routed := self._routed(kind, unseen, offset)) is None:
            (model,) = self.values()
            return model.predict(data, kind, unseen, offset, memory=memory)
        return routed.predict(data, memory)

    def predict_to(
        self,
        data: Any,
        out: str | os.PathLike[str],
        keep: Sequence[str] = (),
        name: str = "prediction",
        overwrite: bool = False,
        *,
        kind: str = "response",
        unseen: str = "error",
        offset: bool = True,
        storage_options: dict[str, Any] | None = None,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> dict[str, int]:
        """As `Model.predict_to`, with each row scored by the model of its group."""
        from fastglm.model.output import writing

        routed = self._routed(kind, unseen, offset)
        state = next(iter(self.collection.states.values()))
        return writing.predict_to(
            routed or writing.OneModel(state, kind, unseen, offset),
            data,
            out,
            keep,
            name,
            overwrite,
            storage_options,
            memory,
            progress,
        )

    def _routed(self, kind: str, unseen: str, offset: bool) -> "GroupModels | None":
        """The groups' models, or None if there is one model and no groups."""
        from fastglm.model.output.routing import GroupModels

        collection = self.collection
        if len({place.formula for place in collection.states}) > 1:
            raise ArgumentError(
                "These models have several formulas, so a row has several predictions. "
                f"Pick one, as in models[{next(iter(self))!r}], or fit one formula."
            )
        if collection.grouping is None:
            return None
        states = {place.group: state for place, state in collection.states.items()}
        return GroupModels(collection.grouping, states, kind, unseen, offset)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all the models and errors as one JSON file, which `fastglm.load` reads."""
        from fastglm.model.storage import saving

        saving.save(self.collection, path)


def load(path: str | os.PathLike[str]) -> Any:
    """Read the `Model` or `Models` that `save` wrote. Nothing in the file is executed.

    A damaged file, or one in a later format, is a `DataError`.

    Examples
    --------
    >>> import fastglm, pandas as pd, tempfile
    >>> data = pd.DataFrame({"y": [1.0, 3.0, 2.0, 6.0], "x": [0, 1, 2, 3]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fastglm.fit("y ~ x", data).save(f"{folder}/model.json")
    ...     load(f"{folder}/model.json").predict(data).round(1)
    array([0.9, 2.3, 3.7, 5.1])
    """
    from fastglm.model.storage import saving

    found = saving.load(path)
    return Models(found) if isinstance(found, Collection) else Model(found)
