"""The table of workloads: what each lake holds, and the model that is fitted to it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

RATING_FACTORS = (4, 6, 11, 12, 22, 40, 60, 150)


def option(default: Any, text: str) -> Any:
    """Declare a field that the command line can set."""
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Variables:
    """The named columns that a model uses. `curve` is the term of each number."""

    response: str
    numbers: tuple[str, ...]
    factors: tuple[str, ...]
    curve: str = "{}"


@dataclass(frozen=True)
class Workload:
    """A lake and its model. `dataclasses.replace` makes a variant.

    The columns are `y`, the numbers `x0, x1, ...` and the factors `f0, f1, ...`, unless
    the lake has names of its own; `variables` then picks the model's.

    Examples
    --------
    >>> Workload("tiny", "poisson", numeric=2, levels=(5,), exposure=True).formula
    'y ~ x0 + x1 + f0 + offset(log(exposure))'
    """

    name: str
    family: str = option("gaussian", "The response's family, as fastglm spells it.")
    link: str = option("", "The link, if it is not the family's default.")
    rows: int = option(10_000, "Rows in all.")
    numeric: int = option(0, "Numeric columns.")
    levels: tuple[int, ...] = ()
    mean: float = option(0.3, "Mean response for a unit of exposure: the event rate.")
    signal: float = option(1.0, "Spread of the numeric part of the linear predictor.")
    effect: float = option(0.15, "Spread of each factor's effects.")
    variables: Variables | None = None
    classes: int = 1
    exposure: bool = False
    absorbed: bool = False
    ridge: float = 0.0
    alphas: tuple[float, ...] = ()
    seed: int = option(0, "Seed of the coefficients and the rows.")
    dtype: str = option("float64", "Numeric columns: float64, float32 or int32.")
    nulls: float = option(0.0, "Share of nulls in each predictor.")
    nested: bool = option(False, "Nest the last three factors, as city in region.")
    weights: bool = option(False, "Add prior weights, `w`.")
    clusters: int = option(0, "Add `policy_id`, drawn evenly from this many values.")
    groups: int = option(0, "Add the text `group`, drawn evenly from this many.")
    rare_ids: float = option(0.0, "Add the text `id`, unique in this share of rows.")
    note_bytes: int = option(0, "Add the text `note`, unique and about this long.")
    sort_by: str = option("", "Sort by this column. It holds all the rows in memory.")
    file_rows: int = option(500_000, "Rows in each Parquet file.")
    row_group_rows: int = option(2**20, "Rows in a row group, which is held whole.")
    compression: str = option("snappy", "Parquet codec.")
    csv: bool = option(False, "Write one CSV file instead.")

    @property
    def numbers(self) -> list[str]:
        if self.variables:
            return list(self.variables.numbers)
        return [f"x{j}" for j in range(self.numeric)]

    @property
    def factors(self) -> list[str]:
        if self.variables:
            return list(self.variables.factors)
        return [f"f{j}" for j in range(len(self.levels))]

    @property
    def responses(self) -> list[str]:
        if self.family == "dirichlet":
            return [f"y{k}" for k in range(self.classes)]
        return [self.variables.response if self.variables else "y"]

    @property
    def columns(self) -> list[str]:
        """The columns that the model uses."""
        optional = {"exposure": self.exposure, "w": self.weights}
        extras = [name for name, used in optional.items() if used]
        return self.responses + self.numbers + self.factors + extras

    @property
    def link_name(self) -> str:
        if self.link:
            return self.link
        if self.family in ("binomial", "quasibinomial", "beta", "multinomial"):
            return "logit"
        return "identity" if self.family == "gaussian" else "log"

    @property
    def formula(self) -> str:
        left = ", ".join(self.responses)
        if len(self.responses) > 1:
            left = f"cbind({left})"
        curve = self.variables.curve if self.variables else "{}"
        terms = [curve.format(name) for name in self.numbers]
        if not self.absorbed:
            terms += self.factors
        if self.exposure:
            terms.append("offset(log(exposure))")
        effects = f" | {' + '.join(self.factors)}" if self.absorbed else ""
        return f"{left} ~ {' + '.join(terms) or '1'}{effects}"

    def fit(self, data: Any, formula: str = "", **options: Any) -> Any:
        """Fit the workload's model, or its path, to `data` with fastglm."""
        import fastglm

        given = {
            "family": self.family,
            "link": self.link,
            "weights": self.weights and "w",
            "cluster": self.absorbed and self.factors[0],
            "penalty": self.ridge and fastglm.Ridge(self.ridge),
        }
        options = {name: value for name, value in given.items() if value} | options
        formula = formula or self.formula
        if self.alphas:
            options |= {"alphas": list(self.alphas), "folds": None}
            return fastglm.fit_path(formula, data, **options)
        return fastglm.fit(formula, data, **options)


_DENSE = Workload("dense", "binomial", rows=5_000_000, numeric=50)
_MOVERS = Workload(
    "movers",
    rows=5_000_000,
    effect=0.4,
    absorbed=True,
    variables=Variables("y", ("x0", "x1"), ("worker", "firm", "year")),
)
_INSURANCE = Workload(
    "insurance",
    "poisson",
    rows=10_000_000,
    numeric=6,
    levels=RATING_FACTORS,
    mean=0.12,
    signal=0.3,
    exposure=True,
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        _DENSE,
        replace(_DENSE, name="wide", rows=500_000, numeric=500, file_rows=62_500),
        replace(_DENSE, name="ols", family="gaussian", mean=10.0),
        _INSURANCE,
        replace(
            _INSURANCE,
            name="severity",
            family="gamma",
            rows=5_000_000,
            mean=2000.0,
            exposure=False,
        ),
        Workload("softmax", "multinomial", rows=2_000_000, numeric=30, classes=8),
        Workload(
            "clicks",
            "binomial",
            rows=5_000_000,
            numeric=8,
            levels=(7, 24, 30, 100, 300, 1_500, 3_000, 15_000),
            mean=0.05,
            signal=0.5,
            effect=0.3,
            ridge=1e-6,
        ),
        Workload(
            "panel",
            "poisson",
            rows=5_000_000,
            numeric=5,
            levels=(50_000, 2_000, 30),
            mean=2.0,
            signal=0.3,
            effect=0.4,
            absorbed=True,
        ),
        replace(
            _INSURANCE, name="path", alphas=tuple(np.logspace(-2, -6, 30).tolist())
        ),
        replace(_DENSE, name="small", rows=10_000, numeric=20),
        Workload(
            "motor",
            "poisson",
            rows=5_000_000,
            mean=0.1,
            exposure=True,
            variables=Variables(
                "claims",
                ("age", "car_age", "bonus", "density"),
                ("fuel", "brand", "region"),
                "cr({}, df=10)",
            ),
        ),
        Workload(
            "experiment",
            "binomial",
            rows=100_000_000,
            mean=0.05,
            variables=Variables("y", ("tenure",), ("arm", "country", "device", "day")),
            file_rows=1_000_000,
        ),
        _MOVERS,
        replace(_MOVERS, name="movers_poisson", family="poisson"),
    )
}
