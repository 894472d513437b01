"""The options that commands share, and what their texts mean."""

import ast
import json
import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from fastglm.errors import ArgumentError, FitWarning, suggestion

if TYPE_CHECKING:
    from fastglm import Dataset, Model
    from fastglm.solve.penalties import Penalty

Decorator = Callable[[Any], Any]
MOST_PENALTY_CHARACTERS = 100_000
_CSV_OPTIONS = ("delimiter", "decimal", "encoding", "skip_rows", "date_format")


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda f, d: d(f), reversed(decorators), command)


data = click.argument("data", nargs=-1, required=True)
model = click.argument("model")
group = click.option(
    "--group",
    metavar="VALUE",
    multiple=True,
    help="Use this group's model, of a file of many. Repeat it for each --by.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
by = click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help="Compare actual with expected by a column, an expression, cut() or a:b. "
    "Repeat it for more.",
)
unseen = click.option(
    "--unseen",
    type=click.Choice(["error", "nan", "reference"]),
    default="error",
    show_default=True,
    help="For a new level, or a row that the fit does not determine.",
)
source = _together(
    click.option(
        "--where", metavar="CONDITION", help="Use only the rows that meet it."
    ),
    click.option(
        "--split",
        type=click.Choice(["train", "test"]),
        help="Use one side of a split by the hash of --split-by.",
    ),
    click.option(
        "--split-by",
        metavar="COLUMN",
        multiple=True,
        help="The key that stays on one side. Repeat it for more columns.",
    ),
    click.option(
        "--split-test",
        metavar="SHARE",
        type=click.FloatRange(0, 1, min_open=True, max_open=True),
        help="The share of the keys on the test side.  [default: 0.2]",
    ),
    click.option(
        "--split-seed",
        metavar="NUMBER",
        type=int,
        help="For another split.  [default: 0]",
    ),
    click.option(
        "--storage-options", metavar="JSON", help="Settings for an object store."
    ),
    click.option(
        "--version",
        "--table-version",
        metavar="NUMBER",
        type=int,
        help="A Delta version or an Iceberg snapshot id.  [default: the latest]",
    ),
    click.option(
        "--delimiter",
        metavar="CHARACTER",
        callback=lambda _, __, text: "\t" if text in ("tab", "\\t") else text,
        help="What separates a CSV file's fields, such as ';' or tab.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="A CSV file's decimal mark."
    ),
    click.option("--encoding", metavar="NAME", help="A CSV file's, such as cp1252."),
    click.option(
        "--skip-rows",
        metavar="COUNT",
        type=click.IntRange(min=0),
        help="The lines above a CSV file's header.",
    ),
    click.option(
        "--date-format", metavar="FORMAT", help="A CSV file's, such as '%d/%m/%Y'."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option(
        "--memory", metavar="SIZE", help="Memory for data in each process, as in 2GB."
    ),
)
family = _together(
    click.option(
        "--family",
        metavar="NAME",
        default="gaussian",
        show_default=True,
        help="Such as binomial, poisson, gamma, 'tweedie(1.5)' or multinomial.",
    ),
    click.option(
        "--link", metavar="NAME", help="Such as log, logit, probit or canonical."
    ),
    click.option("--weights", metavar="EXPRESSION", help="Prior (precision) weights."),
    click.option("--freq-weights", metavar="EXPRESSION", help="Row counts."),
    click.option(
        "--missing",
        type=click.Choice(["drop", "error"]),
        default="drop",
        show_default=True,
        help="For rows that lack a used value.",
    ),
    click.option(
        "--reference",
        type=click.Choice(["first", "largest"]),
        default="first",
        show_default=True,
        help="Each factor's reference level.",
    ),
)
search = _together(
    click.option("--start", metavar="MODEL", help="A saved model to start from."),
    click.option(
        "--checkpoint", metavar="FILE", help="The same command resumes from it."
    ),
    click.option(
        "--tol",
        type=float,
        default=1e-4,
        show_default=True,
        help="The coefficients' bound, in standard errors.",
    ),
    click.option("--max-passes", type=int, help="Fail after this many passes."),
)
reading = _together(
    source,
    click.option(
        "--progress/--no-progress",
        default=None,
        help="Show a progress bar.  [default: in a terminal]",
    ),
    click.option("--strict", is_flag=True, help="Fail on a warning, before writing."),
)


@contextmanager
def opened(options: dict[str, Any]) -> Iterator["Dataset"]:
    """The data, on its cluster. It removes from `options` those that it uses."""
    from fastglm import dataset
    from fastglm.engine import connect

    paths, address = list(options.pop("data")), options.pop("scheduler")
    storage = _storage(options.pop("storage_options"))
    given = {name: options.pop(name) for name in _CSV_OPTIONS}
    csv = {name: value for name, value in given.items() if value is not None}
    where, version = options.pop("where"), options.pop("version")
    described = _side(dataset(paths, where, storage, version=version, csv=csv), options)
    with ExitStack() as stack:
        if options.pop("strict", False):
            stack.enter_context(
                warnings.catch_warnings(action="error", category=FitWarning)
            )
        if address is not None:
            stack.enter_context(connect(address))
        yield described


def _side(data: "Dataset", options: dict[str, Any]) -> "Dataset":
    """The side of the data that the split's options ask for. It removes them."""
    side, by = options.pop("split"), list(options.pop("split_by"))
    given = {name: options.pop(f"split_{name}") for name in ("test", "seed")}
    given = {name: value for name, value in given.items() if value is not None}
    if side and by:
        train, test = data.split(by=by, **given)
        return test if side == "test" else train
    if side or by or given:
        raise click.UsageError(
            "A split needs both its side and its key, as in --split train --split-by id."
        )
    return data


def _storage(text: str | None) -> dict[str, Any]:
    try:
        options = json.loads(text or "{}")
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):  # the text may hold a secret, so it is not shown
        raise ArgumentError(
            """--storage-options takes a JSON object, such as '{"anon": true}'."""
        )
    return options


def check_order(data: Sequence[str], formula: str) -> None:
    """Refuse a formula that stands before the data."""
    if "~" not in formula and any("~" in path[1:] for path in data):
        raise click.UsageError("The data comes first, and then the formula, in quotes.")


def one_model(path: str, group: Sequence[str] = ()) -> "Model":
    """A saved model or, of a file of many, that of the group with these values."""
    from fastglm import Models, load
    from fastglm.design.levels import level_name

    found = load(path)
    if not isinstance(found, Models):
        if group:
            raise click.UsageError(f"{path} holds one model, so leave out --group.")
        return found
    collection = found.collection
    named = {
        tuple(map(level_name, collection.levels(member))): member
        for member in (*collection.states, *collection.errors)
    }
    if (member := named.get(tuple(group))) is None:
        example = " ".join(
            f"--group {shlex.quote(value)}" for value in next(iter(named))
        )
        lacking = f", and none for {', '.join(group)}" if group else ""
        raise ArgumentError(
            f"{path} holds {len(found):,} models{lacking}. Choose one, as in {example}."
        )
    if member in collection.errors:
        raise collection.errors[member]
    return found[collection.key(member)]


def parse_penalty(text: str) -> "Penalty":
    """The penalty that a text such as `ridge(1e-6)` spells. Nothing is executed."""
    from fastglm.solve.penalties import PENALTIES

    usage = ArgumentError(
        f"--penalty cannot be {text[:200]!r}. Write ridge(alpha), lasso(alpha), "
        "elastic_net(alpha, l1_ratio) or group_lasso(alpha), with any of "
        "standardize=True, free=['term'] and weights={'term': 0.5}."
    )
    try:
        call = ast.parse(text.strip()[:MOST_PENALTY_CHARACTERS], mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise usage
        values = [ast.literal_eval(node) for node in call.args]
        named = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise usage from None
    kinds = {name.replace("_", ""): kind for name, kind in PENALTIES.items()}
    kind = kinds.get(call.func.id.lower().replace("_", ""))
    if kind is None:
        raise ArgumentError(f"{usage}{suggestion(call.func.id, PENALTIES)}")
    if not isinstance(named.get("standardize", False), bool):
        raise usage
    try:
        return kind(*values, **named)
    except ArgumentError:
        raise
    except TypeError:
        raise usage from None
