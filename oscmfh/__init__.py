"""Online cross-modal hashing: short binary codes with which a text finds images and an image texts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from oscmfh.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from oscmfh.api.codes import load_codes as load_codes
    from oscmfh.api.pipeline import run_experiment as run_experiment
    from oscmfh.data.dataset import Dataset as Dataset
    from oscmfh.data.dataset import Pairs as Pairs
    from oscmfh.index.index import Index as Index
    from oscmfh.io.loading import load_dataset as load_dataset
    from oscmfh.methods.online.mesh import MESH as MESH
    from oscmfh.methods.online.oscmfh import OSCMFH as OSCMFH
    from oscmfh.methods.registry import make_method as make_method
    from oscmfh.persistence.saving import load_method as load_method
    from oscmfh.persistence.saving import save_method as save_method
    from oscmfh.retrieval.evaluation import evaluate as evaluate
    from oscmfh.retrieval.search import hamming_top_k as hamming_top_k
    from oscmfh.utils.errors import InputError as InputError
    from oscmfh.utils.threads import blas_threads as blas_threads

# Imported on first use, so that `oscmfh --help` loads neither numpy nor numba.
_MODULES = {
    "Dataset": "oscmfh.data.dataset",
    "Index": "oscmfh.index.index",
    "InputError": "oscmfh.utils.errors",
    "MESH": "oscmfh.methods.online.mesh",
    "OSCMFH": "oscmfh.methods.online.oscmfh",
    "Pairs": "oscmfh.data.dataset",
    "blas_threads": "oscmfh.utils.threads",
    "evaluate": "oscmfh.retrieval.evaluation",
    "hamming_top_k": "oscmfh.retrieval.search",
    "load_codes": "oscmfh.api.codes",
    "load_dataset": "oscmfh.io.loading",
    "load_method": "oscmfh.persistence.saving",
    "make_method": "oscmfh.methods.registry",
    "run_experiment": "oscmfh.api.pipeline",
    "save_method": "oscmfh.persistence.saving",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'oscmfh' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
