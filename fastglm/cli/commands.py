"""The commands. Heavy modules load only once one runs, so that help is instant."""

from typing import Any

import click

import fastglm
from fastglm.cli import constraints, exploring, options, printing, refining
from fastglm.files import check_output


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(fastglm.__version__, prog_name="fastglm")
def program() -> None:
    """Exact generalised linear models on data too big for memory.

    The exit status is 2 for usage or a formula, 3 for data, 4 for convergence and 75
    for a failure that a retry may mend.
    """


@program.command()
@options.data
@click.argument("formula")
@click.option(
    "--by",
    metavar="COLUMN",
    multiple=True,
    help="Fit a model for each of its values. Repeat it for more columns.",
)
@options.family
@click.option("--cov", metavar="KIND", default="classical", help="Or HC0, or HC1.")
@click.option(
    "--cluster",
    metavar="COLUMN",
    multiple=True,
    help="Cluster the standard errors. Repeat it for more dimensions.",
)
@click.option(
    "--penalty",
    metavar="CALL",
    help="Such as 'ridge(1e-6)', 'lasso(0.01, standardize=True)', "
    "'elastic_net(0.01, 0.5)' or 'group_lasso(0.01)'.",
)
@constraints.bounds
@constraints.fixed
@options.search
@options.reading
@click.option("--out", metavar="FILE", help="Save the model here.")
@options.as_json
def fit(
    formula: str, by: tuple[str, ...], out: str | None, as_json: bool, **given: Any
) -> None:
    """Fit a model, and print its summary.

    DATA is one or more Parquet or CSV files, folders, globs or URLs, or a Delta
    or Iceberg table.

    \b
    Example:
      fastglm fit lake 'claims ~ age + region' --family poisson --out model.json
    """
    options.check_order(given["data"], formula)
    if given["penalty"] is not None:
        given["penalty"] = options.parse_penalty(given["penalty"])
    if given["start"] is not None:
        given["start"] = (fastglm.load if by else options.one_model)(given["start"])
    given["cluster"] = list(given["cluster"]) or None
    with options.opened(given) as data:
        if out is not None:
            check_output(out, "model", data)
        fitted = (
            fastglm.fit_many(formula, data, by, **given)
            if by
            else fastglm.fit(formula, data, **given)
        )
    if out is not None:
        fitted.save(out)
    printing.print_fitted(fitted, as_json)


@program.command()
@options.model
@options.data
@click.option("--out", metavar="FOLDER", required=True, help="A folder or URL.")
@click.option(
    "--keep",
    metavar="COLUMN",
    multiple=True,
    help="Copy this column to the output. Repeat it for more.",
)
@click.option(
    "--name", default="prediction", show_default=True, help="The prediction's column."
)
@click.option("--overwrite", is_flag=True, help="Replace earlier predictions.")
@click.option(
    "--kind",
    type=click.Choice(["response", "link", "class", "pearson", "deviance"]),
    default="response",
    show_default=True,
    help="The mean, the linear predictor, the likeliest class or a residual.",
)
@click.option("--offset/--no-offset", default=True, help="Whether to add the offset.")
@options.unseen
@options.reading
@options.as_json
def predict(model: str, as_json: bool, **given: Any) -> None:
    """Score rows into a Parquet folder, and print their counts.

    \b
    Example:
      fastglm predict model.json lake/quotes --out lake/scores --keep quote_id
    """
    loaded = fastglm.load(model)
    with options.opened(given) as data:
        storage = dict(data.storage_options)
        counts = loaded.predict_to(data, storage_options=storage, **given)
    if as_json:
        printing.print_json(counts)
    else:
        outside = counts.get("outside")
        click.echo(
            f"Wrote {counts['rows']:,} rows: {counts['missing']:,} with a missing "
            f"input, {counts['unseen']:,} with an unseen level or combination"
            + (f", {outside:,} outside a curve's fitted range." if outside else ".")
        )


@program.command()
@options.model
@options.group
@options.as_json
def summary(model: str, group: tuple[str, ...], as_json: bool) -> None:
    """Print a saved model's summary.

    \b
    Example:
      fastglm summary model.json
    """
    loaded = options.one_model(model, group) if group else fastglm.load(model)
    printing.print_fitted(loaded, as_json)


@program.command()
@options.model
@options.data
@options.by
@options.unseen
@options.reading
@options.group
@options.as_json
def evaluate(model: str, group: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Print metrics, lift and calibration on some data.

    \b
    Example:
      fastglm evaluate model.json lake/policies --where 'year == 2024' --by region
    """
    loaded = options.one_model(model, group)
    with options.opened(given) as data:
        results = loaded.evaluate(data, **given)
    printing.print_evaluation(results, as_json)


@program.command()
@options.model
@options.data
@click.option("--out", metavar="FILE", required=True, help="The HTML file.")
@click.option("--title", default="Model report", show_default=True, help="Its heading.")
@options.by
@options.unseen
@options.reading
@options.group
def report(model: str, group: tuple[str, ...], out: str, **given: Any) -> None:
    """Write one self-contained HTML report.

    \b
    Example:
      fastglm report model.json lake/policies --out report.html --by region
    """
    loaded = options.one_model(model, group)
    with options.opened(given) as data:
        loaded.report(data, out, **given)


@program.command()
@options.model
@click.option(
    "--dialect",
    metavar="NAME",
    default="duckdb",
    show_default=True,
    help="Or postgres, spark, bigquery or snowflake.",
)
@options.unseen
@click.option("--offset/--no-offset", default=True, help="Whether to add the offset.")
@options.group
@options.as_json
def sql(
    model: str,
    dialect: str,
    unseen: str,
    offset: bool,
    group: tuple[str, ...],
    as_json: bool,
) -> None:
    """Print the prediction as an SQL expression.

    Several classes give a select list, with a column prediction_<class> for each.

    \b
    Example:
      fastglm sql model.json --dialect postgres
    """
    from fastglm.model.output.sql import select_list

    written = options.one_model(model, group).to_sql(dialect, unseen, offset)
    if as_json:
        printing.print_json(written)
    else:
        text = written if isinstance(written, str) else select_list(written, dialect)
        click.echo(text, color=True)  # or click would strip escapes from a level


@program.command()
@options.data
@click.option("--rows", "-n", type=click.IntRange(min=0), default=5, show_default=True)
@options.source
def head(rows: int, **given: Any) -> None:
    """Print the columns and the first rows, as fastglm reads them.

    \b
    Example:
      fastglm head policies.csv --rows 10 --date-format '%d/%m/%Y'
    """
    with options.opened(given) as data:
        click.echo(data.head(rows, **given).to_string(index=False))


@program.command()
@options.data
@options.source
def count(**given: Any) -> None:
    """Print the number of rows.

    \b
    Example:
      fastglm count lake/policies --where 'year == 2024'
    """
    with options.opened(given) as data:
        click.echo(data.count(**given))


for command in (*refining.COMMANDS, *exploring.COMMANDS):
    program.add_command(command)
