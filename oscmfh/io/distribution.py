"""Lookup of the files in a dataset's raw distribution, whether or not its archives are extracted."""

import fnmatch
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from oscmfh.io.directories import walk_files
from oscmfh.utils.errors import InputError

type DistributionFile = Path | zipfile.Path
# The exceptions from reading a corrupt member of a zip archive.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
_MAX_LISTED_NAMES = 5


class RawDistribution:
    """An index by file name of everything under `directory`, including the members of zip archives.

    An extracted file takes precedence over an archive member with the same name.
    """

    def __init__(self, source: str, directory: Path, exit_stack: ExitStack) -> None:
        self._source, self._directory = source, directory
        self._files_by_name: dict[str, list[DistributionFile]] = defaultdict(list)
        self._corrupt_archives: list[str] = []
        paths = list(walk_files(directory))
        for path in paths:
            self._files_by_name[path.name].append(path)
        for path in paths:
            if path.suffix.lower() == ".zip":
                self._add_archive(path, exit_stack)

    def get_file(self, name: str, parent_name: str | None = None) -> DistributionFile | None:
        """Return the file `name`, which must be directly in a directory `parent_name` if that is given."""
        files = self._files_by_name.get(name, [])
        return next((file for file in files if parent_name in (None, _get_parent_name(file))), None)

    def has_match(self, pattern: str) -> bool:
        """Return whether any file name matches the glob `pattern`."""
        return bool(fnmatch.filter(self._files_by_name, pattern))

    def find_files(self, pattern: str, parent_name: str | None = None) -> list[DistributionFile]:
        """Return one file for each name that matches the glob `pattern`. Raise `InputError` if none does."""
        names = sorted(fnmatch.filter(self._files_by_name, pattern))
        files = [file for name in names if (file := self.get_file(name, parent_name))]
        if not files:
            raise self.make_missing_error(pattern if parent_name is None else f"{parent_name}/{pattern}")
        return files

    def require_files(self, names: list[str], parent_name: str | None = None) -> list[DistributionFile]:
        """Return the files `names`. Raise `InputError` if any is missing."""
        files = {name: self.get_file(name, parent_name) for name in names}
        if missing_names := [name for name, file in files.items() if file is None]:
            unlisted_count = len(missing_names) - _MAX_LISTED_NAMES
            suffix = f" (nor {unlisted_count:,} more)" if unlisted_count > 0 else ""
            raise self.make_missing_error(" or ".join(missing_names[:_MAX_LISTED_NAMES]) + suffix)
        return [file for file in files.values() if file]

    def require_images(self, names: list[str], preferred_parents: list[str]) -> list[DistributionFile]:
        """Return the image files `names`. Raise `InputError` if any is missing or ambiguous.

        Masks and thumbnails often have an image's name, so the directories `preferred_parents` come first.
        """
        self.require_files(names)
        images = []
        for name in names:
            files = self._files_by_name[name]
            first, *others = [file for file in files if _get_parent_name(file) in preferred_parents] or files
            for other in others:
                if _get_file_size(other) != _get_file_size(first):
                    raise InputError(
                        f"{first} and {other} differ; keep only the original images under {self._directory}"
                    )
            images.append(first)
        return images

    def make_missing_error(self, description: str) -> InputError:
        """Return an error for the missing item `description` that says where to download it."""
        message = f"{self._directory} contains no {description}; add {self._source}"
        if self._corrupt_archives:
            message += f". These archives are corrupt or truncated: {', '.join(self._corrupt_archives)}"
        return InputError(message)

    def _add_archive(self, path: Path, exit_stack: ExitStack) -> None:
        try:
            archive = exit_stack.enter_context(zipfile.ZipFile(path))
        except zipfile.BadZipFile, OSError:
            self._corrupt_archives.append(path.name)  # Reported only if a required file is missing.
            return
        for member in archive.namelist():
            self._files_by_name[member.rpartition("/")[2]].append(zipfile.Path(archive, member))


def _get_parent_name(file: DistributionFile) -> str:
    return Path(str(file)).parent.name


def _get_file_size(file: DistributionFile) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


@contextmanager
def open_distribution(source: str, directory: Path) -> Iterator[RawDistribution]:
    """Yield the distribution under `directory`. Its archives stay open until the block exits.

    `source` names the archives and their URL, for the error about a missing file.
    """
    with ExitStack() as exit_stack:
        try:
            yield RawDistribution(source, directory, exit_stack)
        except _ARCHIVE_ERRORS as error:
            raise InputError(f"an archive in {directory} is corrupt ({error}); download it again") from error
