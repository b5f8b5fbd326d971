"""Seeding the global random generators, from which a user-defined method may draw."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

# The threads of a Dask worker share the generators.
_lock = threading.RLock()


@contextmanager
def seed_global_generators(seed: int, round_: int) -> Iterator[None]:
    """Seed `random`, `np.random` and, if it is imported, torch for one round. Restore them afterwards."""
    round_seed = int(np.random.SeedSequence([seed, 1, round_]).generate_state(1)[0])
    with _lock, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(round_seed)
        np.random.seed(round_seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.manual_seed(round_seed)  # Also seeds the generators of GPUs.
        yield
