"""`fit_many`: a model for each formula and each group, from one read."""

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fastglm.design.grouping import Group, Grouping
from fastglm.design.layout import VariableLayout, named_keys
from fastglm.design.typed import typed_inputs
from fastglm.engine import Engine, Scan, parse_memory
from fastglm.engine.process import one_blas_thread
from fastglm.engine.store.columns import ColumnStore
from fastglm.engine.store.datasets import dataset
from fastglm.engine.store.groups import GroupedRows
from fastglm.errors import ArgumentError, DataError, Error, TransientError
from fastglm.fitting.fit import fit, fit_state, warn
from fastglm.fitting.options import FitOptions, fit_options, refuse_others
from fastglm.model import Model, Models
from fastglm.model.collection import Collection, Member
from fastglm.model.state import State
from fastglm.sources import open_source
from fastglm.sources.datasets import ColumnSupplier
from fastglm.sources.places import input_places

# The warnings of this many models are given one by one, and this many failures are named.
MOST_WARNINGS, MOST_NAMED_ERRORS = 10, 3


def fit_many(
    formulas: str | Sequence[str] | Mapping[Any, str],
    data: Any,
    by: str | Sequence[str] | None = None,
    *,
    start: Model | Models | None = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Models:
    """Fit a model for each formula, and for each group, from one read of `data`.

    Each model is that of its own `fit` on its own rows, with its own levels, knots and
    missing values. One that cannot be fitted is left out, and its error is kept in
    `Models.errors`. If none can be, the first error is raised.

    Parameters
    ----------
    formulas
        One formula, a list of them, or a dict of them by name.
    by
        The column, or columns, whose values are the groups. Rows that lack one are
        dropped, as `missing` says.
    start
        An earlier model, or `Models` with the same keys. It changes only the speed.
    options
        Those of `fit`, except `checkpoint`. They apply to every model.

    Examples
    --------
    >>> import pandas as pd
    >>> data = pd.DataFrame({"claims": [1, 3, 4, 8], "zone": ["a", "a", "b", "b"]})
    >>> models = fit_many("claims ~ 1", data, by="zone", family="poisson")
    >>> models["b"].predict(data[:1]).round(3)
    array([6.])
    """
    _check_arguments(options, start)
    options.pop("checkpoint", None)
    named, keys = _named(formulas), named_keys("by", by, data)
    budget = None if memory is None else parse_memory(memory)
    fits = _Fits(Grouping.of(keys) if keys else None, start, budget, progress)
    # The keys are constant in a group, so a `.` does not stand for them.
    aside = fits.grouping.columns if fits.grouping else ()
    asked: dict[Hashable, FitOptions] = {}
    for name, formula in named.items():
        with fits.keeping_error(name):
            asked[name] = fit_options(formula, data, aside=aside, **options)
    with fits.cached(data, list(asked.values())) as shared:
        for name, own in asked.items():
            with fits.keeping_error(name):
                fits.add(name, own, shared)
    collection = fits.collection(list(named), not isinstance(formulas, str), data)
    warn([*dict.fromkeys(fits.notes), *_notes(collection)])
    return Models(collection)


def _check_arguments(options: Mapping[str, Any], start: object) -> None:
    if options.get("checkpoint") is not None:
        raise ArgumentError(
            "A checkpoint holds one fit, so it cannot be used with many models. To "
            "resume from models that were saved, pass them as start=."
        )
    known = [*inspect.signature(fit).parameters][2:-1]
    refuse_others({name: None for name in options if name not in known}, known)
    if start is not None and not isinstance(start, Model | Models):
        raise ArgumentError(
            f"start is an earlier Model or Models, and not a {type(start).__name__}."
        )


def _named(formulas: Any) -> dict[Hashable, str]:
    """The formulas by their keys."""
    if isinstance(formulas, Mapping):
        pairs = list(formulas.items())
    elif isinstance(formulas, list | tuple):
        pairs = [(formula, formula) for formula in formulas]
    else:
        pairs = [(formulas, formulas)]
    if not pairs or not all(isinstance(formula, str) for _, formula in pairs):
        raise ArgumentError(
            "The formulas come first: one text, or a list or dict of them, as in "
            "fastglm.fit_many(['y ~ x', 'y ~ x + z'], data)."
        )
    return dict(pairs)


@dataclass
class _Fits:
    """The fits of one call, as they are made. `memory` is what is left for them."""

    grouping: Grouping | None
    start: Model | Models | None
    memory: int | None
    progress: bool | None
    results: dict[Member, State | Error] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    reads: int = 0
    typed_grouping: Grouping | None = None

    @contextmanager
    def keeping_error(self, name: Hashable) -> Iterator[None]:
        """Make an error the result of this formula, unless a retry may mend it."""
        try:
            yield
        except TransientError:
            raise
        except Error as error:
            self.results[Member(name)] = _bare(error)

    @contextmanager
    def cached(self, data: Any, asked: Sequence[FitOptions]) -> Iterator[Any]:
        """The data with the columns of several formulas decoded once, in half the budget."""
        if len(asked) < 2:
            yield data
            return
        given = dataset(data)
        known = {name.lower() for name in given.columns}
        used = [name for own in asked for name in own.inputs.columns]
        used += self.grouping.columns if self.grouping else ()
        names = [name for name in dict.fromkeys(used) if name.lower() in known]
        is_ours = not isinstance(given.data, ColumnStore)
        if is_ours and self.memory:
            self.memory //= 2
        shared = given.cache(memory=self.memory)
        try:
            self.reads += shared.data.fetch(names, ())
            yield shared
        finally:
            if is_ours:
                shared.close()

    def add(self, name: Hashable, options: FitOptions, data: Any) -> None:
        """Fit one formula, to all the rows or to each group."""
        if self.grouping:
            found = self._by_group(name, options, data, self.grouping)
            self.results |= {Member(name, g): found[g] for g in sorted(found)}
            return
        with Engine(self.memory, self.progress) as engine:
            state = fit_state(options, data, engine, self._start(Member(name)))
        self.results[Member(name)] = state
        self.reads += state.history.reads

    def _start(self, member: Member) -> State | None:
        if not isinstance(self.start, Models):
            return self.start.state if self.start else None
        earlier = self.start.collection
        if not earlier.by_formula:  # its one formula may have changed since
            member = member._replace(formula=next(iter(earlier.states)).formula)
        return earlier.states.get(member)

    def _by_group(
        self, name: Hashable, options: FitOptions, data: Any, grouping: Grouping
    ) -> dict[Group, State | Error]:
        inputs = options.inputs
        with Engine(self.memory, self.progress) as engine:
            computed = set(inputs.columns) - inputs.label_columns
            source = open_source(
                data,
                tuple(dict.fromkeys((*inputs.columns, *grouping.columns))),
                threads=engine.threads,
                labels=(inputs.label_columns | grouping.label_columns) - computed,
            )
            VariableLayout(
                *typed_inputs(inputs, source.types)
            )  # refuses before the read
            self.typed_grouping = grouping = grouping.typed(source)
            scan = Scan(engine, source)
            rows = GroupedRows(scan, grouping, inputs.columns, options.refuse_missing)
            self.reads += scan.reads
            starts = {g: self._start(Member(name, g)) for g in rows.groups}
            small = partial(_fit_small_group, options, starts, scan.working_bytes)
            found = rows.map_small_groups(small, "Fitting")
            for group, own in rows.large_groups():
                with Engine(rows.memory_left, self.progress) as shared:
                    found[group] = _fit_group(options, own, shared, starts[group])
        keys = " or ".join(grouping.names)
        if not found:
            why = f", as each lacks {keys}" if rows.ungrouped else ""
            raise DataError(f"{source.name} has no rows to fit{why}.")
        if rows.ungrouped:
            self.notes.append(
                f"Dropped {rows.ungrouped:,} rows without a value of "
                f"{keys}, which belong to no group."
            )
        return found

    def collection(
        self, names: list[Hashable], by_formula: bool, data: Any
    ) -> Collection:
        """The results in the formulas' order, unless all are errors."""
        rank, places = {name: at for at, name in enumerate(names)}, input_places(data)
        found = Collection({}, {}, self.typed_grouping, by_formula, self.reads, places)
        for member in sorted(self.results, key=lambda member: rank[member.formula]):
            if isinstance(result := self.results[member], State):
                history = replace(result.history, reads=self.reads)
                found.states[member] = replace(
                    result, history=history, input_places=places
                )
            else:
                found.errors[member] = result
        if found.states:
            return found
        member, error = next(iter(found.errors.items()))
        if not member.group:
            raise error
        raise type(error)(
            f"No group could be fitted. For {found.describe(member)}: {error}"
        )


def _bare(error: Error) -> Error:
    """An error without the frames that raised it, which hold rows."""
    return type(error)(*error.args)


def _fit_group(
    options: FitOptions, rows: ColumnSupplier, engine: Engine, start: State | None
) -> State | Error:
    try:
        return fit_state(options, rows, engine, start)
    except TransientError:
        raise
    except Error as error:
        return _bare(error)


def _fit_small_group(
    options: FitOptions,
    starts: Mapping[Group, State | None],
    memory: int,
    group: Group,
    rows: ColumnSupplier,
) -> State | Error:
    """Fit a group inside a task, on that task's thread alone."""
    with Engine(memory, progress=False, local=True) as engine, one_blas_thread():
        engine.threads = 1
        return _fit_group(options, rows, engine, starts[group])


def _notes(collection: Collection) -> list[str]:
    """The models' warnings, each under its model's name, and one that counts the errors."""
    warned = [(m, s.warnings) for m, s in collection.states.items() if s.warnings]
    notes = [
        f"For {collection.describe(member)}: {text}"
        for member, texts in warned[:MOST_WARNINGS]
        for text in texts
    ]
    if others := warned[MOST_WARNINGS:]:
        notes.append(
            f"{len(others):,} more models have warnings, starting with "
            f"{collection.describe(others[0][0])}. Each model lists its own."
        )
    if errors := list(collection.errors.items()):
        named = " ".join(
            f"For {collection.describe(member)}: {error}"
            for member, error in errors[:MOST_NAMED_ERRORS]
        )
        total = len(errors) + len(collection.states)
        notes.append(
            f"{len(errors):,} of {total:,} models could not be fitted, and are listed "
            f"under errors. {named}"
        )
    return notes
