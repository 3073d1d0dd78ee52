"""Keeps buffers alive while a stream or a graph may use them, and lets go of them afterwards."""

import atexit
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

from warpline import _cuda
from warpline._core import _NOTE_DESTROYED_GRAPH, _await_destroyed_graphs, _wake_reaper
from warpline._errors import Error

# Each of the reaper's rounds takes the GIL from the program, so it does not look more often.
_POLL_SECONDS = 5e-3
_EXIT_SECONDS = 1.0


class _Line(NamedTuple):
    """A stream, and the context that its events are in. They pass in the order of their making."""

    stream: int
    context: int
    context_id: int | None

    def is_alive(self) -> bool:
        """A reset of the GPU destroys the events, and using their handles might then crash."""
        return _cuda.id_of_context(self.context) == self.context_id


class Holder:
    """Keeps the buffers of one comm's operations on streams and in graphs.

    Dropping it lets go of those on streams. A replay may outlast the comm, so the reaper keeps the
    holder for as long as a graph has any.
    """

    def __init__(self, context: int) -> None:
        self._context = context
        self._by_capture: dict[int, list[object]] = {}
        self._by_line: dict[_Line, deque[tuple[int, object]]] = {}
        self._lock = threading.RLock()
        _reaper.holders[id(self)] = self

    def hold_for_stream(self, held: object, stream: int) -> None:
        context = _cuda.context_of_stream(stream, self._context)
        line = _Line(stream, context, _cuda.id_of_context(context))
        with _cuda.Scope(context):
            event = _cuda.record_event(stream)
        with self._lock:
            self._by_line.setdefault(line, deque()).append((event, held))
        _reaper.poll()

    def hold_for_graph(self, held: object, capture: _cuda.Capture) -> None:
        graphs_buffers = self._by_capture.setdefault(capture.id, [])
        graphs_buffers.append(held)
        if len(graphs_buffers) == 1:
            _reaper.start()
            with _cuda.Scope(self._context):
                _cuda.call_when_destroyed(capture, _NOTE_DESTROYED_GRAPH)
            _reaper.needed_by_graphs[id(self), capture.id] = self

    def is_waiting(self) -> bool:
        return bool(self._by_line)

    def release_passed(self) -> None:
        passed: list[object] = []
        with self._lock:
            for line, waiting in list(self._by_line.items()):
                if line.is_alive():
                    with _cuda.Scope(line.context):
                        while waiting and not _cuda.may_be_pending(waiting[0][0]):
                            passed.append(waiting[0])
                            _cuda.destroy_event(waiting.popleft()[0])
                    if waiting:
                        continue
                passed.append(self._by_line.pop(line, None))
        self._drop(passed)

    def release_graph(self, capture_id: int) -> None:
        _reaper.needed_by_graphs.pop((id(self), capture_id), None)
        self._drop(self._by_capture.pop(capture_id, []))

    def _drop(self, buffers: list[object]) -> None:
        """Freeing a buffer may call CUDA, which must break no capture and take no other GPU."""
        if buffers:
            is_alive = _cuda.id_of_context(self._context) is not None
            with _cuda.Scope(self._context) if is_alive else nullcontext():
                buffers.clear()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        for line, waiting in self._by_line.items():
            if not is_finalizing() and line.is_alive():
                for event, _ in waiting:
                    _cuda.destroy_event(event)


class _Reaper:
    """The thread that releases buffers. It polls while streams have some, and otherwise sleeps."""

    def __init__(self) -> None:
        self.holders: weakref.WeakValueDictionary[int, Holder] = weakref.WeakValueDictionary()
        self.needed_by_graphs: dict[tuple[int, int], Holder] = {}
        self._thread = threading.Thread(target=self._run, name="warpline reaper", daemon=True)
        self._is_polling = False
        self._is_stopping = False
        self._unstarted = threading.Lock()  # The first to take this starts the thread.

    def start(self) -> None:
        if self._unstarted.acquire(blocking=False):
            with suppress(RuntimeError):  # Python is exiting, and will close the comms.
                self._thread.start()

    def poll(self) -> None:
        if not self._is_polling:
            self._is_polling = True
            self.start()
            _wake_reaper()

    def stop(self) -> None:
        """A thread that is freeing a tensor when Python exits would abort the process."""
        self._is_stopping = True
        if self._thread.is_alive():
            _wake_reaper()
            self._thread.join(_EXIT_SECONDS)

    def _run(self) -> None:
        while not self._is_stopping:
            self._reap(_await_destroyed_graphs(_POLL_SECONDS if self._is_polling else None))

    def _reap(self, destroyed_captures: list[int]) -> None:
        # The flag is cleared before looking, so a buffer that comes after the look wakes it.
        self._is_polling = False
        holders = [holder for ref in self.holders.valuerefs() if (holder := ref()) is not None]
        if any(holder.is_waiting() for holder in holders):
            self._is_polling = True
        for holder in holders:
            with suppress(Error):  # The GPU has just been reset, which the next round will find.
                for capture_id in destroyed_captures:
                    holder.release_graph(capture_id)
                holder.release_passed()


_reaper = _Reaper()
atexit.register(_reaper.stop)
