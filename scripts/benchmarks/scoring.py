"""Search, every metric and `oscmfh score`, against faiss's top-100 search on the same codes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.io import savemat

from oscmfh import evaluate, hamming_top_k
from oscmfh.data.stream_layout import draw_stream_order
from oscmfh.retrieval.baselines import compute_mean_baseline_scores
from oscmfh.retrieval.codes import pack_bits, unpack_bits
from oscmfh.retrieval.evaluation import DIRECTIONS, score_queries
from oscmfh.retrieval.ground_truth import LabelGroundTruth
from oscmfh.retrieval.metrics import Metric, parse_metrics
from scripts.benchmarks.inputs import get_generated_dataset, train_method
from scripts.benchmarks.measure import Measurement, measure_call, measure_command
from scripts.benchmarks.reference_timings import measure_cpu_seconds, measure_faiss_seconds

METRICS = [
    "map@100",
    "map@100:walk",
    "map",
    "precision@1000",
    "precision@r2",
    "ndcg@100",
    "pr",
    "hit@1",
    "mrr",
]


def measure_targets(directory: Path) -> Iterator[Measurement]:
    dataset, rng = get_generated_dataset("nuswide"), np.random.default_rng(0)
    queries, learned, *labels = _learn_codes("nuswide", 64)
    encoded = train_method("oscmfh", 64, dataset).encode(dataset.train.text, "text")
    random = [rng.integers(256, size=codes.shape, dtype=np.uint8) for codes in (queries, learned)]
    for function, name, arguments, limit in (
        (hamming_top_k, "random", (*random, 100), 1 / 4),
        (hamming_top_k, "learned", (queries, learned, 100), 1 / 10),
        (evaluate, "learned", (queries, learned, *labels, "map"), 1),
        (evaluate, "encoded", (queries, encoded, labels[0], dataset.train.labels, "map"), 2.5),
    ):
        action = partial(function, *arguments)
        cost = measure_call(action, repeat=False)
        # Interleaved calls run under equal load.
        times = [
            (measure_cpu_seconds(action, 1), measure_faiss_seconds(*arguments[:2], 100, 1)) for _ in range(5)
        ]
        seconds, faiss_seconds = np.median(times, axis=0)
        feature, cost = f"{function.__name__}, {arguments[-1]}", replace(cost, seconds=seconds)
        yield Measurement(feature, f"nuswide, 64 {name} bits", cost, "faiss", faiss_seconds, limit)


def measure_metrics(directory: Path) -> Iterator[Measurement]:
    for shape, bits in (("wiki", 24), ("mscoco", 24), ("nuswide", 256)):
        queries, database, *labels = _learn_codes(shape, bits)
        faiss, name = measure_faiss_seconds(queries, database, 100), f"{shape}, {bits} learned bits"
        yield Measurement(
            "hamming_top_k",
            name,
            measure_call(partial(hamming_top_k, queries, database, 100)),
            "faiss",
            faiss,
        )
        for metric in METRICS:
            for ties in ("order", "expected"):
                cost = measure_call(partial(evaluate, queries, database, *labels, metric, ties))
                yield Measurement(f"{metric}, ties {ties}", name, cost, "faiss", faiss)
        q, r = (2 * unpack_bits(codes, bits).astype(np.int8) - 1 for codes in (queries, database))
        savemat(
            directory / "codes.mat",
            {"q_img": q, "q_txt": q, "r_img": r, "r_txt": r, "q_l": labels[0], "r_l": labels[1]},
        )
        yield Measurement(
            "score", name, measure_command("score", directory / "codes.mat"), "faiss, both ways", 2 * faiss
        )


def measure_baselines(directory: Path) -> Iterator[Measurement]:
    """Time the chance baselines against scoring one run in both directions."""
    rng = np.random.default_rng(0)
    coco, random_labels = get_generated_dataset("mscoco"), (rng.random((102_000, 80)) < 0.07).astype(np.uint8)
    inputs = {
        "mscoco": (coco.queries.labels, coco.train.labels),
        "94,000 label sets": (random_labels[:2000], random_labels[2000:]),
    }
    for name, labels in inputs.items():
        class_codes = rng.standard_normal((80, 64))
        codes = [pack_bits(split @ class_codes) for split in labels]
        for names in (["map@100"], ["map@100", "map", "ndcg@100"]):
            selected_metrics = parse_metrics(names)
            run = measure_call(partial(_score_run, codes, labels, selected_metrics))
            cost = measure_call(partial(_score_baselines, labels, selected_metrics))
            yield Measurement(f"baselines of {', '.join(names)}", name, cost, "one method", run.seconds, 1)


def _score_run(codes: list[np.ndarray], labels: tuple[np.ndarray, ...], metrics: list[Metric]) -> None:
    truth = LabelGroundTruth(*labels)
    for _ in DIRECTIONS:
        score_queries(*codes, truth, metrics, "order")


def _score_baselines(labels: tuple[np.ndarray, ...], metrics: list[Metric]) -> None:
    compute_mean_baseline_scores(LabelGroundTruth(*labels), metrics)


def _learn_codes(shape: str, bits: int) -> tuple[np.ndarray, ...]:
    data = get_generated_dataset(shape)
    method, labels = train_method("oscmfh", bits, data), data.train.labels
    queries = method.encode(data.queries.image, "image")
    return queries, method.database_codes(), data.queries.labels, labels[draw_stream_order(labels, 0)]
