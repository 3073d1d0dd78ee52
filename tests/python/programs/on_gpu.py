"""Runs one case on two ranks. The arguments are the array library and the case."""

import asyncio
import faulthandler
import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import warpline

COUNTS = (2, 1 << 20)
DELAY_CYCLES = 200_000_000  # About a tenth of a second.


class Torch:
    def __init__(self, rank):
        import torch

        self.torch = torch
        torch.cuda.set_device(rank % torch.cuda.device_count())
        self.new_stream, self.using = torch.cuda.Stream, torch.cuda.stream
        self.delay = lambda: torch.cuda._sleep(DELAY_CYCLES)
        self.of = lambda values: torch.as_tensor(values, device="cuda")
        self.to_host = lambda array: array.cpu().numpy()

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

    def capture(self, body):
        with self.new_stream() as stream:
            stream.begin_capture()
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


def failure():
    comm.recv(full(1, 0), OTHER, stream=gpu.new_stream(), timeout=0.1)
    with pytest.raises(warpline.TimeoutError):
        comm.synchronize_port()
    comm.check_port()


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


faulthandler.register(signal.SIGTERM, chain=True)  # A rank that hangs then shows where.
with warpline.init() as comm:
    RANK, OTHER = comm.rank, 1 - comm.rank
    gpu = {"torch": Torch, "cupy": Cupy, "jax": lambda rank: None}[sys.argv[1]](RANK)
    if gpu is not None:
        assert holds(full(1, 1), 1)  # This thread now has its GPU.
    globals()[sys.argv[2]]()
    comm.synchronize_port()
    comm.barrier()
os.write(1, b"done\n")
