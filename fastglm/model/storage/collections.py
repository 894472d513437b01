"""The file of many models. Each of them is written as in a file of its own."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fastglm import errors
from fastglm.design.grouping import Grouping
from fastglm.expressions import Kind
from fastglm.model.collection import Collection, Member
from fastglm.model.storage import parts
from fastglm.model.storage.consistency import expect
from fastglm.model.storage.migration import migrate
from fastglm.model.storage.parts import Index, Saved, SavedInfinity, SavedKey
from fastglm.model.storage.schema import read_state, write_state

# An error is saved as the first of these that it is.
_ERRORS = {
    kind.__name__: kind
    for kind in (
        errors.ArgumentError,
        errors.DataError,
        errors.FormulaError,
        errors.ConvergenceError,
        errors.Error,
    )
}
Scalar = str | bool | int | float | SavedInfinity | None


class SavedGrouping(Saved):
    original = Grouping
    keys: Annotated[tuple[SavedKey, ...], Meta(min_length=1)]
    kinds: dict[str, Kind]
    zones: dict[str, str]
    float32: tuple[bool, ...]


class SavedMember(Saved):
    """Either a `model`, or the `error` and `message` of its failure."""

    formula: Scalar | tuple[Scalar, ...]
    group: tuple[Scalar, ...]
    model: dict[str, Any] | None = None
    error: str = ""
    message: str = ""


class SavedCollection(Saved):
    by: SavedGrouping | None
    by_formula: bool
    reads: Index
    members: list[SavedMember]


def write_collection(collection: Collection) -> dict[str, Any]:
    """The fields of a `SavedCollection`, as JSON values."""
    members = [
        _written_member(member) | {"model": write_state(state)}
        for member, state in collection.states.items()
    ]
    for member, error in collection.errors.items():
        kind = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        members.append(_written_member(member) | {"error": kind, "message": str(error)})
    return {
        "by": collection.grouping and parts.written(vars(collection.grouping)),
        "by_formula": collection.by_formula,
        "reads": collection.reads,
        "members": members,
    }


def _written_member(member: Member) -> dict[str, Any]:
    name = member.formula
    return {
        "formula": [*map(_scalar, name)] if isinstance(name, tuple) else _scalar(name),
        "group": [*map(_scalar, member.group)],
    }


def _scalar(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"number": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    raise errors.ArgumentError(
        f"Models under the key {value!r} cannot be saved. Name the formulas by text or "
        "numbers, or tuples of those."
    )


def read_collection(fields: dict[str, Any], version: int) -> Collection:
    """The inverse of `write_collection`, with everything checked."""
    saved = msgspec.convert(fields, SavedCollection, strict=False)
    grouping = saved.by and saved.by.restore()
    keys = len(grouping.keys) if grouping else 0
    expect(not grouping or len(grouping.float32) == keys, "its keys do not agree")
    found = Collection({}, {}, grouping or None, saved.by_formula, saved.reads)
    for each in saved.members:
        member = Member(parts.restored(each.formula), parts.restored(each.group))
        if each.model is None:
            found.errors[member] = _ERRORS[each.error](each.message)
        else:
            expect(len(member.group) == keys, "a model's group does not match by=")
            migrate(each.model, version)
            found.states[member] = read_state(each.model)
    expect(bool(found.states), "it holds no model")
    return found
