"""Batched feature extraction from image files and texts, common to all pretrained networks."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oscmfh.data.features import Modality, iter_row_blocks
from oscmfh.encoders.hub import ModelFiles
from oscmfh.encoders.images import ImageFile, UnreadableImageError, UnreadableImagesError, load_image
from oscmfh.utils.errors import InputError
from oscmfh.utils.memory import check_available_memory
from oscmfh.utils.progress import ProgressCallback

if TYPE_CHECKING:
    from PIL.Image import Image

# Indices into the input list, and one row of float32 features for each.
type FeatureBatch = tuple[list[int], np.ndarray]
# A network's input tensors, by argument name.
type ModelInputs = dict[str, Any]

_MAX_DECODER_THREADS = 16
# A JPEG is decoded at no less than this multiple of the network's input size. The cosine similarity of the
# features to those of a full-size decoding then stays above 0.999.
_DECODING_MARGIN = 5


class Network:
    """A loaded model. A subclass implements the methods for its `modalities`."""

    modalities: tuple[Modality, ...]

    def __init__(self, device: str, precision: str) -> None:
        self.device, self.precision = device, precision
        # A small batch fits in the CPU cache; a GPU needs a large one for full utilisation.
        self.image_batch_size = 8 if device == "cpu" else 64

    def preprocess_image(self, image: Image) -> ModelInputs:
        """Apply the model's preprocessing to one image. It must be thread-safe."""
        raise NotImplementedError

    def compute_image_features(self, images: list[ModelInputs]) -> np.ndarray:
        """Return one row of float32 features per preprocessed image."""
        raise NotImplementedError

    def compute_text_features(self, texts: list[str]) -> np.ndarray:
        """Return one row of float32 features per text."""
        raise NotImplementedError


class Encoder:
    """A pretrained model that computes features of images, texts or both. `open_encoder` creates one.

    Attributes:
        name: The hub name, or the absolute path of the model's directory.
        modalities: The modalities that it accepts. A joint model maps both to unit vectors in one space.
        precision: The dtype of its computations, "float32" or "bfloat16".
    """

    def __init__(self, files: ModelFiles, network: Network) -> None:
        self._files, self._network = files, network
        self.name, self.modalities, self.precision = files.name, network.modalities, network.precision
        self._feature_counts: dict[Modality, int] = {}

    @property
    def fingerprint(self) -> str:
        """A digest of the model's weights, configuration and tokenizer."""
        return self._files.fingerprint

    def check_modality(self, modality: Modality) -> None:
        """Raise `InputError` if the model does not accept `modality`."""
        if modality not in self.modalities:
            raise InputError(
                f"the model {self.name} accepts only {self.modalities[0]}s; use one that accepts {modality}s"
            )

    def get_feature_count(self, modality: Modality) -> int:
        """Return the number of features of an input of `modality`."""
        self.check_modality(modality)
        if modality not in self._feature_counts:
            if modality == "image":
                self._validate_features(self._network.compute_image_features([self._blank_image]), modality)
            else:
                self._validate_features(self._network.compute_text_features(["a"]), modality)
        return self._feature_counts[modality]

    def encode_photos(
        self, photos: Iterable[ImageFile | str], progress: ProgressCallback | None = None
    ) -> np.ndarray:
        """Return one row of features per image file, or raise an `InputError` that lists the unreadable ones.

        Args:
            photos: A list, array or pandas Series of paths, each a string, a `Path` or a `zipfile.Path`.
            progress: Called with (completed, total) after each batch.
        """
        values = _as_list(photos, "photo", (str, Path, zipfile.Path))
        files = [Path(value) if isinstance(value, str) else value for value in values]
        return self._collect_batches(self.iter_image_batches(files), len(files), "image", progress)

    def encode_texts(self, texts: Iterable[str], progress: ProgressCallback | None = None) -> np.ndarray:
        """Return one row of features per text. Texts are truncated to the model's maximum length.

        Args:
            texts: A list, array or pandas Series of strings.
            progress: Called with (completed, total) after each batch.
        """
        values = _as_list(texts, "text", (str,))
        return self._collect_batches(self.iter_text_batches(values), len(values), "text", progress)

    def iter_image_batches(self, image_files: Sequence[ImageFile]) -> Iterator[FeatureBatch]:
        """Yield the features of the readable files, then raise `UnreadableImagesError` for any others."""
        self.check_modality("image")
        errors = {}
        for futures in self._prefetch_images(image_files):
            images = {}
            for index, future in futures.items():
                try:
                    images[index] = future.result()
                except UnreadableImageError as error:
                    errors[index] = str(error)
            if images:
                features = self._network.compute_image_features(list(images.values()))
                yield list(images), self._validate_features(features, "image")
        if errors:
            raise UnreadableImagesError(errors)

    def iter_text_batches(self, texts: Sequence[str]) -> Iterator[FeatureBatch]:
        """Yield the features of `texts`, batched by length to minimise padding."""
        self.check_modality("text")
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        for block in iter_row_blocks(len(order), 4 * self._network.image_batch_size):
            features = self._network.compute_text_features([texts[index] for index in order[block]])
            yield order[block], self._validate_features(features, "text")

    def _prefetch_images(self, image_files: Sequence[ImageFile]) -> Iterator[dict[int, Future[ModelInputs]]]:
        """Yield each batch's futures after submitting the next batch, so that decoding overlaps inference."""
        shape = self._blank_image["pixel_values"].shape
        # A network whose input is a list of patches gets the image at full size.
        min_side = _DECODING_MARGIN * max(shape[2:]) if len(shape) == 4 else None

        def load_inputs(image_file: ImageFile) -> ModelInputs:
            return self._network.preprocess_image(load_image(image_file, min_side))

        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_DECODER_THREADS)) as pool:
            pending: dict[int, Future[ModelInputs]] = {}
            for block in iter_row_blocks(len(image_files), self._network.image_batch_size):
                indices = range(block.start, block.stop)
                submitted = {index: pool.submit(load_inputs, image_files[index]) for index in indices}
                yield pending
                pending = submitted
            yield pending

    @cached_property
    def _blank_image(self) -> ModelInputs:
        from PIL import Image

        return self._network.preprocess_image(Image.new("RGB", (256, 256), "grey"))

    def _validate_features(self, features: np.ndarray, modality: Modality) -> np.ndarray:
        if not np.isfinite(features).all():
            raise InputError(f"the model {self.name} returned non-finite features in {self.precision}")
        self._feature_counts[modality] = features.shape[1]
        return features

    def _collect_batches(
        self,
        batches: Iterator[FeatureBatch],
        row_count: int,
        modality: Modality,
        progress: ProgressCallback | None,
    ) -> np.ndarray:
        rows, completed_count = None, 0
        for indices, features in batches:
            if rows is None:
                description = f"the feature matrix of {row_count:,} {modality}s"
                check_available_memory(row_count * features[0].nbytes, description)
                rows = np.empty((row_count, features.shape[1]), np.float32)
            rows[indices] = features
            completed_count += len(indices)
            if progress:
                progress(completed_count, row_count)
        return np.empty((0, self.get_feature_count(modality)), np.float32) if rows is None else rows


def _as_list[Item](values: Iterable[Item], item_name: str, types: tuple[type, ...]) -> list[Item]:
    """Return `values` in positional order, ignoring a Series' index, and reject a single string."""
    if isinstance(values, types):
        raise InputError(f"{item_name}s must be a list; put a single {item_name} in square brackets")
    items = list(values)
    for index, item in enumerate(items):
        if not isinstance(item, types):
            raise InputError(f"{item_name} {index} is {item!r}; expected a string")
    return items
