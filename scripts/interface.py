"""Compares the C interface and the settings with the record of what has been released."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HEADER = "include/warpline/warpline.h"
DEVICE_LAYOUT = "include/warpline/detail/layout.hpp"
RECORD = "src/api/released.txt"

COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
FUNCTION = re.compile(r"^WPL_API [^(;]*\b(wpl_\w+)\(([^)]*)\)", re.MULTILINE)
PARAMETER = re.compile(r"(\w+)(?:,|$)")
STRUCT = re.compile(r"typedef struct (\w+) \{(.*?)\}", re.DOTALL)
MEMBER = re.compile(r"(\w+)(?:\[\w+\])?;")
ALIAS = re.compile(r"^typedef (?:u?int\d+_t |\w+ \(\*|struct \w+\* )(wpl_\w+)", re.MULTILINE)
CONSTANT = re.compile(r"(?<=#define )WPL_(?!API|VERSION_|DEVICE_)\w+|\bWPL_\w+(?=\s*[=,}])")

PRELUDE = """
#include <cxxabi.h>
#include <warpline/warpline.h>
#include <iostream>
#include <typeinfo>
#define TYPE(of) abi::__cxa_demangle(typeid(of).name(), nullptr, nullptr, nullptr)
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def declared_facts(root: Path) -> list[str]:
    """The compiler works out the types, the offsets and the values."""
    header = COMMENT.sub("", (root / HEADER).read_text(encoding="utf-8"))
    lines = [f'"constant {name} " << {name}' for name in CONSTANT.findall(header)]
    lines += [f'"type {name} " << TYPE({name})' for name in ALIAS.findall(header)]
    lines += [
        f'"function {name}({", ".join(PARAMETER.findall(parameters))}) " << TYPE({name})'
        for name, parameters in FUNCTION.findall(header)
    ]
    layout = COMMENT.sub("", (root / DEVICE_LAYOUT).read_text(encoding="utf-8"))
    digest = hashlib.sha256("".join(layout.split()).encode()).hexdigest()[:16]
    lines.append(f'"device " << WPL_DEVICE_VERSION << " {digest}"')
    for name, body in STRUCT.findall(header):
        lines.append(f'"struct {name} " << sizeof({name})')
        lines += [
            f'"member {name}.{each} " << offsetof({name}, {each}) << " " << TYPE({name}().{each})'
            for each in MEMBER.findall(body)
        ]
    statements = "".join(f"std::cout << {line} << '\\n';\n" for line in lines)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.cpp"), Path(folder, "facts")
        source.write_text(f"{PRELUDE}int main() {{\n{statements}}}\n", encoding="utf-8")
        output_of(os.environ.get("CXX", "c++"), f"-I{root / 'include'}", source, "-o", program)
        return output_of(program).splitlines()


def built_facts(build: Path) -> list[str]:
    symbols = output_of("nm", "--dynamic", "--defined-only", build / "lib" / "libwarpline.so")
    settings = json.loads(output_of(build / "bin" / "warpline", "settings", "--json"))["settings"]
    return [f"symbol {line.split()[-1]}" for line in symbols.splitlines()] + [
        f"setting {each['name']}" for each in settings
    ]


def breaks(recorded: set[str], present: set[str]) -> list[str]:
    """The device's layout may change together with its version."""
    devices = {line.split()[1] for line in present if line.startswith("device ")}
    nodes = {line.partition("@@")[2] for line in recorded} - {""}
    return [
        f"released, and now changed or gone: {line}"
        for line in recorded - present
        if not line.startswith("device ") or line.split()[1] in devices
    ] + [
        f"new, and so needs a new node in exports.map: {line}"
        for line in present - recorded
        if line.partition("@@")[2] in nodes
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", action="store_true", help="record what is new")
    parser.add_argument("root", type=Path, help="the folder that holds include/ and src/")
    parser.add_argument("build", type=Path, help="the folder that holds bin/ and lib/")
    options = parser.parse_args()
    record = options.root / RECORD
    try:
        recorded = set(record.read_text(encoding="utf-8").splitlines())
        present = {*declared_facts(options.root), *built_facts(options.build)}
    except (OSError, subprocess.CalledProcessError) as error:
        parser.error(str(error))
    complaints = breaks(recorded, present)
    if options.add and not complaints:
        record.write_text(
            "".join(f"{line}\n" for line in sorted(present | recorded)), encoding="utf-8"
        )
        return 0
    complaints += [f"not in {RECORD}; run with --add: {line}" for line in present - recorded]
    for complaint in sorted(complaints, reverse=True):
        print(complaint, file=sys.stderr)
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
