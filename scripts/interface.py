"""Compares the C interface, the device ABI and the settings with the record of their release."""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

HEADER = "include/warpline/warpline.h"
DEVICE_HEADERS = "include/warpline/detail"
RECORD = "src/api/released.txt"

COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
FUNCTION = re.compile(r"^WPL_API [^(;]*\b(wpl_\w+)\(([^)]*)\)", re.MULTILINE)
PARAMETER = re.compile(r"(\w+)(?:,|$)")
STRUCT = re.compile(r"typedef struct (\w+) \{(.*?)\}", re.DOTALL)
MEMBER = re.compile(r"(\w+)(?:\[\w+\])?;")
ALIAS = re.compile(r"^typedef (?:u?int\d+_t |\w+ \(\*|struct \w+\* )(wpl_\w+)", re.MULTILINE)
CONSTANT = re.compile(r"(?<=#define )WPL_(?!API|VERSION_|DEVICE_)\w+|\bWPL_\w+(?=\s*[=,}])")

# All that the device headers declare is ABI, except these, which never leave one kernel.
KERNEL_PRIVATE = {
    *("BarrierResult", "FastFiring", "Firing", "ProxyWait", "SendSource", "ShareRange"),
    *("SliceSelection", "StartWait", "WordWait"),
    *("CacheHint", "DirectReach", "Edges", "Pack16", "ThreadPlace"),
    *("kCheckPeriodNs", "kGiveUp", "kGraceNs", "kGrainBytes", "kStallNs"),
}
# The plain functions of these headers pack and unpack shared words.
ENCODING_HEADERS = ("abi.hpp", "ll_packet.hpp", "wqe.hpp")

IGNORED = re.compile(
    r"^\s*#(?:.*\\\n)*.*|\b(?:public|protected|private):|alignas\([^()]*\)|\[\[\w+\]\]",
    re.MULTILINE,
)
SCOPE = re.compile(r"(namespace|struct|class|union|enum)\b(?: class)? ?(\w*)")
FUNCTION_HEAD = re.compile(r"[^=(]*?(\w+|operator\W+) ?\(")
VARIABLE = re.compile(r"(\w+) ?(?:\[[^]]*\])* ?(?:[={]|$)")
LOCAL_CONSTANT = re.compile(r"constexpr Word (\w+) = ([^;]+);")
IDENTIFIER = re.compile(r"\b(?!u?int\d+_t\b)[A-Za-z_]\w*")

PRELUDE = """
#include <cxxabi.h>
#include <warpline/warpline.h>
#include <iostream>
#include <type_traits>
#include <typeinfo>
#define TYPE(of) abi::__cxa_demangle(typeid(of).name(), nullptr, nullptr, nullptr)
using namespace warpline::device::detail;
template <class T> std::string shape() {
  using Element = std::remove_all_extents_t<T>;
  std::string text = std::to_string(sizeof(T));
  if constexpr (std::is_array_v<T>) text += " of " + shape<Element>();
  if constexpr (std::is_signed_v<T> && !std::is_same_v<T, char>)  // Machines differ on char.
    text += std::is_integral_v<T> ? " signed" : " floating";
  if constexpr (requires(T pointer) { sizeof *pointer; } && std::is_pointer_v<T>)
    text += " to " + std::to_string(sizeof(std::remove_pointer_t<T>));
  return text;
}
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def declarations(code: str) -> Iterator[tuple[str, str]]:
    """Splits the code of one C++ scope into heads and bodies. A variable has no body."""
    start = opening = depth = 0
    for mark in re.finditer(r"[{};]", code):
        depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
        if mark[0] == "{" and depth == 1:
            opening = mark.start()
        elif mark[0] == ";" and depth == 0:
            yield code[start : mark.start()].strip(), ""
            start = mark.end()
        elif mark[0] == "}" and depth == 0:
            head = code[start:opening].strip()
            if not head or head.startswith("template") or SCOPE.match(head) or is_function(head):
                yield head, code[opening + 1 : mark.start()]
                start = mark.end()


def is_function(head: str) -> bool:
    return FUNCTION_HEAD.match(head) is not None


def digest_without_names(code: str) -> str:
    """Numbers the identifiers in their order of appearance, so that a rename changes nothing."""
    numbers: dict[str, int] = {}
    code = IDENTIFIER.sub(lambda name: f"${numbers.setdefault(name[0], len(numbers))}", code)
    return hashlib.sha256("".join(code.split()).encode()).hexdigest()[:16]


def scope_facts(code: str, scope: str, has_encodings: bool) -> Iterator[str]:
    """Yields C++ that prints "KIND NAME VALUE". `scope` is empty, or like "NicPlan::"."""
    for head, body in declarations(code):
        if not head or re.match(r"(template|using|static_assert|friend)\b", head):
            continue
        if opened := SCOPE.match(head):
            if opened[1] == "namespace":
                yield from scope_facts(body, scope, has_encodings)
            elif body and opened[2] not in KERNEL_PRIVATE:
                yield from type_facts(opened[1], scope + opened[2], body, has_encodings)
        elif function := FUNCTION_HEAD.match(head):
            if has_encodings and body:
                signature = head[function.end() :]
                yield f'"encoding {scope}{function[1]} {digest_without_names(signature + body)}"'
        elif (variable := VARIABLE.search(head)) and variable[1] not in KERNEL_PRIVATE:
            name = scope + variable[1]
            if "constexpr" in head.split():
                yield f'"constant {name} " << +{name}'
            else:
                offset = f"offsetof({scope.removesuffix('::')}, {variable[1]})"
                yield f'"member {name} " << {offset} << " " << shape<decltype({name})>()'


def type_facts(keyword: str, name: str, body: str, has_encodings: bool) -> Iterator[str]:
    yield f'"type {name} " << sizeof({name}) << " " << alignof({name})'
    if keyword == "enum":
        for each in re.findall(r"(?:^|,)\s*(\w+)", body):
            yield f'"constant {name}::{each} " << static_cast<long long>({name}::{each})'
    else:
        yield from scope_facts(body, f"{name}::", has_encodings)


def device_facts(root: Path) -> Iterator[str]:
    for header in sorted((root / DEVICE_HEADERS).glob("*.hpp")):
        code = COMMENT.sub("", header.read_text(encoding="utf-8"))
        code = " ".join(IGNORED.sub("", code).split())
        yield from scope_facts(code, "", header.name in ENCODING_HEADERS)
        # A function's own constants of this type are the fields and limits of shared words.
        for found in LOCAL_CONSTANT.finditer(code):
            is_local = not code.endswith(("inline ", "static "), 0, found.start())
            if is_local and found[1] not in KERNEL_PRIVATE:
                yield f'"constant {header.stem}::{found[1]} " << Word({found[2]})'


def declared_facts(root: Path) -> list[str]:
    """The compiler works out the types, the offsets and the values."""
    header = COMMENT.sub("", (root / HEADER).read_text(encoding="utf-8"))
    lines = [f'"constant {name} " << {name}' for name in CONSTANT.findall(header)]
    lines += [f'"type {name} " << TYPE({name})' for name in ALIAS.findall(header)]
    lines += [
        f'"function {name}({", ".join(PARAMETER.findall(parameters))}) " << TYPE({name})'
        for name, parameters in FUNCTION.findall(header)
    ]
    lines += [f'"device " << WPL_DEVICE_VERSION << " " << {fact}' for fact in device_facts(root)]
    for name, body in STRUCT.findall(header):
        lines.append(f'"struct {name} " << sizeof({name})')
        lines += [
            f'"member {name}.{each} " << offsetof({name}, {each}) << " " << TYPE({name}().{each})'
            for each in MEMBER.findall(body)
        ]
    includes = "".join(
        f"#include <warpline/detail/{each.name}>\n"
        for each in sorted((root / DEVICE_HEADERS).glob("*.hpp"))
    )
    statements = "".join(f"std::cout << {line} << '\\n';\n" for line in lines)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.cpp"), Path(folder, "facts")
        source.write_text(f"{includes}{PRELUDE}int main() {{\n{statements}}}\n", encoding="utf-8")
        options = ("-std=c++20", "-fno-access-control", f"-I{root / 'include'}")
        output_of(os.environ.get("CXX", "c++"), *options, source, "-o", program)
        return output_of(program).splitlines()


def built_facts(build: Path) -> list[str]:
    symbols = output_of("nm", "--dynamic", "--defined-only", build / "lib" / "libwarpline.so")
    settings = json.loads(output_of(build / "bin" / "warpline", "settings", "--json"))["settings"]
    return [f"symbol {line.split()[-1]}" for line in symbols.splitlines()] + [
        f"setting {each['name']}" for each in settings
    ]


def with_new_names(recorded: set[str], present: set[str]) -> set[str]:
    """Returns the record, with the device facts that have only been renamed under their new names.

    A name that is still in use is never taken for renamed, so swapping two members is a break.
    """

    def split(lines: set[str]) -> dict[str, list[str]]:
        return {line: line.split(" ", 4) for line in sorted(lines) if line.startswith("device ")}

    old, new = split(recorded), split(present)
    old_names, new_names = ({(f[1], f[3]) for f in side.values()} for side in (old, new))
    kept = old_names & new_names

    def by_layout(facts: dict[str, list[str]]) -> dict[tuple[str, ...], list[str]]:
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for line, (_, version, kind, name, value) in facts.items():
            scope = name.rpartition("::")[0]
            if (version, name) not in kept:
                groups[version, kind, scope if (version, scope) in kept else "", value].append(line)
        return groups

    renamed, appeared = set(recorded), by_layout(new)
    for layout, gone in by_layout(old).items():
        for old_line, new_line in zip(gone, appeared.get(layout, []), strict=False):
            renamed ^= {old_line, new_line}
    return renamed


def still_binding(recorded: set[str], present: set[str]) -> set[str]:
    """The device's layout may change together with its version."""
    devices = {line.split()[1] for line in present if line.startswith("device ")}
    return {
        line for line in recorded if not line.startswith("device ") or line.split()[1] in devices
    }


def breaks(recorded: set[str], present: set[str]) -> list[str]:
    nodes = {line.partition("@@")[2] for line in recorded} - {""}
    return [f"released, and now changed or gone: {line}" for line in recorded - present] + [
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
    recorded = with_new_names(still_binding(recorded, present), present)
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
