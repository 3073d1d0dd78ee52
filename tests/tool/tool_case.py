"""What the tests of the doctor, the selftest and the report share."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

TOOL = Path(os.environ["TOOL_UNDER_TEST"]).resolve()
DEADLINE_S = 200
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("WARPLINE_")}
FAILED, BAD_INPUT = 1, 2
IS_SOFT_ROCE_GUEST = "SOFTROCE_GUEST" in os.environ

# No test uses an RDMA device other than the emulated machine's.
WITHOUT_RDMA = {"WARPLINE_TRANSPORT": "cuda_ipc,tcp"}

Result = subprocess.CompletedProcess[str]


def tool(*arguments: str | Path, **variables: str) -> Result:
    return subprocess.run(
        [TOOL, *arguments],
        env=ENVIRONMENT | variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=DEADLINE_S,
    )


class ToolCase(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="warpline-")
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def stand_in(self, source: str, name: str, *options: str) -> str:
        """Builds a shared library from the folder stand_ins, and returns its path."""
        compiler = shutil.which("cc") or self.skipTest("there is no C compiler")
        path = Path(__file__).parent / "stand_ins" / source
        library = self.folder / name
        subprocess.run([compiler, "-shared", "-fPIC", *options, path, "-o", library], check=True)
        return str(library)

    def spoiling_readv(self, how: str) -> dict[str, str]:
        return {
            "LD_PRELOAD": self.stand_in("readv.c", "readv.so"),
            "STAND_IN_READV": how,
            "ASAN_OPTIONS": "verify_asan_link_order=0",  # It wants to be loaded first.
        }

    def assert_refused(self, result: Result, cause: str) -> None:
        self.assertEqual((result.returncode, result.stdout), (BAD_INPUT, ""), result.stderr)
        self.assertIn(cause, result.stderr)
