"""Finds the memory of arrays that the buffer protocol does not serve."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from warpline import _cuda, _dtypes, _torch_allocator
from warpline._core import _read_dlpack
from warpline._errors import Error
from warpline._streams import BareStream, StreamCall

_DLPACK_HOST_DEVICES = (1, 3)  # Plain and pinned.
_DLPACK_CUDA_DEVICES = (2, 13)  # Plain and managed.
_DLPACK_NO_ORDER = -1
_NOT_CONTIGUOUS = "is not contiguous in C order; pass a contiguous copy"


class Memory(NamedTuple):
    """The binding reads these by position."""

    address: int
    nbytes: int
    itemsize: int
    dtype: str
    is_read_only: bool
    is_on_gpu: bool
    owner: object  # This is None if the memory's allocator keeps it for the stream.


class _Refusal(Exception):
    """Its text follows the argument's name."""


def describe(array: Any, name: str, call: StreamCall | BareStream | None) -> Memory:
    """Also makes the call's stream, or else the caller, wait for the array's GPU work."""
    if type(array) is Memory:
        return array
    try:
        if isinstance(call, BareStream):
            return _of_torch(sys.modules["torch"], array, call)
        if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
            return _of_torch(torch, array, call)
        if (jax := sys.modules.get("jax")) and isinstance(array, jax.Array):
            return _of_jax(array)
        if interface := getattr(array, "__array_interface__", None):
            return _of_interface(array, interface, is_on_gpu=False)
        has_dlpack = hasattr(array, "__dlpack__")
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface and ("stream" in interface or not has_dlpack):
            return _of_cuda_interface(array, interface, call)
        if has_dlpack:
            return _of_dlpack(array, call)
    except _Refusal as refusal:
        raise Error(f"`{name}` {refusal}") from None
    except Error:
        raise
    except Exception as error:
        raise Error(f"`{name}` does not show its memory: {error!r}") from error
    raise TypeError(
        f"`{name}` must have the buffer protocol, __dlpack__ or __cuda_array_interface__, "
        f"and {type(array).__name__} has none"
    )


def _count(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> int:
    """Of the elements, which must be contiguous. `step` is one element in the strides' unit."""
    count = math.prod(shape)
    if count and strides is not None:
        for length, stride in zip(reversed(shape), reversed(strides), strict=True):
            if length != 1 and stride != step:
                raise _Refusal(_NOT_CONTIGUOUS)
            step *= length
    return count


# Its DLPack export is many times slower, and refuses a tensor that requires a gradient.
def _of_torch(torch: Any, tensor: Any, call: StreamCall | BareStream | None) -> Memory:
    is_on_gpu = tensor.is_cuda
    if not (is_on_gpu or tensor.is_cpu):
        raise _Refusal(f"is on the device '{tensor.device}', not in host or CUDA memory")
    if tensor.layout is not torch.strided:
        raise _Refusal(f"has the layout {tensor.layout}; pass a dense tensor")
    if not tensor.is_contiguous():
        raise _Refusal(_NOT_CONTIGUOUS)
    if tensor.is_conj() or tensor.is_neg():
        raise _Refusal("is lazily conjugated or negated; call resolve_conj() or resolve_neg()")
    storage = tensor.untyped_storage()
    address, nbytes, itemsize = tensor.data_ptr(), tensor.nbytes, tensor.itemsize
    if nbytes and tensor.storage_offset() * itemsize + nbytes > storage.nbytes():
        raise _Refusal("is longer than its storage, which has been freed or resized")
    if nbytes and not address:
        raise _Refusal(f"is a {type(tensor).__name__} that has no memory of its own")
    if isinstance(call, BareStream):
        storage = None
    elif is_on_gpu:
        ordinal = tensor.get_device()
        producer = torch._C._cuda_getCurrentRawStream(ordinal)
        if call is None:
            _cuda.wait_for_stream(producer, ordinal)
        else:
            call.order_after(producer)
            if _torch_allocator.take_over(torch, tensor, storage, call):
                call.lent += (storage,)
                storage = None
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Memory(address, nbytes, itemsize, dtype, False, is_on_gpu, storage)


# Its streams are its own, and its DLPack export does not say that it is immutable.
def _of_jax(array: Any) -> Memory:
    _cuda.poll(array.is_ready)
    is_on_gpu = _is_on_gpu(array)
    return _of_capsule(array.__dlpack__(), is_on_gpu)._replace(is_read_only=True)


def _of_interface(array: Any, interface: dict[str, Any], is_on_gpu: bool) -> Memory:
    typestr, dtype = interface["typestr"], getattr(array, "dtype", None)
    if typestr[1] == "O" or getattr(dtype, "hasobject", False):
        raise _Refusal("holds Python objects, which mean nothing to another process")
    if interface.get("mask") is not None:
        raise _Refusal("has a mask, which would be lost")
    if not isinstance(interface.get("data"), tuple):
        raise _Refusal("does not give the address of its memory")
    address, is_read_only = interface["data"]
    itemsize = int(typestr[2:].partition("[")[0]) * (4 if typestr[1] == "U" else 1)
    name = _dtypes.name_of_typestr(typestr, dtype)
    nbytes = itemsize * _count(interface["shape"], interface.get("strides"), itemsize)
    owner = array, interface  # An array that was made for the occasion lives in the interface.
    return Memory(address or 0, nbytes, itemsize, name, bool(is_read_only), is_on_gpu, owner)


def _of_cuda_interface(array: Any, interface: dict[str, Any], call: StreamCall | None) -> Memory:
    memory = _of_interface(array, interface, is_on_gpu=True)
    producer = interface.get("stream", _cuda.LEGACY_STREAM)  # None means that it is ready.
    if producer is not None and memory.nbytes:
        if call is None:
            _cuda.wait_for_stream(producer, _cuda.ordinal_of_address(memory.address))
        else:
            call.order_after(producer)
    return memory


def _is_on_gpu(array: Any) -> bool:
    device = int(array.__dlpack_device__()[0])
    if device not in _DLPACK_HOST_DEVICES + _DLPACK_CUDA_DEVICES:
        raise _Refusal(f"is on a device of DLPack's type {device}, not in host or CUDA memory")
    return device in _DLPACK_CUDA_DEVICES


def _of_dlpack(array: Any, call: StreamCall | None) -> Memory:
    """The array's library makes the stream that it is given wait for the array's work."""
    if not _is_on_gpu(array):
        return _of_capsule(_export(array), is_on_gpu=False)
    if call is not None:
        # The library's stream may be outside a capture, which waiting for it would then break.
        stream = call.handle if call.capture is None else _DLPACK_NO_ORDER
        with _cuda.Scope(call.port.context):
            _cuda.refuse_if_barred(call.handle)
            return _of_capsule(_export(array, stream=stream), is_on_gpu=True)
    ordinal = int(array.__dlpack_device__()[1])
    with _cuda.Scope(_cuda.primary_context(ordinal)), _cuda.usable(_cuda.LEGACY_STREAM) as stream:
        memory = _of_capsule(_export(array, stream=stream), is_on_gpu=True)
        _cuda.wait_for_stream(stream, ordinal)
    return memory


def _export(array: Any, **order: int) -> object:
    try:
        return array.__dlpack__(**order, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(**order)


def _of_capsule(capsule: object, is_on_gpu: bool) -> Memory:
    address, shape, strides, code, bits, lanes, is_read_only = _read_dlpack(capsule)
    if bits * lanes % 8:
        raise _Refusal(f"has elements of {bits * lanes} bits, which are not whole bytes")
    itemsize = bits * lanes // 8
    name = _dtypes.name_of_dlpack(code, bits, lanes)
    nbytes = itemsize * _count(shape, strides, 1)
    return Memory(address, nbytes, itemsize, name, is_read_only, is_on_gpu, capsule)
