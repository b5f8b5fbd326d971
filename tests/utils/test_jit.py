import os
import subprocess
import sys

import numba
import pytest
from numba.experimental import jitclass

import oscmfh.utils.jit  # noqa: F401  (registers the compilation listener)
from oscmfh.utils.kernel_cache import _hash_kernel_modules

KERNEL = """
from oscmfh.utils.jit import compiled

@compiled
def scale(value):
    return {factor} * value
"""
CALL = "from kernel import scale; print(scale(4), sum(scale.stats.cache_hits.values()))"
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); "


@pytest.fixture
def call_kernel(tmp_path):
    """Return a function that calls the kernel in a new process and returns (result, cache hits)."""
    (tmp_path / "kernel.py").write_text(KERNEL.format(factor=2))

    def call(prefix="", **environment):
        command = [sys.executable, "-B", "-c", prefix + CALL]
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | environment
        return tuple(map(int, subprocess.check_output(command, cwd=tmp_path, env=environment).split()))

    return call


def test_compilation_listener_accepts_jitclass():
    @jitclass([("value", numba.int64)])
    class Box:
        def __init__(self, value):
            self.value = value

    assert Box(3).value == 3


def test_failed_cache_write_does_not_serve_previous_kernel(call_kernel, tmp_path):
    assert call_kernel() == (8, 0)
    (tmp_path / "kernel.py").write_text(KERNEL.format(factor=300))
    assert call_kernel(FULL_DISK) == (1200, 0)
    assert call_kernel() == (1200, 0)


def test_cpu_types_have_separate_cache_entries(call_kernel, tmp_path):
    assert call_kernel() == (8, 0)
    [host_entry] = (tmp_path / "cache").rglob("*.nbc")
    host_content = host_entry.read_bytes()
    assert call_kernel(NUMBA_CPU_NAME="generic") == (8, 0)
    # There is no shared index file that concurrent writers could corrupt.
    assert [path.suffix for path in host_entry.parent.iterdir()] == [".nbc", ".nbc"]
    assert host_entry.read_bytes() == host_content
    assert call_kernel() == (8, 1)


def test_truncated_cache_entry_is_recompiled(call_kernel, tmp_path):
    call_kernel()
    [entry] = (tmp_path / "cache").rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:100])
    assert call_kernel() == (8, 0)


def test_cache_key_changes_with_any_kernel_module(tmp_path):
    hashes = set()
    for factor in (2, 3):
        (tmp_path / "callee.py").write_text(KERNEL.format(factor=factor))
        hashes.add(_hash_kernel_modules.__wrapped__(tmp_path))
    assert len(hashes) == 2
