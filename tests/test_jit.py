"""A kernel works whatever state its disk cache is in."""

import errno
import runpy

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

SOURCE = "from fastglm.jit import kernel\n@kernel\ndef scaled(x):\n    return {} * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Load a kernel afresh, as a new process would. Its cache is in `cache/`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "kernels.py"

    def load(factor=None):
        if factor:
            path.write_text(SOURCE.format(factor))
        return runpy.run_path(str(path), run_name=__name__)["scaled"]

    return load


def full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_second_process_finds_the_kernel_compiled(load):
    assert load(2)(4) == 8
    again = load()
    assert again(4) == 8
    assert again.stats.cache_hits


@pytest.mark.parametrize("step", ["_save_index", "_save_data", "_load_index"])
def test_a_failing_folder_costs_only_the_compilation(load, monkeypatch, step):
    monkeypatch.setattr(IndexDataCacheFile, step, full)
    assert load(2)(4) == 8


def test_a_disk_that_fills_never_revives_an_older_kernel(load, monkeypatch):
    assert load(2)(4) == 8
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", full)
        assert load(30)(4) == 120
    assert load()(4) == 120


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("length", [0, 40])
def test_a_file_cut_short_is_replaced(load, tmp_path, pattern, length):
    load(2)(4)
    (file,) = (tmp_path / "cache").rglob(pattern)
    file.write_bytes(file.read_bytes()[:length])
    kernels = [load() for _ in range(3)]
    assert [kernel(4) for kernel in kernels] == [8, 8, 8]
    assert kernels[-1].stats.cache_hits


def test_no_folder_can_be_written(load, tmp_path, monkeypatch):
    for name in "cache", "__pycache__", "home":
        (tmp_path / name).touch()
    for variable in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    kernel = load(2)
    assert kernel(4) == 8
    assert kernel.stats.cache_path is None
