"""Format-1 indexes that oscmfh 0.1.0 wrote load completely and continue training."""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

from oscmfh import Index, InputError
from tests.index.format_1 import write as old
from tests.index.support import CLASS_IDS, IMAGE, TEXT, add_rows, parametrize_methods
from tests.support import run_cli

DIRECTORY = Path(old.__file__).parent


@parametrize_methods
def test_small_index_loads_and_continues_training(tmp_path, method):
    """Each file has rows 0–39 as pairs and 40–49 as unlabelled images, except row 3."""
    shutil.copy(DIRECTORY / f"version-1-{method}.h5", tmp_path / "old.h5")
    with Index.open(tmp_path / "old.h5") as index:
        assert index.codes()[1].tolist() == [row for row in range(50) if row != 3]
        assert (CLASS_IDS[index.search(TEXT[100:112], "text", k=5)[1]] == CLASS_IDS[100:112, None]).all()
        add_rows(index, range(50, 110))
    assert (
        CLASS_IDS[Index.open(index.path).search(IMAGE[200:212], "image")[1]] == CLASS_IDS[200:212, None]
    ).all()


def test_save_erases_buffered_anchor_rows(tmp_path):
    path = tmp_path / "old.h5"
    path.write_bytes(lzma.decompress((DIRECTORY / "waiting.h5.xz").read_bytes()))
    assert old.IMAGE[0].tobytes() in path.read_bytes()
    assert [Index.open(path).info()[key] for key in ("format version", "rows kept as anchors")] == [1, 30]
    with Index.open(path) as index:
        index.remove(1, old.IMAGE[1], old.TEXT[1])
    assert old.IMAGE[0].tobytes() not in path.read_bytes() and "rows kept as anchors" not in index.info()
    assert Index.open(path).search(old.TEXT[56], "text", 6)[1].tolist() == [[2, 8, 14, 20, 26, 32]]


def test_anchored_index_with_unlabelled_and_removed_items(tmp_path):
    path, info = tmp_path / "old.h5", json.loads((DIRECTORY / "anchored.json").read_text())
    path.write_bytes(lzma.decompress((DIRECTORY / "anchored.h5.xz").read_bytes()))
    index = Index.open(path)
    codes, ids = index.codes()
    assert (codes.tobytes().hex(), ids.tolist(), index.classes) == (
        info["codes"],
        info["ids"],
        info["classes"],
    )
    assert [hits.tolist() for hits in index.search(old.TEXT[:6], "text", 5)] == [
        info["distances"],
        info["found"],
    ]
    labelled = [id_ for id_ in info["ids"][1:] if id_ % 6 == 2 and not 1100 <= id_ < 1120]
    assert sorted(index.search(old.TEXT[0], "text", 2000, labels="kind 2")[1][0]) == labelled
    assert "To erase them" in run_cli("index", "info", path).stdout

    new = np.random.default_rng(5).normal(size=(1, 21)) + np.random.default_rng(6).normal(0, 0.3, (40, 21))
    with index:
        with pytest.raises(InputError, match="id 1090 differ from those"):
            index.remove([8, 1090], old.IMAGE[[8, 11]], old.TEXT[[8, 10]])
        index.remove([8, 1090], old.IMAGE[[8, 10]], old.TEXT[[8, 10]])
        index.remove("early")
        index.add(range(2000, 2030), new[:30, :12], new[:30, 12:], ["a new kind"] * 30)
    index = Index.open(path)
    assert (len(index), index.info()["rows kept as anchors"]) == (len(ids) + 27, 1000)
    assert b"only here" not in path.read_bytes()
    assert (index.search(new[30:, 12:], "text", 30)[1] >= 2000).all()
    # Class 3 has about 180 pairs, and the unlabelled images 1107, 1113 and 1119.
    assert {1107, 1113, 1119} <= set(index.search(old.TEXT[3], "text", 190)[1][0].tolist())
