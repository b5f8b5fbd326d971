"""Measure the index's instance-level and class-level retrieval quality, beside faiss.

The data is MIRFlickr with this project's features, under $OSCMFH_DATA. The first 836 rows of a fixed
permutation are added as labelled images, and the others as labelled pairs. The texts of those 836 rows are
the queries. R@10 is the fraction of queries whose paired image is in the top ten. The gain of NDCG@100 is the
Jaccard similarity of the labels.
"""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import click
import faiss
import h5py
import numpy as np
from tabulate import tabulate
from threadpoolctl import threadpool_limits

from oscmfh import Index
from oscmfh.methods.arrays import normalize_rows

TEST_QUERY_COUNT, VALIDATION_QUERY_COUNT, DEPTH = 836, 1500, 100
# faiss's quantisers are trained on this many images, none of which is paired with a query.
FAISS_TRAINING_ROWS = 10_000
# The sizes of the catalogue experiments.
ITEM_COUNT, TEXT_ONLY_COUNT, MINORITY_FRACTION = 4000, 200, 0.2


@dataclass
class RetrievalTask:
    """The texts of the first `query_count` rows are the queries."""

    image: np.ndarray
    text: np.ndarray
    labels: np.ndarray
    query_count: int

    @classmethod
    def load_features(cls, name: str, is_validation: bool) -> RetrievalTask:
        with h5py.File(Path(os.environ["OSCMFH_DATA"]) / f"mirflickr/mirflickr-{name}.h5") as file:
            arrays = [file[key][()].astype(np.float32) for key in ("image_feat", "text_feat", "labels")]
        rows = np.random.default_rng(0).permutation(len(arrays[0]))[
            TEST_QUERY_COUNT if is_validation else 0 :
        ]
        query_count = VALIDATION_QUERY_COUNT if is_validation else TEST_QUERY_COUNT
        return cls(*(array[rows] for array in arrays), query_count)

    @property
    def queries(self) -> np.ndarray:
        return self.text[: self.query_count]

    def find_paired_hits(self, hits: np.ndarray) -> np.ndarray:
        """Return a mask of the queries whose paired image is in the top ten."""
        return (hits[:, :10] == np.arange(self.query_count)[:, None]).any(axis=1)

    def score_hits(self, hits: np.ndarray) -> tuple[float, float]:
        """Return R@10 and NDCG@100 of the row indices in `hits`."""
        query_labels = self.labels[: self.query_count]
        intersections = query_labels @ self.labels.T
        gains = intersections / (query_labels.sum(axis=1)[:, None] + self.labels.sum(axis=1) - intersections)
        discounts = 1 / np.log2(np.arange(DEPTH) + 2)
        ideal = -np.sort(np.partition(-gains, DEPTH, axis=1)[:, :DEPTH], axis=1) @ discounts
        ndcg = np.take_along_axis(gains, hits, axis=1) @ discounts / ideal
        return self.find_paired_hits(hits).mean(), ndcg.mean()

    def search_index(self, index: Index, likeness: float | None = None) -> np.ndarray:
        return index.search(self.queries, "text", DEPTH, likeness)[1]

    def build_index(
        self, path: Path, has_labels: bool = True, has_texts: bool = True, **options: object
    ) -> Index:
        query_rows, pair_rows = np.split(np.arange(len(self.image)), [self.query_count])
        with Index.create(path, **options) as index:
            text = self.text[pair_rows] if has_texts else None
            index.add(pair_rows, self.image[pair_rows], text, self.labels[pair_rows] if has_labels else None)
            # The paired images are added last, so that ties do not favour them.
            index.add(
                query_rows, self.image[query_rows], labels=self.labels[query_rows] if has_labels else None
            )
        return index


def measure_bytes_per_image(task: RetrievalTask, path: Path) -> float:
    """Return the file's growth per labelled image, including its id."""
    initial_size, count = path.stat().st_size, len(task.image)
    with Index.open(path) as index:
        index.add(np.arange(count, 2 * count), task.image, labels=task.labels)
    return (path.stat().st_size - initial_size) / count


def score_indexes(task: RetrievalTask, shared_space: bool, directory: Path) -> Iterator[tuple]:
    for store_vectors, weights in ((False, (0.5, 0, 1)), (True, (0.5, 1))):
        index = task.build_index(
            directory / f"{store_vectors}.h5", shared_space=shared_space, store_vectors=store_vectors
        )
        scores = {likeness: task.score_hits(task.search_index(index, likeness)) for likeness in weights}
        size = measure_bytes_per_image(task, index.path)
        for likeness, values in scores.items():
            yield f"index, likeness {likeness}" + ", store_vectors" * store_vectors, size, *values
    if shared_space:
        index = task.build_index(
            directory / "images.h5", has_labels=False, has_texts=False, shared_space=True
        )
        yield "index, unlabelled images only", None, *task.score_hits(task.search_index(index))


def score_faiss(task: RetrievalTask) -> Iterator[tuple]:
    image, text = (normalize_rows(rows).astype(np.float32) for rows in (task.image, task.text))
    queries, other_texts = np.split(text, [task.query_count])
    for name in ("Flat", "PQ96np", "RR,RaBitQ"):
        peer = faiss.index_factory(image.shape[1], name, faiss.METRIC_INNER_PRODUCT)
        peer.train(image[-FAISS_TRAINING_ROWS:])
        peer.add(image)
        for suffix, rows in (("", queries), (", centred queries", queries - other_texts.mean(axis=0))):
            yield f"faiss {name}{suffix}", peer.sa_code_size(), *task.score_hits(peer.search(rows, DEPTH)[1])


def measure_label_bias(task: RetrievalTask, directory: Path) -> Iterator[tuple[str, float]]:
    """Replace the labels by two random classes, and measure how the smaller class is retrieved."""
    is_minority = np.random.default_rng(0).random(ITEM_COUNT) < MINORITY_FRACTION
    labels = np.where(is_minority, "warehouse-b", "warehouse-a")
    task = replace(task, image=task.image[:ITEM_COUNT], text=task.text[:ITEM_COUNT], labels=labels)
    index = task.build_index(directory / "warehouses.h5", shared_space=True)
    yield "random minority class: fraction of the items", is_minority.mean()
    for likeness in (0.5, 1):
        hits = task.search_index(index, likeness)
        yield f"  likeness {likeness}: fraction of the top 100", is_minority[hits].mean()
        yield (
            f"  likeness {likeness}: R@10",
            task.find_paired_hits(hits)[is_minority[: task.query_count]].mean(),
        )


def measure_modality_bias(task: RetrievalTask, directory: Path) -> Iterator[tuple[str, float]]:
    """Add text-only items to images, and measure their fraction of the top ten."""
    text_rows = np.arange(ITEM_COUNT, ITEM_COUNT + TEXT_ONLY_COUNT)
    with Index.create(directory / "mixed.h5", shared_space=True) as index:
        index.add(range(ITEM_COUNT), task.image[:ITEM_COUNT])
        index.add(text_rows, text=task.text[text_rows])
    yield "text-only items: fraction of the items", TEXT_ONLY_COUNT / len(index)
    yield "  fraction of the top ten", (task.search_index(index)[:, :10] >= ITEM_COUNT).mean()


def measure_exact_recall(task: RetrievalTask, directory: Path) -> Iterator[tuple[str, float]]:
    """Measure the fraction of the top ten by exact cosine that an index of unlabelled images returns."""
    images = task.image[task.query_count :]
    for store_vectors in (False, True):
        with Index.create(
            directory / f"exact-{store_vectors}.h5", shared_space=True, store_vectors=store_vectors
        ) as index:
            index.add(range(len(images)), images)
        for modality, queries in (("text", task.queries), ("image", task.image[: task.query_count])):
            expected = np.argpartition(-queries @ normalize_rows(images).T, 10, axis=1)[:, :10]
            recall = (index.search(queries, modality)[1][:, :, None] == expected[:, None]).any(axis=2).mean()
            yield f"exact top ten of {modality} queries, store_vectors={store_vectors}", recall


@click.command(help=__doc__)
@click.option("--validation", is_flag=True, help="Omit the 836 test rows, and query with the next 1,500.")
@click.option("--no-faiss", is_flag=True, help="Measure only the index.")
def main(validation: bool, no_faiss: bool) -> None:
    threadpool_limits(1)
    for name, shared_space in (("siglip", True), ("resnet18", False)):
        task = RetrievalTask.load_features(name, validation)
        with tempfile.TemporaryDirectory() as directory:
            rows = list(score_indexes(task, shared_space, Path(directory)))
            if shared_space and not no_faiss:
                rows += score_faiss(task)
            headers = [f"mirflickr-{name}.h5", "bytes per image", "R@10", "NDCG@100"]
            print(tabulate(rows, headers, floatfmt=("", ".0f", ".3f", ".3f")), end="\n\n", flush=True)
            for measure in (measure_label_bias, measure_modality_bias, measure_exact_recall) * shared_space:
                print(tabulate(measure(task, Path(directory)), floatfmt=".3f"), end="\n\n", flush=True)
