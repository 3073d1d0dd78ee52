"""UCX as a contender through its own ucx_perftest, which can use GPU memory and needs no MPI."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import processes
from work import MIB, STREAMS, Job, RunFailed, Sample

TESTS = {
    "latency": "tag_lat",
    "bandwidth": "tag_bw",
    "put-latency": "ucp_put_lat",
    "put": "ucp_put_bw",
}
FULL_WINDOW = 64
SERVER_WAIT_S = 5
RUN_TIMEOUT_S = 30
# A first run that is shorter than this shows UCX cold, and serves only to size the next.
SHORTEST_RUN_US = 3000
CUDA_RUNTIME_FOLDER = "/usr/local/cuda/lib64"
TCP_LISTEN = "0A"

CONFIGURATIONS = {
    "ucx": {},
    # Small GPU messages then go by CUDA IPC, in one copy, rather than through the host in two.
    "ucx-rndv": {"UCX_RNDV_THRESH": "0"},
    "ucx-tcp": {"UCX_TLS": "tcp,cuda_copy"},
}


def find_programs(prefixes: Sequence[Path]) -> list[Path]:
    paths = [str(prefix / "bin") for prefix in prefixes] + [os.environ.get("PATH", "")]
    found = (shutil.which("ucx_perftest", path=path) for path in paths)
    return list(dict.fromkeys(Path(program).resolve() for program in found if program))


def configurations(program: Path) -> dict[str, dict[str, str]]:
    """The environment of each configuration, by name. It lets a moved copy of UCX run."""
    shared = {"UCX_NET_DEVICES": "lo", "UCX_WARN_UNUSED_ENV_VARS": "n"}
    libraries = program.parent.parent / "lib"
    if (libraries / "ucx").is_dir():
        folders = [str(libraries), os.environ.get("LD_LIBRARY_PATH"), CUDA_RUNTIME_FOLDER]
        shared["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        shared["UCX_MODULE_DIR"] = str(libraries / "ucx")
    return {name: shared | settings for name, settings in CONFIGURATIONS.items()}


def window_for(memory: str, size: int) -> int:
    """As in `warpline bench`."""
    window_bytes = 64 * MIB * (FULL_WINDOW if memory == "cuda" else 1)
    return max(1, min(FULL_WINDOW, window_bytes // max(size, 1)))


def read_times_us(test: str, output: str) -> dict[int, float]:
    """The time for each message, by size, from the CSV of a batch whose lines are named by size."""
    times = {}
    for line in output.splitlines():
        fields = line.split(",")
        if len(fields) == 9 and fields[0].isdigit():
            median_us, overall_us, per_second = (float(fields[i]) for i in (2, 4, 8))
            if test not in STREAMS:
                times[int(fields[0])] = min(median_us, overall_us)
            else:
                # A stream's median is the time to post a send, so only the mean means anything.
                # Below a microsecond the rate has more digits than the time.
                times[int(fields[0])] = overall_us if overall_us >= 1 else 1e6 / per_second
    return times


def free_port() -> int:
    with socket.socket() as handle:
        handle.bind(("127.0.0.1", 0))
        return int(handle.getsockname()[1])


def is_listening(port: int) -> bool:
    """Asks the kernel, because the server would take a trial connection for its one client."""
    rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
    return any(row[1].endswith(f":{port:04X}") and row[3] == TCP_LISTEN for row in rows)


def await_server(server: processes.Process, port: int) -> None:
    """Some sandboxes list no sockets, so in the end a server that is alive counts as ready."""
    end = time.monotonic() + SERVER_WAIT_S
    while server.running() and not is_listening(port) and time.monotonic() < end:
        time.sleep(0.01)
    if not server.running():
        server.finish(0)
        raise RunFailed("the server ended before its client came")


@dataclass(frozen=True)
class Perftest:
    name: str
    settings: dict[str, str]
    program: Path
    cpus: Sequence[int]
    latest_us: dict[tuple[str, int], float] = field(default_factory=dict)

    def run(self, job: Job) -> list[Sample]:
        guessed = {size: self._iterations(job, size) for size in job.sizes}
        is_first = (job.test, job.sizes[0]) not in self.latest_us
        samples = self._measure(job)
        if is_first and any(guessed[s.size] * s.value < SHORTEST_RUN_US for s in samples):
            return self._measure(job)
        return samples

    def _measure(self, job: Job) -> list[Sample]:
        with tempfile.TemporaryDirectory() as folder:
            batch = Path(folder) / "batch"
            batch.write_text("".join(self._batch_line(job, size) for size in job.sizes))
            output = self._run_batch(batch, job)
        times = read_times_us(job.test, output)
        if missing := [size for size in job.sizes if size not in times]:
            raise RunFailed(f"ucx_perftest gave no result for {missing[0]} bytes:\n{output}")
        self.latest_us.update({(job.test, size): times[size] for size in job.sizes})
        return [Sample(self.name, job.test, job.payload, size, times[size]) for size in job.sizes]

    def _iterations(self, job: Job, size: int) -> int:
        """It counts iterations, not time, so each run after the first learns from the last."""
        least = 10 * window_for(job.memory, size) if job.test in STREAMS else 100
        if time_us := self.latest_us.get((job.test, size)):
            iteration_us = time_us * (1 if job.test in STREAMS else 2)
            return max(least, round(job.seconds * 1e6 / iteration_us))
        return max(least, min(2000, 1024 * MIB // size))

    def _batch_line(self, job: Job, size: int) -> str:
        count = self._iterations(job, size)
        window = f" -O {window_for(job.memory, size)}" if job.test in STREAMS else ""
        return f"{size} -t {TESTS[job.test]} -s {size} -n {count} -w {count // 2}{window}\n"

    def _run_batch(self, batch: Path, job: Job) -> str:
        port = free_port()
        options = ["-b", str(batch), "-m", job.memory, "-p", str(port), "-f", "-v"]
        serve = [str(self.program), *options, "-c", str(self.cpus[1])]
        connect = [str(self.program), "127.0.0.1", *options, "-c", str(self.cpus[0])]
        timeout_s = RUN_TIMEOUT_S + 4 * job.seconds * len(job.sizes)
        with processes.Process(serve, self.settings) as server:
            await_server(server, port)
            return processes.run(connect, self.settings, timeout_s)
