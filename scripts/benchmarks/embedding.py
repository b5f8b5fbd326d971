"""Measure the figures of docs/embed.md.

COCO is MSCOCO's 2017 release, unpacked, or a sample of it. For each model this times `open_encoder`'s
encoder against the library's plain float32 loop, in CPU seconds, and compares their features. For a joint
model it also counts how often a caption finds its photo.

With --throughput, it instead compares wall-clock throughput with a multi-process DataLoader loop on the same
device, in each precision, and compares the features with those of the library's float32 loop on the CPU.
"""

import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
from PIL import Image

from oscmfh.encoders.encoder import Encoder
from oscmfh.encoders.hub import find_model
from oscmfh.encoders.opening import open_encoder

type PhotoEncoder = Callable[[list[Path]], np.ndarray]

_REPEAT_COUNT = 3
_DATALOADER_BATCH_SIZES = (64, 256)


def read_captions(coco: Path) -> dict[Path, list[str]]:
    """Return the captions of each photo, in file order."""
    captions: dict[Path, list[str]] = {}
    for split in ("train2017", "val2017"):
        content = json.loads((coco / f"annotations/captions_{split}.json").read_text())
        paths = {image["id"]: coco / split / image["file_name"] for image in content["images"]}
        for annotation in content["annotations"]:
            captions.setdefault(paths[annotation["image_id"]], []).append(annotation["caption"])
    return captions


def build_reference_encoder(name: str) -> PhotoEncoder:
    """Return an encoder that follows the library's documented usage, in batches of 16."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    directory = find_model(name).directory
    model, processor = AutoModel.from_pretrained(directory), AutoImageProcessor.from_pretrained(directory)
    forward = getattr(model, "get_image_features", model)

    @torch.inference_mode()
    def encode(photos: list[Path]) -> np.ndarray:
        batches = []
        for start in range(0, len(photos), 16):
            images = [Image.open(photo).convert("RGB") for photo in photos[start : start + 16]]
            batches.append(forward(**processor(images=images, return_tensors="pt")).pooler_output.flatten(1))
        return torch.cat(batches).numpy()

    return encode


def build_dataloader_encoder(name: str, device: str, precision: str) -> Callable[..., np.ndarray]:
    """Return an encoder that decodes and preprocesses in one DataLoader worker process per core."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    directory, dtype = find_model(name).directory, getattr(torch, precision)
    model = AutoModel.from_pretrained(directory, dtype=dtype).to(device)
    processor = AutoImageProcessor.from_pretrained(directory)
    forward = getattr(model, "get_image_features", model)

    def load_batch(photos: list[Path]) -> torch.Tensor:
        images = [Image.open(photo).convert("RGB") for photo in photos]
        return processor(images=images, return_tensors="pt").pixel_values

    @torch.inference_mode()
    def encode(photos: list[Path], batch_size: int) -> np.ndarray:
        loader = torch.utils.data.DataLoader(
            photos,
            batch_size,
            num_workers=os.process_cpu_count(),
            collate_fn=load_batch,
            pin_memory=device == "cuda",
            multiprocessing_context="fork",  # Other start methods import PyTorch again in each worker.
        )
        batches = [
            forward(pixel_values=pixels.to(device, non_blocking=True).to(dtype)).pooler_output.flatten(1)
            for pixels in loader
        ]
        return torch.cat(batches).float().cpu().numpy()

    return encode


def compute_minimum_cosine(features: np.ndarray, reference: np.ndarray) -> float:
    features, reference = features.astype(np.float64), reference.astype(np.float64)
    norms = np.linalg.norm(features, axis=1) * np.linalg.norm(reference, axis=1)
    return float(((features * reference).sum(axis=1) / norms).min())


def time_encoder(encode: PhotoEncoder, photos: list[Path]) -> tuple[np.ndarray, float]:
    """Return the features, and the CPU seconds per photo after a warm-up."""
    encode(photos[:1])
    start = time.process_time()
    features = encode(photos)
    return features, (time.process_time() - start) / len(photos)


def print_speed(encoder: Encoder, photos: list[Path]) -> None:
    reference, reference_seconds = time_encoder(build_reference_encoder(encoder.name), photos)
    features, seconds = time_encoder(encoder.encode_photos, photos)
    print(
        f"{encoder.name} in {encoder.precision}: {seconds:.3f} s a photo against {reference_seconds:.3f} s, "
        f"{reference_seconds / seconds:.2f} times as fast; "
        f"minimum cosine {compute_minimum_cosine(features, reference):.5f}"
    )


def print_throughput(name: str, photos: list[Path], compared_count: int) -> None:
    from oscmfh.encoders.networks import select_device

    reference = build_reference_encoder(name)(photos[:compared_count])
    for precision in ("bfloat16", "float32"):
        device, _ = select_device(precision)
        encode_with_dataloader = build_dataloader_encoder(name, device, precision)
        encoders = {"oscmfh": open_encoder(name, precision).encode_photos} | {
            f"DataLoader, batch size {size}": partial(encode_with_dataloader, batch_size=size)
            for size in _DATALOADER_BATCH_SIZES
        }
        for label, encode in encoders.items():
            encode(photos[: max(_DATALOADER_BATCH_SIZES)])
            rates = []
            for _ in range(_REPEAT_COUNT):
                start = time.perf_counter()
                features = encode(photos)
                rates.append(len(photos) / (time.perf_counter() - start))
            print(
                f"{name} on {device} in {precision}, {label}: {statistics.median(rates):,.0f} photos/s "
                f"({min(rates):,.0f} to {max(rates):,.0f}); minimum cosine to the CPU's float32 features "
                f"{compute_minimum_cosine(features[:compared_count], reference):.7f}"
            )


def print_recall(encoder: Encoder, captions: dict[Path, list[str]]) -> None:
    photos = encoder.encode_photos(list(captions))
    similarity = encoder.encode_texts([texts[0] for texts in captions.values()]) @ photos.T
    ranks = (similarity > similarity.diagonal()[:, None]).sum(axis=1)
    print(
        f"{encoder.name}: among {len(photos)} photos, a first caption finds its own first "
        f"{np.mean(ranks < 1):.0%} of the time, and in the top five {np.mean(ranks < 5):.0%}"
    )


@click.command(help=__doc__)
@click.argument("coco", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("models", nargs=-1, required=True)
@click.option("--timed", "timed_count", default=32, help="The number of photos to time.")
@click.option("--searched", "searched_count", default=100, help="The number of photos to search.")
@click.option("--throughput", "throughput_count", default=0, help="The number of photos, repeated if needed.")
def main(
    coco: Path, models: tuple[str, ...], timed_count: int, searched_count: int, throughput_count: int
) -> None:
    captions = read_captions(coco)
    for name in models:
        if throughput_count:
            print_throughput(name, list(islice(cycle(captions), throughput_count)), timed_count)
            continue
        encoder = open_encoder(name)
        print_speed(encoder, list(captions)[:timed_count])
        if "text" in encoder.modalities:
            print_recall(encoder, dict(list(captions.items())[:searched_count]))
