"""Gives every contender the same two cores and the same network."""

import fcntl
import os
import platform
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

# From <linux/sockios.h> and <net/if.h>.
SIOCSIFFLAGS = 0x8914
IFF_UP = 1

INSIDE_NAMESPACE = "--inside-namespace"


def choose_cpus() -> list[int]:
    """The first allowed CPU, and the next one that is not a thread of the same core."""
    first, *others = sorted(os.sched_getaffinity(0))
    apart = [cpu for cpu in others if core_of(cpu) != core_of(first)]
    return [first, *(apart or others)[:1]]


def core_of(cpu: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)


def processor_name() -> str:
    match = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def restart_in_namespace() -> None:
    """Replaces this process with itself in a new network namespace; returns if none is allowed."""
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    try:
        # This file, as a program, shows whether the namespace can be made usable too.
        trial = subprocess.run(
            [*unshare, sys.executable, __file__], capture_output=True, timeout=20
        )
    except (OSError, subprocess.TimeoutExpired):
        return
    if trial.returncode == 0:
        script, *arguments = sys.argv
        os.execvp(unshare[0], [*unshare, sys.executable, script, INSIDE_NAMESPACE, *arguments])


def start_loopback() -> None:
    """A new namespace begins with its loopback interface down."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    start_loopback()
