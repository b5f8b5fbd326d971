"""The reader for MSCOCO's raw distribution: a sample of labelled images, as in the paper, with captions."""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from oscmfh.data.labels import Labels
from oscmfh.data.synthetic import SHAPES
from oscmfh.io.distribution import DistributionFile, RawDistribution
from oscmfh.io.items import RawItems
from oscmfh.io.provenance import Provenance
from oscmfh.utils.errors import InputError

# The number of train and val images that have a label. It is the same in 2014 and 2017.
LABELLED_IMAGE_COUNT = 122_218
_YEARS = ("2017", "2014")
_SPLITS = ("train", "val")
# Other fields are discarded during parsing, because the segmentation polygons take gigabytes.
_RETAINED_FIELDS = {"images", "annotations", "categories", "id", "file_name", "image_id", "category_id"}
_RETAINED_FIELDS |= {"caption", "name"}


class _AnnotationFile:
    """A parsed COCO JSON file."""

    def __init__(self, file: DistributionFile) -> None:
        self._file = file
        try:
            self._content = json.loads(file.read_bytes(), object_hook=_filter_fields)
        except ValueError as error:
            raise InputError(f"{file} is not valid JSON ({error}); extract or download it again") from None

    def get_field_pairs(self, section: str, key_field: str, value_field: str) -> list[tuple[Any, Any]]:
        """Return two fields of every entry in `section`."""
        try:
            return [(entry[key_field], entry[value_field]) for entry in self._content[section]]
        except KeyError, TypeError:
            raise InputError(
                f"{self._file} has no {section} with {key_field} and {value_field}; use the original file"
            ) from None


def read_mscoco(distribution: RawDistribution) -> tuple[RawItems, Provenance]:
    """Sample the paper's 25,762 rows from the labelled train and val images, or take all if there are fewer.

    Image ids are sampled with a fixed seed, so the 2014 and 2017 distributions give the same rows. A row's
    text is all the captions of its image. `Provenance.follows` is set if the distribution is complete.
    """
    year = _detect_year(distribution)
    file_names: dict[int, str] = {}
    class_names: dict[int, str] = {}
    categories_by_image: dict[int, set[int]] = defaultdict(set)
    captions_by_image: dict[int, list[str]] = defaultdict(list)
    for file in distribution.require_files([f"instances_{split}{year}.json" for split in _SPLITS]):
        instances = _AnnotationFile(file)
        file_names |= instances.get_field_pairs("images", "id", "file_name")
        class_names |= instances.get_field_pairs("categories", "id", "name")
        for image_id, category in instances.get_field_pairs("annotations", "image_id", "category_id"):
            categories_by_image[image_id].add(category)
    for file in distribution.require_files([f"captions_{split}{year}.json" for split in _SPLITS]):
        for image_id, caption in _AnnotationFile(file).get_field_pairs("annotations", "image_id", "caption"):
            captions_by_image[image_id].append(caption.strip())

    shape = SHAPES["mscoco"]
    sample_size = shape.train_count + shape.query_count
    labelled_ids = sorted(categories_by_image.keys() & file_names.keys())
    if not labelled_ids:
        raise distribution.make_missing_error("image with a label")
    ids = np.sort(np.random.default_rng(0).permutation(labelled_ids)[:sample_size]).tolist()
    categories = sorted(class_names)
    indicators = [[category in categories_by_image[image_id] for category in categories] for image_id in ids]
    image_names = [file_names[image_id] for image_id in ids]
    items = RawItems(
        distribution.require_images(image_names, [split + year for split in _SPLITS]),
        texts=[" ".join(captions_by_image[image_id]) for image_id in ids],
        ids=ids,
        labels=Labels(np.array(indicators, np.uint8), [class_names[category] for category in categories]),
    )
    return items, Provenance(
        f"{len(ids):,} of {len(labelled_ids):,} labelled MSCOCO images, with features by our own recipe",
        follows="mscoco" if len(labelled_ids) == LABELLED_IMAGE_COUNT else None,
        queries=max(1, round(len(ids) * shape.query_count / sample_size)),
        chunk_size=shape.chunk_size if len(ids) == sample_size else None,
    )


def _detect_year(distribution: RawDistribution) -> str:
    """Return the year of the annotations. If both years' are present, return the year of the images."""
    years = [year for year in _YEARS if distribution.get_file(f"instances_train{year}.json")]
    if not years:
        raise distribution.make_missing_error("instances_train2017.json or instances_train2014.json")
    if len(years) > 1 and distribution.has_match("COCO_train2014_*.jpg"):
        return "2014"
    return years[0]


def _filter_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in fields.keys() & _RETAINED_FIELDS}
