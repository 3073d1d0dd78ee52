"""What a call with `stream=` needs besides the library: its GPU, its order and its buffers."""

from collections.abc import Callable
from typing import Any

from warpline import _cuda, _devices
from warpline._errors import Error
from warpline._holding import Holder


class BareStream:
    """A `stream=` whose caller orders the call after its tensors' work, and keeps them alive.

    It is its own StreamCall, and has nothing to do as one.
    """

    __slots__ = ("handle",)

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def hold(self, *held: object) -> None:
        """The caller keeps the tensors, and the library has read the call's other buffers."""

    hold_after_batch = hold


def handle_of(stream: Any) -> int:
    """The CUstream of a stream of PyTorch's, CuPy's or any library with __cuda_stream__."""
    if type(stream) is BareStream:
        return stream.handle
    if isinstance(stream, int) and not isinstance(stream, bool):
        return stream
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for name in ("cuda_stream", "ptr"):
        if isinstance(handle := getattr(stream, name, None), int):
            return handle
    raise TypeError(f"`stream` must be a CUDA stream or its handle, not {type(stream).__name__}")


class Port:
    """The package's side of a comm's port.

    The comm drops it after closing, which waits for this comm's operations on streams.
    """

    def __init__(self, open_port: Callable[[], None], stream: int, address: int) -> None:
        """Opens the port on the GPU that has the address or the stream, or on the current one."""
        if address:
            context = _cuda.context_on(_cuda.ordinal_of_address(address))
        elif streams_context := _cuda.context_of_stream(stream, 0):
            context = _cuda.context_on(_cuda.ordinal_of_context(streams_context))
        else:
            context = _devices.current_context()
        with _cuda.Scope(context):
            open_port()
        self.context = context
        self.holder = Holder(context)

    def begin(self, stream: object, handle: int) -> "StreamCall | BareStream":
        return stream if type(stream) is BareStream else StreamCall(self, stream, handle)

    def release_passed(self) -> None:
        self.holder.release_passed()


class StreamCall:
    """One call with `stream=`. A default stream is that of the port's GPU, as in the library."""

    __slots__ = ("capture", "handle", "lent", "port", "stream")

    def __init__(self, port: Port, stream: object, handle: int) -> None:
        self.port = port
        self.stream = stream
        self.handle = handle or _cuda.LEGACY_STREAM
        self.capture = _cuda.capture_of(handle, port.context)
        # The memory that is left to its allocator. That knows only of work that is on the stream
        # when the memory is freed, so a batch keeps this call until it has been enqueued.
        self.lent: tuple[object, ...] = ()

    def order_after(self, producer: int) -> None:
        """Makes the operation wait for the work that is on an array's own stream now."""
        producer = producer or _cuda.LEGACY_STREAM
        if producer == self.handle:
            return
        context = self.port.context
        producers_capture = _cuda.capture_of(producer, context)
        if self.capture is not None:
            # A graph cannot wait for work outside it. The stream that launches it orders that.
            if producers_capture == self.capture:
                _cuda.order_after(self.handle, producer, context)
        elif producers_capture is not None:
            if self.handle == _cuda.LEGACY_STREAM:
                raise Error("a graph is being captured, and the default stream cannot join it")
            _cuda.order_after(self.handle, producer, context)  # The stream joins the capture.
            self.capture = producers_capture
        elif producer != _cuda.LEGACY_STREAM or not self._follows_legacy_stream():
            _cuda.order_after(self.handle, producer, context)

    def _follows_legacy_stream(self) -> bool:
        """An event of the legacy stream would make such a stream wait for all others like it."""
        with _cuda.Scope(self.port.context):
            return _cuda.is_blocking(self.handle)

    def hold(self, held: object) -> None:
        """Keeps `held` alive for as long as the operation, which has been enqueued, may run."""
        if self.capture is None:
            self.port.holder.hold_for_stream(held, self.handle)
        else:
            self.port.holder.hold_for_graph(held, self.capture)

    def hold_after_batch(self, held: object, owns_anything: bool) -> None:
        """As hold(), but the stream may have joined or left a capture since the call."""
        before, self.capture = self.capture, _cuda.capture_of(self.handle, self.port.context)
        if self.capture != before:
            self.hold((held, self.lent))
        elif owns_anything:
            self.hold(held)
