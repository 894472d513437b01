"""The posterior of random effects in a model's file. It can be large, so it is Base64."""

import base64
from typing import Any

import numpy as np

from fastglm.design.matrix import Design
from fastglm.kernels.bordered import Border
from fastglm.model.storage.consistency import expect
from fastglm.model.storage.parts import Index, Saved
from fastglm.solve.covariance import Covariance
from fastglm.solve.random_effects import RandomPosterior


class SavedPosterior(Saved):
    """Arrays are little-endian, in C order. The last three are compressed sparse rows."""

    variances: bytes
    std_errors: tuple[bytes, ...]
    credibility: tuple[bytes, ...]
    conditional: bytes
    dense_columns: Index
    dense: bytes
    starts: bytes
    columns: bytes
    values: bytes


def _text(array: np.ndarray, kind: str = "<f8") -> str:
    return base64.b64encode(np.ascontiguousarray(array, kind).tobytes()).decode()


def _floats(raw: bytes, *shape: int) -> np.ndarray:
    return np.frombuffer(raw, "<f8").astype(float).reshape(shape)


def write_posterior(posterior: RandomPosterior) -> dict[str, Any]:
    """The fields of a `SavedPosterior`."""
    dense, sparse = posterior.regressions.dense, posterior.regressions.sparse
    return {
        "variances": _text(posterior.variances),
        "std_errors": list(map(_text, posterior.std_errors)),
        "credibility": list(map(_text, posterior.credibility)),
        "conditional": _text(posterior.conditional),
        "dense_columns": dense.shape[2],
        "dense": _text(dense),
        "starts": _text(sparse.indptr, "<i8"),
        "columns": _text(sparse.indices, "<i4"),
        "values": _text(sparse.data),
    }


def read_posterior(
    fields: dict[str, Any] | None, design: Design, covariance: Covariance | None
) -> RandomPosterior | None:
    """The inverse of `write_posterior`. A wrong shape or index is a `ValueError`."""
    if not design.random or fields is None or covariance is None:
        expect(not design.random and fields is None, "its random effects do not match")
        return None
    from scipy import sparse

    effects, levels = len(design.eliminated), design.eliminated[0].size
    indices, first = covariance.indices, design.eliminated[0].start
    expect(
        fields["dense_columns"] <= len(indices)
        and not ((indices >= first) & (indices < design.width)).any(),
        "its covariance does not suit its random effects",
    )
    entries = (
        _floats(fields["values"], -1),
        np.frombuffer(fields["columns"], "<i4").astype(np.intp),
        np.frombuffer(fields["starts"], "<i8").astype(np.intp),
    )
    rest = sparse.csr_array(entries, (levels * effects, len(indices)))
    rest.check_format()
    errors, credibility = (
        tuple(
            _floats(raw, effect.size)
            for raw, effect in zip(fields[name], design.random, strict=True)
        )
        for name in ("std_errors", "credibility")
    )
    return RandomPosterior(
        _floats(fields["variances"], len(design.random)),
        errors,
        credibility,
        _floats(fields["conditional"], effects, effects, levels),
        Border(
            _floats(fields["dense"], levels, effects, fields["dense_columns"]), rest
        ),
    )
