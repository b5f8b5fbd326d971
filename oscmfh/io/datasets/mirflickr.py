"""The reader for MIRFlickr-25K's raw distribution: the images that have both a label and a common tag."""

import re

import numpy as np

from oscmfh.data.labels import Labels
from oscmfh.data.synthetic import SHAPES
from oscmfh.io.distribution import DistributionFile, RawDistribution
from oscmfh.io.items import TAG_SEPARATOR, RawItems
from oscmfh.io.provenance import Provenance
from oscmfh.utils.errors import InputError

# The row count from the complete distribution: the standard subset of Jiang and Li.
STANDARD_ROW_COUNT = 20_015
# Each class has a file CLASS.txt of image ids. The files CLASS_r1.txt are a stricter annotation.
CLASSES = (
    *("animals", "baby", "bird", "car", "clouds", "dog", "female", "flower", "food", "indoor", "lake"),
    *("male", "night", "people", "plant_life", "portrait", "river", "sea", "sky", "structures", "sunset"),
    *("transport", "tree", "water"),
)


def read_mirflickr(distribution: RawDistribution) -> tuple[RawItems, Provenance]:
    """Read the rows in order of image id. A row's text is its common tags."""
    (vocabulary_file,) = distribution.require_files(["common_tags.txt"])
    vocabulary = [line.split()[0] for line in _read_lines(vocabulary_file)]
    class_files = distribution.require_files([f"{name}.txt" for name in CLASSES])
    ids_by_class = [_read_image_ids(file) for file in class_files]
    labelled_ids = sorted(set().union(*ids_by_class))
    # The directory meta/tags_raw has files of the same names, with unnormalised tags.
    tag_files = distribution.require_files([f"tags{image_id}.txt" for image_id in labelled_ids], "tags")
    is_common = set(vocabulary).__contains__
    tags_by_id = {
        image_id: tags
        for image_id, file in zip(labelled_ids, tag_files, strict=True)
        if (tags := list(dict.fromkeys(filter(is_common, _read_lines(file)))))
    }
    if not tags_by_id:
        raise distribution.make_missing_error("image with both a label and a common tag")
    indicators = [[image_id in class_ids for class_ids in ids_by_class] for image_id in tags_by_id]
    items = RawItems(
        distribution.require_images([f"im{image_id}.jpg" for image_id in tags_by_id], ["mirflickr"]),
        texts=[TAG_SEPARATOR.join(tags) for tags in tags_by_id.values()],
        ids=list(tags_by_id),
        labels=Labels(np.array(indicators, np.uint8), list(CLASSES)),
        tags=vocabulary,
    )
    description = f"{len(items):,} MIRFlickr images with a label and a tag, with features by our own recipe"
    if len(items) != STANDARD_ROW_COUNT:
        return items, Provenance(description)
    shape = SHAPES["mirflickr"]
    return items, Provenance(description, queries=shape.query_count, chunk_size=shape.chunk_size)


def _read_lines(file: DistributionFile) -> list[str]:
    # An invalid byte in a rare tag must not reject the distribution.
    lines = file.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    return [line.strip() for line in lines if line.strip()]


def _read_image_ids(file: DistributionFile) -> set[int]:
    lines = _read_lines(file)
    if not all(re.fullmatch("[0-9]+", line) for line in lines):
        raise InputError(f"{file} must contain one integer image id per line; extract the annotations again")
    return set(map(int, lines))
