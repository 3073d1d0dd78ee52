"""The backend as a subclass of PyTorch's own, which an ordinary process group then calls."""

from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

from warpline.torch._backend import NAME, Backend
from warpline.torch._uncompiled import uncompiled


@uncompiled
class RegisteredBackend(Backend, c10d.Backend):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        c10d.Backend.__init__(self, rank, size)
        Backend.__init__(self, store, rank, size, timeout)

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Any:
        return c10d.Backend.Options(NAME, self.timeout)

    def split(self, store: Any, ranks: list[int], options: Any) -> "RegisteredBackend | None":
        if self.rank() not in ranks:
            return None
        return RegisteredBackend(store, ranks.index(self.rank()), len(ranks), options._timeout)

    def perform_nocolor_split(self, device: Any) -> None:
        """A new group meets through the store, so the ranks outside it have no part to play."""
