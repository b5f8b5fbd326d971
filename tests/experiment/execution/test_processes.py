"""Real processes: workers, kills, Ctrl-C, a Dask cluster on loopback, and a method from another package."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
import yaml

from oscmfh import MESH, load_dataset, run_experiment
from oscmfh.experiment.storage.output_directory import INCOMPLETE_MARKER_NAME
from tests.support import (
    keep_features_on_disk,
    make_small_dataset,
    run_cli,
    save_dataset,
    start_cli_process,
    wait_for_process,
    wait_until,
)
from tests.test_docs import find_code_blocks

SLOW_GRID = {"methods": ["oscmfh", {"name": "projection", "delay": 0.03}], "seeds": 12}


@pytest.fixture
def start_run(settings, plugin, tmp_path):
    def start(out, *arguments, **changes):
        config = tmp_path / f"{out}.yaml"
        config.write_text(yaml.safe_dump(settings | {"floors": False} | changes))
        # A shell that start the tests in the background has left Ctrl-C ignored.
        terminal_options = {
            "start_new_session": True,
            "preexec_fn": partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        }
        return start_cli_process("run", config, "--out", tmp_path / out, *arguments, **terminal_options)

    return start


@pytest.fixture
def serial_scores(start_run, tmp_path):
    wait_for_process(start_run("serial", "--jobs", 1, **SLOW_GRID))
    return (tmp_path / "serial/runs.csv").read_text()


def list_results(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("store/*/*.npz")}


def have_exited(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return lambda: all(map(has_exited, processes))


def test_killed_or_interrupted_grid_resumes_to_serial_scores(start_run, serial_scores, tmp_path):
    out = tmp_path / "out"
    interruptions = [
        (1, signal.SIGKILL, 1),
        (2, signal.SIGKILL, 5),
        (2, signal.SIGINT, 10),
        (1, signal.SIGINT, 16),
    ]
    for jobs, stop, stored in interruptions:
        before = list_results(out)
        process = start_run("out", "--resume", "--jobs", jobs, **SLOW_GRID)
        min_count = max(stored, len(before) + 1)
        wait_until(lambda min_count=min_count: len(list_results(out)) >= min_count)
        workers = psutil.Process(process.pid).children(recursive=True)
        assert bool(workers) == (jobs > 1)
        if stop == signal.SIGKILL:
            process.kill()
            wait_for_process(process, -signal.SIGKILL)
        else:
            os.killpg(process.pid, stop)  # As a terminal does.
            message = wait_for_process(process, 130)[1]
            assert "same command again" in message and "Traceback" not in message and "Warning" not in message
        wait_until(have_exited(workers))
        assert before.items() <= list_results(out).items()
    wait_for_process(start_run("out", "--resume", "--jobs", 2, **SLOW_GRID))
    assert (out / "runs.csv").read_text() == serial_scores


def test_simultaneous_commands_on_same_dataset_both_succeed(start_run, serial_scores, tmp_path):
    for process in [start_run("out", "--jobs", 1, **SLOW_GRID) for _ in range(2)]:
        wait_for_process(process)
    assert (tmp_path / "out/runs.csv").read_text() == serial_scores


@pytest.mark.parametrize(
    ("outcome", "jobs", "reason"), [("raises", 1, "simulated failure"), ("exits", 2, "worker died")]
)
def test_failed_run_does_not_stop_others(start_run, tmp_path, outcome, jobs, reason):
    methods = [{"name": "projection", "outcome": outcome}, "oscmfh"]
    table, errors = wait_for_process(start_run("out", "--jobs", jobs, methods=methods, seeds=1), 1)
    assert "failed" in next(line for line in table.splitlines() if "Projection" in line)
    assert "Failed: projection, 8 bits, seed 0" in errors and reason in errors
    assert len(list_results(tmp_path / "out")) == 1
    assert reason in (tmp_path / "out/README.md").read_text()


def test_editing_plugin_invalidates_its_runs_on_resume(start_run, plugin):
    methods = ["oscmfh", "projection"]
    wait_for_process(start_run("out", "--jobs", 1, methods=methods, seeds=1))
    assert wait_for_process(start_run("out", "--dry-run", "--resume", methods=methods, seeds=1))[0] == ""
    plugin.write_text(plugin.read_text().replace("> 0", ">= 0"))
    assert (
        wait_for_process(start_run("out", "--dry-run", "--resume", methods=methods, seeds=1))[0]
        == "projection, 8 bits, seed 0\n"
    )
    assert "or raises, or exits" in wait_for_process(start_cli_process("methods", "projection"))[0]


@pytest.fixture
def cluster(plugin, tmp_path):
    """Start a scheduler and two workers on loopback. Yield its address and the three processes."""

    def start_node(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        # Each node has its own working directory, and knows neither the data's path nor the output's.
        working_directory = tmp_path / f"node-{len(cluster)}"
        working_directory.mkdir()
        command += ["--dashboard-address", "127.0.0.1:0"]
        cluster.append(subprocess.Popen(command, cwd=working_directory, stderr=subprocess.DEVNULL))

    cluster, scheduler_file = [], tmp_path / "scheduler.json"
    try:
        start_node("scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        for _ in range(2):
            start_node("worker", address, "--nthreads", "1", "--no-nanny")
        from distributed import Client

        with Client(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, cluster
    finally:
        for node in cluster:
            node.kill()
            node.wait()


def test_cluster_survives_loss_of_worker(start_run, serial_scores, cluster, tmp_path):
    address, nodes = cluster
    process = start_run("out", "--scheduler", address, **SLOW_GRID)
    wait_until(lambda: len(list_results(tmp_path / "out")) >= 4)
    nodes[1].kill()
    assert len(list_results(tmp_path / "out")) < 24
    wait_for_process(process)
    assert (tmp_path / "out/runs.csv").read_text() == serial_scores


def test_cluster_without_workers_gives_warning(start_run, cluster):
    address, nodes = cluster
    for worker in nodes[1:]:
        worker.kill()
    process = start_run("out", "--scheduler", address, **SLOW_GRID)
    assert any("The scheduler has no worker" in line for line in process.stderr)
    assert process.poll() is None
    process.kill()
    process.communicate()


def test_lost_scheduler_gives_one_error_message(start_run, cluster, tmp_path):
    address, nodes = cluster
    process = start_run("out", "--scheduler", address, **SLOW_GRID)
    wait_until(lambda: len(list_results(tmp_path / "out")) >= 2)
    nodes[0].kill()
    errors = wait_for_process(process, 2)[1]
    assert "the scheduler was lost" in errors.splitlines()[-1]
    assert "Traceback" not in errors and "distributed" not in errors


def test_simultaneous_commands_on_different_datasets_keep_one_dataset(start_run, settings, tmp_path):
    save_dataset(tmp_path / "other.npz", make_small_dataset(seed=1))
    processes = {}
    for name in ("small", "other"):
        (tmp_path / f"{name}.yaml").write_text(
            yaml.safe_dump(settings | SLOW_GRID | {"dataset": f"{name}.npz"})
        )
        processes[name] = start_cli_process(
            "run", tmp_path / f"{name}.yaml", "--out", tmp_path / "out", "-j", 1
        )
    errors = {name: process.communicate(timeout=300)[1] for name, process in processes.items()}
    winner, loser = sorted(processes, key=lambda name: processes[name].returncode)
    assert (processes[winner].returncode, processes[loser].returncode) == (0, 2)
    assert f"holds results on other data ({winner}" in errors[loser]
    assert set(pd.read_csv(tmp_path / "out/runs.csv").dataset) == {winner}
    assert len(list_results(tmp_path / "out")) == 24


# Runs the CLI, and sends itself SIGKILL just before it renames a temporary file to the given name or suffix.
KILL_BEFORE_RENAME = """
import os, signal, sys
from oscmfh.cli import main

def kill_before_rename(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_rename)
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("file_name", "is_consistent"),
    [(".npz", True), (INCOMPLETE_MARKER_NAME, True), ("summary.csv", False), ("manifest.json", False)],
)
def test_kill_during_writing_leaves_consistent_or_marked_directory(
    settings, tmp_path, file_name, is_consistent
):
    config, out = tmp_path / "config.yaml", tmp_path / "out"
    config.write_text(yaml.safe_dump(settings))
    run_cli("run", config, "--out", out, "-j", 1, "--set", "seeds=1")
    old_files = {path: path.read_bytes() for path in out.glob("[!.]*.*")}
    command = [sys.executable, "-c", KILL_BEFORE_RENAME, file_name, "run", config, "--out", out, "-j", "1"]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == -signal.SIGKILL
    assert list(out.rglob("*.part"))
    assert (old_files == {path: path.read_bytes() for path in out.glob("[!.]*.*")}) == is_consistent
    assert (out / INCOMPLETE_MARKER_NAME).exists() != is_consistent

    run_cli("run", config, "--out", out, "-j", 1)
    assert not list(out.rglob("*.part")) and not (out / INCOMPLETE_MARKER_NAME).exists()
    assert set(pd.read_csv(out / "runs.csv").seed) == {0, 1} and set(
        pd.read_csv(out / "summary.csv").seeds
    ) == {2}


def test_cluster_workers_read_files_that_they_can_see(settings, cluster, tmp_path):
    settings |= {"seeds": 1, "validation": 50}
    expected = run_experiment(settings, tmp_path / "serial", jobs=1).scores
    with mock.patch("distributed.Client.publish_dataset", side_effect=AssertionError):
        assert run_experiment(settings, tmp_path / "files", scheduler=cluster[0]).scores.equals(expected)
    # The workers find other data at the same path, and must not use it.
    settings["dataset"], path = load_dataset(settings["dataset"]), settings["dataset"]
    save_dataset(path, make_small_dataset(seed=1))
    assert run_experiment(settings, tmp_path / "other", scheduler=cluster[0]).scores.equals(expected)


def test_lazy_features_are_sent_to_workers_that_cannot_load_them(settings, cluster, tmp_path):
    expected = run_experiment(settings, tmp_path / "serial", jobs=1).scores
    with keep_features_on_disk():
        dataset = replace(load_dataset(settings["dataset"]), loader=partial(load_dataset, "missing.npz"))
    report = run_experiment(settings | {"dataset": dataset}, tmp_path / "out", scheduler=cluster[0])
    assert report.scores.equals(expected)


def test_documented_sharded_training_equals_one_model(cluster, tmp_path):
    from distributed import Client

    namespace, dataset = {"__name__": "example"}, make_small_dataset(tags=None)
    exec(next(code for code in find_code_blocks("docs/grids.md", "python") if "merge" in code), namespace)
    labels = dataset.train.labels.argmax(axis=1)
    order = np.argsort(labels, kind="stable")  # Each shard lacks some classes.
    arrays = {"image": dataset.train.image[order], "text": dataset.train.text[order], "labels": labels[order]}
    shards = [[tmp_path / f"{name}_{index}.npy" for name in arrays] for index in range(3)]
    for paths, rows in zip(shards, np.array_split(np.arange(len(order)), 3), strict=True):
        for path, array in zip(paths, arrays.values(), strict=True):
            np.save(path, array[rows])
    with Client(cluster[0]) as client:
        model = namespace["train_on_cluster"](client, shards)
    expected = MESH(bits=64, seed=0, trust_labels=True).fit(**arrays)
    np.testing.assert_array_equal(model.database_codes(), expected.database_codes())
    codes = (each.encode(dataset.queries.image, "image") for each in (model, expected))
    assert np.unpackbits(np.bitwise_xor(*codes)).mean() < 0.01
