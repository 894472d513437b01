"""The commands that choose or refine a model: `path`, `update`, `drop1`, `add1`, `wald`."""

from typing import Any

import click

import fastglm
from fastglm.cli import options, printing
from fastglm.files import check_output


def _alphas(_: click.Context, __: click.Parameter, text: str) -> int | list[float]:
    try:
        return (
            int(text) if text.isdigit() else [*map(float, text.rstrip(",").split(","))]
        )
    except ValueError:
        raise click.BadParameter("Give a count, or numbers such as 0.1,0.01.") from None


@click.command()
@options.data
@click.argument("formula")
@options.family
@click.option(
    "--l1-ratio",
    default=1.0,
    show_default=True,
    help="1 is the lasso, and 0 the ridge.",
)
@click.option(
    "--alphas",
    metavar="COUNT|LIST",
    default="50",
    show_default=True,
    callback=_alphas,
    help="How many strengths to try, or the strengths, such as 0.1,0.01.",
)
@click.option(
    "--folds", default=5, show_default=True, help="For cross-validation; 0 for none."
)
@click.option("--fold-by", metavar="COLUMN", help="Keep its groups in one fold each.")
@click.option("--standardize", is_flag=True, help="Penalise columns at unit variance.")
@click.option(
    "--free",
    metavar="TERM",
    multiple=True,
    help="Leave it unpenalised. Repeat for more.",
)
@options.search
@options.reading
@click.option(
    "--select",
    type=click.Choice(["best", "1se"]),
    default="best",
    show_default=True,
    help="The least held-out deviance, or the greatest alpha within a standard error.",
)
@click.option("--out", metavar="FILE", help="Save the selected model here.")
@options.as_json
def path(
    formula: str, select: str, out: str | None, as_json: bool, **given: Any
) -> None:
    """Fit many penalties, and cross-validate them.

    \b
    Example:
      fastglm path lake 'y ~ .' --family binomial --select 1se --out model.json
    """
    options.check_order(given["data"], formula)
    given["folds"] = given["folds"] or None
    if out is not None and not given["folds"]:
        raise click.UsageError(
            "--out saves the model that --folds selects, so needs some."
        )
    if given["start"] is not None:
        given["start"] = options.one_model(given["start"])
    with options.opened(given) as data:
        if out is not None:
            check_output(out, "model", data)
        found = fastglm.fit_path(formula, data, **given)
    selected = found.best if select == "best" else found.best_1se
    if out is not None and selected is not None:
        selected.save(out)
    printing.print_path(found, selected, as_json)


@click.command()
@options.model
@options.data
@click.option(
    "--change", metavar="TERMS", help="Such as '+ fuel - brand', or a whole formula."
)
@options.group
@options.reading
@click.option("--out", metavar="FILE", help="Save the model here. It may be MODEL.")
@options.as_json
def update(
    model: str,
    change: str | None,
    group: tuple[str, ...],
    out: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Refit a saved model with its own options, starting from it.

    \b
    Example:
      fastglm update yesterday.json lake/policies --out today.json
    """
    loaded = options.one_model(model, group) if group else fastglm.load(model)
    with options.opened(given) as data:
        if out is not None:
            check_output(out, "model", data)
        found = loaded.update(change, data, **given)
    if out is not None:
        found.save(out)
    printing.print_fitted(found, as_json)


@click.command()
@options.model
@options.data
@options.group
@options.reading
@options.as_json
def drop1(model: str, group: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Test each term by refitting without it.

    \b
    Example:
      fastglm drop1 model.json lake/policies
    """
    loaded = options.one_model(model, group)
    with options.opened(given) as data:
        printing.print_table(loaded.drop1(data, **given), as_json)


@click.command()
@options.model
@options.data
@click.option(
    "--term",
    "terms",
    required=True,
    multiple=True,
    help="A term to try. Repeat for more.",
)
@options.group
@options.reading
@options.as_json
def add1(model: str, group: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Test each of some terms by refitting with it.

    \b
    Example:
      fastglm add1 model.json lake/policies --term fuel --term age:region
    """
    loaded = options.one_model(model, group)
    with options.opened(given) as data:
        printing.print_table(loaded.add1(data, **given), as_json)


@click.command()
@options.model
@click.argument("hypotheses", nargs=-1, required=True)
@options.group
@options.as_json
def wald(
    model: str, hypotheses: tuple[str, ...], group: tuple[str, ...], as_json: bool
) -> None:
    """Test linear hypotheses about the coefficients.

    \b
    Example:
      fastglm wald model.json 'fuel[T.gas] = fuel[T.petrol]' 'age = 0'
    """
    test = options.one_model(model, group).wald(*hypotheses)
    if as_json:
        printing.print_json(vars(test) | {"table": printing.records(test.table)})
    else:
        click.echo(str(test))


COMMANDS = path, update, drop1, add1, wald
