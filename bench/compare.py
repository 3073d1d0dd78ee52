#!/usr/bin/env python3
"""Runs the same work on Warpline and its peers, interleaved. See docs/benchmarks.md."""

import argparse
import dataclasses
import fnmatch
import json
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import beside_nccl
import machine
import mpi_peers
import options as command_line
import perftest
import pingpong
import processes
import summary
import tables
from warpline_tool import NAME as WARPLINE
from warpline_tool import Warpline
from work import Contender, Job, RunFailed, Sample

FORMAT_VERSION = 1
SETTING_PREFIXES = ("WARPLINE_", "UCX_", "OMPI_MCA_", "MPIR_CVAR_", "FI_")
MISSING = "Missing, since it failed: {contender} at {test}, {payload}"
PAGE_DEADLINE_S = 60


class Refused(Exception):
    """The comparison cannot start. The text says why."""


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def cmake_value(build: Path, name: str) -> str | None:
    cache = build / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    match = re.search(rf"^{name}:\w+=(.*)$", text, re.MULTILINE)
    return match[1] if match else None


class Roster:
    """The contenders, each with a name of its own, and where each came from."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        tool = options.build.absolute() / "bin" / "warpline"
        if not tool.is_file():
            raise Refused(f"there is no {tool}; run make, or name the build folder with --build")
        settings = {} if options.transport == "auto" else {"WARPLINE_TRANSPORT": options.transport}
        if options.transport == "ofi":
            settings["WARPLINE_OFI_PROVIDER"] = options.provider
        self.contenders: list[Contender] = [Warpline(tool, settings=settings)]
        self.origins = {WARPLINE: str(tool)}
        if options.transport == "ofi":
            self._add_pingpong()
        elif options.perftest:
            self._add_perftests()
        else:
            self._add_mpis()
        if len(self.contenders) == 1:
            if options.only:
                raise Refused(f"no peer that can run matches --only {','.join(options.only)}")
            say("No peer was found, so Warpline runs alone. See docs/benchmarks.md.")

    def _add_pingpong(self) -> None:
        self._check_prefixes(pingpong.NAME)
        if program := pingpong.find_program(self._options.peer):
            peer = pingpong.Pingpong(self._options.provider, program, self._options.cpus)
            self._add(peer, program)

    def _add_perftests(self) -> None:
        programs = perftest.find_programs(self._options.peer)
        self._check_prefixes("ucx_perftest")
        # One UCX is enough, and starting CUDA for each launch is slow.
        for program in programs[:1]:
            for name, settings in perftest.configurations(program).items():
                self._add(perftest.Perftest(name, settings, program, self._options.cpus), program)

    def _add_mpis(self) -> None:
        build = self._options.build.absolute()
        compiler = cmake_value(build, "CMAKE_CXX_COMPILER") or "c++"
        self._check_prefixes("mpicxx")
        for mpi in mpi_peers.find_installations(self._options.peer):
            say(f"Preparing {mpi.version or mpi.mpirun}")
            try:
                program = mpi_peers.build_program(mpi, compiler, build / "compare")
            except (RunFailed, OSError) as error:
                say(f"Leaving out {mpi.mpirun}: {error}")
                continue
            for name, settings in mpi_peers.configurations(mpi, machine.only_loopback()).items():
                while name in self.origins:
                    name += "'"
                peer = mpi_peers.MpiPeer(name, settings, mpi.mpirun, program, self._options.cpus)
                self._add(peer, f"{mpi.version}, {mpi.mpirun}")

    def _check_prefixes(self, program: str) -> None:
        for prefix in self._options.peer:
            if not prefix.is_dir():
                raise Refused(f"the peer prefix {prefix} is not a folder")
            if not (prefix / "bin" / program).exists():
                say(f"Leaving out {prefix}: it has no bin/{program}")

    def _add(self, peer: Contender, origin: object) -> None:
        if self._options.only:
            wanted = any(fnmatch.fnmatch(peer.name, pattern) for pattern in self._options.only)
        else:
            wanted = ("-tcp" in peer.name) == (self._options.transport == "tcp")
        if wanted:
            self.contenders.append(peer)
            self.origins[peer.name] = str(origin)


@dataclasses.dataclass
class Results:
    samples: list[Sample] = dataclasses.field(default_factory=list)
    failures: dict[tuple[str, Job], str] = dataclasses.field(default_factory=dict)
    rounds: int = 0

    def add_round(self, contenders: Sequence[Contender], jobs: Sequence[Job]) -> None:
        """Each round starts with another contender, so that none always follows the same one."""
        first = self.rounds % len(contenders)
        for job in jobs:
            for contender in [*contenders[first:], *contenders[:first]]:
                if (contender.name, job) not in self.failures:
                    self._add_launch(contender, job)
        self.rounds += 1

    def _add_launch(self, contender: Contender, job: Job) -> None:
        try:
            self.samples += contender.run(job)
        except RunFailed as error:
            if contender.name == WARPLINE:
                raise
            self.failures[contender.name, job] = str(error)
            say(f"{contender.name} failed at {job.test}, {job.payload}: {error}")


def run_rounds(contenders: Sequence[Contender], options: argparse.Namespace) -> Results:
    results = Results()
    start = time.monotonic()
    while results.rounds < options.rounds:
        results.add_round(contenders, command_line.jobs(options))
        spent_s = time.monotonic() - start
        say(f"Round {results.rounds} of {options.rounds} ended after {spent_s:.0f} s")
        if options.limit and spent_s + spent_s / results.rounds > options.limit:
            break
    return results


def describe_conditions(options: argparse.Namespace, results: Results) -> dict[str, Any]:
    return {
        "processor": machine.processor_name(),
        "kernel": platform.release(),
        "cpus": options.cpus,
        "only_loopback": machine.only_loopback(),
        "build_type": cmake_value(options.build, "CMAKE_BUILD_TYPE"),
        "memory": options.memory,
        "transport": options.transport,
        "provider": options.provider,
        "rounds": results.rounds,
        "seconds_per_row": options.time,
        "inherited_settings": {
            name: value for name, value in os.environ.items() if name.startswith(SETTING_PREFIXES)
        },
    }


def make_document(roster: Roster, results: Results, options: argparse.Namespace) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "conditions": describe_conditions(options, results),
        "contenders": {
            contender.name: {"from": roster.origins[contender.name], "settings": contender.settings}
            for contender in roster.contenders
        },
        "failures": [
            {"contender": name, "test": job.test, "payload": job.payload, "reason": reason}
            for (name, job), reason in results.failures.items()
        ],
        "samples": [dataclasses.asdict(sample) for sample in results.samples],
    }


def print_report(document: dict[str, Any], rows: Sequence[summary.Row]) -> None:
    print("; ".join(f"{name} {value}" for name, value in document["conditions"].items() if value))
    for origin in dict.fromkeys(entry["from"] for entry in document["contenders"].values()):
        print(origin)
    for failure in document["failures"]:
        print(MISSING.format(**failure))
    print("\n" + tables.render(rows, list(document["contenders"])))


def curve_point(name: str, row: summary.Row) -> dict[str, Any]:
    """As a row of `warpline bench --json`."""
    median = row.figures[name].median
    median_us = {"M/s": 1 / median, "GB/s": row.size / median / 1e3}.get(row.unit, median)
    apart = f"cores {row.placement_ns:.0f} ns apart" if row.placement_ns else ""
    return {
        "contender": name,
        "test": row.test,
        "bytes": row.size,
        "median_us": median_us,
        "bytes_per_s": row.size / median_us * 1e6,
        "payload": row.payload,
        "placement": apart,
        "path": row.path if name == WARPLINE else "",
    }


def write_page(document: dict[str, Any], rows: Sequence[summary.Row], build: Path) -> None:
    """Has Warpline's tool draw the tests that run over sizes."""
    drawn = [row for row in rows if row.test not in ("startup", "resident", "crowded", "barrier")]
    points = [curve_point(name, row) for row in drawn for name in row.figures]
    if not points:
        return
    conditions = dict(document["conditions"])
    # The page is for sharing, and a launcher's variables may hold secrets.
    conditions["inherited_settings"] = ", ".join(conditions["inherited_settings"])
    notes = [f"{name.replace('_', ' ')}: {value}" for name, value in conditions.items() if value]
    notes += [f"{name}: {entry['from']}" for name, entry in document["contenders"].items()]
    notes += [MISSING.format(**failure) for failure in document["failures"]]
    folder = build.absolute() / "compare"
    folder.mkdir(exist_ok=True)
    page, lines = folder / "report.html", folder / "report.jsonl"
    entries = [*({"note": note} for note in notes), *points]
    lines.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    tool = document["contenders"][WARPLINE]["from"]
    processes.run([tool, "bench", "--report", page, "--rows", lines], {}, PAGE_DEADLINE_S)
    say(f"The curves are in {page}")


def compare(options: argparse.Namespace) -> None:
    roster = Roster(options)
    if options.json not in (None, "-"):
        # A file that cannot be written should fail now, and not after minutes of measuring.
        Path(options.json).touch()
    os.sched_setaffinity(0, options.cpus)
    results = run_rounds(roster.contenders, options)
    has_probes = not options.perftest and options.transport != "ofi"
    rows = summary.summarise(results.samples, by_placement=has_probes)
    document = make_document(roster, results, options)
    text = json.dumps(document | {"rows": [dataclasses.asdict(row) for row in rows]}, indent=1)
    if options.json == "-":
        print(text)
    else:
        print_report(document, rows)
        if options.json:
            Path(options.json).write_text(text + "\n")
    write_page(document, rows, options.build)


def main() -> int:
    # Unwinding ends the contender that is running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if command_line.asks_for_nccl():
            return beside_nccl.main()
        options = command_line.parse()
        if options.inside_namespace:
            machine.start_loopback()
        elif options.memory == "host":
            # GPU ranks stay outside, in the namespace of the MPS server that they may need.
            machine.restart_in_namespace()
        compare(options)
    except (Refused, OSError) as error:
        say(f"compare.py: {error}")
        return 2
    except RunFailed as error:
        say(f"compare.py: {error}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
