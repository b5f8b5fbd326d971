"""Loading a pretrained encoder by hub name or directory. torch is imported only when one is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from oscmfh.encoders.constants import DEFAULT_MODEL, PRECISIONS
from oscmfh.encoders.encoder import Encoder
from oscmfh.encoders.hub import find_model, get_first_line
from oscmfh.utils.errors import InputError, make_unknown_name_error

_REQUIRED_MODULES = ("torch", "torchvision", "transformers", "timm", "sentence_transformers")


def has_embed_extra() -> bool:
    """Return whether the libraries of the `embed` extra are installed."""
    return all(find_spec(name) for name in _REQUIRED_MODULES)


def check_embed_extra() -> None:
    """Raise `InputError` with installation instructions if the `embed` extra is not installed."""
    if not has_embed_extra():
        raise InputError("models need the `embed` extra; in a clone of oscmfh, run `pip install '.[embed]'`")


def open_encoder(model: str | Path = DEFAULT_MODEL, precision: str = "auto") -> Encoder:
    """Load a pretrained model, on a GPU if a supported one is available.

    Args:
        model: A name on the Hugging Face hub, `NAME@REVISION`, or the directory of a saved model. It must
            have safetensors weights, and must not require custom code.
        precision: "float32", "bfloat16", or "auto" for bfloat16 if the hardware supports it.
    """
    if precision not in PRECISIONS:
        raise make_unknown_name_error("precision", precision, PRECISIONS)
    check_embed_extra()
    files = find_model(model)
    with _suppress_transformers_logging():
        from oscmfh.encoders.networks import load_network, select_device

        try:
            return Encoder(files, load_network(files.directory, *select_device(precision)))
        except Exception as error:  # The libraries raise many exception types for an unsupported model.
            reason = get_first_line(error)
            if "custom code" in reason or "trust_remote_code" in str(error):
                reason = "it requires custom code, which is never run"
            raise InputError(f"the model {model} cannot be loaded: {reason}; use another model") from error


@contextmanager
def _suppress_transformers_logging() -> Iterator[None]:
    """Disable transformers' progress bars, and its warnings about unused weights."""
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
