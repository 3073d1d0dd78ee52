"""Runs one case on two ranks. The arguments are the array library and the case."""

import asyncio
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import warpline

COUNTS = (2, 1 << 20)
MIB = 1 << 20
DELAY_CYCLES = 200_000_000  # About a tenth of a second.


class Foreign:
    """Shows an array as one of some other library's."""

    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


class Torch:
    def __init__(self, rank):
        import torch

        self.torch = torch
        torch.cuda.set_device(rank % torch.cuda.device_count())
        self.new_stream, self.using = torch.cuda.Stream, torch.cuda.stream
        self.delay = lambda: torch.cuda._sleep(DELAY_CYCLES)
        self.of = lambda values: torch.as_tensor(values, device="cuda")
        self.to_host = lambda array: array.cpu().numpy()
        self.synchronize, self.used_bytes = torch.cuda.synchronize, torch.cuda.memory_allocated
        self.join = lambda stream, side: stream.wait_stream(side)

    def other_kinds(self):
        """Returns makers of buffers that the caching allocator of GPU memory does not know."""
        torch = self.torch
        return [
            lambda values: torch.from_numpy(values).clone(),
            lambda values: torch.from_numpy(values).pin_memory(),
            lambda values: torch.as_tensor(Foreign(self.of(values)), device="cuda"),
        ]

    def capture(self, body):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            body(self.torch.cuda.current_stream())
        return graph.replay


class Cupy:
    def __init__(self, rank):
        import cupy

        cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
        spin = cupy.RawKernel(
            'extern "C" __global__ void spin(long long cycles) {'
            "  for (long long start = clock64(); clock64() - start < cycles;) {} }",
            "spin",
        )
        self.new_stream = lambda: cupy.cuda.Stream(non_blocking=True)
        self.using = lambda stream: stream
        self.delay = lambda: spin((1,), (1,), (np.int64(DELAY_CYCLES),))
        self.of, self.to_host = cupy.asarray, cupy.asnumpy
        self.synchronize = cupy.cuda.runtime.deviceSynchronize
        self.used_bytes = cupy.get_default_memory_pool().used_bytes
        self.join = lambda stream, side: stream.wait_event(side.record())
        self.other_kinds = list
        self.cupy = cupy

    def capture(self, body):
        """A blocking stream in the global mode makes the capture that is easiest to break."""
        with self.cupy.cuda.Stream() as stream:
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            body(stream)
            return stream.end_capture().launch


def full(count, value):
    return gpu.of(np.full(count, value, np.float32))


def late(count, value):
    """An array that gets its value only after a delay on the current stream."""
    array = full(count, 0)
    array += 0  # Loading the kernel would wait for the delay.
    gpu.delay()
    array += value
    return array


def holds(array, value):
    return bool((gpu.to_host(array) == value).all())


def eventually(condition):
    deadline = time.monotonic() + 2
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def warm_up(stream):
    """The first operations of a port wait for the GPU, which would hide a fault in the order."""
    values = full(COUNTS[1], 0)
    values += 0
    gpu.delay()
    comm.allreduce(values, stream=stream)
    (comm.recv if RANK else comm.send)(values, OTHER, stream=stream)
    comm.synchronize_port()


def messages():
    for stream in (None, gpu.new_stream()):
        for count in COUNTS:
            with gpu.using(stream) if stream is not None else nullcontext():
                out, on_host = late(count, -1), np.zeros(count, np.float32)
                sends = [comm.isend(late(count, RANK + 1), OTHER, tag) for tag in (0, 1)]
                assert comm.recv(out, OTHER).nbytes == 4 * count
                comm.recv(on_host, OTHER, 1)
                for sent in sends:
                    sent.wait()
                assert holds(out, OTHER + 1) and (on_host == OTHER + 1).all()
    with pytest.raises(warpline.Error, match="not contiguous"):
        comm.send(full(4, 0)[::2], OTHER)


def collectives(stream=None):
    for count in COUNTS:
        values, gathered = late(count, RANK + 1), full(2 * count, 0)
        comm.allreduce(values, stream=stream)
        values += RANK
        comm.allgather(values, gathered, stream=stream)
        assert holds(gathered[:count], 3) and holds(gathered[count:], 4)
        comm.broadcast(values, root=1, stream=stream)
        assert holds(values, 4)
    out, received = full(4, 0), gpu.of(np.zeros(2, np.int64))
    lists = {
        "input_counts": gpu.of(np.full(2, RANK + 1)),
        "output_counts": [2, 2],
        "received_counts": received,
    }
    comm.alltoallv(full(4, RANK + 1), out, **lists, stream=stream)
    assert holds(out, [1, 0, 2, 2]) and holds(received, [1, 2])


def stream_collectives():
    stream = gpu.new_stream()
    with gpu.using(stream):
        collectives(stream)


def windows():
    region, word = warpline.Region.allocate(4096, gpu=True), np.zeros(1, np.uint64)
    with warpline.Window(comm, region) as window, warpline.Window(comm, word) as words:
        pages = warpline.Layout.pages([3, 1], 1024)
        landed = warpline.Signal(0, window=words)
        window.put(gpu.of(np.full(2048, RANK + 1, np.uint8)), OTHER, remote=pages, signal=landed)
        comm.wait_word(word, 1, source=OTHER)
        assert holds(gpu.of(region), np.repeat([0, OTHER + 1] * 2, 1024))
        comm.barrier()

        stream = gpu.new_stream()
        with gpu.using(stream):
            out = full(4, 0)
            window.put(late(4, RANK + 5), OTHER, 16, signal=warpline.Signal(0), stream=stream)
            comm.wait_word(region, 1, source=OTHER, stream=stream)
            window.get(out, OTHER, 16, stream=stream)
            assert holds(out, RANK + 5)
        comm.barrier()


def streams():
    stream = gpu.new_stream()
    for count in COUNTS:
        if RANK == 0:
            with gpu.using(stream):
                comm.send(late(count, 7), 1, stream=stream)
            gc.collect()
        else:
            with gpu.using(stream):
                out = full(count, 0)
                assert comm.recv(out, 0, stream=stream) is None
                out += 1
                assert holds(out, 8)
    comm.synchronize_port()


def channels():
    stream = gpu.new_stream()
    with gpu.using(stream):
        array = full(1000, 0)
        end = warpline.End.send(array, 1) if RANK == 0 else warpline.End.recv(array, 0)
        with warpline.Channel.create(comm, [end])[0] as channel:
            for step in range(1, 5):
                if RANK == 0:
                    gpu.delay()
                    array += 1
                channel.fire(stream=stream if step > 2 else None)
                assert holds(array, step)
            comm.barrier()


def factors():
    stream = gpu.new_stream()
    with gpu.using(stream):
        for on in (None, stream):
            for count in COUNTS:
                values = full(count, RANK + 1)
                comm.allreduce(values, factor=late(1, 5) if RANK else 3, max_sms=4, stream=on)
                assert holds(values, 13)
            pairs = gpu.of(np.full(3, 1 + 2j * RANK, np.complex64))
            comm.allreduce(pairs, factor=0.5, stream=on)
            assert holds(pairs, 1 + 1j)


def groups():
    """Both ranks send first, which would deadlock outside a group."""
    stream, mine, theirs = gpu.new_stream(), full(COUNTS[1], RANK), full(COUNTS[1], 0)
    warm_up(stream)
    region, landed = warpline.Region.allocate(16, gpu=True), warpline.Signal(0)
    with warpline.Window(comm, region) as window, warpline.Group(comm) as group:
        group.send(mine, OTHER, max_sms=8).recv(theirs, OTHER)
        group.put(window, full(2, 7), OTHER, 8, signal=landed).signal(window, OTHER, landed)
        group.wait_word(region, 2, source=OTHER)
        gpu.delay()
        mine += 1
        group.enqueue(stream)
        stream.synchronize()
        assert holds(theirs, OTHER + 1)
        assert gpu.to_host(gpu.of(region))[8:].view(np.float32).tolist() == [7, 7]
        mine += 1
        group.start(stream)
        group.wait(stream)
        stream.synchronize()
        assert holds(theirs, OTHER + 2)

        def step(captured):
            nonlocal mine
            mine += 1
            group.enqueue(captured)

        replay = gpu.capture(step)
        for count in (3, 4):
            replay()
            assert holds(theirs, OTHER + count)
        comm.barrier()
    warpline.Group(comm).send(mine, OTHER).prepare()


def selections():
    stream, first, second, out = gpu.new_stream(), full(4, 1), full(4, 2), full(8, 0)
    sender = warpline.End.send(first, 1).selecting(2, [second])
    end = warpline.End.recv(out, 0) if RANK else sender
    with warpline.Channel.create(comm, [end])[0] as channel, gpu.using(stream):
        if RANK == 0:
            chosen = np.zeros(49, np.int64)
            chosen[:7] = 2, 1, 0, 8, 0, 4, 4
            channel.fire(selection=gpu.of(chosen), stream=stream)
        else:
            completion = gpu.of(np.zeros(4, np.int64))
            channel.fire(completion=completion, stream=stream)
            assert holds(out[:4], [2, 2, 1, 0]) and holds(completion[2], 12)
        stream.synchronize()
        comm.barrier()


def batches():
    """The ranks name two comms in opposite orders, and drop arrays before the batch has ended."""
    stream, count = gpu.new_stream(), COUNTS[1]
    warm_up(stream)
    with comm.split(0) as second, gpu.using(stream):
        outs, totals = [full(count, 0), full(count, 0)], [full(9, RANK + 1), full(9, RANK + 2)]
        with warpline.batch():
            for which in (RANK, OTHER):
                each = (comm, second)[which]
                each.send(full(count, 10 * which + RANK), OTHER, stream=stream)
                each.recv(outs[which], OTHER, stream=stream)
                each.allreduce(totals[which], stream=stream)
            others = [full(count, -1) for _ in range(4)]
        assert holds(outs[0], OTHER) and holds(outs[1], 10 + OTHER) and holds(others[0], -1)
        assert holds(totals[0], 3) and holds(totals[1], 5)
        second.barrier()


def own_stream():
    """Arrays are made on the current stream, and used on another."""
    side = gpu.new_stream()
    warm_up(side)
    for current in (None, gpu.new_stream()):
        with gpu.using(current) if current is not None else nullcontext():
            values = late(100, RANK + 1)
            comm.allreduce(values, stream=side)
            side.synchronize()
            assert holds(values, 3)

            end = warpline.End.recv(values, 0) if RANK else warpline.End.send(values, 1)
            with warpline.Channel.create(comm, [end])[0] as channel:
                if RANK == 0:
                    gpu.delay()
                    values += 1
                channel.fire(stream=side)
                side.synchronize()
                assert holds(values, 4)
                comm.barrier()


def dropped_buffers():
    """The sender drops each buffer while its send is pending, and allocates more like it."""
    side = gpu.new_stream()
    warm_up(side)
    for make in [gpu.of, np.copy, *gpu.other_kinds()]:
        sevens, out = np.full(MIB // 4, 7, np.float32), np.zeros(MIB // 4, np.float32)
        if RANK == 0:
            values = make(sevens)
            with gpu.using(side):
                gpu.delay()
            comm.send(values, 1, stream=side)
            del values
            time.sleep(0.02)  # The reaper has looked at it by then.
            others = [make(out) for _ in range(4)]
            gpu.synchronize()
            del others
        else:
            comm.recv(out, 0)
            assert (out == 7).all()

    before, on_gpu, on_host = gpu.used_bytes(), full(MIB, 1), np.ones(8)
    alive = weakref.ref(on_host)
    comm.allreduce(on_gpu, stream=side)
    comm.broadcast(on_host, stream=side)
    del on_gpu, on_host
    side.synchronize()
    assert eventually(lambda: alive() is None and gpu.used_bytes() <= before)


def torch_memory():
    torch, side = gpu.torch, gpu.new_stream()
    warm_up(side)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for stream in (torch.cuda.current_stream(), side):
        values = torch.ones(16 * MIB, device="cuda", requires_grad=True)
        with torch.inference_mode():
            out = torch.empty_like(values)
        comm.allreduce(values, out, stream=stream)
        torch.cuda.synchronize()
        del values, out
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == before

    ones, total = full(4 * MIB, 1), full(4 * MIB, 0)

    def layers(stream):
        for _ in range(12):
            temporary = ones * (RANK + 1)
            comm.allreduce(temporary, stream=stream)
            total.add_(temporary)

    before = torch.cuda.memory_reserved()
    replay = gpu.capture(layers)
    assert torch.cuda.memory_reserved() - before < 3 * ones.nbytes  # Two are alive at a time.
    replay()
    assert holds(total, 36)


def failure():
    stream, values, on_host = gpu.new_stream(), full(100, 1), np.ones(1)
    comm.recv(full(1, 0), OTHER, stream=stream, timeout=0.1)
    stream.synchronize()
    alive = weakref.ref(on_host)
    for _ in range(2):
        with pytest.raises(warpline.TimeoutError, match="check_port"):
            comm.send(on_host, OTHER, stream=stream)
    del on_host
    assert alive() is None
    with pytest.raises(warpline.TimeoutError):
        comm.synchronize_port()
    comm.check_port()
    comm.barrier()

    closing = pytest.raises(warpline.TimeoutError) if RANK == 0 else nullcontext()
    with closing, comm.split(0) as part:
        part.allreduce(values, stream=stream)
        stream.synchronize()
        assert holds(values, 2)
        if RANK == 0:
            part.allreduce(values, stream=stream, timeout=0.1)
            stream.synchronize()
            assert (gpu.to_host(values).view(np.uint8) == 0xFF).all()
        comm.barrier()


def graph():
    short, long, total = full(100, 0), full(COUNTS[1], 0), full(100, 0)
    short += 0
    comm.open_port()

    def step(stream):
        for values in (short, long):
            if RANK == 0:
                values += 1
            (comm.recv if RANK else comm.send)(values, OTHER, stream=stream)
        comm.allreduce(short, total, stream=stream)
        with pytest.raises(warpline.Error, match="being captured"):
            comm.send(short, OTHER)

    replay = gpu.capture(step)
    for count in range(1, 9):
        replay()
        assert holds(short, count) and holds(long, count) and holds(total, 2 * count)


def graph_and_streams():
    """A capture survives streams that are not in it, and its graph keeps what it must."""
    side, outside = gpu.new_stream(), gpu.new_stream()
    warm_up(side)
    counts, total, out = full(100, 0), full(100, 0), full(MIB, 0)
    before = gpu.used_bytes()
    dropped = [full(MIB, RANK + 1)]

    def step(stream):
        nonlocal counts
        counts += 1
        comm.allreduce(counts, total, stream=side)
        gpu.join(stream, side)
        with gpu.using(outside):
            comm.allreduce(dropped[0], out, stream=stream)

    replay = gpu.capture(step)
    dropped.clear()
    time.sleep(0.02)  # The reaper has looked at it by then.
    assert gpu.used_bytes() >= before + out.nbytes
    for count in (1, 2):
        replay()
        assert holds(total, 2 * count) and holds(out, 3)
    del replay
    gc.collect()
    gpu.synchronize()
    assert eventually(lambda: gpu.used_bytes() < before + out.nbytes)


def beside_a_capture():
    """A thread sends while another captures a graph that has no communication in it."""
    side = gpu.new_stream()
    warm_up(side)
    if RANK == 1:
        for tag in range(3):
            out = full(COUNTS[1], 0)
            comm.recv(out, 0, tag)
            assert holds(out, 7)
        return
    counts, on_host = full(8, 0), np.full(COUNTS[1], 7, np.float32)
    values = late(COUNTS[1], 7)

    def send():
        comm.send(values, 1, 0, stream=side)
        comm.send(values, 1, 1)
        comm.send(on_host, 1, 2, stream=side)
        time.sleep(0.05)  # The reaper queries its events meanwhile.

    def step(stream):
        nonlocal counts
        counts += 1
        with ThreadPoolExecutor(1) as pool:
            pool.submit(send).result()
        counts += 1

    replay = gpu.capture(step)
    replay()
    assert holds(counts, 2)


def other_threads():
    """Neither a new thread nor the library's own has chosen a GPU."""

    async def exchange(mine, out):
        await asyncio.gather(comm.isend(mine, OTHER), comm.irecv(out, OTHER))
        await comm.iallreduce(mine)

    for count in COUNTS:
        mine, out = late(count, RANK + 1), full(count, 0)
        asyncio.run(exchange(mine, out))
        assert holds(out, OTHER + 1) and holds(mine, 3)
    comm.open_port()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(comm.allreduce, mine, stream=gpu.new_stream()).result()
    comm.synchronize_port()
    assert holds(mine, 6)


def queries():
    values = full(COUNTS[1], 1)
    info = comm.query_path(values, OTHER)
    assert "host memory" in comm.query_path(values, OTHER, receiver="host").rejected
    (comm.recv if RANK else comm.send)(values, OTHER)
    assert info.path == "cuda_ipc/direct"
    assert [each.path for each in comm.counters()] == [info.path]


def jax_sends():
    import jax
    import jax.numpy as jnp

    @jax.jit
    def slowly(ones):
        return jax.lax.fori_loop(0, 200, lambda _, x: x @ ones / len(ones), ones) * (RANK + 2)

    values, out = slowly(jnp.ones((1024, 1024))), np.zeros((1024, 1024), np.float32)
    assert next(iter(values.devices())).platform == "gpu"
    sent = comm.isend(values, OTHER)
    comm.recv(out, OTHER)
    sent.wait()
    assert (out == OTHER + 2).all()
    with pytest.raises(warpline.Error, match="read-only"):
        comm.recv(values, OTHER)

    comm.open_port()
    for stream, expected in [(None, 3), (0, 4)]:
        comm.broadcast(out if RANK else values + (expected - 2), stream=stream)
        comm.synchronize_port()
        assert RANK == 0 or (out == expected).all()


def first_use():
    """The library has only been imported, so the process has no CUDA context."""
    comm.open_port()
    assert warpline.Region.allocate(8, gpu=True).nbytes == 8
    values = np.full(8, RANK + 1)
    comm.broadcast(values, stream=0)
    comm.synchronize_port()
    assert (values == 1).all()
    comm.barrier()


def closing_after_a_reset():
    first_use()
    assert ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0) == 0
    comm.close()


def exit_with_a_graph():
    """Python exits with an open comm, and with a graph that has a buffer."""
    global replay
    values = full(100, 1)
    warm_up(gpu.new_stream())
    replay = gpu.capture(lambda stream: comm.allreduce(values, stream=stream))
    replay()
    assert holds(values, 2)
    comm.barrier()


faulthandler.register(signal.SIGTERM, chain=True)  # A rank that hangs then shows where.
library, case = sys.argv[1], globals()[sys.argv[2]]
comm = warpline.init()
RANK, OTHER = comm.rank, 1 - comm.rank
importlib.import_module(library)
if case not in (first_use, closing_after_a_reset, jax_sends):
    gpu = {"torch": Torch, "cupy": Cupy}[library](RANK)
if case in (closing_after_a_reset, exit_with_a_graph):
    case()
else:
    with comm:
        case()
        comm.synchronize_port()
        comm.barrier()
os.write(1, b"done\n")
