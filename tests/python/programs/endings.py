"""Each function is a whole process's life, and the argument names one."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import warpline


def raises(error, text, call):
    try:
        call()
    except error as raised:
        return text in str(raised)
    return False


@contextmanager
def with_peer(code, **options):
    """Yields the comm of rank 0, and the process that runs `code` with that of rank 1."""
    comm_id = warpline.Comm.create_id()
    start = "import threading, time, warpline; comm = warpline.Comm.from_id(input(), 1, 2); "
    command = [sys.executable, "-c", start + code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as process:
        process.stdin.write(comm_id.encode() + b"\n")
        process.stdin.close()
        try:
            yield warpline.Comm.from_id(comm_id, 0, 2), process
        finally:
            process.kill()


def ctrl_c_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()


def peer_dies():
    with with_peer("comm.recv(bytearray(1), 0)") as (comm, process):
        process.kill()
        assert raises(warpline.PeerLostError, "rank 1", lambda: comm.recv(bytearray(1), 1))


def exit_beside_a_listener():
    """The peer exits while a daemon thread waits on its comm, which must be closed all the same."""
    listen = "threading.Thread(target=comm.recv, args=(bytearray(1), 0), daemon=True).start()"
    with with_peer(listen + "; time.sleep(0.05)", stderr=subprocess.PIPE) as (comm, process):
        assert raises(warpline.PeerLostError, "closed the comm", lambda: comm.probe(1))
        assert process.stderr.read() == b""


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
        ctrl_c_soon()
        warpline.Comm.from_id(warpline.Comm.create_id(), 0, 2, timeout=float("inf"))

    assert raises(KeyboardInterrupt, "", join)


def ctrl_c_in_close():
    """The peer is stopped with more on its way than a socket holds, so closing has to wait."""
    os.environ.update(WARPLINE_TRANSPORT="tcp", WARPLINE_NETWORK_TIMEOUT="1h")
    with with_peer("comm.recv(bytearray(1), 0); comm.send(b'', 0); comm.probe(0, 9)") as both:
        comm, process = both
        comm.send(b"x", 1)
        comm.recv(bytearray(0), 1)
        memory = bytearray(1)
        comm.irecv(memory, 1)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        for _ in range(30):
            comm.isend(bytes(200_000), 1)
        assert raises(KeyboardInterrupt, "", lambda: (ctrl_c_soon(), comm.close()))
        assert raises(BufferError, "", memory.clear)
    with suppress(warpline.Error):  # It says that the messages were not delivered.
        comm.close()
    memory.clear()


globals()[sys.argv[1]]()
print("done")
