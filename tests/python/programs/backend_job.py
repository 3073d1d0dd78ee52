"""One rank of a job that torchrun has started on the backend. The argument is the device."""

import faulthandler
import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

faulthandler.register(signal.SIGTERM, chain=True)  # A rank that hangs then shows where.
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LONG = timedelta(seconds=120)
DEVICE = torch.device(sys.argv[1])
ON_GPU = DEVICE.type == "cuda"
if ON_GPU:
    DEVICE = torch.device("cuda", RANK % torch.cuda.device_count())
    torch.cuda.set_device(DEVICE)


def full(count, value, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype, device=DEVICE)


def join():
    dist.init_process_group("warpline", timeout=LONG, device_id=DEVICE if ON_GPU else None)


def run_checks(names):
    join()
    for name, check in list(names.items()):
        if name.startswith("check_"):
            check()
    dist.destroy_process_group()
    os.write(1, b"done\n")
