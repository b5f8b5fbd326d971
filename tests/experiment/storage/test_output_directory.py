import errno
import os

import pytest

from oscmfh.experiment.storage.output_directory import lock_output_directory, write_outputs


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("[!.]*")
        if path.is_file()
    }


@pytest.mark.parametrize("successful_write_count", range(4))
def test_full_disk_changes_no_file_and_names_failed_path(tmp_path, monkeypatch, successful_write_count):
    old_files = {"a.csv": b"old", "b.csv": b"old", "tables/c.tex": b"old", "d.png": b"old"}
    write_outputs(tmp_path, old_files)
    writes = iter(range(10))

    def fail_when_full(_):
        if next(writes) >= successful_write_count:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_when_full)
    with pytest.raises(OSError, match="No space") as error:
        write_outputs(tmp_path, {"a.csv": b"new", "b.csv": b"new", "tables/c.tex": b"new"})
    assert error.value.filename.startswith(str(tmp_path)) and ".part" not in error.value.filename
    assert read_files(tmp_path) == old_files
    assert not list(tmp_path.rglob("*.part"))


def test_only_unedited_generated_files_are_removed(tmp_path):
    write_outputs(tmp_path, {"tables/old.tex": b"1", "edited.csv": b"1"})
    (tmp_path / "edited.csv").write_bytes(b"mine")
    write_outputs(tmp_path, {"new.csv": b"2"})
    assert read_files(tmp_path) == {"edited.csv": b"mine", "new.csv": b"2"}


def test_locking_keeps_temporary_files_of_other_commands(tmp_path):
    for name in (".runs.csv.0a1b2c3d.part", ".features.h5.0a1b2c3d.part", "notes.part"):
        (tmp_path / name).touch()
    with lock_output_directory(tmp_path):
        assert {path.name for path in tmp_path.glob("*.part")} == {".features.h5.0a1b2c3d.part", "notes.part"}
