"""Checks that the backend works in stream order, on two ranks. The argument is `cuda`."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from backend_job import DEVICE, LONG, RANK, full, run_checks

OTHER = 1 - RANK
COUNT = 1 << 20
SLEEP_CYCLES = 400_000_000  # This keeps a GPU busy for about 0.2 s.


def exchange(values, out):
    pairs = [dist.P2POp(dist.isend, values, OTHER), dist.P2POp(dist.irecv, out, OTHER)]
    works = dist.batch_isend_irecv(pairs)
    assert len(works) == 1 and works[0].wait()


def each_kind_of_call(values, parts, out):
    """Takes 1 on both ranks to 8 in `values`, 4 in `parts` and 8 in `out`."""
    dist.all_reduce(values)
    dist.all_reduce(values, async_op=True).wait()
    dist.all_gather(parts, values, async_op=True).get_future().wait()
    dist.reduce_scatter(values, parts)
    exchange(values, out)


def holds(tensors, value):
    return all(tensor.unique().tolist() == [value] for tensor in tensors)


def check_no_call_blocks_the_host():
    values, parts, out = full(COUNT, 1), [full(COUNT, 0), full(COUNT, 0)], full(COUNT, 0)
    for is_warm in (False, True):  # A kernel's first launch waits for the GPU.
        values.fill_(0)
        torch.cuda._sleep(SLEEP_CYCLES)
        slept = torch.cuda.current_stream().record_event()
        values.fill_(1)
        each_kind_of_call(values, parts, out)
        assert not is_warm or not slept.query()
        assert holds([values, out], 8) and holds(parts, 4)


def check_the_usual_allreduce_on_any_stream():
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            values = full(3, RANK + 1)
            for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.AVG):
                dist.all_reduce(values[1:], op)
            assert values.tolist() == [RANK + 1, 9, 9]
    values.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        dist.all_reduce(values)


def check_an_asynchronous_call_leaves_the_current_stream_free():
    control, values, other = dist.new_group(backend="gloo"), full(COUNT, 1), full(1, 0).add_(1)
    if RANK == 0:
        work = dist.all_reduce(values, async_op=True)
        assert other.add_(1).item() == 2 and not work.is_completed()
    dist.all_reduce(torch.zeros(1), group=control)
    if RANK == 1:
        work = dist.all_reduce(values, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert work.wait() and holds([values], 2)


def check_a_dropped_tensor_is_not_reused_too_early():
    for keeps_work in (True, False):
        whole = full(2 * COUNT, 0)
        if RANK == 1:
            torch.cuda._sleep(SLEEP_CYCLES)
        work = dist.all_gather_into_tensor(whole, full(COUNT, RANK + 1), async_op=True)
        work = work if keeps_work else None
        others = [full(COUNT, -1) for _ in range(8)]
        dist.barrier()
        assert holds(others, -1) and holds([whole[:COUNT]], 1) and holds([whole[COUNT:]], 2)


def check_waiting_lets_go_of_the_input():
    whole = full(2 * COUNT, 0)
    before = torch.cuda.memory_allocated()
    work = dist.all_gather_into_tensor(whole, full(COUNT, 1), async_op=True)
    assert torch.cuda.memory_allocated() > before
    assert work.wait() and torch.cuda.memory_allocated() == before


def check_a_graph():
    values, parts, out = full(COUNT, 1), [full(COUNT, 0), full(COUNT, 0)], full(COUNT, 0)
    each_kind_of_call(values, parts, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        each_kind_of_call(values, parts, out)
    for start in (1, 3):
        values.fill_(start)
        graph.replay()
        dist.all_reduce(out, async_op=True).wait()
        assert holds([values], 8 * start) and holds(parts, 4 * start) and holds([out], 16 * start)


def check_single_messages_do_not_hold_each_other_up():
    values, out = full(COUNT, RANK), full(COUNT, -1)
    for work in [dist.irecv(out, OTHER), dist.isend(values, OTHER)]:
        work.wait()
    assert holds([out], OTHER)

    for tag in range(20):  # These are more than the backend keeps streams for.
        messages = [full(COUNT, tag), full(COUNT, tag + 1)] if RANK == 0 else [values, out]
        start = dist.isend if RANK == 0 else dist.irecv
        assert all([work.wait() for work in [start(each, OTHER, tag=tag) for each in messages]])
        assert holds(messages[:1], tag) and holds(messages[1:], tag + 1)


def check_a_failure_is_raised_until_a_barrier():
    group, values = dist.new_group(), full(2, 1)
    dist.all_reduce(values, group=group)
    dist.all_reduce(values, dist.ReduceOp.MAX if RANK else dist.ReduceOp.MIN, group)
    assert values.isnan().all()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"until barrier\(\)"):
            dist.all_reduce(values, group=group)
    with pytest.raises(RuntimeError, match="reduction"):
        dist.barrier(group)
    dist.all_reduce(values.fill_(1), group=group)
    assert values.tolist() == [2, 2]


def check_a_timeout_ends_the_wait_on_the_gpu():
    group, values = dist.new_group(), full(2, 1)
    dist.all_reduce(values, group=group)
    dist.barrier(group)
    if RANK == 0:
        group.set_timeout(timedelta(milliseconds=50))
        with pytest.raises(TimeoutError):
            dist.all_reduce(values, group=group, async_op=True).wait(LONG)
        assert values.isnan().all()
    dist.barrier()


def check_a_barrier_of_a_group_with_no_device_waits_for_the_gpu():
    world = dist.group.WORLD
    world.bound_device_id = None  # A new group takes its device from the first.
    group, values = dist.new_group(), full(2, 1)
    world.bound_device_id = DEVICE
    for is_async in (False, True):
        torch.cuda._sleep(SLEEP_CYCLES)
        work = dist.all_reduce(values, group=group, async_op=True)
        if barrier := dist.barrier(group, async_op=is_async):
            barrier.wait()
        assert work.is_completed()
    assert values.tolist() == [4, 4]


def check_a_tensor_on_another_gpu():
    if torch.cuda.device_count() > 1:
        values = torch.ones(2, device=f"cuda:{OTHER}")
        dist.all_reduce(values, async_op=True).wait()
        assert values.tolist() == [2, 2]


if __name__ == "__main__":
    run_checks(globals())
