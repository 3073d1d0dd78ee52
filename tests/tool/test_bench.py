"""`warpline bench`: what it prints, checks and refuses. No test here judges speed."""

import itertools
import json
import os
import shlex
import subprocess
import unittest
from typing import Any

TOOL = os.path.abspath(os.environ["TOOL_UNDER_TEST"])
DEADLINE_S = 120
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("WARPLINE_")}
BRIEF = ("--time", "1ms")
FAILED, BAD_INPUT, NO_GPU = 1, 2, 3
KIB, MIB = 1 << 10, 1 << 20


def tool(*arguments: str, **settings: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [TOOL, *arguments],
        env=ENVIRONMENT | settings,
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
    )


class BenchCase(unittest.TestCase):
    def rows_of(self, result: subprocess.CompletedProcess[str]) -> list[dict[str, Any]]:
        self.assertEqual(result.returncode, 0, result.stderr)
        return [json.loads(line) for line in result.stdout.splitlines()]

    def rows(self, *arguments: str) -> list[dict[str, Any]]:
        return self.rows_of(tool("bench", *arguments, *BRIEF, "--json"))

    def column(self, field: str, *arguments: str) -> list[Any]:
        return [row[field] for row in self.rows(*arguments)]

    def assert_close(self, got: float, expected: float) -> None:
        self.assertAlmostEqual(got, expected, delta=expected * 1e-4)

    def assert_fails(
        self, result: subprocess.CompletedProcess[str], status: int, *causes: str
    ) -> None:
        self.assertEqual(result.returncode, status, result.stderr)
        self.assertEqual(result.stdout, "")
        for cause in causes:
            self.assertIn(cause, result.stderr)

    def assert_mismatch_is_caught(
        self, sender: str, receiver: str, test: str = "bandwidth"
    ) -> None:
        """The two ranks of one job get different options, and so disagree about the payload."""
        command = f"exec {shlex.quote(TOOL)} bench {test} --time 1ms"
        script = f"if [ $WARPLINE_RANK = 0 ]; then {command} {sender}; fi; {command} {receiver}"
        result = tool("run", "-n", "2", "sh", "-c", script)
        self.assert_fails(result, FAILED, "rank 1: validation failed")


class OneSided(BenchCase):
    def test_each_test_moves_checked_bytes_and_names_its_path(self) -> None:
        for test in ("put-latency", "put", "get", "paged"):
            for transport, path in (("shm", "shm/mapped"), ("tcp", "tcp/stream")):
                with self.subTest(test=test, transport=transport):
                    options = ("--sizes", "8,21", "--validate", "--transport", transport)
                    self.assertEqual(self.column("path", test, *options), [path] * 2)

    def test_paged_takes_65536_pages_at_most(self) -> None:
        self.assertEqual(self.column("window", "paged", "--sizes", "8,32M"), [65536, 2])

    def test_a_protocol_is_refused(self) -> None:
        self.assert_fails(tool("bench", "put", "--protocol", "direct"), BAD_INPUT, "--protocol")


class Collectives(BenchCase):
    def test_each_gives_checked_bytes_on_an_odd_number_of_ranks(self) -> None:
        tests = ("allreduce", "allgather", "alltoall", "broadcast")
        for test, payload in itertools.product(tests, ("--validate", "--touch")):
            with self.subTest(test=test, payload=payload):
                rows = self.rows(test, payload, "--ranks", "3", "--sizes", "12,40K")
                self.assertEqual([row["bytes"] for row in rows], [12, 40960])
                self.assertEqual(rows[0]["path"], "collective/direct")
                self.assert_close(rows[0]["messages_per_s"], 1e6 / rows[0]["median_us"])
        self.assertEqual(self.column("path", "barrier", "--transport=tcp"), ["collective/doubling"])

    def test_wrong_bytes_fail_the_run(self) -> None:
        for test in ("allgather", "broadcast"):
            self.assert_mismatch_is_caught("--sizes 64", "--sizes 64 --validate", test)

    def test_senseless_options_are_refused(self) -> None:
        for arguments, cause in (
            ("allreduce --sizes 6", "multiples of 4"),
            ("barrier --sizes 8", "only 0"),
            ("alltoall --sizes 2048G", "up to 1024G"),
            ("allgather --protocol direct", "--protocol"),
            ("allreduce --from kernel --memory cuda", "a kernel cannot"),
            ("allreduce --from graph --memory cuda --validate", "not in a graph"),
        ):
            with self.subTest(arguments=arguments):
                self.assert_fails(tool("bench", *arguments.split()), BAD_INPUT, cause)


class Halo(BenchCase):
    def test_the_usual_cube_is_checked_and_its_bytes_are_counted(self) -> None:
        [row] = self.rows("halo", "--validate")
        self.assertEqual((row["bytes"], row["window"]), (100, 26))
        step_bytes = 6 * 240_000 + 12 * 2_400 + 8 * 24
        self.assert_close(row["bytes_per_s"], step_bytes * row["messages_per_s"])

    def test_wrong_bytes_fail_the_run(self) -> None:
        self.assert_mismatch_is_caught("--sizes 5 --touch", "--sizes 5 --validate", "halo")


class Starters(BenchCase):
    def test_host_fires_channels_of_checked_bytes(self) -> None:
        for transport in ("shm", "tcp"):
            with self.subTest(transport=transport):
                options = ("--channel", "--from", "host", "--validate", "--transport", transport)
                rows = self.rows("latency", *options, "--sizes", "0,8,4099,1M")
                self.assertEqual([row["bytes"] for row in rows], [0, 8, 4099, MIB])
                for row in rows:
                    self.assertEqual((row["from"], row["channel"]), ("host", True))
                    self.assertTrue(row["path"].startswith(f"{transport}/"), row)

    def test_each_pair_has_channels_of_its_own(self) -> None:
        options = ("--channel", "--validate", "--sizes", "64", "--ranks", "5")
        self.assertEqual(self.column("ranks", "latency", *options), [5])

    def test_wrong_bytes_in_a_channel_fail_the_run(self) -> None:
        options = "--channel --sizes 4K"
        self.assert_mismatch_is_caught(f"{options} --touch", f"{options} --validate", "latency")

    def test_senseless_combinations_are_refused(self) -> None:
        for arguments, cause in (
            ("latency --from stream", "--from stream needs --memory cuda"),
            ("bandwidth --from graph --memory host", "--from graph needs --memory cuda"),
            ("match --from kernel --memory cuda", "--from kernel is for latency, bandwidth"),
            ("put --from stream --memory cuda", "--from stream is for latency, bandwidth"),
            ("latency --from stream --memory cuda --protocol direct", "takes no --protocol"),
            ("latency --from graph --memory cuda --touch", "takes no --touch"),
            ("latency --from kernel --memory cuda --quiet 1ms", "takes no --quiet"),
            ("bandwidth --channel", "--channel is for latency"),
            ("halo --channel", "--channel is for latency"),
            ("halo --from kernel --memory cuda", "halo is started by the host, a stream or"),
            ("startup --channel", "--channel is for latency"),
            ("latency --channel --protocol inline", "--channel takes no --protocol"),
            ("latency --compute 0", "needs --memory cuda"),
            ("bandwidth --compute 1us --memory cuda", "--compute is for latency"),
            ("latency --steps 10", "--steps is for --from graph"),
            ("latency --steps 10 --from stream --memory cuda", "--steps is for --from graph"),
        ):
            with self.subTest(arguments=arguments):
                self.assert_fails(tool("bench", *arguments.split()), BAD_INPUT, cause)


class Output(BenchCase):
    def test_json_fields_agree_with_each_other(self) -> None:
        for test in ("latency", "bandwidth"):
            rows = self.rows(test, "--sizes", "0,8,64K")
            self.assertEqual([row["bytes"] for row in rows], [0, 8, 64 * KIB])
            for row in rows:
                with self.subTest(row=row):
                    self.assertEqual((row["format_version"], row["test"]), (1, test))
                    self.assertEqual((row["memory"], row["payload"]), ("host", "untouched"))
                    self.assertEqual((row["from"], row["channel"]), ("host", False))
                    self.assertGreaterEqual(row["cpu_share"], 0)
                    self.assertGreaterEqual(row["p99_us"], row["median_us"])
                    self.assert_close(row["messages_per_s"], 1e6 / row["median_us"])
                    self.assert_close(row["bytes_per_s"], row["bytes"] * row["messages_per_s"])

    def test_table_has_a_heading_and_a_row_for_each_size(self) -> None:
        result = tool("bench", "latency", "--sizes", "8,1025,4K", *BRIEF)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        title, heading, *rows = result.stdout.splitlines()
        self.assertIn("half a round trip", title)
        self.assertIn("median us", heading)
        self.assertIn("CPU %", heading)
        self.assertEqual([" ".join(row.split()[:2]) for row in rows], ["8 B", "1025 B", "4 KiB"])

    def test_rows_come_while_it_runs(self) -> None:
        command = [TOOL, "bench", "latency", "--json", "--sizes", ",".join(["8"] * 20)]
        with subprocess.Popen(
            command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as job:
            assert job.stdout is not None
            first = job.stdout.readline()
            job.terminate()
            rest, _ = job.communicate(timeout=DEADLINE_S)
        self.assertEqual(json.loads(first)["bytes"], 8)
        self.assertLess(len(rest.splitlines()), 19)

    def test_full_output_fails_the_run(self) -> None:
        script = f"exec {shlex.quote(TOOL)} bench latency --sizes 8 --time 1ms >/dev/full"
        result = tool("run", "-n", "2", "sh", "-c", script)
        self.assert_fails(result, FAILED, "cannot write the results")

    def test_path_follows_size_and_protocol(self) -> None:
        paths = self.column("path", "latency", "--sizes", "8,1K")
        self.assertEqual(paths, ["shm/inline", "shm/buffered"])
        for test in ("latency", "bandwidth", "match"):
            paths = self.column("path", test, "--sizes", "8", "--protocol", "direct")
            self.assertNotEqual(paths, ["shm/inline"])

    def test_window_shrinks_for_large_messages(self) -> None:
        windows = self.column("window", "bandwidth", "--sizes", "0,1M,16M,65M")
        self.assertEqual(windows, [64, 64, 4, 1])

    def test_match_takes_depths_on_both_sides_of_a_group(self) -> None:
        rows = self.rows("match", "--sizes", "1,250,251,100000")
        self.assertEqual([row["depth"] for row in rows], [1, 250, 251, 100000])
        for row in rows:
            self.assert_close(row["bytes_per_s"], 8 * row["messages_per_s"])

    def test_startup_reports_time_and_memory(self) -> None:
        for ranks in (2, 3):
            (row,) = self.rows("startup", "--ranks", str(ranks))
            self.assertEqual((row["test"], row["ranks"]), ("startup", ranks))
            self.assertGreaterEqual(row["batches"], 3)
            self.assertTrue(0 < row["median_us"] <= row["p99_us"] < DEADLINE_S * 1e6, row)
            self.assertGreater(row["resident_bytes"], 100 * KIB)


class Payloads(BenchCase):
    SIZES = [0, 1, 7, 48, 49, 4099, 32 * KIB, 32 * KIB + 1, MIB + 3]

    def test_any_size_is_touched_or_validated(self) -> None:
        for test in ("latency", "bandwidth"):
            for flag, payload in (("--touch", "touched"), ("--validate", "validated")):
                rows = self.rows(test, flag, "--sizes", ",".join(map(str, self.SIZES)))
                got = [(row["bytes"], row["payload"]) for row in rows]
                self.assertEqual(got, [(size, payload) for size in self.SIZES])

    def test_each_step_follows_a_pause(self) -> None:
        (row,) = self.rows("latency", "--sizes", "8", "--quiet", "20ms", "--validate")
        self.assertEqual((row["quiet_s"], row["batches"]), (0.02, 5))

    def test_large_message_is_validated_in_one_buffer(self) -> None:
        self.assertEqual(
            self.column("bytes", "latency", "--sizes", "257M", "--validate"), [257 * MIB]
        )

    def test_wrong_bytes_fail_the_run(self) -> None:
        self.assert_mismatch_is_caught("--sizes 4K --touch", "--sizes 4K --validate")
        self.assert_mismatch_is_caught("--sizes 4K --validate", "--sizes 4K --touch")

    def test_missing_last_byte_fails_the_run(self) -> None:
        self.assert_mismatch_is_caught("--sizes 4098 --validate", "--sizes 4099 --validate")


class Ranks(BenchCase):
    def test_rates_add_up_the_pairs(self) -> None:
        for test in ("latency", "bandwidth", "match"):
            for ranks, pairs in ((3, 1), (4, 2)):
                (row,) = self.rows(test, "--sizes", "64", "--validate", "--ranks", str(ranks))
                self.assertEqual(row["ranks"], ranks)
                self.assert_close(row["messages_per_s"], pairs * 1e6 / row["median_us"])

    def test_joins_the_job_that_it_was_started_in(self) -> None:
        result = tool("run", "-n", "4", TOOL, "bench", "latency", "--sizes", "8", "--json", *BRIEF)
        self.assertEqual([row["ranks"] for row in self.rows_of(result)], [4])

    def test_refuses_a_job_that_does_not_fit(self) -> None:
        for ranks, arguments, cause in (
            ("1", ["latency"], "at least 2 ranks"),
            ("2", ["latency", "--ranks", "4"], "this job has 2"),
            ("2", ["startup"], "outside a job"),
        ):
            self.assert_fails(tool("run", "-n", ranks, TOOL, "bench", *arguments), BAD_INPUT, cause)


class Input(BenchCase):
    def test_values_are_read_as_people_type_them(self) -> None:
        options = ["--sizes", " 010, 2k ,64 KiB,1.5KB,3 B,", "--memory", " Host", "--ranks", " 2 "]
        sizes = self.column("bytes", "Latency", *options, "--transport", "shm")
        self.assertEqual(sizes, [10, 2 * KIB, 64 * KIB, 1536, 3])

    def test_bad_values_are_named(self) -> None:
        for test, option, values in (
            ("latency", "--sizes", ["8X", "-1", "1.5", "nan", "1e30", "K", ","]),
            ("match", "--sizes", ["0", "1G"]),
            ("halo", "--sizes", ["0", "1001"]),
            ("latency", "--memory", ["gpu"]),
            ("latency", "--protocol", ["eager"]),
            ("latency", "--transport", ["pigeon"]),
            ("latency", "--ranks", ["1", "1025", "two", "2.5"]),
            ("latency", "--quiet", ["0", "soon", "2s"]),
            ("latency", "--from", ["gpu"]),
            ("latency", "--compute", ["-1us", "soon", "11ms"]),
            ("latency", "--steps", ["0", "1.5", "10001"]),
            ("latency", "--time", ["0", "soon", "1e9"]),
        ):
            for value in values:
                with self.subTest(option=option, value=value):
                    result = tool("bench", test, f"{option}={value}")
                    self.assert_fails(result, BAD_INPUT, value)
                    self.assertIn(option.lstrip("-"), result.stderr.lower())

    def test_bad_test_is_named(self) -> None:
        self.assert_fails(tool("bench", "speed"), BAD_INPUT, "'speed'", "latency")
        self.assert_fails(tool("bench", "startup", "--sizes", "8"), BAD_INPUT, "--sizes")

    def test_sizes_beyond_the_machine_are_refused(self) -> None:
        self.assert_fails(tool("bench", "latency", "--sizes", "1000T"), BAD_INPUT, "GiB of memory")

    def test_library_refusal_reaches_the_user(self) -> None:
        result = tool("bench", "latency", "--sizes", "1K", "--protocol", "inline")
        self.assert_fails(result, FAILED, "rank 0", "inline")


class Cuda(BenchCase):
    def test_no_gpu_has_a_status_of_its_own(self) -> None:
        result = tool("bench", "latency", "--memory", "cuda", CUDA_VISIBLE_DEVICES="")
        self.assert_fails(result, NO_GPU, "--memory cuda")

    def require_gpu(self) -> None:
        result = tool("bench", "latency", "--memory", "cuda", "--sizes", "8", *BRIEF)
        if result.returncode == NO_GPU:
            self.skipTest(result.stderr.strip())

    def test_gpu_buffers_are_validated_and_touched(self) -> None:
        self.require_gpu()
        for arguments in (
            ["latency", "--validate"],
            ["bandwidth", "--validate"],
            ["latency", "--touch"],
        ):
            rows = self.rows(*arguments, "--memory", "cuda", "--sizes", "1,4099,5M")
            self.assertEqual([row["memory"] for row in rows], ["cuda"] * 3)
            for row in rows:
                self.assertIn(row["path"], ("cuda_ipc/direct", "shm/staged"))
        self.assertEqual(self.column("depth", "match", "--memory", "cuda", "--sizes", "300"), [300])

    def test_every_starter_moves_checked_bytes(self) -> None:
        self.require_gpu()
        for starter in ("host", "stream", "graph --steps 3", "kernel"):
            tests = ["latency --compute 1us"] + ([] if starter == "host" else ["bandwidth"])
            for test, channel in itertools.product(tests, ("", "--channel")):
                arguments = f"{test} --from {starter} {channel} --memory cuda --validate"
                with self.subTest(arguments=arguments):
                    sizes = self.column("bytes", *arguments.split(), "--sizes", "8,65537")
                    self.assertEqual(sizes, [8, 65537])

    def test_every_starter_of_halos_moves_checked_bytes(self) -> None:
        self.require_gpu()
        for starter in ("host", "stream", "stream --channel", "graph --steps 3 --channel"):
            arguments = f"halo --from {starter} --compute 0 --memory cuda --validate --sizes 3,100"
            with self.subTest(arguments=arguments):
                self.assertEqual(self.column("bytes", *arguments.split()), [3, 100])

    def test_every_starter_of_collectives_works(self) -> None:
        self.require_gpu()
        starters = ("host --validate", "stream --validate", "graph --steps 3")
        for test, starter in itertools.product(("allreduce", "alltoall"), starters):
            arguments = f"{test} --from {starter} --memory cuda --sizes 8,1M"
            with self.subTest(arguments=arguments):
                self.assertEqual(self.column("bytes", *arguments.split()), [8, 1 << 20])

    def test_a_kernel_finds_wrong_bytes(self) -> None:
        self.require_gpu()
        options = "--memory cuda --sizes 4K --from kernel"
        self.assert_mismatch_is_caught(options, f"{options} --validate")

    def test_wrong_gpu_bytes_fail_the_run(self) -> None:
        self.require_gpu()
        options = "--memory cuda --sizes 4K"
        self.assert_mismatch_is_caught(f"{options} --touch", f"{options} --validate")


if __name__ == "__main__":
    unittest.main()
