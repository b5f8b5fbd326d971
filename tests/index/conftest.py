import pytest


def pytest_itemcollected(item):
    """These tests often discard an index without saving it."""
    item.add_marker(pytest.mark.filterwarnings("ignore:.*unsaved changes were discarded"))
