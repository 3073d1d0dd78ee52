"""Passes an array round the ranks, and sums it over them.

warpline run -n 4 python examples/ring.py
"""

import numpy as np

import warpline

with warpline.init() as comm:
    mine = np.full(1000, comm.rank, np.float32)
    theirs = np.empty_like(mine)

    sent = comm.isend(mine, dest=(comm.rank + 1) % comm.size, tag=7)
    status = comm.recv(theirs, source=warpline.ANY_SOURCE, tag=7)
    sent.wait()
    assert (theirs == status.source).all()

    comm.allreduce(theirs)
    assert (theirs == sum(range(comm.size))).all()
    if comm.rank == 0:
        print(f"{comm.size} ranks passed {status.nbytes} bytes each by {status.path}")
