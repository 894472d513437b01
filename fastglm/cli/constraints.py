"""The options `--fixed` and `--bounds`, and what their texts mean."""

from collections.abc import Callable
from typing import Any

import click


def _by_name(read: Callable[[str], Any]) -> Callable[..., dict[str, Any]]:
    """A callback that reads each `NAME=VALUE`. A name may hold `=` too, and a value cannot."""

    def callback(
        context: click.Context, option: click.Option, texts: tuple[str, ...]
    ) -> dict[str, Any]:
        found = {}
        for text in texts:
            name, _, value = (part.strip() for part in text.rpartition("="))
            if name in found:
                raise click.BadParameter(f"{name} is given twice.")
            try:
                found[name] = read(value if name else "")
            except ValueError:
                raise click.BadParameter(
                    f"Write {option.metavar}, and not {text!r}."
                ) from None
        return found

    return callback


def _interval(text: str) -> tuple[float | None, ...]:
    low, high = text.split(":")
    return tuple(float(end) if end.strip() else None for end in (low, high))


fixed = click.option(
    "--fixed",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_by_name(float),
    help="Hold a coefficient, as in 'fuel[T.diesel]=0.18'. Repeat it for more.",
)
bounds = click.option(
    "--bounds",
    metavar="NAME=LOWER:UPPER",
    multiple=True,
    callback=_by_name(_interval),
    help="Limit a coefficient, as in age=0: or age=-1:1. Repeat it for more.",
)
