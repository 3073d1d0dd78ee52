"""Reduces samples to rows: a median for each contender, within one placement of the cores."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from warpline_tool import NAME as WARPLINE
from work import COLLECTIVES, STREAMS, Sample

# Probes of one placement vary by a tenth or two, and placements differ by a factor of 2 or more.
SAME_PLACEMENT = 1.4

# Below this size a stream is reported as a message rate.
RATE_BELOW_BYTES = 1024

TEST_ORDER = (
    "latency",
    "bandwidth",
    "put-latency",
    "put",
    "match",
    "startup",
    "resident",
    *COLLECTIVES,
)

Key = tuple[str, str, int]


@dataclass(frozen=True)
class Figure:
    median: float
    spread: float  # The range of the samples, as a share of their median.
    samples: int
    partial: bool


@dataclass(frozen=True)
class Row:
    test: str
    payload: str
    size: int
    placement_ns: float | None
    unit: str
    higher_is_better: bool
    figures: dict[str, Figure]
    path: str
    best_peer: str | None
    ratio: float | None  # Warpline's figure over the best peer's.
    unseen_rivals: list[str]  # Peers with no sample in this placement that might have been best.


def alike(first_ns: float, second_ns: float) -> bool:
    return max(first_ns, second_ns) <= SAME_PLACEMENT * min(first_ns, second_ns)


def steady_probe_ns(sample: Sample) -> float | None:
    """None if the cores moved during the sample, or if that is unknown."""
    before, after = sample.probe_before_ns, sample.probe_after_ns
    return (before + after) / 2 if before and after and alike(before, after) else None


def find_placements(probes_ns: Sequence[float]) -> dict[float, float]:
    """Maps each probe to its cluster's median. Dense clusters go first, so strays join none up."""
    placements: dict[float, float] = {}
    left = sorted(probes_ns)
    while left:
        cluster = max(([ns for ns in left if alike(ns, centre)] for centre in left), key=len)
        placements |= dict.fromkeys(cluster, statistics.median(cluster))
        left = [ns for ns in left if ns not in placements]
    return placements


def unit_of(test: str, size: int) -> str:
    if test in STREAMS:
        return "M/s" if size < RATE_BELOW_BYTES else "GB/s"
    return {"startup": "ms", "resident": "MiB"}.get(test, "us")


def in_unit(sample: Sample) -> float:
    value = sample.value
    return {
        "us": value,
        "ms": value / 1e3,
        "MiB": value / 2**20,
        "M/s": 1 / value,
        "GB/s": sample.size / value / 1e3,
    }[unit_of(sample.test, sample.size)]


def figures_of(samples: Sequence[Sample]) -> dict[str, Figure]:
    figures = {}
    for name in dict.fromkeys(sample.contender for sample in samples):
        own = [sample for sample in samples if sample.contender == name]
        values = [in_unit(sample) for sample in own]
        median = statistics.median(values)
        spread = (max(values) - min(values)) / median
        figures[name] = Figure(median, spread, len(own), any(sample.partial for sample in own))
    return figures


def rank_peers(figures: dict[str, Figure], higher_is_better: bool) -> list[str]:
    peers = [name for name in figures if name != WARPLINE]
    return sorted(peers, key=lambda name: figures[name].median, reverse=higher_is_better)


def make_row(key: Key, placement_ns: float | None, here: list[Sample], every: list[Sample]) -> Row:
    """`here` are the row's samples in this placement, and `every` are those in any or none."""
    test, payload, size = key
    higher_is_better = test in STREAMS
    figures = figures_of(here)
    best = next(iter(rank_peers(figures, higher_is_better)), None)
    overall = rank_peers(figures_of(every), higher_is_better)
    ahead_overall = overall[: overall.index(best)] if best else overall
    both = best is not None and WARPLINE in figures
    return Row(
        test,
        payload,
        size,
        placement_ns,
        unit_of(test, size),
        higher_is_better,
        figures,
        path=next((sample.path for sample in here if sample.path), ""),
        best_peer=best,
        ratio=figures[WARPLINE].median / figures[best].median if best and both else None,
        unseen_rivals=[name for name in ahead_overall if name not in figures],
    )


def summarise(samples: Sequence[Sample], by_placement: bool) -> list[Row]:
    """With `by_placement`, a timed message counts only if its probes show where the cores were."""
    probes = [steady_probe_ns(sample) for sample in samples]
    placements = find_placements([ns for ns in probes if ns])
    every: dict[Key, list[Sample]] = defaultdict(list)
    placed: dict[Key, dict[float | None, list[Sample]]] = defaultdict(lambda: defaultdict(list))
    for sample, probe_ns in zip(samples, probes, strict=True):
        key = (sample.test, sample.payload, sample.size)
        every[key].append(sample)
        if not by_placement or sample.test in ("startup", "resident", "crowded"):
            placed[key][None].append(sample)
        elif probe_ns:
            placed[key][placements[probe_ns]].append(sample)
    rows = [
        make_row(key, placement_ns, here, every[key])
        for key in every
        for placement_ns, here in (placed[key] or {None: []}).items()
    ]
    return sorted(rows, key=reading_order)


def reading_order(row: Row) -> tuple[int, bool, float, int]:
    return TEST_ORDER.index(row.test), row.payload == "touched", row.placement_ns or 0, row.size
