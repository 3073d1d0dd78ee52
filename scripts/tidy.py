"""Runs clang-tidy, on every core, over the project's files that a build folder compiles."""

import argparse
import json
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
BATCH_FILES = 30

# The compile commands are written for GCC. The inside of fmt would only be more to read.
FLAGS = ("-Wno-unknown-warning-option", "-Wno-ignored-optimization-argument", "-UFMT_HEADER_ONLY")

UNITY_MEMBER = re.compile(r'#include "(.+)"')

Options = tuple[str, ...]


def compiled_files(build: Path) -> dict[Path, Options]:
    """Looks through the units of a unity build to the files that they include."""
    files: dict[Path, Options] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        options = tuple(words[1 : words.index("-o")])
        unit = Path(entry["file"])
        names = UNITY_MEMBER.findall(unit.read_text()) if unit.parent.name == "Unity" else [unit]
        files |= {Path(name).resolve(): options for name in names}
    return {file: options for file, options in files.items() if not file.is_relative_to(build)}


def batches(files: dict[Path, Options]) -> list[tuple[Options, list[Path]]]:
    """The files of a batch share a folder, a language and their compiler options."""
    groups: dict[tuple[Path, str, Options], list[Path]] = defaultdict(list)
    for file, options in sorted(files.items()):
        groups[file.parent, file.suffix, options].append(file)
    return [
        (options, group[start : start + BATCH_FILES])
        for (_, _, options), group in groups.items()
        for start in range(0, len(group), BATCH_FILES)
    ]


def findings(options: Options, files: list[Path]) -> list[str]:
    """One text for each file that has findings.

    Files may clash in a batch, as when two define the same private name. So a batch that fails is
    halved, and only what a file shows on its own is reported.
    """
    *others, last = files
    included = [f"--include={file}" for file in others]
    command = ["clang-tidy", "--quiet", str(last), "--", *options, *FLAGS, *included]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode == 0:
        return []
    if not others:
        return [result.stdout or f"{last}: clang-tidy failed\n{result.stderr}"]
    middle = len(files) // 2
    return findings(options, files[:middle]) + findings(options, files[middle:])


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
