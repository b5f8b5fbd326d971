"""The hash function interface and its linear implementation."""

from abc import ABC, abstractmethod

import numpy as np

from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.arrays import multiply_skinny
from oscmfh.methods.state import Schema, State

_BLOCK_SIZE = 256  # A block of converted rows stays in the CPU cache.


class HashFunction(State, ABC):
    """A map from one modality's features to real values whose signs are the code."""

    @abstractmethod
    def __call__(self, features: Features) -> np.ndarray:
        """Return a real array of shape (samples, bits). A bit is set where its value is positive.

        Args:
            features: One row per sample: a float64 array, or the stored matrix if the method sets
                `takes_sparse`.
        """


class Linear(HashFunction):
    """The hash function (x − centre) · weights − threshold.

    Args:
        weights: An array of shape (features, bits).
        centre: An array with one value per feature, or None for zeros.
        threshold: A scalar, or an array with one value per bit.
    """

    saved_as = Schema("linear", {"weights": "weights", "offset": "offset"})

    def __init__(
        self, weights: np.ndarray, centre: np.ndarray | None = None, threshold: np.ndarray | float = 0.0
    ) -> None:
        self.weights = np.ascontiguousarray(weights)
        self.offset = threshold + (0.0 if centre is None else centre @ weights)

    def __call__(self, features: Features) -> np.ndarray:
        if isinstance(features, np.ndarray) and len(features) > _BLOCK_SIZE:
            # numpy's implicit conversion of a large float32 operand takes longer than the product.
            dtype = np.result_type(features, self.weights)
            blocks = (features[rows] for rows in iter_row_blocks(len(features), _BLOCK_SIZE))
            products = [multiply_skinny(block.astype(dtype, copy=False), self.weights) for block in blocks]
            product = np.concatenate(products)
        else:
            product = multiply_skinny(features, self.weights)
        values: np.ndarray = product - self.offset
        return values
