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
    "factors",
    "groups",
    "selections",
    "batches",
    "own_stream",
    "dropped_buffers",
    "failure",
    "graph",
    "graph_and_streams",
    "beside_a_capture",
    "exit_with_a_graph",
    "first_use",
    "other_threads",
    "queries",
]
CASES_OF_ONE_LIBRARY = [
    ("torch", "torch_memory"),
    ("cupy", "closing_after_a_reset"),
    ("jax", "jax_sends"),
    ("jax", "first_use"),
]


@pytest.mark.parametrize(
    ("library", "case"),
    [(library, case) for library in ("torch", "cupy") for case in CASES] + CASES_OF_ONE_LIBRARY,
)
def test_on_the_gpu(library, case):
    if not has_gpu():
        pytest.skip("there is no GPU")
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    variables = {"WARPLINE_TIMEOUT": "60s", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert launch(2, PROGRAMS / "on_gpu.py", library, case, **variables).count("done") == 2
