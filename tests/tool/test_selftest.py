"""`warpline selftest`, and what the log and a profiler see of its transfers."""

import collections
import json
import re
import shlex
import unittest
from typing import Any

from tool_case import FAILED, IS_SOFT_ROCE_GUEST, TOOL, WITHOUT_RDMA, Result, ToolCase, tool

DIRECT = ("default", "message, 3 MiB, direct")
HOST_PATHS = {
    "shm/inline",
    "shm/buffered",
    "shm/mapped",
    "tcp/inline",
    "tcp/buffered",
    "tcp/stream",
}


class SelftestCase(ToolCase):
    def rows(self, result: Result, status: int = 0) -> dict[tuple[str, str], Any]:
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        rows = [json.loads(line) for line in result.stdout.splitlines()]
        return {(row["setup"], row["transfer"]): row for row in rows}

    def paths(self, result: Result) -> set[str]:
        return {path for row in self.rows(result).values() for path in row["paths"]}


class Selftest(SelftestCase):
    def test_proves_the_paths_that_it_may_use(self) -> None:
        result = tool("selftest", **WITHOUT_RDMA)
        self.assertEqual(result.returncode, 0, result.stdout)
        proved, unproved = result.stdout.split("Passed on:")[1].split("Not proved:")
        self.assertLessEqual(HOST_PATHS, set(re.findall(r"\w+/\w+", proved)))
        self.assertIn("verbs/get", unproved)
        self.assertRegex(result.stdout, r"verbs +all +skipped\n +WARPLINE_TRANSPORT")
        self.assertRegex(unproved, r"\n\d+ passed, 0 failed, \d+ skipped\n$")

    def test_proves_the_libfabric_paths(self) -> None:
        result = tool("selftest", "--json", WARPLINE_TRANSPORT="ofi", WARPLINE_OFI_PROVIDER="tcp")
        if "the headers of libfabric" in result.stderr:
            self.skipTest("this build has no libfabric")
        paths = {f"ofi/{name}" for name in ("inline", "buffered", "stream", "get", "put")}
        self.assertLessEqual(paths, self.paths(result))

    def test_joins_a_job(self) -> None:
        result = tool("run", "-n", "3", TOOL, "selftest", "--json", **WITHOUT_RDMA)
        self.assertLessEqual(HOST_PATHS, self.paths(result))

    def test_a_launcher_without_pmix_is_refused(self) -> None:
        for variable in ("SLURM_STEP_NUM_TASKS", "PMI_SIZE"):
            self.assert_refused(tool("selftest", **{variable: "4"}, **WITHOUT_RDMA), "no PMIx")
        self.assertTrue(
            self.paths(tool("selftest", "--json", "--quick", PMI_SIZE="1", **WITHOUT_RDMA))
        )

    def test_ranks_agree_on_what_to_skip(self) -> None:
        command = f"exec {shlex.quote(str(TOOL))} selftest --json --quick"
        script = f"[ $WARPLINE_RANK = 0 ] || export WARPLINE_TRANSPORT=shm; {command}"
        rows = self.rows(tool("run", "-n", "2", "sh", "-c", script, **WITHOUT_RDMA))
        self.assertEqual(rows["network", "all"]["result"], "skipped")

    def test_one_wrong_bit_fails_and_the_rest_goes_on(self) -> None:
        if "shm/direct" not in self.paths(tool("selftest", "--json", "--quick", **WITHOUT_RDMA)):
            self.skipTest("this machine forbids process_vm_readv")
        result = tool("selftest", "--json", **self.spoiling_readv("spoil"), **WITHOUT_RDMA)
        rows = self.rows(result, FAILED)
        self.assertEqual((rows[DIRECT]["result"], rows[DIRECT]["paths"]), ("failed", []))
        self.assertRegex(rows[DIRECT]["note"], r"rank \d: validation failed: byte")
        self.assertEqual(rows["default", "channel"]["result"], "passed")

    def test_fallback_is_named_and_fails_in_strict_mode(self) -> None:
        variables = self.spoiling_readv("refuse") | WITHOUT_RDMA
        row = self.rows(tool("selftest", "--json", "--quick", **variables))[DIRECT]
        self.assertEqual(row["paths"], ["shm/buffered"])
        self.assertIn("a fallback from shm/direct: process_vm_readv", row["note"])
        strict = tool("selftest", "--json", "--quick", WARPLINE_STRICT="1", **variables)
        self.assertIn("WARPLINE_STRICT", self.rows(strict, FAILED)[DIRECT]["note"])

    def test_bad_input_is_named(self) -> None:
        for ranks in ("1", "-2", "two", "", "1025"):
            self.assert_refused(tool("selftest", "--ranks", ranks), "--ranks")
        self.assert_refused(tool("run", "-n", "1", TOOL, "selftest"), "at least 2 ranks")
        self.assert_refused(tool("run", "-n", "2", TOOL, "selftest", "--ranks=3"), "has 2 ranks")
        self.assert_refused(tool("selftest", WARPLINE_SPIN="soon"), "WARPLINE_SPIN")


@unittest.skipUnless(IS_SOFT_ROCE_GUEST, "it needs scripts/with_softroce.sh")
class SoftRoce(SelftestCase):
    def test_proves_the_verbs_paths(self) -> None:
        paths = {f"verbs/{name}" for name in ("inline", "buffered", "stream", "get", "put")}
        self.assertLessEqual(paths, self.paths(tool("selftest", "--json")))


class Watching(ToolCase):
    def test_log_has_the_counters_at_the_level_info(self) -> None:
        line = "warpline: rank 0 with rank 1 by tcp/inline: 1 sent (8 B), 1 received (8 B)\n"
        self.assertIn(line, tool("selftest", "--quick", WARPLINE_LOG="info", **WITHOUT_RDMA).stderr)
        self.assertNotIn(" sent (", tool("selftest", "--quick", **WITHOUT_RDMA).stderr)

    def test_profiler_gets_balanced_ranges_and_the_paths(self) -> None:
        cache = TOOL.parent.parent / "CMakeCache.txt"
        text = cache.read_text() if cache.is_file() else ""
        headers = re.search(r"^NVTX_INCLUDE_DIR:\w+=(.*)$", text, re.MULTILINE)
        if not headers or "WARPLINE_HAS_NVTX:INTERNAL=ON" not in text:
            self.skipTest("this build has no NVTX")
        profiler = self.stand_in("profiler.c", "profiler.so", "-I", headers[1])
        result = tool("selftest", "--quick", NVTX_INJECTION64_PATH=profiler, **WITHOUT_RDMA)
        self.assertEqual(result.returncode, 0, result.stderr)
        events = re.findall(r"^nvtx (\d+) (\w+) (.*)$", result.stderr, re.MULTILINE)
        depths: collections.Counter[str] = collections.Counter()
        for process, event, _ in events:
            depths[process] += {"push": 1, "pop": -1}.get(event, 0)
            self.assertGreaterEqual(depths[process], 0)
        self.assertEqual(set(depths.values()), {0})
        expected = {
            ("domain", "Warpline"),
            ("push", "create a comm"),
            ("push", "start: send to rank 1 with tag 0"),
            ("push", "wait: flush"),
            ("mark", "receive from rank 0 with tag 0: 1 MiB by tcp/stream"),
        }
        self.assertLessEqual(expected, {(event, name) for _, event, name in events})


if __name__ == "__main__":
    unittest.main()
