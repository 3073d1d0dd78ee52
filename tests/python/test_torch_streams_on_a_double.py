"""The order in which the backend puts CUDA tensors' operations on streams. It needs no GPU."""

import weakref
from datetime import timedelta

import pytest

import warpline

torch = pytest.importorskip("torch", reason="needs PyTorch")
dist = torch.distributed

from torch_streams_double import Gpu, GpuTensor  # noqa: E402
from warpline.torch._backend import Backend  # noqa: E402
from warpline.torch._gpu import GpuQueue  # noqa: E402

BRIEF = timedelta(milliseconds=5)


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


@pytest.fixture
def backend(gpu):
    made = Backend(dist.HashStore(), 0, 1, timedelta(seconds=10))
    made._gpu = GpuQueue(gpu, torch.device("cpu"))
    yield made
    gpu.end_all()
    made.shutdown()


def plain():
    return torch.ones(4).as_subclass(GpuTensor)


def strided():
    return torch.ones(4)[::2].as_subclass(GpuTensor)


def options(kind=dist.AllreduceOptions, **members):
    made = kind()
    for name, value in {"asyncOp": False, **members}.items():
        setattr(made, name, value)
    return made


def are_in_order(operations):
    pairs = zip(operations, operations[1:], strict=False)
    return all(earlier in later.follows for earlier, later in pairs)


@pytest.mark.parametrize("tensor", [plain, strided])
def test_a_blocking_call_goes_on_the_current_stream(gpu, backend, tensor):
    for stream in (gpu.current, torch.cuda.Stream(), gpu.current):
        gpu.operations.clear()
        with gpu.on(stream):
            assert backend.allreduce([tensor()], options()) is None
        names = ["allreduce"] if tensor is plain else ["copy", "allreduce", "copy"]
        assert [(each.name, each.stream) for each in gpu.operations] == [(n, stream) for n in names]


@pytest.mark.parametrize("wait", [lambda work: work.wait(), lambda work: work.get_future().wait()])
def test_an_asynchronous_call_runs_beside_the_current_stream(gpu, backend, wait):
    gpu.compute()
    work = backend.allreduce([strided()])
    own = list(gpu.operations)
    backend.allreduce([plain()])
    assert are_in_order(own) and gpu.compute().follows == {own[0]} and not work.is_completed()
    with gpu.on(torch.cuda.Stream()):
        wait(work)
        assert gpu.compute().follows == set(own)


@pytest.mark.parametrize("first", [plain, strided])
@pytest.mark.parametrize("second", [plain, strided])
@pytest.mark.parametrize("are_async", [(True, True), (True, False), (False, True)])
def test_collectives_and_their_copies_keep_their_order(gpu, backend, first, second, are_async):
    for tensor, is_async in zip((first, second), are_async, strict=True):
        backend.allreduce([tensor()], options(asyncOp=is_async))
    assert len(gpu.named("allreduce")) == 2 and are_in_order(gpu.operations)


def test_only_messages_that_could_match_alike_follow_each_other(gpu, backend):
    for _ in range(2):
        backend.recv([plain()], 0, 0)
        backend.send([plain()], 0, 0)
        backend.send([plain()], 0, 1)
        backend.allreduce([plain()])
    first, second = gpu.operations[:4], gpu.operations[4:]
    assert [each.follows for each in first] == [set()] * 4
    assert [each.follows for each in second] == [{each} for each in first]


def test_a_batch_starts_together_and_keeps_its_messages_order(gpu, backend):
    backend.send([plain()], 0, 0)
    backend.start_coalescing()
    assert backend.send([plain()], 0, 0) is backend.recv([strided()], 0, 0) is None
    assert len(gpu.operations) == 1
    work = backend.end_coalescing()
    backend.send([plain()], 0, 0)
    sends, (recv,) = gpu.named("send"), gpu.named("recv")
    assert are_in_order(sends) and sends[1] not in recv.follows and recv not in sends[1].follows
    assert work.wait() and gpu.compute().follows == {*sends[:2], recv, *gpu.named("copy")}


def test_streams_are_reused_only_when_they_are_idle(gpu, backend):
    for tag in range(10):
        backend.recv([plain()], 0, tag)
    assert len({each.stream for each in gpu.operations}) == 10
    for tag in range(10, 100):
        gpu.end_all()
        backend.recv([plain()], 0, tag)
    assert len({each.stream for each in gpu.operations}) == 10


def test_a_work_keeps_its_tensors_until_their_stream_has_waited(gpu, backend):
    for waiter in (gpu.current, torch.cuda.Stream(), None):
        input = plain()
        alive, address = weakref.ref(input), input.data_ptr()
        work = backend.all_gather_single(plain(), input)
        recorded = gpu.operations[-1].stream.recorded
        recorded.clear()
        del input
        assert alive() is not None
        if waiter is not None:
            with gpu.on(waiter):
                work.wait()
        assert (alive() is None) == (waiter is gpu.current)
        del work
        assert alive() is None and (address in recorded) == (waiter is not gpu.current)


def test_no_event_crosses_the_edge_of_a_capture(gpu, backend):
    def step():
        gpu.operations.clear()
        backend.allreduce([strided()], options())
        backend.allreduce([plain()]).wait()
        backend.send([plain()], 0, 0).wait()
        backend.allreduce([strided()]).get_future().wait()
        assert are_in_order(gpu.operations)
        return {each.stream.capture for each in gpu.operations}

    for _ in range(2):
        assert step() == {None}
        with gpu.capturing():
            assert step() == {gpu.capture}


def test_each_collective_of_a_refused_call_is_forfeited(gpu, backend):
    with pytest.raises(warpline.Error, match="no reduction BXOR"):
        bitwise = options(dist.AllreduceCoalescedOptions, reduceOp=dist.ReduceOp.BXOR)
        backend.allreduce_coalesced([plain(), plain()], bitwise)
    assert [each.name for each in gpu.operations] == ["forfeit"] * 2

    gpu.operations.clear()
    gpu.refused = "broadcast"
    backend.start_coalescing()
    backend.send([plain()], 0, 0)
    for start in (backend.allreduce, backend.broadcast, backend.allreduce):
        start([plain()])
    with pytest.raises(warpline.Error, match="broadcast was refused"):
        backend.end_coalescing()
    assert [each.name for each in gpu.operations] == ["forfeit"] * 3


def test_a_wait_with_a_timeout_blocks_and_raises_the_failure(gpu, backend):
    work = backend.allreduce([plain()])
    with pytest.raises(TimeoutError):
        work.wait(BRIEF)
    gpu.end_all()
    gpu.failure = warpline.PeerLostError("lost")
    assert work.wait() and gpu.failure is not None
    for _ in range(2):
        with pytest.raises(warpline.PeerLostError):
            work.wait(BRIEF)
    assert gpu.failure is None and not work.is_success()


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_barrier_waits_for_collectives_and_not_for_messages(gpu, backend, is_bound):
    backend._is_bound = is_bound
    backend.allreduce([strided()])
    awaited = list(gpu.operations)
    backend.recv([plain()], 0, 0)
    work = backend.barrier()
    with pytest.raises(TimeoutError):
        work.wait(BRIEF)
    gpu.failure = warpline.PeerLostError("lost")
    for operation in awaited + gpu.named("barrier"):
        operation.has_ended = True
    with pytest.raises(warpline.PeerLostError):
        work.wait()
    assert len(gpu.named("barrier")) == is_bound and gpu.failure is None


def test_a_barrier_waits_for_a_collective_on_another_stream(gpu, backend):
    backend.allreduce([plain()])
    with gpu.on(torch.cuda.Stream()):
        backend.allreduce([plain()], options())
    work = backend.barrier()
    with pytest.raises(TimeoutError):
        work.wait(20 * BRIEF)
    gpu.end_all()
    assert work.wait()


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_the_host_does_not_wait_for_a_captured_event(gpu, backend, is_bound, is_async):
    backend._is_bound = is_bound
    with gpu.capturing():
        with pytest.raises(warpline.Error, match="cannot be captured"):
            backend.allreduce([plain()]).wait(BRIEF)
        with pytest.raises(warpline.Error, match="cannot be captured"):
            backend.barrier(options(dist.BarrierOptions, asyncOp=is_async)).wait()


def test_closing_waits_for_each_stream(gpu, backend, monkeypatch):
    with gpu.on(torch.cuda.Stream()):
        backend.allreduce([plain()], options())
    backend.send([plain()], 0, 0)
    gpu.compute()
    awaited = []
    monkeypatch.setattr(backend._gpu, "wait_for", lambda events, seconds: awaited.extend(events))
    backend.shutdown()
    assert set().union(*(event.cuda_event for event in awaited)) == set(gpu.operations)
