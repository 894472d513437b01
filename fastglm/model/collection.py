"""All that `Models` consists of."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from fastglm.design.grouping import Group, Grouping
from fastglm.errors import Error
from fastglm.model.state import State
from fastglm.sources.places import Place


class Member(NamedTuple):
    """Which of many fits: its formula's key, and its group if there are groups."""

    formula: Hashable
    group: Group = ()


@dataclass(frozen=True, eq=False)
class Collection:
    """Fitted models, and the errors of those that failed.

    `by_formula` says that a list or dict of formulas was given, so that keys name them.
    `input_places` is as in `State`.
    """

    states: dict[Member, State]
    errors: dict[Member, Error]
    grouping: Grouping | None
    by_formula: bool
    reads: int
    input_places: tuple[Place, ...] = ()

    def key(self, member: Member) -> Hashable:
        """The key under which users find a member. A formula that failed in every group
        before any was fitted has only its own.
        """
        if not member.group:
            return member.formula
        value = member.group if member.group[1:] else member.group[0]
        return (member.formula, value) if self.by_formula else value

    def describe(self, member: Member) -> str:
        """A member as messages name it."""
        parts = [repr(member.formula)] if self.by_formula or not member.group else []
        if self.grouping and member.group:
            parts.append(self.grouping.describe(member.group))
        return ", ".join(parts)

    @property
    def level_names(self) -> list[str]:
        """The names of the `levels`."""
        groups = self.grouping.names if self.grouping else []
        return ["model", *groups] if self.by_formula or not groups else groups

    def levels(self, member: Member) -> tuple[Hashable, ...]:
        """A member's key as the flat levels of a table's index."""
        if self.by_formula or not self.grouping:
            return (member.formula, *member.group)
        return member.group
