"""MPI libraries as contenders: finding them, building mpi_bench.cpp, and their best settings."""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import processes
from work import Job, RunFailed, Sample, read_samples

ROOT = Path(__file__).resolve().parent.parent
SHARED_LOOPS = ROOT / "tools" / "bench" / "work"
MAIN_SOURCE = ROOT / "bench" / "mpi_bench.cpp"
MESSENGER = ROOT / "bench" / "mpi_messenger.hpp"
BUILD_TIMEOUT_S = 300

# As in Warpline's release build. The C++ runtime is linked in and trimmed, so that a peer written
# in C is not charged for loading it or keeping it resident.
COMPILE = ["-std=c++20", "-O3", "-DNDEBUG", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
LINK = ["-static-libstdc++", "-static-libgcc", "-Wl,--as-needed,--gc-sections", "-lrt"]


def mca(**parameters: str) -> dict[str, str]:
    return {f"OMPI_MCA_{name}": value for name, value in parameters.items()}


EVERY_PEER = {
    "UCX_NET_DEVICES": "lo",
    "UCX_MEM_EVENTS": "n",
    "FI_TCP_IFACE": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
# Open MPI 5 refuses these where there is another interface.
ONLY_LOOPBACK = {"PRTE_MCA_prte_if_include": "lo", **mca(btl_tcp_if_include="lo")}

OMPI_UCX = mca(pml="ucx", btl="self", pml_ucx_tls="any", pml_ucx_devices="any")
OMPI_OB1 = mca(pml="ob1", btl="self,sm")
UCX_SHM = {"UCX_TLS": "sm,self"}
UCX_TWO_COPY = {
    "UCX_TLS": "posix,self",
    "UCX_MM_FIFO_SIZE": "256",
    "UCX_MM_SEG_SIZE": "32k",
    "UCX_RNDV_THRESH": "inf",
}
UCX_TCP = {
    "UCX_TLS": "tcp,self",
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    "UCX_RNDV_THRESH": "256k",
}
OB1_TWO_COPY = mca(btl_sm_fbox_size="65536", btl_sm_eager_limit="32768", smsc="^cma")
MPICH_TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp"}

# With more ranks than CPUs, a rank that waits must give up its own.
CROWDED = {
    **mca(mpi_yield_when_idle="1", rmaps_base_oversubscribe="1"),
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
}

CONFIGURATIONS = {
    "ompi": {
        "ucx": OMPI_UCX | UCX_SHM,
        "ucx-2copy": OMPI_UCX | UCX_TWO_COPY,
        "ob1": OMPI_OB1,
        "ob1-2copy": OMPI_OB1 | OB1_TWO_COPY,
        "ucx-tcp": OMPI_UCX | UCX_TCP,
        "ob1-tcp": mca(pml="ob1", btl="self,tcp"),
    },
    "mpich": {
        "shm": UCX_SHM,
        # Without its own shared memory, MPICH hands local messages to UCX.
        "ucx-2copy": {"MPIR_CVAR_NOLOCAL": "1"} | UCX_TWO_COPY,
        "tcp": MPICH_TCP,
    },
}
# Open MPI 4 has other names for the same things.
OMPI_4_RENAMED = {"OMPI_MCA_smsc": mca(btl_vader_single_copy_mechanism="none")}


@dataclass(frozen=True)
class Installation:
    mpirun: Path
    mpicxx: Path
    family: str
    version: str


def find_installations(prefixes: Sequence[Path]) -> list[Installation]:
    """Those in the prefixes, then those on PATH, where Debian tells its two apart by a suffix."""
    places = [(str(prefix / "bin"), "") for prefix in prefixes]
    places += [(os.environ.get("PATH", ""), suffix) for suffix in (".openmpi", ".mpich", "")]
    found: dict[Path, Installation] = {}
    for path, suffix in places:
        mpirun = shutil.which("mpirun" + suffix, path=path)
        mpicxx = mpirun and shutil.which("mpicxx" + suffix, path=Path(mpirun).parent)
        if mpirun and mpicxx and Path(mpirun).resolve() not in found:
            found[Path(mpirun).resolve()] = identify(Path(mpirun), Path(mpicxx))
    return list(found.values())


def identify(mpirun: Path, mpicxx: Path) -> Installation:
    try:
        lines = processes.run([mpirun, "--version"], {}, 30).splitlines() + ["", ""]
    except RunFailed:
        lines = ["", ""]
    if "Open MPI" in lines[0] or "OpenRTE" in lines[0]:
        return Installation(mpirun, mpicxx, "ompi", "Open MPI " + lines[0].split()[-1])
    if "HYDRA" in lines[0]:
        return Installation(mpirun, mpicxx, "mpich", "MPICH " + lines[1].split()[-1])
    return Installation(mpirun, mpicxx, "", "")


def build_program(mpi: Installation, compiler: str, folder: Path) -> Path:
    """Uses Warpline's compiler, so the loops are the same code. Keeps the result in `folder`."""
    if not mpi.family:
        raise RunFailed("its mpirun --version names neither Open MPI nor MPICH")
    sources = [MAIN_SOURCE, *sorted(SHARED_LOOPS.glob("*.cpp"))]
    library_folder = mpi.mpicxx.parent.parent / "lib"
    command = [str(mpi.mpicxx), *COMPILE, f"-I{ROOT / 'tools'}", *map(str, sources), *LINK]
    command.append(f"-Wl,-rpath,{library_folder}")
    inputs = hashlib.sha256(repr([command, compiler, mpi.version]).encode())
    for file in [*sources, MESSENGER, *sorted(SHARED_LOOPS.glob("*.hpp"))]:
        inputs.update(file.read_bytes())
    program = folder / f"mpi_bench-{mpi.family}-{inputs.hexdigest()[:12]}"
    if not program.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = program.with_suffix(f".{os.getpid()}")
        wrapped = {"OMPI_CXX": compiler, "MPICH_CXX": compiler}
        processes.run([*command, "-o", unfinished], wrapped, BUILD_TIMEOUT_S)
        unfinished.rename(program)
    return program


def configurations(mpi: Installation, only_loopback: bool) -> dict[str, dict[str, str]]:
    """The environment of each configuration, by name."""
    shared = EVERY_PEER | (ONLY_LOOPBACK if only_loopback else {})
    return {
        f"{mpi.family}-{name}": shared | for_version(mpi, settings)
        for name, settings in CONFIGURATIONS[mpi.family].items()
    }


def for_version(mpi: Installation, settings: dict[str, str]) -> dict[str, str]:
    if not mpi.version.startswith("Open MPI 4."):
        return settings
    renamed: dict[str, str] = {}
    for name, value in settings.items():
        same = {name.replace("_sm_", "_vader_"): value.replace("self,sm", "self,vader")}
        renamed |= OMPI_4_RENAMED.get(name, same)
    return renamed


@dataclass(frozen=True)
class MpiPeer:
    name: str
    settings: dict[str, str]
    mpirun: Path
    program: Path
    cpus: Sequence[int]

    def run(self, job: Job) -> list[Sample]:
        if job.test == "startup":
            arguments = [job.test, f"{time.monotonic():.9f}"]
        else:
            arguments = [job.program_test, job.payload, str(job.seconds), *map(str, job.sizes)]
        command = [str(self.mpirun), "--bind-to", "none"]
        for rank in range(job.ranks):
            command += ["-n", "1", str(self.program), str(self.cpus[rank % 2]), *arguments, ":"]
        settings = self.settings | (CROWDED if job.ranks > 2 else {})
        output = processes.run(command[:-1], settings, processes.deadline_s(job))
        return read_samples(self.name, job, output)
