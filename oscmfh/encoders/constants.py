"""Default model names and options. This module has no imports, so that `--help` stays fast."""

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
VGG = "timm/vgg16.tv_in1k"
BAG_OF_WORDS = "bow"
PRECISIONS = ("auto", "float32", "bfloat16")
