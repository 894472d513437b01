"""Judging a case's measurements, and saying them in words."""

from dataclasses import replace
from typing import Any

from benchmarks.case import Case

Record = dict[str, dict[str, Any]]  # by role: fastglm, peer, decode, baseline
SAME = 1.0  # a smaller gap leaves the whole coefficient vector within a standard error
SHORT = 3.0  # a peer may stop this far above the optimum, which only flatters its time
SLOWER = 1.1  # than the baseline, beyond which a case is flagged
TRUTH = 5  # standard errors; of 300 sound estimates, one is further once in 6,000 fits


def gap(case: Case, record: Record) -> float | None:
    """The peer's objective less fastglm's, in mean deviances; a path's widest."""
    ours, theirs = (record.get(role, {}) for role in ("fastglm", "peer"))
    if not (case.same_optimum and "objective" in ours and "objective" in theirs):
        return None
    pairs = zip(ours["objective"], theirs["objective"], strict=True)
    return max(((b - a) * ours["rows"] / a for a, b in pairs), key=abs)


def agrees(case: Case, record: Record) -> bool:
    """Whether the contenders reach one optimum, and it is near the truth where known."""
    near_truth = record.get("fastglm", {}).get("truth", 0) <= TRUTH
    return near_truth and -SAME <= (gap(case, record) or 0) <= SHORT


def speed_up(record: Record) -> float | None:
    ours, theirs = (record.get(role, {}).get("seconds") for role in ("fastglm", "peer"))
    return theirs / ours if ours and theirs else None


def duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.1f} ms"
    return f"{seconds:.{2 if seconds < 10 else 1}f} s"


def cost(run: dict[str, Any], peak: bool = True) -> str:
    if "seconds" not in run:
        return run.get("error", "")
    megabytes = f", {run['peak'] / 1e6:,.0f} MB" if peak and run["peak"] else ""
    return duration(run["seconds"]) + megabytes


def comparison(case: Case, record: Record) -> str:
    ratio = speed_up(record)
    if ratio is None:
        return ""
    if case.slower or ratio < 1:
        text = f"{1 / ratio:.2f}x as long"
    else:
        text = f"{ratio:.1f}x as fast" if ratio >= 2 else f"{ratio:.2f}x as fast"
    together = record["fastglm"].get("started") == record["peer"].get("started")
    return text if together else f"{text}, timed apart"


def against_baseline(case: Case, ours: dict[str, Any], baseline: dict[str, Any]) -> str:
    """The baseline's cost, and how this checkout's time and optimum compare with it."""
    pair = {"fastglm": ours, "peer": baseline}
    ratio, difference = speed_up(pair), gap(replace(case, same_optimum=True), pair)
    if ratio is None:
        return cost(baseline)
    remarks = [cost(baseline), f"now {1 / ratio:.2f}x as long"]
    if 1 / ratio > SLOWER:
        remarks.append("SLOWER")
    if abs(difference or 0) > SAME:
        remarks.append(f"ANOTHER OPTIMUM (gap {difference:.2g})")
    return "; ".join(remarks)


def targets(case: Case, record: Record) -> str:
    """Each target, marked where it was missed or could not be judged."""
    ours, ratio = record.get("fastglm", {}), speed_up(record)
    base = record.get("peer", {}).get("seconds") if case.peer else 0
    extra = ours["seconds"] - base if "seconds" in ours and base is not None else None
    more = " more" if case.peer else ""
    fetched = ours["fetched"] / ours["used"] if "fetched" in ours else None
    megabytes = ours["peak"] / 1e6 if ours.get("peak") else None
    limits = [  # the text, the most allowed, and what was measured
        (
            f"{case.faster:g}x as fast",
            case.faster and 1 / case.faster,
            ratio and 1 / ratio,
        ),
        (f"{case.slower:g}x as long", case.slower, ratio and 1 / ratio),
        (f"{case.extra:g} s{more}", case.extra, extra),
        (f"{case.peak:,g} MB", case.peak, megabytes),
        (f"{case.fetched:g}x the used bytes", case.fetched, fetched),
    ]
    limits = [limit for limit in limits if limit[1]]
    if case.passes is not None:
        limits.append(
            (f"passes at most {case.passes}", case.passes, ours.get("passes"))
        )
    if case.reads is not None:
        limits.append((f"reads at most {case.reads}", case.reads, ours.get("reads")))
    return "; ".join(
        f"{text}: "
        + (
            "not measured"
            if found is None
            else "met"
            if found <= most
            else "**missed**"
        )
        for text, most, found in limits
    )


def cells(case: Case, record: Record) -> dict[str, str]:
    """A case's row of the table, by heading."""
    ours, theirs = record.get("fastglm", {}), record.get("peer", {})
    counts = [ours.get(name) for name in ("passes", "hessian_passes", "reads")]
    difference = gap(case, record)
    flag = ", the peer stops short" if (difference or 0) > SAME else ""
    flag = flag if agrees(case, record) else " **differs**"
    passes = " / ".join("-" if n is None else str(n) for n in counts)
    fetched = truth = ""
    if "fetched" in ours:
        fetched = f"{ours['fetched'] / 1e6:.1f} / {ours['used'] / 1e6:.1f} MB"
    if "truth" in ours:
        truth = f"{ours['truth']:.1f} standard errors{flag}"
    return {
        "case": f"`{case.name}`",
        "what": case.about,
        "rows": f"{(ours or theirs).get('rows', 0):,}",
        "fastglm": cost(ours),
        "against": f"{case.peer.label}: {cost(theirs)}" if case.peer and theirs else "",
        "result": comparison(case, record),
        "target": targets(case, record),
        "one decode": cost(record.get("decode", {}), peak=False),
        "passes / Hessians / reads": passes if any(counts) else "",
        "fetched / used columns": fetched,
        "furthest from the truth": truth,
        "objective gap": "" if difference is None else f"{difference:.1g}{flag}",
    }
