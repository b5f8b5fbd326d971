"""`index add`, `sync` and `search` with photos and sentences."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

from oscmfh import Index
from oscmfh.encoders.encoder import Encoder
from oscmfh.index.items import PhotoRecord
from oscmfh.index.sync import read_directory_source, sync_photos
from tests.encoders.models import save_tiny_joint_model
from tests.support import run_cli

PHOTO_IDS = [f"album/trip/{number}.png" for number in range(5)]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """The working directory, with an empty index on a tiny model and five photos under album/."""
    model = save_tiny_joint_model(tmp_path / "model")
    (tmp_path / "home/album/trip").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home")
    for seed, path in enumerate(PHOTO_IDS):
        write_photo(path, seed)
    run_cli("index", "create", "i.h5", "--model", model)
    return tmp_path / "home"


@pytest.fixture
def encoded_names(monkeypatch):
    """The file names that the encoder receives."""
    names, original = [], Encoder.iter_image_batches

    def record_names(self, photos):
        names.extend(photo.name for photo in photos)
        return original(self, photos)

    monkeypatch.setattr(Encoder, "iter_image_batches", record_names)
    return names


def write_photo(path, seed):
    from PIL import Image

    Image.fromarray(np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype="u1")).resize(
        (64, 48)
    ).save(path)


def update_index(action, source="album", status=0):
    return run_cli(
        "index", action, "i.h5", "--items" if source.endswith(".csv") else "--photos", source, status=status
    )


def update_from_table(action, text, status=0):
    Path("items.csv").write_text(text)
    return update_index(action, "items.csv", status)


def search_hits(*options):
    return json.loads(run_cli("index", "search", "i.h5", *options, "--format=json").stdout)


def search_ids(*options):
    return [hit["id"] for hit in search_hits(*options)]


def list_ids():
    return sorted(Index.open("i.h5").ids)


def test_directory_is_added_once_searched_and_moved(directory, tmp_path, monkeypatch):
    (directory / "album/broken.jpg").write_text("not a photo")
    result = update_index("add", status=2)
    assert "Added 5;" in result.stdout and "broken.jpg" in result.stderr
    (directory / "album/broken.jpg").unlink()
    assert "Added 0, unchanged 5" in update_index("add", str(directory / "album")).stdout

    monkeypatch.chdir(shutil.move(directory, tmp_path / "moved"))
    assert search_ids("--photo", PHOTO_IDS[3], "-k", 1) == [PHOTO_IDS[3]]
    assert len(search_ids("--words", "a beach", "--words", "a dog", "--html", "hits.html")) == 10
    assert (tmp_path / "moved/hits.html").read_text().count("data:image/jpeg") == 10
    result = run_cli("index", "search", "i.h5", "--words=a", "--html=i.h5", status=2)
    assert "not a results page" in result.stderr

    save_tiny_joint_model(tmp_path / "model", seed=1)
    assert "has changed" in run_cli("index", "search", "i.h5", "--words", "a beach", status=2).stderr


def test_table_with_blank_cells_and_html_escaping(directory):
    result = update_from_table(
        "add",
        "id,image,text,labels\n"
        "<script>alert(1)</script>,album/trip/0.png,a red door,door\n"
        "007,album/trip/1.png,,door;red\n"
        "8,album/trip/2.png,green hills,\n"
        "d,album/trip/3.png,the sea,sea\n",
    )
    assert "3 with a text and 3 with a label" in result.stdout
    info = Index.open("i.h5").info()
    # Classes are in insertion order, and the rows with a text are added first.
    assert (info["items"], info["labelled pairs"], info["classes"]) == (4, 2, ["door", "sea", "red"])
    assert search_ids("--words", "green hills", "--against", "text", "-k", 1) == [8]
    assert search_ids("--photo", PHOTO_IDS[1], "--label", "red") == ["007"]

    Path(PHOTO_IDS[3]).unlink()
    for _ in range(2):  # The second search replaces the page.
        search_ids("--words", '"><b>bold', "--html", "hits.html")
    page = (directory / "hits.html").read_text()
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;alert(1)" in page
    assert (page.count("data:image/jpeg"), page.count("cannot be read")) == (3, 1)


@pytest.mark.parametrize("action", ["add", "sync"])
def test_modified_photo_is_encoded_again_and_keeps_labels(action, encoded_names):
    update_index("add")
    with Index.open("i.h5") as index:
        index.set_labels(PHOTO_IDS[0], "favourite")
    shutil.copy(PHOTO_IDS[4], PHOTO_IDS[0])
    os.utime(PHOTO_IDS[1], (0, 0))
    assert "Added 0, replaced 1, unchanged 4" in update_index(action).stdout
    assert encoded_names[5:] == ["0.png"]
    assert sorted(search_ids("--photo", PHOTO_IDS[4], "-k", 2)) == [PHOTO_IDS[0], PHOTO_IDS[4]]
    assert Index.open("i.h5").get_labels(PHOTO_IDS[0]) == [{"favourite"}]


def test_table_without_ids_updates_photos_of_directory():
    update_index("add")
    Path("album/trip/items.csv").write_text("image,text,labels\n0.png,a red door,door\n1.png,,\n")
    assert "replaced 1, unchanged 1" in update_index("add", "album/trip/items.csv").stdout
    assert search_ids("--words", "a door", "--label", "door") == [PHOTO_IDS[0]]
    for source in ("album/trip/items.csv", "album"):
        assert "Added 0, unchanged" in update_index("add", source).stdout

    # Replacing the photo would lose its text.
    write_photo(PHOTO_IDS[0], seed=9)
    for action in ("add", "sync"):
        assert PHOTO_IDS[0] in update_index(action, status=2).stderr
    assert (Index.open("i.h5").classes, list_ids()) == (["door"], PHOTO_IDS)


@pytest.mark.parametrize(
    "row", ["a,album/trip/0.png,a blue door", "a,album/trip/0.png,", "b,album/trip/2.png,"]
)
def test_add_rejects_and_sync_applies_other_text_or_photo(directory, row):
    update_from_table("add", "id,image,text\na,album/trip/0.png,a red door\nb,album/trip/1.png,\n")
    result = update_from_table("add", f"id,image,text\n{row}\nc,album/trip/3.png,the sea\n", status=2)
    assert "Added 1 " in result.stdout and f"other ids\n  {row[0]}\n" in result.stderr
    assert Index.open("i.h5").photo("b") == directory / PHOTO_IDS[1]

    assert "replaced 1, removed 1, unchanged 1" in update_index("sync", "items.csv").stdout
    assert Index.open("i.h5").photo(row[0]) == directory / row.split(",")[1]
    assert "Added 0, unchanged 2;" in update_index("sync", "items.csv").stdout


def test_deleted_photo_is_marked_until_sync_and_renamed_photo_is_not_encoded(encoded_names):
    update_index("add")
    shutil.move(PHOTO_IDS[0], "query.png")
    shutil.move(PHOTO_IDS[1], "album/renamed.png")
    assert "Added 0, renamed 1, unchanged 3; i.h5 now has 5" in update_index("add").stdout
    assert len(encoded_names) == 5
    assert [hit["missing"] for hit in search_hits("--photo", "query.png")] == [True] + [False] * 4
    for output_format in ("table", "csv"):
        result = run_cli("index", "search", "i.h5", "--photo", "query.png", "--format", output_format)
        assert "missing" in result.stdout and "index sync" in result.stderr

    assert "removed 1, unchanged 4" in update_index("sync").stdout
    assert list_ids() == ["album/renamed.png", *PHOTO_IDS[2:]]
    assert "missing" not in search_hits("--photo", "query.png")[0]


def test_sync_follows_swapped_and_overwriting_renames(encoded_names):
    update_index("sync")
    with Index.open("i.h5") as index:
        index.set_labels(PHOTO_IDS, list("abcde"))
    for source, target in ((0, "swap"), (1, 0), ("swap", 1), (2, 3)):
        shutil.move(f"album/trip/{source}.png", f"album/trip/{target}.png")
    write_photo(PHOTO_IDS[2], seed=9)
    assert "Added 1, renamed 3, removed 1, unchanged 1" in update_index("sync").stdout
    assert encoded_names[5:] == ["2.png"]
    assert Index.open("i.h5").get_labels(PHOTO_IDS) == [{"b"}, {"a"}, set(), {"c"}, {"e"}]
    assert [search_ids("--photo", path, "-k", 1)[0] for path in PHOTO_IDS] == PHOTO_IDS


def test_sync_without_changes_loads_no_model_and_writes_nothing(tmp_path):
    update_index("sync")
    shutil.rmtree(tmp_path / "model")
    saved = Path("i.h5").read_bytes()
    assert "Added 0, unchanged 5" in update_index("sync").stdout
    assert Path("i.h5").read_bytes() == saved
    shutil.move("album/trip", "album/holiday")
    assert "renamed 5" in update_index("sync").stdout


@pytest.mark.parametrize("action", ["add", "sync"])
def test_symbolic_links_do_not_duplicate_photos(action, directory):
    Path("album/a-link.png").symlink_to(directory / PHOTO_IDS[0])
    update_index("add")
    Path("link").symlink_to("album")
    assert "Added 0, unchanged 5" in update_index(action, "link").stdout
    assert list_ids() == PHOTO_IDS


def test_unusable_source_never_empties_index():
    update_index("sync")
    for name in ("empty", "corrupt"):
        Path(name).mkdir()
    Path("corrupt/a.jpg").write_text("not a photo")
    for source in ("absent", "empty", "corrupt", "absent.csv"):
        update_index("sync", source, status=2)
    for text in ("", "image\n", "image\nunmounted/a.jpg\n"):
        update_from_table("sync", text, status=2)
    assert list_ids() == PHOTO_IDS


@pytest.mark.parametrize("is_link", [True, False])
def test_sync_retains_items_of_unmounted_subdirectory(tmp_path, is_link):
    mount_point = tmp_path / "disk" if is_link else Path("album/disk")
    (mount_point / "2020").mkdir(parents=True)
    write_photo(mount_point / "2020/a.png", seed=9)
    if is_link:
        Path("album/disk").symlink_to(mount_point)
    update_index("sync")
    mount_point.rename(tmp_path / "unmounted")
    if not is_link:
        mount_point.mkdir()
    Path(PHOTO_IDS[0]).unlink()
    assert "album/disk\n" in update_index("sync", status=2).stderr
    assert list_ids() == ["album/disk/2020/a.png", *PHOTO_IDS[1:]]
    (os.unlink if is_link else os.rmdir)("album/disk")
    assert "removed 1" in update_index("sync").stdout


@pytest.mark.parametrize("action", ["add", "sync"])
def test_repeated_photos_option_indexes_every_directory(action):
    Path("other").mkdir()
    write_photo("other/a.png", seed=9)
    arguments = ["index", action, "i.h5", "--photos=album", "--photos=album/trip", "--photos=other"]
    assert "Added 6;" in run_cli(*arguments).stdout
    assert "Added 0, unchanged 6;" in run_cli(*arguments).stdout
    Path("other/a.png").unlink()
    assert "other contains no" in run_cli(*arguments, status=2).stderr
    assert list_ids() == [*PHOTO_IDS, "other/a.png"]
    run_cli("index", "sync", "i.h5", "--photos=album", "--remove-others")
    assert list_ids() == PHOTO_IDS


@pytest.mark.parametrize("source", ["album", "link", "a.csv"])
def test_sync_removes_only_items_of_its_source(source):
    Path("other").mkdir()
    Path("link").symlink_to("album")
    write_photo("other/a.png", seed=8)
    write_photo("b.png", seed=9)
    Path("a.csv").write_text("\n".join(["image", *PHOTO_IDS]))
    update_index("sync", source.replace("link", "album"))
    update_index("sync", "other")
    update_from_table("sync", "id,image\nb,b.png\n")
    with Index.open("i.h5") as index:
        index.add("features", index.encoder.encode_photos(["b.png"]))
    others = ["b", "features", "other/a.png"]
    assert list_ids() == PHOTO_IDS + others

    # The new photo is a copy of another source's, which must not count as a rename.
    Path(PHOTO_IDS[0]).unlink()
    shutil.copy("other/a.png", "album/z.png")
    Path("a.csv").write_text("\n".join(["image", *PHOTO_IDS[1:], "album/z.png"]))
    output = update_index("sync", source).stdout
    assert "Added 1, removed 1, unchanged 4" in output and "Kept 3 from other sources" in output
    assert set(list_ids()) > {*PHOTO_IDS[1:], *others} and PHOTO_IDS[0] not in list_ids()
    option = "--items" if source.endswith(".csv") else "--photos"
    assert "removed 3" in run_cli("index", "sync", "i.h5", option, source, "--remove-others").stdout


def test_table_supersedes_its_earlier_exports():
    for day, action, rows in ((1, "add", [0, 1, 2]), (2, "sync", [1, 2, 3]), (3, "sync", [2, 3, 4])):
        Path(f"day-{day}.csv").write_text("\n".join(["image", *(PHOTO_IDS[row] for row in rows)]))
        update_index(action, f"day-{day}.csv")
        assert list_ids() == [PHOTO_IDS[row] for row in rows]
    Path("other.csv").write_text("\n".join(["image", PHOTO_IDS[0], PHOTO_IDS[4]]))
    assert "Kept 2 from other sources" in update_index("sync", "other.csv").stdout


@pytest.mark.parametrize(
    "case",
    ["sync items", "add items", "add labels", "remove ids", "remove image", "search ids", "search text"],
)
def test_repeated_file_option_is_rejected(case):
    action, option = case.split()
    result = run_cli("index", action, "i.h5", f"--{option}=a.csv", f"--{option}=b.csv", status=2)
    assert "given 2 times" in result.stderr


@pytest.mark.parametrize("names", [["\xe9.png", "e\u0301.png"], ["e\u0301.png", "\xe9.png"]])
def test_file_names_with_equal_normal_form_do_not_block_sync(names, encoded_names):
    write_photo(f"album/{names[0]}", seed=8)
    if Path(f"album/{names[1]}").exists():
        pytest.skip("the file system normalises names")
    update_index("sync")
    write_photo(f"album/{names[1]}", seed=9)
    write_photo("album/new.png", seed=10)
    assert f"  album/{names[1]}: its id equals" in update_index("sync", status=2).stderr
    assert encoded_names[6:] == ["new.png"] and len(list_ids()) == 7


@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
def test_undecodable_file_name_is_printed_escaped(output_format):
    update_index("sync")
    with Index.open("i.h5") as index:
        index.rename(PHOTO_IDS[0], "caf\udce9.png")
    assert (
        "caf\\udce9.png" in run_cli("index", "search", "i.h5", "--words=a", "--format", output_format).stdout
    )


def test_table_rows_with_equal_normalised_paths_are_reported():
    table = "image,labels\nalbum/trip/0.png,a\nalbum/../album/trip/0.png,b\n"
    for _ in range(2):
        assert "its id equals" in update_from_table("sync", table, status=2).stderr
        assert Index.open("i.h5").get_labels(list_ids()) == [{"a"}]


def test_identical_photos_keep_their_labels_when_album_moves():
    Path("album/other").mkdir()
    for path in ("album/trip/z.png", "album/trip/y.png", "album/other/z.png"):
        shutil.copy(PHOTO_IDS[0], path)
        update_index("sync")
    ids = list_ids()
    with Index.open("i.h5") as index:
        index.set_labels(ids, [{id_} for id_ in ids])
    shutil.copy(PHOTO_IDS[0], "album/a-new-copy.png")
    shutil.move("album", "moved")
    assert "Added 1, renamed 8;" in update_index("sync", "moved").stdout
    assert Index.open("i.h5").get_labels([id_.replace("album", "moved") for id_ in ids]) == [
        {id_} for id_ in ids
    ]


def test_sync_detects_later_changes_to_photos_added_from_python(encoded_names):
    with Index.open("i.h5") as index:
        index.add(PHOTO_IDS, index.encoder.encode_photos(PHOTO_IDS), photos=PHOTO_IDS)
    assert "Added 0, unchanged 5" in update_index("sync").stdout
    write_photo(PHOTO_IDS[0], seed=9)
    shutil.move(PHOTO_IDS[1], "album/renamed.png")
    assert "replaced 1, renamed 1, unchanged 3" in update_index("sync").stdout


def test_overlapping_syncs_apply_swap_once():
    update_index("sync")
    for source, target in ((0, "swap"), (1, 0), ("swap", 1)):
        shutil.move(f"album/trip/{source}.png", f"album/trip/{target}.png")
    outdated = Index.open("i.h5")
    update_index("sync")
    sync_photos(outdated, read_directory_source([Path("album")], outdated), mirror=True)
    assert [search_ids("--photo", path, "-k", 1)[0] for path in PHOTO_IDS] == PHOTO_IDS


def test_sync_retains_labels_that_are_set_during_encoding():
    def set_label(*_):
        with Index.open("i.h5") as other:
            other.set_labels(PHOTO_IDS[0], "favourite")

    update_index("sync")
    write_photo(PHOTO_IDS[0], seed=9)
    index = Index.open("i.h5")
    assert sync_photos(index, read_directory_source([Path("album")], index), True, set_label).replaced_count
    assert Index.open("i.h5").get_labels(PHOTO_IDS[0]) == [{"favourite"}]


@pytest.mark.parametrize("action", ["add", "sync"])
def test_table_clears_label_and_moves_photo_without_encoding(action, directory, encoded_names):
    header = "id,image,text,labels\n"
    update_from_table(action, f"{header}a,album/trip/0.png,a door,door\nb,album/trip/1.png,the sea,sea\n")
    shutil.move(PHOTO_IDS[1], "moved.png")
    result = update_from_table(action, f"{header}a,album/trip/0.png,a door,\nb,moved.png,the sea,sea\n")
    assert "relabelled 1, renamed 1" in result.stdout and len(encoded_names) == 2
    index = Index.open("i.h5")
    assert (index.get_labels(["a", "b"]), index.photo("b")) == ([set(), {"sea"}], directory / "moved.png")
    result = run_cli("index", "search", "i.h5", "--words", "a door", "--label", "door", "--format=json")
    assert json.loads(result.stdout) == [] and "unknown label 'door'" in result.stderr

    # An absent column leaves the labels unchanged, and a blank one clears them.
    assert "unchanged 2" in update_from_table(action, "id,image\na,album/trip/0.png\nb,moved.png\n").stdout
    assert (
        "relabelled 1"
        in update_from_table(action, "id,image,labels\na,album/trip/0.png,\nb,moved.png,\n").stdout
    )


def test_pair_that_gains_label_trains_model():
    update_from_table("sync", "image,text,labels\nalbum/trip/0.png,a door,\n")
    update_from_table("sync", "image,text,labels\nalbum/trip/0.png,a door,door\n")
    assert Index.open("i.h5").info()["labelled pairs"] == 1


def test_stored_checksum_of_text_and_labels_is_recognised():
    table = "id,image,text,labels\na,album/trip/0.png,a door,door;red\n"
    update_from_table("add", table)
    with Index.open("i.h5") as index:
        # Commit f05a25e stored the CRC-32 of this string.
        description = zlib.crc32(b'["a door", "door", "red"]')
        index.rename("a", "a", [PhotoRecord(*index.photo_record("a")[:3], description)])
    assert "Added 0, unchanged 1" in update_from_table("add", table).stdout


def test_unsupported_files_are_listed_and_system_directories_skipped():
    for suffix in ("PNM", "pbm", "j2k"):
        write_photo(f"album/other.{suffix}", seed=9)
    Path("album/raw.dng").write_bytes(b"II*\0")
    Path("album/._resource-fork.jpg").touch()
    for name in ("@eaDir", "#recycle", "$RECYCLE.BIN"):
        shutil.copytree("album/trip", f"album/{name}")
    result = update_index("add")
    assert "Added 8;" in result.stdout and "Skipped 1" in result.stderr and "raw.dng" in result.stderr
