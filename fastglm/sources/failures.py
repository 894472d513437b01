"""What a library's exception says went wrong, and so what the user can do about it."""

import errno
import re
from collections.abc import Iterator
from enum import Enum, auto


class Cause(Enum):
    """The kinds of failure that call for different advice."""

    MEMORY = auto()
    EXPIRED = auto()
    REGION = auto()
    DENIED = auto()
    OUTAGE = auto()
    ENCRYPTED = auto()
    DAMAGE = auto()
    OTHER = auto()


# Arrow and deltalake report most causes only in words.
_MEMORY = re.compile(r"bad_alloc|[mr]e?alloc of size \d+ failed|[Oo]ut of memory")
_EXPIRED = re.compile(
    r"ExpiredToken|TokenRefreshRequired|InvalidToken|token (has|is) expired",
    re.IGNORECASE,
)
_REGION = re.compile(
    r"PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint|"
    r"configured region|region .{1,30} is wrong"
)
_DENIED = re.compile(
    r"ACCESS_DENIED|AccessDenied|InvalidAccessKey|INVALID_ACCESS_KEY|SignatureDoesNot|"
    r"SIGNATURE|NO_SUCH_BUCKET|NoSuchBucket|Forbidden|Unauthorized|PERMISSION_DENIED|"
    r"UNAUTHENTICATED|AuthenticationFailed|AuthorizationPermissionMismatch"
)
_OUTAGE = re.compile(
    r"AWS Error|google::cloud|Azure|curl|error sending request|[Tt]imed out|"
    r"Service Unavailable|Slow ?Down"
)
_STATUS = re.compile(
    r"(?:\bstatus(?:[ _]code)?|\bHTTP(?: error| code)?)[ :=]+([345]\d\d)\b",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"not (yet )?(implemented|supported)|unsupported", re.IGNORECASE
)
_DAMAGE = re.compile(
    r"thrift|corrupt|deserializ|decompress|inflate|magic bytes|footer|file size is|"
    r"truncated|ended early|end of (stream|file)|\bpage\b|decod|out of bounds|"
    r"not in dictionary|invalid utf-?8",
    re.IGNORECASE,
)
_LASTING_ERRNOS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR}
_LASTING_ERRNOS |= {errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL}
_REQUEST_TIMEOUT, _TOO_MANY_REQUESTS = 408, 429


def cause_of(error: BaseException, text: str, is_remote: bool) -> Cause:
    """The kind of a failure. `text` is its message, without the names of files."""
    number = getattr(error, "errno", None)
    if isinstance(error, MemoryError) or number == errno.ENOMEM or _MEMORY.search(text):
        return Cause.MEMORY
    if isinstance(error, PermissionError) and not is_remote:
        return Cause.DENIED
    if is_remote and (cause := _remote_cause(error, text)):
        return cause
    if isinstance(error, ConnectionError | TimeoutError):
        return Cause.OUTAGE
    if number is not None:
        return Cause.OTHER if number in _LASTING_ERRNOS else Cause.OUTAGE
    if "crypt" in text:
        return Cause.ENCRYPTED
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(text):
        return Cause.OTHER
    is_damage = isinstance(error, UnicodeDecodeError) or _DAMAGE.search(text)
    return Cause.DAMAGE if is_damage else Cause.OTHER


def _remote_cause(error: BaseException, text: str) -> Cause | None:
    status = http_status(error)
    if status is None and (written := _STATUS.search(text)):
        status = int(written[1])
    if _EXPIRED.search(text):
        return Cause.EXPIRED
    if _REGION.search(text) or status == 301:
        return Cause.REGION
    if status is not None:
        may_pass = status >= 500 or status in (_REQUEST_TIMEOUT, _TOO_MANY_REQUESTS)
        if may_pass:
            return Cause.OUTAGE
        # An answer to HEAD has no body, so S3's "expired token" is a bare 400.
        return Cause.DENIED if status in (400, 401, 403) else Cause.OTHER
    if isinstance(error, PermissionError) or _DENIED.search(text):
        return Cause.DENIED
    is_network = any(
        re.search("Connect|Timeout|Disconnect|Payload", type(link).__name__)
        for link in _chain(error)
    )
    return Cause.OUTAGE if is_network or _OUTAGE.search(text) else None


def http_status(error: BaseException) -> int | None:
    """The HTTP status that an exception, or one that led to it, carries."""
    for link in _chain(error):
        for holder in (link, getattr(link, "response", None)):
            for attribute in ("status", "status_code", "code"):
                status = getattr(holder, attribute, None)
                if isinstance(status, int) and 300 <= status < 600:
                    return status
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
