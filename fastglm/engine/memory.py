"""Sizes of memory: the one that the user asks for, and what this process can still take."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import dask.utils

from fastglm.errors import ArgumentError

PROCESS_FILES = Path("/proc/self")
# For each kind of cgroup file system: the files that hold a limit, and the lines of
# memory.stat that count what the kernel cannot reclaim. Cached files it can.
CGROUP_LIMITS = {
    "cgroup": ("memory.limit_in_bytes",),
    "cgroup2": ("memory.max", "memory.high"),
}
CGROUP_USAGE = {"cgroup": ("total_rss", "total_shmem"), "cgroup2": ("anon", "shmem")}
# Address space that a fit maps beyond its data: each thread's stack and malloc arena,
# and the libraries and compiled kernels that are loaded on first use.
THREAD_ADDRESS_BYTES, LIBRARY_ADDRESS_BYTES = 2**27, 2**28


def parse_memory(memory: int | float | str) -> int:
    """Bytes, from a number or a text such as `"2GB"`."""
    with suppress(ValueError, TypeError, OverflowError, AttributeError):
        if (size := dask.utils.parse_bytes(memory)) > 0 and memory != "":
            return int(size)
    raise ArgumentError(f"memory is a size such as '2GB', and not {memory!r}.")


def free_memory(threads: int = 1) -> int:
    """The bytes that this process could still take, when it works on `threads` threads.

    That is the least of the machine's available memory, the room in the process's
    cgroup and in each one above it, and the room under `ulimit -v` and `ulimit -d`.
    """
    import psutil

    rooms = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        rooms += [*_cgroup_rooms(), *_address_space_rooms(threads)]
    return max(min(rooms), 0)


def _address_space_rooms(threads: int) -> Iterator[int]:
    import psutil
    import pyarrow as pa

    process = psutil.Process()
    reserved = LIBRARY_ADDRESS_BYTES + threads * THREAD_ADDRESS_BYTES
    for kind, counted in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            pa.allocate_buffer(1)  # Arrow's allocator maps a gigabyte on its first use
            yield limit - getattr(process.memory_info(), counted) - reserved


def _cgroup_rooms() -> Iterator[int]:
    """Each limit of a cgroup that holds this process, less what that cgroup uses."""
    for kind, folder in _cgroup_folders():
        statistics = dict(line.split() for line in _lines(folder / "memory.stat"))
        used = sum(int(statistics.get(name, 0)) for name in CGROUP_USAGE[kind])
        limits = [
            text for name in CGROUP_LIMITS[kind] for text in _lines(folder / name)
        ]
        # Version 1 also reports the limits of ancestors that a container cannot see.
        limits.append(statistics.get("hierarchical_memory_limit", "max"))
        yield from (int(limit) - used for limit in limits if limit != "max")


def _cgroup_folders() -> Iterator[tuple[str, Path]]:
    """The kind and folder of this process's memory cgroup, and of those above it.

    The two files' formats are in the manual pages cgroups(7) and proc_pid_mountinfo(5).
    """
    groups = {}
    for line in _lines(PROCESS_FILES / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _lines(PROCESS_FILES / "mountinfo"):
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind not in groups or (kind == "cgroup" and "memory" not in options):
            continue
        # A container's mount may start at its own cgroup, and not at the top.
        group = groups[kind]
        below = (
            group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        )
        for step in below, *below.parents:
            yield kind, Path(mount_point, step)


def _lines(path: Path) -> list[str]:
    """A kernel file's lines. There are none where this system lacks or hides the file."""
    try:
        return path.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
