"""Encoder outputs compared with each model's documented float32 usage, and rejection of invalid models."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from oscmfh import InputError
from oscmfh.encoders import opening
from oscmfh.encoders.constants import VGG
from oscmfh.encoders.hub import find_model
from oscmfh.encoders.opening import open_encoder
from tests.encoders.models import (
    DINO,
    MINILM,
    SIGLIP,
    TINY_CONFIG,
    read_captions,
    require_embed_extra,
    require_model,
    save_tiny_joint_model,
)

TEXTS = ["Two dogs play.", "", "A man in a kitchen is making pizzas for his guests, " * 9]


@pytest.fixture
def image_paths(coco):
    return list(read_captions(coco))[:2]


def open_images(image_paths):
    return [Image.open(photo).convert("RGB") for photo in image_paths]


def assert_same_directions(actual, expected):
    expected = expected.detach().numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    norms = np.linalg.norm(actual, axis=1), np.linalg.norm(expected, axis=1)
    assert ((actual * expected).sum(axis=1) / norms[0] / norms[1]).min() > 0.999
    np.testing.assert_allclose(*norms, rtol=0.02)


@pytest.mark.parametrize("model_type", ["siglip", "clip"])
def test_joint_models_match_transformers(model_type, image_paths, tiny_model):
    from transformers import AutoModel, AutoProcessor

    name, padding = (require_model(SIGLIP), "max_length") if model_type == "siglip" else (tiny_model, True)
    directory = find_model(name).directory
    model, processor = AutoModel.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    limit = model.config.text_config.max_position_embeddings
    inputs = processor(
        text=TEXTS,
        images=open_images(image_paths),
        padding=padding,
        truncation=True,
        max_length=limit,
        return_tensors="pt",
    )
    expected, encoder = model(**inputs), open_encoder(name)
    assert encoder.modalities == ("image", "text")
    assert_same_directions(encoder.encode_photos(image_paths), expected.image_embeds)
    assert_same_directions(encoder.encode_texts(TEXTS), expected.text_embeds)


def test_siglip_lowercases_text_with_cased_tokenizer(tiny_model, tmp_path):
    import transformers

    letters = {letter: index for index, letter in enumerate("_dogcatDOG")}
    transformers.SiglipModel(
        transformers.SiglipConfig(text_config=TINY_CONFIG, vision_config=TINY_CONFIG)
    ).save_pretrained(tmp_path)
    transformers.GPT2Tokenizer(vocab=letters, merges=[], pad_token="_").save_pretrained(tmp_path)
    transformers.SiglipImageProcessor().save_pretrained(tmp_path)
    upper, lower, other = open_encoder(tmp_path).encode_texts(["DOG", "dog", "cat"])
    assert np.array_equal(upper, lower) and not np.array_equal(lower, other)


def test_dino_matches_transformers(image_paths):
    directory = find_model(require_model(DINO)).directory
    from transformers import AutoImageProcessor, AutoModel

    inputs = AutoImageProcessor.from_pretrained(directory)(
        images=open_images(image_paths), return_tensors="pt"
    )
    expected = AutoModel.from_pretrained(directory)(**inputs).last_hidden_state[:, 0]
    encoder = open_encoder(DINO)
    assert_same_directions(encoder.encode_photos(image_paths), expected)
    with pytest.raises(InputError, match="accepts only images"):
        encoder.encode_texts(TEXTS)


def test_vgg_returns_second_fully_connected_layer(image_paths):
    directory = find_model(require_model(VGG)).directory
    import timm

    model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=False)
    expected = model(transform(open_images(image_paths)[0])[None])
    assert expected.shape == (1, 4096)
    assert_same_directions(open_encoder(VGG).encode_photos(image_paths[:1]), expected)


def test_minilm_matches_mean_pooling():
    directory = find_model(require_model(MINILM)).directory
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(directory)(
        TEXTS, padding=True, truncation=True, return_tensors="pt"
    )
    states = AutoModel.from_pretrained(directory)(**tokens).last_hidden_state
    expected = torch.nn.functional.normalize((states * tokens.attention_mask[..., None]).sum(dim=1))
    assert_same_directions(open_encoder(MINILM).encode_texts(TEXTS), expected)


def test_classifier_without_pooler_returns_class_token(tiny_model, image_paths, tmp_path):
    import transformers

    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**TINY_CONFIG, image_size=32)
    ).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = model.vit(**processor(open_images(image_paths), return_tensors="pt")).last_hidden_state[:, 0]
    assert_same_directions(open_encoder(tmp_path).encode_photos(image_paths), expected)


def test_fingerprint_depends_on_weights_not_location(tiny_model, tmp_path):
    copy, other = (
        shutil.copytree(tiny_model, tmp_path / "copy"),
        save_tiny_joint_model(tmp_path / "other", seed=1),
    )
    assert (
        open_encoder(tiny_model).fingerprint
        == open_encoder(copy).fingerprint
        != open_encoder(other).fingerprint
    )


@pytest.mark.parametrize("name", ["tokenizer.json", "vocab.txt", "spiece.model", "modules.json"])
def test_fingerprint_depends_on_tokenizer_and_modules(tiny_model, tmp_path, name):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    (copy / "notes.txt").write_text("mine")
    assert find_model(copy).fingerprint == find_model(tiny_model).fingerprint
    (copy / name).write_text("[]")
    assert find_model(copy).fingerprint != find_model(tiny_model).fingerprint


def test_copy_of_hub_model_has_same_fingerprint(tmp_path):
    cached = find_model(require_model(DINO))
    assert find_model(shutil.copytree(cached.directory, tmp_path / "copy")).fingerprint == cached.fingerprint


def test_empty_input_returns_empty_matrix(tiny_model):
    assert (
        open_encoder(tiny_model).encode_photos([]).shape
        == open_encoder(tiny_model).encode_texts([]).shape
        == (0, 24)
    )


def test_series_is_encoded_in_positional_order(tiny_model, image_paths):
    encoder = open_encoder(tiny_model)
    frame = pd.DataFrame({"image": map(str, image_paths), "text": TEXTS[:2]}, index=[1, 0])
    assert np.array_equal(encoder.encode_photos(frame.image), encoder.encode_photos(image_paths))
    assert np.array_equal(encoder.encode_texts(frame.text), encoder.encode_texts(TEXTS[:2]))


def test_encode_texts_rejects_non_string_items(tiny_model):
    encoder = open_encoder(tiny_model)
    with pytest.raises(InputError, match="square brackets"):
        encoder.encode_texts("a dog")
    with pytest.raises(InputError, match="text 1 is nan"):
        encoder.encode_texts(["a dog", np.nan])


def test_masked_autoencoder_is_deterministic(tiny_model, image_paths, tmp_path):
    import transformers

    config = transformers.ViTMAEConfig(**TINY_CONFIG, image_size=64, initializer_range=0.3)
    transformers.ViTMAEModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained(tmp_path)
    first, second = open_encoder(tmp_path, "float32").encode_photos([image_paths[0]] * 2)
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_pickled_weights_are_rejected(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "dense"}]))
    (directory / "dense").mkdir()
    (directory / "dense/pytorch_model.bin").touch()
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        open_encoder(directory)
    shutil.rmtree(directory / "dense")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        open_encoder(directory)


def test_custom_model_code_is_never_run(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (directory / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.C"}})
    )
    with pytest.raises(InputError, match="requires custom code"):
        open_encoder(directory)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("model_type", "missing_key"),
    [("joint", "text_projection.weight"), ("text", "embeddings.word_embeddings.weight")],
)
def test_missing_weights_are_rejected(tiny_model, tmp_path, model_type, missing_key):
    from safetensors.torch import load_file, save_file

    source = tiny_model if model_type == "joint" else find_model(require_model(MINILM)).directory
    directory = shutil.copytree(source, tmp_path / "model")
    weights = load_file(source / "model.safetensors")
    del weights[missing_key]
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=f"missing 1 tensors, including '{missing_key}'"):
        open_encoder(directory)


def test_missing_tokenizer_is_rejected(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(InputError, match="tokenizer"):
        open_encoder(directory)


def test_unavailable_model_raises_one_line_error(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"^the model models/absent is not a local directory[^\n]*$"):
        open_encoder("models/absent")
    with pytest.raises(InputError, match="neither a directory nor a hub name"):
        open_encoder(str(tmp_path / "absent"))


def test_missing_embed_extra_error_has_install_command(monkeypatch):
    monkeypatch.setattr(opening, "has_embed_extra", lambda: False)
    with pytest.raises(InputError, match=r"pip install '\.\[embed\]'"):
        open_encoder()


@pytest.fixture
def partial_cache(tmp_path, monkeypatch):
    """A hub cache in which another program downloaded MiniLM's weights and tokenizer, but no modules.json."""
    require_model(MINILM)
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(MINILM, name)


def test_partly_cached_snapshot_is_completed_and_then_loads_offline(partial_cache, monkeypatch):
    assert np.linalg.norm(open_encoder(MINILM).encode_texts(["a dog"])) == pytest.approx(1, abs=0.01)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    modules_path = find_model(MINILM).directory / "modules.json"
    modules_path.unlink()
    with pytest.raises(InputError, match="could not be fetched"):
        find_model(MINILM)


def test_unverified_snapshot_is_rejected_offline(tmp_path, monkeypatch):
    require_embed_extra()
    repository, commit = tmp_path / "models--owner--name", "a" * 40
    for name in ("refs/main", f"snapshots/{commit}/config.json", f"snapshots/{commit}/model.safetensors"):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"may be incomplete.*snapshots/{commit} as the model"):
        find_model("owner/name")


def test_gated_model_error_advises_login(monkeypatch):
    require_embed_extra()
    from huggingface_hub.errors import GatedRepoError

    error = GatedRepoError("401 Client Error.\n\nPlease log in.", response=Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(InputError, match=r"is gated; request access.*`hf auth login`"):
        find_model("owner/gated")


@pytest.mark.parametrize(("has_kernels", "expected_device"), [(True, "cuda"), (False, "cpu")])
def test_cuda_is_selected_only_if_torch_has_kernels_for_it(monkeypatch, has_kernels, expected_device):
    require_embed_extra()
    from oscmfh.encoders.networks import select_device, torch

    error = torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", Mock(side_effect=None if has_kernels else error))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", Mock())
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert select_device("float32") == (expected_device, "float32")
