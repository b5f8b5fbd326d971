import subprocess
import sys

METHOD = """
from joblib.externals.loky import process_executor
from oscmfh import OSCMFH

class Growing(OSCMFH):
    def _start(self, chunk):
        super()._start(chunk)
        # Makes joblib detect a memory leak, as it does for a worker with a large moment cache.
        process_executor._MAX_MEMORY_LEAK_SIZE, process_executor._MEMORY_LEAK_CHECK_DELAY = -(10**12), 0
"""


def test_replacing_worker_for_memory_growth_loses_no_run(tmp_path):
    (tmp_path / "growing.py").write_text(METHOD)
    (tmp_path / "c.yaml").write_text("{dataset: demo, methods: [./growing.py:Growing], bits: 8, seeds: 6}")
    command = [sys.executable, "-m", "oscmfh", "run", "c.yaml", "--jobs", "2", "--out", "out"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Warning" not in process.stderr
    assert len(list((tmp_path / "out").glob("store/*/*.npz"))) == 6
