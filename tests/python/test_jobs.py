"""Launchers, and how processes end."""

import os
import shutil
import sys
import threading
from datetime import timedelta

import pytest

import warpline
from ranks import PROGRAMS, ROOT, launch, on_each, run
from warpline import _store

RING = ROOT / "examples/ring.py"


def test_a_process_without_a_launcher_is_one_rank():
    with warpline.init() as comm:
        assert (comm.rank, comm.size) == (0, 1)
    comm.close()
    assert repr(comm) == "<warpline.Comm: rank 0 of 1, closed>"
    with pytest.raises(warpline.Error, match="the comm is closed"):
        comm.barrier()


def test_under_warpline_run():
    assert launch(3, RING).startswith("3 ranks passed 4000 bytes")


def test_under_mpirun():
    if not shutil.which("mpirun") or "Open MPI" not in run("mpirun", "--version"):
        pytest.skip("Open MPI's mpirun is not installed")
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    assert run("mpirun", *options, "-n", 2, sys.executable, RING).startswith("2 ranks passed")


def test_an_abort_reaches_the_peer_with_its_reason(pair):
    pair[1].abort("out of coffee")
    with pytest.raises(warpline.PeerLostError, match="out of coffee"):
        pair[0].recv(bytearray(1), 1)


@pytest.mark.parametrize(
    "ending",
    [
        "peer_dies",
        "fork",
        "daemon_threads",
        "exit_beside_a_listener",
        "ctrl_c_in_init",
        "ctrl_c_in_close",
    ],
)
def test_ending(ending):
    assert run(sys.executable, PROGRAMS / "endings.py", ending) == "done\n"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(("nonsense", 0, 1), "comm id"), ((None, 2, 2), "no rank 2"), ((None, 0, 2), "rank.* 1")],
)
def test_a_comm_that_cannot_be_made_says_why(arguments, text):
    comm_id, rank, size = arguments
    with pytest.raises(warpline.Error, match=text):
        warpline.Comm.from_id(comm_id or warpline.Comm.create_id(), rank, size, timeout=0.05)


class Store(dict):
    lock = threading.Lock()
    set = dict.__setitem__

    def add(self, key, amount):
        with self.lock:
            self[key] = super().get(key, 0) + amount
            return self[key]

    def check(self, keys):
        return all(key in self for key in keys)

    def get(self, key):
        return self[key].encode()


@pytest.mark.parametrize("is_spread", [False, True])
def test_a_store_serves_one_comm_after_another(monkeypatch, is_spread):
    if is_spread:
        monkeypatch.setattr(_store, "_place", lambda: os.urandom(8).hex())
    store = Store()

    def body(rank):
        for _ in range(2):
            with _store.join(store, rank, 2, timedelta(seconds=60)) as comm:
                comm.barrier()

    on_each(range(2), body)
    listens = ["127.0.0.1" in text for key, text in store.items() if key.endswith("/id")]
    assert listens == [is_spread] * 2


def test_a_store_names_the_ranks_that_did_not_come():
    with pytest.raises(warpline.TimeoutError, match="from rank 1, 2"):
        _store.join(Store(), 0, 3, timedelta(seconds=0.01))
