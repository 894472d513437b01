"""The command line: every failure becomes one line and an exit status."""

import functools
import os
import sys
import warnings
from collections.abc import Sequence

import click

from fastglm.cli.commands import program
from fastglm.cli.spelling import respelled
from fastglm.errors import (
    ConvergenceError,
    DataError,
    Error,
    FitWarning,
    FormulaError,
    MissingExtraError,
    TransientError,
)

_STATUSES = (
    (FormulaError, 2),
    (MissingExtraError, 2),
    (DataError, 3),
    (ConvergenceError, 4),
    (TransientError, 75),
)
# What a shell reports for a program that SIGINT or SIGPIPE has ended.
INTERRUPTED, BROKEN_PIPE = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    command = program.commands.get(words[0], program)

    def say(label: str, message: object) -> None:
        line = respelled(" ".join(str(message).splitlines()), command.params)
        click.echo(f"{label}: {line}", err=True)

    warn_once = functools.cache(functools.partial(say, "Warning"))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn_once(str(message))
            warnings.simplefilter("always", FitWarning)
            with program.make_context("fastglm", words) as context:
                program.invoke(context)
    except click.exceptions.Exit as done:
        return done.exit_code
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except Exception as error:
        if os.environ.get("FASTGLM_TRACEBACK"):
            raise
        message, status = _explain(error)
        say("Error", message)
        return status
    return 0


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, click.UsageError):
        command = error.ctx.command_path if error.ctx else "fastglm"
        return f"{error.format_message()} See '{command} --help'.", 2
    if isinstance(error, FitWarning):
        return f"{error} --strict makes this an error, so nothing was written.", 3
    if isinstance(error, Error):
        return str(error), next((n for k, n in _STATUSES if isinstance(error, k)), 1)
    if isinstance(error, MemoryError):
        return "Out of memory. Lower --memory, or use fewer columns.", 1
    return f"{type(error).__name__}: {error} (FASTGLM_TRACEBACK=1 shows where)", 1
