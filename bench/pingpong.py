"""libfabric as a contender through its own fi_pingpong, which sends on the bare endpoint."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import processes
from perftest import await_server, free_port
from work import MIB, Job, RunFailed, Sample

NAME = "fi_pingpong"
# These take an interface as their domain.
SOCKET_PROVIDERS = ("tcp", "net", "udp", "sockets")


def find_program(prefixes: Sequence[Path]) -> Path | None:
    paths = [str(prefix / "bin") for prefix in prefixes] + [os.environ.get("PATH", "")]
    found = shutil.which(NAME, path=os.pathsep.join(paths))
    return Path(found) if found else None


def read_time_us(output: str) -> float:
    """The mean time of one way."""
    rows = [line.split() for line in output.splitlines()]
    if len(rows) < 2 or rows[-2][-2:] != ["usec/xfer", "Mxfers/sec"]:
        raise RunFailed(f"{NAME} gave no result:\n{output}")
    return float(rows[-1][-2])


@dataclass(frozen=True)
class Pingpong:
    provider: str
    program: Path
    cpus: Sequence[int]
    name: str = NAME
    settings: dict[str, str] = field(default_factory=dict)
    latest_us: dict[int, float] = field(default_factory=dict)

    def run(self, job: Job) -> list[Sample]:
        return [Sample(self.name, job.test, job.payload, n, self._time(job, n)) for n in job.sizes]

    def _time(self, job: Job, size: int) -> float:
        """It counts iterations, not time, so each run learns from the last."""
        if size not in self.latest_us:
            self.latest_us[size] = self._launch(job, size, max(10, min(1000, MIB // max(size, 1))))
        for _ in range(2):
            count = max(10, round(job.seconds * 1e6 / (2 * self.latest_us[size])))
            self.latest_us[size] = self._launch(job, size, count)
            if 2 * count * self.latest_us[size] >= job.seconds * 1e6 / 2:
                break
        return self.latest_us[size]

    def _launch(self, job: Job, size: int, count: int) -> float:
        port = free_port()
        options = ["-p", self.provider, "-e", "rdm", "-S", str(size), "-I", str(count)]
        if self.provider in SOCKET_PROVIDERS:
            options += ["-d", "lo"]

        def on_cpu(cpu: int, *more: str) -> list[str]:
            return ["taskset", "-c", str(cpu), str(self.program), *options, *more]

        with processes.Process(on_cpu(self.cpus[1], "-B", str(port)), self.settings) as server:
            await_server(server, port)
            client = on_cpu(self.cpus[0], "-P", str(port), "127.0.0.1")
            output = processes.run(client, self.settings, processes.deadline_s(job))
            server.finish(processes.deadline_s(job))
        return read_time_us(output)
