"""Every benchmark: what fastglm does, what it is compared with, and the target."""

from dataclasses import replace
from typing import Any

from benchmarks.case import Case, Entrant
from data_gen import WORKLOADS, Workload

BUDGET = "256MB"
PEAK_MB = 700  # allowed with that budget
# The model may add this for each absorbed level, and this many Hessians.
LEVEL_BYTES, HESSIANS = 200, 3
MOVERS_LEVELS_PER_ROW = 1 / 10 + 1 / 200  # workers and firms
WHOLE = {"file_rows": 10**9, "row_group_rows": 10**9}


def lake(name: str, **changes: Any) -> Workload:
    return replace(WORKLOADS[name], **changes)


def ours(workload: Workload, label: str = "fastglm", **options: Any) -> Entrant:
    return Entrant(label, "jobs.fit", workload, options)


def glum(workload: Workload, **options: Any) -> Entrant:
    return Entrant("glum", "peers.glum", workload, options)


def sklearn(workload: Workload, solver: str, tol: float) -> Entrant:
    options = {"solver": solver, "tol": tol}
    return Entrant(f"scikit-learn, {solver}", "peers.sklearn", workload, options)


DENSE, INSURANCE, SMALL = lake("dense"), lake("insurance"), lake("small")
EXPERIMENT, MOTOR, MOVERS = lake("experiment"), lake("motor"), lake("movers")


def _instruments() -> Case:
    """Two of the three numbers in a sum are its instruments."""
    panel, total = lake("panel"), "x2 + x3 + x4"
    formula = "y ~ x0 + x1 | f0 + f1 + f2 | {} ~ x2 + x3"
    options = {"formula": formula.format("d"), "endogenous": total}
    return Case(
        "instruments",
        "two-stage least squares, absorbed effects",
        ours(
            panel, formula=formula.format(f"I({total})"), family="gaussian", cov="HC1"
        ),
        Entrant("pyfixest", "peers.pyfixest_instruments", panel, options),
    )


def _workloads() -> list[Case]:
    # A peer's tolerance is tightened only where its default stops short of the optimum.
    pyfixest = Entrant("pyfixest", "peers.pyfixest", lake("panel"))
    table = [
        ("logistic", glum(DENSE), 6),
        ("logistic", sklearn(lake("wide"), "newton-cholesky", 1e-4), 6),
        ("linear", glum(lake("ols")), 3.5),
        ("Poisson", glum(INSURANCE), 12),
        ("gamma", glum(lake("severity")), 11),
        ("8 classes", sklearn(lake("softmax"), "lbfgs", 1e-5), 18),
        ("ridge logistic", sklearn(lake("clicks"), "newton-cg", 1e-7), 40),
        ("Poisson, absorbed effects", pyfixest, 15),
        ("lasso, 30 alphas", glum(lake("path"), gradient_tol=1e-5), 30),
        ("logistic", sklearn(SMALL, "newton-cholesky", 1e-4), 2),
    ]
    cases = [
        Case(peer.workload.name, about, ours(peer.workload), peer, target, floor=True)
        for about, peer, target in table
    ]
    return [
        *cases,
        Case(
            "experiment",
            "logistic, 25,200 cells",
            ours(EXPERIMENT),
            Entrant("DuckDB and glum", "peers.glum_on_cells", EXPERIMENT),
            faster=2,
            peak=PEAK_MB,
            floor=True,
        ),
        Case(
            "motor-splines",
            "Poisson, four splines",
            ours(MOTOR),
            Entrant("glum", "peers.glum_splines", MOTOR),
            faster=35,
            floor=True,
        ),
        Case(
            "drop1",
            "Poisson, and the nine models that lack a term",
            Entrant("fastglm", "many.drop1", MOTOR),
            Entrant("glum in a loop", "many.glum_drop1", MOTOR),
            faster=15,
            floor=True,
        ),
        Case(
            "segments",
            "Poisson, for each of 200 agencies",
            Entrant("fastglm", "many.segments", MOTOR),
            Entrant("glum in a loop", "many.glum_segments", MOTOR),
            faster=8,
            reads=1,
            floor=True,
        ),
        Case(
            "movers",
            "linear, workers and firms absorbed",
            ours(MOVERS),
            Entrant("pyfixest, LSMR", "peers.pyfixest_linear", MOVERS),
            faster=5,
            passes=6,
            floor=True,
        ),
        Case(
            "movers-poisson",
            "Poisson, workers and firms absorbed",
            ours(lake("movers_poisson")),
            passes=40,
        ),
        _instruments(),
    ]


def _memory() -> list[Case]:
    cases = []
    for name, workload in WORKLOADS.items():
        faster = {"dense": 3.5, "insurance": 8}.get(name, 0)
        narrow = name not in ("wide", "clicks", "path")
        levels = sum(workload.levels) or workload.rows * MOVERS_LEVELS_PER_ROW
        effects = LEVEL_BYTES * levels / 1e6 if workload.absorbed else 0
        cases.append(
            Case(
                f"{name.replace('_', '-')}-streamed",
                f"{BUDGET} budget",
                ours(workload, memory=BUDGET),
                glum(workload) if faster else ours(workload, "default budget"),
                faster=faster,
                slower=2.5 if name == "wide" else 0,
                peak=PEAK_MB + effects if narrow else 0,
                reads=1 if name == "ols" else None,
            )
        )
    # Ten times all of `dense` would be 20 GB, and would time the disk.
    for usual, base in (DENSE, lake("dense", rows=1_000_000)), (INSURANCE, INSURANCE):
        cases += [
            Case(
                f"{usual.name}-one-group",
                f"{BUDGET} budget, one file of one row group",
                ours(replace(usual, **WHOLE), memory=BUDGET),
                ours(usual, "usual files", memory=BUDGET),
                peak=PEAK_MB,
            ),
            Case(
                f"{usual.name}-growth",
                f"{BUDGET} budget, ten times the rows",
                ours(replace(base, rows=10 * base.rows), memory=BUDGET),
                ours(base, "a tenth of the rows", memory=BUDGET),
                slower=11,
                peak=PEAK_MB,
                same_optimum=False,
            ),
        ]
    return cases


def _shapes() -> list[Case]:
    """Jobs whose memory follows something other than the numbers in a row."""
    notes = lake("dense", rows=1_000_000, numeric=2, note_bytes=2_000)
    ids = lake("dense", rows=10_000_000, numeric=2, rare_ids=0.9)
    policies = lake("panel", clusters=1_000_000)
    absorbed = f"y ~ {' + '.join(policies.numbers)} | policy_id + f2"
    levels = (3_000, 3_000)
    wide = lake("panel", rows=1_000_000, levels=levels, absorbed=False)
    return [
        Case(
            "long-text",
            "`predict_to`, keeping a text of 2 kB",
            Entrant(
                "fastglm", "jobs.predict", notes, {"keep": ["note"], "memory": BUDGET}
            ),
            peak=PEAK_MB,
        ),
        Case(
            "rare-levels",
            "`C(id, min_count=50)`, 9 million ids",
            ours(ids, formula=f"{ids.formula} + C(id, min_count=50)", memory=BUDGET),
            peak=PEAK_MB,
        ),
        Case(
            "many-effects",
            "a million absorbed levels",
            ours(policies, formula=absorbed, cluster="policy_id", memory=BUDGET),
            peak=PEAK_MB + LEVEL_BYTES * policies.clusters / 1e6,
        ),
        Case(
            "many-coefficients",
            "6,000 coefficients",
            ours(wide, memory=BUDGET),
            peak=PEAK_MB + HESSIANS * 8 * sum(levels) ** 2 / 1e6,
        ),
    ]


def _reads() -> list[Case]:
    # Two of its columns are not in the model.
    remote = lake("insurance", rows=2_000_000, clusters=1_000_000, groups=1_000)
    text = lake("insurance", rows=1_000_000, csv=True)
    cases = [
        Case(
            "s3-streamed",
            "`insurance` from an S3 server on loopback, 32MB budget",
            Entrant("fastglm", "jobs.fit_from_s3", remote, {"memory": "32MB"}),
            reads=1,
            fetched=1.1,
        ),
        Case(
            "csv-streamed",
            "`insurance` from a CSV file, 32MB budget",
            ours(text, memory="32MB"),
            ours(text, "default budget"),
            reads=1,
        ),
    ]
    for workload in INSURANCE, MOTOR, EXPERIMENT:
        refit = Entrant("fastglm", "jobs.refit", workload)
        about, plain = (
            "a later fit on `dataset(...).cache()`",
            ours(workload, "from the files"),
        )
        cases.append(Case(f"{workload.name}-cached", about, refit, plain, reads=0))
    return cases


def _large() -> list[Case]:
    visits, policies = replace(EXPERIMENT, rows=10**9), replace(INSURANCE, rows=10**8)
    motor = replace(MOTOR, rows=50_000_000)
    return [
        Case("experiment-billion", "logistic", ours(visits, truth=True), peak=PEAK_MB),
        Case(
            "insurance-large",
            f"Poisson, {BUDGET} budget",
            ours(policies, truth=True, memory=BUDGET),
            peak=PEAK_MB,
        ),
        Case(
            "smooth-large",
            f"Poisson, four smooths, {BUDGET} budget",
            ours(motor, formula=_smooth_formula(motor), truth=True, memory=BUDGET),
            peak=PEAK_MB,
        ),
    ]


def _scaling() -> list[Case]:
    cases = []
    for usual in DENSE, INSURANCE:
        name, plain = usual.name, ours(usual)
        many = ours(replace(usual, file_rows=usual.rows // 2000))
        few = ours(replace(usual, file_rows=usual.rows // 20), "20 files")
        two, about = replace(plain, workers=2), "two worker processes"
        threads = replace(plain, label="two threads", threads=2)
        cases += [
            Case(f"{name}-many-files", "2,000 files", many, few, slower=2, floor=True),
            Case(f"{name}-cluster", about, two, threads, slower=1.3),
        ]
    # One worker takes ten seconds or more, and has room to keep all the rows.
    long = ours(replace(INSURANCE, rows=50_000_000), memory="6GB")
    one = replace(long, label="one worker", workers=1)
    tenth = ours(replace(MOVERS, rows=MOVERS.rows // 10), "a tenth of the rows")
    return [
        *cases,
        Case(
            "two-workers",
            "`insurance`, two worker processes",
            replace(long, workers=2),
            one,
            faster=1.7,
        ),
        Case(
            "movers-growth",
            "ten times the rows",
            ours(MOVERS),
            tenth,
            slower=11,
            same_optimum=False,
        ),
    ]


def _start() -> list[Case]:
    command = Entrant("a later run", "jobs.command", SMALL)
    script = Entrant("glum script", "peers.glum_script", SMALL)
    first = replace(command, options={"compiled": False})
    usage = Entrant("fastglm", "jobs.usage", SMALL)
    return [
        Case("help", "`fastglm --help`", usage, extra=0.3),
        Case("process", "a whole `fastglm fit` process", command, script, slower=0.7),
        Case("first-run", "the same, with nothing compiled", first, command, extra=10),
    ]


def _features() -> list[Case]:
    def job(runner: str, workload: Workload = INSURANCE, label: str = "") -> Entrant:
        return Entrant(label or "fastglm", runner, workload)

    policies = lake("insurance", clusters=2_000_000)
    counts = lake("insurance", family="negative_binomial")
    visits = lake("dense", rows=10_000_000, numeric=0, groups=100_000)
    curved = _splines(INSURANCE)
    plain, sums = ours(INSURANCE, "plain fit"), job("jobs.summarize", visits)
    return [
        Case(
            "predict",
            "`predict_to` on `insurance`",
            job("jobs.predict"),
            job("peers.copy", label="pyarrow's read and write"),
            slower=1.5,
        ),
        Case(
            "evaluate",
            "`evaluate` on `insurance`",
            job("jobs.evaluate"),
            job("peers.decode", label="one decode"),
        ),
        Case("robust", "HC1 errors", ours(INSURANCE, cov="HC1"), plain, slower=1.6),
        Case(
            "clustered",
            f"2 million clusters, {BUDGET} budget",
            ours(policies, cluster="policy_id", memory=BUDGET),
            ours(policies, "plain fit", memory=BUDGET),
            slower=3,
            peak=PEAK_MB,
        ),
        Case(
            "splines",
            "three `bs(df=6)` terms",
            ours(INSURANCE, formula=curved),
            glum(INSURANCE, formula=curved),
            faster=5,
        ),
        Case(
            "theta",
            "negative binomial, theta estimated",
            ours(counts),
            ours(counts, "theta given", family="negative_binomial(2.0)"),
            slower=2,
            same_optimum=False,
        ),
        Case(
            "summarize",
            "100,000 groups",
            sums,
            job("peers.group_by", visits, "pyarrow's read and `group_by`"),
            slower=1.5,
        ),
        Case(
            "summarize-duckdb",
            "100,000 groups",
            sums,
            job("peers.duckdb", visits, "DuckDB"),
        ),
    ]


def _splines(workload: Workload) -> str:
    curves = " + ".join(f"bs(x{j}, df=6)" for j in range(3))
    return workload.formula.replace("x0 + x1 + x2", curves)


def _variants() -> list[Case]:
    dense, rated = lake("dense", rows=1_000_000), lake("insurance", rows=1_000_000)
    amounts = lake("severity", rows=1_000_000, mean=1.0)
    mild = replace(amounts, signal=0.1, effect=0.02)  # keeps the predictor positive
    changes: list[tuple[str, Workload, dict[str, Any]]] = [
        ("plain-dense", dense, {}),
        ("plain-insurance", rated, {}),
        ("sorted-by-response", dense, {"sort_by": "y"}),
        ("sorted-by-factor", rated, {"sort_by": "f7"}),
        ("sorted-by-number", rated, {"sort_by": "x0"}),
        ("zstd", dense, {"compression": "zstd"}),
        ("float32", dense, {"dtype": "float32"}),
        ("integer", dense, {"dtype": "int32"}),
        ("nullable", rated, {"nulls": 0.01}),
        ("rare-events", dense, {"mean": 0.001}),
        ("weights", rated, {"weights": True}),
        ("csv", rated, {"csv": True}),
        ("cloglog", dense, {"link": "cloglog"}),
        ("quasibinomial", dense, {"family": "quasibinomial"}),
        ("quasipoisson", rated, {"family": "quasipoisson"}),
        ("tweedie", rated, {"family": "tweedie(1.5)"}),
        ("exponential", amounts, {"family": "exponential"}),
        ("inverse-gaussian", amounts, {"family": "inverse_gaussian"}),
        ("gaussian-log", amounts, {"family": "gaussian", "link": "log"}),
        ("gamma-identity", mild, {"link": "identity"}),
        ("gamma-inverse", mild, {"link": "inverse"}),
    ]
    cases = []
    for name, usual, change in changes:
        workload, about = replace(usual, **change), _describe(usual, change)
        tight = name in ("rare-events", "tweedie")  # glum's default stops short there
        peer = glum(workload, gradient_tol=1e-6 if tight else None)
        cases.append(Case(name, about, ours(workload), peer, faster=1))
    crossed = rated.formula + " + x0:f1 + x1:x2 + f0:f2"
    for name, about, options in [
        ("interactions", "`x0:f1 + x1:x2 + f0:f2`", {"formula": crossed}),
        ("pandas", "from a pandas table", {"table": "pandas"}),
        ("polars", "from a Polars table", {"table": "polars"}),
        ("dask", "from a Dask table", {"table": "dask"}),
    ]:
        pair = ours(rated, **options), glum(rated, **options)
        cases.append(Case(name, f"`insurance`, {about}", *pair, faster=1))
    for name, usual in ("classifier", dense), ("regressor", lake("ols", rows=10**6)):
        pair = Entrant("fastglm", "jobs.estimator", usual), glum(usual, table="numpy")
        about = f"`{usual.name}`, through the scikit-learn {name}"
        cases.append(Case(name, about, *pair, faster=1))
    return cases + _neighbours(dense, mild)


def _neighbours(dense: Workload, mild: Workload) -> list[Case]:
    """Variants that glum cannot fit, each beside fastglm on the lake that it varies."""
    cases = []
    for name, usual, change in [
        ("probit", dense, {"link": "probit"}),
        ("cauchit", dense, {"link": "cauchit"}),
        ("poisson-sqrt", mild, {"family": "poisson", "link": "sqrt"}),
        ("beta", replace(dense, signal=0.3), {"family": "beta"}),
        (
            "inverse-squared",
            mild,
            {"family": "inverse_gaussian", "link": "inverse_squared"},
        ),
        ("dirichlet", lake("softmax", rows=10**6, signal=0.3), {"family": "dirichlet"}),
        ("nested", lake("clicks", rows=10**6), {"nested": True}),
    ]:
        pair = ours(replace(usual, **change)), ours(usual, f"`{usual.name}`")
        cases.append(Case(name, _describe(usual, change), *pair, same_optimum=False))
    return cases


def _describe(usual: Workload, change: dict[str, Any]) -> str:
    settings = (f"{name}={value}" for name, value in change.items())
    return ", ".join([f"`{usual.name}`", *settings])


def _distributed() -> list[Case]:
    return [
        Case(f"{usual.name}-{name}", about, ours(usual), Entrant(label, runner, usual))
        for usual, about in ((DENSE, "logistic"), (INSURANCE, "Poisson"))
        for name, label, runner in (
            ("spark", "Spark's GLR", "peers.spark"),
            ("dask-glm", "dask-glm, Newton", "peers.dask_glm"),
        )
    ]


def _smooth_formula(workload: Workload, smooth: str = "s({})", more: str = "") -> str:
    """Smooths of a lake's first four numbers, and its first three factors."""
    terms = [*map(smooth.format, workload.numbers[:4]), *workload.factors[:3]]
    return f"{workload.columns[0]} ~ {' + '.join(terms)}{more} + offset(log(exposure))"


def _against_bam(
    name: str, about: str, faster: float, group: str = "", workload: Workload = MOTOR
) -> Case:
    """Four smooths, and a random intercept for any `group`.

    `bam` rounds the numbers, so its optimum is only near the exact one.
    """
    theirs = _smooth_formula(
        workload, "s({}, bs='cr')", group and f" + s({group}, bs='re')"
    )
    peer = Entrant("mgcv's `bam`, discrete", "peers.bam", workload, {"formula": theirs})
    formula = _smooth_formula(workload, more=group and f" + (1 | {group})")
    fastglm = ours(workload, formula=formula)
    return Case(name, about, fastglm, peer, faster=faster, same_optimum=False)


def _many_random_effects() -> Case:
    shops = lake("panel", levels=(100_000, 30), absorbed=False)
    fixed = f"y ~ {' + '.join(shops.numbers)} + f1"
    return Case(
        "random-levels",
        "Poisson, a random intercept of 100,000 levels",
        ours(shops, formula=f"{fixed} + (1 | f0)"),
        ours(shops, "the same factor absorbed", formula=f"{fixed} | f0"),
        same_optimum=False,
    )


def _against_r() -> list[Case]:
    """Cases whose peer needs `Rscript` on the path, with `ordinal` and `mgcv`."""
    graded = replace(MOTOR, rows=500_000)
    formula = "grade ~ age + car_age + bonus + power + fuel + brand + region"
    peer = Entrant("R's `ordinal::clm`", "peers.clm", graded, {"formula": formula})
    fastglm = ours(graded, formula=formula, family="ordinal")
    return [
        Case("ordinal", "five ordered grades", fastglm, peer, faster=40),
        _against_bam("smooth", "Poisson, four smooths", 20),
        _against_bam("credibility", "the same, and 500 random effects", 15, "car"),
        _against_bam(
            "smooth-continuous",
            "Poisson, four smooths of continuous numbers",
            faster=0,
            workload=replace(INSURANCE, rows=5_000_000),
        ),
    ]


def _monotone() -> Case:
    free = _smooth_formula(MOTOR)
    rising = free.replace("s(bonus)", "s(bonus, monotone='increasing')")
    held = rising.replace("s(age)", "s(age, monotone='decreasing')")
    return Case(
        "monotone",
        "Poisson, four smooths, two of them monotone",
        ours(MOTOR, formula=held),
        ours(MOTOR, "without constraints", formula=free),
        same_optimum=False,
    )


TABLES = {
    "workloads": _workloads(),
    "memory": _memory(),
    "shapes": [*_shapes(), _many_random_effects(), _monotone()],
    "reads": _reads(),
    "scaling": _scaling(),
    "large": _large(),
    "start": _start(),
    "features": _features(),
    "variants": _variants(),
    "r": _against_r(),
    "distributed": _distributed(),
}
CASES = {case.name: case for cases in TABLES.values() for case in cases}
