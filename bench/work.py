"""What a comparison measures, and what it gets back."""

import json
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

MIB = 1 << 20
# The tests whose figure is a rate.
STREAMS = ("bandwidth", "put")
COLLECTIVES = ("allreduce", "allgather", "alltoall", "broadcast", "barrier", "crowded")
# The test `crowded` is an allreduce of so many ranks on the two CPUs.
CROWD = 8
UNITS = ("B", "KiB", "MiB", "GiB")


class RunFailed(Exception):
    """A contender could not be built or run. The text says why."""


@dataclass(frozen=True)
class Job:
    """One launch of a contender."""

    test: str
    payload: str
    sizes: tuple[int, ...]
    seconds: float
    memory: str = "host"

    @property
    def ranks(self) -> int:
        return CROWD if self.test == "crowded" else 2

    @property
    def program_test(self) -> str:
        """Its name in `warpline bench` and mpi_bench."""
        return "allreduce" if self.test == "crowded" else self.test


@dataclass(frozen=True)
class Sample:
    """One row of one launch. Its value is in microseconds; for the test `resident`, in bytes."""

    contender: str
    test: str
    payload: str
    size: int
    value: float
    probe_before_ns: float | None = None
    probe_after_ns: float | None = None
    partial: bool = False
    path: str = ""


class Contender(Protocol):
    """A library with one set of settings."""

    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> dict[str, str]: ...

    def run(self, job: Job) -> list[Sample]:
        """Raises RunFailed."""


def read_samples(contender: str, job: Job, output: str) -> list[Sample]:
    """Reads the JSON lines of `warpline bench` or mpi_bench, among whatever else an MPI prints."""
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('{"')]
    if [row["bytes"] for row in rows] != list(job.sizes):
        raise RunFailed(f"it printed {len(rows)} rows for {len(job.sizes)} sizes")
    samples = [
        Sample(
            contender,
            job.test,
            job.payload,
            row["bytes"],
            row["median_us"],
            row["probe_before_ns"],
            row["probe_after_ns"],
            row.get("partial", False),
            row.get("path", ""),
        )
        for row in rows
    ]
    if job.test == "startup":
        resident = rows[0]["resident_bytes"]
        samples.append(Sample(contender, "resident", job.payload, job.sizes[0], resident))
    return samples


def parse_size(text: str) -> int:
    """Reads 8, 64K, 64 KiB or 1.5MB as `warpline bench` does: units count in 1024s."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?\s*", text.lower())
    if match:
        size = Fraction(match[1]) * 1024 ** " kmg".index(match[2] or " ")
        if size.denominator == 1:
            return int(size)
    raise ValueError(f"'{text}' is not a size such as 8, 64K or 1M")


def format_size(size: int) -> str:
    unit = 0
    while size > 0 and size % 1024 == 0 and unit + 1 < len(UNITS):
        size, unit = size // 1024, unit + 1
    return f"{size} {UNITS[unit]}"
