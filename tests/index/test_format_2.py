"""Format-2 indexes of commit f05a25e load completely, give the same results, and continue training."""

import json
import lzma
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from oscmfh import Index
from tests.index.format_2 import write as fixture
from tests.index.format_2.write import CLASS_IDS, IMAGE, LABELS, TEXT

DIRECTORY = Path(fixture.__file__).parent
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())

pytestmark = pytest.mark.parametrize("name", fixture.OPTIONS)


@pytest.fixture
def index(tmp_path, name):
    path = tmp_path / "index.h5"
    path.write_bytes(lzma.decompress((DIRECTORY / f"{name}.h5.xz").read_bytes()))
    return Index.open(path)


def test_contents_and_search_results_are_unchanged(index, name):
    results, expected = fixture.collect_results(index), EXPECTED[name]
    assert (results["ids"], results["codes"]) == (expected["ids"], expected["codes"])
    parameters = results["info"].pop("parameters")
    assert parameters.items() >= expected["info"]["parameters"].items()
    assert (results["info"] | {"parameters": expected["info"]["parameters"]}).items() >= expected[
        "info"
    ].items()
    assert index.photo("café") == index.path.parent / "album/café.jpg"
    for search, (distances, ids) in expected["searches"].items():
        modality, likeness = search.split()
        if likeness == "0":
            assert results["searches"][search] == [distances, ids]
        elif likeness == "1":
            # That commit did not calibrate the two modalities, so each item is searched alone.
            for query, *hits in zip(
                {"image": IMAGE, "text": TEXT}[modality][fixture.QUERY_ROWS], ids, distances, strict=True
            ):
                for id_, distance in zip(*hits, strict=True):
                    assert_allclose(
                        index.search(query, modality, likeness=1, ids=id_)[0], distance, rtol=1e-4
                    )


def test_training_continues(index, name):
    new_image, new_text = -IMAGE[CLASS_IDS == 0], -TEXT[CLASS_IDS == 0]
    with index:
        index.remove(7, *((IMAGE[7], TEXT[7]) if name.startswith("mesh") else ()))
        index.add(range(110, 190), IMAGE[110:190], TEXT[110:190], LABELS[110:190])
        index.add(range(1000, 1040), new_image[:40], new_text[:40], ["new class"] * 40)
    index = Index.open(index.path)
    assert len(index) == len(EXPECTED[name]["ids"]) + 119
    assert (index.search(new_text[40:], "text", 5, likeness=0)[1] >= 1000).mean() > 0.85
    hits = index.search(TEXT[[192, 193, 194]], "text", 20)[1].astype(int)
    assert (CLASS_IDS[hits] == CLASS_IDS[[192, 193, 194], None]).mean() > 0.95
