"""The backend's operations, under the names and with the arguments of c10d::Backend's."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from warpline import _closing, _store
from warpline._core import ANY_SOURCE
from warpline._errors import Error
from warpline.torch._gpu import GpuQueue
from warpline.torch._host import HostQueue, JointWork
from warpline.torch._plan import Plan, counts_of
from warpline.torch._reductions import PLAIN_OPS, add_reduction, add_sparse_sum
from warpline.torch._uncompiled import uncompiled
from warpline.torch._work import EndedWork, Work

NAME = "warpline"

_CPU = torch.device("cpu")
_SUM = ReduceOp(ReduceOp.SUM)

_backends: "weakref.WeakSet[Backend]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_backends.clear)


class _Call:
    """A context manager in which a plan is made, and at whose end the plan is started.

    If an exception leaves it, the call's collectives fail on the other ranks too.
    """

    __slots__ = ("_backend", "_is_async", "_plan", "seconds", "work")

    def __init__(self, backend: "Backend", plan: Plan, opts: Any) -> None:
        self._backend = backend
        self._plan = plan
        self._is_async = getattr(opts, "asyncOp", True)
        self.work: Work | None = None
        self.seconds = backend._seconds_for(opts)

    def __enter__(self) -> Plan:
        return self._plan

    def __exit__(self, kind: object, refusal: BaseException | None, traceback: object) -> bool:
        if refusal is not None:
            return self._backend._refuse(self._plan, refusal)
        self.work = self._backend._submit(self._plan, self.seconds, self._is_async)
        return False


@uncompiled
class Backend:
    """One comm, with a queue for the host and one for a GPU.

    An operation returns None if it is coalesced, or has gone on the current stream, as NCCL's do.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        self._comm = _store.join(store, rank, size, timeout)
        self._rank, self._size = rank, size
        self._seconds = timeout.total_seconds()
        self._host = HostQueue(self._comm)
        self._gpu: GpuQueue | None = None
        self._is_bound = False  # The group was made with a `device_id` on a GPU.
        self._coalesced: dict[int, list[Plan]] = {}  # Its keys are the threads that are coalescing.
        self._calls = 0
        _backends.add(self)

    # The group's state.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return NAME

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self._seconds)

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    _set_default_timeout = set_timeout

    @property
    def supports_splitting(self) -> bool:
        return True

    @property
    def supports_coalescing(self) -> bool:
        """Without it batch_isend_irecv() gives a Work for each message, as it does on gloo.

        One backend serves both kinds of device, so only the caller knows which is meant.
        """
        device = sys._getframe(1).f_locals.get("device")
        is_for_host = isinstance(device, torch.device) and device.type == "cpu"
        return not is_for_host and bool(torch.cuda.is_initialized())

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._gpu_queue(device)
            self._is_bound = True

    def _set_sequence_number_for_group(self) -> None:
        self._calls = 0

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def shutdown(self) -> None:
        self._finish(self._seconds)
        _backends.discard(self)
        try:
            self._comm.close()
        finally:
            self._host.threads.join()

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")

    def _finish(self, seconds: float) -> None:
        self._host.finish(seconds)
        if self._gpu is not None:
            self._gpu.finish(seconds)

    # Starting plans.

    def _seconds_for(self, opts: Any) -> float:
        """A timeout that the caller has not set is negative."""
        own: float = opts.timeout.total_seconds() if opts is not None else -1
        return own if own >= 0 else self._seconds

    def _gpu_queue(self, device: torch.device) -> GpuQueue:
        if self._gpu is None:
            self._gpu = GpuQueue(self._comm, device)
        return self._gpu

    def _call(self, outputs: Sequence[Tensor], sample: Any, opts: Any, count: int = 1) -> _Call:
        """`sample` is a tensor or a list, which gives the device. `count` is of the collectives."""
        while isinstance(sample, list) and sample:
            sample = sample[0]
        plan = Plan(count)
        plan.outputs = list(outputs)
        is_on_gpu = isinstance(sample, Tensor) and sample.is_cuda
        plan.device = self._gpu_queue(sample.device).device if is_on_gpu else _CPU
        return _Call(self, plan, opts)

    def _gpu_of(self, plan: Plan) -> GpuQueue | None:
        return None if plan.device is _CPU else self._gpu

    def _submit(self, plan: Plan, seconds: float, is_async: bool) -> Work | None:
        self._calls += 1
        if self._coalesced and (plans := self._coalesced.get(threading.get_ident())) is not None:
            plans.append(plan)
            return None
        if gpu := self._gpu_of(plan):
            return gpu.submit([plan], seconds, is_async)
        return self._host.submit(plan, seconds, is_async)

    def _refuse(self, plan: Plan, refusal: BaseException) -> bool:
        """Returns whether the refusal is kept for the end of the coalescing.

        If it left PyTorch's manager, that would go on collecting the group's later collectives,
        which would return without having run.
        """
        plans = self._coalesced.get(threading.get_ident())
        if plans is not None and isinstance(refusal, Exception):
            plan.refusal = refusal
            plans.append(plan)
            return True
        self._forfeit([*self._coalesced.pop(threading.get_ident(), []), plan])
        return False

    def _forfeit(self, plans: Sequence[Plan]) -> None:
        for plan in plans:
            if gpu := self._gpu_of(plan):
                gpu.forfeit(plan.collectives)
            elif plan.collectives:
                self._host.forfeit(plan.collectives, self._seconds)

    def start_coalescing(self) -> None:
        self._coalesced.setdefault(threading.get_ident(), [])

    def end_coalescing(self) -> Work:
        plans = self._coalesced.pop(threading.get_ident(), None)
        if plans is None:
            raise Error("nothing is being coalesced, or one of the coalesced calls was interrupted")
        if refusals := [plan.refusal for plan in plans if plan.refusal is not None]:
            self._forfeit(plans)
            raise refusals[0]
        on_gpu = [plan for plan in plans if self._gpu_of(plan)]
        works: list[Any] = [
            self._host.submit(plan, self._seconds, True) for plan in plans if not self._gpu_of(plan)
        ]
        if on_gpu and self._gpu is not None:
            works.append(self._gpu.submit(on_gpu, self._seconds, True))
        return works[0] if len(works) == 1 else JointWork(works, self._host.threads)

    # Messages.

    def send(self, tensors: list[Tensor], dest: int, tag: int) -> Work | None:
        with (call := self._call(tensors, tensors, None, 0)) as plan:
            plan.add("send", plan.read(_only(tensors)), dest, _checked(tag))
        return call.work

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Work | None:
        with (call := self._call(tensors, tensors, None, 0)) as plan:
            plan.add("recv", plan.update(_only(tensors)), source, _checked(tag))
        return call.work

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        """The host has to learn the source, so it receives even into a CUDA tensor."""
        tensor, plan = _only(tensors), Plan(0)
        plan.device, plan.outputs = tensor.device, tensors
        plan.add("recv", plan.update(tensor), ANY_SOURCE, _checked(tag))
        if plan.after and tensor.is_cuda:
            plan.after.append(lambda: torch.cuda.current_stream(tensor.device).synchronize())
        return self._host.submit(plan, self._seconds, True)

    # Barriers.

    def barrier(self, opts: Any = None) -> Work | None:
        """It also waits for the GPU, and raises and clears what has failed there."""
        gpu = self._gpu
        if gpu is not None and self._is_bound:
            return self._barrier_on(gpu, opts)
        with (call := self._call([], None, opts)) as plan:
            if gpu is not None:
                plan.before.append(partial(gpu.wait_for, gpu.events_before_barrier()))
                plan.after.append(gpu.raise_failure)
            plan.add("barrier")
        return call.work

    def _barrier_on(self, gpu: GpuQueue, opts: Any) -> Work | None:
        """This leaves the order of the host's collectives to a checkpoint in the background."""
        plan, earlier_failure = Plan(1), None
        plan.add("barrier")
        seconds = self._seconds_for(opts)
        if not getattr(opts, "asyncOp", True):
            self._host.finish(seconds)
            gpu.wait_for(gpu.events_before_barrier())
        try:
            gpu.raise_failure()
        except Error as failure:
            earlier_failure = failure
        work = gpu.submit([plan], seconds, True)
        if work is not None:
            work.blocks_host, work.failure = True, earlier_failure
        return work

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """A barrier's timeout always names the ranks that are missing."""
        with (call := self._call([], None, opts)) as plan:
            plan.add("barrier")
        if call.work is not None:
            call.work.wait()

    # Reductions.

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work | None:
        # A short allreduce takes less time than making its plan would, so the usual one has none.
        if opts is not None and not opts.asyncOp and len(tensors) == 1 and not self._coalesced:
            op, tensor, gpu = PLAIN_OPS.get(int(opts.reduceOp.op)), tensors[0], self._gpu
            if op and gpu is not None and gpu.try_allreduce(tensor, op, self._seconds):
                self._calls += 1
                return None
            if op and self._host.try_allreduce(tensor, op, self._seconds_for(opts)):
                self._calls += 1
                return EndedWork(tensors)
        with (call := self._call(tensors, tensors, opts)) as plan:
            tensor = _only(tensors)
            if tensor.layout is torch.strided:
                self._add_allreduce(plan, tensor, opts)
            else:
                add_sparse_sum(plan, self._comm, tensor, _op(opts), call.seconds)
        return call.work

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work | None:
        with (call := self._call(tensors, tensors, opts, len(tensors))) as plan:
            for tensor in tensors:
                self._add_allreduce(plan, tensor, opts)
        return call.work

    def _add_allreduce(self, plan: Plan, tensor: Tensor, opts: Any) -> None:
        buffer = plan.update(tensor)
        add_reduction(plan, self._comm, "allreduce", buffer, buffer, _op(opts))

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work | None:
        with (call := self._call(tensors, tensors, opts)) as plan:
            root, tensor = _root(opts), _only(tensors)
            buffer = plan.update(tensor) if root == self._rank else plan.read(tensor)
            output = buffer if root == self._rank else None
            add_reduction(plan, self._comm, "reduce", buffer, output, _op(opts), root=root)
        return call.work

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work | None:
        with (call := self._call(outputs, outputs, opts)) as plan:
            parts = self._one_for_each_rank(_only(inputs))
            is_even = len(set(counts_of(parts))) == 1
            plan.collectives = 1 if is_even else self._size
            mine = plan.write(_only(outputs))
            if is_even:
                self._add_reduce_scatter(plan, mine, plan.read_all(parts), opts)
            else:
                buffers = [plan.apart(plan.read(part), mine, 0) for part in parts]
                for root, part in enumerate(buffers):
                    output = mine if root == self._rank else None
                    add_reduction(plan, self._comm, "reduce", part, output, _op(opts), root=root)
        return call.work

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        with (call := self._call(outputs, inputs, opts, len(inputs))) as plan:
            for mine, whole in zip(outputs, inputs, strict=True):
                self._add_reduce_scatter(plan, plan.write(mine), plan.read(whole), opts)
        return call.work

    def _add_reduce_scatter(self, plan: Plan, mine: Tensor, whole: Tensor, opts: Any) -> None:
        whole = plan.apart(whole, mine, self._rank)
        add_reduction(plan, self._comm, "reduce_scatter", whole, mine, _op(opts))

    # Collectives that only move data.

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work | None:
        with (call := self._call(tensors, tensors, opts)) as plan:
            root = _root(opts)
            stage = plan.read if root == self._rank else plan.write
            plan.add("broadcast", stage(_only(tensors)), root)
        return call.work

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        with (call := self._call(_flat(outputs), inputs, opts)) as plan:
            self._add_allgather(plan, _only(outputs), _only(inputs))
        return call.work

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        """`outputs` has a list for each rank, with a tensor for each input."""
        with (call := self._call(_flat(outputs), inputs, opts, len(inputs))) as plan:
            for mine, *parts in zip(inputs, *outputs, strict=True):
                self._add_allgather(plan, parts, mine)
        return call.work

    def _add_allgather(self, plan: Plan, parts: Sequence[Tensor], input: Tensor) -> None:
        whole, counts = plan.write_all(self._one_for_each_rank(parts)), counts_of(parts)
        if len(set(counts)) == 1:
            plan.add("allgather", plan.apart(plan.read(input), whole, self._rank), whole)
        else:
            plan.add(
                "alltoallv",
                plan.apart(plan.read(input), whole),
                whole,
                input_counts=[input.numel()] * self._size,
                input_offsets=[0] * self._size,
                output_counts=counts,
            )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        with (call := self._call(outputs, inputs, opts, len(inputs))) as plan:
            for output, input in zip(outputs, inputs, strict=True):
                whole = plan.write(output)
                plan.add("allgather", plan.apart(plan.read(input), whole, self._rank), whole)
        return call.work

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        with (call := self._call(_flat(outputs), inputs, opts)) as plan:
            root = _root(opts)
            whole = plan.write_all(self._equal_parts(outputs)) if root == self._rank else None
            mine = plan.apart(plan.read(_only(inputs)), whole, root)
            plan.add("gather", mine, whole, root=root)
        return call.work

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work | None:
        with (call := self._call([output], input, opts)) as plan:
            root = _root(opts)
            whole = plan.write(output) if root == self._rank else None
            plan.add("gather", plan.apart(plan.read(input), whole, root), whole, root=root)
        return call.work

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work | None:
        with (call := self._call(outputs, outputs, opts)) as plan:
            root, mine, whole = _root(opts), plan.write(_only(outputs)), None
            if root == self._rank:
                whole = plan.apart(plan.read_all(self._equal_parts(inputs)), mine, root)
            plan.add("scatter", whole, mine, root=root)
        return call.work

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work | None:
        with (call := self._call(outputs, inputs, opts)) as plan:
            whole = plan.write_all(self._one_for_each_rank(outputs))
            plan.add(
                "alltoallv",
                plan.apart(plan.read_all(self._one_for_each_rank(inputs)), whole),
                whole,
                input_counts=counts_of(inputs),
                output_counts=counts_of(outputs),
            )
        return call.work

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work | None:
        with (call := self._call([output], input, opts)) as plan:
            whole = plan.write(output)
            plan.add(
                "alltoallv",
                plan.apart(plan.read(input), whole),
                whole,
                input_counts=self._counts_of_rows(input, input_rows),
                output_counts=self._counts_of_rows(output, output_rows),
            )
        return call.work

    def _counts_of_rows(self, tensor: Tensor, rows: list[int]) -> list[int]:
        rows = list(rows) or [len(tensor) // self._size] * self._size
        if sum(rows) != len(tensor):
            raise Error(f"a tensor of {len(tensor)} rows cannot be split as {rows}")
        return [count * tensor.shape[1:].numel() for count in rows]

    def _one_for_each_rank(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self._size:
            raise Error(f"a list has {len(tensors)} tensors, in a group of {self._size} ranks")
        return tensors

    def _equal_parts(self, lists: list[list[Tensor]]) -> Sequence[Tensor]:
        parts = self._one_for_each_rank(_only(lists))
        if len(set(counts := counts_of(parts))) != 1:
            raise Error(f"this collective needs tensors of one size, and these have {counts}")
        return parts


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise Error(f"the warpline backend takes one tensor from each rank, not {len(items)}")
    return items[0]


def _flat(lists: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _checked(tag: int) -> int:
    if tag < 0:
        raise Error(f"the tag is {tag}, and must not be negative")
    return tag


def _op(opts: Any) -> Any:
    return _SUM if opts is None else opts.reduceOp


def _root(opts: Any) -> int:
    return 0 if opts is None else int(opts.rootRank)


# A thread that is inside PyTorch when Python exits would abort the process.
@atexit.register
def _shut_down_all() -> None:
    reason = _closing.reason_for_exit()
    for backend in list(_backends):
        try:
            if reason is None:
                backend._finish(min(backend._seconds, _closing.linger_seconds()))
        finally:
            backend._comm._close_unchecked(reason)
            backend._host.threads.join()
