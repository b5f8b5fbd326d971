"""The batch methods on Wiki, under the DSMFH poster's protocol: full-ranking mAP, in file order."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from oscmfh import evaluate, make_method
from oscmfh.data.features import MODALITIES
from tests.support import compute_mean_scores, fit_stream

CODE_LENGTHS = (24, 48, 96, 128)
SEED_COUNT = 10

# Table I of the poster: [image queries, text queries], with one score per code length.
POSTER = {
    "cmfh": [[0.2093, 0.2320, 0.2357, 0.2407], [0.4936, 0.5246, 0.5317, 0.5416]],
    "scm": [[0.1496, 0.1511, 0.1501, 0.1509], [0.5354, 0.5443, 0.5423, 0.5427]],
    "fsh": [[0.1539, 0.1586, 0.1636, 0.1645], [0.4869, 0.5129, 0.5245, 0.5256]],
    "gsfh": [[0.2499, 0.2809, 0.2940, 0.2823], [0.6041, 0.6027, 0.6300, 0.6331]],
    "lcmfh": [[0.3512, 0.3603, 0.3752, 0.3752], [0.7073, 0.7369, 0.7400, 0.7315]],
    "dsmfh-kernel": [[0.3553, 0.3688, 0.3921, 0.3841], [0.7257, 0.7526, 0.7554, 0.7564]],
}
# The scores of an independent prototype of linear DSMFH and of the SDMFH stand-in; not published scores.
PROTOTYPE = [[0.346, 0.358, 0.363, 0.365], [0.707, 0.720, 0.726, 0.726]]

parametrize_bits = pytest.mark.parametrize("bits", CODE_LENGTHS)


def get_expected_scores(table, bits):
    return np.array(table)[:, CODE_LENGTHS.index(bits)]


def score_cross_modal(name, wiki, seeds=SEED_COUNT, **parameters):
    return compute_mean_scores(name, wiki, len(wiki.train), seeds, "map", "file", **parameters)


def train_method(name, wiki, **parameters):
    return fit_stream(make_method(name, **parameters), wiki.train, len(wiki.train))


def score_same_modality(method, wiki):
    """Return the mAP of [image→image, text→text]."""
    splits, scores = (wiki.queries, wiki.train), []
    for modality in MODALITIES:
        codes = [method.encode(getattr(split, modality), modality) for split in splits]
        scores.append(evaluate(*codes, wiki.queries.labels, wiki.train.labels, "map")["map"])
    return scores


@parametrize_bits
@pytest.mark.parametrize("name", ["cmfh", "gsfh", "lcmfh", "dsmfh-kernel"])
def test_scores_match_poster(wiki, name, bits):
    parameters = {"anchors": 50} if name == "gsfh" else {}
    assert_allclose(
        score_cross_modal(name, wiki, bits=bits, **parameters),
        get_expected_scores(POSTER[name], bits),
        atol=0.03,
    )


@parametrize_bits
@pytest.mark.parametrize("name", ["dsmfh", "sdmfh"])
def test_dsmfh_and_sdmfh_scores_match_prototype(wiki, name, bits):
    assert_allclose(score_cross_modal(name, wiki, bits=bits), get_expected_scores(PROTOTYPE, bits), atol=0.02)


@parametrize_bits
def test_scm_same_modality_scores_match_poster(wiki, bits):
    scores = score_same_modality(train_method("scm", wiki, bits=bits), wiki)
    assert_allclose(scores, get_expected_scores(POSTER["scm"], bits), atol=0.00005 if bits == 24 else 0.02)


def test_scm_cross_modal_scores_match_released_code(wiki):
    assert_allclose(score_cross_modal("scm", wiki, seeds=1, bits=24), [0.2366, 0.2426], atol=0.00005)


@parametrize_bits
def test_fsh_same_modality_scores_match_poster(wiki, bits):
    scores = [
        score_same_modality(train_method("fsh", wiki, bits=bits, seed=seed), wiki)
        for seed in range(SEED_COUNT)
    ]
    assert_allclose(np.mean(scores, axis=0), get_expected_scores(POSTER["fsh"], bits), atol=0.03)


def test_dsmfh_and_sdmfh_assign_one_code_per_class(wiki):
    codes = train_method("dsmfh", wiki, bits=48).database_codes()
    assert len(np.unique(codes, axis=0)) == wiki.train.labels.shape[1]
    assert_array_equal(codes, train_method("sdmfh", wiki, bits=48).database_codes())


def test_dsmfh_unit_weights_reduce_scores(wiki):
    unit_weight_scores = score_cross_modal(
        "dsmfh", wiki, seeds=2, bits=48, alpha=1, beta=1, gamma=1, delta=0, rho=0
    )
    assert (unit_weight_scores < score_cross_modal("dsmfh", wiki, seeds=2, bits=48) - 0.05).all()
