"""Benchmarks of reports, user-defined methods, external codes, persistence and data preparation."""

import json
import os
import re
import subprocess
import zipfile
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io import savemat

from oscmfh import Index, evaluate, load_dataset, load_method, run_experiment, save_method
from oscmfh.api.reporting import rebuild_report
from oscmfh.data.tags import reduce_tags
from oscmfh.experiment import datasets
from oscmfh.experiment.export import export_streams
from oscmfh.experiment.loading import load_config
from oscmfh.experiment.planning import build_plan
from oscmfh.io.datasets.mirflickr import CLASSES, read_mirflickr
from oscmfh.io.datasets.mscoco import read_mscoco
from oscmfh.io.datasets.nuswide import prepare_nuswide
from oscmfh.io.datasets.registry import DATASET_REGISTRY
from oscmfh.io.distribution import open_distribution
from oscmfh.retrieval.codes import pack_bits
from oscmfh.testing import check_method
from scripts.benchmarks.inputs import get_generated_dataset, train_method, write_config, write_hdf5
from scripts.benchmarks.measure import Measurement, measure_call, measure_command
from scripts.benchmarks.reference_timings import (
    measure_cpu_seconds,
    measure_faiss_seconds,
    measure_gram_seconds,
)

SMALL_AND_LARGE = ("wiki", "nuswide")
_SAVED = ("oscmfh", "mesh", "lemon")
_WRITE_FORMAT_1 = """
import sys
from oscmfh import Index, load_dataset, make_method, save_method
data, directory, *names = sys.argv[1:]
pairs = load_dataset(data).train
for name in names:
    method = make_method(name, bits=64).fit(pairs.image, pairs.text, pairs.labels)
    method.hash_functions()
    save_method(method, f"{directory}/old-{name}.h5")
with Index.create(f"{directory}/old-index.h5") as index:
    index.add(ids=list(range(len(pairs))), image=pairs.image, text=pairs.text, labels=pairs.labels)
"""


def measure_reports(directory: Path) -> Iterator[Measurement]:
    """Two directories, each of one method with four lengths and five seeds, and `datasets`."""
    rng = np.random.default_rng(0)
    for shape in SMALL_AND_LARGE:
        data, output_directories = (
            get_generated_dataset(shape),
            [directory / f"{shape}-{label}" for label in ("Ours", "Theirs")],
        )
        for out in output_directories:
            for bits in (16, 32, 64, 128):
                for seed in range(5):
                    class_codes = rng.standard_normal((data.train.labels.shape[1], bits))
                    queries = data.queries.labels @ class_codes + rng.standard_normal(
                        (len(data.queries), bits)
                    )
                    codes = {
                        "q_img": queries > 0,
                        "q_txt": queries > 0.1,
                        "B": data.train.labels @ class_codes > 0,
                    }
                    np.savez(directory / f"{bits}-{seed}.npz", **codes)
            methods = [{"label": out.name.split("-")[1], "codes": str(directory / "{bits}-{seed}.npz")}]
            run_experiment({"dataset": data, "methods": methods, "order": "file"}, out)
        name, both = f"{shape}, 40 runs", directory / f"{shape}-both"
        stored = sum(
            measure_call(partial(rebuild_report, [out]), repeat=False).seconds for out in output_directories
        )
        for feature, options, settings in (
            ("report of two directories", [], None),
            ("the same with paired tests", ["--ours", "Ours"], {"ours": "Ours"}),
        ):
            for cost in (
                measure_call(
                    partial(rebuild_report, output_directories, out=both, settings=settings), repeat=False
                ),
                measure_command("report", *output_directories, "--out", both, *options),
            ):
                yield Measurement(feature, name, cost, "a report of each", stored)


def measure_user_methods(directory: Path) -> Iterator[Measurement]:
    """Time the method of docs/extending.md, and `export`."""
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (directory / "codewords.py").write_text(re.findall(r"(?s)```python\n(.*?)```", page)[0])
    method_reference = f"{directory / 'codewords.py'}:CodeWords"
    start_up = measure_command("methods").seconds
    for name, method in (("CodeWords", method_reference), ("MESH", "mesh")):
        for cost in (
            measure_call(partial(check_method, method), repeat=False),
            measure_command("check", method),
        ):
            yield Measurement("check", name, cost, "oscmfh methods", start_up)
    for shape in SMALL_AND_LARGE:
        data = get_generated_dataset(shape)
        gram, path = measure_gram_seconds(data, data.chunk_size), write_hdf5(directory / f"{shape}.h5", data)
        plain = {"chunk_size": data.chunk_size, "bits": 64, "seeds": 1}
        second_path = directory / f"{shape}-twin.h5"
        os.link(path, second_path)
        for feature, settings in {
            "run oscmfh": {"dataset": str(path)},
            "run a method from a file": {"dataset": str(path), "methods": [method_reference]},
            "run with unit features": {"dataset": str(path), "features": "unit"},
            "run with standard features": {"dataset": str(path), "features": "standard"},
            "run with a random split": {"dataset": str(path), "scenario": {"split": "random"}},
            "run on two datasets": {"datasets": [str(path), str(second_path)]},
        }.items():
            config, out = (
                write_config(directory / "run.yaml", **plain | settings),
                directory / f"{shape} {feature}",
            )
            for cost in (
                measure_call(partial(run_experiment, config, out, jobs=1), repeat=False),
                measure_command("run", config, "--out", out, "--force", "-j", 1),
            ):
                yield Measurement(feature, shape, cost, "Gram", gram)
        config = write_config(directory / "export.yaml", dataset=str(path), **plain)
        costs = [
            measure_call(partial(_export, config, directory), repeat=False),
            measure_command("export", config, directory),
        ]
        content = (directory / "seed-0.mat").read_bytes()
        raw = measure_cpu_seconds(partial((directory / "raw").write_bytes, content), repeats=1)
        yield from (Measurement("export", shape, cost, "raw write", raw) for cost in costs)


def measure_external_codes(directory: Path) -> Iterator[Measurement]:
    """Time `oscmfh score` on 64 bits, with the default metrics, chance baselines and both tie rules."""
    rng = np.random.default_rng(0)
    for shape in (*SMALL_AND_LARGE, "mscoco"):
        data, path = get_generated_dataset(shape), directory / "codes.mat"
        labels = data.queries.labels, data.train.labels
        class_codes = rng.standard_normal((labels[0].shape[1], 64))
        q, r = (pack_bits(split @ class_codes + rng.standard_normal((len(split), 64))) for split in labels)
        faiss = measure_faiss_seconds(q, r, 100, repeats=1)
        for ties in ("order", "expected"):
            cost = measure_call(partial(evaluate, q, r, *labels, ties=ties, packed=True))
            yield Measurement(f"evaluate, ties {ties}", shape, cost, "faiss", faiss)
        frames = [pd.DataFrame(array).rename(index="item-{}".format) for array in (q, r, *labels)]
        frames[3] = frames[3].sample(frac=1, random_state=0)
        cost = measure_call(partial(evaluate, *frames, packed=True))
        yield Measurement("evaluate, data frames joined by id", shape, cost, "faiss", faiss)
        for options, queries, query_labels in (
            (["--packed"], q, labels[0]),
            (["--packed", "--own-rows", f"first {len(q)}"], r[: len(q)], labels[1][: len(q)]),
        ):
            codes = {"q_img": queries, "q_txt": queries, "r_img": r, "r_txt": r}
            savemat(path, codes | {"q_l": query_labels, "r_l": labels[1]})
            cost = measure_command("score", path, *options)
            yield Measurement(f"score {' '.join(options[:2])}", shape, cost, "faiss, both ways", 2 * faiss)


def measure_persistence(directory: Path) -> Iterator[Measurement]:
    """With $OLD_PYTHON, an interpreter that has version 0.1.0, the files of that version are opened too."""
    for shape in SMALL_AND_LARGE:
        data = get_generated_dataset(shape)
        for name in _SAVED:
            path = directory / f"{name}.h5"
            cost = measure_call(partial(save_method, train_method(name, 64, data), path))
            raw = measure_cpu_seconds(path.read_bytes)
            yield Measurement(f"save {name}", _describe_file(shape, path), cost, "raw read", raw)
            yield Measurement(
                f"load {name}",
                _describe_file(shape, path),
                measure_call(partial(load_method, path)),
                "raw read",
                raw,
            )
        if old_python := os.environ.get("OLD_PYTHON"):
            source = write_hdf5(directory / "data.h5", data)
            (directory / "old-index.h5").unlink(missing_ok=True)
            subprocess.run(
                [old_python, "-c", _WRITE_FORMAT_1, source, directory, *_SAVED], cwd=directory, check=True
            )
            for name in (*_SAVED, "index"):
                path = directory / f"old-{name}.h5"
                cost = measure_call(partial(Index.open if name == "index" else load_method, path))
                yield Measurement(
                    f"open {name} of 0.1.0",
                    _describe_file(shape, path),
                    cost,
                    "raw read",
                    measure_cpu_seconds(path.read_bytes),
                )


def measure_preparation(directory: Path) -> Iterator[Measurement]:
    """Generated releases. docs/embed.md has the time that the photos of MSCOCO and MIRFlickr then take."""
    for rows in (2_000, 25_000):
        for name, write, read in (
            (
                "nuswide",
                _generate_nuswide_files,
                partial(prepare_nuswide, output_path=directory / "library.h5"),
            ),
            ("mscoco", _generate_mscoco_files, read_mscoco),
            ("mirflickr", _generate_mirflickr_files, read_mirflickr),
        ):
            release = directory / f"{name}-{rows}"
            release.mkdir()
            files = write(rows, np.random.default_rng(0))
            with zipfile.ZipFile(release / "release.zip", "w") as archive:
                for member, content in files.items():
                    archive.writestr(member, content)

            def prepare(name=name, release=release, read=read) -> None:
                with open_distribution(DATASET_REGISTRY[name].distribution_source, release) as opened:
                    read(opened)

            reference_seconds = measure_cpu_seconds(
                partial(_parse_with_reference_parsers, release / "release.zip"), repeats=1
            )
            costs = [measure_call(prepare)]
            if name == "nuswide":
                costs.append(
                    measure_command("data", "prepare", name, release, "--out", directory / f"{rows}.h5")
                )
            yield from (
                Measurement(f"prepare {name}", f"{rows:,} rows", cost, "plain parsing", reference_seconds)
                for cost in costs
            )
    for shape in ("mirflickr", "nuswide"):
        data = get_generated_dataset(shape)
        gram, path = measure_gram_seconds(data, data.chunk_size), write_hdf5(directory / f"{shape}.h5", data)
        for cost in (
            measure_call(partial(reduce_tags, load_dataset(path), components=400), repeat=False),
            measure_command(
                "data", "reduce-tags", path, "--components", 400, "--out", directory / f"{shape}-reduced.h5"
            ),
        ):
            yield Measurement("reduce-tags", shape, cost, "Gram", gram)


def _export(config: Path, directory: Path) -> None:
    loaded = load_config(config)
    list(export_streams(build_plan(loaded, datasets.load_dataset(loaded)), directory))


def _describe_file(shape: str, path: Path) -> str:
    return f"{shape}, {path.stat().st_size / 1e6:.1f} MB"


def _parse_with_reference_parsers(path: Path) -> None:
    """Parse every member, with the json module or pandas where it is large."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            content = archive.read(member)
            if member.endswith(".json"):
                json.loads(content)
            elif len(content) > 1_000_000:
                pd.read_csv(BytesIO(content), sep=" ", header=None)


def _generate_nuswide_files(rows: int, rng: np.random.Generator) -> dict[str, str]:
    def format_digits(values: np.ndarray) -> str:
        text = np.full((len(values), 2 * values.shape[1]), ord(" "), np.uint8)
        text[:, ::2], text[:, -1] = values + ord("0"), ord("\n")
        return text.tobytes().decode()

    files = {
        f"AllLabels/Labels_c{position}.txt": format_digits(rng.random((rows, 1)) < 0.1)
        for position in range(81)
    }
    files["BoW_int.dat"] = format_digits(rng.integers(5, size=(rows, 500)))
    files["AllTags1k.txt"] = format_digits(rng.random((rows, 1000)) < 0.006)
    return files


def _generate_mscoco_files(rows: int, rng: np.random.Generator) -> dict[str, str]:
    """An image has seven outlined objects and five captions, about as in the release."""
    files, outline = {}, [rng.uniform(0, 640, 50).round(2).tolist()]
    for split, ids in (("train", range(100, rows)), ("val", range(100))):
        images = [{"id": image, "file_name": f"{image}.jpg"} for image in ids]
        objects = [
            {"segmentation": outline, "image_id": image, "category_id": category}
            for image in ids
            for category in rng.integers(80, size=7).tolist()
        ]
        categories = [{"id": position, "name": f"class {position}"} for position in range(80)]
        captions = [
            {"image_id": image, "caption": "a few plain words " * 3} for image in ids for _ in range(5)
        ]
        instances = {"images": images, "annotations": objects, "categories": categories}
        files[f"instances_{split}2017.json"] = json.dumps(instances)
        files[f"captions_{split}2017.json"] = json.dumps({"images": images, "annotations": captions})
        files |= {f"{split}2017/{image}.jpg": "" for image in ids}
    return files


def _generate_mirflickr_files(rows: int, rng: np.random.Generator) -> dict[str, str]:
    files = {"common_tags.txt": "\n".join(f"tag{position} 20" for position in range(1386))}
    for name in CLASSES:
        files[f"{name}.txt"] = "\n".join(map(str, np.flatnonzero(rng.random(rows) < 0.15)))
    for image in range(rows):
        files[f"mirflickr/im{image}.jpg"] = ""
        files[f"mirflickr/meta/tags/tags{image}.txt"] = "\n".join(
            f"tag{n}" for n in rng.integers(3000, size=9)
        )
    return files
