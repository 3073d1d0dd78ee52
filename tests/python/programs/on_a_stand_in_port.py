"""Runs one case of calls with `stream=`, on the driver's double and with stand_ins/port.c."""

import ctypes
import math
import os
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import warpline
from warpline import _arrays, _cuda, _streams

sys.path.append(str(Path(__file__).parents[1]))
from cuda_double import OTHER, SIDE, CudaArray, Driver, eventually

WPL_ERR_TIMEOUT = -3
port_failure = ctypes.c_int.in_dll(ctypes.CDLL(None), "port_failure")
port_log = (ctypes.c_char * (1 << 16)).in_dll(ctypes.CDLL(None), "port_log")


def take_log():
    """Returns what has been enqueued since the last call, less the members that are not set."""
    lines, port_log.value = port_log.value.decode().splitlines(), b""
    return [
        " ".join(word for word in line.split() if not word.endswith(("=0", "signal=-1")))
        for line in lines
    ]


def calls_on(comm):
    """Returns a call of each kind that takes a buffer and a stream."""
    window = warpline.Window(comm, bytearray(64))
    return [
        lambda array: comm.send(array, 0, stream=SIDE),
        lambda array: comm.recv(array, 0, stream=SIDE),
        lambda array: comm.allreduce(array, stream=SIDE),
        lambda array: comm.wait_word(array, 1, stream=SIDE),
        lambda array: window.put(array, 0, stream=SIDE),
        lambda array: window.get(array, 0, stream=SIDE),
    ]


def new_array():
    array = CudaArray(np.zeros(4), stream=OTHER)
    return array, weakref.ref(array)


def enqueue_a_send(comm, stream=SIDE):
    array, alive = new_array()
    comm.send(array, 0, stream=stream)
    return alive


def each_call_orders_and_holds(comm):
    for call in calls_on(comm):
        driver.busy_queries, driver.waits = math.inf, []
        array, alive = new_array()
        call(array)
        del array
        comm.check_port()
        assert alive() is not None and driver.waits == [(SIDE, OTHER)]
        driver.busy_queries = 0
        assert eventually(lambda alive=alive: alive() is None)

    driver.busy_queries, driver.waits = 0, []
    ends = [warpline.End.send(new_array()[0], 0), warpline.End.recv(new_array()[0], 0)]
    for channel in warpline.Channel.create(comm, ends):
        channel.fire(stream=SIDE)
    assert driver.waits == [(SIDE, OTHER)] * 2


def a_failure_sticks(comm):
    port_failure.value = WPL_ERR_TIMEOUT
    for call in calls_on(comm):
        array, alive = new_array()
        with pytest.raises(warpline.TimeoutError, match=r"until check_port\(\)"):
            call(array)
        del array
        assert eventually(lambda alive=alive: alive() is None, seconds=0.1)
    with pytest.raises(warpline.TimeoutError):
        comm.synchronize_port()
    enqueue_a_send(comm)
    comm.close()


def each_call_bounds_its_sms(comm):
    driver.busy_queries = 0
    window, array = warpline.Window(comm, bytearray(64)), new_array()[0]
    (channel,) = warpline.Channel.create(comm, [warpline.End.send(array, 0).unpaired()])
    calls = [
        lambda **how: comm.send(array, 0, **how),
        lambda **how: comm.recv(array, 0, **how),
        lambda **how: window.put(array, 0, **how),
        lambda **how: window.get(array, 0, **how),
        channel.fire,
    ]
    for call in [*calls, lambda **how: comm.allgather(array, **how)]:
        call(max_sms=3, stream=SIDE)
        assert take_log()[0].endswith(" sms=3")
    for call in calls:
        with pytest.raises(warpline.Error, match="`max_sms` is only for a call with `stream`"):
            call(max_sms=3)


def a_firing_takes_a_selection(comm):
    driver.busy_queries = 0
    more, alive = new_array()
    end = warpline.End.send(new_array()[0], 0).selecting(5, [more, CudaArray(np.zeros(9))])
    (channel,) = warpline.Channel.create(comm, [end.unpaired()])
    del end, more
    assert take_log() == ["end slices=5 bytes=32 bytes=72"] and alive() is not None

    arrays = {"selection": np.zeros(49, np.int64), "completion": np.zeros(4, np.uint64)}
    for fire in (
        lambda **given: channel.fire(**given, stream=SIDE),
        lambda **given: warpline.Group(comm).fire(channel, **given).enqueue(SIDE),
    ):
        driver.busy_queries, driver.waits = 0, []
        fire(**{name: CudaArray(array, stream=OTHER) for name, array in arrays.items()})
        assert driver.waits.count((SIDE, OTHER)) == 4
        for name, array in arrays.items():
            seen = ctypes.c_void_p.in_dll(ctypes.CDLL(None), f"last_{name}")
            assert seen.value == array.ctypes.data
            seen.value = None
            for bad in (array[1:], array.view(np.float64)):
                with pytest.raises(warpline.Error, match=f"`{name}`.*least {array.size} int64"):
                    fire(**{name: bad})
    with pytest.raises(warpline.Error, match="`selection` is only for a call with `stream`"):
        channel.fire(selection=arrays["selection"])


def a_group_lists_its_operations(comm):
    driver.busy_queries = 0
    window, array = warpline.Window(comm, bytearray(64)), new_array()[0]
    (channel,) = warpline.Channel.create(comm, [warpline.End.recv(array, 0).unpaired()])
    group = warpline.Group(comm).send(array, 1, 7, max_sms=2).recv(array, 2, warpline.ANY_TAG)
    group.put(window, array, 3, 8, signal=warpline.Signal(16)).get(window, array, 4)
    group.signal(window, 5, warpline.Signal(24)).wait_word(array, 9, source=6).fire(channel)
    driver.waits = []
    group.enqueue(SIDE)
    group.start(SIDE)
    group.wait(SIDE)
    assert driver.waits == [(SIDE, OTHER)] * 12
    assert take_log() == [
        "group of 7",
        "send peer=1 tag=7 bytes=32 sms=2",
        "recv peer=2 tag=-1 bytes=32",
        "put peer=3 bytes=32 offset=8 signal=16",
        "get peer=4 bytes=32",
        "signal peer=5 signal=24",
        "wait peer=6 value=9",
        "fire",
        "phases 3",
        "phases 1",
        "phases 2",
    ]
    with pytest.raises(warpline.Error, match="no more operations"):
        group.send(array, 0)
    with pytest.raises(warpline.Error, match="cannot join a batch"), warpline.batch():
        group.enqueue(SIDE)
    group.close()
    with pytest.raises(warpline.Error, match="the group is closed"):
        group.enqueue(SIDE)
    unprepared = warpline.Group(comm).fire(channel)
    channel.close()
    with pytest.raises(warpline.Error, match="the channel is closed"):
        unprepared.prepare()
    assert take_log() == ["destroy"]


def a_group_keeps_its_buffers(comm):
    def run_and_drop(*steps):
        driver.busy_queries = 0
        array, alive = new_array()
        group = warpline.Group(comm).send(array, 0)
        driver.busy_queries = math.inf
        for step in steps:
            step(group, SIDE)
        del array, group
        comm.check_port()
        assert alive() is not None and "destroy" not in take_log()
        driver.busy_queries = 0
        return alive

    for steps in ([warpline.Group.enqueue], [warpline.Group.start, warpline.Group.wait]):
        alive = run_and_drop(*steps)
        assert eventually(lambda alive=alive: alive() is None) and take_log() == ["destroy"]
    never_waited_for = run_and_drop(warpline.Group.start)
    assert eventually(lambda: not driver.events)
    comm.check_port()
    assert never_waited_for() is not None
    comm.close()
    assert eventually(lambda: never_waited_for() is None)


def a_batch_is_enqueued_at_its_end(comm):
    with warpline.init() as second:
        with warpline.batch():
            alive = enqueue_a_send(comm)
            with warpline.batch():
                second.allreduce(np.ones(2), factor=1.5, max_sms=4, stream=OTHER)
                lists = {"input_counts": [2], "output_counts": [2]}
                comm.alltoallv(np.ones(2, np.int16), **lists, stream=SIDE)
            thread = threading.Thread(target=lambda: comm.recv(np.ones(1), 0, stream=SIDE))
            thread.start()
            thread.join()
            assert take_log() == ["recv bytes=8"] and alive() is not None
        assert take_log() == [
            "batch of 3",
            "first 0x50: send bytes=32",
            "other 0x51: collective kind=4 sms=4 factor=1.5",
            "first 0x50: collective kind=10 type=int16 count=2",
        ]
    comm.check_port()
    assert alive() is not None
    driver.busy_queries = 0
    assert eventually(lambda: alive() is None)
    with warpline.batch():
        pass
    enqueue_a_send(comm)
    assert take_log() == ["send bytes=32"]


def a_batch_follows_its_stream_into_a_capture(comm):
    driver.captures[OTHER], driver.busy_queries = 1, 0
    early = np.zeros(4)
    alive = weakref.ref(early)
    with warpline.batch():
        comm.send(early, 0, stream=SIDE)
        enqueue_a_send(comm)
    del early
    driver.captures.clear()
    comm.check_port()
    assert alive() is not None
    driver.destroy_graph(1)
    assert eventually(lambda: alive() is None)


def a_spoiled_batch_only_forfeits(comm):
    def raise_inside():
        with pytest.raises(KeyError), warpline.batch():
            raise KeyError

    def refuse_a_collective():
        with pytest.raises(warpline.Error, match="`op`"):
            comm.allreduce(np.ones(2), op="mean", stream=SIDE)

    def close_a_window():
        with warpline.Window(comm, bytearray(8)) as window:
            window.put(np.ones(1), 0, stream=SIDE)

    for spoil, error, text, collectives in [
        (lambda: {}["key"], KeyError, "key", 1),
        (raise_inside, warpline.Error, "nothing of the batch", 1),
        (refuse_a_collective, warpline.Error, "nothing of the batch", 2),
        (close_a_window, warpline.Error, "the window is closed", 1),
    ]:
        with pytest.raises(error, match=text), warpline.batch():
            alive = enqueue_a_send(comm)
            comm.barrier(stream=SIDE)
            spoil()
            assert take_log() == []
        assert take_log() == ["forfeit"] * collectives and alive() is None

    port_failure.value = WPL_ERR_TIMEOUT
    with pytest.raises(warpline.TimeoutError, match=r"until check_port\(\)"), warpline.batch():
        comm.barrier(stream=SIDE)
    assert take_log() == ["batch of 1", "first 0x50: collective kind=1"]
    with pytest.raises(warpline.TimeoutError):
        comm.check_port()


def a_failed_batch_keeps_its_buffers(comm):
    with pytest.raises(warpline.TimeoutError), warpline.batch():
        alive = enqueue_a_send(comm)
        port_failure.value = WPL_ERR_TIMEOUT
    with pytest.raises(warpline.TimeoutError):
        comm.check_port()
    assert alive() is not None
    driver.busy_queries = 0
    assert eventually(lambda: alive() is None)


def closing_raises_a_failure(comm):
    with pytest.raises(warpline.TimeoutError), comm:
        port_failure.value = WPL_ERR_TIMEOUT
    # A failure that has ended the block has been heard, so the exit status stays 0.
    with pytest.raises(warpline.TimeoutError), warpline.init() as second:
        port_failure.value = WPL_ERR_TIMEOUT
        enqueue_a_send(second)


def enqueue_and_capture(comm):
    driver.captures[OTHER] = 1
    captured = enqueue_a_send(comm, OTHER)
    driver.captures.clear()
    return captured, enqueue_a_send(comm)


def a_bare_stream_neither_orders_nor_holds(comm):
    array, stream = np.zeros(4), _streams.BareStream(SIDE)
    memory = _arrays.Memory(array.ctypes.data, 32, 8, "float64", False, True, None)
    comm.allreduce(memory, factor=1.5, stream=stream)
    with warpline.batch():
        comm.send(memory, 0, stream=stream)
        comm.allreduce(memory, factor=1.5, stream=stream)
    assert take_log() == [
        "collective kind=4 factor=1.5",
        "batch of 2",
        "first 0x50: send bytes=32",
        "first 0x50: collective kind=4 factor=1.5",
    ]
    assert not driver.events and not driver.waits


def closing_lets_go(comm):
    captured, enqueued = enqueue_and_capture(comm)
    comm.close()
    assert captured() is not None  # A replay may still be running.
    driver.destroy_graph(1)
    assert eventually(lambda: captured() is None and enqueued() is None and not driver.events)


def exit_with_buffers(comm):
    enqueue_and_capture(comm)


def exit_after_a_reset(comm):
    enqueue_and_capture(comm)
    driver.context_id = None


driver = Driver()
driver.busy_queries = math.inf
_cuda._driver = lambda: driver
first = warpline.init()
globals()[sys.argv[1]](first)
assert driver.faults == []
os.write(1, b"done\n")
