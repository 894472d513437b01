"""The default budget, under the limits that containers and batch systems set."""

import subprocess
import sys

import pytest

import fastglm
from fastglm.engine import Engine, memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's limits")
MB = 10**6
NO_LIMIT = 9223372036854771712  # as version 1 writes it


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Make a process's cgroup files from its groups, their mount and their contents."""

    def system(groups, root, kind, files):
        mounts = (
            "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
            f"35 22 0:30 / {tmp_path}/cpu rw - cgroup cgroup rw,cpu\n"
            f"36 22 0:31 {root} {tmp_path}/fs rw,nosuid shared:9 master:2 - {kind}\n"
        )
        texts = {f"fs/{name}": text for name, text in files.items()}
        for name, text in (texts | {"cgroup": groups, "mountinfo": mounts}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
        monkeypatch.setattr(memory, "PROCESS_FILES", tmp_path)

    return system


V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
SYSTEMS = {
    "Slurm limits the job, above the task": (
        "0::/slurm/job_7/step_0/task_0",
        "/",
        V2,
        {
            "slurm/job_7/memory.max": 100 * MB,
            "slurm/job_7/memory.stat": f"anon {25 * MB}\nfile {60 * MB}\nshmem {5 * MB}",
            "slurm/job_7/step_0/memory.max": 90 * MB,
            "slurm/job_7/step_0/memory.stat": f"anon {10 * MB}",
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": MB,
        },
    ),
    "systemd throttles a unit": (
        "0::/system.slice/fit.service",
        "/",
        V2,
        {
            "system.slice/fit.service/memory.max": "max",
            "system.slice/fit.service/memory.high": 80 * MB,
            "system.slice/fit.service/memory.stat": f"anon {10 * MB}",
        },
    ),
    "a container has its own namespace": (
        "0::/",
        "/",
        V2,
        {"memory.max": 90 * MB, "memory.stat": f"anon {20 * MB}"},
    ),
    "version 1, nested": (
        "5:cpu:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        "/",
        V1,
        {
            "memory.limit_in_bytes": NO_LIMIT,
            "slurm/job_7/memory.limit_in_bytes": 100 * MB,
            "slurm/job_7/memory.stat": f"rss 0\ntotal_cache {MB}\ntotal_rss {30 * MB}",
            "slurm/job_7/step_0/memory.limit_in_bytes": NO_LIMIT,
            "other/memory.limit_in_bytes": MB,
        },
    ),
    "version 1, in a container whose pod has the limit": (
        "4:memory:/pods/a/box",
        "/pods/a/box",
        V1,
        {
            "memory.limit_in_bytes": NO_LIMIT,
            "memory.stat": f"hierarchical_memory_limit {80 * MB}\ntotal_rss {10 * MB}",
        },
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_tightest_cgroup_sets_the_budget(system, name):
    system(*SYSTEMS[name])
    assert memory.free_memory() == 70 * MB
    assert Engine(local=True).budget(10**9) == 42 * MB


def test_a_full_cgroup_still_leaves_a_budget(system):
    system("0::/", "/", V2, {"memory.high": MB, "memory.stat": f"anon {2 * MB}"})
    assert 0 < Engine(local=True).budget(10**9) < 2 * MB


def test_a_system_without_cgroups_has_the_machines_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PROCESS_FILES", tmp_path)
    assert memory.free_memory() > 100 * MB


LIMITED = """
import resource, numpy, psutil, pyarrow
from fastglm.engine import Engine
limit = getattr(psutil.Process().memory_info(), "{counted}") + 3 * 2**30
resource.setrlimit(resource.{kind}, (limit, limit))
engine = Engine()
engine.threads = 2
budget = engine.budget(10**12)
arrow = pyarrow.allocate_buffer(2**20)
print(numpy.empty(budget, "uint8").size)
"""


@pytest.mark.parametrize(
    ("kind", "counted"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")]
)
def test_the_default_budget_can_be_allocated_under_ulimit(kind, counted):
    code = LIMITED.format(kind=kind, counted=counted)
    assert (
        100 * MB
        < int(subprocess.check_output([sys.executable, "-c", code]))
        < 2 * 2**30
    )


@pytest.mark.parametrize("size", ["lots", "", -1, 0, float("nan"), [1]])
def test_a_bad_budget_is_named(size):
    with pytest.raises(fastglm.Error, match="memory is a size"):
        memory.parse_memory(size)
