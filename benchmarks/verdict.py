"""Judging a case's measurements, and saying them in words."""

from typing import Any

from benchmarks.cases import Case

Record = dict[str, dict[str, Any]]  # by role: fastglm, peer, decode
SAME = 1.0  # a smaller gap leaves the whole coefficient vector within a standard error
SHORT = 3.0  # a peer may stop this far above the optimum, which only flatters its time


def gap(case: Case, record: Record) -> float | None:
    """The peer's objective less fastglm's, in mean deviances; a path's widest."""
    ours, theirs = (record.get(role, {}) for role in ("fastglm", "peer"))
    if not (case.same_optimum and "objective" in ours and "objective" in theirs):
        return None
    pairs = zip(ours["objective"], theirs["objective"], strict=True)
    return max(((b - a) * ours["rows"] / a for a, b in pairs), key=abs)


def agrees(case: Case, record: Record) -> bool:
    return -SAME <= (gap(case, record) or 0) <= SHORT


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
        return f"{1 / ratio:.2f}x as long"
    return f"{ratio:.1f}x as fast" if ratio >= 2 else f"{ratio:.2f}x as fast"


def targets(case: Case, record: Record) -> str:
    """Each target, marked where it was missed or could not be judged."""
    ours, ratio = record.get("fastglm", {}), speed_up(record)
    base = record.get("peer", {}).get("seconds") if case.peer else 0
    extra = ours["seconds"] - base if "seconds" in ours and base is not None else None
    more = " more" if case.peer else ""
    checks = [
        (case.faster, "{:g}x as fast", ratio and case.faster / ratio),
        (case.slower, "{:g}x as long", ratio and 1 / ratio / (case.slower or 1)),
        (case.extra, "{:g} s" + more, extra and extra / (case.extra or 1)),
        (case.peak, "{:g} MB", ours.get("peak", 0) / 1e6 / (case.peak or 1)),
    ]
    return "; ".join(
        f"{text.format(target)}: "
        + ("not measured" if not used else "met" if used <= 1 else "**missed**")
        for target, text, used in checks  # `used` is the share of the allowance
        if target
    )


def cells(case: Case, record: Record) -> dict[str, str]:
    """A case's row of the table, by heading."""
    ours, theirs = record.get("fastglm", {}), record.get("peer", {})
    counts = [ours.get(name) for name in ("passes", "hessian_passes", "reads")]
    difference = gap(case, record)
    flag = ", the peer stops short" * ((difference or 0) > SAME)
    flag = flag if agrees(case, record) else " **differs**"
    return {
        "case": f"`{case.name}`",
        "what": case.about,
        "rows": f"{(ours or theirs).get('rows', 0):,}",
        "fastglm": cost(ours),
        "against": f"{case.peer.label}: {cost(theirs)}" if case.peer and theirs else "",
        "result": comparison(case, record),
        "target": targets(case, record),
        "one decode": cost(record.get("decode", {}), peak=False),
        "passes / Hessians / reads": (
            " / ".join("-" if n is None else str(n) for n in counts) * any(counts)
        ),
        "objective gap": "" if difference is None else f"{difference:.1g}{flag}",
    }
