"""Exporting streams to an external program, and importing its codes."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import yaml
from pandas.testing import assert_frame_equal
from scipy.io import loadmat, savemat

from oscmfh import InputError, evaluate, run_experiment
from oscmfh.data.features import to_dense
from oscmfh.data.scenarios import draw_class_tasks
from tests.experiment.support import ClassCodes, make_spy_class, run_and_count
from tests.support import make_small_dataset, run_cli, save_dataset, unpack_signs

pytestmark = pytest.mark.usefixtures("no_figures")

COMBINED_SCENARIO = {"label_noise": 0.2, "hidden_labels": 0.1, "tasks": 2, "split": "random"}


def export(settings, directory, *options, **changes):
    config = directory.parent / "export.yaml"
    config.write_text(yaml.safe_dump(settings | changes))
    return run_cli("export", config, directory, *options).stdout.splitlines()


def load_export(path, seed, task_count):
    """Load an export file, with the label columns in order of arrival, as methods receive them."""
    data = loadmat(path, spmatrix=False)
    columns = np.argsort(draw_class_tasks(data["L_tr"].shape[1], task_count, seed), kind="stable")
    return data | {"L_tr": data["L_tr"][:, columns]}


def simulate_external_program(path, seed, task_count=1):
    """Learn from an export file alone, and save each round's codes beside it."""
    data, method, start = load_export(path, seed, task_count), ClassCodes(bits=8, seed=seed), 0
    for round_, end in enumerate(data["chunk_ends"].ravel().astype(int), 1):
        method.partial_fit(*(to_dense(data[name])[start:end] for name in ("I_tr", "T_tr", "L_tr")))
        codes = {
            "q_img": method.encode(data["I_te"], "image"),
            "q_txt": method.encode(data["T_te"], "text"),
            "r_img": method.encode(data["I_db"], "image") if "I_db" in data else method.database_codes(),
            "r_txt": method.encode(data["T_db"], "text") if "T_db" in data else method.database_codes(),
        }
        arrays = {name: unpack_signs(packed, 8) for name, packed in codes.items()}
        arrays |= {"seconds": np.arange(round_) + 0.5, "stream_check": data["stream_check"]}
        savemat(path.parent / f"8-{seed}-{round_}.mat", arrays)
        start = end


def test_exported_file_equals_training_chunks(settings, tmp_path):
    changes, chunks = {"scenario": COMBINED_SCENARIO, "features": "standard", "seeds": [3]}, []
    assert export(settings, tmp_path / "x", **changes) == [str(tmp_path / "x/seed-3.mat")]
    run_and_count(
        settings,
        tmp_path / "out",
        methods=make_spy_class(lambda method, chunk: chunks.append(chunk.pairs)),
        **changes,
    )
    data = load_export(tmp_path / "x/seed-3.mat", 3, task_count=2)
    chunks = [
        replace(pairs, labels=np.pad(pairs.labels, [(0, 0), (0, 5 - pairs.labels.shape[1])]))
        for pairs in chunks
    ]
    assert data["chunk_ends"].tolist() == [np.cumsum([len(pairs) for pairs in chunks]).tolist()]
    for name, field in (("I_tr", "image"), ("T_tr", "text"), ("L_tr", "labels")):
        assert data[name].dtype == np.float64
        assert np.array_equal(
            to_dense(data[name]), np.vstack([to_dense(getattr(pairs, field)) for pairs in chunks])
        )


@pytest.mark.parametrize("case", ["default", "combined", "sweep", "database"])
def test_external_and_internal_codes_have_equal_scores(settings, tmp_path, case):
    settings |= {
        "rounds": "all",
        "scenario": {"combined": COMBINED_SCENARIO, "sweep": {"label_noise": [0, 0.3]}}.get(case),
    }
    if case == "database":
        save_dataset(
            settings["dataset"], replace(make_small_dataset(), database=make_small_dataset(rows=100).train)
        )
    export(settings, tmp_path / "x")
    for path in (tmp_path / "x").rglob("seed-*.mat"):
        simulate_external_program(path, int(path.stem[5:]), 2 if case == "combined" else 1)
    external = {"label": "External", "codes": f"{tmp_path}/x/{{scenario}}/{{bits}}-{{seed}}-{{round}}.mat"}
    report, _ = run_and_count(settings, tmp_path / "out", methods=[ClassCodes, external])
    assert len(report.results.sources) == (2 if case == "sweep" else 1)
    for results in report.results.split():
        for frame in (results.scores, results.task_scores):
            internal, imported = (
                frame[frame.method == label].drop(columns=["method", "series"]).reset_index(drop=True)
                for label in ("ClassCodes", "External")
            )
            assert_frame_equal(internal, imported, check_exact=True)
        assert results.times.seconds.tolist() == [round_ - 0.5 for round_ in results.sources[0].rounds] * 2
        assert results.task_scores.empty == (case != "combined")


@pytest.fixture
def external(settings, tmp_path):
    """Return settings with one file of external codes, and the path of that file."""
    export(settings, tmp_path / "x", seeds=1)
    simulate_external_program(tmp_path / "x/seed-0.mat", 0)
    path = tmp_path / "x/8-0-4.mat"
    return settings | {"seeds": 1, "methods": {"label": "External", "codes": path}}, path


def modify_mat_file(path, **changes):
    arrays = {name: array for name, array in loadmat(path).items() if not name.startswith("_")}
    savemat(path, arrays | {name: change(arrays[name]) for name, change in changes.items()})


def test_changed_code_file_is_rescored_and_not_needed_by_report(external, tmp_path):
    settings, path = external
    before = run_and_count(settings, tmp_path / "out", rounds="all")[0].scores
    assert set(before["round"]) == {4}
    modify_mat_file(path, q_img=np.negative)
    after = run_and_count(settings, tmp_path / "out")[0].scores
    assert after.value[0] < before.value[0] and after.value[1] == before.value[1]
    path.unlink()
    assert "External" in run_cli("report", tmp_path / "out", "--metric", "ndcg@5").stdout
    with pytest.raises(InputError, match=r"External: codes: .*8-0-4\.mat"):
        run_and_count(settings, tmp_path / "out")


@pytest.mark.parametrize(
    ("file_changes", "changes", "message"),
    [
        ({"r_txt": lambda codes: codes[1:]}, {}, "239"),
        ({"q_img": lambda codes: codes[1:]}, {}, "39"),
        ({}, {"bits": 16}, "16"),
        ({"seconds": np.sum}, {}, "for each of the 4 rounds"),
        ({"seconds": np.negative}, {}, "non-negative, not -0.5"),
        ({}, {"features": "unit"}, "export the config again"),
        ({}, {"chunk_size": 70}, "export the config again"),
        ({}, {"order": "file"}, "export the config again"),
        ({}, {"scenario": {"hidden_labels": 0.1}}, "export the config again"),
        ({}, {"database": "encoded"}, "write `database: learned` or `database: encoded` beside `codes`"),
        ({}, {"seeds": 2}, "a file for each {seed}"),
        ({}, {"bits": [8, 16]}, "a file for each {bits}"),
        ({}, {"rounds": [2]}, "a file for each {round}"),
        ({}, {"scenario": {"label_noise": [0, 0.1]}}, "a file for each {scenario}"),
        ({}, {"methods": {"label": "T", "codes": "{bit}.mat"}}, "did you mean 'bits'"),
    ],
)
def test_mismatched_codes_are_rejected(external, tmp_path, file_changes, changes, message):
    settings, path = external
    modify_mat_file(path, **file_changes)
    with pytest.raises(InputError) as error:
        run_and_count(settings, tmp_path / "out", **changes)
    assert message in str(error.value).replace(str(tmp_path), "")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rounds", ["last", "all", [2, 4]])
def test_per_round_seconds_do_not_depend_on_scored_rounds(external, tmp_path, rounds):
    settings, path = external
    settings["methods"]["codes"] = path.with_name("8-0-{round}.mat")
    for round_ in range(1, 5):
        modify_mat_file(path.with_name(f"8-0-{round_}.mat"), seconds=np.max)
    report, _ = run_and_count(settings, tmp_path / "out", rounds=rounds)
    assert report.times.seconds.tolist() == [0.5, 1.5, 2.5, 3.5]


def test_seconds_of_only_some_rounds_are_rejected(external, tmp_path):
    settings, path = external
    settings["methods"]["codes"] = path.with_name("8-0-{round}.mat")
    savemat(path, {name: array for name, array in loadmat(path).items() if name[:2] in ("q_", "r_")})
    with pytest.raises(InputError, match="for each of the 4 rounds"):
        run_and_count(settings, tmp_path / "out", rounds="all")


@pytest.mark.parametrize("database", ["learned", "encoded"])
def test_external_codes_use_database_mode_of_their_entry(external, tmp_path, database):
    settings, _ = external
    methods = settings["methods"] | {"database": database}
    report, _ = run_and_count(settings, tmp_path / "out", methods=methods, database="encoded")
    assert report.results.sources[0].manifest.rows[0].database == database


def test_export_replaces_only_earlier_exports(settings, tmp_path):
    directory = tmp_path / "x"
    export(settings, directory)
    (directory / "oscmfh_template.m").write_text("mine")
    export(settings, directory, "--template")
    assert (directory / "oscmfh_template.m").read_text() == "mine"
    for content in (b"", b"my own notes"):
        (directory / "seed-1.mat").write_bytes(content)
        assert (
            "did not write this file"
            in run_cli("export", tmp_path / "export.yaml", directory, status=2).stderr
        )
        assert (directory / "seed-1.mat").read_bytes() == content


@pytest.mark.skipif(not shutil.which("octave"), reason="needs Octave")
def test_template_runs_in_octave(settings, tmp_path):
    directory = tmp_path / "x"
    settings |= {"bits": [12, 128], "rounds": "all", "scenario": {"hidden_labels": 0.1}}
    export(
        settings,
        directory,
        "--template",
        methods=[{"label": "External", "codes": "x/codes/{bits}-{seed}-{round}.mat"}],
    )
    subprocess.run(
        ["octave", "--no-gui", "--norc", "-q", "oscmfh_template.m"], cwd=directory, check=True, timeout=120
    )
    results = run_experiment(tmp_path / "export.yaml", tmp_path / "out").results
    assert (len(results.scores), len(results.times)) == (2 * 2 * 4 * 2, 2 * 2 * 4)

    codes, data = loadmat(directory / "codes/128-1-4.mat"), make_small_dataset()
    labels = data.queries.labels, data.train.labels[np.random.default_rng(1).permutation(240)]
    expected = evaluate(*(np.packbits(codes[name], axis=1) for name in ("q_txt", "r_img")), *labels, "map")[
        "map"
    ]
    assert results.scores.value.iloc[-1] == pytest.approx(expected)
    assert expected > results.baselines.query("baseline == 'random'").value.item() + 0.1
    with pytest.raises(InputError, match="export the config again"):
        run_experiment(tmp_path / "export.yaml", tmp_path / "out", overrides={"scenario.label_noise": 0.2})
