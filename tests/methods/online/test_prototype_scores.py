"""The online baselines on real data, against mAP@100 scores of independent numpy prototypes."""

import pytest
from numpy.testing import assert_allclose

from tests.support import compute_mean_scores

# Image→text, then text→image, at 16, 32, 64 and 128 bits.
WIKI_SCORES = [
    ("ocmh", {}, (0.170, 0.183, 0.190, 0.184), (0.603, 0.616, 0.630, 0.625)),
    ("ocmh", {"side": "target"}, (0.175, 0.205, 0.204, 0.177), (0.193, 0.235, 0.258, 0.254)),
    ("ocmfh", {}, (0.233, 0.241, 0.250, 0.253), (0.593, 0.596, 0.610, 0.615)),
    ("olsh", {}, (0.256, 0.263, 0.270, 0.272), (0.650, 0.649, 0.640, 0.640)),
    ("fomh", {}, (0.237, 0.234, 0.244, 0.245), (0.585, 0.606, 0.619, 0.628)),
    ("oash", {}, (0.234, 0.249, 0.258, 0.265), (0.630, 0.640, 0.647, 0.650)),
    ("doch", {}, (0.255, 0.261, 0.267, 0.264), (0.652, 0.649, 0.650, 0.644)),
    ("lemon", {}, (0.210, 0.224, 0.227, 0.240), (0.634, 0.637, 0.638, 0.642)),
]
# The same at 16 and 64 bits.
EDGES_SCORES = [
    ("ocmh", {}, (0.622, 0.639), (0.640, 0.712)),
    ("ocmh", {"side": "target"}, (0.614, 0.650), (0.620, 0.625)),
    ("ocmfh", {}, (0.632, 0.635), (0.659, 0.695)),
    ("olsh", {}, (0.658, 0.666), (0.808, 0.810)),
    ("fomh", {}, (0.647, 0.706), (0.683, 0.758)),
    ("oash", {}, (0.751, 0.775), (0.863, 0.893)),
    ("doch", {}, (0.814, 0.824), (0.877, 0.892)),
    ("lemon", {}, (0.786, 0.800), (0.893, 0.902)),
]


def parametrize_by_cell(table, code_lengths):
    return pytest.mark.parametrize(
        ("name", "parameters", "bits", "expected"),
        [
            pytest.param(
                name, parameters, bits, expected, id="-".join([name, *parameters.values(), str(bits)])
            )
            for name, parameters, *rows in table
            for bits, *expected in zip(code_lengths, *rows, strict=True)
        ],
    )


@parametrize_by_cell(WIKI_SCORES, (16, 32, 64, 128))
def test_wiki_scores_match_prototype(wiki, name, parameters, bits, expected):
    assert_allclose(
        compute_mean_scores(name, wiki, 200, 10, bits=bits, **parameters), expected, atol=0.03, rtol=0
    )


@parametrize_by_cell(EDGES_SCORES, (16, 64))
def test_edges_scores_match_prototype(edges, name, parameters, bits, expected):
    assert_allclose(
        compute_mean_scores(name, edges, 2000, 2, bits=bits, **parameters), expected, atol=0.04, rtol=0
    )
