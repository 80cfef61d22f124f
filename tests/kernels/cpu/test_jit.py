"""A cache of compiled kernels that is damaged, or cannot be written."""

import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from samebits.kernels.cpu import jit


def doubled(x):
    return 2 * x


def as_kernel():
    """The result for 21, and whether the cache had the code."""
    compiled = jit.kernel(doubled)
    return compiled(21), bool(compiled.stats.cache_hits)


def as_callback():
    compiled = jit.compile_callback(doubled, "doubled", numba.int64(numba.int64))
    return compiled.ctypes(21), bool(compiled.cache_hits)


@pytest.fixture(params=[as_kernel, as_callback])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return request.param


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_compiled_again_and_replaced(run, tmp_path, suffix):
    assert [run(), run()] == [(42, False), (42, True)]
    [path] = tmp_path.rglob(f"*.{suffix}")
    for damaged in (b"", path.read_bytes()[:40]):
        path.write_bytes(damaged)
        assert [run(), run()] == [(42, False), (42, True)]


def test_a_full_disk_costs_only_a_compilation(run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run()
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    [index] = tmp_path.rglob("*.nbi")
    index.write_bytes(b"")
    assert run() == (42, False)
    index.unlink()
    assert run() == (42, False)
