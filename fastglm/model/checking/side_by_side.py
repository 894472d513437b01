"""Models side by side as a journal prints them, in Markdown, LaTeX and HTML."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from fastglm.errors import ArgumentError, require

STARS = ((0.01, "***"), (0.05, "**"), (0.1, "*"))
LEGEND = "Standard errors in parentheses. *** p < 0.01, ** p < 0.05, * p < 0.1."
MOST_DIGITS = 15

Row = list[str]


def number(value: float, digits: int) -> str:
    """A number with `digits` decimals, or more where those would show under two figures."""
    if not (isinstance(digits, int) and 0 <= digits <= MOST_DIGITS):
        raise ArgumentError(f"digits is a whole number from 0 to {MOST_DIGITS}.")
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:.{max(digits - 1, 1)}e}"
    needed = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value + 0.0:,.{max(digits, needed)}f}"


def estimate_cells(
    estimate: float, error: float, p: float, digits: int
) -> tuple[str, str]:
    """An estimate with its stars, and the standard error that stands under it."""
    stars = next((mark for bound, mark in STARS if p < bound), "")
    under = "" if math.isnan(error) else f"({number(error, digits)})"
    return (number(estimate, digits) or "aliased") + stars, under


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def _markdown_text(text: str) -> str:
    """Brackets make a link only before `(`, and an underscore inside a word is plain."""
    text = re.sub(r"[\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return text.replace("](", r"]\(")


class SideBySide(NamedTuple):
    """Cells of plain text: a heading, and blocks of rows, the coefficients first."""

    heading: Row
    blocks: Sequence[list[Row]]

    def _rows(self) -> list[Row]:
        rows = [self.heading, *(row for block in self.blocks for row in block)]
        return [[_one_line(cell) for cell in row] for row in rows]

    def _tabulated(self, rows: list[Row], style: str) -> str:
        sides = ["left", *["center"] * (len(self.heading) - 1)]
        return require("tabulate", "tables").tabulate(
            rows[1:], rows[0], style, colalign=sides, disable_numparse=True
        )

    def text(self) -> str:
        """For a terminal."""
        (_, *heading), *rows = self._rows()
        table = pd.DataFrame(
            [row[1:] for row in rows], [row[0] for row in rows], heading
        )
        return f"{table.to_string()}\n\n{LEGEND}"

    def markdown(self) -> str:
        """A pipe table."""
        rows = [[_markdown_text(cell) for cell in row] for row in self._rows()]
        return f"{self._tabulated(rows, 'pipe')}\n\n{_markdown_text(LEGEND)}"

    def html(self) -> str:
        """A `table` element, with the legend at its foot."""
        legend = LEGEND.replace("<", "&lt;")
        foot = (
            f'<tfoot><tr><td colspan="{len(self.heading)}">{legend}</td></tr></tfoot>'
        )
        table = str(self._tabulated(self._rows(), "html")).removesuffix("</table>")
        return f"{table}{foot}\n</table>"

    def latex(self) -> str:
        """A `tabular` with the rules of booktabs."""
        lines = self._tabulated(self._rows(), "latex_booktabs").split("\n")
        begin, top, heading, _, *rest = (x.replace("|", r"\textbar{}") for x in lines)
        body, rows = [], iter(rest)
        for at, block in enumerate(self.blocks):
            body += [r"\midrule"] if block else []
            for _, line in zip(block, rows):
                name, separator, cells = line.partition(" & ")
                if at == 0:
                    cells = re.sub(r"\*+", r"$^{\g<0>}$", cells)
                cells = re.sub(r"(?<!\S)-(?=\d)", "$-$", cells)
                # The end of the row above would take these as its options.
                body.append(re.sub(r"^\s*(?=[\[*])", " {}", name) + separator + cells)
        legend = re.sub(r"(\*+) (p < [\d.]+\d)", r"$^{\1}\2$", LEGEND)
        foot = rf"\multicolumn{{{len(self.heading)}}}{{l}}{{\footnotesize {legend}}}"
        bottom, end = rows
        return "\n".join([begin, top, heading, *body, bottom, foot, end])
