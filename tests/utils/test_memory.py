import psutil
import pytest

from oscmfh.utils.memory import get_available_memory

VERSION_2 = {
    "memory.max": "1000",
    "memory.current": "700",
    "memory.stat": "anon 500\nactive_file 150\ninactive_file 50",
}
VERSION_1 = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "700",
    "memory.stat": "total_inactive_file 200",
}


def write_cgroup_files(root, membership, groups):
    files = {
        f"sys/fs/cgroup/{group}/{name}": text for group in groups for name, text in groups[group].items()
    }
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("membership", "groups"),
    [
        ("0::/", {".": VERSION_2}),
        ("0::/job/step", {"job": VERSION_2, "job/step": VERSION_2 | {"memory.max": "max"}}),
        ("5:cpu:/\n4:memory:/docker/unseen", {"memory": VERSION_1}),
    ],
)
def test_available_memory_under_cgroup_limit_includes_page_cache(tmp_path, membership, groups):
    assert get_available_memory(write_cgroup_files(tmp_path, membership, groups)) == 500


def test_available_memory_without_cgroup_limit(tmp_path):
    assert get_available_memory(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.5)
