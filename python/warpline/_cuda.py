"""Contexts, streams and events, through the CUDA driver.

A function that takes no context expects its caller to be inside a Scope.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import NamedTuple

from warpline._errors import Error
from warpline._polling import pauses

# These numbers are cuda.h's.
LEGACY_STREAM = 1
_PER_THREAD_STREAM = 2
_NOT_READY = 600
_CAPTURE_ERRORS = range(900, 909)
_CAPTURE_IMPLICIT = 906
_CAPTURE_MODE_RELAXED = 2
_EVENT_WITHOUT_TIMING = 2
_STREAM_NON_BLOCKING = 1
_POINTER_DEVICE_ORDINAL = 9
_USER_OBJECT_NO_DESTRUCTOR_SYNC = 1
_GRAPH_USER_OBJECT_MOVE = 1

_LONGEST_PAUSE_SECONDS = 1e-3


class Scope:
    """Makes a context current, and keeps this thread's calls from breaking any graph capture.

    In CUDA's default mode, even a query of an event invalidates a capture on another thread.
    """

    __slots__ = ("_context", "_mode")

    def __init__(self, context: int) -> None:
        self._context = c_void_p(context)
        self._mode = c_int(_CAPTURE_MODE_RELAXED)

    def __enter__(self) -> None:
        driver = _driver()
        _check("cuCtxPushCurrent", driver.cuCtxPushCurrent_v2(self._context))
        driver.cuThreadExchangeStreamCaptureMode(byref(self._mode))

    def __exit__(self, *exception: object) -> None:
        driver = _driver()
        driver.cuThreadExchangeStreamCaptureMode(byref(self._mode))
        driver.cuCtxPopCurrent_v2(byref(self._context))


def current_context() -> int | None:
    context = c_void_p()
    _driver().cuCtxGetCurrent(byref(context))  # It fails until CUDA has been initialised.
    return context.value


@functools.cache
def primary_context(ordinal: int) -> int:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(ordinal))
    return context.value or 0


def context_on(ordinal: int) -> int:
    """Returns this thread's context if it is on that GPU, and otherwise the GPU's primary one."""
    current = current_context()
    if current is not None and ordinal_of_context(current) == ordinal:
        return current
    return primary_context(ordinal)


def context_of_stream(stream: int, default: int) -> int:
    """A default stream has no context of its own, and gets `default`."""
    context = c_void_p()
    if not is_default_stream(stream):
        _driver().cuStreamGetCtx(c_void_p(stream), byref(context))
    return context.value or default


def id_of_context(context: int) -> int | None:
    """A reset keeps a context's handle, but changes this, or leaves it None."""
    identity = c_uint64()
    return None if _driver().cuCtxGetId(c_void_p(context), byref(identity)) else identity.value


def ordinal_of_context(context: int) -> int:
    device, ordinal = c_int(), 0
    with Scope(context):
        _call("cuCtxGetDevice", byref(device))
    while _device(ordinal) != device.value:
        ordinal += 1
    return ordinal


def ordinal_of_address(address: int) -> int:
    ordinal = c_int()
    _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_void_p(address))
    return ordinal.value


def is_default_stream(stream: int) -> bool:
    return stream <= _PER_THREAD_STREAM


def create_stream() -> int:
    """Makes a stream whose work does not wait for the legacy stream's."""
    stream = c_void_p()
    _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
    return stream.value or 0


def is_blocking(stream: int) -> bool:
    """Returns whether the stream's work waits for the legacy stream's by itself."""
    flags = c_int()
    _call("cuStreamGetFlags", c_void_p(stream), byref(flags))
    return not flags.value & _STREAM_NON_BLOCKING


class Capture(NamedTuple):
    id: int
    graph: int


def capture_of(stream: int, context: int) -> Capture | None:
    """Returns the capture that the stream is part of. `context` is for a default stream."""
    if stream <= LEGACY_STREAM:
        return None
    status, identity, graph = c_int(), c_uint64(), c_void_p()
    arguments = c_void_p(stream), byref(status), byref(identity), byref(graph), None, None
    # This query never disturbs a capture, so it usually saves the cost of a Scope.
    if is_default_stream(stream) or _driver().cuStreamGetCaptureInfo_v2(*arguments):
        with Scope(context):
            _call("cuStreamGetCaptureInfo_v2", *arguments)
    return Capture(identity.value, graph.value or 0) if status.value else None


def call_when_destroyed(capture: Capture, function: int) -> None:
    """Has CUDA call the C function with the capture's id, once its graph can no longer run.

    The function is never called for a graph that takes no user object.
    """
    driver, made = _driver(), c_void_p()
    callback = c_void_p(capture.id), c_void_p(function)
    if not driver.cuUserObjectCreate(byref(made), *callback, 1, _USER_OBJECT_NO_DESTRUCTOR_SYNC):
        driver.cuGraphRetainUserObject(c_void_p(capture.graph), made, 1, _GRAPH_USER_OBJECT_MOVE)


def is_barred(stream: int) -> bool:
    """Using the legacy stream while any blocking stream is captured would break that capture."""
    if stream > LEGACY_STREAM:
        return False
    return bool(_driver().cuStreamIsCapturing(None, byref(c_int())) == _CAPTURE_IMPLICIT)


def refuse_if_barred(stream: int) -> None:
    if is_barred(stream):
        raise Error("CUDA bars the default stream while a blocking one is captured; pass another")


@contextmanager
def usable(stream: int) -> Iterator[int]:
    """Gives the stream to wait for, or a substitute if it is barred.

    A new blocking stream follows the legacy stream's work, and has no tie to the captured one.
    """
    if is_barred(stream):
        substitute = c_void_p()
        _call("cuStreamCreate", byref(substitute), 0)
        try:
            yield substitute.value or 0
        finally:
            _driver().cuStreamDestroy_v2(substitute)
    else:
        yield stream


def record_event(stream: int) -> int:
    driver, event = _driver(), c_void_p()
    _check("cuEventCreate", driver.cuEventCreate(byref(event), _EVENT_WITHOUT_TIMING))
    if failure := driver.cuEventRecord(event, c_void_p(stream)):
        driver.cuEventDestroy_v2(event)
        _check("cuEventRecord", failure)
    return event.value or 0


def destroy_event(event: int) -> None:
    _driver().cuEventDestroy_v2(c_void_p(event))


def may_be_pending(event: int) -> bool:
    """After a fault nothing runs in the event's context, so that counts as the end of its work."""
    result = _driver().cuEventQuery(c_void_p(event))
    return bool(result == _NOT_READY or result in _CAPTURE_ERRORS)


def order_after(stream: int, producer: int, context: int) -> None:
    """Makes the stream's later work wait for the work that is on `producer` now.

    `context` is for default streams.
    """
    with Scope(context_of_stream(producer, context)), usable(producer) as recorded:
        event = record_event(recorded)
    with Scope(context):
        try:
            refuse_if_barred(stream)
            _call("cuStreamWaitEvent", c_void_p(stream), c_void_p(event), 0)
        finally:
            destroy_event(event)


def wait_for_stream(stream: int, ordinal: int) -> None:
    """Waits for the work that is on the stream now. A default stream is that of GPU `ordinal`."""
    context = context_of_stream(stream, 0) or primary_context(ordinal)
    if capture_of(stream, context) is not None:
        raise Error("a graph is being captured, and only a call with `stream=` can be part of it")
    with Scope(context), usable(stream) as awaited:
        if not _has_passed("cuStreamQuery", awaited):
            event = record_event(awaited)
            try:
                poll(lambda: _has_passed("cuEventQuery", event))
            finally:
                destroy_event(event)


def poll(is_done: Callable[[], bool]) -> None:
    """The driver's own waits do not answer Ctrl-C."""
    for pause in pauses(_LONGEST_PAUSE_SECONDS):
        if is_done():
            return
        if pause:
            time.sleep(pause)
        else:
            os.sched_yield()


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"this call needs a GPU, but there is no CUDA driver: {error}") from None


def _check(function: str, result: int) -> None:
    if result != 0:
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(result, byref(text))
        raise Error(f"CUDA's {function} failed with {result}: {(text.value or b'').decode()}")


def _call(function: str, *arguments: object) -> None:
    _check(function, getattr(_driver(), function)(*arguments))


def _device(ordinal: int) -> int:
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), ordinal)
    return device.value


def _has_passed(query: str, handle: int) -> bool:
    result = getattr(_driver(), query)(c_void_p(handle))
    if result == _NOT_READY:
        return False
    _check(query, result)
    return True
