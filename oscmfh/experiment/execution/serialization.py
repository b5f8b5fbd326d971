"""Pickling batches for workers, which may have neither the file nor the notebook of a user-defined class."""

import ast
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, ModuleType

from oscmfh.experiment.environment import SITE_DIRECTORY_NAMES
from oscmfh.experiment.storage.cache_key import list_user_classes
from oscmfh.experiment.training import Batch, get_first_run
from oscmfh.methods.base import Method
from oscmfh.methods.from_file import sibling_module_names, use_sibling_modules
from oscmfh.methods.registry import find_installed_name


def is_pickled_by_value(method: type[Method]) -> bool:
    """Return whether the code of `method` is sent to workers. They import an installed method themselves."""
    return find_installed_name(method) is None


def is_picklable(batch: Batch) -> bool:
    """Return False if the batch's class refers to an object that cannot be pickled, such as an open file."""
    try:
        serialize_batch(batch)
    except Exception:
        return False
    return True


def serialize_batch(batch: Batch) -> bytes:
    """Pickle `batch`, with the code of a user-defined class and of the modules beside it that it imports."""
    method = get_first_run(batch).method
    if not is_pickled_by_value(method):
        return pickle.dumps((batch, {}))
    import cloudpickle

    class FileNamePreservingPickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> object:
            # cloudpickle drops the file name of a code object, which the message of a Failure needs.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    deferred_modules = _import_deferred_modules(method)
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [module for module in _list_user_modules(method) if module.__name__ not in registered]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        FileNamePreservingPickler(buffer := io.BytesIO()).dump((batch, deferred_modules))
        return buffer.getvalue()
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def deserialize_batch(content: bytes) -> Batch:
    """Invert `serialize_batch` in a worker, and install the modules that the method imports later."""
    payload: tuple[Batch, dict[str, ModuleType]] = pickle.loads(content)
    batch, deferred_modules = payload
    sys.modules.update(deferred_modules)
    return batch


def _import_deferred_modules(method: type[Method]) -> dict[str, ModuleType]:
    """Return the user's modules that are imported inside functions, which pickling would not reach."""
    directories = _list_import_directories(method)
    pending = [sys.modules.get(cls.__module__) for cls in list_user_classes(method)]
    visited, deferred_modules = set(), {}
    with use_sibling_modules(method):
        while pending:
            for name, is_deferred in _iter_imports(pending.pop()):
                package = name.partition(".")[0]
                is_local = any(
                    (path / package).is_dir() or (path / f"{package}.py").is_file() for path in directories
                )
                if is_local and package != "oscmfh" and (name, is_deferred) not in visited:
                    visited.add((name, is_deferred))
                    # `name` may be an attribute. A real import error is reported by the run itself.
                    with suppress(Exception):
                        pending.append(module := import_module(name))
                        if is_deferred:
                            deferred_modules[name] = module
    return deferred_modules


def _iter_imports(module: ModuleType | None) -> Iterator[tuple[str, bool]]:
    """Yield each dotted name that `module` imports, and whether it does so inside a function."""
    path = Path(getattr(module, "__file__", None) or "")
    if module is None or path.suffix != ".py" or not path.is_file():
        return
    tree = ast.parse(path.read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    deferred_nodes = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = []
            if isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    prefix = resolve_name("." * node.level + (node.module or ""), module.__package__).split(
                        "."
                    )
            for alias in node.names:
                segments = prefix + alias.name.split(".")
                for length in range(1, len(segments) + 1):
                    yield ".".join(segments[:length]), node in deferred_nodes


def _list_user_modules(method: type[Method]) -> list[ModuleType]:
    """Return the loaded modules from the directories of `method` and its user-defined bases."""
    directories = _list_import_directories(method)
    return [
        module
        for name, module in list(sys.modules.items())
        # cloudpickle registers modules by name, and a sibling of another file may have this name at present.
        if name in sibling_module_names
        or (
            name.partition(".")[0] != "oscmfh"
            and _get_import_directory(module) in directories
            and module.__name__ == name
        )
    ]


def _list_import_directories(method: type[Method]) -> set[Path]:
    # A notebook has no file, and imports from the working directory.
    modules = (sys.modules.get(cls.__module__) for cls in list_user_classes(method))
    directories = {_get_import_directory(module) or Path.cwd() for module in modules}
    return {directory for directory in directories if directory.name not in SITE_DIRECTORY_NAMES}


def _get_import_directory(module: ModuleType | None) -> Path | None:
    """Return the directory that contains the file of `module`, or its top-level package."""
    attributes = getattr(module, "__dict__", {})
    path = Path(attributes.get("__file__") or "")
    depth: int = attributes.get("__name__", "").count(".") + (1 if path.stem == "__init__" else 0)
    return path.parents[depth] if path.suffix == ".py" and depth < len(path.parents) else None
