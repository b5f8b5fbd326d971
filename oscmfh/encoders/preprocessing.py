"""Image preprocessing in two stages: per image on the decoder threads, then per batch on the device."""

from typing import Any

from PIL.Image import Image

from oscmfh.encoders.encoder import ModelInputs

# These processors only resize, crop, rescale and normalise. DINOv2 uses BiT's.
_STANDARD_PROCESSORS = {
    "SiglipImageProcessor",
    "CLIPImageProcessor",
    "BitImageProcessor",
    "ViTImageProcessor",
}


class Preprocessor:
    """Applies any transformers image processor, entirely in the first stage."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def process_image(self, image: Image) -> ModelInputs:
        """Return a batch of one RGB image. This method is thread-safe."""
        return dict(self._processor(images=[image], return_tensors="pt"))

    def process_batch(self, batch: ModelInputs, device: str) -> ModelInputs:
        """Return the model's inputs for the concatenated results of `process_image`."""
        return batch


class StandardPreprocessor(Preprocessor):
    """Computes the same values as a standard processor, in less CPU time and with less use of the GIL."""

    def process_image(self, image: Image) -> ModelInputs:
        import torch

        processor = self._processor
        # Both Pillow and PyTorch's uint8 resize kernel use interleaved four-byte pixels. The processor
        # converts them to planes and back, which takes longer than the resize.
        pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
        pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
        if processor.do_resize:
            pixels = processor.resize(pixels, processor.size, processor.resample)
        if processor.do_center_crop:
            pixels = processor.center_crop(pixels, processor.crop_size)
        return {"pixel_values": pixels}

    def process_batch(self, batch: ModelInputs, device: str) -> ModelInputs:
        processor = self._processor
        pixels = processor.rescale_and_normalize(
            batch["pixel_values"].to(device)[:, :3].contiguous(),
            processor.do_rescale,
            processor.rescale_factor,
            processor.do_normalize,
            processor.image_mean,
            processor.image_std,
        )
        return {"pixel_values": pixels}


def create_preprocessor(processor: Any) -> Preprocessor:
    """Return the fastest `Preprocessor` that is equivalent to the transformers image `processor`."""
    is_standard = type(processor).__name__ in _STANDARD_PROCESSORS and not processor.do_pad
    return StandardPreprocessor(processor) if is_standard else Preprocessor(processor)
