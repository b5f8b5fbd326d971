"""The codebook of a frozen database: it is fitted to the stored codes, and never changes them."""

import numpy as np
from scipy import sparse

from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.online.mesh.codebook import Codebook, FrozenCodes
from oscmfh.methods.online.mesh.fitted_model import FittedModel
from oscmfh.methods.online.mesh.label_set_distribution import LabelSetDistribution, sample_groups
from oscmfh.methods.online.mesh.neighbor_codebook import select_codebook_class
from oscmfh.methods.online.mesh.row_hashing import find_unique_sets
from oscmfh.methods.online.mesh.sample_records import SampleRecords
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.retrieval.codes import unpack_bits


def fit_codebook(
    model: FittedModel, records: SampleRecords, stored_codes: np.ndarray, bits: int, seed: int
) -> Codebook:
    """Fit a codebook to `records`, whose first rows have the packed `stored_codes` and whose others are new.

    The support consists of (label set, code) pairs of the stored rows, so a label set can occur with several
    codes. Only the label sets that no stored row has get free codes.
    """
    codes = stored_codes[records.is_in_statistics[: len(stored_codes)]]
    codebook_class = select_codebook_class(model.distribution)
    if not len(codes):
        return codebook_class(model.distribution, bits, seed)
    labels = model.estimate_labels(records)[0]
    set_ids = find_unique_sets(labels)[1]
    is_included = ~np.isin(set_ids, set_ids[: len(codes)])
    is_included[: len(codes)] = True
    labels = labels[is_included]
    padded_codes = sparse.csr_array(pad_with_zeros(codes, labels.shape[0], codes.shape[1]))
    indices, weights = sample_groups(
        labels, find_unique_sets(sparse.hstack([labels, padded_codes], "csr"))[1]
    )
    # A new row starts from the first code of its label set, which should be the most frequent one.
    order = np.argsort(-weights, kind="stable")
    indices, weights = indices[order], weights[order]
    frozen_indices = np.flatnonzero(indices < len(codes))
    frozen = FrozenCodes(frozen_indices, compute_signs(unpack_bits(codes[indices[frozen_indices]], bits)))
    return codebook_class(LabelSetDistribution(labels[indices].sorted_indices(), weights), bits, seed, frozen)
