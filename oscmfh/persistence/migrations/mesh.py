"""Migration of MESH's state from formats 1 and 2.

A format 1 model that had fitted its feature map retains that map, its anchors and its codebook. One that was
still buffering raw rows is retrained on them with the current feature map, and the rows are discarded.
"""

from typing import Any

import numpy as np
from scipy import linalg, sparse

from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.linalg import add_ridge
from oscmfh.persistence.migrations.parts import migrate_label_sets
from oscmfh.persistence.stored import Migration, Stored

# The value that format 1 added to the diagonal of the anchors' kernel matrix.
_JITTER = 1e-6


def _migrate_mesh(old: Stored) -> Stored:
    parameters = old.state["parameters"] | {"trust_labels": True}
    del parameters["anchors"]
    sets = migrate_label_sets(old.attributes["_sets"]).state
    class_count = len(old.state["classes"].attributes["names"])
    labels = sparse.csr_array(pad_with_zeros(sets["sets"], len(sets["sets"]), class_count))[
        sets["set_of_row"]
    ]
    training_state, cache = None, {}
    if old_sums := old.attributes["_sums"]:
        factors = [_factorize_kernel(sums.attributes["feature_map"]) for sums in old_sums]
        sums = [
            _convert_statistics(modality, factor, labels)
            for modality, factor in zip(old_sums, factors, strict=True)
        ]
        training_state = Stored(
            "mesh_knowledge", 1, {"sums": sums, "ledger": _create_sample_records(labels), "scorer": None}
        )
        if old.cache.get("hash_functions"):
            cache = _convert_cache(old, sums, factors)
    elif buffered_rows := old.attributes["_waiting"]:
        training_state = _retrain_on_buffer(buffered_rows, labels, parameters["seed"])
    return Stored("mesh", 1, old.state | {"parameters": parameters, "knowledge": training_state}, cache)


def _retrain_on_buffer(rows: list[Any], labels: sparse.csr_array, seed: int) -> Any:
    """Train on the buffered `rows`. This requires MESH's feature map, so it returns a live object."""
    from oscmfh.methods.online.mesh.features import RandomFeatures
    from oscmfh.methods.online.mesh.training_state import TrainingState

    empty = TrainingState.create_empty([RandomFeatures(modality.shape[1], seed) for modality in rows])
    return empty.add_samples(rows, np.ones((labels.shape[0], 2), bool), labels, trust_labels=True)


def _factorize_kernel(feature_map: Stored) -> np.ndarray | None:
    """Return the upper Cholesky factor of the anchors' kernel matrix, or None if the map has no kernel."""
    kernel = feature_map.attributes["kernel"]
    if kernel is None:
        return None
    anchors = kernel.attributes["anchors"].attributes
    lengths, cross = anchors["squared_lengths"], anchors["_cross_weights"]
    distances = np.maximum(lengths[:, None] + lengths - cross.T @ cross / 2, 0)
    matrix = np.exp(-distances / (2 * kernel.attributes["sigma"] ** 2))
    return np.asarray(linalg.cholesky(add_ridge(matrix, _JITTER)))


def _convert_statistics(old: Stored, factor: np.ndarray | None, labels: sparse.csr_array) -> Stored:
    """Whiten the statistics by the kernel matrix, which format 1 used as the regulariser instead."""
    old_map, total, gram = (old.attributes[name] for name in ("feature_map", "total", "gram"))
    by_class = pad_with_zeros(old.attributes["by_class"], len(total), labels.shape[1]).T.copy()
    whitener = np.zeros((0, 0))
    if factor is not None:
        whitener = linalg.solve_triangular(factor, np.eye(len(total)))
        gram = whitener.T @ (np.tril(gram) + np.tril(gram, -1).T) @ whitener
        total, by_class = total @ whitener, by_class @ whitener
    feature_map = {"width": len(total), "kernel": old_map.attributes["kernel"], "whitener": whitener}
    state = {
        "feature_map": Stored("mesh_anchored_features", 1, feature_map),
        "count": labels.shape[0],
        "total": total,
        "gram": gram[np.tri(len(total), dtype=bool)],
        "by_class": by_class,
    }
    return Stored("mesh_sums", 1, state)


def _create_sample_records(labels: sparse.csr_array) -> Stored:
    """Create per-sample records. Format 1 accumulated unlabelled rows too, and had no scores or hashes."""
    row_count, class_count = labels.shape

    def serialize_matrix(matrix: sparse.csr_array) -> dict[str, Any]:
        counts = np.diff(matrix.indptr)
        return {"classes": class_count, "counts": counts, "columns": matrix.indices, "values": matrix.data}

    state = {
        "labels": serialize_matrix(labels),
        "scores": serialize_matrix(sparse.csr_array(labels.shape, dtype=np.int8)),
        "fingerprints": np.zeros(row_count, np.uint32),
        "is_summed": np.ones(row_count, bool),
    }
    return Stored("mesh_ledger", 1, state)


def _convert_cache(old: Stored, sums: list[Stored], factors: list[np.ndarray | None]) -> dict[str, Any]:
    """Convert the fitted model, so that previously returned codes stay valid until the next round."""
    old_codebook = old.attributes["_codebook"].attributes
    old_distribution = old_codebook["census"].attributes
    sets = old_distribution["sets"]
    distribution = Stored(
        "mesh_census", 1, {"sets": sparse.csr_array(sets), "weights": old_distribution["weights"]}
    )
    blocks = [_convert_block(block.attributes, old_codebook) for block in old_codebook["blocks"]]
    codebook = Stored(
        "mesh_codebook", 1, {"census": distribution, "bits": old_codebook["bits"], "blocks": blocks}
    )
    predictors = []
    for function, modality, factor in zip(old.cache["hash_functions"], sums, factors, strict=True):
        state = _convert_predictor(function.attributes["predictor"].attributes, sets, factor)
        state |= {"feature_map": modality.state["feature_map"], "census": distribution}
        predictors.append(Stored("mesh_predictor", 1, state))
    fitted_model = {
        "classes": old_distribution["classes"],
        "label_model": None,
        "census": distribution,
        "predictors": predictors,
    }
    ranker = Stored("mesh_ranker", 1, {"codebook": codebook, "sweeps": 8})
    return {
        "solution": Stored("mesh_solution", 1, fitted_model),
        "codebook": codebook,
        "database_codes": None,
        "hash_functions": [
            Stored("mesh_query_coder", 1, {"predictor": predictor, "ranker": ranker})
            for predictor in predictors
        ],
    }


def _convert_block(old: dict[str, Any], codebook: dict[str, Any]) -> Stored:
    """Fold the standardisation of the gains, a separate step in format 1, into the block's weights."""
    queries = old["queries"] / codebook["_spreads"][:, None]
    offset = old["coupling"] @ old["centre"] - codebook["_means"] @ queries
    state = {"codes": old["codes"], "queries": queries, "offset": offset, "coupling": old["coupling"]}
    return Stored("mesh_block", 1, state)


def _convert_predictor(old: dict[str, Any], sets: np.ndarray, factor: np.ndarray | None) -> dict[str, Any]:
    """Recover per-class weights from format 1's per-label-set weights, which are sums of them."""
    scores, logits = old["scores"].attributes["linear"].attributes, old["logits"].attributes
    by_set = logits["weights"].T
    by_class = np.linalg.lstsq(sets - sets.mean(axis=0), by_set - by_set.mean(axis=0), rcond=None)[0]
    weights = scores["weights"] @ by_class.T
    offsets = -by_set @ scores["offset"] - logits["offset"]
    return {"weights": weights if factor is None else factor @ weights, "offsets": offsets}


def _add_modality_masks(old: Stored) -> Stored:
    """Every sample of version 1 had both modalities."""
    return Stored(old.kind, 2, old.state | {"masks": np.ones((len(old.state["is_summed"]), 2), bool)})


def _split_class_counts(old: Stored) -> Stored:
    """Version 1 had one count per class, which both modalities shared."""
    return Stored(old.kind, 2, old.state | {"class_counts": np.tile(old.state["class_counts"], (2, 1))})


def _add_frozen_codes(old: Stored) -> Stored:
    """Version 1 always refreshed its codes."""
    codes = np.zeros((0, (old.state["parameters"]["bits"] + 7) // 8), np.uint8)
    return Stored(old.kind, 2, old.state | {"frozen_codes": codes}, old.cache, old.attributes)


def _add_jaccard_weight(old: Stored) -> Stored:
    """Retain the gain that version 1 was fitted to, so that it encodes label sets as before."""
    return Stored(old.kind, 2, old.state | {"jaccard_weight": 5.0})


MIGRATIONS: dict[tuple[str, int], Migration] = {
    ("oscmfh.MESH", 0): _migrate_mesh,
    ("mesh", 1): _add_frozen_codes,
    ("mesh_codebook", 1): _add_jaccard_weight,
    ("mesh_ledger", 1): _add_modality_masks,
    ("mesh_row_scorer", 1): _split_class_counts,
}
