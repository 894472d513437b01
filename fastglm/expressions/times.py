"""Dates and times. One without a zone is read on the clock of one that has a zone."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fastglm.errors import FormulaError
from fastglm.expressions.arrays import valid, values, wrap
from fastglm.expressions.kinds import kind_of, moment

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
SECONDS_PER_DAY = 86_400
_FIELDS = {"year": "year", "month": "month", "weekday": "day_of_week", "hour": "hour"}


def calendar_field(name: str, times: pa.Array) -> pa.Array:
    """The year, month, weekday (Monday is 0) or hour, on the time's own clock."""
    if pa.types.is_null(times.type):
        return pa.nulls(len(times), pa.int64())
    return pc.call_function(_FIELDS[name], [_stamps(times)])


def days(times: pa.Array) -> pa.Array:
    """A duration in days, or a time as days since 1970: in UTC, if it has a zone."""
    if pa.types.is_null(times.type):
        return pa.nulls(len(times), pa.float64())
    if not pa.types.is_duration(times.type):
        times = _stamps(times)
    # Whole seconds apart from the rest, so that every unit rounds to the same float.
    step = _NANOSECONDS[times.type.unit]
    seconds, ticks = np.divmod(values(times), 10**9 // step)
    return wrap((seconds + ticks * step / 1e9) / SECONDS_PER_DAY, valid(times))


def difference(a: pa.Array, b: pa.Array) -> pa.Array:
    """The duration from `b` to `a`. One may be a text literal, or all nulls."""
    a, b = _stamps(a, b), _stamps(b, a)
    if not (a.type.tz and b.type.tz):
        a, b = _clock(a), _clock(b)
    # Nanoseconds span only 292 years, so they would overflow.
    a, b = (side.cast(pa.timestamp("us"), safe=False) for side in (a, b))
    ticks = wrap(values(a) - values(b), valid(a) & valid(b))
    return ticks.view(pa.duration("us"))


def comparable(a: pa.Array, b: pa.Array) -> tuple[NDArray[Any], NDArray[Any]]:
    """Integers that compare as the two times do. One may be a text literal."""
    a, b = _stamps(a, b), _stamps(b, a)
    if not (a.type.tz and b.type.tz):
        a, b = _clock(a), _clock(b)
    x, y = values(a), values(b)
    step_x, step_y = _NANOSECONDS[a.type.unit], _NANOSECONDS[b.type.unit]
    if step_x == step_y:
        return x, y
    if step_x < step_y:
        return _coarsened(x, y, step_y // step_x)
    y, x = _coarsened(y, x, step_x // step_y)
    return x, y


def same_type(a: pa.Array, b: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Two times in one Arrow type. One may be a text literal, or all nulls."""
    if a.type == b.type:
        return a, b
    stamps = _stamps(a, b), _stamps(b, a)
    zone = next((s.type.tz for s in stamps if s.type.tz), None)
    if kind_of(a.type) != "time":  # A literal's offset does not set the zone.
        zone = stamps[1].type.tz
    a, b = (_in_zone(s, zone) for s in stamps)
    return a, b


def _in_zone(stamps: pa.Array, zone: str | None) -> pa.Array:
    if zone and not stamps.type.tz:
        stamps = pc.assume_timezone(
            stamps, zone, ambiguous="earliest", nonexistent="latest"
        )
    return stamps.cast(pa.timestamp("us", zone), safe=False)


def _coarsened(
    fine: NDArray[Any], coarse: NDArray[Any], ratio: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Half steps of the coarse unit, as the fine unit could overflow."""
    whole = fine // ratio
    return 2 * whole + (whole * ratio != fine), np.multiply(coarse, 2)


def _clock(stamps: pa.Array) -> pa.Array:
    return pc.local_timestamp(stamps) if stamps.type.tz else stamps


def _stamps(times: pa.Array, other: pa.Array | None = None) -> pa.Array:
    if pa.types.is_timestamp(times.type):
        return times
    if kind_of(times.type) != "text":
        return times.cast(pa.timestamp("ms"))
    text = times[0].as_py()
    when = moment(text)
    if when.tzinfo and not (other is not None and getattr(other.type, "tz", None)):
        raise FormulaError(
            f"{text!r} has a time zone, but the column beside it has none: "
            "leave the zone out."
        )
    return pa.array([when], pa.timestamp("us", "UTC" if when.tzinfo else None))
