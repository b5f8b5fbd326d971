"""Loading methods from file.py:Class references."""

import random
import sys

import pytest

from oscmfh import InputError, make_method
from oscmfh.methods.registry import load_method_class
from tests.methods.examples import get_tutorial_source

WITH_SIBLING = "from codeword_settings import RIDGE\n" + get_tutorial_source().replace("(1.0,", "(RIDGE,")


@pytest.fixture(autouse=True)
def isolate_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write_method_file(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return f"{path}:CodeWords"


def test_file_is_reloaded_only_after_edit(tmp_path):
    name = write_method_file(tmp_path / "My Method.v2.py", get_tutorial_source())
    assert load_method_class(name) is type(make_method(name, ridge=3))
    write_method_file(tmp_path / "My Method.v2.py", get_tutorial_source().replace("(1.0,", "(2.0,"))
    assert make_method(name).ridge == 2


def test_sibling_modules_are_current_and_per_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    for directory, ridge in (("a", 2), ("b", 3), ("a", 4)):
        write_method_file(tmp_path / directory / "codeword_settings.py", f"RIDGE = {ridge}")
        assert make_method(write_method_file(tmp_path / directory / "method.py", WITH_SIBLING)).ridge == ridge


def test_file_does_not_shadow_module_of_same_name(tmp_path):
    make_method(write_method_file(tmp_path / "random.py", get_tutorial_source()))
    assert sys.modules["random"] is random


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (get_tutorial_source(), "other.py:CodeWords", r"other\.py: there is no such file"),
        (get_tutorial_source(), "method.py", r"class name is missing"),
        (get_tutorial_source(), "method.py:codewords", r"did you mean 'CodeWords'"),
        (get_tutorial_source(), "method.py:Linear", r"Linear must be a subclass of"),
        (
            get_tutorial_source().replace("about =", "note ="),
            "method.py:CodeWords",
            r"must declare its metadata",
        ),
        (get_tutorial_source().replace("_learn", "_fit"), "method.py:CodeWords", r"must define _learn"),
        ("x = 1", "method.py:CodeWords", r"defines no subclass of Method"),
        ("x = 1\nimport nothing_here", "method.py:A", r"method\.py, line 2: ModuleNotFoundError"),
        ("x = 1\ndef f(:", "method.py:A", r"SyntaxError: .*line 2"),
        ("raise SystemExit(3)", "method.py:A", r"line 1: SystemExit"),
    ],
    ids=range(10),
)
def test_invalid_reference_raises_descriptive_error(tmp_path, text, name, message):
    write_method_file(tmp_path / "method.py", text)
    with pytest.raises(InputError, match=message):
        make_method(f"{tmp_path}/{name}")
