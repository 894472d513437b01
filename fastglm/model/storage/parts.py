"""The parts of a model's file, as types that msgspec checks.

Each `Saved` class lists the attributes of its `original` that are saved. To save another,
add a line for it, and add what it must agree with to `consistency`. A field at its default
is not written, so one whose default is the old behaviour needs no migration.
"""

import base64
import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct, field

from fastglm.design.basis import Basis, CellCentring
from fastglm.design.constraints import Constraints
from fastglm.design.curves import Curve
from fastglm.design.formula import Key, Variable
from fastglm.design.transforms import MAX_SIZE, MAX_SPLINE_DEGREE
from fastglm.errors import ArgumentError
from fastglm.expressions import Column, Expr, parse, unparse
from fastglm.families import Family
from fastglm.families.names import FAMILIES
from fastglm.model.state import FittedSmooth
from fastglm.passes.predictor import Predictor
from fastglm.solve.covariance import Covariance
from fastglm.solve.first_stage import FirstStage
from fastglm.solve.penalties import PENALTIES, Penalty

Index = Annotated[int, Meta(ge=0, lt=2**62)]
Transform = Literal[
    "C", "i", "cut", "qcut", "bs", "cr", "s", "te", "poly", "scale", "center"
]
# For each type of label, its types in Arrow and in Python.
_LABEL_TYPES: dict[str, Any] = {
    "text": (pa.string(), str),
    "integer": (pa.int64(), int),
    "unsigned": (pa.uint64(), int),
    "number": (pa.float64(), float),
    "boolean": (pa.bool_(), bool),
}


class Floats(np.ndarray):
    """An array that is saved as nested lists."""


class Indices(np.ndarray):
    """An array that is saved as a list of whole numbers."""


def read_array(kind: type, values: Any) -> np.ndarray:
    """msgspec's hook for `Floats` and `Indices`."""
    if kind is Indices:
        return np.array(msgspec.convert(values, list[Index]), np.intp).view(kind)
    return np.array(msgspec.convert(values, list), float).view(kind)


class Saved(Struct, forbid_unknown_fields=True):
    """An object in a model's file."""

    original: ClassVar[Any] = dict

    def restore(self, **changes: Any) -> Any:
        """The model's own part, from the fields and any `changes` to them."""
        return self.original(**restored(msgspec.structs.asdict(self)) | changes)


class SavedExpression(Saved):
    """A column's name as it stands, or else the text of an expression."""

    column: str | None = None
    expression: str = ""

    def restore(self, **changes: Any) -> Expr:
        return parse(self.expression) if self.column is None else Column(self.column)


class SavedInfinity(Saved):
    """A level that JSON has no number for. It is wrapped, so that it is not text."""

    number: float

    def restore(self, **changes: Any) -> float:
        return self.number


Level = str | bool | int | float | SavedInfinity | None


class SavedVariable(Saved):
    original = Variable
    name: str
    expr: SavedExpression
    transform: Transform | None = None
    ref: Level = None
    levels: tuple[Level, ...] | None = None
    missing_level: bool = False
    min_count: int | None = None
    times: SavedExpression | None = None
    breaks: tuple[float, ...] | None = None
    right: bool = True
    size: Annotated[int, Meta(ge=1, le=MAX_SIZE)] | None = None
    float32: bool = False
    more_refs: tuple[Level, ...] = ()
    second_refs: tuple[Level, ...] | None = None
    second: bool = False
    degree: Annotated[int, Meta(ge=1, le=MAX_SPLINE_DEGREE)] = 3
    labels: tuple[str, ...] | None = None
    groups: tuple[tuple[str, tuple[str, ...]], ...] | None = None
    monotone: Literal["increasing", "decreasing"] | None = None
    cyclic: tuple[float, float] | None = None


class SavedKey(Saved):
    original = Key
    name: str
    parts: tuple[SavedExpression, ...]
    slopes: tuple[SavedVariable, ...] = ()
    intercept: bool = True


class SavedLabels(Saved):
    """A factor's labels with their type. Null is the level of missing values."""

    type: str
    values: list

    def restore(self, **changes: Any) -> pa.Array:
        stored, kind = _LABEL_TYPES[self.type]
        wanted: Any = list[kind | None]  # type: ignore[valid-type]
        return pa.array(msgspec.convert(self.values, wanted, strict=False), stored)


class SavedCurve(Saved):
    original = Curve
    starts: Floats
    unit: Annotated[float, Meta(gt=0)]
    first: Indices
    table: Floats = field(name="polynomials")
    fitted_range: tuple[float, float] | None = None


class SavedCentring(Saved):
    original = CellCentring
    start: Index
    earlier: Index
    multiples: Floats


class SavedBasis(Saved):
    original = Basis
    centre: Floats
    targets: Indices
    mixes: Floats
    cells: tuple[SavedCentring, ...] = ()


class SavedPredictor(Saved):
    original = Predictor
    family: dict[str, Any]
    basis: SavedBasis
    coefficients: Floats
    auxiliary: Floats = field(name="extras")
    recession: tuple[Floats, ...] = field(name="limits", default=())

    def restore(self, **changes: Any) -> Predictor:
        return super().restore(family=restore_family(self.family))


class SavedCovariance(Saved):
    """Its matrix is Base64, which is half as long as digits, and far quicker."""

    original = Covariance
    kind: Literal["classical", "HC0", "HC1"]
    clusters: dict[str, int]
    df: float
    warnings: tuple[str, ...]
    indices: Indices = field(name="places")
    matrix: bytes

    def restore(self, **changes: Any) -> Covariance:
        size, values = len(self.indices), np.frombuffer(self.matrix, "<f8")
        return super().restore(matrix=values.astype(float).reshape(size, size))


class SavedSmooth(Saved):
    original = FittedSmooth
    name: str
    columns: Indices = field(name="places")
    edf: float
    test_df: float
    gram: Floats
    means: Floats


class SavedFirstStage(Saved):
    original = FirstStage
    columns: tuple[str, ...]
    statistic: tuple[float, ...]
    conditional: tuple[float, ...]
    instruments: Index
    df: float


class SavedConstraints(Saved):
    original = Constraints
    fixed: dict[str, float]
    bounds: dict[str, tuple[float, float]]
    columns: Indices = field(name="places")
    active: Floats


class SavedPenalty(Saved):
    name: str
    alpha: float
    standardize: bool
    free: tuple[str, ...]
    weights: dict[str, int | float]
    l1_ratio: float | None = None

    def restore(self, **changes: Any) -> Penalty:
        given = {name: v for name, v in super().restore().items() if v is not None}
        return PENALTIES[given.pop("name")](**given)


def restore_family(fields: dict[str, Any]) -> Family:
    """A family from its name and options, which its own annotations check."""
    return msgspec.convert(fields, FAMILIES[fields["name"]], strict=False)


def restored(value: Any) -> Any:
    """A checked value of a file, with the model's own types in place of the saved ones."""
    if isinstance(value, Saved):
        return value.restore()
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(restored, value))
    return np.asarray(value) if isinstance(value, np.ndarray) else value


_SAVED_AS = {kind.original: kind for kind in Saved.__subclasses__()}


def written(value: Any) -> Any:
    """A part of a model as standard JSON values, with words for NaN and the infinities."""
    match value:
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case str() | int() | None:
            return value
        case np.ndarray() | np.generic():
            return (
                value.tolist() if np.isfinite(value).all() else written(value.tolist())
            )
        case Mapping():
            return {key: written(item) for key, item in value.items()}
        case _ if type(value) in _SAVED_AS:
            return _written_fields(value, _SAVED_AS[type(value)])
        case list() | tuple():
            return list(map(written, value))
        case pa.Array():
            types = {stored: name for name, (stored, _) in _LABEL_TYPES.items()}
            return {"type": types[value.type], "values": written(value.to_pylist())}
        case Column():
            return {"column": value.name}
        case Family() if type(value) is not FAMILIES.get(value.name):
            raise ArgumentError(
                f"A model of your own family, {type(value).__name__}, cannot be saved, "
                "as a saved model holds no code. Use one of fastglm's families."
            )
        case Family() | Penalty():
            names = ["name", *(spec.name for spec in dataclasses.fields(value))]
            return {name: written(getattr(value, name)) for name in names}
    return {"expression": unparse(value)}


def _written_fields(part: Any, kind: type[Saved]) -> dict[str, Any]:
    fields = {}
    for spec in msgspec.structs.fields(kind):
        value = getattr(part, spec.name)
        if spec.type is bytes:
            value = base64.b64encode(value.astype("<f8").tobytes()).decode()
        elif spec.type is float:
            value = float(value)
        elif spec.name == "ref":
            value = _level(value)
        elif spec.name in ("levels", "more_refs", "second_refs"):
            value = value and list(map(_level, value))
        if spec.required or value != spec.default:
            fields[spec.encode_name] = written(value)
    return fields


def _level(level: object) -> object:
    infinite = isinstance(level, float) and not math.isfinite(level)
    return {"number": level} if infinite else level
