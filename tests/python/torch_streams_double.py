"""A double of PyTorch's CUDA streams and of a comm's port, which notes what is ordered after what.

Nothing runs. Each stream has the set of the operations that its next one would follow.
"""

import contextlib
import itertools
from collections import defaultdict
from types import SimpleNamespace

import torch

import warpline
from warpline import _cuda
from warpline.torch import _gpu


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    def get_device(self):
        return self.device.index

    def record_stream(self, stream):
        stream.recorded.append(self.data_ptr())


class Operation:
    def __init__(self, name, stream, others=frozenset()):
        self.name, self.stream, self.follows = name, stream, stream.past | others
        self.has_ended = False


class Stream:
    device_index = None

    def __init__(self, gpu, handle):
        self.gpu, self.cuda_stream, self.stream_id = gpu, handle, -handle
        self.past, self.capture, self.recorded = frozenset(), None, []
        gpu.streams[handle] = self

    def add(self, operations):
        for operation in operations:
            self.past |= operation.follows | {operation}
            self.gpu.operations.append(operation)

    def record_event(self):
        return SimpleNamespace(cuda_event=self.past, capture=self.capture)

    def wait_event(self, event):
        """As in CUDA, an event brings a stream into its capture, and cannot cross one's edge."""
        assert event.capture == self.gpu.capture
        self.capture = event.capture
        self.past |= event.cuda_event

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Gpu:
    """It stands for the comm too. A collective follows the one before it, as the library's does."""

    def __init__(self, patch):
        self.streams, self.operations, self.capture = {}, [], None
        self.current = Stream(self, 0)
        self.failure = None  # This is the port's.
        self.refused = None  # This is the name of the calls that are refused.
        self._batch, self._collectives = None, frozenset()
        handles, nothing = itertools.count(10), lambda *_: contextlib.nullcontext()
        for owner, name, value in [
            (torch.cuda, "current_stream", lambda device=None: self.current),
            (torch.cuda, "default_stream", lambda device: self.streams[0]),
            (torch.cuda, "Stream", lambda device=None: Stream(self, next(handles))),
            (torch.cuda, "ExternalStream", lambda handle, device: Stream(self, handle)),
            (torch.cuda, "device", nothing),
            (torch.cuda, "stream", self.on),
            (torch._C, "_cuda_getCurrentRawStream", lambda index: self.current.cuda_stream),
            (torch.futures, "Future", self._future),
            (_cuda, "Scope", nothing),
            (_cuda, "primary_context", lambda index: 1),
            (_cuda, "create_stream", lambda: next(handles)),
            (_cuda, "capture_of", lambda handle, context: self.streams[handle].capture),
            (_cuda, "may_be_pending", lambda past: not all(each.has_ended for each in past)),
            (_gpu, "batch", self._batching),
            (_gpu, "run_steps", self._run_steps),
            (_gpu, "_spare_streams", defaultdict(list)),
        ]:
            patch.setattr(owner, name, value, raising=False)

    def named(self, name):
        return [operation for operation in self.operations if operation.name == name]

    def compute(self):
        self.current.add([operation := Operation("compute", self.current)])
        return operation

    def end_all(self):
        for stream in self.streams.values():
            for operation in stream.past:
                operation.has_ended = True

    @contextlib.contextmanager
    def on(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield stream
        finally:
            self.current = earlier

    @contextlib.contextmanager
    def capturing(self):
        with self.on(torch.cuda.Stream()) as origin:
            self.capture = origin.capture = _cuda.Capture(origin.cuda_stream, 0)
            yield
            for stream in self.streams.values():
                assert stream.capture is None or stream.past <= origin.past, "it was not joined"
                stream.capture = None
            self.capture = None

    def open_port(self):
        assert self.capture is None

    def check_port(self):
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def __getattr__(self, name):
        def enqueue(*arguments, stream, **options):
            is_collective = name not in ("send", "recv")
            is_refused = name == self.refused or (name, arguments) == ("allreduce", (None,))
            entry = "forfeit" if is_refused else name, self.streams[stream.handle], is_collective
            if is_collective or not is_refused:
                self._start([entry]) if self._batch is None else self._batch.append(entry)
            if is_refused:
                raise warpline.Error(f"{name} was refused")

        return enqueue

    def _start(self, entries):
        started = []
        for name, stream, is_collective in entries:
            started.append(Operation(name, stream, self._collectives if is_collective else set()))
            if is_collective:
                self._collectives = started[-1].follows | {started[-1]}
        for operation in started:
            operation.stream.add([operation])

    @contextlib.contextmanager
    def _batching(self):
        self._batch = entries = []
        try:
            yield
        except warpline.Error:
            entries = [("forfeit", stream, True) for _, stream, is_kept in entries if is_kept]
            raise
        finally:
            self._batch = None
            self._start(entries)

    def _run_steps(self, steps):
        for _ in steps:
            self.current.add([Operation("copy", self.current)])

    def _future(self, devices):
        def set_result(value):
            event = self.current.record_event()
            future.wait = lambda: (self.current.wait_event(event), value)[1]

        future = SimpleNamespace(set_result=set_result)
        return future
