"""What the wheel holds."""

import ast
import importlib.metadata
import re
import shutil
import sys
from pathlib import Path

import pytest

import warpline
from ranks import ROOT, run

PACKAGE = Path(warpline.__file__).parent
CLASSES = [
    node
    for node in ast.parse((PACKAGE / "_core.pyi").read_text()).body
    if isinstance(node, ast.ClassDef)
]


def parameters(function):
    given = function.args
    positional = [each.arg for each in given.posonlyargs + given.args]
    return positional, len(given.defaults), [each.arg for each in given.kwonlyargs]


def test_it_is_installed_with_its_own_library_and_command():
    assert not PACKAGE.is_relative_to(ROOT / "python")
    assert (PACKAGE / "py.typed").exists()
    assert str(PACKAGE / "lib/libwarpline.so.0") in Path("/proc/self/maps").read_text()
    assert importlib.metadata.version("warpline") == warpline.__version__
    assert warpline.__version__ in run("warpline", "--version")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="only a build with CUDA has libnccl")
def test_its_command_preloads_its_own_libnccl():
    maps = run("warpline", "preload", "nccl", "cat", "/proc/self/maps")
    assert str(PACKAGE / "lib/warpline/libnccl.so.2") in maps
    assert str(PACKAGE / "lib/libwarpline.so.0") in maps


@pytest.mark.parametrize("stub", CLASSES, ids=lambda stub: stub.name)
def test_the_stub_and_the_docstrings_cover_the_module(stub):
    real = getattr(warpline, stub.name)
    functions = [each for each in stub.body if not each.name.startswith("_")]
    assert {each.name for each in functions} == {name for name in vars(real) if name[0] != "_"}
    assert real.__doc__
    for function in functions:
        member = getattr(real, function.name)
        if not callable(member):
            assert member.__doc__
            continue
        signature, doc, _ = member.__nb_signature__[0]
        assert doc
        bound = ast.parse(re.sub(r"\\=?\d+", "0", signature) + ": ...").body[0]
        assert parameters(bound) == parameters(function), function.name


def test_the_latency_benchmark_runs():
    table = run(sys.executable, ROOT / "bench/python_latency.py", "--runs=1", "--trips=2")
    assert re.search(r"^warpline +\d", table, re.MULTILINE)
