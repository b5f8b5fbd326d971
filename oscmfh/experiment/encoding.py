"""The query and database codes of a run after a round."""

import numpy as np

from oscmfh.data.features import MODALITIES, Modality, select_rows
from oscmfh.data.stream import DataStream
from oscmfh.experiment.config.sections import DatabaseMode
from oscmfh.methods.base import Method
from oscmfh.retrieval.evaluation import DIRECTIONS


def get_modalities(direction: str, database: DatabaseMode) -> tuple[Modality, Modality]:
    """Return the modality of the queries and that of the database in `direction`."""
    query_modality, target_modality = DIRECTIONS[direction]
    return query_modality, query_modality if database == "same-modality" else target_modality


def encode_queries(method: Method, stream: DataStream, modality: Modality) -> np.ndarray:
    codes = method.encode(getattr(stream.queries, modality), modality)
    return _copy_codes(codes, len(stream.queries), method.bits, "query")


def encode_database(
    method: Method, stream: DataStream, modality: Modality, database: DatabaseMode, round_: int, start: int
) -> np.ndarray:
    """Return the current codes of the database after `round_`, from index `start` in order of arrival.

    The code of a row that lacks `modality` is a placeholder, which scoring ignores.
    """
    if stream.dataset.database:
        return _encode_rows(method, stream, modality, np.arange(stream.get_database_size(round_)))
    indices = stream.get_indices_until(round_)
    if database != "learned":
        return _encode_rows(method, stream, modality, indices[start:])
    masks = stream.get_database_masks(round_)
    is_learned = masks[0] & masks[1] | method.accepts_incomplete_rows
    learned = _copy_codes(method.database_codes(modality), int(is_learned.sum()), method.bits)
    if is_learned.all():
        return learned[start:].copy() if start else learned
    codes = np.zeros((len(indices), learned.shape[1]), np.uint8)
    codes[is_learned] = learned
    unlearned = start + np.flatnonzero((masks[MODALITIES.index(modality)] & ~is_learned)[start:])
    if len(unlearned):
        codes[unlearned] = _encode_rows(method, stream, modality, indices[unlearned])
    return codes[start:].copy()


def _encode_rows(method: Method, stream: DataStream, modality: Modality, indices: np.ndarray) -> np.ndarray:
    features = getattr(stream.database, modality)
    if len(indices) < len(stream.database) / 2:
        codes = method.encode_items(select_rows(features, indices), modality)
        return _copy_codes(codes, len(indices), method.bits)
    codes = method.encode_items(features, modality)  # Encoding every row avoids a copy of the features.
    return _copy_codes(codes, len(stream.database), method.bits).take(indices, axis=0)


def _copy_codes(codes: np.ndarray, row_count: int, bits: int, split: str = "database") -> np.ndarray:
    """Copy `codes`, which the method may modify later, and check their dtype and shape."""
    codes, shape = np.array(codes), (row_count, (bits + 7) // 8)
    if codes.dtype != np.uint8 or codes.shape != shape:
        raise ValueError(
            f"the {split} codes are {codes.dtype} of shape {codes.shape}, "
            f"and should be packed uint8 of shape {shape}"
        )
    return codes
