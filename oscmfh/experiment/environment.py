"""The library versions and the hardware, which manifests record and cache keys depend on."""

import os
import platform
import sysconfig
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

from oscmfh.utils.threads import can_limit_threads
from oscmfh.utils.version import __version__

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The names of the directories that libraries are installed into.
SITE_DIRECTORY_NAMES = {"site-packages", "dist-packages", Path(sysconfig.get_path("purelib")).name}
NUMERIC_LIBRARIES = ("numpy", "scipy", "numba")


@cache
def get_versions() -> dict[str, str]:
    # An editable installation's metadata keeps the version that it had when it was installed.
    versions = {"oscmfh": __version__} | {name: version(name) for name in NUMERIC_LIBRARIES}
    return versions | {"python": platform.python_version()}


@cache
def get_hardware() -> dict[str, object]:
    from llvmlite.binding import get_host_cpu_name

    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "processor": get_host_cpu_name(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "threads_held": can_limit_threads(),
    }
