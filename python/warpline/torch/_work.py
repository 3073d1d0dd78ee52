"""An operation of the backend's, as torch.distributed sees it."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from warpline.torch._uncompiled import uncompiled


@uncompiled
class Work(dist.Work):
    """A subclass has wait(), is_completed() and _complete()."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self.failure: Exception | None = None
        self._outputs = outputs
        self._future: torch.futures.Future | None = None

    def result(self) -> list[Tensor]:
        return self._outputs

    def exception(self) -> Exception | None:
        self.is_completed()
        return self.failure

    def is_success(self) -> bool:
        return self.exception() is None

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> torch.futures.Future:
        outputs = self._outputs

        # C++ code, such as DDP's, sees an exception only if a callback raises it.
        def outcome(ended: torch.futures.Future) -> list[Tensor]:
            if (failure := ended.value()) is not None:
                raise failure
            return outputs

        ended = torch.futures.Future()
        future = ended.then(outcome)
        self._complete(ended)
        return future


@uncompiled
class EndedWork(Work):
    """An operation that leaves nothing to wait for."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def _complete(self, ended: torch.futures.Future) -> None:
        ended.set_result(None)
