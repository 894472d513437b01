"""S3's options, in the spellings of several libraries, and a client for them."""

import os
import pickle
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pyarrow.fs as pafs

from fastglm.errors import ArgumentError, suggestion

_SPELLINGS = {
    "key": "access_key",
    "access_key_id": "access_key",
    "username": "access_key",
    "secret": "secret_key",
    "secret_access_key": "secret_key",
    "password": "secret_key",
    "token": "session_token",
    "anon": "anonymous",
    "skip_signature": "anonymous",
    "endpoint": "endpoint_override",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
    "default_region": "region",
}
_OPTIONS = {
    *_SPELLINGS.values(),
    *("scheme", "request_timeout", "connect_timeout", "retry_strategy"),
    *("role_arn", "session_name", "external_id", "proxy_options", "tls_ca_file_path"),
    *("force_virtual_addressing", "allow_bucket_creation", "default_metadata"),
}


def arrow_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow's names for options that are spelled as s3fs, boto or Polars do."""
    given = dict(options)
    given |= given.pop("client_kwargs", None) or {}
    settings = {}
    for spelling, value in given.items():
        name = spelling.lower().removeprefix("aws_")
        name = _SPELLINGS.get(name, name)
        if value is None or name == "allow_http":
            continue
        if name == "use_ssl":
            name, value = "scheme", "https" if value else "http"
        if name not in _OPTIONS:
            raise ArgumentError(
                f"S3 has no storage option {spelling!r}."
                + suggestion(name, [*_OPTIONS, *_SPELLINGS])
            )
        is_flag = name.startswith(("anonymous", "allow", "force"))
        settings[name] = str(value).lower() in ("true", "1") if is_flag else value
    if endpoint := _configured_endpoint():
        settings.setdefault("endpoint_override", endpoint)
    return settings


def _configured_endpoint() -> str | None:
    """The environment's endpoint, which Arrow's constructor does not look for."""
    if os.environ.get("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true":
        return None
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def client(bucket: str, settings: Mapping[str, Any]) -> pafs.FileSystem:
    """One client for each process, so that chunks share its connections."""
    environment = tuple(i for i in os.environ.items() if i[0].startswith("AWS_"))
    return _client(bucket, pickle.dumps(settings), environment, os.getpid())


@lru_cache(maxsize=8)
def _client(
    bucket: str, pickled_settings: bytes, *cache_key: object
) -> pafs.FileSystem:
    settings = pickle.loads(pickled_settings)
    is_placed = settings.keys() & {"region", "endpoint_override"} or any(
        name in os.environ for name in ("AWS_REGION", "AWS_DEFAULT_REGION")
    )
    if not is_placed:
        settings["region"] = pafs.resolve_s3_region(bucket)
    return pafs.S3FileSystem(**settings)
