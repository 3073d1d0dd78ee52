"""The C interface and the settings are those that were released."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["TOOL_UNDER_TEST"]).parents[1]
HEADER = "include/warpline/warpline.h"
LAYOUT = "include/warpline/detail/layout.hpp"
RECORD = "src/api/released.txt"


def compare(root, *options):
    command = [sys.executable, "-B", ROOT / "scripts/interface.py", *options, root, BUILD]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


class Interface(unittest.TestCase):
    def copy_with(self, *edits):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        root = Path(folder.name)
        for name in (HEADER, LAYOUT, RECORD):
            (root / name).parent.mkdir(parents=True)
            shutil.copy(ROOT / name, root / name)
        for name, old, new in edits:
            text = (root / name).read_text()
            self.assertIn(old, text)
            (root / name).write_text(text.replace(old, new, 1))
        return root

    def test_it_is_as_recorded(self):
        result = compare(ROOT)
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_each_kind_of_break_is_named_and_cannot_be_recorded(self):
        root = self.copy_with(
            (HEADER, "WPL_PENDING = 1", "WPL_PENDING = 2"),
            (HEADER, "  int32_t peer;", "  int64_t peer;"),
            (HEADER, "int wpl_comm_rank(", "long wpl_comm_rank("),
            (HEADER, "int color, int key", "int key, int color"),
            (LAYOUT, "kLetters = 4", "kLetters = 8"),
            (RECORD, "symbol wpl_send@@WARPLINE_0.1\n", ""),
            (RECORD, "symbol ", "symbol wpl_gone@@WARPLINE_0.1\nsetting WARPLINE_GONE\nsymbol "),
        )
        before = (root / RECORD).read_text()
        result = compare(root, "--add")
        self.assertEqual(result.returncode, 1, result.stderr)
        for fact in (
            "constant WPL_PENDING 1",
            "member wpl_counter.peer 8 int",
            "struct wpl_counter 64",
            "function wpl_comm_rank(comm) int",
            "function wpl_comm_split(comm, color, key",
            "device ",
            "symbol wpl_gone",
            "setting WARPLINE_GONE",
        ):
            self.assertIn(f"changed or gone: {fact}", result.stderr)
        self.assertIn("new node in exports.map: symbol wpl_send@@", result.stderr)
        self.assertEqual((root / RECORD).read_text(), before)

    def test_an_addition_fails_until_it_is_recorded(self):
        root = self.copy_with(
            (HEADER, "WPL_OK = 0,", "WPL_OK = 0, WPL_NEW = 7,"),
            (HEADER, "#define WPL_DEVICE_VERSION ", "#define WPL_DEVICE_VERSION 100"),
            (LAYOUT, "kLetters = 4", "kLetters = 8"),
        )
        self.assertIn("--add: constant WPL_NEW 7", compare(root).stderr)
        self.assertEqual(compare(root, "--add").returncode, 0)
        self.assertIn("constant WPL_NEW 7\n", (root / RECORD).read_text())


if __name__ == "__main__":
    unittest.main()
