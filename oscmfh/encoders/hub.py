"""Locating a model's files, in a directory or on the Hugging Face hub. Code and pickles are never fetched."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from oscmfh.utils.errors import InputError

_DOWNLOAD_PATTERNS = ["*.json", "*.txt", "*.model", "*.safetensors"]
# Copies of the same weights for other runtimes.
_IGNORE_PATTERNS = ["onnx/*", "openvino/*", "open_clip*"]
# The files that determine a model's features: its weights, configuration and tokenizer.
_FINGERPRINT_PATTERNS = ["*.safetensors", "*config*.json", "modules.json", "*token*.json", "*.model"]
_FINGERPRINT_PATTERNS += ["vocab.*", "merges.txt"]

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    """A model's `name` (its hub name or absolute path), and the local `directory` of its files."""

    name: str
    directory: Path

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the weights, configuration and tokenizer, independent of their location."""
        digest = hashlib.sha256()
        for directory in _list_module_directories(self.directory):
            paths = {path for pattern in _FINGERPRINT_PATTERNS for path in directory.glob(pattern)}
            for path in sorted(paths):
                digest.update(_compute_sha256(path).encode())
        return digest.hexdigest()


def find_model(model: str | Path) -> ModelFiles:
    """Resolve a directory, or a hub name `OWNER/NAME[@REVISION]`, which is downloaded unless it is cached."""
    directory = Path(model).expanduser()
    if directory.is_dir():
        files = ModelFiles(str(directory.resolve()), directory)
    elif isinstance(model, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?", model):
        files = ModelFiles(model, _fetch_snapshot(model))
    else:
        raise InputError(f"the model {model} is neither a directory nor a hub name such as OWNER/NAME")
    if not (files.directory / "config.json").is_file():
        raise InputError(f"the model {model} has no config.json; use a model in the transformers format")
    has_weights = any(files.directory.glob("model*.safetensors"))
    if not has_weights or any(map(_has_only_pickles, _list_module_directories(files.directory)[1:])):
        raise InputError(
            f"the model {model} has no weights in the safetensors format, and pickled weights are never "
            "loaded; use another model, or a revision that has them as NAME@REVISION"
        )
    return files


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type name if the message is empty."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _fetch_snapshot(model: str) -> Path:
    """Return a complete snapshot, preferring the cache so that loading needs no network and is stable.

    `snapshot_download` verifies a cached snapshot only against a cached file listing. Without a listing, as
    after `from_pretrained` or `hf_hub_download`, it returns the directory however few files it has.
    """
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    repository, _, revision = model.partition("@")
    require_listing = partial(get_cached_repo_tree, repository, revision=revision or None)
    download = partial(
        snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=_DOWNLOAD_PATTERNS,
        ignore_patterns=_IGNORE_PATTERNS,
    )
    with suppress(CachedRepoTreeNotFoundError, OSError, ValueError):
        require_listing()
        return Path(str(download(local_files_only=True)))
    _logger.info("Fetching %s from the Hugging Face hub", model)
    try:
        directory = Path(str(download()))
    except Exception as error:  # The hub's exceptions and those of its HTTP client have no common base class.
        raise _make_download_error(model, error) from error
    try:
        require_listing()
    except CachedRepoTreeNotFoundError:
        raise InputError(
            f"the cached copy of the model {model} may be incomplete, and the Hugging Face hub could not be "
            "reached to verify it; connect once (with `hf auth login` for a gated model), or pass "
            f"{directory} as the model if it is complete"
        ) from None
    return directory


def _make_download_error(model: str, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return InputError(
            f"the model {model} is gated; request access on its Hugging Face page, then log in with "
            "`hf auth login` or set HF_TOKEN"
        )
    return InputError(
        f"the model {model} is not a local directory, and could not be fetched from the Hugging Face hub "
        f"({get_first_line(error)}); check its name and the network, log in with `hf auth login` if it is "
        "private, or pass the directory of a saved model"
    )


def _list_module_directories(model_directory: Path) -> list[Path]:
    """Return `model_directory`, followed by the directories of its sentence-transformers modules."""
    path = model_directory / "modules.json"
    try:
        modules = json.loads(path.read_bytes()) if path.exists() else []
        return [model_directory, *(model_directory / module["path"] for module in modules if module["path"])]
    except ValueError, KeyError, TypeError:
        raise InputError(f"{path} is not a valid list of modules; save the model again") from None


def _has_only_pickles(directory: Path) -> bool:
    pickles = directory.rglob("pytorch_model.bin")
    return any(not path.with_name("model.safetensors").exists() for path in pickles)


def _compute_sha256(path: Path) -> str:
    # In the hub's cache, a large file is a symlink to a blob whose name is its SHA-256.
    if path.is_symlink() and re.fullmatch("[0-9a-f]{64}", path.readlink().name):
        return path.readlink().name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
