"""FSH: fusion similarity hashing. Rows are samples, normalised to unit norm and then centred.

It minimises −tr(Bᵀ F B_a) + λ Σ ‖B − X_t P_t‖², where F = η A_1 + (1 − η) A_2 is a graph between rows and
anchors, and B_a holds the anchors' codes. The η update is a heuristic, so the objective is not monotonic.
"""

from collections.abc import Sequence

import numpy as np

from oscmfh.data.chunk import Chunk, View
from oscmfh.data.features import Features, iter_row_blocks
from oscmfh.methods.arrays import normalize_rows
from oscmfh.methods.base import About, Basis
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.batch.codes import IncrementalSigns, TrainingCodes
from oscmfh.methods.batch.matrices import BLOCK_SIZE, centre_view, make_linear_hash, make_view, wrap_matrix
from oscmfh.methods.centring import Centred, compute_rms_radius
from oscmfh.methods.linalg import RidgeSolver
from oscmfh.methods.parameters import parameter
from oscmfh.methods.parts.discrete import compute_signs
from oscmfh.methods.parts.float32 import Float32Features
from oscmfh.methods.parts.kernel import Anchors, FeatureMap, Mapped, draw_anchors
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema
from oscmfh.retrieval.codes import pack_bits

# Squared distances between unit-norm rows are tied if they agree to this many decimals.
_TIE_DECIMALS = 9


class UnitLength(FeatureMap):
    """Normalises each row to unit L2 norm."""

    saved_as = Schema("unit_length")

    def __call__(self, rows: Features) -> Features:
        return normalize_rows(rows)


class FSH(BatchMethod):
    """Fusion similarity hashing."""

    about = About(
        "FSH",
        "Liu, Ji, Wu, Huang and Zhang, Cross-modality binary code learning via fusion similarity hashing, "
        "CVPR 2017",
        Basis.CODE,
        supervised=False,
        departures=(
            "It follows the first author's public code, which says that it is not the code behind the paper.",
            "Anchors are drawn at random, as the release's demo does; there is no k-means option.",
            "Ties between equidistant anchors go to the anchor that was drawn first.",
            "The regression has a small ridge; the release has none, and fails on a tag that no row has.",
            "η keeps its value when its formula would divide by zero.",
            "The database has the learned codes; the release's demo encodes it from one modality.",
            "The product that gives the codes is in float32; the solves are in float64.",
        ),
    )
    takes_sparse = True
    gram_copies = 5
    copy_bytes_per_value = 12
    saved_as = Schema("fsh")

    anchors: int = parameter(50, "m: training rows drawn as anchors, or all if fewer", ge=1)
    neighbours: int = parameter(10, "k: nearest anchors of a row, or all if fewer", ge=1)
    lambda_: float = parameter(
        300.0, "λ: weight of the hash functions' fit; if too small, all codes are equal", gt=0, le=1e12
    )
    ridge: float = parameter(1e-6, "ridge on P, as a fraction of the mean eigenvalue of XᵀX", gt=0)
    iterations: int = parameter(100, "maximum iterations; it stops at a fixed point", ge=1)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add the fusion graph, in float64 and in float32."""
        return super().memory_needed(widths, rows) + 12 * rows * 2 * min(self.anchors, rows)

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        anchor_rows = draw_anchors(rng, chunk.count, self.anchors)
        key = ("fsh inputs", anchor_rows.tobytes(), self.neighbours)
        matrices, float32_matrices = shared(key, lambda: self._build_matrices(chunk, anchor_rows))
        signs = IncrementalSigns(float32_matrices, [x.view.feature_count for x in matrices], self.bits)
        xs = matrices[:2]
        solvers = shared(("fsh solvers", self.ridge), lambda: [self._make_solver(x) for x in xs])

        p = [rng.standard_normal((feature_count, self.bits)) for feature_count in self.widths_]
        text_anchors = Centred(make_view(xs[1].view.rows[anchor_rows]), xs[1].centre)
        anchor_codes, eta = text_anchors @ p[1], 0.5
        codes = TrainingCodes(self._solve_b(signs, p, anchor_codes, eta), matrices)
        for iteration in range(1, self.iterations + 1):
            *feature_products, graph_product = codes.cross_products
            anchor_codes, previous_eta = _solve_anchor_codes(graph_product, eta), eta
            p = [solver.solve(xb) for solver, xb in zip(solvers, feature_products, strict=True)]
            eta = _solve_eta(graph_product, anchor_codes, eta)
            if iteration == self.iterations:
                break
            changed_rows = codes.set_bits(self._solve_b(signs, p, anchor_codes, eta))
            if not len(changed_rows) and eta == previous_eta:  # A fixed point of all four updates.
                break

        functions = [Mapped(UnitLength(), linear) for linear in map(make_linear_hash, xs, p, strict=True)]
        return Trained(functions, [pack_bits(codes.bits)])

    def _build_matrices(self, chunk: Chunk, anchor_rows: np.ndarray) -> tuple[list[Centred], Float32Features]:
        """Return X_1, X_2 and [A_1 A_2], and their float32 copies. None depends on the code length."""
        views = [make_view(normalize_rows(view.rows)) for view in chunk.views]
        graph = wrap_matrix(_build_fusion_graph(views, anchor_rows, self.neighbours))
        matrices = [*map(centre_view, views), graph]
        return matrices, Float32Features(matrices)

    def _make_solver(self, x: Centred) -> RidgeSolver:
        """Return the solver for P = (XᵀX + εI)⁻¹ XᵀB, where ε = ridge · ‖X‖² / features."""
        epsilon = self.ridge * x.view.count * compute_rms_radius(x.view) ** 2 / x.view.feature_count
        return RidgeSolver(x.gram(), epsilon)

    def _solve_b(
        self, signs: IncrementalSigns, p: list[np.ndarray], anchor_codes: np.ndarray, eta: float
    ) -> np.ndarray:
        """Return B = sgn(F B_a + 2λ Σ X_t P_t), for F = ηA_1 + (1 − η)A_2."""
        graph_weights = np.vstack([eta * anchor_codes, (1 - eta) * anchor_codes])
        return signs.compute_bits([*(2 * self.lambda_ * p_t for p_t in p), graph_weights])


def _solve_anchor_codes(graph_product: np.ndarray, eta: float) -> np.ndarray:
    """Return B_a = sgn(FᵀB), from `graph_product` = [A_1 A_2]ᵀB."""
    image, text = np.split(graph_product, 2)
    return compute_signs(eta * image + (1 - eta) * text, zero=1)


def _solve_eta(graph_product: np.ndarray, anchor_codes: np.ndarray, eta: float) -> float:
    """Return η = min(1, (e_1 / (e_1 + e_2))²), where e_t = m − tr(B_aᵀ A_tᵀ B) for m anchors."""
    e_1, e_2 = (len(anchor_codes) - np.vdot(anchor_codes, ab) for ab in np.split(graph_product, 2))
    return min(1.0, float(e_1 / (e_1 + e_2)) ** 2) if e_1 + e_2 else eta


def _build_fusion_graph(views: list[View], anchor_rows: np.ndarray, neighbour_count: int) -> np.ndarray:
    """Return [A_1 A_2], where A_1 = N_1 K_1 M_2ᵀ / k² and A_2 = N_2 K_2 M_1ᵀ / k².

    N_t and M_t indicate the k nearest anchors of each row and of each anchor, and K_t = exp(−distance / 2).
    """
    k = min(neighbour_count, len(anchor_rows))
    anchors = [Anchors(view.rows[anchor_rows]) for view in views]
    anchor_distances = [
        anchors[t].compute_squared_distances(view.rows[anchor_rows]) for t, view in enumerate(views)
    ]
    for squared_distances in anchor_distances:
        np.fill_diagonal(squared_distances, 0)
    # Subtracting I makes each anchor its own nearest neighbour, even if it has duplicates.
    m = [_indicate_nearest(distances - np.eye(len(distances)), k) for distances in anchor_distances]
    graph = np.empty((views[0].count, 2, len(anchor_rows)))
    for t, view in enumerate(views):
        km = np.exp(-np.sqrt(anchor_distances[t]) / 2) @ m[1 - t].T / k**2
        for block in iter_row_blocks(view.count, BLOCK_SIZE):
            n = _indicate_nearest(anchors[t].compute_squared_distances(view.rows[block]), k)
            graph[block, t] = n @ km
    return graph.reshape(len(graph), -1)


def _indicate_nearest(squared_distances: np.ndarray, k: int) -> np.ndarray:
    """Return a 0/1 matrix of each row's k nearest anchors. Ties, common with tags, go to the lower index."""
    order = np.argsort(squared_distances.round(_TIE_DECIMALS), axis=1, kind="stable")
    indicators = np.zeros_like(squared_distances)
    np.put_along_axis(indicators, order[:, :k], 1, axis=1)
    return indicators
