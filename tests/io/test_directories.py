import errno
import os

import pytest

from oscmfh import InputError
from oscmfh.io.directories import walk_files


def test_hidden_and_system_directories_are_skipped(tmp_path):
    for name in ("album", ".cache", "@eaDir", "album/#recycle", "$RECYCLE.BIN"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.jpg").touch()
    (tmp_path / "album/parent").symlink_to(tmp_path)
    (tmp_path / "dangling.jpg").symlink_to(tmp_path / "missing.jpg")
    assert list(walk_files(tmp_path)) == [tmp_path / "dangling.jpg", tmp_path / "album/a.jpg"]


def test_unlistable_directory_is_rejected(tmp_path, monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if os.fspath(path).endswith("private"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    (tmp_path / "private").mkdir()
    monkeypatch.setattr(os, "scandir", scan_directory)
    with pytest.raises(InputError, match="private cannot be listed"):
        list(walk_files(tmp_path))
