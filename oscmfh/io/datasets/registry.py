"""The registry of the paper's four datasets: their local paths and their sources."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

from oscmfh.data.synthetic import SHAPES, DatasetShape
from oscmfh.io.datasets.download import RemoteFile, download_file
from oscmfh.utils.errors import InputError, make_unknown_name_error
from oscmfh.utils.progress import ProgressCallback

_logger = logging.getLogger(__name__)


class DatasetNotFoundError(InputError):
    """A registered dataset is not on disk and cannot be downloaded."""


@dataclass(frozen=True)
class DatasetEntry:
    """A registered dataset.

    Attributes:
        name: The name in configs, and of its subdirectory in the data directory.
        title: The name in tables and messages.
        file_names: The accepted file names. A download or `data prepare` creates the first.
        remote: The published feature file, if there is one.
        distribution_source: The archives that `data prepare` needs, and their URL.
    """

    name: str
    title: str
    file_names: tuple[str, ...]
    remote: RemoteFile | None = None
    distribution_source: str = ""

    @property
    def path(self) -> Path:
        """The dataset's existing file, or else its default path."""
        paths = [get_data_directory() / self.name / file_name for file_name in self.file_names]
        return next((path for path in paths if path.exists()), paths[0])

    @property
    def prepared_path(self) -> Path:
        """The default output of `data prepare`, which never has the name of a published file."""
        return self.path.with_name(f"{self.name}-prepared.h5") if self.remote else self.path

    def make_not_found_error(self) -> DatasetNotFoundError:
        """Return an error that explains how to obtain the dataset."""
        if self.remote is None:
            hint = f"Download {self.distribution_source}. Then run `oscmfh data prepare {self.name} DIR`"
        else:
            hint = f"Run `oscmfh data fetch {self.name}`"
        return DatasetNotFoundError(f"{self.title} is not at {self.path}. {hint}")

    def fetch(self, progress: ProgressCallback | None = None) -> Path:
        """Return the dataset's path, after downloading the file if it does not exist."""
        path = self.path
        if path.exists():
            return path
        if self.remote is None:
            raise self.make_not_found_error()
        _logger.info("Downloading %s to %s", self.title, path)
        try:
            download_file(self.remote, path, progress)
        except (InputError, OSError) as error:
            raise DatasetNotFoundError(
                f"{self.title} is not on disk, and the download failed ({error}). "
                f"Save {self.remote.url} as {path}, or set OSCMFH_DATA to a directory that contains "
                f"{self.name}/{path.name}"
            ) from error
        return path


DATASET_REGISTRY = {
    entry.name: entry
    for entry in (
        DatasetEntry(
            "wiki",
            "Wiki",
            ("wikiData.mat",),
            RemoteFile(
                "https://raw.githubusercontent.com/llcing/Cross-modal-hashing-SRLCH/"
                "93a0b7b97b7fddcc045b4293307e0b577e19968f/dataset/wikiData.mat",
                "915bad0fd08b6cdd6cb5ebd6c831787d70885b4c340f8c796e54752f03d9332c",
            ),
        ),
        DatasetEntry(
            "mirflickr",
            "MIRFlickr",
            ("mirflickr25k.mat",),
            RemoteFile(
                "https://raw.githubusercontent.com/liligithub5/OSCMFH/"
                "ecc6bbeca323dfe20df75980a76ef0f39ceb6838/mirflickr25k.mat",
                "d6f0d522f7b48bee9ed2e7cee3937dc747698349",
                "git-blob",
                mirrors=(
                    "https://raw.githubusercontent.com/kaihang-jiang/ROH/"
                    "beae7c4b9c535df2f3521dd973e13a9567790de7/datasets/mirflickr25k.mat",
                    "https://raw.githubusercontent.com/liligithub5/OHPKL/HEAD/mirflickr25k.mat",
                    "https://raw.githubusercontent.com/liligithub5/ROHLSE/HEAD/mirflickr25k.mat",
                ),
            ),
            distribution_source="mirflickr25k.zip and mirflickr25k_annotations_v080.zip from "
            "https://press.liacs.nl/mirflickr/mirflickr25k.v3b/",
        ),
        DatasetEntry(
            "nuswide",
            "NUS-WIDE",
            ("nuswide.h5", "nuswide.mat", "nuswide.npz"),
            distribution_source="NUS_WID_Low_Level_Features.rar (extract it), NUS_WID_Tags.zip and "
            "Groundtruth.zip from "
            "https://lms.comp.nus.edu.sg/wp-content/uploads/2019/research/nuswide/ "
            "or its mirror https://opendatalab.com/OpenDataLab/NUS-WIDE",
        ),
        DatasetEntry(
            "mscoco",
            "MSCOCO",
            ("mscoco.h5", "mscoco.mat", "mscoco.npz"),
            distribution_source="train2017.zip, val2017.zip and annotations_trainval2017.zip "
            "(or those of 2014) from https://cocodataset.org/#download",
        ),
    )
}
# Each generated dataset's key in `SHAPES`.
SYNTHETIC_DATASETS = {"demo": "demo"} | {f"generated-{name}": name for name in DATASET_REGISTRY}


def list_dataset_names() -> list[str]:
    """Return every name that `load_dataset` accepts."""
    return [*DATASET_REGISTRY, *SYNTHETIC_DATASETS]


def get_dataset_entry(name: str) -> DatasetEntry:
    """Return the registered dataset `name`, ignoring case."""
    if name.lower() not in DATASET_REGISTRY:
        raise make_unknown_name_error("dataset", name, DATASET_REGISTRY)
    return DATASET_REGISTRY[name.lower()]


def get_pending_download_shape(name: str) -> DatasetShape | None:
    """Return the shape of the dataset `name` if `load_dataset(name)` would download it, or else None."""
    entry = DATASET_REGISTRY.get(name.lower())
    return SHAPES[entry.name] if entry and entry.remote and not entry.path.exists() else None


def get_data_directory() -> Path:
    """Return the directory of the registered datasets: $OSCMFH_DATA, or else the user's cache directory."""
    directory = os.environ.get("OSCMFH_DATA")
    return Path(directory).expanduser() if directory else user_cache_path("oscmfh")
