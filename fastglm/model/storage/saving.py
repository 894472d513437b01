"""Models as versioned JSON. docs/deploying.md describes the format.

Compiled kernels check no bounds, so every shape and index is checked as it is read.
"""

import hashlib
import json
import os
from typing import Any

import numpy as np

from fastglm.design.basis import Basis
from fastglm.design.matrix import Design
from fastglm.errors import ArgumentError, DataError, Error
from fastglm.files import write_whole
from fastglm.model.state import History, State, Statistics
from fastglm.model.storage import fields, saved_design
from fastglm.model.storage.fields import expect, listed, read_array, typed, write_array
from fastglm.model.storage.saved_design import Field
from fastglm.passes.predictor import Predictor
from fastglm.solve.covariance import KINDS, Covariance
from fastglm.solve.penalties import PENALTIES, ElasticNet, Penalty
from fastglm.sources import public_name
from fastglm.version import VERSION

FORMAT, FORMAT_VERSION = "fastglm.model", 1
_MEASURES = (
    *("nobs", "df_resid", "parameters", "deviance", "null_deviance", "loglik"),
    *("dispersion", "pearson"),
)
_EFFORTS = ("passes", "hessian_passes", "reads")
_FAULTS = (Error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def save(state: State, path: str | os.PathLike[str]) -> None:
    """See `Model.save`."""
    name, file = _local(path), _write_state(state)
    file["checksum"] = checksum(file)
    lines = (f'"{key}": {json.dumps(v, allow_nan=False)}' for key, v in file.items())
    write_whole(name, "{\n" + ",\n".join(lines) + "\n}\n")


def load(path: str | os.PathLike[str]) -> State:
    """See `fastglm.load`."""
    name = _local(path)
    file = _document(name)
    version = file.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise DataError(
            f"{name} is in format version {version}, from a later fastglm; this one "
            f"reads up to version {FORMAT_VERSION}. Upgrade fastglm."
        )
    try:
        expect(version == FORMAT_VERSION, "its version is unknown")
        expect(file.pop("checksum") == checksum(file), "its checksum does not match")
        return _read_state(file)
    except (*_FAULTS, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise _damaged(name, reason) from error


def checksum(file: Field) -> str:
    """SHA-256 of the fields, whatever their order and spacing."""
    text = json.dumps(file, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def _local(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"A model's file is a path, not a {type(path).__name__}.")
    if "://" in (name := os.fspath(path)):
        raise DataError(
            f"A model is kept in a local file, which {public_name(name)} is not. "
            "Copy the file to or from there."
        )
    return name


def _damaged(name: str, reason: str) -> DataError:
    reason = " ".join(reason.split())[:300].rstrip(".")
    return DataError(f"{name} is damaged: {reason}. Restore it, or fit and save again.")


def _document(name: str) -> Field:
    file = None
    try:
        with open(os.path.expanduser(name), "rb") as stream:
            # A data file given by mistake may be huge, so its start decides.
            if b"{" in (start := stream.read(16)):
                file = json.loads(start + stream.read())
    except OSError as error:
        raise DataError(f"Cannot read the model {name}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(name, f"it is not whole JSON ({error})") from error
    if not isinstance(file, dict) or file.get("format") != FORMAT:
        raise DataError(
            f"{name} is not a fastglm model, or is damaged. Give a file written by "
            "Model.save or fastglm fit --out."
        )
    return file


def _layout(design: Design) -> Field:
    """Which of the predictor's columns belong to what."""
    products = [
        {
            "variables": [variable.name for variable, _ in product.piece]
            or [design.factors[product.factors[0]].variable.name],
            "start": int(product.start),
            "size": int(product.size),
        }
        for product in design.products
    ]
    names, indices, _ = design.columns
    return {"products": products, "names": names, "places": indices.tolist()}


def _write_state(state: State) -> Field:
    history, measures = state.history, state.statistics
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "written_by": VERSION,
        **saved_design.write_design(state.design),
        **({"zones": state.zones} if state.zones else {}),
        "layout": _layout(state.design),
        "estimates": write_array(state.estimates),
        "predictor": _write_predictor(state.predictor),
        "aliased": [int(at) for at in state.aliased],
        "separated": {
            "places": [int(at) for at in state.separated],
            "limits": write_array(list(state.separated.values())),
        },
        "penalty": state.penalty and _write_penalty(state.penalty),
        "statistics": {n: fields.write_number(getattr(measures, n)) for n in _MEASURES},
        "history": {
            "dropped": {why: int(count) for why, count in history.dropped.items()},
            "warnings": list(history.warnings),
            **{name: int(getattr(history, name)) for name in _EFFORTS},
            "fingerprint": str(int(history.fingerprint)),
        },
        "covariance": state.covariance and _write_covariance(state.covariance),
    }


def _read_state(file: Field) -> State:
    design = saved_design.read_design(file)
    predictor = _read_predictor(file["predictor"], design)
    expect(file["layout"] == _layout(design), "its layout is not that of its formula")
    size, history = predictor.coefficients.size, file["history"]
    aliased = fields.read_places(file["aliased"], "aliased", 0, design.width)
    indices = fields.read_places(file["separated"]["places"], "separated", 0, size)
    limits = read_array(file["separated"]["limits"], "separated", indices.shape, False)
    covariance, penalty = file["covariance"], file["penalty"]
    zones = typed(file.get("zones", {}), dict)
    statistics = Statistics(
        **{name: fields.read_number(file["statistics"][name]) for name in _MEASURES}
    )
    expect(0 < statistics.nobs < np.inf, "its number of observations is not positive")
    return State(
        design=design,
        predictor=predictor,
        statistics=statistics,
        history=History(
            dropped=fields.counts(history["dropped"]),
            warnings=listed(history["warnings"], str),
            fingerprint=int(history["fingerprint"]),
            **{name: typed(history[name], int) for name in _EFFORTS},
        ),
        covariance=(
            None
            if covariance is None
            else _read_covariance(covariance, size + len(predictor.auxiliary))
        ),
        aliased=tuple(aliased.tolist()),
        separated=dict(zip(indices.tolist(), limits.tolist())),
        penalty=None if penalty is None else _read_penalty(penalty),
        zones={name: typed(zone, str) for name, zone in zones.items()},
    )


def _write_predictor(predictor: Predictor) -> Field:
    basis = predictor.basis
    return {
        "family": saved_design.write_family(predictor.family),
        "coefficients": write_array(predictor.coefficients),
        "extras": write_array(predictor.auxiliary),
        "limits": [write_array(limit) for limit in predictor.limits],
        "centre": write_array(basis.centre),
        "targets": [int(at) for at in basis.targets],
        "mixes": write_array(basis.mixes),
    }


def _read_predictor(field: Field, design: Design) -> Predictor:
    family, asked = (
        saved_design.read_family(field["family"]),
        design.layout.inputs.family,
    )
    labelled, response = design.layout.labelled, design.formula.response
    classes = design.factors[-1].size if labelled else len(response)
    expect(
        asked
        and (asked.name, asked.link) == (family.name, family.link)
        and family == family.sized(classes, design.every_level)
        and 1 + labelled <= classes <= family.columns[1],
        "its family does not suit its response",
    )
    shape = family.predictors, design.width
    coefficients = read_array(field["coefficients"], "coefficients", shape, False)
    known = np.isfinite(coefficients)
    for effect in design.absorbed:  # a level whose rows were all dropped has no effect
        known[:, effect.span] = True
    expect(known.all(), "a coefficient is not finite")
    basis = Basis(read_array(field["centre"], "centre", [design.leading - 1]))
    targets = fields.read_places(field["targets"], "targets", 1, design.leading)
    if len(targets):
        mixes = read_array(field["mixes"], "mixes", [len(targets), design.width])
        basis = Basis(basis.centre, targets, mixes)
    limits = tuple(read_array(limit, "a limit", shape) for limit in field["limits"])
    expect(not limits or family.function.ends[0], "its link has no limits")
    auxiliary = read_array(field["extras"], "extras", [family.auxiliary], finite=False)
    return Predictor(family, basis, coefficients, auxiliary, limits)


def _write_covariance(covariance: Covariance) -> Field:
    return {
        "kind": covariance.kind,
        "clusters": {name: int(count) for name, count in covariance.clusters.items()},
        "df": fields.write_number(covariance.df),
        "warnings": list(covariance.warnings),
        "places": covariance.indices.tolist(),
        "matrix": fields.write_square(covariance.matrix),
    }


def _read_covariance(field: Field, parameters: int) -> Covariance:
    indices = fields.read_places(field["places"], "the covariance", 0, parameters)
    expect(field["kind"] in KINDS, "its covariance is of an unknown kind")
    return Covariance(
        kind=field["kind"],
        clusters=fields.counts(field["clusters"]),
        indices=indices,
        matrix=fields.read_square(field["matrix"], len(indices)),
        df=fields.read_number(field["df"]),
        warnings=listed(field["warnings"], str),
    )


def _write_penalty(penalty: Penalty) -> Field:
    mixed = isinstance(penalty, ElasticNet)
    return {
        "name": penalty.name,
        "alpha": float(penalty.alpha),
        **({"l1_ratio": float(penalty.lasso_share)} if mixed else {}),
        "standardize": bool(penalty.standardize),
        "free": [str(term) for term in penalty.free],
        "weights": {
            str(term): weight if type(weight) is int else float(weight)
            for term, weight in penalty.weights.items()
        },
    }


def _read_penalty(field: Field) -> Penalty:
    kind: Any = PENALTIES[field["name"]]
    return kind(
        field["alpha"],
        *([field["l1_ratio"]] if kind is ElasticNet else []),
        standardize=typed(field["standardize"], bool),
        free=listed(field["free"], str),
        weights=typed(field["weights"], dict),
    )
