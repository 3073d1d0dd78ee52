"""Trains one model with DistributedDataParallel on gloo and then on Warpline, and compares them.

torchrun --nproc-per-node 2 examples/ddp.py [--device cuda]
"""

import argparse
import math
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH = 32


def train(
    group: dist.ProcessGroup, device: torch.device, width: int, steps: int
) -> tuple[list[float], float]:
    """Returns the losses, averaged over the ranks, and the median seconds of a step."""
    # Each rank starts from other weights and sees other data, so it is DDP that makes them agree.
    torch.manual_seed(dist.get_rank())
    layers = nn.Sequential(
        nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )
    model = DistributedDataParallel(layers.to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    inputs = torch.randn(BATCH, width).to(device)
    targets = inputs[:, :4].sum(dim=1, keepdim=True)
    losses, times = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total, group=group)
        losses.append(total.item() / dist.get_world_size())
        times.append(time.perf_counter() - start)
    return losses, statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description="Compares DDP on Warpline with DDP on gloo.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--width", type=int, default=1024, help="of the model's layers")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.width < 1 or arguments.steps < 1:
        parser.error("--width and --steps must be at least 1")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 examples/ddp.py")
    device = torch.device("cpu")
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)

    dist.init_process_group("warpline")
    gloo = dist.new_group(backend="gloo")
    gloo_losses, gloo_seconds = train(gloo, device, arguments.width, arguments.steps)
    losses, seconds = train(dist.group.WORLD, device, arguments.width, arguments.steps)

    # With more than two ranks, the backends add the gradients in different orders.
    pairs = list(zip(gloo_losses, losses, strict=True))
    agree = all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-6) for pair in pairs)
    if dist.get_rank() == 0:
        print(f"{'step':>8} {'gloo':>12} {'warpline':>12}")
        for step, (theirs, ours) in enumerate(pairs):
            print(f"{step:8} {theirs:12.6f} {ours:12.6f}")
        print(f"{'ms/step':>8} {gloo_seconds * 1e3:12.2f} {seconds * 1e3:12.2f}")
        print("The losses match." if agree else "The losses differ.")
    dist.destroy_process_group()
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
