"""Ranks for the tests: threads where those will do, since they start at once, or processes."""

import functools
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import warpline

LIMIT_SECONDS = float(os.environ.get("TEST_LIMIT_SECONDS", 300))
ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).parent / "programs"

# Longer than any eager limit, so a send waits for its receive.
LONG = 1 << 20


def on_each(items, body):
    """Runs body(item) on a thread for each, and returns the results."""
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(body, items))


def together(comms, body):
    """As on_each. A rank that fails aborts its comm, so that the others do not wait for it."""
    failures = []

    def guarded(comm):
        try:
            return body(comm)
        except BaseException as failure:
            failures.append(failure)
            comm.abort("the test failed")

    results = on_each(comms, guarded)
    if failures:
        raise failures[0]
    return results


@contextmanager
def comms_of(size):
    comm_id = warpline.Comm.create_id()
    comms = on_each(range(size), lambda rank: warpline.Comm.from_id(comm_id, rank, size))
    try:
        yield comms
    finally:
        for comm in comms:
            comm.close()


def pattern(nbytes, seed=0):
    period = bytes((seed + 7 * i) % 251 for i in range(251))
    return (period * (nbytes // 251 + 1))[:nbytes]


def run(*command, **variables):
    """Returns the output of a command that must succeed."""
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=LIMIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # Each launcher then ends its ranks.
            output, errors = process.communicate()
    assert process.returncode == 0, output + errors
    return output


def launch(size, *arguments, **variables):
    launcher = [sys.executable, "-m", "warpline", "run", "-n", size, "--no-bind"]
    return run(*launcher, sys.executable, *arguments, **variables)


def torchrun(size, *arguments, under=(), **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    where = ["--master-addr", "127.0.0.1", "--master-port", port]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size, *where]
    return run(*under, *launcher, *arguments, GLOO_SOCKET_IFNAME="lo", **variables)


@functools.cache
def has_gpu():
    return run(sys.executable, PROGRAMS / "has_gpu.py") == "True\n"
