"""Makes a comm through one of torch.distributed's stores, which is trusted with its secret."""

import os
import time
from datetime import timedelta
from pathlib import Path
from typing import Protocol, SupportsFloat

from warpline import _settings
from warpline._core import Comm
from warpline._errors import Error, TimeoutError

_NEVER = timedelta(days=365)
_POLL_SECONDS = 0.005


class Store(Protocol):
    def add(self, key: str, amount: int, /) -> int: ...
    def check(self, keys: list[str], /) -> bool: ...
    def get(self, key: str, /) -> bytes: ...
    def set(self, key: str, value: str, /) -> None: ...


def start_timeout(seconds: float | None) -> timedelta:
    if seconds is None:
        seconds = _settings.seconds("START_TIMEOUT") or _NEVER.total_seconds()
    if not isinstance(seconds, SupportsFloat):
        raise TypeError(
            f"`timeout` must be a number of seconds or None, not {type(seconds).__name__}"
        )
    if not seconds >= 0:
        raise Error(f"`timeout` is {seconds}; give 0 or more seconds, or None")
    return timedelta(seconds=min(float(seconds), _NEVER.total_seconds()))


def join(store: Store, rank: int, size: int, timeout: timedelta) -> Comm:
    deadline = time.monotonic() + timeout.total_seconds()

    # The store's own wait does not answer Ctrl-C.
    def read(keys: dict[int, str]) -> list[bytes]:
        while not store.check(list(keys.values())):
            if time.monotonic() > deadline:
                late = [str(other) for other, key in keys.items() if not store.check([key])]
                raise TimeoutError(
                    f"create a comm: timed out after {timeout.total_seconds():g} s: "
                    f"nothing in torch's store from rank {', '.join(late)}"
                )
            time.sleep(_POLL_SECONDS)
        return [store.get(key) for key in keys.values()]

    # A store outlives both comms and restarts of the job, and an id serves once.
    job = f"warpline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    comm = f"{job}/{store.add(f'{job}/comms/{rank}', 1)}"
    store.set(f"{comm}/place/{rank}", _place())
    if rank == 0:
        places = read({other: f"{comm}/place/{other}" for other in range(size)})
        store.set(f"{comm}/id", Comm.create_id(network=len(set(places)) > 1))
    comm_id = read({0: f"{comm}/id"})[0].decode()
    return Comm.from_id(comm_id, rank, size, timeout=max(deadline - time.monotonic(), 1))


def _place() -> str:
    """The same for processes that can meet without the network."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"
    except OSError:
        return os.urandom(16).hex()
