"""Opening a Delta table: the live files of its latest version, read as Parquet."""

import os
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from fastglm.errors import DataError, require
from fastglm.sources.chunks import Source
from fastglm.sources.layout import Request
from fastglm.sources.listing import DeltaRoot, remote_stamps
from fastglm.sources.parquet import open_parquet
from fastglm.sources.storage import File, s3_options

# Reader features that leave the live files, read by name, as the table's rows.
_HARMLESS = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening"}
_HARMLESS |= {"variantType", "columnMapping"}  # the mapping's mode is checked itself
_S3_NAMES = {
    "access_key": "aws_access_key_id",
    "secret_key": "aws_secret_access_key",
    "session_token": "aws_session_token",
    "region": "aws_region",
    "anonymous": "aws_skip_signature",
    "role_arn": "aws_iam_role_arn",
}


def delta_names(root: DeltaRoot, version: int | None) -> list[str]:
    """The table's columns."""
    return _snapshot(root, version)[0].names


def open_delta(root: DeltaRoot, request: Request, version: int | None) -> Source:
    """A source on the table's live files, with their partition values."""
    schema, actions, version = _snapshot(root, version)
    request.require(schema.names)
    if not actions.num_rows:
        raise request.no_rows()
    actions = actions.sort_by(
        [("modification_time", "ascending"), ("path", "ascending")]
    )
    keys = {}
    if "partition" in actions.column_names:
        values = actions["partition"].combine_chunks()
        keys = dict(zip((field.name for field in values.type), values.flatten()))
    keys = {name: array for name, array in keys.items() if name in request.needed}
    stamps = remote_stamps(root.store, root.path) if root.store.is_remote else None
    files = []
    for inner in map(unquote, actions["path"].to_pylist()):
        if "://" in inner or inner.startswith(("/", "file:")):
            raise DataError(
                f"The Delta table {root.name} is a shallow clone, with files outside "
                "its folder. Read the table that it was cloned from."
            )
        path, name = f"{root.path}/{inner}", os.path.join(root.name, inner)
        stamp = root.store.stamp(path) if stamps is None else stamps.get(path)
        if stamp is None:
            raise DataError(
                f"{name} is in version {version} of its Delta table, but is gone. "
                "Restore the file, or repair the table."
            )
        files.append(File(root.store, path, name, *stamp, {}))
    return open_parquet(files, request, keys, schema, version)


def _snapshot(root: DeltaRoot, version: int | None) -> tuple[pa.Schema, pa.Table, int]:
    """The schema, the live files and the number of the latest version."""
    deltalake = require("deltalake", "delta")
    store = root.store
    location = root.name if store.is_remote else root.path
    try:
        table = deltalake.DeltaTable(
            location, version, storage_options=_options(root) or None
        )
        _refuse_features(table, root.name)
        actions = pa.table(table.get_add_actions(flatten=False))
        return pa.schema(table.schema().to_arrow()), actions, table.version()
    except (deltalake.exceptions.DeltaError, OSError, ValueError) as error:
        raise store.failure(f"the Delta table {root.name}", error) from None


def _refuse_features(table: Any, name: str) -> None:
    features = set(table.protocol().reader_features or ()) - _HARMLESS
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        features.add("columnMapping")
    if features:
        words = {
            "deletionVectors": " (deletion vectors)",
            "columnMapping": " (column mapping)",
        }
        listed = ", ".join(f + words.get(f, "") for f in sorted(features))
        raise DataError(
            f"The Delta table {name} uses {listed}, which fastglm does not apply. "
            "Give polars.scan_delta of it instead, or export it to Parquet."
        )


def _options(root: DeltaRoot) -> dict[str, str]:
    """The storage options as deltalake spells them."""
    store = root.store
    if not store.is_s3:
        return {name: str(value) for name, value in store.options.items()}
    given = s3_options(store.location, store.options)
    options = {
        _S3_NAMES[name]: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in given.items()
        if name in _S3_NAMES
    }
    if endpoint := given.get("endpoint_override"):
        if "://" not in endpoint:
            endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
        options["aws_endpoint_url"] = endpoint
        options["aws_allow_http"] = str(endpoint.startswith("http://")).lower()
    return options
