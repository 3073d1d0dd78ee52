"""Streams and events, through the CUDA driver, which the arrays' library has initialised."""

import ctypes
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from typing import Any

from warpline._errors import Error
from warpline._polling import pauses

LEGACY_STREAM = 1
CAPTURING = "a graph is being captured, and only a call with `stream=` can be part of it"

_NOT_READY = 600
_EVENT_WITHOUT_TIMING = 2
_POINTER_DEVICE_ORDINAL = 9
_LONGEST_PAUSE_SECONDS = 1e-3


def handle_of(stream: Any) -> int:
    """The CUstream of a stream of PyTorch's, CuPy's or any library with __cuda_stream__."""
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    raise TypeError(f"`stream` must be a CUDA stream or its handle, not {type(stream).__name__}")


def poll(is_done: Callable[[], bool]) -> None:
    """The driver's own waits do not answer Ctrl-C."""
    for pause in pauses(_LONGEST_PAUSE_SECONDS):
        if is_done():
            return
        if pause:
            time.sleep(pause)
        else:
            os.sched_yield()


def wait_for_stream(stream: int, address: int) -> None:
    """Waits for the work that is on the stream now. It belongs to the GPU that has `address`."""
    with _current(_context_of(address)):
        if _is_capturing(stream):
            raise Error(CAPTURING)
        if not _has_passed("cuStreamQuery", stream):
            event = _record_event(stream)
            try:
                poll(lambda: _has_passed("cuEventQuery", event))
            finally:
                _call("cuEventDestroy_v2", c_void_p(event))


class Holder:
    """Keeps objects alive until a stream has passed the operations that use them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_stream: dict[int, deque[tuple[int, object]]] = {}
        self._for_good: list[object] = []
        self._context = c_void_p()  # The port's, which the calling thread need not have.

    def hold(self, held: object, stream: int) -> None:
        with self._lock:
            # It stays here if no event can be recorded, and for a graph, which may be replayed.
            self._for_good.append(held)
            if not self._context and not self._learn_context(stream):
                return
            with _current(self._context):
                if not _is_capturing(stream):
                    event = _record_event(stream)
                    self._by_stream.setdefault(stream, deque()).append((event, held))
                    self._for_good.pop()
                    self.release_passed()

    def _learn_context(self, stream: int) -> bool:
        """It fails for a default stream in a thread that has no GPU."""
        return bool(_driver().cuStreamGetCtx(c_void_p(stream), byref(self._context)) == 0)

    def release_passed(self) -> None:
        with self._lock:
            for stream, waiting in list(self._by_stream.items()):
                while waiting and _has_passed("cuEventQuery", waiting[0][0]):
                    _call("cuEventDestroy_v2", c_void_p(waiting.popleft()[0]))
                if not waiting:
                    self._by_stream.pop(stream, None)

    def __del__(self) -> None:
        for waiting in self._by_stream.values():
            for event, _ in waiting:
                _driver().cuEventDestroy_v2(c_void_p(event))


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"a buffer is in GPU memory, but there is no CUDA driver: {error}") from None


def _check(function: str, result: int) -> None:
    if result != 0:
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(result, byref(text))
        raise Error(f"{function} failed with {result}: {(text.value or b'').decode()}")


def _call(function: str, *arguments: object) -> None:
    _check(function, getattr(_driver(), function)(*arguments))


def _has_passed(query: str, handle: int) -> bool:
    result = getattr(_driver(), query)(c_void_p(handle))
    if result == _NOT_READY:
        return False
    _check(query, result)
    return True


def _is_capturing(stream: int) -> bool:
    status = c_int()
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return status.value != 0


def _record_event(stream: int) -> int:
    event = c_void_p()
    _call("cuEventCreate", byref(event), _EVENT_WITHOUT_TIMING)
    _call("cuEventRecord", event, c_void_p(stream))
    return event.value or 0


@functools.cache
def _primary_context(ordinal: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


def _context_of(address: int) -> c_void_p:
    ordinal = c_int()
    _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_void_p(address))
    return _primary_context(ordinal.value)


@contextmanager
def _current(context: c_void_p) -> Iterator[None]:
    """Events and default streams are the current context's, and a thread may have any, or none."""
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
