"""The base class of batch methods, which store every row and train when codes are first requested."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Pairs
from oscmfh.data.features import Features, stack_rows, to_sparse
from oscmfh.methods.arrays import stack_with_padding
from oscmfh.methods.base import HashFunction, Method
from oscmfh.methods.sharing import IdentityKey, memoization_scope, shared
from oscmfh.methods.state import Schema


class Trained(NamedTuple):
    """The result of training a batch method.

    `functions` are the image and text hash functions. `codes` are the packed training codes: one array if
    the modalities share them, and otherwise one per modality. `objective` has one value per iteration.
    """

    functions: Sequence[HashFunction]
    codes: list[np.ndarray]
    objective: Sequence[float] = ()


class BatchMethod(Method):
    """A method that trains on all rows at once. A subclass implements `_train`.

    The result depends on the seed and the rows, but not on the chunk boundaries.
    """

    is_online: ClassVar[bool] = False
    refreshes_codes = True
    saved_as = Schema(
        "batch",
        {"features": "_features", "labels": "_labels", "masks": "_modality_masks"},
        cache={"codes": "_codes"},
    )
    # The modality masks of the incomplete chunks, by chunk index. It is replaced, never modified.
    _modality_masks = dict[int, np.ndarray]()  # noqa: RUF012

    @abstractmethod
    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        """Train from scratch on `chunk`, which contains all rows received so far."""

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add the stored chunks and their concatenation, as float32.

        Without `takes_sparse` they are float64, and the base class counts one of the two.
        """
        return super().memory_needed(widths, rows) + 2 * 4 * rows * sum(widths)

    def estimate_memory(self, pairs: Pairs, row_count: int) -> int:
        """Count the stored rows at their actual size, and no concatenation if `pairs` has all the rows."""
        estimate = super().estimate_memory(pairs, row_count)
        if not self.takes_sparse:
            return estimate
        assumed_bytes = 2 * 4 * row_count * (pairs.image.shape[1] + pairs.text.shape[1])
        stored_bytes = pairs.nbytes if row_count == len(pairs) else 2 * pairs.nbytes * row_count // len(pairs)
        return max(0, estimate - assumed_bytes) + stored_bytes

    def _start(self, chunk: Chunk) -> None:
        self._features: list[list[Features]] = [[] for _ in chunk.views]
        self._labels: list[np.ndarray] = []

    def _learn(self, chunk: Chunk) -> None:
        pairs = shared("copied pairs", lambda: copy.deepcopy(chunk.pairs))
        if not pairs.is_complete:
            self._modality_masks = self._modality_masks | {len(self._labels): np.array(pairs.masks)}
        for blocks, rows in zip(self._features, (pairs.image, pairs.text), strict=True):
            blocks.append(rows)
        self._labels.append(pairs.labels)
        self._codes: list[np.ndarray] = []
        self.objective_ = []

    def _hash_functions(self) -> list[HashFunction]:
        self._check_training_memory()
        # Runs that received the same chunks hold the same array objects.
        chunk = shared(("concatenated chunks", *map(IdentityKey, self._labels)), self._concatenate_chunks)
        with memoization_scope(chunk):
            # Copied, so that every training starts from the generator's initial state.
            trained = self._train(chunk, copy.deepcopy(self._rng))
        self._codes, self.objective_ = trained.codes, list(trained.objective)
        return list(trained.functions)

    def _database_codes(self, modality: int) -> np.ndarray:
        self.hash_functions()
        return self._codes[0 if self.shares_codes else modality].copy()

    def _check_training_memory(self) -> None:
        """Check the memory that training requires in addition to the stored chunks."""
        chunks = list(map(Pairs, *self._features, self._labels, strict=True))
        estimate = self.estimate_memory(max(chunks, key=len), sum(map(len, chunks)))
        self._require_memory(estimate - sum(pairs.nbytes for pairs in chunks), self.widths_)

    def _concatenate_chunks(self) -> Chunk:
        labels = stack_with_padding(self._labels)
        image, text = map(_stack_features, self._features)
        # Such a method may modify its rows, and stacking does not copy a single chunk.
        if not self.takes_sparse and len(self._labels) == 1:
            image, text = self.as_declared(image), self.as_declared(text)
        if not self._modality_masks:
            return Chunk(Pairs(image, text, labels))
        masks = [
            self._modality_masks.get(i, np.ones((2, len(block)), bool))
            for i, block in enumerate(self._labels)
        ]
        return Chunk(Pairs(image, text, labels, *np.hstack(masks)))


def _stack_features(blocks: list[Features]) -> Features:
    """Stack the chunks. The result is sparse if more than half of the rows are in sparse chunks."""
    dense_row_count = sum(len(block) for block in blocks if isinstance(block, np.ndarray))
    if 2 * dense_row_count < sum(block.shape[0] for block in blocks):
        blocks = [to_sparse(block) if isinstance(block, np.ndarray) else block for block in blocks]
    return stack_rows(blocks)
