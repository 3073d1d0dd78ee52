"""Times a ping-pong between two Python processes, on Warpline and on mpi4py.

Each MPI is named by its launcher. mpi4py's wheels load whichever MPI lies in ../lib beside that.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import processes
from work import RunFailed

BUFFERS = ("bytearray", "numpy")
BATCHES = 9
RUN_LIMIT_SECONDS = 300

Transfer = Callable[[Any, int, int], object]


def time_batch(rank: int, send: Transfer, recv: Transfer, buf: Any, trips: int) -> float:
    """Microseconds one way."""
    start = time.perf_counter()
    if rank == 0:
        for _ in range(trips):
            send(buf, 1, 0)
            recv(buf, 1, 0)
    else:
        for _ in range(trips):
            recv(buf, 0, 0)
            send(buf, 0, 0)
    return (time.perf_counter() - start) / trips / 2 * 1e6


def run_rank(library: str, nbytes: int, trips: int) -> None:
    import numpy

    comm: Any
    if library == "warpline":
        import warpline

        comm = warpline.init()
        send, recv = comm.send, comm.recv
    else:
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        send, recv = comm.Send, comm.Recv
    if comm.size != 2:
        sys.exit(f"the job has {comm.size} rank, not 2: mpi4py has not loaded the launcher's MPI")
    figures = {}
    for kind in BUFFERS:
        pattern = bytes(i % 251 + 1 for i in range(nbytes))
        memory = bytearray(pattern if comm.rank == 0 else nbytes)
        buf = memory if kind == "bytearray" else numpy.frombuffer(memory, numpy.uint8)
        _warm_up, *batches = (
            time_batch(comm.rank, send, recv, buf, trips) for _ in range(1 + BATCHES)
        )
        if memory != pattern:
            sys.exit(f"rank {comm.rank} has the wrong bytes")
        figures[kind] = statistics.median(batches)
    if comm.rank == 0:
        print(json.dumps(figures))


def mpi_launch(launcher: Path) -> tuple[list[str], dict[str, str]]:
    folder = str(launcher.parent.parent / "lib")
    environment = {
        "LD_LIBRARY_PATH": ":".join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")])),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    if libraries := sorted(Path(folder).glob("libmpi.so*")):
        environment["MPI4PY_LIBMPI"] = str(libraries[0])
    return [str(launcher), "-n", "2", "--bind-to", "core"], environment


def measure(command: list[str], environment: dict[str, str]) -> dict[str, float]:
    try:
        output = processes.run(command, environment, RUN_LIMIT_SECONDS)
    except RunFailed as failure:
        sys.exit(f"{' '.join(command)} failed: {failure}")
    lines = [line for line in output.splitlines() if line.startswith("{")]
    if not lines:
        sys.exit(f"{' '.join(command)} failed:\n{output}")
    return dict(json.loads(lines[-1]))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mpirun", action="append", default=[], help="an MPI's launcher; repeats")
    parser.add_argument("--bytes", type=positive, default=8)
    parser.add_argument("--trips", type=positive, default=20000, help="round trips in a batch")
    parser.add_argument("--runs", type=positive, default=5, help="launches of each, in turn")
    parser.add_argument("--rank-of", choices=("warpline", "mpi4py"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        return run_rank(arguments.rank_of, arguments.bytes, arguments.trips)
    for module in ("warpline", "numpy", *(["mpi4py"] if arguments.mpirun else [])):
        if importlib.util.find_spec(module) is None:
            parser.error(f"{sys.executable} has no package {module}")

    rank = [sys.executable, __file__, f"--bytes={arguments.bytes}", f"--trips={arguments.trips}"]
    launcher = [sys.executable, "-m", "warpline", "run", "-n", "2"]
    jobs: dict[str, tuple[list[str], dict[str, str]]] = {
        "warpline": ([*launcher, *rank, "--rank-of=warpline"], {})
    }
    for name in arguments.mpirun:
        if not (found := shutil.which(name)):
            parser.error(f"there is no launcher {name}")
        launcher, environment = mpi_launch(Path(found).absolute())
        jobs[f"mpi4py, {name}"] = [*launcher, *rank, "--rank-of=mpi4py"], environment
    runs = [{name: measure(*job) for name, job in jobs.items()} for _ in range(arguments.runs)]

    width = max(map(len, jobs))
    print(
        f"{arguments.bytes} B one way in microseconds: median (least to most) of {len(runs)} runs"
    )
    print(" " * width + "".join(f"{kind:>26}" for kind in BUFFERS))
    for name in jobs:
        samples = ([run[name][kind] for run in runs] for kind in BUFFERS)
        cells = (f"{statistics.median(s):.3f} ({min(s):.3f} to {max(s):.3f})" for s in samples)
        print(name.ljust(width) + "".join(f"{cell:>26}" for cell in cells))


if __name__ == "__main__":
    main()
