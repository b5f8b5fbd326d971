"""The feature map of models saved in format 1, whose statistics cannot be converted to another map."""

import numpy as np

from oscmfh.data.features import Features, to_compact, to_dense
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.online.mesh.features import FeatureMap, MappedRows, fold_columns
from oscmfh.methods.parts.kernel import GaussianFeatures
from oscmfh.methods.state import Schema


class AnchorFeatures(FeatureMap):
    """The normalised signed square root of a row, followed by a Gaussian kernel unless the row holds tags.

    The kernel's anchors are the first rows of the stream. `whitener` transforms the kernel values so that an
    ordinary ridge penalty equals the function's RKHS norm. Instances are created only by loading a file.
    """

    saved_as = Schema(
        "mesh_anchored_features", {"width": "output_count", "kernel": "kernel", "whitener": "whitener"}
    )

    kernel: GaussianFeatures | None
    whitener: np.ndarray

    @property
    def linear_count(self) -> int:  # type: ignore[override]
        return self.output_count

    @property
    def anchor_count(self) -> int:
        return 0 if self.kernel is None else self.output_count

    def __call__(self, rows: Features, include_fourier: bool = True) -> MappedRows:
        roots = to_compact(rows).astype(np.float64)
        values = roots if isinstance(roots, np.ndarray) else roots.data
        np.copysign(np.sqrt(np.abs(values)), values, out=values)
        if self.kernel is None:
            linear = fold_columns(normalize_rows(roots), self.output_count)
        else:
            linear = self.kernel(normalize_rows(to_dense(roots))) @ self.whitener
        return MappedRows(linear, np.zeros((rows.shape[0], 0), np.float32))

    def compute_scales(self, variances: np.ndarray) -> np.ndarray:
        return np.ones(len(variances))

    def is_equal(self, other: FeatureMap) -> bool:
        if not isinstance(other, AnchorFeatures) or self.output_count != other.output_count:
            return False
        if self.kernel is None or other.kernel is None:
            return self.kernel is other.kernel
        centre = self.kernel.anchors.centre[None]
        return np.array_equal(self.kernel(centre), other.kernel(centre))
