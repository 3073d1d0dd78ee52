"""Arrays on a real GPU. Each case runs on two processes, which share a GPU if there is only one."""

import importlib.util

import pytest

from ranks import PROGRAMS, has_gpu, launch

CASES = [
    "messages",
    "collectives",
    "windows",
    "streams",
    "stream_collectives",
    "channels",
    "failure",
    "graph",
    "other_threads",
    "queries",
]


@pytest.mark.parametrize(
    ("library", "case"),
    [(library, case) for library in ("torch", "cupy") for case in CASES] + [("jax", "jax_sends")],
)
def test_on_the_gpu(library, case):
    if not has_gpu():
        pytest.skip("there is no GPU")
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    variables = {"WARPLINE_TIMEOUT": "60s", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert launch(2, PROGRAMS / "on_gpu.py", library, case, **variables).count("done") == 2
