"""Stock PyTorch on its "nccl" backend. The argument says whether the comms are made eagerly."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PEER = 1 - RANK
GPU = torch.device("cuda", RANK % torch.cuda.device_count())


def full(count, value, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype, device=GPU)


def check_reductions():
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for count in (2, 1 << 20):
            values = full(count, RANK + 1, dtype)
            dist.all_reduce(values)
            dist.all_reduce(values, async_op=True).wait()
            assert (values == 6).all()
    for op in (dist.ReduceOp.AVG, dist._make_nccl_premul_sum(0.5)):
        values = full(4, RANK + 1)
        dist.all_reduce(values, op)
        assert (values == 1.5).all()


def check_lists():
    parts = [full(5, -1) for _ in range(SIZE)]
    dist.all_gather(parts, full(5, RANK))
    assert [part[-1].item() for part in parts] == [0, 1]
    dist.all_to_all(parts, [full(5, 10 * RANK + to) for to in range(SIZE)])
    assert [part[-1].item() for part in parts] == [RANK, 10 + RANK]
    dist.gather(full(5, RANK + 3), parts if RANK == 0 else None)
    assert RANK != 0 or [part[-1].item() for part in parts] == [3, 4]


def check_messages():
    values = full(1 << 18, RANK + 7)
    (dist.send if RANK == 0 else dist.recv)(values, PEER)
    assert (values == 7).all()
    pair = [dist.P2POp(dist.isend, full(1 << 18, RANK), PEER), dist.P2POp(dist.irecv, values, PEER)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    assert (values == PEER).all()


def check_subgroups():
    both, first = dist.new_group([0, 1]), dist.new_group([0])
    values = full(4, 1)
    dist.all_reduce(values, group=both)
    if RANK == 0:
        dist.all_reduce(values, group=first)
    assert (values == 2).all()
    dist.destroy_process_group(both)


def check_a_graph():
    values, graph = full(64, 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(values)
        dist.all_reduce(values, async_op=True).wait()
    for step in range(3):
        values.fill_(step + RANK)
        graph.replay()
        assert (values == 2 * (2 * step + 1)).all()


def check_that_training_agrees_with_one_process():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8)).to(GPU)

    for wrap in (nn.parallel.DistributedDataParallel, fully_shard):
        alone, shared = make(), wrap(make())
        batches = torch.randn(SIZE, 16, 64, device=GPU)
        for model, batch in ((alone, batches), (shared, batches[RANK])):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(shared(batches[0]), alone(batches[0]), rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=GPU if sys.argv[1] == "eager" else None)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    dist.destroy_process_group()
    os.write(1, b"done\n")
