"""Index operations on generated items of 768 features, with thousands of classes, and on photos."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import process_time

import faiss
import numpy as np

from oscmfh import Index
from oscmfh.index.sync import read_directory_source
from scripts.benchmarks.measure import Cost, Measurement, measure_call, measure_command
from scripts.benchmarks.reference_timings import measure_cpu_seconds, measure_faiss_seconds

_ITEM_COUNT, _CHUNK_SIZE, _FEATURE_COUNT, _CLASS_COUNT, _QUERY_COUNT = 1_000_000, 5000, 768, 21, 40
_CATALOGUE_SIZE = 200_000


class _PairGenerator:
    """Generates labelled pairs whose image and text share class directions and instance noise."""

    def __init__(self, feature_count: int = _FEATURE_COUNT) -> None:
        self._rng, self._numbers = np.random.default_rng(0), itertools.count()
        self._directions = self._rng.standard_normal((_CLASS_COUNT, feature_count), np.float32) / 4

    def __call__(self, count: int = _CHUNK_SIZE) -> dict:
        labels = self._rng.random((count, _CLASS_COUNT)) < 0.06
        labels[np.arange(count), self._rng.integers(_CLASS_COUNT, size=count)] = True
        noise = self._rng.random((2, count, self._directions.shape[1]), np.float32) * 4 - 2
        image = labels @ self._directions + noise[0]
        ids = [f"item-{position}" for position in itertools.islice(self._numbers, count)]
        return {"ids": ids, "image": image, "text": image + noise[1], "labels": labels}


def measure_operations(directory: Path) -> Iterator[Measurement]:
    yield from measure_many_classes(directory)
    for method in ("mesh", "oscmfh"):
        yield from measure_million_items(directory, method)


def measure_many_classes(directory: Path) -> Iterator[Measurement]:
    """60,000 pairs of 64 features with one label each."""
    pairs, reference_seconds = _PairGenerator(64)(60_000), None

    def add_and_save(path: Path, class_count: int) -> None:
        with Index.create(path) as index:
            index.add(**pairs | {"labels": np.arange(60_000) % class_count})

    for class_count in (10, 1000, 5000):
        path = directory / f"{class_count}-classes.h5"
        cost = measure_call(partial(add_and_save, path, class_count), repeat=False)
        reference_seconds = reference_seconds or cost.seconds
        print(f"60,000 pairs of {class_count:,} classes: a file of {path.stat().st_size / 1e6:.0f} MB")
        yield Measurement(
            "add and save", f"60,000 pairs, {class_count:,} classes", cost, "10 classes", reference_seconds
        )


def measure_million_items(directory: Path, method: str) -> Iterator[Measurement]:
    index, source = Index.create(directory / f"{method}.h5", method, shared_space=True), _PairGenerator()
    rabitq, seconds = faiss.IndexRaBitQ(_FEATURE_COUNT), []
    while len(index) < _ITEM_COUNT:
        pairs = source()
        seconds.append(measure_cpu_seconds(partial(index.add, **pairs), repeats=1))
        if not rabitq.is_trained:
            rabitq.train(pairs["image"])
        rabitq.add(pairs["image"])
    index.save()
    name = f"{method}, a million pairs"
    final_seconds, initial_seconds = np.median(seconds[-10:]), np.median(seconds[15:25])
    print(f"{name}: added in {sum(seconds):.0f} s; a file of {index.path.stat().st_size / 1e6:.0f} MB")
    yield Measurement(
        "add 5,000 pairs", name, Cost("library", final_seconds, 0), "at 100,000 items", initial_seconds, 1.3
    )
    yield from _measure_searches(index, rabitq, source(_QUERY_COUNT)["text"], name)
    yield from _measure_changes(index, source, name)


def measure_catalogue(directory: Path) -> Iterator[Measurement]:
    """The operations of a catalogue that changes daily, at 200,000 items and 10,000 photos."""
    for item_count in (_CHUNK_SIZE, _CATALOGUE_SIZE):
        yield from _measure_small_updates(directory, item_count)
    yield from _measure_reranking(directory)
    yield from _measure_unchanged_sync(directory)


def _measure_small_updates(directory: Path, item_count: int) -> Iterator[Measurement]:
    source, name = _PairGenerator(), f"{item_count:,} pairs"
    with Index.create(directory / f"{item_count}.h5", shared_space=True) as index:
        while len(index) < item_count:
            index.add(**(pairs := source()))
    read_seconds, query = measure_cpu_seconds(index.path.read_bytes), source(1)["text"]
    allowed_ids, pairs = index.ids[::20], {role: values[:100] for role, values in pairs.items()}
    shuffle_labels = partial(np.random.default_rng(0).permutation, pairs["labels"])
    for feature, action in {
        "add one pair and save": lambda: (index.add(**source(1)), index.save()),
        "reload an unchanged file": index.reload,
        "one query, a new filter of 5% of the ids": lambda: (
            allowed_ids.reverse(),
            index.search(query, "text", ids=allowed_ids),
        ),
        "upsert 100 pairs": lambda: index.upsert(**pairs | {"labels": shuffle_labels()}),
        "set_labels of 100 pairs": lambda: index.set_labels(pairs["ids"], shuffle_labels()),
        "set_labels of 100 pairs, then one query": lambda: (
            index.set_labels(pairs["ids"], shuffle_labels()),
            index.search(query, "text"),
        ),
        "get_labels of 100 pairs": partial(index.get_labels, pairs["ids"]),
        "rename 100 pairs": partial(index.rename, pairs["ids"], pairs["ids"][::-1]),
        "list the ids": lambda: index.ids,
    }.items():
        yield Measurement(
            feature, name, Cost("library", measure_cpu_seconds(action), 0), "raw read", read_seconds
        )
    index.save()


def _measure_reranking(directory: Path) -> Iterator[Measurement]:
    source = _PairGenerator()
    peer = faiss.index_factory(_FEATURE_COUNT, "SQ8", faiss.METRIC_INNER_PRODUCT)
    with Index.create(directory / "vectors.h5", shared_space=True, store_vectors=True) as index:
        while len(index) < _CATALOGUE_SIZE:
            pairs = source()
            index.add(pairs["ids"], pairs["image"])
            faiss.normalize_L2(images := pairs["image"].astype(np.float32))
            if not peer.is_trained:
                peer.train(images)
            peer.add(images)
    queries = source(_QUERY_COUNT)["text"]
    for modality in ("text", "image"):
        seconds, peer_seconds = _measure_median_seconds(
            queries, partial(index.search, modality=modality), partial(peer.search, k=10)
        )
        cost = Cost("library", seconds, 0)
        yield Measurement(
            f"one {modality} query", "200,000 stored vectors", cost, "faiss SQ8", peer_seconds, 1 / 3
        )


def _measure_unchanged_sync(directory: Path) -> Iterator[Measurement]:
    """Unchanged files are never opened, so they are placeholders with generated features and no model."""
    album, count = directory / "album", 10_000
    for number in range(count):
        (album / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (album / f"{number // 100}/{number}.jpg").write_text(str(number))
    with Index.create(directory / "photos.h5", shared_space=True) as index:
        photos = read_directory_source([album], index).photos
        records = [photo.make_record(None) for photo in photos]
        index.add([photo.id for photo in photos], _PairGenerator()(count)["image"], photos=records)
    cost = measure_command("index", "sync", index.path, "--photos", album, repeats=3)
    yield Measurement("index sync", "10,000 unchanged photos", cost, "2 s", 2, 1)


def _measure_median_seconds(queries: np.ndarray, *searches: Callable[[np.ndarray], object]) -> np.ndarray:
    """Interleave the searches, so that all run under equal load and with a cold CPU cache."""
    times = []
    for query, search in itertools.product(queries, searches):
        start = process_time()
        search(query[None])
        times.append(process_time() - start)
    return np.median(np.reshape(times, (len(queries), -1)), axis=0)


def _measure_searches(
    index: Index, rabitq: faiss.Index, queries: np.ndarray, name: str
) -> Iterator[Measurement]:
    for feature, options in (
        ("one query", {}),
        ("one query, likeness 1", {"likeness": 1}),
        ("one query, one label", {"labels": 0}),
    ):
        seconds, faiss_seconds = _measure_median_seconds(
            queries, partial(index.search, modality="text", **options), partial(rabitq.search, k=10)
        )
        yield Measurement(
            feature,
            name,
            Cost("library", seconds, 0),
            "faiss RaBitQ",
            faiss_seconds,
            None if "labels" in options else 0.5,
        )
    [seconds] = _measure_median_seconds(queries, partial(index.search, modality="text", likeness=0))
    faiss_seconds = measure_faiss_seconds(index.method.encode(queries[0], "text"), index.codes()[0], 10)
    yield Measurement(
        "one query, likeness 0", name, Cost("library", seconds, 0), "faiss binary", faiss_seconds
    )
    open_cost = measure_call(lambda: Index.open(index.path).search(queries[0], "text"))
    yield Measurement("open and search", name, open_cost, "1 s", 1, 1)


def _measure_changes(index: Index, source: _PairGenerator, name: str) -> Iterator[Measurement]:
    read_seconds, directory = measure_cpu_seconds(index.path.read_bytes), index.path.parent

    def measure_with_save(change: Callable[..., None], **arguments: object) -> Cost:
        return Cost("library", measure_cpu_seconds(lambda: (change(**arguments), index.save()), repeats=1), 0)

    yield Measurement(
        "add 5,000 pairs and save", name, measure_with_save(index.add, **source()), "raw read", read_seconds
    )
    images = source() | {"text": None, "labels": None}
    yield Measurement(
        "add 5,000 unlabelled images and save",
        name,
        measure_with_save(index.add, **images),
        "raw read",
        read_seconds,
    )
    yield Measurement(
        "remove a pair and save",
        name,
        measure_with_save(index.remove, ids="item-0"),
        "raw read",
        read_seconds,
    )

    file, pairs = directory / "new.npz", source()
    np.savez(file, **pairs)
    np.save(directory / "query.npy", pairs["text"][0])
    for verb, *options in (
        ("search", "--text", directory / "query.npy"),
        ("add", *(f"--{role}={file}:{role}" for role in pairs)),
    ):
        yield Measurement(
            f"index {verb}",
            name,
            measure_command("index", verb, index.path, *options),
            "raw read",
            read_seconds,
        )
