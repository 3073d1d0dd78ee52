"""For what can only be polled."""

import time
from collections.abc import Iterator

_SPIN_SECONDS = 1e-3


def pauses(longest_seconds: float) -> Iterator[float]:
    """They are 0 at first, and then so long that the poll is late by an eighth at most."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield 0 if waited < _SPIN_SECONDS else min(waited / 8, longest_seconds)
