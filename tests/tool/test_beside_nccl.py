"""`compare.py --nccl`, with scripts that stand for the launcher and for the measuring program."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).resolve().parents[2] / "bench" / "compare.py"
PRELOAD = "libwarpline_two_gpus_preload.so"
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith(("NCCL_", "SUITE_"))}
ONE_ROW = ("--tests", "exchange", "--starters", "graph", "--sizes", "32", "--ranks", "2")

# The launcher logs each run, and prints a fixed time for each library. FAULT names a library and
# what it does after its first row.
LAUNCHER = """
import json, os, sys, time
ranks, _, library, _, _, tests, starters, sizes = sys.argv[3:]
library = "nccl-tuned" if "NCCL_MIN_CTAS" in os.environ else library
with open(os.environ["LOG"], "a") as log:
    entry = {"library": library, "ranks": int(ranks), "tests": tests, "settings": dict(os.environ)}
    print(json.dumps(entry), file=log)
base = {"warpline": 2, "warpline-regions": 1, "nccl": 10, "nccl-tuned": 8, "nccl-windows": 4}
singles = {
    "cpu": {"cpu": 0},
    "quiet": {"quiet": 10, "quiet-empty": 11},
    "pool": {"pool": 30, "pool-malloc": 10},
}
print("NCCL version 2")
for test in tests.split(","):
    for name, factor in singles.get(test, {test: 1}).items():
        for starter in ["graph"] if test in singles else starters.split(","):
            for size in ["64"] if test in singles else sizes.split(","):
                row = {"test": name, "starter": starter, "bytes": int(size)}
                print(json.dumps(row | {"value": base[library] * factor}), flush=True)
                if os.environ.get("FAULT") == library + " exits":
                    sys.exit("wrong results")
                if os.environ.get("FAULT") == library + " hangs":
                    time.sleep(99)
"""
PROGRAM = """
import json, os, sys
if os.environ.get("FAULT") == "describe exits":
    sys.exit("cannot load NCCL")
print(json.dumps({"gpu": "Some GPU", "gpus": int(os.environ.get("GPUS", 1)), "sms": 132}))
"""


class BesideNccl(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        files = {"bin/warpline": LAUNCHER, "program": PROGRAM, "lib/libnccl.so.2": ""}
        for name, body in (files | {f"lib/{PRELOAD}": ""}).items():
            file = self.folder / name
            file.parent.mkdir(exist_ok=True)
            file.write_text(f"#!{sys.executable} -S\n{body}")
            file.chmod(0o700)

    def compare(self, *options: str, **variables: str) -> subprocess.CompletedProcess[str]:
        places = ["--build", self.folder, "--nccl", self.folder]
        places += ["--program", self.folder / "program"]
        return subprocess.run(
            [sys.executable, "-B", SCRIPT, *places, "--rounds", "1", *options],
            env=ENVIRONMENT | {"LOG": str(self.folder / "log")} | variables,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def runs(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines()]

    def test_each_row_has_both_ratios(self) -> None:
        result = self.compare()
        self.assertEqual(result.returncode, 0, result.stderr)
        figures = r" +2.00 +10.0 +8.00 +4.00 +\(1\) +0.500 +0.250\n"
        for test in ("exchange", "allreduce", "allgather", "reduce-scatter"):
            for rest in ("stream +2 +32 B", "graph +4 +1 MiB", "graph +8 +64 MiB"):
                self.assertRegex(result.stdout, f"{test} +{rest}{figures}")
        self.assertRegex(result.stdout, r"% of a core +graph +0 +0 +0 +0\n")
        self.assertRegex(result.stdout, r"extra time, us +graph +-2.00 +-10.0 +-8.00 +-4.00\n")
        self.assertRegex(result.stdout, r"over cudaMalloc's +graph +3.00 +3.00 +3.00 +-\n")
        self.assertEqual({run["ranks"] for run in self.runs() if "quiet" in run["tests"]}, {2})

    def test_each_round_begins_with_another_library(self) -> None:
        result = self.compare(*ONE_ROW, "--rounds", "2", "--libraries", "warpline,nccl", "--json")
        order = [run["library"] for run in self.runs()]
        self.assertEqual(order, ["warpline", "nccl", "nccl", "warpline"])
        (row,) = json.loads(result.stdout)["rows"]
        self.assertEqual(row["rounds"], {"warpline": [2, 2], "nccl": [10, 10]})

    def test_regions_are_set_beside_windows(self) -> None:
        result = self.compare(*ONE_ROW, "--libraries", "warpline-regions,nccl-windows")
        self.assertRegex(result.stdout, r"regions over windows\n.* 1.00 +4.00 +- +0.250\n")

    def test_warpline_runs_alone_without_nccl(self) -> None:
        (self.folder / "lib" / "libnccl.so.2").unlink()
        result = self.compare(*ONE_ROW, "--libraries", "warpline", FAULT="describe exits")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stdout, r"exchange +graph +2 +32 B +2.00 +\(1\)\n")

    def test_only_warpline_sees_the_gpu_as_several(self) -> None:
        preload = str(self.folder / "lib" / PRELOAD)
        self.compare(*ONE_ROW, SUITE_GPUS="nvlink", LD_PRELOAD=f"/elsewhere/{PRELOAD}")
        seen = [
            (run["settings"]["SUITE_GPUS"], run["settings"]["LD_PRELOAD"]) for run in self.runs()
        ]
        self.assertEqual(seen, [("nvlink", preload), *[("", "")] * 3])

    def test_nccl_is_bounded_only_where_ranks_share_a_gpu(self) -> None:
        self.compare(*ONE_ROW, "--ranks", "2,4,16", "--libraries", "nccl", GPUS="2")
        own, two, eight = (run["settings"] for run in self.runs())
        self.assertEqual([name for name in own if "NCCL" in name], ["NCCL_SOCKET_IFNAME"])
        self.assertEqual((two["NCCL_MAX_CTAS"], eight["NCCL_MAX_CTAS"]), ("64", "16"))
        self.assertEqual(two["NCCL_MULTI_RANK_GPU_ENABLE"], "1")

    def test_tuning_leaves_the_defaults_alone(self) -> None:
        self.compare(*ONE_ROW, "--tune", "NCCL_PROTO=LL")
        tuned = [run["library"] for run in self.runs() if "NCCL_PROTO" in run["settings"]]
        self.assertEqual(tuned, ["nccl-tuned", "nccl-windows"])

    def test_a_peer_that_fails_or_hangs_is_named_and_left_out(self) -> None:
        for fault, reason in (("exits", "wrong results"), ("hangs", "did not end within 3 s")):
            with self.subTest(fault):
                options = (*ONE_ROW, "--sizes", "32,64", "--rounds", "2", "--timeout", "3")
                result = self.compare(*options, FAULT=f"nccl-windows {fault}")
                self.assertEqual(result.returncode, 0, result.stderr)
                self.assertEqual(result.stderr.count(reason), 1)
                self.assertIn("since it failed: nccl-windows on 2 ranks", result.stdout)
                self.assertRegex(result.stdout, r"32 B .* 4.00 +0% \(2\) +0.500 +0.250\n")
                self.assertRegex(result.stdout, r"64 B .* - +0% \(2\) +0.250\? +0.250\n")

    def test_an_nccl_that_cannot_be_loaded_is_left_out(self) -> None:
        result = self.compare(*ONE_ROW, FAULT="describe exits")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("cannot load NCCL", result.stderr)
        self.assertEqual([run["library"] for run in self.runs()], ["warpline"])

    def test_a_failure_of_warpline_fails_the_comparison(self) -> None:
        result = self.compare(*ONE_ROW, FAULT="warpline exits")
        self.assertEqual(result.returncode, 1)
        self.assertIn("warpline on 2 ranks failed", result.stderr)

    def test_bad_input_is_refused(self) -> None:
        for options, cause in (
            (("--sizes", "16"), "multiples of 32"),
            (("--ranks", "1"), "2 ranks or more"),
            (("--rounds", "-1"), "0 or more"),
            (("--tests", "latency"), "'latency' is none of"),
            (("--tests", "pool", "--libraries", "nccl-windows"), "pool is not for"),
            (("--tune", "NCCL_PROTO"), "not NAME=VALUE"),
            (("--nccl", str(self.folder / "bin")), "there is no"),
            (("--nccl",), "takes NCCL's prefix"),
        ):
            with self.subTest(options):
                result = self.compare(*options)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)


if __name__ == "__main__":
    unittest.main()
