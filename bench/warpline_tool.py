"""Warpline as a contender: `warpline bench`, with no setting changed but the transport."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import processes
from work import Job, Sample, read_samples

NAME = "warpline"


@dataclass(frozen=True)
class Warpline:
    tool: Path
    name: str = NAME
    settings: dict[str, str] = field(default_factory=dict)

    def run(self, job: Job) -> list[Sample]:
        """Its launcher gives each rank one of the two CPUs that this process is confined to."""
        command = [str(self.tool), "bench", job.program_test, "--json", "--ranks", str(job.ranks)]
        if job.test == "startup":
            command += ["--launched-at", f"{time.monotonic():.9f}"]
        else:
            command += ["--sizes", ",".join(map(str, job.sizes)), "--time", str(job.seconds)]
            command += ["--memory", job.memory] + (["--touch"] if job.payload == "touched" else [])
        output = processes.run(command, self.settings, processes.deadline_s(job))
        return read_samples(self.name, job, output)
