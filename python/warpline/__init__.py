"""Messages, one-sided access and collectives between processes, in host and GPU memory.

    with warpline.init() as comm:
        if comm.rank == 0:
            comm.send(array, dest=1, tag=7)
        else:
            status = comm.recv(array, source=0, tag=7)

A buffer is any object with the buffer protocol, DLPack or __cuda_array_interface__ that is
contiguous in C order. Timeouts are in seconds. Waits release the GIL and answer Ctrl-C.
"""

from warpline import _closing as _closing  # It closes the comms when Python exits.
from warpline._core import (
    ANY_SOURCE,
    ANY_TAG,
    Channel,
    Comm,
    End,
    Group,
    Layout,
    Region,
    Request,
    Signal,
    Status,
    Window,
    batch,
)
from warpline._core import __version__ as __version__
from warpline._errors import Error, OutOfStepError, PeerLostError, TimeoutError, TruncatedError
from warpline._launchers import init
from warpline._queries import Counter, PathInfo

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "Channel",
    "Comm",
    "Counter",
    "End",
    "Error",
    "Group",
    "Layout",
    "OutOfStepError",
    "PathInfo",
    "PeerLostError",
    "Region",
    "Request",
    "Signal",
    "Status",
    "TimeoutError",
    "TruncatedError",
    "Window",
    "batch",
    "init",
]

for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
