"""Keeping Python's cycle collector from stalling a step loop. The engine itself leaves it alone."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step's updates are a few thousand objects with no cycles. By default, Python looks for cycles every 700.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Goes around a step loop, and puts the collector's setting back."""
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(threshold)
