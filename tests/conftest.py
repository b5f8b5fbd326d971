import os

import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from tests.support import get_data_file

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("OSCMFH_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True, scope="session")
def limit_blas_threads():
    import scipy.linalg  # noqa: F401  (only loaded libraries are limited)

    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def wiki():
    from oscmfh import load_dataset

    get_data_file("wiki/wikiData.mat")
    return load_dataset("wiki")


@pytest.fixture(scope="session")
def edges():
    from oscmfh import load_dataset

    return load_dataset(get_data_file("mirflickr/mirflickr-edges.mat"), queries=836)
