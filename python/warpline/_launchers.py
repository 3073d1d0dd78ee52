"""Works out which launcher started this process."""

import os

from warpline._core import Comm, _from_environment
from warpline._errors import Error

_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def init(*, timeout: float | None = None) -> Comm:
    """Returns a comm of all the ranks that `warpline run`, mpirun, srun or torchrun started.

    A process that has no launcher is a comm of one rank. Every rank must make the call, and each
    call makes a new comm. `timeout` is for all ranks to join; WARPLINE_START_TIMEOUT is its
    default.
    """
    return _join_torchrun(timeout) if _is_under_torchrun() else _from_environment(timeout)


def _is_under_torchrun() -> bool:
    if "WARPLINE_RANK" in os.environ or not all(name in os.environ for name in _TORCH_VARIABLES):
        return False
    # With both, it is mpirun or srun that has started torchrun.
    return "TORCHELASTIC_RUN_ID" in os.environ or "PMIX_NAMESPACE" not in os.environ


def _join_torchrun(timeout: float | None) -> Comm:
    from warpline import _store

    if os.environ["WORLD_SIZE"] == "1":
        return Comm.from_id(Comm.create_id(), 0, 1, timeout=timeout)
    try:
        import torch.distributed
    except ImportError as error:
        raise Error(
            "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe a job of torchrun's, "
            f"and joining it needs PyTorch: {error}"
        ) from error
    limit = _store.start_timeout(timeout)
    try:
        store, rank, size = next(torch.distributed.rendezvous("env://", timeout=limit))
    except (RuntimeError, ValueError) as error:
        raise Error(f"cannot reach torchrun's store: {error}") from error
    return _store.join(store, rank, size, limit)
