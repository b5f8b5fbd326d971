"""The operations that modify an `IndexState`. Each checks its preconditions before it modifies anything."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.index.items import HAS_MODALITY, IS_PAIR, TRAINED, Id, PhotoRecord
from oscmfh.index.state import BLOCK_ROWS, IndexState
from oscmfh.index.validation import ItemBatch, select_rows
from oscmfh.utils.errors import InputError


def add_items(state: IndexState, batch: ItemBatch) -> None:
    for id_ in batch.ids:
        if id_ in state.items:
            raise InputError(
                f"the id {id_!r} is already in the index; use another id, remove it first, or call "
                "Index.upsert"
            )
    upsert_items(state, batch)


def upsert_items(state: IndexState, batch: ItemBatch) -> None:
    """Add the items of `batch` with new ids, and replace the others."""
    _check_batch(state, batch)
    if batch.ids:
        with state.mark_inconsistent():
            state.extend_classes(batch.classes)
            _replace_items(state, batch)
            _delete_unused_classes(state)


def relabel_items(state: IndexState, batch: ItemBatch) -> None:
    """Replace the labels of existing items. Pairs with stored vectors are retrained."""
    indices = state.items.find_indices(batch.ids)
    pairs, features = _get_stored_pairs(state, indices)
    with state.mark_inconsistent():
        state.extend_classes(batch.classes)
        is_stored = np.isin(indices, pairs)
        _set_labels(state, indices[~is_stored], batch.labels[np.flatnonzero(~is_stored)])
        if len(pairs):
            stored = batch.select_items(is_stored)
            photos = [state.items.get_photo(id_) for id_ in stored.ids]
            ids = state.items.get_ids(pairs).tolist()  # As stored: the caller may write 7 as "7".
            _replace_items(state, stored._replace(ids=ids, features=features, photos=photos))
        _delete_unused_classes(state)


def rename_items(
    state: IndexState, ids: list[Id], new_ids: list[Id], photos: Sequence[PhotoRecord | None] | None
) -> None:
    indices = state.items.find_indices(ids)
    occupied_ids = [id_ for id_ in new_ids if id_ in state.items]
    if not (is_vacated := np.isin(state.items.find_indices(occupied_ids), indices)).all():
        raise InputError(
            f"the id {occupied_ids[is_vacated.argmin()]!r} is already in the index; remove it first"
        )
    if photos is None:
        photos = [state.items.get_photo(id_) for id_ in ids]
    with state.mark_inconsistent():
        state.items.rename_rows(indices, new_ids, photos)


def remove_items(state: IndexState, ids: list[Id], features: dict[int, Features]) -> None:
    """Remove items. Unlearn the pairs among them if `features` or stored vectors are available."""
    indices = state.items.find_indices(ids)
    # Every pair is in the CCA's statistics, and a labelled pair is in the model's.
    is_learned = state.items.has_flags(IS_PAIR if state.similarity else TRAINED, indices)
    if features and is_learned.any():
        pairs, features = indices[is_learned], select_rows(features, is_learned)
        _check_original_features(state, pairs, features)
    else:
        pairs, features = _get_stored_pairs(state, indices)
    with state.mark_inconsistent():
        _delete_items(state, indices, pairs, features)
        if len(pairs):
            _delete_unused_classes(state)


def compact_items(state: IndexState) -> None:
    """Complete the pending removals. Call this before reading any per-item array."""
    if state.items.needs_compaction:
        with state.mark_inconsistent():
            _delete_removed_rows(state)
            _delete_unused_classes(state)


def _check_batch(state: IndexState, batch: ItemBatch) -> None:
    if not batch.features:
        raise InputError("`image` and `text` are both missing; pass the features of at least one")
    counts = state.merge_feature_counts(batch.features)
    training_count = int(batch.is_training.sum())
    if not (state.similarity or state.model.has_trained_classes or training_count or batch.is_labelled.all()):
        raise InputError("items without labels need a trained model; add some labelled pairs first")
    if training_count and not state.model.is_trained:
        state.model.method.check_memory([counts[0], counts[1]], training_count)


def _check_original_features(state: IndexState, pairs: np.ndarray, features: dict[int, Features]) -> None:
    if len(features) < 2:
        raise InputError("unlearning a pair requires both `image` and `text`")
    is_trained = state.items.has_flags(TRAINED, pairs)
    if is_trained.any() and not state.model.can_unlearn:
        title = state.model.method.about.title
        raise InputError(f"{title} cannot unlearn; remove the items without `image` and `text`")
    is_match = _match_training_rows(state, pairs, features) | ~is_trained
    if state.similarity:
        is_match &= _match_sketches(state, pairs, features)
    if not is_match.all():
        [id_] = state.items.get_ids(pairs[~is_match][:1]).tolist()
        raise InputError(
            f"the features for the id {id_!r} differ from those that it was added with; "
            "pass the original features, in the order of the ids"
        )


def _match_sketches(state: IndexState, indices: np.ndarray, features: dict[int, Features]) -> np.ndarray:
    """Return a mask of the items whose modalities and sketches are those of `features`."""
    is_match = np.full(len(indices), state.similarity is not None)
    for modality, flag in enumerate(HAS_MODALITY):
        is_match &= state.items.has_flags(flag, indices) == (modality in features)
    for modality, values in features.items():
        candidates, rows = np.flatnonzero(is_match), state.items.compute_rows(HAS_MODALITY[modality])[indices]
        for block in iter_row_blocks(len(candidates), BLOCK_ROWS):
            assert state.similarity is not None
            sketches, chosen = state.similarity.sketches[modality], candidates[block]
            is_match[chosen] = sketches.match_features(rows[chosen], values[chosen])
    return is_match


def _match_training_rows(state: IndexState, indices: np.ndarray, features: dict[int, Features]) -> np.ndarray:
    """Return a mask of the items that the model can unlearn with `features`."""
    is_match: np.ndarray = state.items.has_flags(TRAINED, indices) & (
        state.model.can_unlearn and len(features) == 2
    )
    if is_match.any():
        rows, candidates = state.get_training_rows(indices[is_match]), np.flatnonzero(is_match)
        is_match[candidates] = state.model.match_features(rows, select_rows(features, is_match))
    return is_match


def _get_stored_pairs(state: IndexState, indices: np.ndarray) -> tuple[np.ndarray, dict[int, Features]]:
    """Return the `indices` that are pairs with stored vectors, and those vectors."""
    if not (state.similarity and state.similarity.vectors):
        return indices[:0], {}
    pairs = indices[state.items.has_flags(IS_PAIR, indices)]
    return pairs, {
        modality: vectors.array[state.items.compute_rows(HAS_MODALITY[modality])[pairs]]
        for modality, vectors in state.similarity.vectors.items()
    }


def _append_items(state: IndexState, batch: ItemBatch) -> None:
    state.feature_counts = state.merge_feature_counts(batch.features)
    state.headings = batch.headings | state.headings
    is_training = batch.is_training
    can_defer = state.record_label_changes(batch.labels)
    if is_training.any():
        pairs, labels = select_rows(batch.features, is_training), batch.labels[np.flatnonzero(is_training)]
        if not (can_defer and state.model.can_defer_refit):
            can_defer = False
            state.invalidate_predictions()
        state.model.train_round(pairs[0], pairs[1], labels, defer_refit=can_defer)
    if state.similarity is None:
        state.top_scores.append_items(select_rows(batch.features, ~is_training), state.model)
    else:
        state.similarity.create_stores(state.feature_counts)
        state.similarity.append_rows(batch.features)
    state.labels.append_rows(batch.labels)
    flags = sum(HAS_MODALITY[modality] for modality in batch.features)
    state.items.append_rows(batch.ids, np.where(is_training, flags | TRAINED, flags), batch.photos)
    state.invalidate_item_caches()


def _replace_items(state: IndexState, batch: ItemBatch) -> None:
    """Update the items with unchanged features in place, unless they can be retrained. Append the others."""
    is_existing = np.array([id_ in state.items for id_ in batch.ids])
    is_appended = ~is_existing
    if is_existing.any():
        existing = batch.select_items(is_existing)
        indices = state.items.find_indices(existing.ids)
        is_trained = state.items.has_flags(TRAINED, indices)
        can_unlearn = _match_training_rows(state, indices, existing.features)
        is_same = _match_sketches(state, indices, existing.features) if state.similarity else can_unlearn
        is_outdated = np.diff((existing.labels != state.get_training_labels(indices)).indptr) > 0
        needs_training = np.where(is_trained, can_unlearn & is_outdated, existing.is_training)

        is_retained = is_same & ~needs_training
        retained = existing.select_items(is_retained)
        _set_labels(state, indices[is_retained], retained.labels)
        state.items.rename_rows(indices[is_retained], retained.ids, retained.photos)

        pairs, features = _get_stored_pairs(state, indices[~is_retained])
        if not features:
            is_known = is_same & needs_training
            pairs, features = indices[is_known], select_rows(existing.features, is_known)
        _delete_items(state, indices[~is_retained], pairs, features)
        is_appended[is_existing] = ~is_retained
    if is_appended.any():
        _append_items(state, batch.select_items(is_appended))


def _set_labels(state: IndexState, indices: np.ndarray, labels: sparse.csr_array) -> None:
    """Replace the items' labels without training. The model records which of its rows are now outdated."""
    changes = labels.astype(np.int8) - state.labels.get_labels(indices).astype(np.int8)
    if not changes.nnz:
        return
    is_trained = state.items.has_flags(TRAINED, indices)
    state.model.record_label_changes(
        state.get_training_rows(indices[is_trained]), changes[np.flatnonzero(is_trained)]
    )
    state.record_label_changes(changes)
    was_pseudo_labelled = ~state.has_trained_label()
    state.labels.replace_rows(indices, labels)
    is_pseudo_labelled = ~state.has_trained_label()
    if (is_pseudo_labelled & ~was_pseudo_labelled).any():
        state.invalidate_predictions()
    state.retain_pseudo_labels(is_pseudo_labelled[was_pseudo_labelled])
    state.invalidate_item_caches()


def _delete_items(
    state: IndexState, indices: np.ndarray, pairs: np.ndarray, features: dict[int, Features]
) -> None:
    """Remove the items at `indices`, and unlearn their subset `pairs`, given its original `features`."""
    state.items.mark_removed(indices)
    if not len(pairs):
        return
    can_unlearn = _match_training_rows(state, pairs, features)
    rows, labels = state.get_training_rows(pairs[can_unlearn]), state.get_training_labels(pairs[can_unlearn])
    if state.similarity:
        state.similarity.unlearn_pairs(features)
    _delete_removed_rows(state)
    if len(rows):
        state.model.unlearn_rows(rows, select_rows(features, can_unlearn), labels)
        state.invalidate_predictions()


def _delete_removed_rows(state: IndexState) -> None:
    items = state.items
    is_retained, is_trained = items.get_retained_mask(), items.has_flags(TRAINED)
    state.record_label_changes(state.labels.get_labels(np.flatnonzero(~is_retained)))
    state.retain_pseudo_labels(is_retained[~state.has_trained_label()])
    if state.similarity is None:
        state.top_scores.retain_rows(is_retained[~is_trained])
    else:
        state.similarity.retain_rows([is_retained[items.has_flags(flag)] for flag in HAS_MODALITY])
        if not (items.has_flags(IS_PAIR) & is_retained).any():
            state.similarity.reset_cca()
    state.model.detach_rows(state.model.get_item_rows()[~is_retained[is_trained]])
    state.labels.retain_rows(is_retained)
    items.compact_rows()
    state.invalidate_item_caches()


def _delete_unused_classes(state: IndexState) -> None:
    sets, trained_class_count = state.labels.sets, np.count_nonzero(state.model.class_counts)
    is_retained = state.model.delete_unused_classes(np.bincount(sets.indices, minlength=sets.shape[1]) > 0)
    if not is_retained.all() or np.count_nonzero(state.model.class_counts) < trained_class_count:
        state.labels.retain_classes(is_retained)
        state.top_scores.retain_classes(is_retained)
        state.invalidate_predictions()
