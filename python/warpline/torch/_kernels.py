"""Serves the dispatcher's c10d operators for the adapter's groups.

PyTorch's own kernels call a C++ backend, and such a group has none. These come just before them,
after any tracing, dispatch mode or tensor subclass, and pass other groups' calls on.
"""

import functools
import threading
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from warpline._errors import Error
from warpline.torch._uncompiled import uncompiled
from warpline.torch._work import EndedWork, Work

# These are the operators, and the backend's method for each.
_METHODS = {
    "_allgather_base_": "all_gather_single",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "broadcast_": "broadcast",
    "gather_": "gather",
    "gather_into_tensor_": "gather_single",
    "monitored_barrier_": "monitored_barrier",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
    "reduce_": "reduce",
    "reduce_scatter_": "reduce_scatter",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "scatter_": "scatter",
    "send": "send",
}
_KEY = torch._C.DispatchKey.BackendSelect


class _Passage(threading.local):
    """What a group's method and a kernel tell each other, since the dispatcher would lose it."""

    reduction: Any = None  # A boxed reduction does not show its factor.
    works: list[Work | None] | None = None  # A boxed Work has only wait() and get_future().


passage = _Passage()


class _Boxer(dist.ProcessGroup):
    """Boxing a Python Work does not keep it alive, but PyTorch wraps one that a group returns."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: Any = None) -> Work:
        return self._work

    def box(self) -> Any:
        return dist.ProcessGroup.barrier(self).boxed()


def _first_tensor(arguments: Any) -> torch.Tensor | None:
    for argument in arguments:
        found = _first_tensor(argument) if isinstance(argument, list) else argument
        if isinstance(found, torch.Tensor):
            return found
    return None


@functools.cache
def register() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    for name, method in _METHODS.items():
        if hasattr(torch.ops.c10d, name):
            kernel = _Kernel(getattr(torch.ops.c10d, name).default, method)
            library.impl(name, kernel, _KEY.name, with_keyset=True)
    return library


@uncompiled
class _Kernel:
    def __init__(self, operator: Any, method: str) -> None:
        self._operator = operator
        self._method = method
        schema = operator._schema
        self._defaults = {argument.name: argument.default_value for argument in schema.arguments}
        self._group_at = list(self._defaults).index("process_group")
        self._results = len(schema.returns)

    def __call__(self, keys: Any, *arguments: Any) -> Any:
        group = dist.ProcessGroup.unbox(arguments[self._group_at])
        tensors = arguments[: self._group_at]
        backend = getattr(group, "warpline_for", lambda _: None)(_first_tensor(tensors))
        if backend is None:
            return self._operator.redispatch(keys.remove(_KEY), *arguments)
        named = self._defaults | dict(zip(self._defaults, arguments, strict=False))
        work = getattr(backend, self._method)(*self._arguments(tensors, named))
        if passage.works is not None:
            passage.works.append(work)
        if not self._results:
            return None
        boxed = _Boxer(EndedWork([]) if work is None else work).box()
        return boxed if self._results == 1 else (tensors[0], boxed)

    def _arguments(self, tensors: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        if "tag" in named:
            return [*tensors, *(named[name] for name in ("dst", "src", "tag") if name in named)]
        options = SimpleNamespace(
            asyncOp=named.get("async_op", False),
            reduceOp=_unboxed(named["reduce_op"]) if "reduce_op" in named else None,
            rootRank=named.get("root_rank"),
            timeout=timedelta(milliseconds=named.get("timeout", -1)),
        )
        if "device_ids" in named:  # A barrier's tensor only chooses the device.
            return [options]
        rows = [value for name, value in named.items() if name.endswith("_split_sizes")]
        return [*tensors, *rows, options]


def _unboxed(reduction: Any) -> Any:
    if hasattr(dist.ReduceOp, "unbox"):
        return dist.ReduceOp.unbox(reduction)
    kind = dist.ReduceOp.RedOpType(reduction.op())
    if kind.name != "PREMUL_SUM":
        return dist.ReduceOp(kind)
    if passage.reduction is None:
        raise Error(
            "this PyTorch hides the factor of a PREMUL_SUM that is passed to torch.ops.c10d"
        )
    return passage.reduction
