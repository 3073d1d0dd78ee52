"""Runs the plans of CUDA tensors in stream order, with no wait on the host."""

import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpline import _cuda
from warpline._arrays import Memory
from warpline._core import Comm, batch
from warpline._errors import Error, TimeoutError
from warpline._streams import BareStream
from warpline.torch._plan import REAL_TYPES, Plan, Transfer, is_plain_real, run_steps
from warpline.torch._uncompiled import uncompiled
from warpline.torch._work import Work

# This is the order of all collectives. Messages have one for each direction, peer and tag.
_COLLECTIVES = "collectives"
# Streams beyond the GPU's 8 hardware queues hold each other up, so idle ones are reused early.
_STREAMS_BEFORE_REUSE = 4

# No stream is ever destroyed, since the allocator uses it when a recorded tensor is freed.
_spare_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


class Mark(NamedTuple):
    """The end of an operation on a stream."""

    event: torch.cuda.Event
    stream: torch.cuda.Stream
    capture: _cuda.Capture | None


class GpuQueue:
    """Enqueues a group's operations on one GPU.

    A call that is not asynchronous goes on the current stream. The others go on streams of the
    queue's own, one for each set of orders, so that a receive never holds up an unrelated send.
    """

    def __init__(self, comm: Comm, device: torch.device) -> None:
        self.device = device
        self._index: int = device.index
        self._comm = comm
        self._context = _cuda.primary_context(self._index)
        self._raw_stream = torch._C._cuda_getCurrentRawStream
        # This is the stream of the latest call that was not asynchronous, in its two forms.
        self._stream, self._bare = torch.cuda.default_stream(device), BareStream(0)
        # These are the latest operation of each order, and of each of the queue's streams.
        self._by_order: dict[Hashable, Mark] = {}
        self._by_stream: dict[frozenset[Hashable], Mark] = {}
        self._lock = threading.RLock()
        self._has_raised_the_ports_failure = False
        with torch.cuda.device(device):
            comm.open_port()

    def try_allreduce(self, tensor: Tensor, op: Any, seconds: float) -> bool:
        """Enqueues the usual allreduce on the current stream, in a fraction of a plan's time."""
        if (
            tensor.get_device() != self._index
            or not is_plain_real(tensor)
            or _COLLECTIVES in self._by_order
        ):
            return False
        address, (itemsize, name) = tensor.data_ptr(), REAL_TYPES[tensor.dtype]
        if address == tensor.storage_offset() * itemsize:  # Its storage has no memory.
            return False
        stream = self._bare
        if stream.handle != self._raw_stream(self._index):
            stream = self._note_current(torch.cuda.current_stream(self._index))
        memory = tuple.__new__(Memory, (address, tensor.nbytes, itemsize, name, False, True, None))
        try:
            self._comm.allreduce(memory, op=op, timeout=seconds, stream=stream)
        except Error as failure:
            self._note_raised(failure)
            raise
        return True

    def submit(self, plans: Sequence[Plan], seconds: float, is_async: bool) -> "GpuWork | None":
        """Starts the plans together. Only an asynchronous call has a Work."""
        transfers = [transfer for plan in plans for transfer in plan.transfers]
        orders = frozenset(map(_order_of, transfers))
        has_steps = any(plan.before or plan.after for plan in plans)
        with self._lock:
            current = torch.cuda.current_stream(self._index)
            capture = _cuda.capture_of(current.cuda_stream, self._context)
            stream = self._stream_for(orders, capture) if is_async else current
            if is_async:
                stream.wait_stream(current)
            else:
                self._note_current(current)
            self._follow(orders, stream, capture)
            try:
                if has_steps:
                    self._enqueue_with_steps(plans, transfers, stream, seconds)
                else:
                    self._enqueue(transfers, stream, seconds)
            except BaseException:
                if is_async:  # The caller gets no Work that would keep its tensors safe.
                    self._by_stream[orders] = Mark(stream.record_event(), stream, capture)
                    current.wait_stream(stream)
                raise
            if not is_async and not has_steps:
                # The library orders the later collectives after this one.
                self._by_order.pop(_COLLECTIVES, None)
                return None
            mark = Mark(stream.record_event(), stream, capture)
            self._by_order.update(dict.fromkeys(orders, mark))
            if not is_async:
                return None
            self._by_stream[orders] = mark
        return GpuWork(self, plans, mark, current)

    def forfeit(self, collectives: int) -> None:
        """Fails this rank's next collectives on the other ranks, in their place in the order."""
        stream = BareStream(self._raw_stream(self._index))
        for _ in range(collectives):
            with suppress(Error, TypeError):  # The comm forfeits a collective that it refuses.
                self._comm.allreduce(None, stream=stream)

    def events_before_barrier(self) -> list[torch.cuda.Event]:
        """Messages are left out, since their peers may start the other end after the barrier."""
        current = torch.cuda.current_stream(self._index)
        _refuse_to_block_in(_cuda.capture_of(current.cuda_stream, self._context))
        events = [current.record_event()]
        if (mark := self._by_order.get(_COLLECTIVES)) is None:
            events += self._events_of_latest_stream()
        elif mark.capture is None:
            events.append(mark.event)
        return events

    def _events_of_latest_stream(self) -> list[torch.cuda.Event]:
        """A call on the current stream leaves no mark, which would take longer than the call."""
        stream, handle = self._stream, self._bare.handle
        if handle and stream.stream_id == handle:  # An external stream may have been destroyed.
            return []
        return [] if _cuda.capture_of(handle, self._context) else [stream.record_event()]

    def has_passed(self, event: torch.cuda.Event) -> bool:
        with _cuda.Scope(self._context):
            return not _cuda.may_be_pending(event.cuda_event)

    def wait_for(self, events: Sequence[torch.cuda.Event], seconds: float | None = None) -> None:
        """Blocks the host."""
        start = time.monotonic()

        def have_passed() -> bool:
            if all(map(self.has_passed, events)):
                return True
            if seconds is not None and time.monotonic() - start > seconds:
                raise TimeoutError(f"wait: timed out after {seconds:g} s: the GPU is not done")
            return False

        _cuda.poll(have_passed)

    def raise_failure(self) -> None:
        """Raises what has failed on the GPU, and lets later calls through again."""
        self._has_raised_the_ports_failure = False
        self._comm.check_port()

    def is_latest(self, mark: Mark) -> bool:
        return any(latest is mark for latest in list(self._by_stream.values()))

    def finish(self, seconds: float) -> None:
        """Waits for what has been enqueued, which closing the comm would cut short."""
        events = [mark.event for mark in self._by_stream.values() if mark.capture is None]
        events.append(torch.cuda.current_stream(self._index).record_event())
        events += self._events_of_latest_stream()
        with suppress(TimeoutError):  # Closing the comm reports the operations that are left.
            self.wait_for(events, seconds)
        if self._has_raised_the_ports_failure:  # Closing the comm would raise it once more.
            with suppress(Error):
                self.raise_failure()
        self._give_back_idle_streams()

    def _note_raised(self, failure: Error) -> None:
        """The binding's text names a method of the comm, which a user of PyTorch does not have."""
        text = str(failure).replace("calls with `stream=`", "the group's calls on CUDA tensors")
        failure.args = (text.replace("check_port()", "barrier()"),)
        self._has_raised_the_ports_failure |= "check_port()" in text

    def _note_current(self, stream: torch.cuda.Stream) -> BareStream:
        bare = BareStream(stream.cuda_stream)
        self._stream, self._bare = stream, bare
        return bare

    def _stream_for(
        self, orders: frozenset[Hashable], capture: _cuda.Capture | None
    ) -> torch.cuda.Stream:
        if (latest := self._by_stream.get(orders)) is not None:
            return latest.stream
        if len(self._by_stream) >= _STREAMS_BEFORE_REUSE and capture is None:
            self._give_back_idle_streams()
        with suppress(IndexError):
            return _spare_streams[self._index].pop()
        # PyTorch's own streams come from a small pool, and the program may be using the same one.
        with _cuda.Scope(self._context):
            return torch.cuda.ExternalStream(_cuda.create_stream(), self.device)

    def _give_back_idle_streams(self) -> None:
        for orders, mark in list(self._by_stream.items()):
            if self._is_over(mark):
                del self._by_stream[orders]
                _spare_streams[self._index].append(mark.stream)
                for order in orders:
                    if self._by_order.get(order) is mark:
                        del self._by_order[order]

    def _is_over(self, mark: Mark) -> bool:
        if mark.capture is None:
            return self.has_passed(mark.event)
        return _cuda.capture_of(mark.stream.cuda_stream, self._context) is None

    def _follow(
        self, orders: frozenset[Hashable], stream: torch.cuda.Stream, capture: _cuda.Capture | None
    ) -> None:
        """A graph cannot wait for work outside it, nor the other way round."""
        for order in orders:
            mark = self._by_order.get(order)
            if mark is not None and mark.capture == capture and mark.stream != stream:
                stream.wait_event(mark.event)

    def _enqueue_with_steps(
        self,
        plans: Sequence[Plan],
        transfers: list[Transfer],
        stream: torch.cuda.Stream,
        seconds: float,
    ) -> None:
        # Leaving a stream's block sets the earlier GPU, which makes a context there if it has none.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            try:
                run_steps(step for plan in plans for step in plan.before)
            except BaseException:
                self.forfeit(sum(transfer.is_collective for transfer in transfers))
                raise
            self._enqueue(transfers, stream, seconds)
            run_steps(step for plan in plans for step in plan.after)

    def _enqueue(
        self, transfers: list[Transfer], stream: torch.cuda.Stream, seconds: float
    ) -> None:
        bare, comm, attempts = BareStream(stream.cuda_stream), self._comm, 0
        try:
            if len(transfers) == 1:
                attempts = 1
                method, arguments, options = transfers[0]
                getattr(comm, method)(*arguments, **options, timeout=seconds, stream=bare)
                return
            with batch():
                for method, arguments, options in transfers:
                    attempts += 1  # The batch itself forfeits those that it has been given.
                    getattr(comm, method)(*arguments, **options, timeout=seconds, stream=bare)
        except Error as failure:
            self._note_raised(failure)
            raise
        finally:
            if left := sum(transfer.is_collective for transfer in transfers[attempts:]):
                self.forfeit(left)


@uncompiled
class GpuWork(Work):
    """It keeps its tensors until a stream has waited for it, so the allocator needs no events."""

    def __init__(
        self, owner: GpuQueue, plans: Sequence[Plan], mark: Mark, origin: torch.cuda.Stream
    ) -> None:
        self._tensors = [tensor for plan in plans for tensor in plan.tensors]
        self._owner = owner
        self._mark = mark
        self._origin = origin
        self.blocks_host = False
        super().__init__([tensor for plan in plans for tensor in plan.outputs])

    def synchronize(self) -> None:
        current = torch.cuda.current_stream(self._origin.device_index)
        current.wait_event(self._mark.event)
        if current == self._origin:
            self._tensors = []

    block_current_stream = synchronize

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.synchronize()
        if timeout or self.blocks_host:
            _refuse_to_block_in(self._mark.capture)
            self._owner.wait_for([self._mark.event], timeout.total_seconds() if timeout else None)
            self.exception()
        if self.failure is not None:
            raise self.failure
        return True

    def exception(self) -> Exception | None:
        """The port keeps only its first failure, which may be that of an earlier operation."""
        try:
            if self.is_completed():
                self._owner.raise_failure()
        except Error as failure:
            self.failure = self.failure or failure
        return self.failure

    def is_completed(self) -> bool:
        return self._owner.has_passed(self._mark.event)

    def _make_future(self) -> torch.futures.Future:
        """The future is complete at once, and makes the streams of its users wait."""
        if self.blocks_host:
            self.wait()
        device, stream = self._owner.device, self._mark.stream
        if not self._owner.is_latest(self._mark):
            stream = torch.cuda.Stream(device)
            stream.wait_event(self._mark.event)
        future = torch.futures.Future(devices=list({device, *(t.device for t in self._outputs)}))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            # A future orders only the streams of the GPUs that its value has a tensor on.
            future.set_result(self._outputs or [torch.empty(1, device=device)])
        return future

    def __del__(self) -> None:
        for tensor in self._tensors:
            if tensor.is_cuda:
                tensor.record_stream(self._mark.stream)


def _order_of(transfer: Transfer) -> Hashable:
    return _COLLECTIVES if transfer.is_collective else (transfer.method, *transfer.arguments[1:])


def _refuse_to_block_in(capture: _cuda.Capture | None) -> None:
    """A captured event never passes."""
    if capture is not None:
        raise Error("barrier() and a wait() with a timeout block the host, and cannot be captured")
