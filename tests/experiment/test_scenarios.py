"""Scenarios and feature scaling through the runner, against independently computed scores."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import oscmfh
from oscmfh import InputError, evaluate
from oscmfh.data.chunk import Chunk
from oscmfh.data.dataset import Pairs
from oscmfh.data.scenarios import draw_class_tasks
from tests.experiment.support import ClassCodes, make_spy_class, run_and_count
from tests.support import make_small_dataset, start_cli_process, wait_for_process
from tests.test_docs import find_code_blocks

pytestmark = pytest.mark.usefixtures("no_figures")

DATA = make_small_dataset()
SETTINGS = {"dataset": DATA, "methods": ClassCodes, "chunk_size": 60, "bits": 8, "seeds": 1, "metrics": "map"}


def run_and_capture(out, **changes):
    """Return the results, the chunks that the method received, and the dataset indices of their rows."""
    chunks = []
    report, _ = run_and_count(
        SETTINGS, out, methods=make_spy_class(lambda method, chunk: chunks.append(chunk.pairs)), **changes
    )
    index_by_row = {row.tobytes(): index for index, row in enumerate(DATA.train.image)}
    return (
        report.results,
        chunks,
        [[index_by_row.get(row.tobytes()) for row in pairs.image] for pairs in chunks],
    )


def compute_expected_map(chunks, indices, queries=slice(None), ties="order"):
    """Return the image→text mAP after `chunks`, under the true labels."""
    method = ClassCodes(bits=8)
    for pairs in chunks:
        method.learn(Chunk(pairs))
    codes = method.encode(DATA.queries.image[queries], "image"), method.database_codes()
    labels = DATA.queries.labels[queries], DATA.train.labels[np.concatenate(indices)]
    return evaluate(*codes, *labels, "map", ties)["map"]


def test_label_noise_affects_training_but_not_ground_truth(tmp_path):
    results, chunks, indices = run_and_capture(tmp_path, scenario={"label_noise": 0.4})
    seen, true = np.vstack([pairs.labels for pairs in chunks]), DATA.train.labels[np.concatenate(indices)]
    assert (seen != true).sum() == 2 * round(0.4 * int(true.sum()))
    assert np.concatenate(indices).tolist() == np.random.default_rng(0).permutation(240).tolist()
    assert results.scores.value[0] == pytest.approx(compute_expected_map(chunks, indices))


def test_rows_with_hidden_labels_remain_in_database(tmp_path):
    results, chunks, indices = run_and_capture(tmp_path, scenario={"hidden_labels": 0.25}, chunk_size=70)
    for pairs, chunk_indices, hidden in zip(chunks, indices, [17, 17, 17, 7], strict=True):
        assert not pairs.labels[-hidden:].any()
        assert np.array_equal(pairs.labels[:-hidden], DATA.train.labels[chunk_indices[:-hidden]])
    assert results.scores.value[0] == pytest.approx(compute_expected_map(chunks, indices))


def test_round_scores_only_queries_of_started_tasks(tmp_path):
    scenario = {"tasks": 3, "label_noise": 0.2, "hidden_labels": 0.1}
    results, chunks, indices = run_and_capture(tmp_path, scenario=scenario, rounds="all")
    class_tasks = draw_class_tasks(5, 3, seed=0) + 1
    query_tasks = (DATA.queries.labels * class_tasks).max(axis=1)
    round_tasks = [(DATA.train.labels[chunk_indices] * class_tasks).max() for chunk_indices in indices]
    assert round_tasks == sorted(round_tasks) and results.sources[0].rounds == [1, 2, 3, 4, 5, 6]
    expected = [
        compute_expected_map(chunks[:n], indices[:n], query_tasks <= round_tasks[n - 1], "expected")
        for n in results.sources[0].rounds
    ]
    assert results.scores.query("direction == 'i2t'").value.tolist() == pytest.approx(expected)

    task_scores = run_and_capture(tmp_path / "last", scenario=scenario)[0].task_scores.query(
        "direction == 'i2t'"
    )
    assert task_scores[["after", "task"]].to_numpy().tolist() == [
        [1, 1],
        [2, 1],
        [2, 2],
        [3, 1],
        [3, 2],
        [3, 3],
    ]
    for row in task_scores.itertuples():
        end = np.searchsorted(round_tasks, row.after, side="right")
        assert row.value == pytest.approx(
            compute_expected_map(chunks[:end], indices[:end], query_tasks == row.task, "expected")
        )


def test_task_without_rows_or_queries_is_omitted(tmp_path):
    first_class = int(np.argmin(draw_class_tasks(5, 5, seed=0)))
    train, queries = (split.take(np.flatnonzero(split.labels[:, first_class] == 0)) for split in DATA.parts)
    data = replace(DATA, train=train, queries=queries)
    report, _ = run_and_count(SETTINGS, tmp_path, dataset=data, scenario={"tasks": 5}, rounds="all")
    tasks = report.results.task_scores
    assert not report.failures and tasks.task.min() == 2 and tasks.value.notna().all()


def test_random_split_differs_by_seed(tmp_path):
    _, chunks, indices = run_and_capture(tmp_path, scenario={"split": "random"}, seeds=2, chunk_size="all")
    assert [len(pairs) for pairs in chunks] == [240, 240]
    assert None in indices[0] and set(indices[0]) != set(indices[1])


def test_swept_scenario_equals_separate_run(tmp_path):
    sweep = {"label_noise": [0, 0.3], "hidden_labels": "0.1, 0.2"}
    report, count = run_and_count(SETTINGS, tmp_path / "sweep", scenario=sweep)
    assert count == 4
    assert [str(source.scenario) for source in report.results.sources[1:3]] == [
        "hidden_labels=0.2",
        "label_noise=0.3 hidden_labels=0.1",
    ]
    separate, _ = run_and_count(
        SETTINGS, tmp_path / "separate", scenario={"label_noise": 0.3, "hidden_labels": 0.1}
    )
    assert_frame_equal(report.results.split()[2].scores, separate.results.scores)


def test_documented_scenario_needs_only_its_class(tmp_path):
    package = shutil.copytree(Path(oscmfh.__file__).parent, tmp_path / "oscmfh")
    [example] = find_code_blocks("docs/extending.md", "py")
    module = package / "data/scenarios.py"
    source = module.read_text(encoding="utf-8").replace("\nTRANSFORMS:", f"\n{example}\nTRANSFORMS:")
    module.write_text(source, encoding="utf-8")
    config = "{dataset: demo, bits: 8, seeds: 1, floors: false, scenario: {missing_texts: [0, 0.5]}}"
    (tmp_path / "new.yaml").write_text(config)
    output, _ = wait_for_process(start_cli_process("run", "new.yaml", "--out", "out", "-j", 1, cwd=tmp_path))
    assert "50% without text" in output and "With missing texts" in output
    assert (tmp_path / "out/missing-texts.png").exists()


def test_seen_labels_train_and_true_labels_score(tmp_path):
    seen = np.roll(DATA.train.labels, 1, axis=0)
    for validation_count in (30, None):
        results, chunks, indices = run_and_capture(
            tmp_path, dataset=replace(DATA, seen_labels=seen), validation=validation_count
        )
        assert np.array_equal(np.vstack([pairs.labels for pairs in chunks]), seen[np.concatenate(indices)])
    assert results.scores.value[0] == pytest.approx(compute_expected_map(chunks, indices))
    assert results.sources[0].manifest.data.has_seen_labels


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (DATA, {"scenario": {"tasks": 6}}, "scenario: tasks: 6 tasks were requested"),
        (
            make_small_dataset(classes=2, labels_per_row=3),
            {"scenario": {"label_noise": 1}},
            "use a smaller value",
        ),
        (replace(DATA, database=DATA.train), {"scenario": {"split": "random"}}, "has a separate database"),
        (replace(DATA, seen_labels=DATA.train.labels), {"scenario": {"split": "random"}}, "no `seen_labels`"),
        (replace(DATA, database=DATA.train), {"database": "learned"}, "write `database: encoded`"),
        (replace(DATA, database=DATA.train), {"methods": {"name": "doch", "database": "learned"}}, "encoded"),
    ],
)
def test_scenario_incompatible_with_dataset_is_rejected(tmp_path, data, changes, message):
    with pytest.raises(InputError, match=message):
        run_and_count(SETTINGS, tmp_path / "out", dataset=data, **changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("database", ["learned", "encoded"])
def test_out_of_range_features_are_rescaled(tmp_path, database):
    def run_scaled(name, factor, **changes):
        train, queries = (Pairs(factor * split.image, split.text, split.labels) for split in DATA.parts)
        data = replace(DATA, train=train, queries=queries)
        return run_and_count(
            SETTINGS, tmp_path / name, dataset=data, methods="oscmfh", database=database, **changes
        )[0]

    small, large, in_range = run_scaled("small", 1e-5), run_scaled("large", 1e5), run_scaled("in_range", 1)
    assert small.scores.value.tolist() == pytest.approx(large.scores.value.tolist(), abs=0.005)
    assert "image × " in small.results.sources[0].manifest.data.scaling
    assert in_range.results.sources[0].manifest.data.scaling == ""
    assert_frame_equal(in_range.scores, run_scaled("as-is", 1, features="as-is").scores)
    assert run_scaled("unscaled", 1e-5, features="as-is").scores.value.tolist() != small.scores.value.tolist()
