"""Runs clang-tidy, on every core, over the project's files that a build folder compiles."""

import argparse
import json
import math
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Nearly all of a file's time goes on the standard library's and GoogleTest's headers, so files are
# checked together, as one translation unit that reads those headers once.
BATCH_FILES = 80

FLAGS = (
    # The compile commands are written for GCC.
    "-Wno-unknown-warning-option",
    "-Wno-ignored-optimization-argument",
    # The compiler checks this one. In a batch, names would shadow those of other files.
    "-Wno-shadow",
    # The inside of fmt would only be more to read.
    "-UFMT_HEADER_ONLY",
)

# Huge pages for malloc, since much of the time would otherwise go on page faults.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | dict(os.environ)

MAIN = re.compile(r"^int main\(", re.MULTILINE)
UNITY_MEMBER = re.compile(r'#include "(.+)"')
PRECOMPILED_HEADER = re.compile(r' -Winvalid-pch -include (?:"[^"]*"|\S+)')

Options = tuple[str, ...]


def compiled_files(build: Path) -> dict[Path, Options]:
    """Looks through the units of a unity build to the files that they include."""
    files: dict[Path, Options] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(PRECOMPILED_HEADER.sub("", entry["command"]))
        options = tuple(words[1 : words.index("-o")])
        unit = Path(entry["file"])
        names = UNITY_MEMBER.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        files |= {Path(name).resolve(): options for name in names}
    return {file: options for file, options in files.items() if not file.is_relative_to(build)}


def batches(files: dict[Path, Options]) -> list[tuple[Options, list[Path]]]:
    """The files of a batch share a language and their compiler options, and have at most one main.

    The largest batches come first, so that the cores finish together.
    """
    groups: dict[tuple[str, Options], list[Path]] = defaultdict(list)
    for file, options in sorted(files.items()):
        groups[file.suffix, options].append(file)
    made = []
    for (_, options), group in groups.items():
        for program in [file for file in group if MAIN.search(file.read_text())][1:]:
            group.remove(program)
            made.append((options, [program]))
        size = math.ceil(len(group) / math.ceil(len(group) / BATCH_FILES))
        made += [(options, group[start : start + size]) for start in range(0, len(group), size)]
    return sorted(made, key=lambda batch: -sum(file.stat().st_size for file in batch[1]))


def findings(options: Options, files: list[Path]) -> list[str]:
    """One text for each file that has findings.

    Files may clash in a batch, as when two define the same private name. So a batch that fails is
    split, and only what a file shows on its own is reported.
    """
    *others, last = files
    included = [f"--include={file}" for file in others]
    command = ["clang-tidy", "--quiet", str(last), "--", *options, *FLAGS, *included]
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=ENVIRONMENT, check=False
    )
    if result.returncode == 0:
        return []
    if not others:
        return [result.stdout or f"{last}: clang-tidy failed\n{result.stderr}"]
    errors = [line for line in result.stdout.splitlines() if ": error: " in line]
    print(f"clang-tidy: splitting a batch, which is slow, for: {''.join(errors[:1])}", flush=True)
    blamed = [file for file in files if any(line.startswith(f"{file}:") for line in errors)]
    first = blamed if 0 < len(blamed) < len(files) else files[: len(files) // 2]
    rest = [file for file in files if file not in first]
    return findings(options, first) + findings(options, rest)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("paths", type=Path, nargs="*", help="only these files or folders")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    if not (build / "compile_commands.json").is_file():
        parser.error(f"{build} is not configured; run: cmake --preset release")
    wanted = [path.resolve() for path in arguments.paths] or [ROOT]
    files = {
        file: options
        for file, options in compiled_files(build).items()
        if any(map(file.is_relative_to, wanted))
    }
    if not files:
        parser.error(f"{build} compiles none of those files")

    failed = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for texts in pool.map(lambda batch: findings(*batch), batches(files)):
            print(*texts, sep="", end="", flush=True)
            failed += len(texts)
    print(f"clang-tidy: {failed} of {len(files)} files have findings")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
