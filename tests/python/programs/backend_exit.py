"""Rank 0 exits with an allreduce in flight, and rank 1 comes late. The argument is the device."""

import time

import torch.distributed as dist
from backend_job import RANK, full, join

join()
values = full(1 << 20, 1)
time.sleep(0.5 * RANK)
dist.all_reduce(values, async_op=RANK == 0)
if RANK == 1:
    print(values.unique().tolist())
