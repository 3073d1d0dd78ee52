import builtins
import gc
import weakref

import numpy as np
import pytest

import warpline
from ranks import LONG, pattern, together


@pytest.mark.parametrize("nbytes", [0, 8, 49, 40_000, LONG + 1])
def test_a_message_arrives_with_its_status(transport, pair, nbytes):
    def body(comm):
        if comm.rank == 1:
            return comm.send(pattern(nbytes), dest=0, tag=7)
        out = bytearray(nbytes + 3)
        status = comm.recv(out, source=warpline.ANY_SOURCE, tag=warpline.ANY_TAG)
        assert (status.nbytes, status.source, status.tag) == (nbytes, 1, 7)
        assert status.path.startswith(transport)
        assert out == pattern(nbytes) + bytes(3)

    together(pair, body)


def test_tags_choose_the_message_and_have_64_bits(alone):
    alone.send(b"a", 0, 2**64 - 2)
    alone.send(b"b", np.int64(0))
    out = bytearray(1)
    assert repr(alone.recv(out, 0)).startswith("Status(nbytes=1, source=0, tag=0, path=")
    assert out == b"b"
    assert alone.recv(out, 0, 2**64 - 2).tag == 2**64 - 2


def test_a_long_message_is_truncated_and_the_next_is_whole(alone):
    alone.send(b"abcdef", 0)
    alone.send(b"gh", 0)
    out = bytearray(4)
    with pytest.raises(warpline.TruncatedError):
        alone.recv(memoryview(out)[:3], 0)
    assert out == b"abc\0"
    assert alone.recv(out, 0).nbytes == 2


def test_a_probe_leaves_the_message(alone):
    assert alone.try_probe(0, 3) is None
    with pytest.raises(warpline.TimeoutError):
        alone.probe(0, 3, timeout=0)
    alone.send(b"abc", 0, 3)
    assert alone.probe(warpline.ANY_SOURCE, 3).nbytes == 3
    assert alone.try_probe(0, warpline.ANY_TAG).tag == 3
    assert alone.recv(bytearray(3), 0, 3).nbytes == 3


def test_a_timeout_names_the_whole_wait_and_withdraws_the_receive(pair):
    first, second = bytearray(1), bytearray(1)
    with pytest.raises(
        builtins.TimeoutError, match="rank 1 with tag 4: timed out after 0.15 s: no"
    ):
        pair[0].recv(first, 1, 4, timeout=0.15)
    pair[1].send(b"x", 0, 4)
    pair[0].recv(second, 1, 4)
    assert (first, second) == (b"\0", b"x")


def test_a_request_outlives_a_timeout_and_repeats_its_outcome(pair):
    out = bytearray(2)
    request = pair[0].irecv(out, 1)
    assert request.test() is None
    with pytest.raises(warpline.TimeoutError):
        request.wait(timeout=0)
    sent = pair[1].isend(b"ok", 0).wait()
    assert (sent.nbytes, sent.source, sent.tag) == (2, 1, 0)
    assert request.wait().nbytes == request.wait().nbytes == request.test().nbytes == 2
    assert out == b"ok"


def test_a_failed_request_raises_each_time(alone):
    request = alone.irecv(bytearray(1), 0)
    alone.send(b"long", 0)
    for finish in (request.wait, request.test, request.cancel):
        with pytest.raises(warpline.TruncatedError):
            finish()


def test_cancelling_says_whether_it_was_in_time(alone):
    early, late = alone.irecv(bytearray(1), 0, 1), alone.irecv(bytearray(1), 0, 2)
    alone.send(b"x", 0, 2)
    late.wait()
    assert (early.cancel(), late.cancel()) == (True, False)
    with pytest.raises(warpline.Error, match="cancel"):
        early.wait()


def test_a_dropped_request_keeps_its_buffer_until_it_ends(pair):
    data = np.frombuffer(pattern(LONG), np.uint8).copy()
    alive = weakref.ref(data)
    pair[0].isend(data, 1)
    del data
    gc.collect()
    assert alive() is not None
    out = bytearray(LONG)

    def body(comm):
        if comm.rank == 1:
            comm.recv(out, 0)
        comm.barrier()

    together(pair, body)
    assert out == pattern(LONG)
    assert alive() is None


def test_a_buffer_cannot_be_resized_only_while_it_is_in_use(alone):
    out = bytearray(1)
    request = alone.irecv(out, 0)
    with pytest.raises(BufferError):
        out.extend(b"y")
    alone.send(b"x", 0)
    request.wait()
    out.extend(b"y")
    assert out == b"xy"


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"dest": 1}, warpline.Error, "rank 1"),
        ({"dest": warpline.ANY_SOURCE}, warpline.Error, "only a receive"),
        ({"dest": 2**40}, warpline.Error, "`dest` is 1099511627776"),
        ({"dest": 0.0}, TypeError, "`dest` must be an integer, not float"),
        ({"tag": warpline.ANY_TAG}, warpline.Error, "ANY_TAG"),
        ({"tag": -2}, warpline.Error, "`tag` is -2"),
        ({"tag": 2**64 - 1}, warpline.Error, "`tag` is"),
        ({"tag": 2**64}, warpline.Error, "`tag` is"),
        ({"timeout": -1}, warpline.Error, "`timeout` is -1"),
        ({"timeout": float("nan")}, warpline.Error, "`timeout` is nan"),
        ({"timeout": "1"}, TypeError, "`timeout` must be"),
        ({"stream": "default"}, TypeError, "`stream` must be"),
        ({"stream": 0}, warpline.Error, "GPU|CUDA"),
        ({"buf": "text"}, TypeError, "`buf` must have the buffer protocol.*str has none"),
    ],
)
def test_a_bad_argument_is_named_and_sends_nothing(alone, arguments, error, text):
    with pytest.raises(error, match=text):
        alone.send(**{"buf": b"x", "dest": 0, "timeout": float("inf")} | arguments)
    assert alone.try_probe(0, warpline.ANY_TAG) is None
