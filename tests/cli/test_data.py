import shutil

import numpy as np
import pytest

from oscmfh import load_dataset
from oscmfh.data.dataset import split_query_rows
from oscmfh.io.datasets import nuswide
from tests.io.datasets.servers import serve_datasets_locally
from tests.io.writers import assert_pairs_equal
from tests.support import run_cli


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with serve_datasets_locally(monkeypatch, tmp_path / "cache", b"the published file") as state:
        yield state


@pytest.fixture
def distribution(tmp_path, monkeypatch):
    """Twelve concepts in 60 lines. The last two are the rarest, and alone in the last ten lines."""
    monkeypatch.setattr(nuswide, "_BLOCK_LINES", 7)
    rng = np.random.default_rng(0)
    image, text = rng.integers(0, 400, (60, 500)), rng.random((60, 1000)) < 0.01
    indicators = np.zeros((60, 12), int)
    for concept in range(10):
        indicators[rng.permutation(50)[: 20 - concept], concept] = 1
    indicators[50:, 10:] = 1
    files = {"Low_Level_Features/BoW_int.dat": (image, " "), "NUS_WID_Tags/AllTags1k.txt": (text, "\t")}
    files |= {f"Groundtruth/AllLabels/Labels_c{99 - n}.txt": (indicators[:, n], " ") for n in range(12)}
    for name, (values, delimiter) in files.items():
        path = tmp_path / "distribution" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, values, "%d", delimiter, newline=f"{delimiter}\r\n")
    is_labelled = indicators[:, :10].any(axis=1)
    # Named classes are loaded in the order of their names, and these count down from c99.
    return image[is_labelled], text[is_labelled], indicators[is_labelled, :10][:, ::-1]


def test_fetch_downloads_and_list_shows_file(server):
    assert "on disk" not in run_cli("data", "list").output
    assert "its checksum is correct" in run_cli("data", "fetch", "WIKI").output
    assert run_cli("data", "list").output.count("on disk") == 1
    assert server.request_count == 1


def test_fetch_preserves_existing_file(server, tmp_path):
    path = tmp_path / "cache/wiki/wikiData.mat"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"mine")
    assert "differs from the published file" in run_cli("data", "fetch", "wiki").output
    assert (path.read_bytes(), server.request_count) == (b"mine", 0)


@pytest.mark.parametrize(
    ("name", "message"), [("mscoco", "cocodataset.org"), ("wikki", "did you mean 'wiki'")]
)
def test_fetch_rejects_unknown_or_undownloadable_dataset(name, message):
    assert message in run_cli("data", "fetch", name, status=2).stderr


def test_prepare_converts_nuswide(distribution, tmp_path):
    assert "this is not its data" in run_cli("data", "prepare", "nuswide", tmp_path / "distribution").output
    _, train = split_query_rows(len(distribution[0]), 5)
    assert_pairs_equal(load_dataset("nuswide", queries=5).train, *(values[train] for values in distribution))
    assert (
        "exists already" in run_cli("data", "prepare", "nuswide", tmp_path / "distribution", status=2).stderr
    )


def test_prepare_reads_zip_archives(distribution, tmp_path):
    shutil.make_archive(tmp_path / "zips/all", "zip", tmp_path / "distribution")
    run_cli("data", "prepare", "nuswide", tmp_path / "zips", "--out", tmp_path / "mine.h5")
    _, train = split_query_rows(len(distribution[0]), 5)
    data = load_dataset(tmp_path / "mine.h5", queries=5)
    assert_pairs_equal(data.train, *(values[train] for values in distribution))


def test_prepare_follows_cyclic_symlinks(distribution, tmp_path):
    (tmp_path / "links").mkdir()
    for directory in (tmp_path / "distribution").iterdir():
        (tmp_path / "links" / directory.name).symlink_to(directory)
    (tmp_path / "links/again").symlink_to(tmp_path / "links")
    assert (
        f"Wrote {len(distribution[0])} rows"
        in run_cli("data", "prepare", "nuswide", tmp_path / "links").output
    )


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        ("AllTags1k.txt", lambda lines: lines[:-1], "has 59 lines, but the labels have 60"),
        ("AllTags1k.txt", lambda lines: lines * 2, "has 120 lines, but the labels have 60"),
        (
            "BoW_int.dat",
            lambda lines: [*lines[:-1], "1 2"],
            "each line from 57 on must have 500 integers",
        ),
        ("Labels_c99.txt", lambda lines: lines[:-1], "has 59 lines"),
        ("Labels_c99.txt", lambda lines: [], "is empty"),
    ],
)
def test_prepare_rejects_corrupt_distribution(distribution, tmp_path, file, corrupt, message):
    (path,) = tmp_path.rglob(file)
    path.write_text("\n".join(corrupt(path.read_text().splitlines())))
    error = run_cli("data", "prepare", "nuswide", tmp_path / "distribution", status=2).stderr
    assert file in error and message in error
    assert not list(tmp_path.glob("cache/nuswide/*"))


def test_prepare_error_names_missing_file(tmp_path):
    assert "contains no BoW_int.dat" in run_cli("data", "prepare", "nuswide", tmp_path, status=2).stderr
