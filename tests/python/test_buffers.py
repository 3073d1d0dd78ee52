import array
import ctypes
import mmap

import numpy as np
import pytest

import warpline


class OnlyDlpack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, values):
        super().__init__(values)
        self.__dlpack__ = lambda stream=None: values.__dlpack__()


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory[:] = data
    return memory


def as_array(dtype, shape=-1):
    return lambda data: np.frombuffer(bytearray(data), dtype).reshape(shape)


WRITABLE = {
    "bytearray": bytearray,
    "mmap": mapped,
    "array": lambda data: array.array("i", data),
    "ctypes": (ctypes.c_char * 48).from_buffer_copy,
    "matrix": as_array(np.float32, (3, 4)),
    "fields": as_array([("Offset", "i4"), ("value", "f8")]),
    "dates": as_array("datetime64[ns]"),
    "text": as_array("U3"),
}


@pytest.mark.parametrize("make", WRITABLE.values(), ids=WRITABLE)
def test_it_is_sent_and_received_in_place(alone, make):
    data, out = bytes(range(48)), make(bytes(48))
    alone.send(make(data), 0)
    assert alone.recv(out, 0).nbytes == 48
    assert (out.tobytes() if isinstance(out, np.ndarray) else bytes(out)) == data


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack])
def test_dlpack_gives_the_memory_and_the_type(alone, wrap):
    values, out = np.arange(12.0).reshape(4, 3), np.zeros((4, 3))
    alone.allreduce(wrap(values[1:3]), wrap(out[2:]))
    assert (out[2:] == values[1:3]).all() and not out[:2].any()


@pytest.mark.parametrize("values", [np.float64(2), np.array(3), np.zeros((0, 4))[:, ::2]])
def test_scalars_and_empty_arrays_are_buffers(alone, values):
    out = bytearray(8)
    alone.send(values, 0)
    assert out[: alone.recv(out, 0).nbytes] == values.tobytes()


GRID = np.arange(12).reshape(3, 4)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, lambda values: values.view("M8[s]")])
@pytest.mark.parametrize(
    "view", [GRID[:, :2], GRID.T, GRID[::-1], np.broadcast_to(GRID[0], (2, 4))]
)
def test_one_that_is_not_contiguous_is_refused(alone, wrap, view):
    with pytest.raises(warpline.Error, match="`buf` is not contiguous"):
        alone.send(wrap(view), 0)


@pytest.mark.parametrize("wrap", [bytes, memoryview, np.asarray, OnlyDlpack])
def test_one_that_is_read_only_can_only_be_sent(alone, wrap):
    frozen = wrap(np.frombuffer(b"abcd", np.uint8))
    alone.send(frozen, 0)
    with pytest.raises(warpline.Error, match="`buf` is read-only"):
        alone.recv(frozen, 0)
    assert alone.recv(bytearray(4), 0).nbytes == 4


@pytest.mark.parametrize("dtype", [object, [("a", "i4"), ("b", "O")], [("a", "M8[s]"), ("b", "O")]])
def test_python_objects_are_refused(alone, dtype):
    with pytest.raises(warpline.Error, match="holds Python objects"):
        alone.irecv(np.zeros(2, dtype), 0)


def test_a_closed_mapping_is_refused(alone):
    memory = mapped(b"x")
    memory.close()
    with pytest.raises(warpline.Error, match="`buf` gives no buffer: mmap closed"):
        alone.send(memory, 0)


def test_an_unknown_device_is_refused(alone):
    elsewhere = OnlyDlpack(np.zeros(1))
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(warpline.Error, match="DLPack's type 10"):
        alone.send(elsewhere, 0)


def test_jax_arrays_are_only_sent(alone, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    jax = pytest.importorskip("jax")
    for dtype in ("float32", "bfloat16"):
        values = jax.numpy.arange(6, dtype=dtype)
        out = np.zeros(6, values.dtype)
        alone.allreduce(values, out)
        assert out.tolist() == list(range(6))
        with pytest.raises(warpline.Error, match="read-only"):
            alone.irecv(values, 0)
