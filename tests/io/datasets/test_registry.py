import threading
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pytest

from oscmfh import InputError, load_dataset
from oscmfh.io.datasets import download
from oscmfh.io.datasets.registry import DatasetNotFoundError, get_pending_download_shape, list_dataset_names
from tests.io.datasets.servers import serve_datasets_locally
from tests.io.writers import make_random_arrays, write_arrays


@pytest.fixture
def server(tmp_path, monkeypatch):
    content = write_arrays(tmp_path, make_random_arrays(), "v5").read_bytes()
    with serve_datasets_locally(monkeypatch, tmp_path / "cache", content) as state:
        yield state


def list_cached_files(tmp_path):
    return [path.name for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(("name", "file"), [("Wiki", "wikiData.mat"), ("MIRFlickr", "mirflickr25k.mat")])
def test_dataset_is_downloaded_once_and_verified(server, tmp_path, name, file):
    progress_calls = []
    data = load_dataset(name, progress=lambda *step: progress_calls.append(step))
    assert progress_calls[-1] == (len(server.body), len(server.body))
    assert load_dataset(name).content_hash == data.content_hash
    assert (server.request_count, list_cached_files(tmp_path)) == (1, [file])
    assert (data.name, data.is_papers) == (name.lower(), False)
    assert f"not the paper's {name} data" in data.description
    assert str(tmp_path) not in data.description


@pytest.mark.parametrize("name", ["wiki", "mirflickr"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"body": b"MATLAB" * 100_000}, "wrong checksum"),
        ({"body": b"MATLAB"}, "interrupted after 6 of"),
        ({"status": 404}, "Not Found"),
        ({"status": None}, "closed"),
    ],
    ids=["wrong content", "truncated", "not found", "no response"],
)
def test_failed_download_leaves_no_file_and_reports_url_and_path(server, tmp_path, name, fault, reason):
    vars(server).update(fault)
    with pytest.raises(
        DatasetNotFoundError, match=rf"{reason}.* Save http://127\S+ as {tmp_path}/cache/{name}/"
    ):
        load_dataset(name)
    assert list_cached_files(tmp_path) == []


def test_interrupted_download_is_retried(server, tmp_path):
    content = server.body

    def truncate_first_two_responses():
        server.body = content[:100] if server.request_count <= 2 else content

    server.on_request = truncate_first_two_responses
    load_dataset("wiki")
    assert server.paths == ["/wiki"] * 3
    assert (tmp_path / "cache/wiki/wikiData.mat").read_bytes() == content


def test_mirrors_are_tried_in_order(server, tmp_path):
    content = server.body

    def serve_only_second_mirror():
        server.status = 404 if server.request_count == 1 else 200
        server.body = content if server.request_count == 3 else content[::-1]

    server.on_request = serve_only_second_mirror
    load_dataset("mirflickr")
    assert server.paths == ["/mirflickr", "/mirflickr/mirror-0", "/mirflickr/mirror-1"]
    assert (tmp_path / "cache/mirflickr/mirflickr25k.mat").read_bytes() == content


def test_unresponsive_server_times_out(server, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    finished = threading.Event()
    server.on_request, server.status = lambda: finished.wait(5), None
    with pytest.raises(DatasetNotFoundError, match="timed out"):
        load_dataset("wiki")
    finished.set()


def test_file_created_during_download_is_preserved(server, tmp_path):
    (tmp_path / "cache/wiki").mkdir(parents=True)
    server.on_request = lambda: write_arrays(
        tmp_path / "cache/wiki", make_random_arrays(50), "v5", "wikiData"
    )
    assert len(load_dataset("wiki").train) == 45
    assert list_cached_files(tmp_path) == ["wikiData.mat"]


def test_unregistered_file_name_is_ignored(server, tmp_path):
    (tmp_path / "cache/nuswide").mkdir(parents=True)
    write_arrays(tmp_path / "cache/nuswide", make_random_arrays(), "v5", "top10")
    with pytest.raises(DatasetNotFoundError, match=r"nuswide\.h5.*oscmfh data prepare nuswide"):
        load_dataset("nuswide")


def test_unsplit_file_gets_query_count_of_table_1(server, tmp_path):
    (tmp_path / "cache/wiki").mkdir(parents=True)
    content = {"image": np.ones((2866, 128)), "text": np.ones((2866, 10)), "labels": np.arange(2866) % 10}
    write_arrays(tmp_path / "cache/wiki", content, "v5", "wikiData")
    data = load_dataset("wiki")
    assert (len(data.queries), data.chunk_size) == (693, 200)


def test_generated_dataset_is_labelled_as_generated():
    data = load_dataset("Generated-Wiki")
    assert data.name in list_dataset_names()
    assert (data.description, data.is_papers) == ("generated data", False)
    with pytest.raises(InputError, match="its own split"):
        load_dataset("demo", queries=5)


def test_misspelt_name_suggests_closest_match():
    with pytest.raises(InputError, match="did you mean 'mirflickr'"):
        load_dataset("mirflicker")


@pytest.fixture
def delays(monkeypatch):
    """The arguments of the downloader's calls to `sleep`, on a clock that is fixed at 0."""
    delays = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=delays.append, time=lambda: 0))
    return delays


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("retry_after", "expected_delays"),
    [("7", [7, 7]), (formatdate(30, usegmt=True), [30, 30]), (None, [2, 4]), ("soon", [2, 4])],
)
def test_transient_status_is_retried_after_delay(server, delays, status, retry_after, expected_delays):
    server.headers = {"Retry-After": retry_after} if retry_after else {}
    server.on_request = lambda: setattr(server, "status", status if server.request_count < 3 else 200)
    load_dataset("wiki")
    assert (server.paths, delays) == (["/wiki"] * 3, expected_delays)


@pytest.mark.parametrize(("retry_after", "attempt_count"), [("1", 3), ("3600", 1)])
def test_retries_are_bounded_and_reach_every_mirror(server, delays, retry_after, attempt_count):
    server.status, server.headers = 429, {"Retry-After": retry_after}
    with pytest.raises(DatasetNotFoundError, match="HTTP 429"):
        load_dataset("mirflickr")
    paths = ["/mirflickr", *(f"/mirflickr/mirror-{index}" for index in range(3))]
    assert server.paths == [path for path in paths for _ in range(attempt_count)]
    assert delays == [1] * 4 * (attempt_count - 1)


def test_pending_download_shape_makes_no_request(server):
    assert get_pending_download_shape("Wiki").train_count == 2173
    assert [get_pending_download_shape(name) for name in ("demo", "mscoco", "mine.h5")] == [None] * 3
    assert server.request_count == 0
    load_dataset("wiki")
    assert get_pending_download_shape("wiki") is None
