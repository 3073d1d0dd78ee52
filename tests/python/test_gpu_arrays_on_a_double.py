"""What the package asks of the CUDA driver. The arrays here are really in host memory."""

import gc
import math
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import warpline
from cuda_double import (
    BLOCKING,
    CONTEXTS,
    LEGACY,
    ON_GPU_1,
    OTHER,
    SIDE,
    SUBSTITUTE,
    CudaArray,
    DlpackArray,
    Driver,
    eventually,
)
from ranks import PROGRAMS, ROOT, run
from warpline import _arrays, _cuda, _holding, _streams, _torch_allocator


@pytest.fixture
def driver(monkeypatch):
    double = Driver()
    monkeypatch.setattr(_cuda, "_driver", lambda: double)
    _cuda.primary_context.cache_clear()
    yield double
    _cuda.primary_context.cache_clear()
    assert eventually(lambda: not double.events)
    assert (double.faults, double.thread.contexts, double.thread.mode) == ([], [], 0)


@pytest.fixture
def port(driver):
    made = _streams.Port(lambda: None, SIDE, 0)
    yield made
    del made.holder
    _holding._reaper.needed_by_graphs.clear()


def call_on(port, stream):
    return port.begin(stream, _streams.handle_of(stream))


def hold_an_array(port, stream):
    """Returns a weak reference to an array that only an operation on the stream has."""
    values = np.zeros(1)
    call_on(port, stream).hold(values)
    return weakref.ref(values)


@pytest.mark.parametrize(
    ("wrap", "stream"),
    [(lambda values: CudaArray(values, stream=SIDE), SIDE), (CudaArray, 1), (DlpackArray, 1)],
)
def test_an_array_is_read_after_its_producer_has_finished(alone, driver, wrap, stream):
    values, out = np.zeros(4), np.zeros(4)
    driver.on_idle = lambda: values.fill(5)
    alone.send(wrap(values), 0)
    alone.recv(out, 0)
    assert out.tolist() == [5] * 4
    assert driver.recorded == [stream]


def test_a_call_without_a_stream_is_refused_during_a_capture(alone, driver):
    driver.captures[SIDE] = 1
    with pytest.raises(warpline.Error, match="being captured"):
        alone.send(CudaArray(np.zeros(4), stream=SIDE), 0)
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


@pytest.mark.parametrize("wrap", [CudaArray, DlpackArray])
def test_a_send_keeps_off_the_legacy_stream_while_a_blocking_one_is_captured(alone, driver, wrap):
    driver.captures[BLOCKING] = 1
    array = wrap(np.zeros(4))
    alone.send(array, 0)
    assert driver.recorded == getattr(array, "streams", [SUBSTITUTE]) == [SUBSTITUTE]


@pytest.mark.parametrize(
    ("stream", "producer", "captures", "awaited"),
    [
        (SIDE, OTHER, {}, OTHER),
        (SIDE, ON_GPU_1, {}, ON_GPU_1),
        (SIDE, LEGACY, {}, LEGACY),
        (0, OTHER, {}, OTHER),
        (SIDE, SIDE, {}, None),
        (SIDE, None, {}, None),
        (0, LEGACY, {}, None),
        (BLOCKING, LEGACY, {}, None),
        (SIDE, LEGACY, {BLOCKING: 1}, SUBSTITUTE),
        (SIDE, OTHER, {SIDE: 1, OTHER: 1}, OTHER),
        (SIDE, OTHER, {OTHER: 1}, OTHER),
        (SIDE, OTHER, {SIDE: 1}, None),
        (SIDE, LEGACY, {SIDE: 1}, None),
        (SIDE, OTHER, {SIDE: 1, OTHER: 2}, None),
    ],
)
def test_a_stream_waits_for_the_arrays_own(driver, port, stream, producer, captures, awaited):
    driver.captures.update(captures)
    call = call_on(port, stream)
    _arrays.describe(CudaArray(np.zeros(4), stream=producer), "buf", call)
    assert driver.waits == ([(stream or LEGACY, awaited)] if awaited else [])
    assert (call.capture and call.capture.id) == driver.captures.get(stream)


@pytest.mark.parametrize("captured", [OTHER, BLOCKING])
def test_the_default_stream_is_refused_where_it_would_break_a_capture(driver, port, captured):
    driver.captures[captured] = 1
    with pytest.raises(warpline.Error, match="default stream"):
        _arrays.describe(CudaArray(np.zeros(4), stream=OTHER), "buf", call_on(port, 0))
    assert driver.waits == []


def test_dlpack_orders_a_stream_unless_it_is_captured(driver, port):
    array = DlpackArray(np.zeros(4))
    driver.captures[OTHER] = 1
    for stream in (SIDE, 0, OTHER):
        _arrays.describe(array, "buf", call_on(port, stream))
    assert array.streams == [SIDE, LEGACY, -1]


@pytest.mark.parametrize("stream", [SIDE, 0])
def test_a_buffer_goes_with_no_call_once_its_stream_has_passed_it(driver, port, stream):
    driver.busy_queries = math.inf
    alive = hold_an_array(port, stream)
    assert eventually(lambda: driver.queries > 2) and alive() is not None
    driver.busy_queries = 0
    assert eventually(lambda: alive() is None)


def test_the_reaper_sleeps_while_only_a_graph_has_buffers(driver, port, monkeypatch):
    driver.captures[SIDE] = 1
    hold_an_array(port, SIDE)
    alive = hold_an_array(port, OTHER)
    assert eventually(lambda: alive() is None)
    time.sleep(0.2)
    rounds = []
    monkeypatch.setattr(type(port.holder), "release_passed", lambda holder: rounds.append(1))
    time.sleep(0.1)
    assert rounds == []


def test_a_default_streams_event_is_on_the_ports_gpu(driver):
    port = _streams.Port(lambda: None, ON_GPU_1, 0)
    driver.busy_queries = math.inf
    with _cuda.Scope(CONTEXTS[0]):
        hold_an_array(port, 0)
    assert list(driver.events.values()) == [(LEGACY, CONTEXTS[1])]
    assert driver.retained == {1}


def test_a_graph_keeps_its_buffers_until_it_is_destroyed(driver, port):
    driver.captures.update({SIDE: 7, OTHER: 8})
    first, second, others = (hold_an_array(port, stream) for stream in (SIDE, SIDE, OTHER))
    port.release_passed()
    assert first() is not None and len(driver.user_objects[7]) == 1
    driver.destroy_graph(7)
    assert eventually(lambda: first() is None and second() is None)
    assert others() is not None


def test_a_graph_keeps_its_buffers_after_its_comm_has_closed(driver):
    port = _streams.Port(lambda: None, SIDE, 0)
    driver.captures[SIDE] = 7
    alive = hold_an_array(port, SIDE)
    holder = weakref.ref(port.holder)
    del port
    gc.collect()
    assert alive() is not None
    driver.destroy_graph(7)
    assert eventually(lambda: alive() is None and holder() is None)


def test_no_event_is_touched_after_a_reset(driver, port):
    driver.busy_queries = math.inf
    alive = hold_an_array(port, SIDE)
    with port.holder._lock:
        driver.reset()
    assert eventually(lambda: alive() is None)


def libraries(torch=None, is_torch_started=False, cupy=None, jax=None, jax_default=None):
    """Returns stand-ins for the libraries that are given a current GPU."""
    found = dict.fromkeys(["torch", "cupy", "jax"])
    if torch is not None:
        cuda = SimpleNamespace(
            is_initialized=lambda: is_torch_started,
            is_available=lambda: True,
            current_device=lambda: torch,
        )
        found["torch"] = SimpleNamespace(cuda=cuda)
    if cupy is not None:
        runtime = SimpleNamespace(getDevice=lambda: cupy)
        found["cupy"] = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    if jax is not None:
        gpus = {each: SimpleNamespace(platform="gpu", local_hardware_id=each) for each in (0, 1)}
        config = SimpleNamespace(jax_default_device=gpus.get(jax_default))
        found["jax"] = SimpleNamespace(config=config, local_devices=lambda backend: [gpus[jax]])
    return found


@pytest.mark.parametrize(
    ("modules", "threads_gpu"),
    [
        (libraries(torch=1), None),
        (libraries(cupy=1), None),
        (libraries(jax=1), None),
        (libraries(), 1),
        (libraries(torch=0, jax=0), 1),
        (libraries(torch=1, is_torch_started=True), 0),
        (libraries(jax=0, jax_default=1), 0),
    ],
)
def test_the_port_opens_on_the_librarys_current_gpu(driver, monkeypatch, modules, threads_gpu):
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    driver.thread.contexts += [] if threads_gpu is None else [CONTEXTS[threads_gpu]]
    opened = []
    _streams.Port(lambda: opened.append(_cuda.current_context()), 0, 0)
    assert opened == [CONTEXTS[1]] and 0 not in driver.retained
    assert len(driver.thread.contexts) == (threads_gpu is not None)
    driver.thread.contexts.clear()


def test_with_no_current_gpu_the_error_says_how_to_choose_one(alone, driver, monkeypatch):
    for name, module in libraries().items():
        monkeypatch.setitem(sys.modules, name, module)
    for call in (alone.open_port, lambda: warpline.Region.allocate(8, gpu=True)):
        with pytest.raises(warpline.Error, match=r"no GPU.*torch\.cuda\.set_device"):
            call()


class TorchStream:
    def __init__(self, handle, is_external=False):
        self.cuda_stream, self.device_index = handle, 0
        self.stream_id = handle if is_external or not handle else 3


class Torch:
    """Its current stream is OTHER, and its default pool has the addresses below 4096."""

    def __init__(self, backend="native", is_allocators=True):
        segments = [
            {"address": 0, "total_size": 4096, "segment_pool_id": (0, 0)},
            {"address": 4096, "total_size": 4096, "segment_pool_id": (1, 0)},
        ]
        counts = {"num_device_alloc": 2, "num_device_free": 0}
        self._C = SimpleNamespace(_has_Standard_Deleter=lambda storage: is_allocators)
        self.cuda = SimpleNamespace(
            Stream=TorchStream,
            current_stream=lambda ordinal: TorchStream(OTHER),
            get_allocator_backend=lambda: backend,
            memory_stats_as_nested_dict=lambda ordinal: counts,
            memory_snapshot=lambda: segments,
        )


@pytest.mark.parametrize(
    ("torch", "stream", "captured_address", "is_allocators_job"),
    [
        (Torch(), TorchStream(SIDE), None, True),
        (Torch(), TorchStream(0), None, True),
        (Torch(), OTHER, None, True),
        (Torch(), SIDE, None, False),
        (Torch(), TorchStream(SIDE, is_external=True), None, False),
        (Torch(backend="pluggable"), TorchStream(SIDE), None, False),
        (Torch(is_allocators=False), TorchStream(SIDE), None, False),
        (Torch(), TorchStream(SIDE), 4096, True),
        (Torch(), TorchStream(SIDE), 512, False),
    ],
)
def test_a_tensor_is_left_to_the_allocator_only_where_that_is_safe(
    driver, port, torch, stream, captured_address, is_allocators_job
):
    recorded = []
    tensor = SimpleNamespace(get_device=lambda: 0, record_stream=recorded.append)
    storage = SimpleNamespace(_cdata=0, data_ptr=lambda: captured_address)
    if captured_address:
        driver.captures[SIDE] = 1
    call = call_on(port, stream)
    assert _torch_allocator.take_over(torch, tensor, storage, call) == is_allocators_job
    expected = [_streams.handle_of(stream)] if is_allocators_job or captured_address else []
    assert [each.cuda_stream for each in recorded] == expected


@pytest.fixture(scope="module")
def stand_in_port(tmp_path_factory):
    built = tmp_path_factory.mktemp("port") / "port.so"
    source = PROGRAMS.parent / "stand_ins/port.c"
    run("cc", "-shared", "-fPIC", "-I", ROOT / "include", source, "-ldl", "-o", built)
    return built


@pytest.mark.parametrize(
    "case",
    [
        "each_call_orders_and_holds",
        "a_failure_sticks",
        "each_call_bounds_its_sms",
        "a_firing_takes_a_selection",
        "a_group_lists_its_operations",
        "a_group_keeps_its_buffers",
        "a_batch_is_enqueued_at_its_end",
        "a_batch_follows_its_stream_into_a_capture",
        "a_spoiled_batch_only_forfeits",
        "a_failed_batch_keeps_its_buffers",
        "a_bare_stream_neither_orders_nor_holds",
        "closing_raises_a_failure",
        "closing_lets_go",
        "exit_with_buffers",
        "exit_after_a_reset",
    ],
)
def test_on_a_stand_in_for_the_port(stand_in_port, case):
    program = PROGRAMS / "on_a_stand_in_port.py"
    assert run(sys.executable, program, case, LD_PRELOAD=str(stand_in_port)) == "done\n"


@pytest.mark.parametrize(
    "members", [{"cuda_stream": 9}, {"ptr": 9}, {"__cuda_stream__": lambda self: (0, 9)}]
)
def test_each_kind_of_stream_gives_its_handle(members):
    assert _streams.handle_of(type("Stream", (), members)()) == 9
