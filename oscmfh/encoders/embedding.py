"""Embedding images and texts as a dataset file: encode the uncached inputs, then write all rows in order."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from oscmfh.data.dataset import split_query_rows
from oscmfh.data.features import Modality, iter_row_blocks
from oscmfh.encoders.bag_of_words import (
    DEFAULT_VOCABULARY_SIZE,
    BagOfWords,
    is_bag_of_words,
    parse_vocabulary_size,
)
from oscmfh.encoders.cache import EmbeddingCache, compute_image_keys, compute_text_keys, open_embedding_cache
from oscmfh.encoders.constants import DEFAULT_MODEL
from oscmfh.encoders.encoder import Encoder, FeatureBatch
from oscmfh.encoders.images import UnreadableImagesError
from oscmfh.encoders.opening import open_encoder
from oscmfh.io.items import TAG_SEPARATOR, RawItems
from oscmfh.io.provenance import Provenance
from oscmfh.io.writing import create_dataset_file
from oscmfh.utils.errors import InputError
from oscmfh.utils.progress import ProgressCallback

if TYPE_CHECKING:
    import h5py

_BLOCK_ROWS = 1024

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncoderPair:
    """A dataset's encoders. For a bag of words, `text` is None and `vocabulary_size` is optional."""

    image: Encoder
    text: Encoder | None
    vocabulary_size: int | None = None


def open_encoder_pair(
    image_model: str | None = None, text_model: str | None = None, precision: str = "auto"
) -> EncoderPair:
    """Load the image encoder and the text encoder. A joint model is loaded only once.

    A model that is None defaults to the other if that is a joint model, and otherwise to `DEFAULT_MODEL`.

    Args:
        image_model: A hub name or a directory.
        text_model: A hub name, a directory, or `bow` or `bow:N` for a bag of words.
        precision: As for `open_encoder`.
    """
    if image_model and is_bag_of_words(image_model):
        raise InputError(f"{image_model} accepts only texts; use it as the text model")

    @cache
    def load_model(model: str) -> Encoder:
        return open_encoder(model, precision)

    def select_encoder(modality: Modality, model: str | None, other_model: str | None) -> Encoder:
        if model is None and other_model and modality in load_model(other_model).modalities:
            return load_model(other_model)
        encoder = load_model(model or DEFAULT_MODEL)
        encoder.check_modality(modality)
        return encoder

    if text_model and is_bag_of_words(text_model):
        vocabulary_size = parse_vocabulary_size(text_model)
        return EncoderPair(select_encoder("image", image_model, None), None, vocabulary_size)
    return EncoderPair(
        select_encoder("image", image_model, text_model), select_encoder("text", text_model, image_model)
    )


def embed_items(
    items: RawItems,
    encoders: EncoderPair,
    output_path: Path,
    provenance: Provenance,
    *,
    skip_unreadable: bool = False,
    image_progress: ProgressCallback | None = None,
    text_progress: ProgressCallback | None = None,
) -> tuple[int, Provenance]:
    """Write the features of `items` to `output_path`, and return its row count and final provenance.

    Args:
        items: The rows, from `read_item_table` or a raw distribution.
        encoders: The result of `open_encoder_pair`.
        output_path: The HDF5 file. It is created atomically; until then, features are cached beside it.
        provenance: The description of the rows, to which the encoders are added.
        skip_unreadable: Whether to omit the rows of unreadable images. Otherwise `UnreadableImagesError`
            lists them all, after the other images have been encoded.
        image_progress: Called with (completed, total) after each batch of images.
        text_progress: The same for texts.
    """
    with open_embedding_cache(output_path) as feature_cache:
        image_keys = compute_image_keys(encoders.image, items.photos)
        if errors := _encode_images(feature_cache, encoders.image, items, image_keys, image_progress):
            readable = [index for index in range(len(items)) if index not in errors]
            if not (skip_unreadable and readable):
                hint = "Fix or remove them and run the same command; the others will not be encoded again"
                raise UnreadableImagesError(errors, hint)
            _logger.warning("%s", UnreadableImagesError(errors, "Their rows are skipped"))
            items, image_keys = items.take(readable), [image_keys[index] for index in readable]
            description = f"{provenance.description}, less {len(errors):,} with an unreadable photo"
            provenance = replace(provenance, description=description, follows=None)
        models = {"image": _get_model_metadata(encoders.image)}
        if encoders.text is None:
            bag = _build_bag_of_words(items, encoders.vocabulary_size, provenance.queries)
            models["text"] = {"name": f"a bag of {len(bag.vocabulary):,} words"}
        else:
            text_keys = compute_text_keys(encoders.text, items.texts)
            _encode_uncached(
                feature_cache, text_keys, items.texts, encoders.text.iter_text_batches, text_progress
            )
            models["text"] = _get_model_metadata(encoders.text)
        provenance = replace(
            provenance,
            description=f"{provenance.description}: {_describe_models(models)}",
            models=models,
            repeats_photos=len(set(image_keys)) < len(image_keys),
        )
        with create_dataset_file(output_path, provenance) as file:
            _write_features(file, "image", image_keys, feature_cache.read_features)
            if encoders.text is None:
                _write_features(file, "text", items.texts, bag.encode_texts, compression="gzip")
                file["vocabulary"] = bag.vocabulary
            else:
                _write_features(file, "text", text_keys, feature_cache.read_features)
            _write_ids_and_labels(file, items)
    return len(items), provenance


def _encode_images(
    feature_cache: EmbeddingCache,
    encoder: Encoder,
    items: RawItems,
    keys: list[bytes],
    progress: ProgressCallback | None,
) -> dict[int, str]:
    """Encode the uncached images, and return an error message for each row whose image is unreadable."""
    uncached_keys = [key for key in dict.fromkeys(keys) if key not in feature_cache]
    if cached_count := len(set(keys)) - len(uncached_keys):
        _logger.info("Resuming an earlier run, which finished %s of the photos", f"{cached_count:,}")
    try:
        _encode_uncached(feature_cache, keys, items.photos, encoder.iter_image_batches, progress)
    except UnreadableImagesError as error:
        reasons = {uncached_keys[index]: reason for index, reason in error.reasons.items()}
        return {row: f"row {row + 1}: {reasons[key]}" for row, key in enumerate(keys) if key in reasons}
    return {}


def _encode_uncached[Input](
    feature_cache: EmbeddingCache,
    keys: list[bytes],
    inputs: Sequence[Input],
    iter_batches: Callable[[list[Input]], Iterator[FeatureBatch]],
    progress: ProgressCallback | None,
) -> None:
    """Encode and cache each distinct input that is not cached, in order of first occurrence."""
    uncached = {key: value for key, value in zip(keys, inputs, strict=True) if key not in feature_cache}
    uncached_keys, completed_count = list(uncached), 0
    for indices, features in iter_batches(list(uncached.values())):
        feature_cache.write_features([uncached_keys[index] for index in indices], features)
        completed_count += len(indices)
        if progress:
            progress(completed_count, len(uncached))


def _build_bag_of_words(items: RawItems, vocabulary_size: int | None, query_count: int | None) -> BagOfWords:
    """Use the distribution's tag vocabulary if it has one, and otherwise fit one on the training rows."""
    if items.tags is not None:
        return BagOfWords(items.tags[:vocabulary_size], lambda text: text.split(TAG_SEPARATOR))
    texts = items.texts
    if query_count and query_count < len(texts):
        _, train_indices = split_query_rows(len(texts), query_count)
        texts = [texts[index] for index in train_indices]
    return BagOfWords.fit(texts, vocabulary_size or DEFAULT_VOCABULARY_SIZE)


def _get_model_metadata(encoder: Encoder) -> dict[str, str]:
    # Dataset files are shared, so they store only the last component of a local path.
    name = Path(encoder.name).name if Path(encoder.name).is_absolute() else encoder.name
    return {"name": name, "fingerprint": encoder.fingerprint, "precision": encoder.precision}


def _describe_models(models: dict[str, dict[str, str]]) -> str:
    if models["image"] == models["text"]:
        return f"images and texts by {models['image']['name']}"
    return f"images by {models['image']['name']}, texts by {models['text']['name']}"


def _write_features[Input](
    file: h5py.File,
    name: str,
    inputs: list[Input],
    get_features: Callable[[list[Input]], np.ndarray],
    compression: str | None = None,
) -> None:
    first_row = get_features(inputs[:1])[0]
    array = file.create_dataset(name, (len(inputs), len(first_row)), first_row.dtype, compression=compression)
    for block in iter_row_blocks(len(inputs), _BLOCK_ROWS):
        array[block] = get_features(inputs[block])


def _write_ids_and_labels(file: h5py.File, items: RawItems) -> None:
    has_integer_ids = all(isinstance(item_id, int) for item_id in items.ids)
    file["ids"] = np.array(items.ids, np.int64) if has_integer_ids else list(map(str, items.ids))
    if items.labels is not None:
        file["labels"] = items.labels.matrix
        if items.labels.names:
            file["class_names"] = list(map(str, items.labels.names))
