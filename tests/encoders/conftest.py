import pytest

from tests.encoders.models import extract_coco_sample, save_tiny_joint_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_joint_model(tmp_path_factory.mktemp("models") / "tiny-clip")


@pytest.fixture(scope="session")
def coco(tmp_path_factory):
    return extract_coco_sample(tmp_path_factory.mktemp("samples"))
