"""The memory available to this process, within any limit that a container or a cluster job sets."""

import sys
from collections.abc import Iterator
from pathlib import Path

from oscmfh.utils.errors import InputError

_MIN_CHECKED_BYTES = 1 << 24

# For each version of Linux cgroups: the limit file, the usage file, and the prefix of the keys in memory.stat
# for the page cache, which is reclaimable.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("memory.max", "memory.current", "")


def get_available_memory(root: Path = Path("/")) -> int:
    """Return the available bytes of the machine, or fewer under a cgroup limit or a resource limit."""
    import psutil

    limits = [*_iterate_cgroup_available_bytes(root), *_iterate_rlimit_available_bytes()]
    return min([psutil.virtual_memory().available, *limits])


def is_address_space_limited() -> bool:
    """Return whether `ulimit -v` is in force, which also counts memory-mapped files."""
    if sys.platform != "linux":
        return False
    import resource

    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def check_available_memory(
    required_bytes: int,
    subject: object,
    hint: str = "use fewer rows, a smaller numeric type or a larger machine",
) -> None:
    """Raise an InputError that names `subject` if `required_bytes` exceeds the available memory."""
    if required_bytes >= _MIN_CHECKED_BYTES and required_bytes > (available := get_available_memory()):
        raise InputError(
            f"{subject} needs {required_bytes / 1e9:,.1f} GB of memory "
            f"and {available / 1e9:,.1f} GB is free; {hint}"
        )


def _iterate_rlimit_available_bytes() -> Iterator[int]:
    """Yield the bytes available under `ulimit -d` and `ulimit -v`, on Linux, which enforces them."""
    if sys.platform == "linux":
        import psutil

        process = psutil.Process()
        for resource, usage_field in ((psutil.RLIMIT_DATA, "data"), (psutil.RLIMIT_AS, "vms")):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield max(0, limit - getattr(process.memory_info(), usage_field))


def _iterate_cgroup_available_bytes(root: Path) -> Iterator[int]:
    """Yield the bytes available under the limit of this process's cgroup and of each ancestor."""
    membership, mounts = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, file_names = mounts, _CGROUP_V2
        elif "memory" in controllers.split(","):
            mount, file_names = mounts / "memory", _CGROUP_V1
        else:
            continue
        group = Path(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            if (available := _read_available_bytes(mount / ancestor, *file_names)) is not None:
                yield available


def _read_available_bytes(group: Path, limit_file: str, usage_file: str, key_prefix: str) -> int | None:
    try:
        limit, usage = (int((group / name).read_text()) for name in (limit_file, usage_file))
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError, ValueError:  # The cgroup is outside this namespace, or its limit is "max".
        return None
    cache_bytes = sum(int(statistics.get(f"{key_prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return max(0, limit - usage + cache_bytes)
