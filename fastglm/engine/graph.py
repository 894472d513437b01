"""The Dask graph of a pass: a task for each group of inputs, and a tree that combines them."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, NamedTuple

from dask.task_spec import DataNode, List, Task, TaskRef

Combine = Callable[[list[Any]], Any]

KEY_PREFIX = "fastglm-"


class TaskInput(NamedTuple):
    """What a function is applied to once: a plain value, or one that a worker keeps.

    `rows` measures the work. `needs` is a Dask value, such as a data frame's partition,
    to compute first and hand to `value.given`.
    """

    value: Any
    rows: int | None = None
    needs: Any = None


class Together:
    """Several values, plain or kept, that a function receives as one tuple."""

    def __init__(self, *values: Any) -> None:
        self.values = values

    def __repr__(self) -> str:
        return f"Together of {len(self.values)} values"


class Picks(NamedTuple):
    """Stands for the list of each kept value's `pick(choice)`."""

    kept: Sequence[Any]
    choice: Any


def futures_in(value: Any) -> list[Any]:
    """The futures that an input's value is made of. A plain value has none."""
    if isinstance(value, Together):
        return [future for member in value.values for future in futures_in(member)]
    return [value] if isinstance(value, TaskRef) else []


def is_ours(key: Any) -> bool:
    """Whether a Dask key is that of a task in some `Graph`."""
    return isinstance(key, tuple) and str(key[0]).startswith(KEY_PREFIX)


class Graph:
    """A task graph whose keys are unique, so that no fit ever sees another's values.

    `workers` has the worker that each task should run on, where it matters, and
    `consumed` the futures that no later graph will use. With `merges_needs` off, a Dask
    value that an input needs is computed by its own scheduler.
    """

    def __init__(self, merges_needs: bool = True) -> None:
        self.tasks: dict[Any, Any] = {}
        self.workers: dict[Any, list[str]] = {}
        self.consumed: list[Any] = []
        self._token = uuid.uuid4().hex
        self._merges_needs = merges_needs
        self._merged: set[int] = set()

    def constant(self, name: str, value: Any) -> TaskRef:
        """Add a value that several tasks use, and that goes to each worker once."""
        key = self._key(name)
        self.tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def task(self, name: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        """Add a call of `function`."""
        key = self._key(name)
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def apply(
        self,
        function: Any,
        inputs: Sequence[TaskInput],
        combine: Combine,
        worker: str | None,
    ) -> TaskRef:
        """Add one task that applies `function` to each input, and combines the results."""
        arguments = List(*(List(*self._arguments(each)) for each in inputs))
        combining = DataNode(None, combine if len(inputs) > 1 else None)
        result = self.task("pass", _apply, function, arguments, combining)
        if worker:
            self.workers[result.key] = [worker]
        return result

    def unzip(
        self, pairs: Sequence[TaskRef], on_cluster: bool
    ) -> tuple[list[TaskRef], list[TaskRef]]:
        """Split each pair where it lies, so that its second member can travel alone."""
        first: Callable[[Any], Any] = itemgetter(0)
        if on_cluster:
            first = _keep_first
            for pair in pairs:
                self.tasks[pair.key] = Task(pair.key, _keep_pair, self.tasks[pair.key])
        kept = [self.task("keep", first, pair) for pair in pairs]
        return kept, [self.task("sums", itemgetter(1), pair) for pair in pairs]

    def tree(
        self, results: list[TaskRef], combine: Combine, fan_in: int, most: int = 1
    ) -> list[TaskRef]:
        """Add tasks that combine `fan_in` neighbours each, until at most `most` are left."""
        while len(results) > most:
            runs = [results[at : at + fan_in] for at in range(0, len(results), fan_in)]
            results = [
                self.task("combine", combine, List(*run)) if run[1:] else run[0]
                for run in runs
            ]
        return results

    def _key(self, name: str) -> tuple[str, int]:
        return f"{KEY_PREFIX}{name}-{self._token}", len(self.tasks)

    def _arguments(self, task_input: TaskInput) -> list[Any]:
        value, needs = self._node(task_input.value), task_input.needs
        if needs is None:
            return [value]
        if not self._merges_needs:
            return [value, Task(None, methodcaller("compute"), DataNode(None, needs))]
        if id(graph := needs.__dask_graph__()) not in self._merged:
            self._merged.add(id(graph))
            self.tasks.update(graph)
        return [value, TaskRef(needs.key)]

    def _node(self, value: Any) -> Any:
        if isinstance(value, Picks):
            pick = methodcaller("pick", value.choice)
            return List(
                *(self.task("pick", pick, self._node(kept)) for kept in value.kept)
            )
        if isinstance(value, Together):
            return Task(None, tuple, List(*map(self._node, value.values)))
        if isinstance(value, TaskRef):
            return Task(None, attrgetter("value"), TaskRef(value.key))
        return DataNode(None, value)


def _keep_pair(pair: tuple[Any, Any]) -> tuple[Any, Any]:
    from fastglm.engine.kept import keep

    return keep(pair[0]), pair[1]


def _keep_first(pair: tuple[Any, Any]) -> Any:
    from fastglm.engine.kept import keep

    return keep(pair[0].value)


def _apply(
    function: Callable[..., Any], inputs: Iterable[list[Any]], combine: Combine
) -> Any:
    """Combine results in pairs as they come, so that few are held or merged often."""
    pending: list[Any] = []
    for count, arguments in enumerate(inputs, 1):
        pending.append(function(*arguments))
        while count % 2 == 0:
            pending[-2:] = [combine(pending[-2:])]
            count //= 2
    return pending[0] if len(pending) == 1 else combine(pending)
