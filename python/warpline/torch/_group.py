"""The process group. It is all Python, so it needs no build against a version of PyTorch."""

import atexit
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from warpline import _store
from warpline._core import ANY_SOURCE, Request
from warpline._errors import Error
from warpline.torch._work import Completers, Copy, Work

if TYPE_CHECKING:
    from warpline._core import Op

_OPS: "dict[str, Op]" = {
    "SUM": "sum",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "AVG": "average",
}
_BOOL_OPS: "dict[str, Op]" = {"SUM": "max", "PRODUCT": "min", "MIN": "min", "MAX": "max"}

_groups: "weakref.WeakSet[ProcessGroup]" = weakref.WeakSet()


class _Staging:
    """Gives contiguous tensors to the library, and notes what must be copied back."""

    def __init__(self) -> None:
        self.copies: list[Copy] = []

    def read(self, tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:  # Any other is for the library to refuse.
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        return tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor

    def write(self, tensor: Tensor) -> Tensor:
        staged = self.read(tensor)
        if tensor.layout is torch.strided and staged.data_ptr() != tensor.data_ptr():
            self.copies.append((tensor, staged.view(tensor.dtype)))
        return staged

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([self.read(tensor).view(-1) for tensor in tensors])

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        counts = _counts(tensors)
        whole = tensors[0].new_empty(sum(counts))
        self.copies += zip(tensors, whole.split(counts), strict=True)
        return self.read(whole)


def _counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"the warpline backend takes one tensor from each rank, not {len(items)}")
    return items[0]


def _op(options: Any, tensor: Tensor) -> "Op":
    """PyTorch's calls pass options, and a caller of the group's methods may pass less."""
    op = dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)
    name = getattr(op, "op", op).name
    known = _BOOL_OPS if tensor.dtype is torch.bool else _OPS
    if name not in known:
        raise Error(
            f"the warpline backend has no reduction {name} of {tensor.dtype}, "
            f"only {', '.join(known)}"
        )
    return known[name]


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._comm = _store.join(store, rank, size, timeout)
        self._timeout = timeout
        self._completers = Completers()
        self._name = self._description = ""
        _groups.add(self)

    def _work(
        self,
        requests: Sequence[Request],
        outputs: Sequence[Tensor],
        staging: _Staging,
        is_collective: bool = True,
    ) -> Work:
        return Work(
            requests, list(outputs), staging.copies, self._timeout, self._completers, is_collective
        )

    # PyTorch looks for these in the C++ backends of a group, and this one has none.

    supports_coalescing = False
    supports_splitting = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:
        return "warpline"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def shutdown(self) -> None:
        self._comm.close()
        self._completers.join()

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")

    def send(self, tensors: list[Tensor], dest: int, tag: int) -> Work:
        staging = _Staging()
        request = self._comm.isend(staging.read(_only(tensors)), dest, tag)
        return self._work([request], tensors, staging, is_collective=False)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work:
        staging = _Staging()
        request = self._comm.irecv(staging.write(_only(tensors)), source, tag)
        return self._work([request], tensors, staging, is_collective=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANY_SOURCE, tag)

    def barrier(self, opts: Any = None) -> Work:
        return self._work([self._comm.ibarrier()], [], _Staging())

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging, root = _Staging(), _root(opts)
        stage = staging.read if root == self._comm.rank else staging.write
        return self._work([self._comm.ibroadcast(stage(_only(tensors)), root)], tensors, staging)

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Work:
        tensor = tensors if isinstance(tensors, Tensor) else _only(tensors)
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging = _Staging()
        requests = [
            self._comm.iallreduce(staging.write(tensor), op=_op(opts, tensor)) for tensor in tensors
        ]
        return self._work(requests, tensors, staging)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging, root, tensor = _Staging(), _root(opts), _only(tensors)
        stage = staging.write if root == self._comm.rank else staging.read
        request = self._comm.ireduce(stage(tensor), root=root, op=_op(opts, tensor))
        return self._work([request], tensors, staging)

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        staging, parts = _Staging(), _only(outputs)
        mine, counts = staging.read(_only(inputs)), _counts(parts)
        whole = staging.write_all(parts)
        if len(set(counts)) == 1:
            request = self._comm.iallgather(mine, whole)
        else:
            size = self._comm.size
            request = self._comm.ialltoallv(
                mine, whole, counts=[mine.numel()] * size, offsets=[0] * size, out_counts=counts
            )
        return self._work([request], parts, staging)

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        staging = _Staging()
        requests = [
            self._comm.iallgather(staging.read(mine), staging.write(whole))
            for whole, mine in zip(outputs, inputs, strict=True)
        ]
        return self._work(requests, outputs, staging)

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input], opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        staging, root = _Staging(), _root(opts)
        parts = _only(outputs) if root == self._comm.rank else []
        whole = staging.write_all(parts) if parts else None
        request = self._comm.igather(staging.read(_only(inputs)), whole, root=root)
        return self._work([request], parts, staging)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        staging, root = _Staging(), _root(opts)
        whole = staging.write(output) if root == self._comm.rank else None
        return self._work(
            [self._comm.igather(staging.read(input), whole, root=root)], [output], staging
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        staging, root = _Staging(), _root(opts)
        whole = staging.read_all(_only(inputs)) if root == self._comm.rank else None
        request = self._comm.iscatter(whole, staging.write(_only(outputs)), root=root)
        return self._work([request], outputs, staging)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        counts = _counts(_only(inputs))
        if len(set(counts)) != 1:
            raise Error(f"reduce_scatter needs tensors of one size, and these have {counts}")
        whole = _Staging().read_all(_only(inputs)).view(_only(outputs).dtype)
        return self.reduce_scatter_tensor_coalesced(outputs, [whole], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        staging = _Staging()
        requests = [
            self._comm.ireduce_scatter(staging.read(whole), staging.write(mine), op=_op(opts, mine))
            for mine, whole in zip(outputs, inputs, strict=True)
        ]
        return self._work(requests, outputs, staging)

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = _Staging()
        request = self._comm.ialltoallv(
            staging.read_all(inputs),
            staging.write_all(outputs),
            counts=_counts(inputs),
            out_counts=_counts(outputs),
        )
        return self._work([request], outputs, staging)

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        staging = _Staging()
        request = self._comm.ialltoallv(
            staging.read(input),
            staging.write(output),
            counts=self._counts_of_rows(input, input_rows),
            out_counts=self._counts_of_rows(output, output_rows),
        )
        return self._work([request], [output], staging)

    def _counts_of_rows(self, tensor: Tensor, rows: list[int]) -> list[int]:
        size = self._comm.size
        rows = list(rows) or [len(tensor) // size] * size
        if sum(rows) != len(tensor):
            raise Error(f"a tensor of {len(tensor)} rows cannot be split as {rows}")
        return [count * tensor.shape[1:].numel() for count in rows]

    # Later versions of PyTorch call them by these names.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base


# A thread that is inside PyTorch when Python exits would abort the process.
@atexit.register
def _shut_down_all() -> None:
    for group in list(_groups):
        group.shutdown()
