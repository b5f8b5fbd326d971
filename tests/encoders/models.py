"""Models and real samples for the tests of the encoders."""

import json
import tarfile
from functools import cache

import pytest

from oscmfh import InputError
from oscmfh.encoders.hub import find_model
from oscmfh.encoders.opening import has_embed_extra
from tests.support import get_data_file

SIGLIP = "google/siglip-base-patch16-224"
DINO = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def require_embed_extra():
    if not has_embed_extra():
        pytest.skip("needs the embed extra: pip install '.[embed]'")


def require_model(name):
    """Return `name` after downloading that model, or skip the test if it is unavailable."""
    require_embed_extra()
    if reason := _get_download_error(name):
        pytest.skip(f"needs the network once: {reason}")
    return name


@cache
def _get_download_error(name):
    try:
        find_model(name)
    except InputError as error:
        return str(error)
    return None


def save_tiny_joint_model(directory, seed=0):
    """Save a CLIP with random weights and 24 features in `directory`, and return the directory."""
    require_embed_extra()
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    special_ids = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = transformers.CLIPConfig(
        text_config={**TINY_CONFIG, **special_ids, "vocab_size": len(tokens)},
        vision_config={**TINY_CONFIG, "image_size": 32, "patch_size": 8},
        projection_dim=24,
    )
    torch.manual_seed(seed)
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(directory)
    return directory


def extract_coco_sample(directory):
    """Extract 100 real COCO images with their annotations, and return their directory."""
    return _extract_archive("raw/coco-sample.tar", directory) / "coco"


def extract_mirflickr_sample(directory):
    """Extract 1,185 real MIRFlickr thumbnails with their tags and labels, and return their directory."""
    return _extract_archive("raw/mirflickr-sample.tar", directory) / "mirflickr25k"


def read_captions(coco):
    """Return the captions of each image path in an extracted COCO sample, in file order."""
    captions = {}
    for split in ("train2017", "val2017"):
        content = json.loads((coco / f"annotations/captions_{split}.json").read_text())
        for image in content["images"]:
            entries = [entry for entry in content["annotations"] if entry["image_id"] == image["id"]]
            captions[coco / split / image["file_name"]] = [entry["caption"] for entry in entries]
    return captions


def _extract_archive(name, directory):
    with tarfile.open(get_data_file(name)) as archive:
        archive.extractall(directory)
    return directory
