"""Which path a transfer takes, and what each has carried."""

import pytest

import warpline
from ranks import together


@pytest.mark.parametrize("nbytes", [8, 10_000])
def test_a_send_takes_the_path_that_was_foretold_and_is_counted(transport, pair, nbytes):
    info = pair[0].query_path(bytes(nbytes), 1, receiver="host")
    assert info.path.startswith(transport) and not info.is_fallback
    assert pair[0].counters() == []

    def body(comm):
        return comm.recv(bytearray(nbytes), 0) if comm.rank else comm.send(bytes(nbytes), 1)

    assert together(pair, body)[1].path == info.path
    assert pair[0].counters() == [warpline.Counter(1, info.path, 1, nbytes, 0, 0)]
    assert pair[1].counters() == [warpline.Counter(0, info.path, 0, 0, 1, nbytes)]


def test_it_says_why_a_faster_path_is_not_taken(monkeypatch, request):
    monkeypatch.setenv("WARPLINE_TRANSPORT", "tcp")
    comm = request.getfixturevalue("pair")[0]
    assert "WARPLINE_TRANSPORT" in comm.query_path(b"x", 1).rejected


def test_puts_and_gets_take_the_paths_that_were_foretold(transport, pair):
    memories = [None, warpline.Region.allocate(64)]
    window, _owners = together(pair, lambda comm: warpline.Window(comm, memories[comm.rank]))
    put, get = window.query_put(b"abc", 1, 8), window.query_get(bytearray(5), 1)
    assert bytes(memories[1]) == bytes(64)
    before = set(pair[0].counters())
    window.put(b"abc", 1, 8)
    window.get(bytearray(5), 1)
    new = set(pair[0].counters()) - before
    assert [each.path for each in new if each.sent_bytes == 3] == [put.path]
    assert [each.path for each in new if each.received_bytes == 5] == [get.path]
    with pytest.raises(warpline.Error, match="outside the window"):
        window.query_put(b"abc", 1, 62)


def test_bad_questions_are_refused(alone):
    with pytest.raises(warpline.Error, match="rank 1"):
        alone.query_path(b"x", 1)
    with pytest.raises(warpline.Error, match="`receiver` is 'disk'"):
        alone.query_path(b"x", 0, receiver="disk")
    alone.close()
    with pytest.raises(warpline.Error, match="closed"):
        alone.counters()
