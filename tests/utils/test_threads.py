from threadpoolctl import threadpool_limits

from oscmfh import OSCMFH, blas_threads
from oscmfh.utils.threads import _get_controller, can_limit_threads
from tests.support import make_small_dataset


def get_thread_counts():
    return {
        pool["num_threads"]
        for pool in _get_controller().select(user_api="blas").info()
        if "faiss" not in pool["filepath"]
    }


def test_training_defaults_to_one_thread_and_restores_limit(monkeypatch):
    observed, pairs = [], make_small_dataset().train
    monkeypatch.setattr(OSCMFH, "_learn", lambda *_: observed.append(get_thread_counts()))
    with threadpool_limits(2):
        OSCMFH().partial_fit(pairs.image, pairs.text, pairs.labels)
        assert get_thread_counts() == {2}
    with blas_threads(2):
        OSCMFH().partial_fit(pairs.image, pairs.text, pairs.labels)
    assert observed == [{1}, {2}]
    assert get_thread_counts() == {1}


def test_can_limit_threads_is_false_on_accelerate(monkeypatch):
    assert can_limit_threads()
    monkeypatch.setattr(
        "numpy.show_config", lambda _: {"Build Dependencies": {"blas": {"name": "accelerate"}}}
    )
    assert not can_limit_threads()
