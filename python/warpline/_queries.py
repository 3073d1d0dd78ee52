"""The answers about paths."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PathInfo:
    """Which path a transfer takes, and why. The texts have one clause a line.

    `rejected` says why each faster path is not taken, and `assumed` what only the receiver can
    know. WARPLINE_STRICT would refuse a path that `is_fallback`.
    """

    path: str
    is_fallback: bool
    rejected: str
    assumed: str


@dataclass(frozen=True)
class Counter:
    """What this rank has exchanged with one peer on one path. Puts are sends, and gets receives."""

    peer: int
    path: str
    sends: int
    sent_bytes: int
    receives: int
    received_bytes: int
