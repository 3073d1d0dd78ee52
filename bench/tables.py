"""The text form of a comparison."""

from collections.abc import Sequence

from summary import Figure, Row
from warpline_tool import NAME as WARPLINE
from work import CROWD, format_size

LEGEND = """\
ratio   Warpline's figure over the best peer's; Warpline leads below 1 in time and memory, and
        above 1 in M/s (million messages a second) and GB/s
probe   a cache line's time between the two cores; samples are compared only where it agrees
spread  the range of a contender's samples as a share of their median, and how many there were
?       a peer that did better in other samples has none at this probe time; run more rounds
~       cut short by the time budget, so it is the cost of the deepest matches"""


def label(row: Row) -> str:
    if row.test == "match":
        return f"match {row.size} deep"
    if row.test in ("barrier", "crowded"):
        return row.test if row.test == "barrier" else f"allreduce 8 B, {CROWD} ranks"
    if row.test in ("startup", "resident"):
        return {"startup": "launch to first message", "resident": "resident a rank"}[row.test]
    return f"{row.test} {format_size(row.size)}" + (" touched" if row.payload == "touched" else "")


def row_start(row: Row) -> list[str]:
    return [label(row), f"{row.placement_ns:.0f} ns" if row.placement_ns else "-", row.unit]


def number(value: float) -> str:
    """Three digits, and never an exponent."""
    places = next((places for places in range(6) if value * 10**places >= 100), 6)
    return f"{value:.{places}f}"


def median(figure: Figure | None) -> str:
    return ("~" if figure.partial else "") + number(figure.median) if figure else "-"


def spread(figure: Figure | None) -> str:
    if figure is None:
        return "-"
    return f"{figure.spread:.0%} ({figure.samples})" if figure.samples > 1 else "(1)"


def aligned(lines: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )


def medians_table(rows: Sequence[Row], names: Sequence[str]) -> str:
    lines = [["Medians", "probe", "unit", *names]]
    lines += [row_start(row) + [median(row.figures.get(name)) for name in names] for row in rows]
    return aligned(lines)


def ratio_line(row: Row) -> list[str]:
    ours, theirs = row.figures.get(WARPLINE), row.figures.get(row.best_peer or "")
    ratio = "-" if row.ratio is None else number(row.ratio) + ("?" if row.unseen_rivals else "")
    peer = [row.best_peer or "-", median(theirs), spread(theirs)]
    return [*row_start(row), median(ours), spread(ours), *peer, ratio, row.path]


def ratios_table(rows: Sequence[Row]) -> str:
    """Leaves out a placement that Warpline never met, unless the row would vanish with it."""
    measured = {label(row) for row in rows if WARPLINE in row.figures}
    shown = [row for row in rows if WARPLINE in row.figures or label(row) not in measured]
    heading = ["Ratios", "probe", "unit", WARPLINE, "spread", "best peer", "", "spread", "ratio"]
    return aligned([[*heading, "path"], *map(ratio_line, shown)])


def render(rows: Sequence[Row], names: Sequence[str]) -> str:
    return "\n\n".join([medians_table(rows, names), ratios_table(rows), LEGEND])
