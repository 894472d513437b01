"""File systems: reaching them, and reporting their failures without their secrets."""

import errno
import os
import pickle
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.errors import ArgumentError, DataError, Error, TransientError, suggestion

_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]+)://(?:(?P<user>[^/@:]*):(?P<password>[^@]*)@)?"
    r"(?P<path>.*?)(?:\?(?P<query>[\w.-]+=.*))?",
    re.DOTALL,
)
_S3_SPELLINGS = {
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
_S3_OPTIONS = {
    *_S3_SPELLINGS.values(),
    *("scheme", "request_timeout", "connect_timeout", "retry_strategy"),
    *("role_arn", "session_name", "external_id", "proxy_options", "tls_ca_file_path"),
    *("force_virtual_addressing", "allow_bucket_creation", "default_metadata"),
}
_ARROW_SCHEMES = {"gs", "gcs", "hdfs", "abfs", "abfss"}
_HARMLESS = re.compile("region|scheme|anon|allow|force|timeout|endpoint", re.IGNORECASE)
_DENIED = re.compile(
    r"ACCESS_DENIED|AccessDenied|InvalidAccessKey|INVALID_ACCESS_KEY|Signature|"
    r"SIGNATURE|NO_SUCH_BUCKET|Forbidden|Unauthorized|status 40[13]"
)
_OUTAGE = re.compile(
    r"AWS Error|google::cloud|Azure|curl|error sending request|[Tt]imed out"
)
_LASTING = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR}
_LASTING |= {errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL}


def public_name(location: str) -> str:
    """A path or URL without the password and the query that it may carry."""
    url = _URL.fullmatch(location)
    return f"{url['scheme']}://{url['path']}" if url else location


def local_path(location: str) -> str | None:
    """The path that a location names on this machine, or None if it is remote."""
    url = _URL.fullmatch(location)
    if url is None:
        return location if os.path.exists(location) else os.path.expanduser(location)
    if url["scheme"].lower() != "file":
        return None
    return url["path"] if os.path.exists(url["path"]) else unquote(url["path"])


def resolve_filesystem(
    url_or_path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> tuple[pafs.FileSystem, str]:
    """The Arrow file system of a path or URL, and the path within that system."""
    location = os.fspath(url_or_path)
    path = local_path(location)
    if path is not None:
        return pafs.LocalFileSystem(), os.path.abspath(path)
    return Store(location, storage_options or {}).root


def s3_options(location: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Arrow's names for S3 options in the URL or spelled as s3fs, boto or Polars do."""
    url = _URL.fullmatch(location)
    assert url is not None
    given: dict[str, Any] = dict(parse_qsl(url["query"] or ""))
    if url["user"]:
        given |= {"key": unquote(url["user"]), "secret": unquote(url["password"])}
    given |= options
    given |= given.pop("client_kwargs", None) or {}
    settings = {}
    for spelling, value in given.items():
        name = spelling.lower().removeprefix("aws_")
        name = _S3_SPELLINGS.get(name, name)
        if value is None or name == "allow_http":
            continue
        if name == "use_ssl":
            name, value = "scheme", "https" if value else "http"
        if name not in _S3_OPTIONS:
            raise ArgumentError(
                f"S3 has no storage option {spelling!r}."
                + suggestion(name, [*_S3_OPTIONS, *_S3_SPELLINGS])
            )
        is_flag = name.startswith(("anonymous", "allow", "force"))
        settings[name] = str(value).lower() in ("true", "1") if is_flag else value
    return settings


@lru_cache(maxsize=8)
def _s3(bucket: str, pickled_settings: bytes, environment: object) -> pafs.FileSystem:
    """One client for each process, so that chunks share its connections."""
    settings = pickle.loads(pickled_settings)
    placed = (
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_ENDPOINT_URL",
        "AWS_ENDPOINT_URL_S3",
    )
    if not settings.keys() & {"region", "endpoint_override"} and not any(
        name in os.environ for name in placed
    ):
        settings["region"] = pafs.resolve_s3_region(bucket)
    return pafs.S3FileSystem(**settings)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str):
            if (url := _URL.fullmatch(value)) and url["password"]:
                yield url["password"]
            elif not _HARMLESS.search(name):
                yield value


class File(NamedTuple):
    """A file as it was when the source was opened, and its partition's keys."""

    store: "Store"
    path: str
    name: str
    size: int
    modified: int
    keys: Mapping[str, Any]

    @property
    def url(self) -> str:
        """The absolute path, or the URL without its secrets."""
        return self.name if self.store.is_remote else self.path

    def open(self) -> pa.NativeFile:
        """The file, for random access."""
        if not self.store.is_remote:
            return pa.OSFile(self.path)
        return self.store.root[0].open_input_file(self.path)

    def check(self) -> None:
        """Raise unless the file is still the one that was listed."""
        try:
            stamp = self.store.stamp(self.path)
        except (OSError, pa.ArrowException) as error:
            raise self.store.failure(self.name, error) from None
        if stamp is None:
            raise self._absent()
        if stamp != (self.size, self.modified):
            raise self.changed()

    def changed(self) -> DataError:
        """The error for a file that is no longer the one that was listed."""
        return DataError(
            f"{self.name} changed while it was being read. "
            "Run again once nothing writes to it."
        )

    def _absent(self) -> DataError:
        if self.store.is_remote or os.path.isdir(os.path.dirname(self.path)):
            return DataError(
                f"{self.name} vanished while it was being read. "
                "Run again once nothing writes to its folder."
            )
        return DataError(
            f"The machine {socket.gethostname()} cannot see {self.path} or its folder. "
            "Either it was removed, or the workers lack a shared file system."
        )

    def failure(self, error: Exception, form: str) -> Error:
        """Why reading failed: the file changed, storage failed, or it is not `form`."""
        self.check()
        return self.store.failure(self.name, error, form)


@dataclass(frozen=True, eq=False)
class Store:
    """A picklable way to a file system: a URL and its options, or none if local."""

    location: str = field(default="", repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.location, self.options)

    @property
    def is_remote(self) -> bool:
        return bool(self.location)

    @property
    def is_s3(self) -> bool:
        return self.location.lower().startswith(("s3://", "s3a://"))

    @cached_property
    def root(self) -> tuple[pafs.FileSystem, str]:
        """The remote file system, and the URL's path in it."""
        name = public_name(self.location)
        scheme, _, path = name.partition("://")
        try:
            if self.is_s3:
                settings = pickle.dumps(s3_options(self.location, self.options))
                aws = tuple(i for i in os.environ.items() if i[0].startswith("AWS_"))
                return _s3(path.partition("/")[0], settings, aws), path.rstrip("/")
            if scheme in _ARROW_SCHEMES and not self.options:
                system, path = pafs.FileSystem.from_uri(self.location)
                return system, path.rstrip("/")
            import fsspec

            system, path = fsspec.core.url_to_fs(self.location, **self.options)
            return pafs.PyFileSystem(pafs.FSSpecHandler(system)), path.rstrip("/")
        except Error:
            raise
        except (
            OSError,
            ValueError,
            TypeError,
            ImportError,
            pa.ArrowException,
        ) as error:
            raise self.failure(name, error) from None

    def stamp(self, path: str) -> tuple[int, int] | None:
        """A file's size and time of modification, or None if there is no such file."""
        if self.is_remote:
            info = self.root[0].get_file_info(path)
            return remote_stamp(info) if info.is_file else None
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size, status.st_mtime_ns

    def failure(self, name: str, error: Exception, form: str = "") -> Error:
        """A library's exception as ours. Raise it `from None`: it may hold secrets."""
        reason = " ".join(self._without_secrets(str(error)).split())[:400].rstrip(".")
        reason = "".join(c if c.isprintable() else "?" for c in reason)
        number = getattr(error, "errno", None)
        if isinstance(error, PermissionError) or (
            self.is_remote and _DENIED.search(str(error))
        ):
            advice = (
                "the URL and storage_options" if self.is_remote else "its permissions"
            )
            return DataError(f"Cannot read {name}: {reason}. Check {advice}.")
        if (
            isinstance(error, ConnectionError | TimeoutError)
            or (number is not None and number not in _LASTING)
            or (self.is_remote and _OUTAGE.search(str(error)))
        ):
            return TransientError(f"Storage failed on {name}: {reason}. Try again.")
        if not form:
            return DataError(f"Cannot read {name}: {reason}.")
        return DataError(
            f"Cannot read {name} as {form}: {reason}. Replace or remove it."
        )

    def _without_secrets(self, text: str) -> str:
        secrets = list(_secrets(self.options))
        if url := _URL.fullmatch(self.location):
            password, query = url["password"] or "", url["query"] or ""
            secrets += [url["user"] or "", password, unquote(password), query]
            secrets += _secrets(dict(parse_qsl(query)))
        for secret in sorted(filter(None, secrets), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def remote_stamp(info: pafs.FileInfo) -> tuple[int, int]:
    """Size and time, in whole seconds since only listings may give finer ones."""
    return info.size, (info.mtime_ns or 0) // 10**9


LOCAL = Store()
