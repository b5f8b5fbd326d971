"""The base class of online methods that never change a row's code after its round."""

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.base import Method
from oscmfh.methods.parts.row_buffer import RowBuffer
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits


class FixedCodeMethod(Method):
    """Stores the database codes. A subclass calls `_store_codes` once in every round."""

    refreshes_codes = False
    takes_sparse = True
    saved_as = Schema("fixed_code_method", {"codes": "_codes"})

    def _start(self, chunk: Chunk) -> None:
        self._codes = RowBuffer()

    def _store_codes(self, b: np.ndarray) -> None:
        self._codes.append(pack_bits(b))

    def _database_codes(self, modality: int) -> np.ndarray:
        return self._codes.array.copy()
