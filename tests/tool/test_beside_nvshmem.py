"""bench/beside_nvshmem.py, with shell scripts that stand for both contenders."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "bench" / "beside_nvshmem.py"


def row(median_us: float) -> str:
    rest = f'"path":"way","median_us":{median_us},"cpu_share":0.5'
    size = 'case "$*" in *halo*) size=100;; *) size=8;; esac'
    return f"""{size}; echo '{{"bytes":'$size',{rest}}}'"""


class BesideNvshmem(unittest.TestCase):
    def compare(self, peer: str) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryDirectory() as folder:
            files = {"bin/warpline": row(2), "bin/mpirun": peer, "lib/libnvshmem_host.so.3": ""}
            for name, body in files.items():
                file = Path(folder, name)
                file.parent.mkdir(exist_ok=True)
                file.write_text(f"#!/bin/sh\n{body}\n")
                file.chmod(0o700)
            options = ["--program", "peer", "--sizes", "8", "--rounds", "2", "--timeout", "3"]
            return subprocess.run(
                [sys.executable, "-B", SCRIPT, folder, "--build", folder, *options],
                env=os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}"},
                capture_output=True,
                text=True,
                timeout=120,
            )

    def test_each_row_has_its_ratio(self) -> None:
        result = self.compare(row(8))
        self.assertEqual(result.returncode, 0, result.stderr)
        for starter in ("stream", "graph", "kernel"):
            for contender in ("channel", "tagged"):
                line = rf"{starter} 8 B +{contender} +2.00 +0% \(2\) +0.250 +50% +way"
                self.assertRegex(result.stdout, line)
        self.assertRegex(result.stdout, r"allreduce 8 B +warpline +2.00 +0% \(2\) +0.250")
        self.assertRegex(result.stdout, r"halo +host +2.00 +0% \(2\) +0.250")

    def test_a_run_that_fails_or_hangs_stops_no_other(self) -> None:
        result = self.compare(f'case "$*" in *stream*) exit 7;; *graph*) sleep 99;; esac; {row(8)}')
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertEqual(result.stderr.count("stream, nvshmem: mpirun exited with 7"), 1)
        self.assertEqual(result.stderr.count("graph, nvshmem: mpirun did not end"), 1)
        self.assertRegex(result.stdout, r"graph 8 B +channel +2.00 +0% \(2\) +- ")
        self.assertRegex(result.stdout, r"kernel 8 B +channel +2.00 +0% \(2\) +0.250")


if __name__ == "__main__":
    unittest.main()
