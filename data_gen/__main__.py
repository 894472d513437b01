"""The command line: `python -m data_gen WORKLOAD FOLDER`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from data_gen import WORKLOADS, Workload, write

OPTIONS = [
    click.Option(
        [f"--{field.name.replace('_', '-')}"],
        type=type(field.default),
        is_flag=field.type is bool or None,
        default=None,
        help=field.metadata["help"],
    )
    for field in dataclasses.fields(Workload)
    if field.metadata
]


@click.command(params=[*OPTIONS])
@click.argument("name", metavar="WORKLOAD", type=click.Choice(list(WORKLOADS)))
@click.argument("folder", type=click.Path(path_type=Path))
def main(name: str, folder: Path, **options: Any) -> None:
    """Write a lake to FOLDER, and print the formula that it was drawn from.

    WORKLOAD is dense, wide, ols, insurance, severity, softmax, clicks, panel, path,
    small, motor, experiment, movers or movers_poisson; options change its settings.
    FOLDER/_truth.json has the true coefficients.
    """
    changes = {option: value for option, value in options.items() if value is not None}
    workload = dataclasses.replace(WORKLOADS[name], **changes)
    try:
        write(workload, folder)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(workload.formula)


if __name__ == "__main__":
    main()
