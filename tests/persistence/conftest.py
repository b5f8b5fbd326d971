import zipfile

import numpy as np
import pytest


@pytest.fixture(scope="module")
def fixture_directory(request, tmp_path_factory):
    """The extracted files of the test module's `ARCHIVE_NAME`."""
    directory = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(request.path.with_name(request.module.ARCHIVE_NAME)) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def expected(fixture_directory):
    return dict(np.load(fixture_directory / "expected.npz"))
