import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest
from filelock import Timeout

from oscmfh.utils import filesystem
from oscmfh.utils.filesystem import atomic_write, create_file_lock, write_files_atomically


def get_permissions(path):
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


@pytest.mark.parametrize("mode", [0o600, 0o660])
def test_temporary_and_lock_files_inherit_permissions(tmp_path, mode):
    path = tmp_path / "index"
    path.write_text("old")
    path.chmod(mode)
    if os.geteuid() == 0:
        os.chown(path, 1234, 4321)
    before = get_permissions(path)
    with create_file_lock(tmp_path / "lock", reference=path), atomic_write(path) as temporary_path:
        assert get_permissions(temporary_path) == get_permissions(tmp_path / "lock") == before
        temporary_path.write_text("new")
    assert (path.read_text(), get_permissions(path)) == ("new", before)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_write_and_lock_without_flock_or_chmod(tmp_path, monkeypatch, code):
    def raise_unsupported(*_, **__):
        raise OSError(code, os.strerror(code))

    for module, name in [(fcntl, "flock"), (os, "chmod"), (os, "fchmod"), (os, "chown")]:
        monkeypatch.setattr(module, name, raise_unsupported)
    for content in (b"first", b"second"):
        write_files_atomically({tmp_path / "runs.csv": content})
    assert (tmp_path / "runs.csv").read_bytes() == b"second"
    with create_file_lock(tmp_path / "lock", reference=tmp_path / "runs.csv"), pytest.raises(Timeout):
        create_file_lock(tmp_path / "lock").acquire(timeout=0)


def test_atomic_write_retries_after_permission_error(tmp_path, monkeypatch):
    errors, replace = [PermissionError(), PermissionError()], Path.replace

    def replace_as_on_windows(temporary_path, path):
        if errors:
            raise errors.pop()
        replace(temporary_path, path)

    monkeypatch.setattr(filesystem, "_READER_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    with atomic_write(tmp_path / "file") as temporary_path:
        temporary_path.write_text("new")
    assert (tmp_path / "file").read_text() == "new"
