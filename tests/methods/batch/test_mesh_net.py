"""MESH-Net's gradients, item codes and memoization."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from oscmfh import MESH, evaluate
from oscmfh.data.chunk import Chunk
from oscmfh.methods.batch.mesh_net import MESHNet, Network
from tests.support import make_small_dataset


def test_gradients_match_finite_differences():
    rng, pairs = np.random.default_rng(0), make_small_dataset().train
    network = Network(pairs.image, pairs.labels, hidden_size=6, epoch_count=1, rng=rng)
    network.parameters = [rng.normal(0, 0.3, values.shape) for values in network.parameters]
    inputs, labels = rng.normal(size=(9, 13)), pairs.labels[:9]

    def compute_loss(w_1, b_1, w_2, b_2):
        p = special.expit(np.maximum(inputs @ w_1 + b_1, 0) @ w_2 + b_2)
        return -np.log(np.where(labels, p, 1 - p)).sum() / 9

    for index, gradient in enumerate(network.compute_gradients(inputs, labels)):
        perturbed, step = list(network.parameters), 1e-7 * rng.normal(size=gradient.shape)
        perturbed[index] = perturbed[index] + step
        assert_allclose(
            compute_loss(*perturbed) - compute_loss(*network.parameters), np.vdot(gradient, step), rtol=1e-3
        )


def test_query_codes_equal_mesh_and_training_items_score_higher():
    rng, data = np.random.default_rng(0), make_small_dataset(rows=600)
    image, text, labels = rng.normal(size=(600, 100)), data.train.text, data.train.labels
    mesh, net = MESH(bits=16).fit(image, text, labels), MESHNet(bits=16, passes=40).fit(image, text, labels)
    queries = mesh.encode(data.queries.text, "text")
    assert_array_equal(net.encode(data.queries.text, "text"), queries)
    mesh_map, net_map = (
        evaluate(queries, model.encode_items(image, "image"), data.queries.labels, labels, "map")["map"]
        for model in (mesh, net)
    )
    assert net_map > mesh_map + 0.05


def test_code_lengths_share_networks_without_changing_codes():
    data = make_small_dataset()
    chunk, settings = Chunk(data.train), [{"bits": 8}, {"bits": 16}, {"bits": 16, "passes": 2}, {"seed": 1}]
    methods = [MESHNet(**{"hidden": 8, "passes": 1} | overrides) for overrides in settings]
    for method in methods:
        method.learn(chunk)
    networks = [method.hash_functions()[0].network for method in methods]
    assert [network is networks[0] for network in networks] == [True, True, False, False]
    independent = MESHNet(**methods[1].get_params()).fit(data.train.image, data.train.text, data.train.labels)
    assert_array_equal(
        *(model.encode_items(data.queries.text, "text") for model in (independent, methods[1]))
    )
