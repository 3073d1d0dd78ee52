"""Several threads on one comm, and Ctrl-C."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import warpline
from ranks import LONG, on_each

ENDS = [warpline.End.send(b"x", 1)]
RESUMABLE = {
    "recv": lambda comm: comm.recv(bytearray(1), 1),
    "send": lambda comm: comm.send(bytes(LONG), 1),
    "probe": lambda comm: comm.probe(1),
    "wait": lambda comm: comm.irecv(bytearray(1), 1).wait(),
    "barrier": lambda comm: comm.barrier(),
    "wait_word": lambda comm: comm.wait_word(np.zeros(1), 1),
}
ABORTING = {
    "split": lambda comm: comm.split(0),
    "window": lambda comm: warpline.Window(comm, None),
    "channel": lambda comm: warpline.Channel.create(comm, ENDS),
}
WAITS = RESUMABLE | ABORTING


@contextmanager
def signalled_soon(handler=signal.default_int_handler):
    """The handler runs once, during one of the waits above."""

    def handle_in_a_wait(number, frame):
        # A handler also runs as a function is entered, before it has made any call.
        if frame.f_code in (wait.__code__ for wait in WAITS.values()) and frame.f_lasti > 2:
            signal.setitimer(signal.ITIMER_REAL, 0)
            handler(number, frame)

    before = signal.signal(signal.SIGALRM, handle_in_a_wait)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupt(wait):
    with pytest.raises(KeyboardInterrupt), signalled_soon():
        wait()
        pytest.fail("the wait ended by itself")


@pytest.mark.parametrize("wait", RESUMABLE.values(), ids=RESUMABLE)
def test_ctrl_c_leaves_the_comm_usable(pair, wait):
    interrupt(lambda: wait(pair[0]))
    pair[1].send(b"ok", 0, 9)
    assert pair[0].recv(bytearray(2), 1, 9).nbytes == 2


@pytest.mark.parametrize("wait", ABORTING.values(), ids=ABORTING)
def test_ctrl_c_aborts_a_comm_that_is_making_something(pair, wait):
    interrupt(lambda: wait(pair[0]))
    with pytest.raises(warpline.PeerLostError, match="interrupted"):
        pair[1].recv(bytearray(1), 0)


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_signal_handler_may_close_the_comm_that_is_waited_on(pair, wait):
    with pytest.raises(warpline.Error, match="closed"), signalled_soon(lambda *_: pair[0].close()):
        wait(pair[0])


@pytest.mark.parametrize("name", ["recv", "wait", "split"])
def test_another_thread_may_close_it(pair, name):
    closer = threading.Timer(0.02, pair[0].close)
    closer.start()
    with pytest.raises(warpline.Error, match="closed"):
        WAITS[name](pair[0])
    closer.join()


def test_threads_exchange_messages_on_the_same_comms(pair):
    def body(index):
        comm, tag, value = pair[index % 2], index // 2, np.zeros(1, np.int64)
        for _ in range(100):
            comm.send(value + 1, 1 - comm.rank, tag)
            comm.recv(value, 1 - comm.rank, tag)
        return int(value[0])

    assert on_each(range(6), body) == [100] * 6


def test_several_threads_wait_for_one_request_and_another_cancels_it(alone):
    request = alone.irecv(bytearray(1), 0)
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(request.wait) for _ in range(2)]
        assert request.cancel()
    assert all("cancel" in str(wait.exception()) for wait in waits)
