"""MESH-Net: MESH with a small neural network that encodes database items from their features.

Query codes and learned codes are those of MESH. The network trains for many epochs and memorises much of its
training labels, which raises the scores if training rows make up most of an encoded database.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from oscmfh.data.chunk import Chunk
from oscmfh.data.features import Features, iter_row_blocks, to_dense
from oscmfh.methods.base import About, Basis, HashFunction
from oscmfh.methods.batch.base import BatchMethod, Trained
from oscmfh.methods.online.mesh import MESH
from oscmfh.methods.online.mesh.features import BLOCK_ROWS, RandomFeatures, count_output_features
from oscmfh.methods.online.mesh.query import QueryEncoder
from oscmfh.methods.parameters import parameter
from oscmfh.methods.sharing import shared
from oscmfh.methods.state import Schema, State
from oscmfh.utils.jit import compiled

_BATCH_SIZE = 256
_LEARNING_RATE = 2e-3
# Adam's decay rates for the first and second moments of the gradient.
_BETA_1, _BETA_2 = 0.9, 0.99


class Network(State):
    """The classifier σ(relu(xW₁ + b₁)W₂ + b₂), where x is MESH's linear block, partially standardised."""

    saved_as = Schema(
        "mesh_network",
        {"feature_map": "feature_map", "mean": "mean", "spread": "scale", "layers": "parameters"},
    )

    def __init__(
        self,
        rows: Features,
        labels: np.ndarray,
        hidden_size: int,
        epoch_count: int,
        rng: np.random.Generator,
    ) -> None:
        self.feature_map = RandomFeatures(rows.shape[1], seed=0)
        inputs = np.empty((len(labels), self.feature_map.linear_count), np.float32)
        for block in iter_row_blocks(len(inputs), BLOCK_ROWS):
            inputs[block] = self._map_features(rows[block])
        self.mean, std = inputs.mean(axis=0), inputs.std(axis=0)
        self.scale = np.sqrt((std + 0.01 * std.mean()) * std.mean()) + np.float32(1e-9)
        inputs -= self.mean
        inputs /= self.scale

        input_size, class_count = inputs.shape[1], labels.shape[1]
        initial_values = [
            rng.standard_normal((input_size, hidden_size)) / input_size**0.5,
            np.zeros(hidden_size),
            np.zeros((hidden_size, class_count)),
            special.logit(labels.mean(axis=0).clip(1e-4, 1 - 1e-4)),
        ]
        self.parameters = [values.astype(np.float32) for values in initial_values]
        self._run_adam(inputs, labels, epoch_count, rng)

    def compute_gradients(self, inputs: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
        """Return the gradients of the mean cross-entropy per row, in the order of `parameters`."""
        hidden, probabilities = self._run_forward_pass(inputs)
        logit_gradient = (probabilities - labels) / len(inputs)
        hidden_gradient = np.where(hidden > 0, logit_gradient @ self.parameters[2].T, 0)
        return [
            inputs.T @ hidden_gradient,
            hidden_gradient.sum(axis=0),
            hidden.T @ logit_gradient,
            logit_gradient.sum(axis=0),
        ]

    def predict_classes(self, rows: Features) -> np.ndarray:
        """Return the class probabilities, as rows × classes."""
        return self._run_forward_pass((self._map_features(rows) - self.mean) / self.scale)[1]

    def _run_adam(
        self, inputs: np.ndarray, labels: np.ndarray, epoch_count: int, rng: np.random.Generator
    ) -> None:
        """Train with Adam (Kingma and Ba, 2015). The learning rate decays linearly over the second half."""
        moments = [np.zeros((2, values.size), np.float32) for values in self.parameters]
        batch_count = -(-len(inputs) // _BATCH_SIZE)
        for epoch in range(epoch_count):
            batches = np.array_split(rng.permutation(len(inputs)), batch_count)
            for step, batch in enumerate(batches, start=epoch * batch_count):
                rate = _LEARNING_RATE * min(1, 2 * (1 - step / (epoch_count * batch_count)))
                rate *= (1 - _BETA_2 ** (step + 1)) ** 0.5 / (1 - _BETA_1 ** (step + 1))
                gradients = self.compute_gradients(inputs[batch], labels[batch])
                for values, (first, second), gradient in zip(
                    self.parameters, moments, gradients, strict=True
                ):
                    _apply_adam_update(values.ravel(), first, second, gradient.ravel(), np.float32(rate))

    def _run_forward_pass(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the hidden activations and the class probabilities."""
        w_1, b_1, w_2, b_2 = self.parameters
        hidden = np.maximum(inputs @ w_1 + b_1, 0)
        return hidden, special.expit(hidden @ w_2 + b_2)

    def _map_features(self, rows: Features) -> np.ndarray:
        return to_dense(self.feature_map(rows, include_fourier=False).linear)


@compiled
def _apply_adam_update(
    weights: np.ndarray,
    first_moments: np.ndarray,
    second_moments: np.ndarray,
    gradients: np.ndarray,
    learning_rate: np.float32,
) -> None:
    """Update `weights` and both moments in one fused pass. In numpy this took longer than the gradients."""
    first_rate, second_rate = np.float32(1 - _BETA_1), np.float32(1 - _BETA_2)
    for i in range(len(weights)):
        gradient = gradients[i]
        first_moments[i] += first_rate * (gradient - first_moments[i])
        # The small constant avoids denormal numbers, which are slow.
        second_moments[i] += second_rate * (gradient * gradient + np.float32(1e-16) - second_moments[i])
        weights[i] -= learning_rate * first_moments[i] / np.sqrt(second_moments[i])


class NetworkEncoder(HashFunction):
    """One modality's encoders: MESH's hash function for queries, and a network for database items."""

    saved_as = Schema("mesh_net_coder", {"queries": "query_encoder", "network": "network"})

    def __init__(self, query_encoder: QueryEncoder, network: Network) -> None:
        self.query_encoder, self.network = query_encoder, network

    def __call__(self, features: Features) -> np.ndarray:
        return self.query_encoder(features)

    def encode_items(self, features: Features) -> np.ndarray:
        return self.query_encoder.optimizer.codebook.encode(self.network.predict_classes(features))


class MESHNet(BatchMethod):
    """MESH with a neural network for `encode_items`. It stores its rows, and cannot merge or unlearn."""

    about = About("MESH-Net", "A batch variant of MESH, described in docs/mesh.md", Basis.OWN)
    takes_sparse = True
    saved_as = Schema("mesh_net")

    hidden: int = parameter(512, "number of hidden units in each modality's network", ge=1, le=16_384)
    passes: int = parameter(20, "number of training epochs", ge=1)

    def memory_needed(self, widths: Sequence[int], rows: int) -> int:
        """Add two float32 copies of the dense inputs and five of the first layer to MESH's estimate."""
        input_size = max(count_output_features(feature_count)[0] for feature_count in widths)
        return MESH().memory_needed(widths, rows) + 4 * input_size * (2 * rows + 5 * self.hidden)

    def _train(self, chunk: Chunk, rng: np.random.Generator) -> Trained:
        mesh = MESH(bits=self.bits, seed=self.seed, trust_labels=True)
        mesh.learn(chunk)
        # MESH's codebook covers only the non-empty classes. With no labels, one row keeps shapes valid.
        labels = chunk.pairs.labels[:, chunk.pairs.labels.any(axis=0)]
        indices = np.flatnonzero(labels.any(axis=1)) if labels.size else np.arange(1)
        networks = shared(
            ("mesh networks", self.seed, self.hidden, self.passes),
            lambda: [
                Network(view.rows[indices], labels[indices], self.hidden, self.passes, rng)
                for view in chunk.views
            ],
        )
        encoders: list[HashFunction] = []
        for query_encoder, network in zip(mesh.hash_functions(), networks, strict=True):
            assert isinstance(query_encoder, QueryEncoder)
            encoders.append(NetworkEncoder(query_encoder, network))
        return Trained(encoders, [mesh.database_codes()])

    def _encode_item_block(self, features: Features, modality: int) -> np.ndarray:
        encoder = self.hash_functions()[modality]
        assert isinstance(encoder, NetworkEncoder)
        return encoder.encode_items(features)
