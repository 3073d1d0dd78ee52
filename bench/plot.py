"""Draws Warpline beside the best peer, from files that `compare.py --json` has saved."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from work import format_size

TESTS = {"latency": "Half a round trip, µs", "bandwidth": "Bandwidth, GB/s"}
Row = dict[str, Any]


def rows_to_draw(rows: list[Row], test: str) -> list[Row]:
    """For each size, the placement in which the cores are nearest."""
    chosen: dict[int, Row] = {}
    for row in sorted(rows, key=lambda each: each["placement_ns"] or 0):
        if (row["test"], row["payload"]) == (test, "untouched") and row["ratio"] is not None:
            chosen.setdefault(row["size"], row)
    return [chosen[size] for size in sorted(chosen)]


def value_of(row: Row, contender: str) -> float:
    median = float(row["figures"][contender]["median"])
    return median * int(row["size"]) / 1e3 if row["unit"] == "M/s" else median


def draw(axes: Any, rows: list[Row]) -> None:
    sizes = [row["size"] for row in rows]
    peers = [value_of(row, row["best_peer"]) for row in rows]
    axes.loglog(sizes, peers, "s--", color="#777777", markersize=4, label="Best peer")
    own = [value_of(row, "warpline") for row in rows]
    axes.loglog(sizes, own, "o-", color="#0b62c4", markersize=4, label="Warpline")
    axes.set_xticks(sizes, [format_size(size) for size in sizes], rotation=45, ha="right")
    if max(own + peers, default=0) < 100 * min(own + peers, default=0):
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(color="#e4e4e4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to write, such as speed.svg")
    parser.add_argument("columns", nargs="+", metavar="TITLE=FILE")
    options = parser.parse_args()
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "text.parse_math": False})
    figure = Figure(figsize=(3.4 * len(options.columns), 5.6), layout="constrained")
    grid = figure.subplots(len(TESTS), len(options.columns), squeeze=False)
    for place, column in enumerate(options.columns):
        title, _, name = column.rpartition("=")
        try:
            rows = json.loads(Path(name).read_text(encoding="utf-8"))["rows"]
        except (OSError, ValueError, KeyError) as error:
            parser.error(f"cannot read a comparison from {name}: {error}")
        grid[0][place].set_title(title)
        for line, (test, label) in zip(grid, TESTS.items(), strict=True):
            draw(line[place], rows_to_draw(rows, test))
            line[0].set_ylabel(label)
    grid[0][0].legend()
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
