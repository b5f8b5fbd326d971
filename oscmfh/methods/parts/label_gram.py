"""The label Gram matrix A = LᵀL and other classes × classes operators, at a cost that suits the class count.

Up to `MAX_DENSE_CLASS_COUNT` classes they are dense arrays. Above it, A is sparse if few classes co-occur,
and the other operators are never formed. Every form supports `@` with a dense array on either side.
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import to_compact, to_sparse
from oscmfh.methods.arrays import pad_with_zeros
from oscmfh.methods.linalg import MinimumNormSolver, compute_pseudo_inverse

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

type LabelGram = np.ndarray | sparse.csr_array
type ClassOperator = np.ndarray | LinearOperator

MAX_DENSE_CLASS_COUNT = 512


def compute_label_gram(chunk: Chunk) -> LabelGram:
    """Return A for the labels of `chunk`."""
    if chunk.classes <= MAX_DENSE_CLASS_COUNT:
        return chunk.label_gram
    labels = to_sparse(chunk.pairs.labels)
    return to_compact((labels.T @ labels).tocsr())


def resize_label_gram(gram: LabelGram, class_count: int) -> LabelGram:
    """Return `gram` extended with zeros to `class_count` classes."""
    if class_count <= MAX_DENSE_CLASS_COUNT:
        return pad_with_zeros(gram, class_count, class_count)
    resized = sparse.csr_array(gram, copy=True)
    resized.resize(class_count, class_count)
    return to_compact(resized)


def invert_label_gram(gram: LabelGram) -> ClassOperator:
    """Return A⁺. For a sparse A, only the classes that co-occur with another class are factorised."""
    if isinstance(gram, np.ndarray):
        return compute_pseudo_inverse(gram)
    from scipy.sparse.linalg import LinearOperator

    counts = gram.diagonal()
    reciprocals = np.divide(1, counts, out=np.zeros(len(counts)), where=counts > 0)
    coupled = np.flatnonzero(gram.sum(axis=1) > counts)
    solver = MinimumNormSolver(gram[coupled][:, coupled].toarray()) if len(coupled) else None

    def solve_columns(right: np.ndarray) -> np.ndarray:
        solution: np.ndarray = (right.T * reciprocals).T
        if solver is not None:
            solution[coupled] = solver.solve(right[coupled])
        return solution

    return LinearOperator(
        gram.shape, solve_columns, solve_columns, solve_columns, np.float64, rmatmat=solve_columns
    )


def compute_column_gram(columns: np.ndarray, class_count: int) -> ClassOperator:
    """Return columnsᵀ · columns, for a matrix with about `class_count` columns."""
    if class_count <= MAX_DENSE_CLASS_COUNT or columns.shape[1] <= 2 * len(columns):
        return columns.T @ columns
    from scipy.sparse.linalg import aslinearoperator

    return aslinearoperator(columns.T) @ aslinearoperator(columns)
