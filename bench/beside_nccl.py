"""Runs the same work on streams and in graphs on Warpline and on NCCL, and prints the ratios."""

import argparse
import dataclasses
import json
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import processes
from mpi_peers import BUILD_TIMEOUT_S, COMPILE, ROOT
from options import MOST_BYTES, count, list_from, seconds_up_to, sizes_between, words
from tables import aligned, number
from warpline_tool import NAME as WARPLINE
from work import RunFailed, format_size

REGIONS, TUNED, WINDOWS = "warpline-regions", "nccl-tuned", "nccl-windows"
UNREGISTERED = ("nccl", TUNED)
PEERS = (*UNREGISTERED, WINDOWS)
LIBRARIES = (WARPLINE, REGIONS, *PEERS)

IN_PARTS = ("allgather", "reduce-scatter")
SWEEPS = ("exchange", "allreduce", *IN_PARTS)
# These tests have sizes of their own, and run only on the fewest ranks that were asked for.
SINGLES = ("cpu", "quiet", "pool")
STARTERS = ("stream", "graph")
ELEMENT_BYTES = 4

PRELOAD = "libwarpline_two_gpus_preload.so"
SETTING_PREFIXES = ("WARPLINE_", "NCCL_", "CUDA_", "SUITE_GPUS")
START_TIMEOUT_S = 40

# The program uses one stream, and never has a graph and a plain call in flight together. So NCCL
# may do without the events by which it orders them.
FAST_GRAPHS = {"NCCL_GRAPH_MIXING_SUPPORT": "0"}
MOST_CTAS = 64
TUNED_CTAS_ON_OWN_GPU = 32

# These are the labels of the second table, whose indented rows are derived from those above them.
SINGLE_ROWS = {
    "cpu": "CPU while graphs replay, % of a core",
    "quiet": "exchange after 100 ms of quiet, us",
    "quiet-empty": "empty graph after that quiet, us",
    "quiet-extra": "  the exchange's extra time, us",
    "pool": "exchange of 64 MiB from the pool, us",
    "pool-malloc": "the same from cudaMalloc, us",
    "pool-ratio": "  the pool's time over cudaMalloc's",
}

LEGEND = """\
spread        the range of Warpline's rounds as a share of their median, and how many there were
over best     Warpline's time over that of NCCL's best configuration; Warpline leads below 1
unregistered  the same, over the better of nccl and nccl-tuned, whose buffers are plain too
?             a configuration that was asked for has no figure here, and might have been better"""


class Row(NamedTuple):
    test: str
    starter: str
    ranks: int
    size: int


# The values of the rounds, by row and library.
Readings = dict[Row, dict[str, list[float]]]


@dataclasses.dataclass(frozen=True)
class Run:
    """One launch of a library, which measures all its rows on one number of ranks."""

    library: str
    ranks: int
    command: list[str]
    settings: dict[str, str]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def build_program(options: argparse.Namespace) -> None:
    includes = (ROOT / "include", ROOT / "tools", options.nccl / "include")
    command = ["nvcc", *COMPILE, f"-arch={options.arch}", *(f"-I{folder}" for folder in includes)]
    command += [str(ROOT / "bench" / "nccl_bench.cu"), f"-L{options.build / 'lib'}"]
    command += ["-l:libwarpline.so.0", "-ldl", "-o", str(options.program)]
    options.program.parent.mkdir(parents=True, exist_ok=True)
    processes.run(command, {}, BUILD_TIMEOUT_S)
    say(f"Built {options.program}")


def nccl_library(options: argparse.Namespace) -> Path:
    return Path(options.nccl, "lib", "libnccl.so.2")


def loader_settings(options: argparse.Namespace, shows_several_gpus: bool) -> dict[str, str]:
    """Only Warpline's ranks see the GPU as several, whatever the caller has preloaded."""
    folder = options.build / "lib"
    inherited = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    preloads = [path for path in inherited if Path(path).name != PRELOAD]
    mode = os.environ.get("SUITE_GPUS", "") if shows_several_gpus else ""
    search = [str(folder), os.environ.get("LD_LIBRARY_PATH", "")]
    return {
        "LD_LIBRARY_PATH": ":".join(filter(None, search)),
        "LD_PRELOAD": ":".join([str(folder / PRELOAD), *preloads] if mode else preloads),
        "SUITE_GPUS": mode,
    }


def read_objects(output: str) -> list[dict[str, Any]]:
    """Skips what else the ranks print, and a line that a failure has cut short."""
    lines = output.splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]


def describe_machine(options: argparse.Namespace) -> dict[str, Any]:
    command = [options.program, "describe", nccl_library(options)]
    output = processes.run(command, loader_settings(options, False), options.timeout)
    if not (found := read_objects(output)):
        raise RunFailed(f"{options.program.name} did not describe the GPUs")
    return found[0]


def nccl_settings(library: str, ranks: int, machine: dict[str, Any]) -> dict[str, str]:
    settings = {"NCCL_SOCKET_IFNAME": "lo"}
    tuning = {"NCCL_MIN_CTAS": str(TUNED_CTAS_ON_OWN_GPU)}
    ranks_on_a_gpu = math.ceil(ranks / machine["gpus"])
    if ranks_on_a_gpu > 1:
        # The kernels of a GPU's ranks wait for each other, so they must all fit on it at once.
        share = max(machine["sms"] // ranks_on_a_gpu, 1)
        ctas = str(min(1 << (share.bit_length() - 1), MOST_CTAS))
        settings |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
        settings |= {"NCCL_MAX_CTAS": ctas}
        # Clusters of blocks would leave some SMs unused when the ranks fill the GPU.
        tuning = {"NCCL_MIN_CTAS": ctas, "NCCL_CGA_CLUSTER_SIZE": "0"}
    settings |= {TUNED: FAST_GRAPHS | tuning, WINDOWS: FAST_GRAPHS}.get(library, {})
    return {name: os.environ.get(name, value) for name, value in settings.items()}


def tests_of(library: str, ranks: int, options: argparse.Namespace) -> list[str]:
    tests = SWEEPS + SINGLES if ranks == min(options.ranks) else SWEEPS
    has_pool = library not in (REGIONS, WINDOWS)
    return [test for test in tests if test in options.tests and (has_pool or test != "pool")]


def plan_run(library: str, ranks: int, options: argparse.Namespace, machine: dict[str, Any]) -> Run:
    command = [str(options.build / "bin" / "warpline"), "run", "-n", str(ranks)]
    command += [str(options.program), "nccl" if library == TUNED else library]
    command += [str(nccl_library(options)), str(options.time)]
    lists = (tests_of(library, ranks, options), options.starters, options.sizes)
    command += [",".join(map(str, entries)) for entries in lists]
    settings = loader_settings(options, library not in PEERS)
    if library in PEERS:
        settings |= nccl_settings(library, ranks, machine)
    if library in (TUNED, WINDOWS):
        settings |= dict(options.tune)
    return Run(library, ranks, command, settings)


class Results:
    def __init__(self) -> None:
        self.readings: Readings = defaultdict(lambda: defaultdict(list))
        # The reasons are kept by library and number of ranks.
        self.failures: dict[tuple[str, int], str] = {}

    def add_round(self, runs: Sequence[Run], turn: int, timeout_s: float) -> None:
        """Each round starts with another library, so that none always follows the same one."""
        for ranks in dict.fromkeys(run.ranks for run in runs):
            alike = [run for run in runs if run.ranks == ranks]
            first = turn % len(alike)
            for run in alike[first:] + alike[:first]:
                if (run.library, ranks) not in self.failures:
                    self._add_run(run, timeout_s)

    def _add_run(self, run: Run, timeout_s: float) -> None:
        """Keeps the rows that a run had checked and printed before it failed."""
        name = f"{run.library} on {run.ranks} ranks"
        start = time.monotonic()
        rows: list[dict[str, Any]] = []
        try:
            with processes.Process(run.command, run.settings) as process:
                try:
                    process.finish(timeout_s)
                finally:
                    rows = read_objects(process.output())
            if not rows:
                raise RunFailed("it printed no rows")
            say(f"{name} took {time.monotonic() - start:.1f} s")
        except RunFailed as failure:
            self.failures[run.library, run.ranks] = str(failure)
            last = "{test} of {bytes} B from a {starter}".format(**rows[-1]) if rows else "no row"
            say(f"{name} failed after {last}: {failure}")
        for row in rows:
            key = Row(row["test"], row["starter"], run.ranks, row["bytes"])
            self.readings[key][run.library].append(row["value"])


def medians(values: dict[str, list[float]]) -> dict[str, float]:
    return {library: statistics.median(rounds) for library, rounds in values.items()}


def cell(value: float | None) -> str:
    if value is None:
        return "-"
    return "0" if value == 0 else "-" * (value < 0) + number(abs(value))


def ratio(figures: dict[str, float], own: str, rivals: Sequence[str]) -> str:
    theirs = [figures[rival] for rival in rivals if rival in figures]
    if own not in figures or not theirs:
        return "-"
    return number(figures[own] / min(theirs)) + "?" * (len(theirs) < len(rivals))


def spread(rounds: Sequence[float]) -> str:
    if len(rounds) < 2:
        return "(1)" if rounds else "-"
    return f"{(max(rounds) - min(rounds)) / statistics.median(rounds):.0%} ({len(rounds)})"


def sweeps_table(readings: Readings, libraries: Sequence[str]) -> list[list[str]]:
    comparisons = {
        "over best": (WARPLINE, PEERS),
        "unregistered": (WARPLINE, UNREGISTERED),
        "regions over windows": (REGIONS, (WINDOWS,)),
    }
    ratios = {
        heading: (own, chosen)
        for heading, (own, rivals) in comparisons.items()
        if own in libraries and (chosen := [rival for rival in rivals if rival in libraries])
    }
    lines = [["us a step", "from", "ranks", "size", *libraries, "spread", *ratios]]
    rows = [row for row in readings if row.test in SWEEPS]
    for row in sorted(rows, key=lambda row: (SWEEPS.index(row.test), row)):
        figures = medians(readings[row])
        line = [row.test, row.starter, str(row.ranks), format_size(row.size)]
        line += [cell(figures.get(library)) for library in libraries]
        line.append(spread(readings[row].get(WARPLINE, [])))
        lines.append(line + [ratio(figures, own, rivals) for own, rivals in ratios.values()])
    return lines


def single_figures(readings: Readings, starter: str) -> dict[str, dict[str, float]]:
    """Returns the medians by test and library, and each library's figure beside its own base."""
    found = {row.test: medians(readings[row]) for row in readings if row.starter == starter}
    quiet, empty = found.get("quiet", {}), found.get("quiet-empty", {})
    pool, plain = found.get("pool", {}), found.get("pool-malloc", {})
    found["quiet-extra"] = {name: quiet[name] - empty[name] for name in quiet if name in empty}
    found["pool-ratio"] = {name: pool[name] / plain[name] for name in pool if name in plain}
    return found


def singles_table(readings: Readings, libraries: Sequence[str], ranks: int) -> list[list[str]]:
    lines = [[f"On {ranks} ranks", "from", *libraries]]
    for starter in STARTERS:
        found = single_figures(readings, starter)
        for test, label in SINGLE_ROWS.items():
            if figures := found.get(test):
                lines.append([label, starter, *(cell(figures.get(name)) for name in libraries)])
    return lines


def print_report(results: Results, conditions: dict[str, Any], options: argparse.Namespace) -> None:
    print("; ".join(f"{name} {value}" for name, value in conditions.items() if value))
    for library, ranks in results.failures:
        print(f"Missing or incomplete, since it failed: {library} on {ranks} ranks")
    sweeps = sweeps_table(results.readings, options.libraries)
    singles = singles_table(results.readings, options.libraries, min(options.ranks))
    for table in (sweeps, singles):
        if len(table) > 1:
            print("\n" + aligned(table))
    if len(sweeps) > 1:
        print("\n" + LEGEND)


def make_document(
    results: Results, conditions: dict[str, Any], runs: Sequence[Run]
) -> dict[str, Any]:
    return {
        "conditions": conditions,
        "runs": [dataclasses.asdict(run) for run in runs],
        "failures": [
            {"library": library, "ranks": ranks, "reason": reason}
            for (library, ranks), reason in results.failures.items()
        ],
        "rows": [row._asdict() | {"rounds": values} for row, values in results.readings.items()],
    }


def compare(options: argparse.Namespace) -> int:
    """Returns the exit status, which is 1 if Warpline has failed."""
    results = Results()
    machine: dict[str, Any] = {}
    if set(options.libraries) & set(PEERS):
        try:
            machine = describe_machine(options)
        except RunFailed as failure:
            say(f"Leaving out NCCL: {failure}")
            peers = [library for library in options.libraries if library in PEERS]
            results.failures = {(peer, n): str(failure) for peer in peers for n in options.ranks}
    runs = [
        plan_run(library, ranks, options, machine)
        for ranks in options.ranks
        for library in options.libraries
        if tests_of(library, ranks, options) and (library, ranks) not in results.failures
    ]
    for turn in range(options.rounds):
        results.add_round(runs, turn, options.timeout)

    inherited = {name: os.environ[name] for name in os.environ if name.startswith(SETTING_PREFIXES)}
    conditions = machine | {"rounds": options.rounds, "seconds_per_row": options.time}
    conditions |= {"tuning": dict(options.tune), "inherited_settings": inherited}
    text = json.dumps(make_document(results, conditions, runs), indent=1)
    if options.json == "-":
        print(text)
    else:
        print_report(results, conditions, options)
        if options.json:
            Path(options.json).write_text(text + "\n")
    return int(any(library not in PEERS for library, _ in results.failures))


def make_parser() -> argparse.ArgumentParser:
    def folder(text: str) -> Path:
        return Path(text).expanduser().absolute()

    def rank_counts(text: str) -> list[int]:
        counts = list(dict.fromkeys(map(count, words(text))))
        if min(counts) < 2:
            raise argparse.ArgumentTypeError("a comparison needs 2 ranks or more")
        return counts

    def setting(text: str) -> tuple[str, str]:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
        return name, value

    parser = argparse.ArgumentParser(description=__doc__, epilog="See docs/benchmarks.md.")

    def add(name: str, form: str, read: Any, default: str | None, purpose: str) -> None:
        usual = f" (default: {default})" if default else ""
        parser.add_argument(name, metavar=form, type=read, default=default, help=purpose + usual)

    tests = SWEEPS + SINGLES
    libraries = ",".join((WARPLINE, *PEERS))
    sizes = sizes_between(ELEMENT_BYTES, MOST_BYTES)
    # The prefix is optional to argparse only so that `--nccl --help` gets as far as the help.
    parser.add_argument("--nccl", metavar="DIR", type=folder, nargs="?", help="NCCL's prefix")
    add("--build", "DIR", folder, "build", "Warpline's build folder")
    add("--program", "FILE", folder, None, "an nccl_bench that is built already")
    add("--arch", "NAME", str, "native", "nvcc's -arch, such as sm_90")
    add("--libraries", "LIST", list_from(LIBRARIES), libraries, f"there is also {REGIONS}")
    add("--tests", "LIST", list_from(tests), ",".join(tests), "the work")
    add("--starters", "LIST", list_from(STARTERS), ",".join(STARTERS), "what starts the work")
    add("--sizes", "LIST", sizes, "32,8K,64K,1M,8M,64M", "of the longer buffer")
    add("--ranks", "LIST", rank_counts, "2,4,8", "the numbers of ranks")
    add("--rounds", "N", int, "3", "how often each library runs each row; 0 only builds")
    add("--time", "TIME", seconds_up_to(60), "20ms", "how long each row is timed in a round")
    add("--timeout", "TIME", seconds_up_to(86400), None, "for each run")
    parser.add_argument(
        "--tune",
        metavar="NAME=VALUE",
        type=setting,
        action="append",
        default=[],
        help=f"a variable for {TUNED} and {WINDOWS}; may be repeated",
    )
    parser.add_argument(
        "--json", metavar="FILE", nargs="?", const="-", help="save the results, or print them"
    )
    return parser


def read_options() -> argparse.Namespace:
    parser = make_parser()
    options = parser.parse_args()
    if options.nccl is None:
        parser.error("--nccl takes NCCL's prefix, which has include/ and lib/")
    if options.rounds < 0:
        parser.error("--rounds must be 0 or more")
    has_parts = set(options.tests) & set(IN_PARTS)
    unit = ELEMENT_BYTES * (math.lcm(*options.ranks) if has_parts else 1)
    if any(size % unit for size in options.sizes):
        parser.error(f"these tests and ranks take sizes that are multiples of {unit}")
    if not any(tests_of(library, min(options.ranks), options) for library in options.libraries):
        parser.error(f"the test pool is not for {' or '.join(options.libraries)}")

    needed = [options.build / "bin" / "warpline"]
    needed.append(options.program or options.nccl / "include" / "nccl.h")
    if options.rounds > 0 and set(options.libraries) & set(PEERS):
        needed.append(nccl_library(options))
    if options.rounds > 0 and os.environ.get("SUITE_GPUS"):
        needed.append(options.build / "lib" / PRELOAD)
    for file in needed:
        if not file.is_file():
            parser.error(f"there is no {file}" + "; run make build-tests" * (file.name == PRELOAD))

    rows = len(options.tests) * len(options.starters) * len(options.sizes)
    options.timeout = options.timeout or START_TIMEOUT_S + 5 * rows * options.time
    return options


def main() -> int:
    """Raises RunFailed if the program cannot be built."""
    options = read_options()
    if options.json not in (None, "-"):
        # A file that cannot be written should fail now, and not after the measuring.
        Path(options.json).touch()
    if options.program is None:
        options.program = options.build / "compare" / "nccl_bench"
        build_program(options)
    return compare(options) if options.rounds > 0 else 0
