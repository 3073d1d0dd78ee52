"""The command line of compare.py, and the jobs that it asks for."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import machine
from work import COLLECTIVES, MIB, Job, parse_size

TESTS = ("latency", "bandwidth", "match", "startup", *COLLECTIVES)
PUT_TESTS = ("put-latency", "put")
PAYLOADS = ("untouched", "touched")

# MPI counts bytes in an int, and UCX gives Open MPI 23 bits of tag.
MOST_BYTES = 1024 * MIB
MOST_DEPTH = 8_000_000

HOST_DEFAULTS = {
    "sizes": "8,64,1K,8K,64K,1M,16M",
    "depths": "1000,10000,100000",
    "rounds": "5",
    "time": "0.03",
}
PERFTEST_DEFAULTS = {"sizes": "8,4K,64K,1M,64M", "rounds": "5", "time": "0.1", "limit": "60"}
# fi_pingpong has no warm-up, and its clock runs while it connects: some 20 ms on tcp.
PINGPONG_DEFAULTS = {"sizes": "8", "rounds": "9", "time": "2", "provider": "tcp"}
QUICK_DEFAULTS = {"sizes": "8,64K,1M", "depths": "100000", "rounds": "2", "time": "0.01"}


def words(text: str) -> list[str]:
    found = [word.strip().lower() for word in text.split(",") if word.strip()]
    if not found:
        raise argparse.ArgumentTypeError("the list is empty")
    return list(dict.fromkeys(found))


def list_from(choices: tuple[str, ...]) -> Callable[[str], list[str]]:
    def read(text: str) -> list[str]:
        for word in words(text):
            if word not in choices:
                raise argparse.ArgumentTypeError(f"'{word}' is none of {', '.join(choices)}")
        return words(text)

    return read


def sizes_between(least: int, most: int) -> Callable[[str], tuple[int, ...]]:
    def read(text: str) -> tuple[int, ...]:
        try:
            sizes = tuple(dict.fromkeys(map(parse_size, words(text))))
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        if min(sizes) < least or max(sizes) > most:
            raise argparse.ArgumentTypeError(f"'{text}' is not within {least} to {most}")
        return sizes

    return read


def seconds_up_to(most: float) -> Callable[[str], float]:
    def seconds(text: str) -> float:
        word = text.strip().lower()
        value = float(word[:-2]) / 1e3 if word.endswith("ms") else float(word.removesuffix("s"))
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(f"'{text}' is not above 0 and up to {most} s")
        return value

    return seconds


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is less than 1")
    return int(text)


def cpus(text: str) -> list[int]:
    return sorted({int(word) for word in words(text)})


def asks_for_nccl() -> bool:
    """The comparison with NCCL has a command line of its own, in beside_nccl.py."""
    return any(argument.partition("=")[0] == "--nccl" for argument in sys.argv[1:])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Runs the same work on Warpline and its peers, interleaved, and prints ratios.",
        epilog="--nccl DIR compares with NCCL instead, and --nccl --help lists its options. "
        "docs/benchmarks.md has the defaults, the method, and how to install the peers.",
    )

    def add(name: str, form: str, read: Callable[[str], object], purpose: str) -> None:
        parser.add_argument(name, metavar=form, type=read, help=purpose)

    parser.add_argument("--build", metavar="DIR", type=Path, default="build", help="Warpline's")
    parser.add_argument(
        "--peer",
        metavar="DIR",
        type=Path,
        action="append",
        default=[],
        help="a peer's prefix, besides those in PEERS and on PATH; may be repeated",
    )
    add("--only", "LIST", words, "patterns of the peers to run, such as 'ompi-ucx*,mpich-shm'")
    add("--tests", "LIST", list_from(TESTS + PUT_TESTS), f"of {', '.join(TESTS + PUT_TESTS)}")
    add("--payloads", "LIST", list_from(PAYLOADS), f"of {', '.join(PAYLOADS)}")
    add("--sizes", "LIST", sizes_between(0, MOST_BYTES), "message sizes, such as 8,64K,1M")
    add("--depths", "LIST", sizes_between(1, MOST_DEPTH), "posted receives, for match")
    add("--rounds", "N", count, "how often each contender runs each row")
    add("--time", "TIME", seconds_up_to(60), "how long each row is timed in a round")
    add("--limit", "TIME", seconds_up_to(86400), "start no round that would end later than this")
    add("--cpus", "A,B", cpus, "the two CPUs to run on")
    parser.add_argument("--quick", action="store_true", help="fewer sizes and rounds")
    parser.add_argument(
        "--transport",
        type=str.lower,
        choices=("auto", "tcp", "ofi"),
        default="auto",
        help="tcp keeps Warpline and its peers to TCP over loopback; ofi compares with fi_pingpong",
    )
    add("--provider", "NAME", str.lower, "libfabric's, for --transport ofi; tcp by default")
    parser.add_argument("--memory", type=str.lower, choices=("host", "cuda"), default="host")
    parser.add_argument(
        "--perftest",
        action="store_true",
        help="compare with ucx_perftest rather than MPI, as --memory cuda does",
    )
    parser.add_argument(
        "--json", metavar="FILE", nargs="?", const="-", help="save the results, or print them"
    )
    parser.add_argument(machine.INSIDE_NAMESPACE, action="store_true", help=argparse.SUPPRESS)
    return parser


def parse() -> argparse.Namespace:
    parser = make_parser()
    given = parser.parse_args()
    perftest = given.perftest or given.memory == "cuda"
    pingpong = given.transport == "ofi"
    tests = TESTS[:1] if pingpong else TESTS[:2] if perftest else TESTS
    payloads = PAYLOADS[:1] if pingpong or perftest else PAYLOADS
    usual_tests = tests[: TESTS.index("allgather")] if given.quick else tests
    defaults = HOST_DEFAULTS | (PERFTEST_DEFAULTS if perftest else {})
    defaults |= PINGPONG_DEFAULTS if pingpong else {}
    parser.set_defaults(**defaults | (QUICK_DEFAULTS if given.quick else {}))
    parser.set_defaults(perftest=perftest, tests=usual_tests, payloads=payloads)
    options = parser.parse_args()
    options.cpus = options.cpus or machine.choose_cpus()
    options.peer += [Path(path) for path in os.environ.get("PEERS", "").split(os.pathsep) if path]
    options.peer = [prefix.expanduser().absolute() for prefix in options.peer]

    if pingpong and (perftest or (*options.tests, *options.payloads) != (*tests, *payloads)):
        parser.error("fi_pingpong measures only the latency of host memory, untouched")
    if options.provider and not pingpong:
        parser.error("--provider is for --transport ofi")
    if not perftest and set(options.tests) & set(PUT_TESTS):
        parser.error("puts are compared with ucx_perftest; add --perftest")
    if set(options.tests) - set(tests + PUT_TESTS) or set(options.payloads) - set(payloads):
        parser.error("ucx_perftest measures only latency and bandwidth, untouched")
    if perftest and 0 in options.sizes:
        parser.error("ucx_perftest cannot send 0 bytes")
    if "allreduce" in options.tests and any(size % 4 for size in options.sizes):
        parser.error("allreduce takes sizes that are multiples of 4; leave it out of --tests")
    allowed = os.sched_getaffinity(0)
    if len(options.cpus) != 2 or not allowed.issuperset(options.cpus):
        parser.error(f"a comparison needs two different CPUs out of {sorted(allowed)}")
    return options


def jobs(options: argparse.Namespace) -> list[Job]:
    found = []
    for test in options.tests:
        if test == "startup":
            found.append(Job(test, "untouched", (8,), options.time))
        elif test == "match":
            # A launch for each depth, since one deep queue slows some peers at the next.
            found += [Job(test, "validated", (depth,), options.time) for depth in options.depths]
        elif test in ("barrier", "crowded"):
            found.append(Job(test, "untouched", (0 if test == "barrier" else 8,), options.time))
        else:
            found += [
                Job(test, payload, options.sizes, options.time, options.memory)
                for payload in options.payloads
            ]
    return found
