"""Loading a user-defined method from a Python file, referenced as `path/to/file.py:Class`."""

import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from oscmfh.methods.base import Method
from oscmfh.methods.metadata import About
from oscmfh.utils.errors import InputError, add_error_context, make_unknown_name_error


@dataclass(frozen=True)
class _LoadedFile:
    """A file's module, the modules it imported from its directory (siblings), and their sources by path."""

    directory: Path
    module: ModuleType
    sources: dict[Path, bytes]
    siblings: dict[str, ModuleType] = field(default_factory=dict)

    def is_current(self) -> bool:
        return all(path.is_file() and path.read_bytes() == source for path, source in self.sources.items())

    @contextmanager
    def use_siblings(self) -> Iterator[None]:
        """Resolve imports in `directory` first, hiding same-named siblings of other method files."""
        for name in sibling_module_names:
            sys.modules.pop(name, None)
        sys.modules.update(self.siblings)
        previous_names = set(sys.modules)
        sys.path.insert(0, str(self.directory))
        # A .pyc file would hide an edit that keeps the source's size and modification second.
        previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = previous_setting
            for name in set(sys.modules) - previous_names:
                self._register_if_sibling(name, sys.modules[name])
            sys.path.remove(str(self.directory))

    def _register_if_sibling(self, name: str, module: ModuleType) -> None:
        attributes, root = getattr(module, "__dict__", {}), self.directory / name.partition(".")[0]
        file = attributes.get("__file__")
        # A namespace package has `__path__` but no `__file__`.
        paths = map(Path, [file] if file else attributes.get("__path__", []))
        if any(path == root.with_suffix(".py") or path.is_relative_to(root) for path in paths):
            sibling_module_names.add(name)
            self.siblings[name] = module
            if file:
                self.sources[Path(file)] = Path(file).read_bytes()


_loaded_files: dict[Path, _LoadedFile] = {}
# The names of all modules that were imported from the directory of a method's file.
sibling_module_names: set[str] = set()


def is_file_reference(name: str) -> bool:
    """Return whether a method name has the form `file.py:Class` or `file.py`."""
    return name.endswith(".py") or name.rpartition(":")[0].endswith(".py")


def load_class_from_file(reference: str) -> type[Method]:
    """Return the class that `file.py:Class` references. The file is executed again only after an edit."""
    if reference.endswith(".py"):
        raise InputError(f"{reference}: the class name is missing; use {reference}:YourClass")
    file, _, class_name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{path}: there is no such file")
    if path not in _loaded_files or not _loaded_files[path].is_current():
        _loaded_files[path] = _load_file(path)
    namespace = vars(_loaded_files[path].module)
    with add_error_context(file):
        if class_name not in namespace:
            class_names = [name for name, value in namespace.items() if _is_method_with_metadata(value)]
            if not class_names:
                raise InputError("the file defines no subclass of Method with `about`; see docs/extending.md")
            raise make_unknown_name_error("class", class_name, class_names)
        return validate_method_class(namespace[class_name])


def use_sibling_modules(cls: type) -> AbstractContextManager[None]:
    """Return a context in which imports resolve in the directory of the file that defined `cls`, if any."""
    module_names = {base.__module__ for base in cls.__mro__}
    files = [loaded for loaded in _loaded_files.values() if loaded.module.__name__ in module_names]
    return files[0].use_siblings() if files else nullcontext()


def validate_method_class(cls: object) -> type[Method]:
    """Return `cls`, or raise an InputError unless it is a concrete subclass of `Method` with metadata."""
    if not (isinstance(cls, type) and issubclass(cls, Method)):
        raise InputError(f"{getattr(cls, '__name__', cls)} must be a subclass of oscmfh.methods.base.Method")
    if inspect.isabstract(cls):
        raise InputError(f"{cls.__name__} must define {', '.join(sorted(cls.__abstractmethods__))}")
    if not isinstance(getattr(cls, "about", None), About):
        raise InputError(f"{cls.__name__} must declare its metadata: about = About(title, citation, basis)")
    return cls


def _is_method_with_metadata(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Method) and hasattr(value, "about")


def _load_file(path: Path) -> _LoadedFile:
    """Execute the file under a module name unique to `path`, so that it shadows no other module."""
    module_name = f"{path.stem.replace('.', '_')}@{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec = spec_from_file_location(module_name, path)
    assert spec is not None
    module = sys.modules[module_name] = module_from_spec(spec)
    loaded = _LoadedFile(path.parent, module, {path: path.read_bytes()})
    importlib.invalidate_caches()
    try:
        with loaded.use_siblings():
            exec(compile(loaded.sources[path], path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        line_number = find_error_line(error, path)
        location = f"{path}, line {line_number}" if line_number else path
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For imports inside functions that the user calls directly.
    return loaded


def find_error_line(error: BaseException, path: Path) -> int | None:
    """Return the line number of the innermost traceback frame in the file `path`, or None."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((frame.lineno for frame in frames if Path(frame.filename) == path), None)
