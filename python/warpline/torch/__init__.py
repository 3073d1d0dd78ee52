"""Importing this registers the torch.distributed backend "warpline".

PyTorch imports it by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
"""

import sys
from datetime import timedelta
from typing import Any

# From this version on, PyTorch calls a backend that is written in Python, and all of its Work.
_FIRST_WITH_PYTHON_BACKENDS = (2, 16)


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) >= _FIRST_WITH_PYTHON_BACKENDS:
        from warpline.torch._registered import RegisteredBackend

        return RegisteredBackend(store, rank, size, timeout)
    from warpline.torch._adapter import create_group

    return create_group(store, rank, size, timeout, sys._getframe(1).f_locals)


# If this module comes first, importing torch calls this again before the first call has returned.
def _register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "warpline" not in dist.Backend.backend_list:
        dist.Backend.register_backend("warpline", _create, devices=["cpu", "cuda"])


_register()
