"""Importing this registers the torch.distributed backend "warpline".

PyTorch imports it by itself, unless TORCH_DEVICE_BACKEND_AUTOLOAD is 0.
"""

from datetime import timedelta
from typing import Any


def _create_group(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    from warpline.torch._group import ProcessGroup

    return ProcessGroup(store, rank, size, timeout)


# If this module comes first, importing torch calls this again before the first call has returned.
def _register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "warpline" not in dist.Backend.backend_list:
        dist.Backend.register_backend("warpline", _create_group, devices=["cpu", "cuda"])


_register()
