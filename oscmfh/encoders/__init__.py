"""Feature extraction from images and captions. Pretrained models need the `embed` extra."""
