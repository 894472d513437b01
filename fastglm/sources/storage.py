"""File systems: reaching them, and reporting their failures without their secrets."""

import os
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import pyarrow as pa
import pyarrow.fs as pafs

from fastglm.errors import DataError, Error, TransientError
from fastglm.sources import s3
from fastglm.sources.failures import Cause, cause_of, http_status

_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]+)://"
    r"(?:(?P<user>[^/@:]*):(?!\d{1,5}/)(?P<password>[^@]*)@)?"  # and not host:port/
    r"(?P<path>.*?)(?:\?(?P<query>[\w.-]+=.*))?",
    re.DOTALL,
)
_ARROW_SCHEMES = {"gs", "gcs", "hdfs", "abfs", "abfss"}
_HARMLESS = re.compile("region|scheme|anon|allow|force|timeout|endpoint", re.IGNORECASE)
_ADVICE = {
    Cause.EXPIRED: "The credentials have expired or are not valid: renew them.",
    Cause.REGION: "The bucket is in another region: name it in storage_options.",
    Cause.DENIED: "Check the URL, and that the credentials are right and have not "
    "expired.",
    Cause.ENCRYPTED: "It is encrypted, and fastglm takes no keys: read it with its "
    "keys, and give that table.",
}
_PARQUET_MAGIC = (b"PAR1", b"PARE")


class OutOfMemoryError(Error, MemoryError):
    """An allocation failed while a file was being read."""


def public_name(location: str) -> str:
    """A path or URL without the password and the query that it may carry."""
    url = _URL.fullmatch(location)
    return f"{url['scheme']}://{url['path']}" if url else location


def local_path(location: str) -> str | None:
    """The path that a location names on this machine, or None if it is remote."""
    # Hadoop writes file:/path for file:///path.
    url = _URL.fullmatch(re.sub("^file:/(?!/)", "file:///", location))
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


class _FailingAsOSError:
    """An fsspec file system or file, whose packages each raise errors of their own."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        if not callable(member):
            return member

        def call(*arguments: Any, **options: Any) -> Any:
            try:
                result = member(*arguments, **options)
            except Exception as error:
                # Over HTTP, fsspec calls a file absent whatever the server answered.
                is_absent = http_status(error) in (None, 404, 410)
                if isinstance(error, OSError | MemoryError) and is_absent:
                    raise
                reason = error.__cause__ or error
                raise OSError(f"{type(reason).__name__}: {reason}") from error
            return _FailingAsOSError(result) if name == "open" else result

        return call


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
        if form == "Parquet" and self._is_another_format():
            return DataError(
                f"{self.name} is not a Parquet file, and is not named as CSV. Save it "
                "as either, or choose the data files with a glob, such as *.parquet."
            )
        return self.store.failure(self.name, error, form)

    def _is_another_format(self) -> bool:
        """Whether it has content, with Parquet's mark at neither end."""
        width = len(_PARQUET_MAGIC[0])
        if self.size < width:
            return False
        try:
            with self.open() as handle:
                ends = (
                    handle.read_at(width, 0),
                    handle.read_at(width, self.size - width),
                )
        except (OSError, pa.ArrowException):
            return False
        return not any(end in _PARQUET_MAGIC for end in ends)


@dataclass(frozen=True, eq=False)
class Store:
    """A picklable way to a file system: a URL and its options, or none if local.

    With a `system` that another library made, the options only tell what is secret.
    """

    location: str = field(default="", repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    system: pafs.FileSystem | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.location, self.options, self.system)

    @property
    def is_remote(self) -> bool:
        return bool(self.location)

    @property
    def is_s3(self) -> bool:
        return self.location.lower().startswith(("s3://", "s3a://", "s3n://"))

    @property
    def s3_settings(self) -> dict[str, Any]:
        """The options, and those in the URL, as Arrow's S3 client names them."""
        url = _URL.fullmatch(self.location)
        assert url is not None
        given: dict[str, Any] = dict(parse_qsl(url["query"] or ""))
        if url["user"]:
            given |= {"key": unquote(url["user"]), "secret": unquote(url["password"])}
        return s3.arrow_settings({**given, **self.options})

    @cached_property
    def root(self) -> tuple[pafs.FileSystem, str]:
        """The remote file system, and the URL's path in it."""
        name = public_name(self.location)
        scheme, _, path = name.partition("://")
        host, _, inner = path.rstrip("/").partition("/")
        try:
            if self.system is not None:
                bucket = "" if scheme in ("hdfs", "viewfs") else host.partition("@")[0]
                return self.system, f"{bucket}/{inner}".rstrip("/")
            if self.is_s3:
                return s3.client(host, self.s3_settings), path.rstrip("/")
            if scheme in _ARROW_SCHEMES and not self.options:
                # The path is literal, as on S3, but Arrow would decode it as a URI's.
                head, _, query = self.location.partition(path)
                system, top = pafs.FileSystem.from_uri(f"{head}{host}/{query}")
                parts = [top.rstrip("/"), inner] if top else [inner]
                return system, "/".join(parts).rstrip("/")
            import fsspec

            system, path = fsspec.core.url_to_fs(self.location, **self.options)
            handler = pafs.FSSpecHandler(_FailingAsOSError(system))
            return pafs.PyFileSystem(handler), path.rstrip("/")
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

    def read(self, path: str, name: str) -> bytes:
        """The whole of a small file, such as an entry of a log."""
        system = self.root[0] if self.is_remote else pafs.LocalFileSystem()
        try:
            with system.open_input_stream(path, compression=None) as stream:
                return bytes(stream.read())
        except (OSError, pa.ArrowException) as error:
            raise self.failure(name, error) from None

    def failure(self, name: str, error: Exception, form: str = "") -> Error:
        """A library's exception as ours. Raise it `from None`: it may hold secrets.

        `form` is the format of a file whose content may be to blame.
        """
        reason = " ".join(self._without_secrets(str(error)).split())[:400].rstrip(".")
        reason = "".join(c if c.isprintable() else "?" for c in reason)
        # A word in a path must not pass for a cause.
        words = re.sub(r"'[^']*/[^']*'|\S*[/\\]\S*", "", str(error))
        cause = cause_of(error, words, self.is_remote)
        if cause is Cause.MEMORY:
            return OutOfMemoryError(
                f"Memory ran out while reading {name}: {reason}. "
                "Lower memory=, or use fewer columns."
            )
        if cause is Cause.OUTAGE:
            return TransientError(f"Storage failed on {name}: {reason}. Try again.")
        if cause is Cause.DAMAGE and form:
            return DataError(
                f"Cannot read {name} as {form}: {reason}. Replace or remove it."
            )
        advice = _ADVICE.get(cause, "")
        if cause is Cause.DENIED and not self.is_remote:
            advice = "Check its permissions."
        return DataError(f"Cannot read {name}: {reason}. {advice}".rstrip())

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
