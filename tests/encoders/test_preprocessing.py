"""Two-stage preprocessing compared with the transformers image processors."""

import numpy as np
import pytest
from PIL import Image

from tests.encoders.models import require_embed_extra


@pytest.mark.parametrize(
    ("model_type", "options", "expected_class"),
    [
        ("Siglip", {}, "StandardPreprocessor"),
        ("Siglip", {"resample": 2, "image_mean": [0.1, 0.2, 0.3]}, "StandardPreprocessor"),
        ("CLIP", {}, "StandardPreprocessor"),
        ("CLIP", {"do_resize": False, "do_normalize": False}, "StandardPreprocessor"),
        ("Bit", {"size": {"shortest_edge": 256}}, "StandardPreprocessor"),
        ("ViT", {}, "StandardPreprocessor"),
        ("ViT", {"do_pad": True, "pad_size": {"height": 230, "width": 230}}, "Preprocessor"),
        ("ConvNext", {}, "Preprocessor"),
    ],
)
def test_pixel_values_equal_processor_output(model_type, options, expected_class, tmp_path):
    require_embed_extra()
    import torch
    import transformers

    from oscmfh.encoders.preprocessing import create_preprocessor

    getattr(transformers, f"{model_type}ImageProcessor")(**options).save_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    rng = np.random.default_rng(0)
    shapes = [(480, 640), (333, 225), (224, 224), (1, 1), (3, 4), (4, 50)]
    images = [Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)) for shape in shapes]
    preprocessor = create_preprocessor(processor)
    pixels = torch.cat([preprocessor.process_image(image)["pixel_values"] for image in images])
    actual = preprocessor.process_batch({"pixel_values": pixels}, "cpu")
    assert type(preprocessor).__name__ == expected_class
    assert torch.equal(actual["pixel_values"], processor(images=images, return_tensors="pt").pixel_values)
