"""Each function is a whole process's life, and the argument names one."""

import os
import signal
import subprocess
import sys
import threading
import time

import warpline


def raises(error, text, call):
    try:
        call()
    except error as raised:
        return text in str(raised)
    return False


def peer_dies():
    comm_id = warpline.Comm.create_id()
    peer = "import warpline; warpline.Comm.from_id(input(), 1, 2).recv(bytearray(1), 0)"
    with subprocess.Popen([sys.executable, "-c", peer], stdin=subprocess.PIPE) as process:
        process.stdin.write(comm_id.encode() + b"\n")
        process.stdin.close()
        comm = warpline.Comm.from_id(comm_id, 0, 2)
        process.kill()
        assert raises(warpline.PeerLostError, "rank 1", lambda: comm.recv(bytearray(1), 1))


def fork():
    comm = warpline.init()
    request = comm.irecv(bytearray(1), 0)
    window = warpline.Window(comm, warpline.Region.allocate(8))
    if (child := os.fork()) == 0:
        assert raises(warpline.Error, "forked child", lambda: comm.send(b"x", 0))
        assert raises(warpline.Error, "forked child", request.wait)
        warpline.init().barrier()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    comm.send(b"x", 0)
    assert request.wait().nbytes == 1
    assert window.fetch_add(1, 0) == 0


def daemon_threads():
    """They are in the library, or about to leave it, as Python exits."""
    comm = warpline.init()
    comm.irecv(bytearray(1), 0, 1)
    started = threading.Barrier(4)

    class SlowArray:
        def __dlpack_device__(self):
            while True:
                time.sleep(0)

        __dlpack__ = None

    def wait(buf, timeout):
        started.wait()
        while True:
            raises(warpline.Error, "", lambda: comm.recv(buf, 0, timeout=timeout))

    for arguments in [(bytearray(1), None), (bytearray(1), 0), (SlowArray(), None)]:
        threading.Thread(target=wait, args=arguments, daemon=True).start()
    started.wait()
    time.sleep(0.02)


def ctrl_c_in_init():
    def join():
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        warpline.Comm.from_id(warpline.Comm.create_id(), 0, 2, timeout=float("inf"))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert raises(KeyboardInterrupt, "", join)


globals()[sys.argv[1]]()
print("done")
