"""Runs clang-tidy, on every core, over the project's files that a build folder compiles."""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Nearly all of a file's time goes on the standard library's and GoogleTest's headers, so files are
# checked together, as one translation unit that reads those headers once.
BATCH_FILES = 8

# The compile commands are written for GCC.
FLAGS = ("-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument")


def batches(build: Path, wanted: list[Path]) -> list[list[Path]]:
    """The files of a batch share a folder and their compiler options."""
    groups: dict[tuple[Path, str, str], list[Path]] = defaultdict(list)
    commands = json.loads((build / "compile_commands.json").read_text())
    by_file = {Path(entry["file"]).resolve(): entry["command"] for entry in commands}
    for file, command in sorted(by_file.items()):
        if any(map(file.is_relative_to, wanted)) and not file.is_relative_to(build):
            groups[file.parent, file.suffix, command.partition(" -o ")[0]].append(file)
    return [
        files[start : start + BATCH_FILES]
        for files in groups.values()
        for start in range(0, len(files), BATCH_FILES)
    ]


def findings(build: Path, files: list[Path]) -> list[str]:
    """One text for each file that has findings.

    Files may clash in a batch, as when two define the same private name. So a batch that fails is
    halved, and only what a file shows on its own is reported.
    """
    *others, last = files
    flags = [*FLAGS, *(f"--include={file}" for file in others)]
    extra = [f"--extra-arg={flag}" for flag in flags]
    command = ["clang-tidy", "--quiet", "-p", str(build), *extra, str(last)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode == 0:
        return []
    if not others:
        return [result.stdout or f"{last}: clang-tidy failed\n{result.stderr}"]
    middle = len(files) // 2
    return findings(build, files[:middle]) + findings(build, files[middle:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", type=Path, nargs="*", help="only these files or folders")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    database = build / "compile_commands.json"
    if not database.is_file() or "/Unity/" in database.read_text():
        parser.error(f"{build} lacks a compile command for each file; use: cmake --preset lint")
    work = batches(build, [path.resolve() for path in arguments.paths] or [ROOT])
    if not work:
        parser.error(f"{build} compiles none of those files")

    failed = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for texts in pool.map(lambda files: findings(build, files), work):
            print(*texts, sep="", end="", flush=True)
            failed += len(texts)
    print(f"clang-tidy: {failed} of {sum(map(len, work))} files have findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
