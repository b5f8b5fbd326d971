"""Saved files depend only on the schemas, never on class or attribute names."""

import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from inspect import isabstract
from pathlib import Path

import oscmfh
from oscmfh.methods.state import get_schema, iter_state_classes

PACKAGE = Path(oscmfh.__file__).parent
# The persistence package calls these methods by name.
HOOKS = {"_serialize_state", "_restore_state", "_get_derived_attributes"}
SAVE_SCRIPT = """
import sys, numpy as np, oscmfh
rng = np.random.default_rng(0)
image, text, labels = rng.normal(size=(90, 5)), rng.random((90, 30)) < 0.05, rng.integers(3, size=90)
for name in ("mesh", "oscmfh"):
    method = oscmfh.make_method(name, bits=8)
    for rows in (slice(60), slice(60, 90)):
        method.partial_fit(image[rows], text[rows], labels[rows]).hash_functions()
    oscmfh.save_method(method, f"{sys.argv[1]}/{name}.h5")
print(oscmfh.__file__, *vars(method))
"""


def list_builtin_state_classes():
    for package in ("methods", "index"):
        for module in pkgutil.walk_packages([str(PACKAGE / package)], f"oscmfh.{package}."):
            import_module(module.name)
    return {cls for cls in iter_state_classes() if cls.__module__.startswith("oscmfh.")}


def test_builtin_classes_declare_unique_type_names():
    classes = [
        cls
        for cls in list_builtin_state_classes()
        if not isabstract(cls) and not cls.__name__.startswith("_")
    ]
    assert [cls.__name__ for cls in classes if "saved_as" not in vars(cls)] == []
    assert len({get_schema(cls).kind for cls in classes}) == len(classes)


def test_renaming_private_names_preserves_file_bytes(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "renamed/oscmfh", ignore=shutil.ignore_patterns("__pycache__"))
    sources = {path: path.read_text(encoding="utf-8") for path in (copy / "methods").rglob("*.py")}
    names = set(re.findall(r"\bself\.(_[a-z]\w*)", "".join(sources.values())))
    names |= {
        cls.__name__
        for cls in list_builtin_state_classes()
        if ".online." in cls.__module__ and not hasattr(cls, "about")
    }
    for path, text in sources.items():
        path.write_text(re.sub(rf"\b({'|'.join(names - HOOKS)})\b", r"\1_renamed", text), encoding="utf-8")

    outputs = []
    for root, directory in ((PACKAGE.parent, tmp_path), (copy.parent, copy.parent)):
        environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(root)}
        outputs.append(
            subprocess.check_output(
                [sys.executable, "-c", SAVE_SCRIPT, directory], cwd=directory, env=environment
            )
        )
    assert b"_rng_renamed" in outputs[1]
    assert b"_renamed" not in outputs[0]
    for name in ("mesh.h5", "oscmfh.h5"):
        assert (tmp_path / name).read_bytes() == (copy.parent / name).read_bytes()
