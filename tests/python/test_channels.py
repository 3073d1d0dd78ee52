import numpy as np
import pytest

import warpline
from ranks import together
from warpline import Channel, End


def test_each_firing_sends_what_is_then_in_the_buffer(pair):
    def body(comm):
        other, mine, theirs = 1 - comm.rank, np.zeros(50_000), np.zeros(50_000)
        out, into = Channel.create(comm, [End.send(mine, other, 3), End.recv(theirs, other, 3)])
        assert out.query_path().path == "messages"
        for step in range(3):
            mine[:] = 10 * step + comm.rank
            sent = out.start()
            status = into.fire()
            assert (status.nbytes, status.source, status.tag) == (mine.nbytes, other, 3)
            assert sent.wait().source == comm.rank
            assert (theirs == 10 * step + other).all()
        comm.barrier()

    together(pair, body)


def test_closing_an_end_fails_the_firings_of_both(pair):
    ends = [End.send(b"x", 1), End.recv(bytearray(1), 0)]
    (sender,), (receiver,) = together(pair, lambda comm: Channel.create(comm, [ends[comm.rank]]))
    request = receiver.start()
    sender.close()
    with pytest.raises(warpline.PeerLostError):
        request.wait()
    with pytest.raises(warpline.Error, match="the channel is closed"):
        sender.fire()


def test_an_unpaired_end_meets_a_plain_receive(pair):
    (sender,) = Channel.create(pair[0], [End.send(b"hello", 1, 3).unpaired()])
    sent, out = sender.start(), bytearray(5)
    pair[1].recv(out, 0, 3)
    assert out == b"hello" and sent.wait().nbytes == 5


def test_an_end_that_finds_no_other_times_out(pair):
    with pytest.raises(warpline.TimeoutError, match="rank 1"):
        Channel.create(pair[0], [End.send(b"x", 1)], timeout=0.01)


def test_bad_ends_are_refused(alone):
    with pytest.raises(TypeError, match="must be an End"):
        Channel.create(alone, [b"x"])
    with pytest.raises(warpline.Error, match="read-only"):
        Channel.create(alone, [End.recv(b"x", 0)])
    with pytest.raises(warpline.Error, match="`max_slices` is 17"):
        End.send(b"x", 0).selecting(17)
    with pytest.raises(warpline.Error, match="must be in GPU memory"):
        Channel.create(alone, [End.send(b"x", 0).selecting(2, [b"y"])])
