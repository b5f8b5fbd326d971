"""Adapters for joint, image-only and text-only pretrained networks, and device selection."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image

from oscmfh.data.features import Modality
from oscmfh.encoders.encoder import ModelInputs, Network
from oscmfh.encoders.hub import get_first_line
from oscmfh.encoders.preprocessing import create_preprocessor
from oscmfh.utils.errors import InputError

_LOAD_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_logger = logging.getLogger(__name__)


def select_device(precision: str) -> tuple[str, str]:
    """Return the device, a GPU if one is usable, and `precision` with "auto" resolved for that device."""
    if _is_cuda_usable():
        device, has_bfloat16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    elif torch.backends.mps.is_available():
        device, has_bfloat16 = "mps", False
    else:
        capabilities = torch.cpu.get_capabilities()
        device, has_bfloat16 = "cpu", bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    if precision == "auto":
        precision = "bfloat16" if has_bfloat16 else "float32"
    return device, precision


def _is_cuda_usable() -> bool:
    """Launch one kernel, since `is_available` is also true for a GPU that this torch build has none for."""
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        _logger.warning("Using the CPU, because PyTorch cannot use this GPU (%s)", get_first_line(error))
        return False
    return True


def load_network(directory: Path, device: str, precision: str) -> Network:
    """Load the model in `directory` with the adapter that matches its transformers class."""
    config = transformers.AutoConfig.from_pretrained(directory, **_LOAD_OPTIONS)
    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    if hasattr(model_class, "get_image_features") and hasattr(model_class, "get_text_features"):
        return JointNetwork(directory, device, precision)
    if model_class.main_input_name == "pixel_values":
        return ImageNetwork(directory, device, precision)
    if model_class.main_input_name == "input_ids":
        return TextNetwork(directory, device, precision)
    raise InputError(f"a {config.model_type} model accepts neither images nor texts")


class ImageNetwork(Network):
    """A transformers or timm image model. Its features are the input of its classification head.

    For VGG they are the 4,096 activations of the second fully connected layer, after its ReLU.
    """

    modalities: tuple[Modality, ...] = ("image",)

    def __init__(self, directory: Path, device: str, precision: str) -> None:
        super().__init__(device, precision)
        self._model, self._has_pooler = _load_checkpoint(transformers.AutoModel, directory, precision)
        if hasattr(self._model.config, "mask_ratio"):
            self._model.config.mask_ratio = 0.0  # A masked autoencoder would mask most patches at random.
        self._model.to(device).eval()
        processor = transformers.AutoImageProcessor.from_pretrained(directory, **_LOAD_OPTIONS)
        self._preprocessor = create_preprocessor(processor)

    def preprocess_image(self, image: Image) -> ModelInputs:
        return self._preprocessor.process_image(image)

    def compute_image_features(self, images: list[ModelInputs]) -> np.ndarray:
        if len({inputs["pixel_values"].shape for inputs in images}) > 1:
            return np.concatenate([self.compute_image_features([inputs]) for inputs in images])
        batch = {key: torch.cat([inputs[key] for inputs in images]) for key in images[0]}
        with torch.inference_mode():
            batch = self._preprocessor.process_batch(batch, self.device)
            return _to_numpy(self._forward_images(self._move_to_device(batch)))

    def _forward_images(self, batch: ModelInputs) -> torch.Tensor:
        output = self._model(**batch)
        if self._has_pooler and output.get("pooler_output") is not None:
            return torch.flatten(output.pooler_output, 1)
        hidden_state: torch.Tensor = output.last_hidden_state
        return hidden_state.mean(dim=(2, 3)) if hidden_state.ndim == 4 else hidden_state[:, 0]

    def _move_to_device(self, batch: ModelInputs) -> ModelInputs:
        dtype = getattr(torch, self.precision)
        return {
            key: values.to(self.device, dtype if values.is_floating_point() else values.dtype)
            for key, values in batch.items()
        }


class JointNetwork(ImageNetwork):
    """A model such as SigLIP or CLIP, which embeds images and texts as unit vectors in a shared space."""

    modalities: tuple[Modality, ...] = ("image", "text")

    def __init__(self, directory: Path, device: str, precision: str) -> None:
        super().__init__(directory, device, precision)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(directory, **_LOAD_OPTIONS)
        _check_tokenizer(self._tokenizer)
        max_positions = self._model.config.text_config.max_position_embeddings
        self._max_tokens = min(max_positions, self._tokenizer.model_max_length)

    def compute_text_features(self, texts: list[str]) -> np.ndarray:
        padding = "longest"
        if "siglip" in self._model.config.model_type:
            # SigLIP was trained on lower-case text padded to the maximum length, and pools the last token.
            texts, padding = [text.lower() for text in texts], "max_length"
        tokens = self._tokenizer(
            texts, padding=padding, truncation=True, max_length=self._max_tokens, return_tensors="pt"
        )
        with torch.inference_mode():
            return _to_numpy(_normalize_output(self._model.get_text_features(**self._move_to_device(tokens))))

    def _forward_images(self, batch: ModelInputs) -> torch.Tensor:
        return _normalize_output(self._model.get_image_features(**batch))


class TextNetwork(Network):
    """A text model, pooled as its sentence-transformers configuration specifies, or else by mean pooling."""

    modalities: tuple[Modality, ...] = ("text",)

    def __init__(self, directory: Path, device: str, precision: str) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__(device, precision)
        options = {"dtype": precision, "use_safetensors": True}
        self._model = SentenceTransformer(
            str(directory), device=device, model_kwargs=options, **_LOAD_OPTIONS
        )
        _check_tokenizer(self._model.tokenizer)
        # sentence-transformers does not report missing weights, so the checkpoint is loaded a second time.
        _load_checkpoint(type(self._model.transformers_model), directory, precision)

    def compute_text_features(self, texts: list[str]) -> np.ndarray:
        features = self._model.encode(texts, batch_size=len(texts), show_progress_bar=False)
        return np.asarray(features, np.float32)


def _load_checkpoint(model_class: Any, directory: Path, precision: str) -> tuple[Any, bool]:
    """Return the model, and whether the checkpoint has weights for its pooler.

    transformers initialises missing weights at random. Classifiers are often saved without a pooler, which
    the features do not need; any other missing weight would make them noise.
    """
    model, loading_info = model_class.from_pretrained(
        directory, dtype=precision, use_safetensors=True, output_loading_info=True, **_LOAD_OPTIONS
    )
    missing_keys = loading_info["missing_keys"]
    if required := [key for key in missing_keys if not key.startswith("pooler.")]:
        raise InputError(f"the checkpoint is missing {len(required)} tensors, including {min(required)!r}")
    return model, not missing_keys


def _check_tokenizer(tokenizer: Any) -> None:
    """Reject the empty tokenizer that transformers silently creates if the tokenizer files are missing."""
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError("its tokenizer files are missing")


def _normalize_output(output: Any) -> torch.Tensor:
    return torch.nn.functional.normalize(output.pooler_output.float(), dim=1)


def _to_numpy(features: torch.Tensor) -> np.ndarray:
    return np.asarray(features.float().cpu())
