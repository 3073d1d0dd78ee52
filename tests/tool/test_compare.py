"""bench/compare.py: its arithmetic on made-up samples, and short runs. No test judges speed."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parents[2] / "bench"
sys.path.insert(0, str(BENCH))

import mpi_peers  # noqa: E402
import perftest  # noqa: E402
import pingpong  # noqa: E402
import processes  # noqa: E402
import summary  # noqa: E402
import tables  # noqa: E402
from work import MIB, Job, RunFailed, Sample, parse_size, read_samples  # noqa: E402

TOOL = Path(os.environ["TOOL_UNDER_TEST"]).resolve()
BUILD = TOOL.parent.parent
DEADLINE_S = 200
PEERS = [Path(path) for path in os.environ.get("PEERS", "").split(os.pathsep) if path]
NEAR, FAR = 70, 250
BRIEF = ("--rounds", "1", "--time", "1ms")


def latency(contender: str, value: float, before: float, after: float | None = None) -> Sample:
    return Sample(contender, "latency", "untouched", 8, value, before, after or before)


class Summary(unittest.TestCase):
    def test_ratio_is_to_the_best_peer_in_the_same_placement(self) -> None:
        near, far = summary.summarise(
            [
                *(latency("warpline", value, NEAR) for value in (1, 2, 4)),
                latency("a", 4, NEAR + 8),
                latency("b", 8, NEAR - 5),
                latency("warpline", 9, FAR),
                latency("a", 30, FAR - 40),
                latency("b", 10, FAR),
            ],
            by_placement=True,
        )
        self.assertEqual((near.best_peer, near.ratio), ("a", 0.5))
        self.assertEqual((far.best_peer, far.ratio), ("b", 0.9))
        self.assertEqual(near.figures["warpline"], summary.Figure(2, 1.5, 3, partial=False))

    def test_no_ratio_is_formed_across_placements(self) -> None:
        samples = [latency("warpline", 1, NEAR), latency("a", 4, FAR), latency("a", 2, NEAR, FAR)]
        rows = summary.summarise(samples, by_placement=True)
        self.assertEqual([list(row.figures) for row in rows], [["warpline"], ["a"]])
        self.assertEqual([row.ratio for row in rows], [None, None])

    def test_row_stays_when_every_sample_moved(self) -> None:
        rows = summary.summarise([latency("warpline", 1, NEAR, FAR)], by_placement=True)
        self.assertEqual([row.figures for row in rows], [{}])
        self.assertIn("latency 8 B", tables.ratios_table(rows))

    def test_ratio_is_doubted_when_a_better_peer_is_missing(self) -> None:
        samples = [latency("warpline", 1, NEAR), latency("a", 4, NEAR)]
        samples += [latency("quick", 3, FAR), latency("slow", 50, FAR)]
        near, _ = summary.summarise(samples, by_placement=True)
        self.assertEqual(near.unseen_rivals, ["quick"])
        self.assertIn("0.250?", tables.ratios_table([near]))

    def test_stray_probes_do_not_join_two_placements(self) -> None:
        placements = summary.find_placements([NEAR] * 5 + [95, 125, 160, 200] + [FAR] * 5)
        self.assertEqual((placements[NEAR], placements[FAR]), (NEAR, FAR))

    def test_bandwidth_is_better_when_higher(self) -> None:
        times = {"warpline": 1, "a": 2, "b": 4}
        samples = [Sample(name, "bandwidth", "touched", 8000, us) for name, us in times.items()]
        (row,) = summary.summarise(samples, by_placement=False)
        self.assertEqual((row.unit, row.figures["warpline"].median), ("GB/s", 8))
        self.assertEqual((row.best_peer, row.ratio), ("a", 2))


class Parsing(unittest.TestCase):
    def test_sizes(self) -> None:
        sizes = [parse_size(text) for text in ("0", " 64 KiB ", "1.5mb", "010")]
        self.assertEqual(sizes, [0, 65536, 3 * MIB // 2, 10])
        for text in ("", "-1", "0.5", "8X"):
            self.assertRaises(ValueError, parse_size, text)

    def test_missing_row_is_a_failure(self) -> None:
        job = Job("latency", "untouched", (8, 64), 1)
        row = '{"bytes":8,"median_us":1,"probe_before_ns":null,"probe_after_ns":null}'
        with self.assertRaisesRegex(RunFailed, "1 rows for 2 sizes"):
            read_samples("a", job, f"a warning\n{row}\n")

    def test_perftest_gets_its_better_latency_and_its_mean_bandwidth(self) -> None:
        output = (
            "batch,iterations,50.0_percentile_lat,avg_lat,overall_lat,"
            "avg_bw,overall_bw,avg_mr,overall_mr\n"
            "8,20000,0.040,0.050,0.050,1,1,16000000,16000000\n"
            "[1.2] UCX WARN a, b\n"
            "65536, 200,9.000,7.000,8.000,1,1,125000,125000\n"
        )
        self.assertEqual(perftest.read_times_us("latency", output), {8: 0.04, 65536: 8})
        self.assertEqual(perftest.read_times_us("bandwidth", output), {8: 0.0625, 65536: 8})

    def test_perftest_gets_the_window_of_the_tool(self) -> None:
        command = [str(TOOL), "bench", "bandwidth", "--sizes=8,3M,65M", "--time=1ms", "--json"]
        rows = [json.loads(line) for line in processes.run(command, {}, DEADLINE_S).splitlines()]
        windows = [perftest.window_for("host", row["bytes"]) for row in rows]
        self.assertEqual(windows, [row["window"] for row in rows])


class Processes(unittest.TestCase):
    def test_failure_carries_status_and_reason(self) -> None:
        with self.assertRaisesRegex(RunFailed, r"exited with 7\s+no device"):
            processes.run(["sh", "-c", "echo no device >&2; exit 7"], {}, DEADLINE_S)

    def test_deadline_ends_the_process(self) -> None:
        with processes.Process(["sleep", "1000"], {}) as process:
            self.assertRaisesRegex(RunFailed, "did not end", process.finish, 0.05)
            self.assertFalse(process.running())


def compare(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-B", BENCH / "compare.py", "--build", BUILD, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)


@unittest.skipIf(len(os.sched_getaffinity(0)) < 2, "a comparison needs two CPUs")
class Runs(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="with space ")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def results(self, *arguments: str | Path) -> Any:
        result = compare(*BRIEF, *arguments, "--json")
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)

    def test_prints_tables_and_saves_the_samples(self) -> None:
        saved = self.folder / "results.json"
        result = compare(*BRIEF, "--sizes", "8,4K", "--depths", "300", "--json", saved)
        self.assertEqual(result.returncode, 0, result.stderr)
        for label in ("latency 4 KiB touched", "bandwidth 8 B", "match 300 deep", "resident"):
            self.assertIn(label, result.stdout)
        samples = json.loads(saved.read_text())["samples"]
        self.assertEqual(sum(sample["contender"] == "warpline" for sample in samples), 29)
        self.assertIn("allreduce 8 B, 8 ranks", result.stdout)

    def test_broken_peer_is_reported_and_the_rest_goes_on(self) -> None:
        program = self.folder / "bin" / "ucx_perftest"
        program.parent.mkdir()
        program.write_text("#!/bin/sh\necho no transport >&2\nexit 1\n")
        program.chmod(0o755)
        results = self.results("--perftest", "--peer", self.folder, "--tests=latency", "--sizes=8")
        self.assertIn("no transport", results["failures"][0]["reason"])
        self.assertEqual([list(row["figures"]) for row in results["rows"]], [["warpline"]])

    def test_bad_input_is_named(self) -> None:
        for arguments, cause in (
            (["--sizes", "8X"], "8x"),
            (["--sizes", "2G"], "2G"),
            (["--tests", "speed"], "speed"),
            (["--rounds", "0"], "--rounds"),
            (["--time", "soon"], "soon"),
            (["--cpus", "0,0"], "two different CPUs"),
            (["--memory", "cuda", "--tests", "match"], "only latency and bandwidth"),
            (["--transport", "ofi", "--tests", "bandwidth"], "only the latency"),
            (["--provider", "tcp"], "--transport ofi"),
            (["--build", str(self.folder)], "run make"),
            (["--peer", str(self.folder / "absent")], "absent"),
            (["--perftest", "--only", "nobody"], "nobody"),
            (["--perftest", "--json", str(self.folder / "absent" / "file")], "absent"),
        ):
            with self.subTest(arguments=arguments):
                result = compare(*arguments)
                self.assertEqual(result.returncode, 2, result.stderr)
                self.assertIn(cause, result.stderr)
                self.assertNotIn("Traceback", result.stderr)

    def test_mpi_runs_the_same_rows(self) -> None:
        if not mpi_peers.find_installations(PEERS):
            self.skipTest("no MPI is on PATH or in PEERS")
        work = ("--only", "*-ob1,*-shm", "--sizes", "0,4100", "--depths", "300")
        result = compare(*BRIEF, *work, "--json")
        if result.returncode != 0 and "mpi.h: No such file" in result.stderr:
            self.skipTest("the MPI on PATH has a launcher but no headers")
        self.assertEqual(result.returncode, 0, result.stderr)
        results = json.loads(result.stdout)
        self.assertEqual(results["failures"], [])
        self.assert_same_rows_for_all(results)

    def test_perftest_runs_the_same_rows(self) -> None:
        if not perftest.find_programs(PEERS):
            self.skipTest("no ucx_perftest is on PATH or in PEERS")
        results = self.results("--perftest", "--sizes", "8,64K")
        self.assertEqual(results["failures"], [])
        self.assert_same_rows_for_all(results)

    def test_pingpong_runs_the_same_rows(self) -> None:
        has_ofi = "WARPLINE_HAS_OFI:INTERNAL=ON" in (BUILD / "CMakeCache.txt").read_text()
        if not has_ofi or not pingpong.find_program(PEERS):
            self.skipTest("it needs a build with libfabric, and fi_pingpong")
        results = self.results("--transport", "ofi")
        self.assertEqual(results["failures"], [])
        self.assertEqual(results["rows"][0]["path"], "ofi/inline")
        self.assert_same_rows_for_all(results)

    def assert_same_rows_for_all(self, results: Any) -> None:
        rows: dict[str, list[Any]] = {name: [] for name in results["contenders"]}
        for sample in results["samples"]:
            rows[sample["contender"]].append((sample["test"], sample["payload"], sample["size"]))
        self.assertGreater(len(rows), 1)
        self.assertEqual(rows, dict.fromkeys(rows, rows["warpline"]))


if __name__ == "__main__":
    unittest.main()
