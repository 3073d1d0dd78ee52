import importlib.util
import sys

import pytest

import warpline
from ranks import PROGRAMS, ROOT, has_gpu, run, torchrun

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":  # PyTorch's PowerSGD hook fails on CPU tensors if it sees a GPU.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if request.param == "cuda" and not has_gpu():
        pytest.skip("there is no GPU")
    return request.param


def test_tensors_are_buffers(alone):
    import torch

    values = torch.nn.Parameter(torch.arange(6, dtype=torch.bfloat16))
    out = torch.zeros(8, dtype=torch.bfloat16)
    alone.allreduce(values, out[2:])
    assert out.tolist() == [0, 0, 0, 1, 2, 3, 4, 5]

    freed, shrunk = torch.ones(4), torch.ones(4)[2:]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(8)
    for tensor, text in [
        (torch.ones(2, 3).T, "not contiguous"),
        (torch.ones(2, dtype=torch.cfloat).conj(), "conjugated"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "'meta'"),
        (freed, "freed"),
        (shrunk, "resized"),
        (torch._efficientzerotensor(2), "no memory of its own"),
    ]:
        with pytest.raises(warpline.Error, match=text):
            alone.send(tensor, 0)


def test_a_mask_is_not_taken_for_indices():
    import torch

    mask = torch.tensor([True, False, True])
    for indices in (mask, list(mask)):
        with pytest.raises(TypeError, match="mask"):
            warpline.Layout.pages(indices, 8)


@pytest.mark.parametrize("name", ["bool", "int16", "complex64", "complex128"])
def test_the_libraries_agree_on_a_type(alone, name):
    import numpy as np
    import torch

    class OnlyDlpack:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    tensor, out = torch.ones(2, dtype=getattr(torch, name)), np.zeros(2, name)
    for array in (tensor, OnlyDlpack(tensor)):
        alone.allgather(array, out)
    assert out.tolist() == [1, 1]


def test_the_backend_is_registered_whichever_module_comes_first():
    code = "import warpline.torch, torch; print(torch.distributed.Backend.backend_list)"
    assert run(sys.executable, "-c", code).count("warpline") == 1


def test_the_backend(device):
    assert torchrun(3, PROGRAMS / "backend.py", device).count("done") == 3


def test_the_rest_of_pytorch_on_the_backend(device):
    assert torchrun(2, PROGRAMS / "backend_users.py", device).count("done") == 2


def test_the_backend_in_stream_order():
    if not has_gpu():
        pytest.skip("there is no GPU")
    assert torchrun(2, PROGRAMS / "backend_streams.py", "cuda").count("done") == 2


def test_a_collective_in_flight_survives_the_exit(device):
    assert torchrun(2, PROGRAMS / "backend_exit.py", device) == "[2.0]\n"


def test_ddp_has_the_losses_of_gloo(device):
    output = torchrun(2, ROOT / "examples/ddp.py", "--device", device, "--width=256", "--steps=5")
    assert "The losses match." in output


@pytest.mark.parametrize("comms", ["eager", "lazy"])
def test_the_nccl_backend_runs_on_our_library(comms):
    if not has_gpu():
        pytest.skip("there is no GPU")
    preload = [sys.executable, "-m", "warpline", "preload", "nccl"]
    variables = {"NCCL_DEBUG": "VERSION", "NCCL_SOCKET_IFNAME": "lo"}
    output = torchrun(2, PROGRAMS / "on_nccl.py", comms, under=preload, **variables)
    assert output.count("+warpline") == 2 and output.count("done") == 2
