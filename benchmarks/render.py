"""Results into the manual: `python -m benchmarks.render`."""

import json
import re
from pathlib import Path

import click

from benchmarks import verdict
from benchmarks.case import Case
from benchmarks.cases import TABLES
from benchmarks.contender import ROOT
from benchmarks.race import RESULTS

START, END = "<!-- results: start -->", "<!-- results: end -->"
TITLES = {
    "workloads": "Against the fastest peer",
    "memory": "Within a memory budget",
    "shapes": "Awkward shapes, within a 256 MB budget",
    "reads": "Reading once",
    "scaling": "Many files, clusters and growth",
    "large": "The largest jobs",
    "start": "Cold start",
    "features": "Scoring, inference and summaries",
    "variants": "Other lakes, families and inputs",
    "r": "Against R",
    "distributed": "Against distributed libraries",
}
Measured = list[tuple[Case, verdict.Record]]


@click.command()
@click.option(
    "--results", type=click.Path(exists=True, path_type=Path), default=RESULTS
)
@click.option("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
def main(results: Path, page: Path) -> None:
    """Write the race's tables into the page, and its chart beside it.

    They replace what stands between the page's two `results` markers. A page without
    markers gets them at its end.
    """
    saved = json.loads(results.read_text())
    versions = ", ".join(f"{name} {v}" for name, v in saved["versions"].items())
    parts = [f"Machine: {saved['machine']}.", f"Versions: {versions}."]
    for name, cases in TABLES.items():
        records = [(case, saved["cases"].get(case.name)) for case in cases]
        measured = [(case, record) for case, record in records if record]
        if not measured:
            continue
        parts.append(f"## {TITLES[name]}")
        if name == "workloads":
            chart(measured, picture := page.with_suffix(".svg"))
            parts.append(f"![Speed-up over the fastest peer]({picture.name})")
        parts += [table(measured), f"Repeat with `python -m benchmarks.race {name}`."]
    text = page.read_text() if page.exists() else "# Benchmarks\n"
    if START not in text:
        text += f"\n{START}\n{END}\n"
    block = "\n\n".join([START, *parts, END])
    page.write_text(re.sub(f"(?s){START}.*{END}", lambda _: block, text))


def table(measured: Measured) -> str:
    rows = [verdict.cells(case, record) for case, record in measured]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [headings, ["---"] * len(headings)]
    lines += [[row[heading] for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(measured: Measured, path: Path) -> None:
    """Draw a bar for each speed-up, with a tick at its target."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    measured = [pair for pair in measured if verdict.speed_up(pair[1])]
    names = [f"{c.name} ({c.peer.label.split(',')[0]})" for c, _ in measured if c.peer]
    ratios = [verdict.speed_up(record) or 0 for _, record in measured]
    figure = Figure((7.5, 1 + 0.32 * len(names)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, ratios, height=0.6, color="#3572a5")
    targets = [case.faster for case, _ in measured]
    axes.plot(targets, names, "|", color="#c2410c", ms=16, mew=2, label="target")
    for row, (ratio, target) in enumerate(zip(ratios, targets)):
        axes.text(max(ratio, target), row, f"  {ratio:.1f}x", va="center")
    axes.axvline(1, color="grey", linewidth=0.8, linestyle=":")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the peer, from Parquet folder to result")
    figure.legend(frameon=False, loc="outside right upper")
    with rc_context({"svg.hashsalt": "fastglm", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main()
