"""Writes the declarations and comments of warpline.h into docs/reference.md, below its marker."""

import argparse
import os
import re
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

HEADER = "include/warpline/warpline.h"
PAGE = "docs/reference.md"
MARKER = "<!-- scripts/reference.py writes the rest from warpline.h. -->\n"

TOPIC = re.compile(r"^/\* ---- (.+?) -+ \*/\n", re.MULTILINE)
LEADING_COMMENT = re.compile(r"/\*(.*?)\*/\n?", re.DOTALL)
FUNCTION = re.compile(r"^WPL_API [^(;]*\b(wpl_\w+)\(", re.MULTILINE)
TYPE = re.compile(r"^(?:typedef [^{(;]*|\} |typedef [^{(;]*\(\*)\b(wpl_\w+)[;)]", re.MULTILINE)
CONSTANT = re.compile(r"(?<=#define )WPL_\w+|\bWPL_\w+(?= =)")
# Text that is quoted already comes first, so that the names in it are passed over.
NAME_IN_PROSE = re.compile(r"`.*?`|\".*?\"|(\*\w+|\b(?:wpl|WPL|WARPLINE|CUDA)_\w+(?:\(\)|=\d+)?)")


@dataclass(frozen=True)
class Entry:
    """One paragraph of the header. Without code, it is about its whole topic."""

    prose: str
    code: str

    def title(self) -> str:
        names = FUNCTION.findall(self.code) or TYPE.findall(self.code)
        constants = CONSTANT.findall(self.code)
        if not names and not constants:
            raise ValueError(f"{HEADER} has a paragraph that declares no name:\n{self.code}")
        prefix = os.path.commonprefix(constants).rpartition("_")[0]
        if not names and len(constants) > 2 and prefix != "WPL":
            names = [prefix + "_*"]
        return ", ".join(f"`{name}`" for name in names or constants)

    def markdown(self) -> list[str]:
        code = re.sub(r"^WPL_API |(?<=\n) {8}(?= {8})", "", self.code, flags=re.MULTILINE)
        declaration = [f"### {self.title()}", f"```c\n{code}\n```"] if code else []
        return declaration + ([self.prose] if self.prose else [])


@dataclass(frozen=True)
class Topic:
    name: str
    entries: list[Entry] = field(default_factory=list)

    def index_row(self) -> str:
        functions = ", ".join(
            f"[`{name}`](#{anchor_of(entry.title())})"
            for entry in self.entries
            for name in FUNCTION.findall(entry.code)
        )
        return f"| [{self.name}](#{anchor_of(self.name)}) | {functions} |"


def anchor_of(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def prose_of(comment: str) -> str:
    text = re.sub(r"^ \*(?= |$)", "", comment, flags=re.MULTILINE)
    paragraphs = (" ".join(each.split()) for each in text.split("\n\n"))
    quoted = (
        NAME_IN_PROSE.sub(lambda found: f"`{found[1]}`" if found[1] else found[0], each)
        for each in paragraphs
    )
    return "\n\n".join(textwrap.fill(each, 100, break_on_hyphens=False) for each in quoted)


def rules_of(header: str) -> list[str]:
    """The list in the header's first comment, after the line that leads to it."""
    comment = header[: header.index("*/")]
    lead, *rules = comment.partition("\n *\n")[2].split("\n *  - ")
    items = ("- " + prose_of(rule).replace("\n", "\n  ") for rule in rules)
    return [prose_of(lead), "\n".join(items)]


def entries_of(text: str) -> list[Entry]:
    entries = []
    # A blank line inside a struct is followed by an indented one.
    for paragraph in re.split(r"\n\n+(?=\S)", text.strip()):
        comment = LEADING_COMMENT.match(paragraph)
        code = paragraph[comment.end() :] if comment else paragraph
        entries.append(Entry(prose_of(comment[1]) if comment else "", code))
    return entries


def topics_of(header: str) -> list[Topic]:
    start = header.index("#define WPL_VERSION_MAJOR")
    end = header.rindex("#ifdef __cplusplus")
    versions, *parts = TOPIC.split(header[start:end])
    named = zip(["Version", *parts[::2]], [versions, *parts[1::2]], strict=True)
    return [Topic(name, entries_of(text)) for name, text in named]


def generated(header: str) -> str:
    topics = topics_of(header)
    rows = (topic.index_row() for topic in topics)
    index = "\n".join(["| Topic | Functions |", "|---|---|", *rows])
    blocks = [*rules_of(header), "## Index", index]
    for topic in topics:
        blocks.append(f"## {topic.name}")
        blocks += [block for entry in topic.entries for block in entry.markdown()]
    return "\n" + "\n\n".join(blocks) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say whether it is up to date")
    parser.add_argument("root", type=Path, help="the folder that holds include/ and docs/")
    options = parser.parse_args()
    try:
        page = (options.root / PAGE).read_text(encoding="utf-8")
        preface, marker, _ = page.partition(MARKER)
        if not marker:
            raise ValueError(f"{PAGE} lacks the line {MARKER.strip()}")
        wanted = preface + marker + generated((options.root / HEADER).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if page != wanted and options.check:
        print(f"{PAGE} differs from {HEADER}; run make format", file=sys.stderr)
        return 1
    if page != wanted:
        (options.root / PAGE).write_text(wanted, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
