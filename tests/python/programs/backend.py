"""Checks each call of torch.distributed's on three ranks. The argument is the device."""

import copy
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backend_job import DEVICE, LONG, ON_GPU, RANK, SIZE, full, run_checks
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.distributed_c10d import _coalescing_manager, _set_pg_timeout
from torch.nn.parallel import DistributedDataParallel

NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def blocking(collective, *arguments, **options):
    """On a GPU, only a wait with a timeout blocks the host, and so can raise the call's failure."""
    if ON_GPU:
        collective(*arguments, **options, async_op=True).wait(LONG)
    else:
        collective(*arguments, **options)


def arange(count, dtype=torch.float32):
    return torch.arange(count, device=DEVICE).to(dtype)


def premultiplied_sum(factor):
    return dist._make_nccl_premul_sum(factor)


def check_init_under_torchrun():
    import warpline

    for _ in range(2):
        with warpline.init() as comm:
            values = full(2, 1)
            comm.allreduce(values)
            assert (comm.rank, values.tolist()) == (RANK, [3, 3])


def check_reductions():
    ops = dist.ReduceOp
    for op, expected in [(ops.SUM, 9), (ops.PRODUCT, 24), (ops.MIN, 2), (ops.MAX, 4), (ops.AVG, 3)]:
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            values = full(5, RANK + 2, dtype)
            dist.all_reduce(values, op)
            assert values.tolist() == [expected] * 5, (op, dtype)
    flags = torch.tensor([RANK == 1, False], device=DEVICE)
    dist.all_reduce(flags)
    assert flags.tolist() == [True, False]

    values = full(6, 1)
    assert dist.all_reduce(values[::2], async_op=True).get_future().wait()[0].tolist() == [3] * 3
    assert values.tolist() == [3, 1] * 3
    values = full(2, 1)
    dist.reduce(values, dst=1)
    assert values.tolist() == [3 if RANK == 1 else 1] * 2
    out = full(2, 0)
    dist.reduce_scatter(out, [full(2, part) for part in range(SIZE)])
    assert out.tolist() == [3 * RANK] * 2
    dist.reduce_scatter_tensor(out, torch.arange(6.0, device=DEVICE))
    assert out.tolist() == [6 * RANK, 6 * RANK + 3]


def check_bitwise_reductions():
    ops = dist.ReduceOp
    for op, expected in [(ops.BAND, 8), (ops.BOR, 31), (ops.BXOR, 15)]:
        own = [0b11001, 0b11010, 0b01100][RANK]
        values = full(4, own, torch.int32)
        dist.all_reduce(values[::2], op)
        assert values.tolist() == [expected, own] * 2
        values = full(2, own, torch.uint8)
        dist.reduce(values, 1, op)
        assert values.tolist() == [expected if RANK == 1 else own] * 2
        out = full(1, 0, torch.int64)
        dist.reduce_scatter_tensor(out, own << arange(3, torch.int64), op)
        assert out.item() == expected << RANK
    flags = torch.tensor([True, RANK != 0], device=DEVICE)
    dist.all_reduce(flags, ops.BXOR)
    assert flags.tolist() == [True, False]


def check_premultiplied_sums():
    for factor in (RANK + 0.5, full(1, RANK + 0.5)):
        for dtype in (torch.float32, torch.bfloat16):
            values = full(2, 2, dtype)
            dist.all_reduce(values, premultiplied_sum(factor))
            assert values.tolist() == [9, 9]
        values, out = arange(3), full(1, 0)
        dist.reduce_scatter_tensor(out, values, premultiplied_sum(factor), async_op=True).wait()
        assert (out.item(), values.tolist()) == (4.5 * RANK, [0, 1, 2])


def check_complex_and_fp8():
    values, out = full(3, RANK + 1j, torch.complex64), full(1, 0, torch.complex64)
    dist.reduce_scatter_tensor(out, values)
    dist.reduce(values, 0)
    assert out.item() == 3 + 3j and values[0].item() == (3 + 3j if RANK == 0 else RANK + 1j)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        values = full(4, RANK + 1).to(dtype)
        dist.all_reduce(values[::2])
        assert values.float().tolist() == [6, RANK + 1] * 2
        out = full(3, 0).to(dtype)
        dist.all_gather_into_tensor(out, values[1:2])
        assert out.float().tolist() == [1, 2, 3]


def check_unequal_parts_of_a_reduce_scatter():
    counts = [1, 0, 3]
    out = full(counts[RANK], -1)
    dist.reduce_scatter(out, [full(count, RANK + part) for part, count in enumerate(counts)])
    assert out.tolist() == [3 + 3 * RANK] * counts[RANK]


def check_sparse_sums():
    if ON_GPU:
        with pytest.raises(RuntimeError, match="on the CPU"):
            dist.all_reduce(full(2, 1).to_sparse())
        return
    dense = torch.zeros(4, 2)
    dense[:RANK] = RANK  # Rank 0 has no entries.
    for is_async in (False, True):
        values = dense.to_sparse(1)
        if work := dist.all_reduce(values, async_op=is_async):
            assert work.get_future().wait()[0].is_sparse
        assert values.to_dense().tolist() == [[3, 3], [2, 2], [0, 0], [0, 0]]


def check_overlapping_buffers():
    values = full(6, -1)
    values[:2] = RANK
    dist.all_gather_into_tensor(values, values[:2])
    assert values.tolist() == [0, 0, 1, 1, 2, 2]
    dist.reduce_scatter_tensor(values[:2], values)
    assert values[:2].tolist() == [3 * RANK] * 2
    values = arange(3) + 10 * RANK
    dist.all_to_all_single(values, values)
    assert values.tolist() == [RANK, 10 + RANK, 20 + RANK]
    dist.all_gather(list(values.split(1)), values[RANK : RANK + 1])
    assert values.tolist() == [0, 11, 22]


def check_staged_operations_keep_their_order():
    for is_second_async in (True, False):
        image = full(8, RANK + 1).view(1, 2, 2, 2).to(memory_format=torch.channels_last)
        works = [dist.all_reduce(image, async_op=flag) for flag in (True, is_second_async)]
        assert all(work.wait() for work in works if work)
        assert image.unique().tolist() == [18]

    whole = full(3, 0)
    backwards = list(whole.split(1))[::-1]
    works = [
        dist.all_gather(backwards, full(1, RANK + 1), async_op=True),
        dist.all_reduce(whole, async_op=True),
        dist.all_reduce(whole[::2], async_op=True),
    ]
    assert works[-1].wait() and whole.tolist() == [27, 6, 9]

    parts, matrix = [full(1, 0) for _ in range(SIZE)], full(4, 1).view(2, 2)
    dist.all_gather(parts, full(1, RANK + 1), async_op=True)
    dist.all_reduce(matrix.T, async_op=True)
    dist.barrier()
    assert torch.cat(parts).tolist() == [1, 2, 3] and matrix.unique().tolist() == [3]


def check_ranks_need_not_agree_on_strides():
    matrix = arange(6).view(2, 3)
    values = matrix.T.contiguous().T if RANK == 0 else matrix.clone()
    dist.all_reduce(values)
    assert torch.equal(values, 3 * matrix)


def check_parameters_and_inference_tensors_are_written():
    weight = torch.nn.Parameter(full(4, 1).view(2, 2).T)
    with torch.inference_mode():
        frozen = full(4, 1).view(2, 2).T
    for work in [dist.all_reduce(each, async_op=True) for each in (weight, frozen)]:
        work.wait()
    assert weight.tolist() == frozen.tolist() == [[3, 3], [3, 3]]


def check_coalescing():
    for device in (None, DEVICE):
        first, second = full(2, 1), full(4, RANK)
        with _coalescing_manager(device=device, async_ops=True) as manager:
            dist.all_reduce(first)
            dist.all_reduce(second[::2])
        manager.wait()
        assert (first.tolist(), second.tolist()) == ([3, 3], [3, RANK] * 2)
        wholes = [full(3, -1), full(6, -1)]
        with _coalescing_manager(device=device):
            for count, whole in enumerate(wholes, 1):
                dist.all_gather_into_tensor(whole, full(count, RANK))
        assert [whole.tolist() for whole in wholes] == [[0, 1, 2], [0, 0, 1, 1, 2, 2]]

    values, out = full(1, RANK), full(1 << 20, -1)
    with _coalescing_manager(device=DEVICE):
        dist.send(full(1 << 20, RANK), NEXT)
        dist.broadcast(values, 2)
        dist.irecv(out, PREVIOUS)
    assert values.item() == 2 and out.unique().tolist() == [PREVIOUS]

    lists = [[full(1, -1), full(2, -1)] for _ in range(SIZE)]
    dist.group.WORLD.allgather_coalesced(lists, [full(1, RANK), full(2, 10 + RANK)]).wait()
    assert [torch.cat(each).tolist() for each in lists] == [[i, 10 + i, 10 + i] for i in range(3)]


def check_collectives_still_run_after_a_refusal_in_a_coalesced_block():
    values = full(1, 1)
    with pytest.raises(RuntimeError, match="negative" if RANK == 0 else "rank 0 gave it up"):
        with _coalescing_manager(device=DEVICE, async_ops=True) as manager:
            if RANK == 0:
                dist.isend(values, NEXT, tag=-1)
            dist.broadcast(full(1, 1), 0)
        manager.works[0].wait(LONG)
    dist.all_reduce(values)
    assert values.item() == 3


def check_a_work_tells_whether_it_has_ended():
    control, values = dist.new_group(backend="gloo"), full(2, 1)
    if RANK == 0:
        work = dist.all_reduce(values, async_op=True)
        assert not work.is_completed()
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=10))
    dist.all_reduce(torch.zeros(1), group=control)
    if RANK != 0:
        work = dist.all_reduce(values, async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert values.tolist() == work.result()[0].tolist() == [3, 3]


def check_futures_reuse_their_threads():
    group, before = dist.new_group(), set(threading.enumerate())
    threads = set()
    for _ in range(50):
        future = dist.all_reduce(full(1, 1), group=group, async_op=True).get_future()
        assert future.then(lambda done: threads.add(threading.current_thread())).wait() is None
    dist.destroy_process_group(group)
    assert len(threads) < 10 and set(threading.enumerate()) <= before


def check_destroying_a_group_finishes_its_collectives():
    for step in (1, 2):
        group, values = dist.new_group(), full(1 << 20, 1)
        time.sleep(0.05 * RANK)
        dist.all_reduce(values[::step], group=group, async_op=True)
        dist.destroy_process_group(group)
        assert values[::step].unique().tolist() == [3]


def check_moves():
    values = full(4, RANK, torch.int16)
    dist.broadcast(values[::2], src=2)
    assert values.tolist() == [2, RANK] * 2
    for counts in ([2, 2, 2], [1, 0, 3]):
        parts = [full(count, -1) for count in counts]
        dist.all_gather(parts, full(counts[RANK], RANK))
        assert [part.tolist() for part in parts] == [[i] * n for i, n in enumerate(counts)]
    out = full(3, -1)
    dist.all_gather_into_tensor(out, full(1, RANK))
    assert out.tolist() == [0, 1, 2]
    parts = [full(1, -1) for _ in range(SIZE)] if RANK == 1 else None
    dist.gather(full(1, RANK + 5), parts, dst=1)
    out = full(1, -1)
    dist.scatter(out, parts, src=1)
    assert out.item() == RANK + 5

    out = full(3, -1)
    dist.all_to_all_single(out, torch.arange(3.0, device=DEVICE) + 10 * RANK)
    assert out.tolist() == [RANK, 10 + RANK, 20 + RANK]
    out = full(6, -1).view(3, 2)
    dist.all_to_all_single(out, full(6 * RANK, RANK).view(3 * RANK, 2), [0, 1, 2], [RANK] * 3)
    assert out.tolist() == [[1, 1], [2, 2], [2, 2]]
    parts = [full(count, -1) for count in range(SIZE)]
    dist.all_to_all(parts, [full(RANK, 10 * RANK + dest) for dest in range(SIZE)])
    assert torch.cat(parts).tolist() == [10 + RANK, 20 + RANK, 20 + RANK]

    objects = [None] * SIZE
    dist.all_gather_object(objects, {"rank": RANK})
    assert objects == [{"rank": rank} for rank in range(SIZE)]


def check_point_to_point():
    out = full(1 << 20, -1)
    pairs = [
        dist.P2POp(dist.isend, full(1 << 20, RANK), NEXT),
        dist.P2POp(dist.irecv, out, PREVIOUS),
    ]
    for work in dist.batch_isend_irecv(pairs):
        work.wait()
    assert bool((out == PREVIOUS).all())

    first, second = dist.isend(full(2, 1), NEXT, tag=1), dist.isend(full(2, 2), NEXT, tag=2)
    out = full(4, 0)
    assert dist.recv(out[1::2], tag=2) == PREVIOUS
    dist.recv(out[::2], PREVIOUS, tag=1)
    assert out.tolist() == [1, 2, 1, 2]
    assert first.wait() and second.wait()
    with pytest.raises(RuntimeError, match="negative"):
        dist.recv(out, PREVIOUS, tag=-1)


def check_groups():
    assert dist.get_backend() == "warpline"
    pair = dist.new_group([0, 2])
    if RANK != 1:
        values = full(1, RANK + 1)
        dist.all_reduce(values, group=pair)
        assert values.item() == 4
        dist.destroy_process_group(pair)
    assert functional.all_reduce(full(2, 1), "sum", dist.group.WORLD).tolist() == [3, 3]


def check_a_refusal_on_one_rank_fails_the_others():
    unequal, world = [full(count, 0) for count in (1, 2, 3)], dist.group.WORLD
    for bad, good, text in [
        (
            lambda: dist.all_reduce(full(1, 1), dist.ReduceOp.BXOR),
            lambda: blocking(dist.all_reduce, full(1, 1)),
            "no reduction BXOR",
        ),
        (
            lambda: dist.gather(full(2, 1), unequal),
            lambda: blocking(dist.gather, full(2, 1)),
            "one size",
        ),
        (
            lambda: world.allreduce_coalesced([full(1, 1, torch.int16), full(1, 1)]),
            lambda: world.allreduce_coalesced([full(1, 1), full(1, 1)]).wait(LONG),
            "int16",
        ),
    ]:
        with pytest.raises(RuntimeError, match=text if RANK == 0 else "rank 0 gave it up"):
            (bad if RANK == 0 else good)()
        values = full(1, 1)
        dist.all_reduce(values)
        assert values.item() == 3


def check_types_of_one_width_differ():
    def broadcast(values):  # Some versions of dist.broadcast() view fp8 as bytes.
        dist.group.WORLD.broadcast(values, 0).wait(LONG)

    for ours, theirs, call in [
        ("float8_e4m3fn", "float8_e5m2", broadcast),
        ("bool", "uint8", lambda values: blocking(dist.broadcast, values, 0)),
        ("bool", "uint8", lambda values: blocking(dist.all_reduce, values, dist.ReduceOp.MAX)),
        (
            "int16",
            "float16",
            lambda values: blocking(dist.all_to_all_single, values.clone(), values),
        ),
    ]:
        with pytest.raises(RuntimeError, match=f"on the type(?=.* {ours})(?=.* {theirs})"):
            call(full(3, 1).to(getattr(torch, ours if RANK == 0 else theirs)))
    mixed = [full(1, 0), full(1, 0, torch.int32), full(1, 0)]
    with pytest.raises(RuntimeError, match="one type"):
        dist.group.WORLD.allgather([mixed], [full(1, 1)]).wait()


def check_a_receive_that_timed_out_takes_no_later_message():
    group, stale, out = dist.new_group(), full(1, 0), full(1, 0)
    group.set_timeout(timedelta(milliseconds=10))
    with pytest.raises(RuntimeError, match="timed out"):
        dist.irecv(stale, PREVIOUS, group).wait(LONG if ON_GPU else timedelta(0))
    group.set_timeout(timedelta(seconds=120))
    dist.barrier()
    sent = dist.isend(full(1, 5), NEXT, group)
    dist.recv(out, PREVIOUS, group)
    assert sent.wait() and (stale.item(), out.item()) == (0, 5)


def check_a_collective_that_timed_out_does_so_on_all_and_can_be_repeated():
    group, values = dist.new_group(), full(1, 1)
    if RANK == 0:
        _set_pg_timeout(timedelta(milliseconds=10), group)
        with pytest.raises(TimeoutError):
            blocking(dist.all_reduce, values, group=group)
        group.set_timeout(timedelta(seconds=120))
    dist.barrier()
    if RANK != 0:
        with pytest.raises(TimeoutError, match="rank 0 gave it up"):
            blocking(dist.all_reduce, values, group=group)
    values = full(1, 1)
    dist.all_reduce(values, group=group)
    assert values.item() == 3


def check_an_operation_advances_while_another_backend_waits():
    group, values = dist.new_group(backend="gloo"), full(1 << 20, 1)
    work = dist.all_reduce(values, async_op=True)
    if RANK != 0:
        work.wait()
    dist.all_reduce(torch.zeros(1), group=group)
    assert work.wait() and bool((values == 3).all())


def check_a_staged_operation_advances_too():
    control, values = dist.new_group(backend="gloo"), full(1 << 20, 1)
    work = dist.all_reduce(values[::2], async_op=True)
    if RANK != 0:
        work.wait(LONG)
    dist.all_reduce(torch.zeros(1), group=control)
    assert work.wait() and values[-2:].tolist() == [3, 1]


def check_a_monitored_barrier_names_the_missing_rank():
    group = dist.new_group()
    group.monitored_barrier(LONG)
    if RANK != 2:
        with pytest.raises(TimeoutError, match="rank 2" if RANK == 0 else "rank"):
            group.monitored_barrier(timedelta(seconds=1) if RANK == 0 else LONG)
    dist.barrier()


def check_the_order_of_streams():
    if DEVICE.type != "cuda":
        return

    def add_late(values):
        torch.cuda._sleep(100_000_000)
        return values.add_(1)

    with torch.cuda.stream(torch.cuda.Stream()):
        values = add_late(add_late(full(1 << 20, 0)))
        future = dist.all_reduce(values, async_op=True).get_future()
        assert future.then(lambda done: add_late(done.value()[0])).wait().sum().item() == 7 << 20


def check_that_futures_keep_to_the_tensors_gpu():
    if DEVICE.type != "cuda":
        return
    parts = [full(1 << 20, 0) for _ in range(SIZE)]
    future = dist.all_gather(parts, full(1 << 20, RANK), async_op=True).get_future()
    devices = []
    future.then(lambda done: devices.append(torch.cuda.current_device())).wait()
    assert devices == [DEVICE.index] and [part[-1].item() for part in parts] == list(range(SIZE))
    assert DEVICE.index == 0 or not torch._C._cuda_hasPrimaryContext(0)


def check_ddp():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(300, 300) for _ in range(4)]
    alone = torch.nn.Sequential(*layers).to(DEVICE)
    batches = torch.randn(SIZE, 4, 300).to(DEVICE)
    (alone(batches).square().sum() / SIZE).backward()
    low_rank = powerSGD_hook.PowerSGDState(
        None, 16, start_powerSGD_iter=2, use_error_feedback=False
    )
    hooks = [None, (None, default_hooks.allreduce_hook), (low_rank, powerSGD_hook.powerSGD_hook)]
    for hook in hooks:
        # PowerSGD starts collectives from callbacks, whose order is certain only with one bucket.
        bucket_mb = 25 if hook is hooks[2] else 0.4
        model = DistributedDataParallel(
            copy.deepcopy(alone), bucket_cap_mb=bucket_mb, find_unused_parameters=hook is hooks[1]
        )
        if hook:
            model.register_comm_hook(*hook)
        for step in range(3):
            model.zero_grad()
            model(batches[RANK]).square().sum().backward()
            if step < 2 or hook is not hooks[2]:
                for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
                    torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-3, atol=1e-4)


def check_a_lost_rank_fails_the_backward_pass():
    model = DistributedDataParallel(torch.nn.Linear(2, 2).to(DEVICE))
    loss = model(full(2, 1)).sum()
    dist.barrier()
    if RANK != 2 and not ON_GPU:
        with pytest.raises(RuntimeError, match="PeerLostError"):
            loss.backward()
    elif RANK != 2:
        loss.backward()
        assert model.module.weight.grad.isnan().all()
        with pytest.raises(RuntimeError, match="rank 2"):
            dist.all_reduce(full(1, 1))


if __name__ == "__main__":
    run_checks(globals())
