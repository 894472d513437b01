"""The commands before and after a fit: `describe`, `compare` and `rating-table`."""

import io
import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

import fastglm
from fastglm.cli import options, printing
from fastglm.files import CHART_MARK, check_output, write_whole

if TYPE_CHECKING:
    from fastglm import Model

MOST_GRID_VALUES = 1_000_000
# Of a one-way table that `--by` does not name, text shows this many rows.
_PRINTED_ROWS = 30


@click.command()
@options.data
@click.option(
    "--response", metavar="EXPRESSION", help="Tabulate its mean by each column."
)
@click.option("--weights", metavar="EXPRESSION", help="Each row's exposure.")
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help="Print only this table: a column, an expression, cut() or a:b. Repeat it for more.",
)
@options.reading
@options.as_json
def describe(as_json: bool, **given: Any) -> None:
    """Summarise every column, before any model.

    \b
    Example:
      fastglm describe lake/policies --response 'claims / years' --weights years
    """
    with options.opened(given) as data:
        found = fastglm.describe(data, **given)
    tables = {name: found.by[name] for name in given["by"] or found.by}
    if as_json:
        by = {name: printing.records(table) for name, table in tables.items()}
        columns = printing.records(found.columns)
        printing.print_json({"rows": found.rows, "columns": columns, "by": by})
        return
    click.echo(str(found))
    most = None if given["by"] else _PRINTED_ROWS
    for table in tables.values() if given["by"] or given["response"] else ():
        text = table.to_string(max_rows=most, float_format="{:,.6g}".format)
        click.echo(f"\n{text}")


def _named_models(paths: Sequence[str], group: Sequence[str]) -> "dict[str, Model]":
    """The models by their files' names. A file of many gives each of its own."""
    from fastglm.model.checking.keys import spelled

    models = {}
    for path in paths:
        name, found = path.removesuffix(".json"), fastglm.load(path)
        if not isinstance(found, Mapping):
            models[name] = found
        elif group:
            models[name] = options.one_model(path, group)
        else:
            prefix = f"{name}: " if len(paths) > 1 else ""
            models |= {prefix + spelled(key, ", "): own for key, own in found.items()}
    return models


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--data",
    metavar="DATA",
    multiple=True,
    help="Also measure the models on these rows.",
)
@click.option(
    "--format",
    "style",
    type=click.Choice(["text", "markdown", "latex", "html"]),
    default="text",
    show_default=True,
)
@click.option(
    "--double-lift",
    metavar="FILE",
    help="Draw the first two models' chart here, as SVG.",
)
@click.option(
    "--unseen",
    type=click.Choice(["error", "nan", "reference"]),
    default="nan",
    show_default=True,
    help="With nan, a row that one model cannot score is left out for all.",
)
@options.reading
@options.group
@options.as_json
def compare(
    models: tuple[str, ...],
    style: str,
    double_lift: str | None,
    group: tuple[str, ...],
    as_json: bool,
    **given: Any,
) -> None:
    """Print saved models side by side.

    \b
    Example:
      fastglm compare old.json new.json --data lake/policies --where 'year == 2024'
    """
    named = _named_models(models, group)
    if double_lift is not None and not double_lift.lower().endswith(".svg"):
        raise click.UsageError("--double-lift writes SVG, so its file ends in .svg.")
    if not (has_data := bool(given["data"])):
        if double_lift or given["where"] or given["split"]:
            raise click.UsageError("--double-lift, --where and --split need --data.")
        found = fastglm.compare(named)
    else:
        with options.opened(given) as data:
            if double_lift is not None:
                check_output(double_lift, "chart", data)
            found = fastglm.compare(named, data, **given)
    if double_lift is not None:
        svg, notes = io.BytesIO(), {"Creator": CHART_MARK, "Date": None}
        found.plot_double_lift().savefig(svg, format="svg", metadata=notes)
        write_whole(double_lift, svg.getvalue())
    if as_json:
        tables = ["coefficients", "std_errors", "p_values", "measures"]
        tables += ["metrics"] if has_data else []
        printing.print_json({name: getattr(found, name).to_dict() for name in tables})
    else:
        click.echo(str(found) if style == "text" else getattr(found, f"to_{style}")())


def _grid_values(text: str) -> list[Any]:
    """`1,2,5`, or `first:last` with both ends, or `first:last:step`."""
    if ":" not in text:
        numbers = [Decimal(word) for word in text.split(",")]
    else:
        first, last, step = map(Decimal, [*text.split(":", 2), "1"][:3])
        count = math.floor((last - first) / step) + 1
        if not 0 < count <= MOST_GRID_VALUES:
            raise click.BadParameter(f"A range has 1 to {MOST_GRID_VALUES:,} values.")
        numbers = [first + at * step for at in range(count)]
    are_whole = all(number == int(number) for number in numbers)
    return [int(number) if are_whole else float(number) for number in numbers]


def _grid(
    _: click.Context, __: click.Parameter, texts: Sequence[str]
) -> dict[str, Any]:
    try:
        pairs = (text.rsplit("=", 1) for text in texts)
        return {name: _grid_values(values) for name, values in pairs}
    except (ValueError, ArithmeticError):
        raise click.BadParameter(
            "Write age=18:90, age=20:90:5 or age=20,40,60."
        ) from None


@click.command("rating-table")
@options.model
@click.option(
    "--grid",
    metavar="COLUMN=VALUES",
    multiple=True,
    callback=_grid,
    help="A number's values: age=18:90, age=20:90:5 or age=20,40,60. Repeat it for more.",
)
@click.option("--out", metavar="FILE", help="Write this Excel workbook.")
@options.group
@options.as_json
def rating_table(
    model: str,
    grid: dict[str, Any],
    out: str | None,
    group: tuple[str, ...],
    as_json: bool,
) -> None:
    """Print a log-link model as a base rate and relativities.

    \b
    Example:
      fastglm rating-table model.json --grid age=18:90 --out tariff.xlsx
    """
    rating = options.one_model(model, group).rating_table(grid)
    if out is not None:
        rating.to_excel(out)
    if as_json:
        tables = {
            name: printing.records(table) for name, table in rating.tables.items()
        }
        printing.print_json({"base": rating.base, "tables": tables})
    elif out is None:
        click.echo(rating.to_string())
    else:
        click.echo(
            f"Wrote the base rate, {rating.base:.6g}, and {len(rating.tables)} tables."
        )


COMMANDS = (describe, compare, rating_table)
