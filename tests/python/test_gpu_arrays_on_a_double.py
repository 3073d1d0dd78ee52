"""What the package asks of the CUDA driver. The arrays here are really in host memory."""

import weakref

import numpy as np
import pytest

import warpline
from warpline import _cuda

INVALID_CONTEXT = 201
NOT_READY = 600


class Driver:
    """No context is current, and streams are busy for `busy_queries` queries of events."""

    def __init__(self):
        self.busy_queries = 3
        self.on_idle = lambda: None
        self.events = {}
        self.recorded = []
        self.contexts = 0
        self.capturing = 0

    def cuStreamQuery(self, stream):
        return NOT_READY

    def cuEventCreate(self, event, flags):
        assert self.contexts
        event._obj.value = len(self.recorded) + 1
        return 0

    def cuEventRecord(self, event, stream):
        self.events[event.value] = stream.value
        self.recorded.append(stream.value)
        return 0

    def cuEventQuery(self, event):
        assert event.value in self.events
        if self.busy_queries:
            self.busy_queries -= 1
            return NOT_READY
        self.on_idle()
        return 0

    def cuEventDestroy_v2(self, event):
        del self.events[event.value]
        return 0

    def cuStreamIsCapturing(self, stream, status):
        status._obj.value = self.capturing
        return 0

    def cuStreamGetCtx(self, stream, context):
        if not stream.value:
            return INVALID_CONTEXT
        context._obj.value = 0x70
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.contexts += 1
        return 0

    def cuCtxPopCurrent_v2(self, context):
        self.contexts -= 1
        return 0

    def cuPointerGetAttribute(self, value, attribute, address):
        return 0


@pytest.fixture
def driver(monkeypatch):
    double = Driver()
    monkeypatch.setattr(_cuda, "_driver", lambda: double)
    monkeypatch.setattr(_cuda, "_primary_context", lambda ordinal: None)
    yield double
    assert (double.events, double.contexts) == ({}, 0)


class CudaArray:
    def __init__(self, values, **entries):
        self.values = values
        self.__cuda_array_interface__ = values.__array_interface__ | entries


class DlpackArray:
    def __init__(self, values):
        self.values = values

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream == 1
        return self.values.__dlpack__()


@pytest.mark.parametrize(
    ("wrap", "stream"),
    [(lambda values: CudaArray(values, stream=0x50), 0x50), (CudaArray, 1), (DlpackArray, 1)],
)
def test_an_array_is_read_after_its_producer_has_finished(alone, driver, wrap, stream):
    values, out = np.zeros(4), np.zeros(4)
    driver.on_idle = lambda: values.fill(5)
    alone.send(wrap(values), 0)
    alone.recv(out, 0)
    assert out.tolist() == [5] * 4
    assert driver.recorded == [stream]


def test_a_call_without_a_stream_is_refused_during_a_capture(alone, driver):
    driver.capturing = 1
    with pytest.raises(warpline.Error, match="being captured"):
        alone.send(CudaArray(np.zeros(4), stream=0x50), 0)
    assert driver.recorded == []


def test_an_array_that_names_no_stream_is_not_waited_for(alone, driver):
    out = np.zeros(3, np.float32)
    alone.allreduce(CudaArray(np.ones(3, np.float32), stream=None), CudaArray(out, stream=None))
    assert (out.tolist(), driver.recorded) == ([1] * 3, [])


@pytest.mark.parametrize(
    ("entries", "text"),
    [
        ({"strides": (16,)}, "not contiguous"),
        ({"data": (4096, True), "stream": None}, "read-only"),
        ({"mask": 1}, "mask"),
        ({"typestr": None}, "does not show its memory"),
    ],
)
def test_an_unusable_interface_is_refused(alone, driver, entries, text):
    with pytest.raises(warpline.Error, match=text):
        alone.irecv(CudaArray(np.zeros(4), **entries), 0)


@pytest.mark.parametrize(
    ("stream", "capturing", "stays"), [(0x50, 0, False), (0x50, 1, True), (0, 0, True)]
)
def test_a_buffer_is_held_until_its_stream_is_known_to_have_passed(
    driver, stream, capturing, stays
):
    holder, values = _cuda.Holder(), np.zeros(1)
    alive = weakref.ref(values)
    driver.capturing = capturing
    holder.hold(values, stream)
    del values
    assert alive() is not None
    driver.busy_queries = 0
    holder.release_passed()
    assert (alive() is not None) == stays


@pytest.mark.parametrize(
    "members", [{"cuda_stream": 9}, {"ptr": 9}, {"__cuda_stream__": lambda self: (0, 9)}]
)
def test_each_kind_of_stream_gives_its_handle(members):
    assert _cuda.handle_of(type("Stream", (), members)()) == 9
