"""Ranking an index's items by hash code, by sketch, or by label overlap and sketch combined."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from oscmfh.data.features import MODALITIES, Features, iter_row_blocks
from oscmfh.data.labels import ClassName
from oscmfh.index import kernels
from oscmfh.index.items import HAS_MODALITY, Id
from oscmfh.index.similarity import SketchSimilarity
from oscmfh.index.sketches import sample_indices
from oscmfh.index.state import IndexState
from oscmfh.retrieval.codes import to_uint64_words
from oscmfh.retrieval.search import MIN_QUERIES_FOR_PRUNING, Searcher
from oscmfh.utils.errors import InputError

DEFAULT_SIMILARITY_WEIGHT = 0.5

# At the default weight, the similarity term of the item with this rank by sketch has this value.
_REFERENCE_RANK, _REFERENCE_TERM = 10, 0.15
# The logarithm of the term grows by `_SHARPNESS` per standard deviation of the distance. The minimum power
# ranks a near-duplicate first regardless of its labels.
_SHARPNESS, _MIN_POWER = 2.0, 3.0
# The mean distance of unrelated items. It is also assigned to items that cannot be compared with the query.
_UNRELATED_DISTANCE = 1.0
# Priors for the standard deviation of the square roots of distances, within and across modalities.
_SAME_MODALITY_SCALE, _CROSS_MODALITY_SCALE = 0.1, 0.03
# With stored vectors, this many of the nearest sketches are reranked.
_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_RESULT = 500, 10
_QUERY_BLOCK_SIZE = 256


class SearchScope(NamedTuple):
    """Which items are searched, and by which modality.

    Attributes:
        classes: Only items with one of these classes are searched; None selects all items.
        ids: Only these items are searched; None selects all items. Unknown ids are ignored.
        preferred_modality: The modality by which an item with both is compared.
    """

    classes: frozenset[ClassName] | None
    ids: list[Id] | None
    preferred_modality: int


class _ScanGroup(NamedTuple):
    """The searched items that are compared by the sketches of the modality `target`.

    Attributes:
        positions: Their positions among the searched items.
        rows: Their rows in the sketch store.
        slots: The output index of every sketch in `distances`.
        distances: A buffer with one element per item, and a scratch element.
    """

    target: int
    positions: np.ndarray
    rows: np.ndarray
    slots: kernels.OutputSlots
    distances: np.ndarray


class IndexSearcher:
    """Searches the items in `scope`, and caches their layout. Any change to `state` invalidates it."""

    def __init__(self, state: IndexState, scope: SearchScope) -> None:
        self.state, self.scope = state, scope
        is_searched = np.full(len(state.items), scope.ids is None)
        is_searched[state.items.find_indices(scope.ids, ignore_unknown=True) if scope.ids else []] = True
        if scope.classes is not None:
            class_mask = np.array([name in scope.classes for name in state.model.classes.names], bool)
            is_searched &= state.labels.match_classes(class_mask)
        self._indices = np.flatnonzero(is_searched)
        self._scan_groups: dict[tuple[int, int], list[_ScanGroup]] = {}
        self._label_weights: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def find_nearest(
        self, features: Features, modality: int, k: int, similarity_weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `(distances, item indices)` with one row per query, nearest first."""
        if similarity_weight == 0:
            distances, hits = self._search_codes(features, modality, k)
            return distances, self._indices[hits]
        distances = np.empty((features.shape[0], min(k, len(self._indices))))
        hits = np.empty(distances.shape, np.int64)
        if len(self._indices):
            for block in iter_row_blocks(len(hits), _QUERY_BLOCK_SIZE):
                if similarity_weight == 1 or not self.state.model.has_trained_classes:
                    self._search_sketches(features[block], modality, distances[block], hits[block])
                else:
                    self._search_combined(
                        features[block], modality, similarity_weight, distances[block], hits[block]
                    )
        return distances, self._indices[hits]

    def _search_codes(self, features: Features, modality: int, k: int) -> tuple[np.ndarray, np.ndarray]:
        if len(self._indices) and not self.state.model.has_trained_classes:
            raise InputError(
                "the index has no trained class, and so no hash codes; add some labelled pairs first"
            )
        queries = to_uint64_words(self.state.model.encode_queries(features, modality))
        if len(queries) < MIN_QUERIES_FOR_PRUNING:
            return self._flat_searcher.search(queries, k)
        return Searcher(to_uint64_words(self.state.codes[self._indices]), k, len(queries)).search(queries, k)

    @cached_property
    def _flat_searcher(self) -> Searcher:
        """The layout for small batches of queries, which do not amortise a pruning layout."""
        return Searcher(to_uint64_words(self.state.codes[self._indices]), len(self._indices), 1)

    def _search_sketches(
        self, features: Features, modality: int, distances: np.ndarray, hits: np.ndarray
    ) -> None:
        if not self._get_scan_groups(modality, self._indices):
            raise InputError(
                f"the index cannot compare {MODALITIES[modality]}s with {MODALITIES[1 - modality]}s yet; "
                "add some pairs, or create it with shared_space if one joint encoder produces both"
            )
        for query, sketch_distances in enumerate(
            self._iter_sketch_distances(features, modality, hits.shape[1])
        ):
            kernels.select_nearest(sketch_distances, distances[query], hits[query])

    def _search_combined(
        self,
        features: Features,
        modality: int,
        similarity_weight: float,
        distances: np.ndarray,
        hits: np.ndarray,
    ) -> None:
        """Rank by the distance 1 / (1 + expected label overlap + similarity term)."""
        set_indices, sets, members = self._label_sets
        class_weights, set_sizes, set_offsets = self._get_label_weights(modality)
        gains = np.empty(sets.shape[0])
        probabilities = self.state.model.predict_scores(features, modality).clip(0, 1) * class_weights
        weight = _REFERENCE_TERM * similarity_weight / (1 - similarity_weight)
        nearest = np.empty(min(_REFERENCE_RANK, len(set_indices)))
        nearest_indices = np.empty(len(nearest), np.int64)
        for query, sketch_distances in enumerate(
            self._iter_sketch_distances(features, modality, hits.shape[1])
        ):
            kernels.compute_label_overlaps(
                probabilities[query], sets.indptr, sets.indices, set_sizes, set_offsets, gains
            )
            kernels.select_nearest(sketch_distances, nearest, nearest_indices)
            power = max(
                _SHARPNESS * nearest[-1] / max(kernels.compute_std(sketch_distances), 1e-6), _MIN_POWER
            )
            term = weight, nearest[-1], power
            kernels.select_top_scores(
                sketch_distances, set_indices, *members, gains, term, distances[query], hits[query]
            )
        distances[:] = 1 / (1 + distances)

    def _get_label_weights(self, modality: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each class's weight, and each label set's total weight and total offset."""
        if modality not in self._label_weights:
            (weights, offsets), sets = self.state.get_class_weights(modality), self._label_sets[1]
            self._label_weights[modality] = weights, sets @ weights, sets @ (weights * offsets)
        return self._label_weights[modality]

    @cached_property
    def _label_sets(self) -> tuple[np.ndarray, sparse.csr_array, tuple[np.ndarray, np.ndarray]]:
        """Each item's true or predicted label set, the matrix of sets, and each set's items in CSR form."""
        labels, predicted = self.state.labels, self.state.get_pseudo_labels().labels
        set_indices, sets = labels.set_indices.copy(), labels.sets
        if len(predicted):
            set_indices[self.state.pseudo_labelled_indices] = predicted.set_indices + sets.shape[0]
            predicted.sets.resize(predicted.sets.shape[0], sets.shape[1])
            sets = sparse.vstack([sets, predicted.sets], format="csr")
        set_indices = set_indices[self._indices]
        count = len(set_indices)
        one_hot = np.ones(count, bool), set_indices.astype(np.int32), np.arange(count + 1, dtype=np.int32)
        members = sparse.csr_array(one_hot, shape=(count, sets.shape[0])).tocsc()
        return set_indices, sets, (members.indptr, members.indices)

    def _iter_sketch_distances(self, features: Features, modality: int, k: int) -> Iterator[np.ndarray]:
        """Yield each query's distances from the searched items, in a buffer that is reused."""
        similarity, groups = self._similarity, self._get_scan_groups(modality, self._indices)
        encoded = [similarity.encode_queries(features, modality, group.target) for group in groups]
        is_single_group = len(groups) == 1 and len(groups[0].rows) == len(self._indices)
        distances = (
            groups[0].distances[:-1]
            if is_single_group
            else np.full(len(self._indices), _UNRELATED_DISTANCE, "f4")
        )
        # A filter may select few items, or only close matches, so calibration uses the unfiltered groups.
        references = (
            self._get_scan_groups(modality, np.arange(len(self.state.items))) if len(groups) > 1 else []
        )
        reference_by_target = {reference.target: reference for reference in references}
        for query in range(features.shape[0]):
            for group, queries in zip(groups, encoded, strict=True):
                sketches = similarity.sketches[group.target]
                sketches.compute_distances(queries, query, group.slots, group.distances)
                if similarity.vectors is not None:
                    self._rerank_candidates(features[query : query + 1], modality, group, k)
                if reference := reference_by_target.get(group.target):
                    if reference is not group and similarity.vectors is None:
                        sketches.compute_distances(queries, query, reference.slots, reference.distances)
                    self._calibrate_group(features[query : query + 1], modality, group, reference)
                if not is_single_group:
                    distances[group.positions] = group.distances[:-1]
            yield distances

    def _rerank_candidates(self, query: Features, modality: int, group: _ScanGroup, k: int) -> None:
        """Replace the smallest distances in `group` by exact ones."""
        count = min(max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_RESULT * k), len(group.rows))
        distances, candidates = group.distances[:-1], np.empty(count, np.int64)
        kernels.select_nearest(distances, np.empty(count), candidates)
        exact = self._similarity.compute_exact_distances(
            query, modality, group.target, group.rows[candidates]
        )
        # The noise of the other estimates must not rank them above the best candidates.
        np.maximum(distances, np.float32(np.median(exact)), out=distances)
        distances[candidates] = exact

    def _calibrate_group(
        self, query: Features, modality: int, group: _ScanGroup, reference: _ScanGroup
    ) -> None:
        """Standardise the distances in `group` by the distribution of those in its superset `reference`."""
        sample = reference.distances[:-1]
        if self._similarity.vectors is not None:
            rows = reference.rows[sample_indices(len(reference.rows), _MIN_CANDIDATE_COUNT)]
            sample = self._similarity.compute_exact_distances(query, modality, group.target, rows)
        prior_scale = _SAME_MODALITY_SCALE if group.target == modality else _CROSS_MODALITY_SCALE
        kernels.calibrate_distances(group.distances[:-1], *kernels.estimate_distribution(sample, prior_scale))

    def _get_scan_groups(self, modality: int, indices: np.ndarray) -> list[_ScanGroup]:
        """Partition `indices` (the searched items, or all) by the modality that they are compared by."""
        if (key := (modality, len(indices))) not in self._scan_groups:
            groups, items = [], self.state.items
            is_unassigned = np.ones(len(indices), bool)
            for target in (self.scope.preferred_modality, 1 - self.scope.preferred_modality):
                positions = np.flatnonzero(is_unassigned & items.has_flags(HAS_MODALITY[target], indices))
                if len(positions) and (target == modality or self._similarity.is_cross_modal):
                    is_unassigned[positions] = False
                    rows = items.compute_rows(HAS_MODALITY[target])[indices[positions]]
                    slots = np.full(len(self._similarity.sketches[target]), -1, np.int32)
                    slots[rows] = np.arange(len(rows), dtype=np.int32)
                    buffer = np.empty(len(rows) + 1, np.float32)
                    groups.append(
                        _ScanGroup(target, positions, rows, kernels.make_output_slots(slots), buffer)
                    )
            self._scan_groups[key] = groups
        return self._scan_groups[key]

    @property
    def _similarity(self) -> SketchSimilarity:
        assert self.state.similarity is not None
        return self.state.similarity
