"""The base class of OHPKL, ROHLSE and OCEAN: ridge regression from kernel features."""

from collections.abc import Sequence

import numpy as np

from oscmfh.data.chunk import Chunk
from oscmfh.methods.base import HashFunction, Linear
from oscmfh.methods.online.fixed_codes import FixedCodeMethod
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.causal_kernel import KernelChunk, KernelSpace, KernelSums, get_kernel_chunk
from oscmfh.methods.parts.kernel import Mapped
from oscmfh.methods.state import Schema

CAUSAL_KERNEL_DEPARTURE = (
    "The kernel's anchors and bandwidth come from the rows seen so far, and are fixed once there are as many "
    "rows as anchors; the release takes them from the whole training set, later chunks included."
)
QUERY_DEPARTURE = (
    "A query is encoded independently; the release first subtracts the mean projection of all the queries."
)


class KernelMethod(FixedCodeMethod):
    """Stores D_v = ΣΦ_vᵀΦ_v and F_v = ΣΦ_vᵀB. A subclass computes each chunk's codes B."""

    saved_as = Schema("kernel_method", {"kernel_spaces": "_spaces", "feature_by_code": "_code_sums"})

    anchors: int = parameter(1000, "m: kernel features of each modality", ge=2)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Count the anchors, a chunk's kernel features, and several m × m matrices per modality."""
        return 8 * self.anchors * (2 * sum(widths) + 4 * rows + 12 * self.anchors)

    def _start(self, chunk: Chunk) -> None:
        super()._start(chunk)
        self._spaces: list[KernelSpace] = []
        self._code_sums = KernelSums.create_empty()

    def _get_kernel_chunk(self, chunk: Chunk, centred: bool) -> KernelChunk:
        """Return the kernel features of `chunk`; if `centred`, minus their mean over the kernel's pool."""
        return get_kernel_chunk(chunk, self._spaces, self.anchors, self.seed, centred)

    def _commit_chunk(self, kernel_chunk: KernelChunk, b: np.ndarray) -> None:
        """Add the chunk to D_v and F_v, and store its codes `b`."""
        self._spaces = [view.space for view in kernel_chunk.views]
        self._code_sums = self._code_sums.add_chunk(kernel_chunk, b)
        self._store_codes(b)

    def _fit_hash_functions(self, ridge: float) -> list[HashFunction]:
        """Return φ_v(x) · W_v for each modality, where W_v = (D_v + ridge · I)⁻¹F_v."""
        return [
            Mapped(space.feature_map, Linear(space.solve_ridge(total, ridge), space.mean))
            for space, total in zip(self._spaces, self._code_sums.totals, strict=True)
        ]
