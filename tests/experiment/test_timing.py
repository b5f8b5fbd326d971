"""Timed runs: their clocks, and that a table's times come from one invocation."""

import subprocess
import sys
import threading
import time

import pytest

from oscmfh.api.reporting import rebuild_report
from oscmfh.experiment.timing import measure_duration
from tests.experiment.support import make_spy_class, run_and_count

pytestmark = pytest.mark.usefixtures("no_figures")

SPIN = "import time\nwhile time.thread_time() < 0.2: pass"


def test_waiting_counts_only_as_wall_clock_time(settings, tmp_path):
    method = make_spy_class(lambda method, chunk: time.sleep(0.2))
    report, _ = run_and_count(
        settings, tmp_path / "out", methods=method, timing=True, seeds=1, chunk_size=120
    )
    assert (report.times.wall_seconds - report.times.seconds > 0.15).all()
    assert report.times.query_seconds.notna().tolist() == [False, True]
    assert "less than half of the wall-clock time of Spy" in report.text("markdown")


def test_cpu_time_includes_threads_and_subprocesses():
    with measure_duration(include_subprocesses=False) as threaded:
        thread = threading.Thread(target=exec, args=(SPIN, {}))
        thread.start()
        thread.join()
    with measure_duration(include_subprocesses=True) as terminated:
        subprocess.run([sys.executable, "-c", SPIN], check=True)
    command = [sys.executable, "-c", f"{SPIN}\nprint(flush=True)\ninput()"]
    with measure_duration(include_subprocesses=True) as running:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
    process.communicate(b"\n")
    assert min(threaded.cpu, terminated.cpu, running.cpu) > 0.15


def test_timed_runs_are_reused_only_all_together(settings, tmp_path):
    def count_runs(methods, **changes):
        return run_and_count(settings, tmp_path / "out", methods=methods, timing=True, seeds=1, **changes)[1]

    assert [count_runs("oscmfh"), count_runs("oash"), count_runs("oscmfh, oash")] == [1, 1, 2]
    for path in (tmp_path / "out").glob("store/*/*.scores"):
        path.unlink()
    assert count_runs("oscmfh, oash", metrics="map@10") == 0
    report, _ = run_and_count(settings, tmp_path / "out", methods="oscmfh, oash", timing=True, seeds=1)
    key = report.results.sources[0].manifest.cells[0].key
    (tmp_path / "out/store/v2" / f"{key}.npz").unlink()
    assert count_runs("oscmfh, oash", resume=True) == 2


def test_combined_directories_have_separate_time_tables(settings, tmp_path):
    for name, methods in (("a", "oscmfh, lemon"), ("b", "oscmfh, doch")):
        run_and_count(settings, tmp_path / name, methods=methods, timing=True, seeds=1)
    scores, *time_tables = rebuild_report([tmp_path / "a", tmp_path / "b"]).build_tables()
    assert [row[0].text for row in scores.cells[0]] == ["OSCMFH", "LEMON", "DOCH"]
    assert {table.name: [row[0].text for row in table.cells[0]] for table in time_tables} == {
        "time-directory-1": ["OSCMFH", "LEMON"],
        "time-directory-2": ["OSCMFH", "DOCH"],
    }
