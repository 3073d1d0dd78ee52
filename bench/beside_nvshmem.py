"""Runs Warpline and NVSHMEM in turn on work that the GPU starts, and prints the ratios."""

import argparse
import json
import os
import shlex
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import processes
from mpi_peers import BUILD_TIMEOUT_S, COMPILE, EVERY_PEER, ROOT, SHARED_LOOPS, mca
from tables import aligned, number
from work import RunFailed, format_size, parse_size

# NVSHMEM has no timeouts, and ending a process in mid-kernel can harm the other clients of MPS. So
# the form that asks most of it comes last.
STARTERS = ("stream", "kernel", "allreduce", "halo", "graph")
HALO_CELLS = 100
PEER = "nvshmem"
ON_A_SHARE = "channel, same share"
SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"

PEER_SETTINGS = {
    **EVERY_PEER,
    **mca(pml="ob1", btl="self,vader"),  # MPI only starts the job and keeps the ranks in step.
    "NVSHMEM_REMOTE_TRANSPORT": "none",
    "NVSHMEM_DISABLE_NCCL": "1",
    # Ranks on one GPU may wait for each other only if their shares add up to 100 at most.
    SHARE: "50",
}


@dataclass(frozen=True)
class Run:
    starter: str
    contender: str
    command: list[str]
    settings: dict[str, str]


@dataclass(frozen=True)
class Reading:
    median_us: float
    cpu_share: float
    path: str


# By starter, size and contender.
Readings = dict[tuple[str, int, str], list[Reading]]


def build_peer(prefix: Path, architecture: str, program: Path) -> None:
    def ask_mpi(what: str) -> list[str]:
        return shlex.split(processes.run(["mpicc", f"--showme:{what}"], {}, 30))

    includes = [ROOT / "tools", prefix / "include", *ask_mpi("incdirs")]
    command = ["nvcc", *COMPILE, "-rdc=true", f"-arch={architecture}"]
    command += [f"-I{folder}" for folder in includes]
    command += [str(ROOT / "bench" / "nvshmem_bench.cu"), str(SHARED_LOOPS / "probe.cpp")]
    command += [f"-L{folder}" for folder in (prefix / "lib", *ask_mpi("libdirs"))]
    command += ["-lnvshmem_device", "-l:libnvshmem_host.so.3", "-lmpi", "-lrt", "-o", str(program)]
    program.parent.mkdir(parents=True, exist_ok=True)
    processes.run(command, {}, BUILD_TIMEOUT_S)


def own_forms(starter: str) -> dict[str, list[str]]:
    if starter == "allreduce":
        return {"warpline": ["allreduce", "--from", "stream"]}
    if starter == "halo":
        halo = ["halo", "--compute", "0", "--from"]
        return {
            "channel": [*halo, "graph", "--channel"],
            "tagged": [*halo, "graph"],
            "host": [*halo, "host"],
        }
    latency = ["latency", "--from", starter, "--compute", "0"]
    return {"channel": [*latency, "--channel"], "tagged": latency}


def sizes_of(starter: str, sizes: list[int]) -> list[int]:
    return [HALO_CELLS] if starter == "halo" else sizes


def name_row(starter: str, size: int) -> str:
    return starter if starter == "halo" else f"{starter} {format_size(size)}"


def runs_of(starter: str, options: argparse.Namespace, program: Path | None) -> list[Run]:
    sizes = [str(size) for size in sizes_of(starter, options.sizes)]
    ours = [str(options.build / "bin" / "warpline"), "bench", "--memory", "cuda", "--json"]
    ours += ["--sizes", ",".join(sizes), "--time", str(options.seconds)]
    runs = [Run(starter, name, ours + more, {}) for name, more in own_forms(starter).items()]
    if starter == "halo":  # Its many blocks feel the share of the GPU that NVSHMEM is kept to.
        share = {SHARE: os.environ.get(SHARE, PEER_SETTINGS[SHARE])}
        runs.append(Run(starter, ON_A_SHARE, runs[0].command, share))
    if program is not None:
        settings = {name: os.environ.get(name, value) for name, value in PEER_SETTINGS.items()}
        folders = [str(options.nvshmem.resolve() / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
        settings["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        theirs = ["mpirun", "-n", "2", "--oversubscribe", "--bind-to", "none", str(program)]
        runs.append(Run(starter, PEER, [*theirs, starter, str(options.seconds), *sizes], settings))
    return runs


def try_measure(run: Run, timeout_s: float, readings: Readings) -> bool:
    """Keeps the rows that a run printed before it failed."""
    output = ""
    try:
        with processes.Process(run.command, run.settings) as process:
            try:
                process.finish(timeout_s)
            finally:
                output = process.output()
        return True
    except RunFailed as failure:
        print(f"{run.starter}, {run.contender}: {failure}", file=sys.stderr, flush=True)
        return False
    finally:
        for row in (json.loads(line) for line in output.splitlines() if line.startswith('{"')):
            reading = Reading(row["median_us"], row["cpu_share"], row["path"])
            readings[run.starter, row["bytes"], run.contender].append(reading)
            where = f"{name_row(run.starter, row['bytes'])}, {run.contender}"
            print(f"{where}: {number(reading.median_us)} us", file=sys.stderr, flush=True)


def describe(own: list[Reading], peers: list[Reading]) -> list[str]:
    if not own:
        return ["-"] * 5
    times = [reading.median_us for reading in own]
    median = statistics.median(times)
    ratio = number(median / statistics.median(each.median_us for each in peers)) if peers else "-"
    spread = f"{(max(times) - min(times)) / median:.0%} ({len(times)})"
    cpu = f"{statistics.median(reading.cpu_share for reading in own):.0%}"
    return [number(median), spread, ratio, cpu, own[0].path]


def table(readings: Readings, starters: list[str], sizes: list[int]) -> str:
    lines = [
        ["Half a round trip, a sum or a halo", "", "us", "spread", f"over {PEER}", "CPU", "path"]
    ]
    for starter in starters:
        for size in sizes_of(starter, sizes):
            for contender in (*own_forms(starter), *[ON_A_SHARE] * (starter == "halo"), PEER):
                cells = describe(readings[starter, size, contender], readings[starter, size, PEER])
                lines.append([name_row(starter, size), contender, *cells])
    return aligned(lines)


def read_options() -> argparse.Namespace:
    def sizes(text: str) -> list[int]:
        return [parse_size(entry) for entry in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("nvshmem", type=Path, help="NVSHMEM's prefix, which has include/ and lib/")
    add("--build", type=Path, default=ROOT / "build", help="Warpline's build folder")
    add("--program", type=Path, help="an nvshmem_bench that is built already")
    add("--arch", default="native", help="nvcc's -arch, such as sm_90 (default: native)")
    add("--rounds", type=int, default=3, help="0 only builds (default: 3)")
    add("--starters", nargs="+", choices=STARTERS, default=STARTERS, help="(default: all)")
    add("--sizes", type=sizes, default="8,64K,1M", help="(default: 8,64K,1M)")
    add("--seconds", type=float, default=0.1, help="for a row in a round (default: 0.1)")
    add("--timeout", type=float, default=20, help="seconds for each run (default: 20)")
    options = parser.parse_args()
    if not (options.nvshmem / "lib" / "libnvshmem_host.so.3").is_file():
        parser.error(f"{options.nvshmem} has no lib/libnvshmem_host.so.3")
    if options.rounds < 0 or not (
        options.seconds > 0 and options.timeout > 0 and all(options.sizes)
    ):
        parser.error("--rounds must be 0 or more, and --sizes, --seconds and --timeout above 0")
    return options


def main() -> int:
    options = read_options()
    program = (options.program or options.build / "compare" / "nvshmem_bench").resolve()
    is_built = True
    try:
        if options.program is None:
            build_peer(options.nvshmem, options.arch, program)
            print(f"built {program}", file=sys.stderr)
    except RunFailed as failure:
        print(f"cannot build {program.name}: {failure}", file=sys.stderr)
        is_built = False

    readings: Readings = defaultdict(list)
    failed: list[Run] = []
    for turn in range(options.rounds):
        for starter in options.starters:
            runs = runs_of(starter, options, program if is_built else None)
            first = turn % len(runs)
            for run in runs[first:] + runs[:first]:
                if run not in failed and not try_measure(run, options.timeout, readings):
                    failed.append(run)
    if options.rounds > 0:
        print(table(readings, options.starters, options.sizes))
    return 0 if is_built and not failed else 1


if __name__ == "__main__":
    sys.exit(main())
