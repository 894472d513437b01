"""The library's advice, such as `Use unseen='nan'`, as it is typed in a shell."""

import re
import shlex
from collections.abc import Iterable

import click

_QUOTED = r"""'[^']*'|"[^"]*\""""
_CSV_OPTION = re.compile(rf"""csv=\{{["'](\w+)["']: ({_QUOTED}|\d+|\.\.\.)\}}""")
_PENALTY = re.compile(r"(?:fastglm\.)?\b(Ridge|Lasso|ElasticNet|GroupLasso)\(")
# An argument with its value or without one. It is no part of a path or a quotation.
_ARGUMENT = re.compile(
    rf"""(?<![^\s(])([a-z_]+)=({_QUOTED}|True\b|\d+(?![^\s.,])|(?=[\s.,;]|$))"""
)
# Arguments that a message names bare. Others, such as `family`, are ordinary words too.
_BARE = re.compile(r"^(tol|max_passes|memory|penalty)(?= is )|(?<= )storage_options\b")


def respelled(message: str, parameters: Iterable[click.Parameter]) -> str:
    """The message, with each argument that is one of `parameters` as its option."""
    options = {p.name: p for p in parameters if isinstance(p, click.Option)}

    def flag(name: str) -> str:
        return options[name].opts[0] if name in options else name

    def argument(match: re.Match[str]) -> str:
        name, value = match[1], match[2].strip("'\"")
        if name not in options or _is_in_formula(match):
            return match[0]
        if value in ("", "True"):
            return flag(name)
        return f"{flag(name)} {shlex.quote(value)}"

    message = _CSV_OPTION.sub(
        lambda match: f"{match[1]}={match[2].strip('.')}", message
    )
    message = message.replace("csv= is for", "--delimiter and its like are for")
    message = _PENALTY.sub(
        lambda match: re.sub(r"\B(?=[A-Z])", "_", match[1]).lower() + "(", message
    )
    message = _ARGUMENT.sub(argument, message)
    return _BARE.sub(lambda match: flag(match[0]), message)


def _is_in_formula(match: re.Match[str]) -> bool:
    """Whether an argument is a term's, as in `C(g, missing='level')`."""
    before = match.string[: match.start()]
    in_call = re.search(r"\w\((?:[^()]|\([^()]*\))*$", before) is not None
    return in_call or "'level'" in match.string[match.start() : match.end() + 20]
