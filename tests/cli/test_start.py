import os
import subprocess
import sys

import pytest

import oscmfh
from oscmfh.cli import main
from oscmfh.methods.registry import list_method_names
from tests.support import run_cli


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "oscmfh", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "index" in process.stdout
    assert not any(f" {name}\n" in process.stderr for name in ("numpy", "numba", "pydantic", "yaml", "tqdm"))


def test_public_names_have_docstrings():
    assert all(getattr(oscmfh, name).__doc__ for name in oscmfh.__all__)


def test_methods_command_lists_every_method():
    listing = run_cli("methods").stdout
    assert all(name in listing for name in list_method_names())
    assert "lambda" in run_cli("methods", "OSCMFH-U").stdout
    assert "did you mean 'doch'" in run_cli("methods", "dochh", status=2).stderr


def test_output_is_utf8_in_any_locale():
    command, environment = (
        [sys.executable, "-m", "oscmfh", "configs"],
        os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert "λ".encode() in subprocess.run(command, capture_output=True, env=environment, check=True).stdout


@pytest.mark.parametrize("name", ["report", "tables", "index"])
@pytest.mark.parametrize("during_import", [False, True])
def test_keyboard_interrupt_exits_with_status_130(name, during_import, monkeypatch):
    def interrupt(*_arguments, **_options):
        if during_import:
            raise ImportError("initialization failed") from KeyboardInterrupt()
        raise KeyboardInterrupt

    monkeypatch.setattr(main.get_command(None, name), "make_context", interrupt)
    assert "Interrupted" in run_cli(name, status=130).stderr
