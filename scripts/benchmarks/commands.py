"""Whole commands: start-up, grids, reports, and ten times the typical size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.io import savemat

from oscmfh import load_codes, run_experiment
from oscmfh.api.reporting import rebuild_report
from oscmfh.io.datasets.registry import DATASET_REGISTRY
from oscmfh.methods.registry import list_method_names
from oscmfh.retrieval.metrics import parse_metrics
from scripts.benchmarks.inputs import get_generated_dataset, write_config, write_hdf5
from scripts.benchmarks.measure import Measurement, measure_call, measure_command, measure_python
from scripts.benchmarks.reference_timings import measure_gram_seconds


def measure_startup(directory: Path) -> Iterator[Measurement]:
    reference_seconds = min(measure_python("-c", "pass").seconds for _ in range(10))
    yield Measurement(
        "--help",
        "",
        measure_command("--help", repeats=10),
        "python -c pass",
        reference_seconds,
        max(5, 0.15 / reference_seconds),
    )
    config = write_config(
        directory / "all.yaml", dataset="demo", methods=list_method_names(), bits=16, seeds=1
    )
    run = partial(
        measure_command,
        "run",
        config,
        "--out",
        directory / "all",
        "--force",
        "-j",
        1,
        NUMBA_CACHE_DIR=str(directory),
    )
    first, later = run(), run()
    yield Measurement(
        "compiling, every method", "demo", replace(first, seconds=first.seconds - later.seconds), "1 s", 1, 15
    )


def measure_grids(directory: Path) -> Iterator[Measurement]:
    for shape, limit in (("wiki", None), ("nuswide", 4)):
        data, out = get_generated_dataset(shape), directory / shape
        gram, name = measure_gram_seconds(data, data.chunk_size), f"{shape}, 4 lengths, 5 seeds"
        path = write_hdf5(directory / f"{shape}.h5", data)
        config = write_config(directory / "table.yaml", dataset=str(path), metrics="map@100")
        yield Measurement(
            "run oscmfh", name, measure_command("run", config, "--out", out, "-j", 1), "Gram", gram, limit
        )
        yield Measurement(
            "run oscmfh",
            name,
            measure_call(partial(run_experiment, config, out, jobs=1, force=True)),
            "Gram",
            gram,
        )
        yield Measurement(
            "report, a new metric", name, measure_command("report", out, "--metric", "ndcg@50"), "Gram", gram
        )
        yield Measurement(
            "report, a new metric",
            name,
            measure_call(partial(rebuild_report, [out], parse_metrics("ndcg@50"))),
            "Gram",
            gram,
        )
        all_three = measure_command(
            "run", config, "--out", out, "-j", 1, "--force", "--set", "metrics=map@100,map,ndcg@100"
        )
        yield Measurement("run oscmfh, three metrics", name, all_three, "Gram", gram)
    if DATASET_REGISTRY["wiki"].path.exists():
        run = partial(measure_command, "run", "wiki", "--out", directory / "all", "--force", "-j", repeats=3)
        one, two = run(1), run(2)
        cost = replace(two, seconds=two.wall_seconds)
        yield Measurement(
            "run, two jobs, wall-clock", "real Wiki", cost, "one job", one.wall_seconds, 1 / 1.6
        )


def measure_experiments(directory: Path) -> Iterator[Measurement]:
    """Time each optional config key against the default config on the same data."""
    run_experiment("demo", directory / "warm", jobs=1)  # So that the first line does not pay for imports.
    for shape in ("chunks-of-50", "nuswide"):
        data = get_generated_dataset(shape)
        path = write_hdf5(directory / f"{shape}.h5", data)
        plain = {"dataset": str(path), "chunk_size": data.chunk_size, "bits": 64, "seeds": 1}
        codes = np.random.default_rng(0).random((len(data.train), 64)) < 0.5
        queries = codes[: len(data.queries)]
        savemat(directory / f"{shape}.mat", {"q_img": queries, "q_txt": queries, "B": codes})
        classes = list(range(data.train.labels.shape[1]))
        sweep = {"name": "oscmfh", "gamma": [0.001, 0.01, 0.1, 1]}
        features = {
            "the default config": {},
            "noisy and hidden labels": {"scenario": {"label_noise": 0.2, "hidden_labels": 0.2}},
            "five tasks": {"scenario": {"tasks": 5}},
            "two tasks of given classes": {"scenario": {"task_classes": [classes[::2], classes[1::2]]}},
            "flipped labels": {"scenario": {"label_flip": 0.2}},
            "missing modalities": {"scenario": {"missing_modalities": 0.4}},
            "frozen codes": {"frozen_codes": True},
            "a random split": {"scenario": {"split": "random"}},
            "a sweep of four": {"methods": [sweep]},
            "select among four": {"methods": [sweep], "select": "map@100"},
            "external codes": {"methods": [{"label": "Theirs", "codes": str(directory / f"{shape}.mat")}]},
        }
        reference = 0.0
        for position, (feature, settings) in enumerate(features.items()):
            config = write_config(directory / "experiment.yaml", **plain | settings)
            out = directory / f"{shape}-{position}"
            cost = measure_call(partial(run_experiment, config, out, jobs=1, force=True), repeat=False)
            reference = reference or cost.seconds
            yield Measurement(feature, shape, cost, "the default config", reference)
        yield from _measure_stored_run(
            write_config(config, **plain), directory / f"{shape}-0", shape, reference
        )


def _measure_stored_run(config: Path, out: Path, shape: str, run_seconds: float) -> Iterator[Measurement]:
    for feature, cost in (
        ("run again", measure_call(partial(run_experiment, config, out, jobs=1))),
        ("run again", measure_command("run", config, "--out", out, "--resume")),
        ("codes", measure_call(partial(load_codes, out))),
        ("codes", measure_command("codes", out, "--out", out.with_suffix(".npz"))),
    ):
        yield Measurement(feature, shape, cost, "the default config", run_seconds)


def measure_configs(directory: Path) -> Iterator[Measurement]:
    """Time every bundled config with one seed and one length, on the other datasets' shapes."""
    for shape in ("mirflickr", "nuswide", "mscoco"):
        data = get_generated_dataset(shape)
        gram = measure_gram_seconds(data, data.chunk_size)
        for name in (
            shape,
            "time",
            "ablation",
            "rounds",
            "sensitivity",
            "convergence",
            "iterations",
            "poster-nuswide",
        ):
            settings = [f"--set={each}" for each in (f"dataset=generated-{shape}", "seeds=1", "bits=32")]
            cost = measure_command("run", name, "--out", directory / f"{name}-{shape}", "-j", 1, *settings)
            yield Measurement(f"run {name}", f"{shape}, 32 bits", cost, "Gram", gram)


def measure_scaling(directory: Path) -> Iterator[Measurement]:
    paths = [
        write_hdf5(directory / f"times-{times}.h5", get_generated_dataset("nuswide"), times)
        for times in (1, 10)
    ]
    for method in ("oscmfh", "mesh"):
        configs = [
            write_config(p.with_suffix(".yaml"), dataset=str(p), methods=method, bits=64, seeds=1)
            for p in paths
        ]
        typical, large = (
            measure_command("run", config, "--out", directory / config.stem) for config in configs
        )
        yield Measurement(
            f"run {method}", "nuswide, 10 times the rows", large, "the typical size", typical.seconds, 12
        )
