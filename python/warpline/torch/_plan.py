"""What one of PyTorch's calls has to do, apart from when and where it runs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpline._errors import Error

Step = Callable[[], object]

# These are the common types that every plain reduction takes, with their bytes and their names.
REAL_TYPES = {
    getattr(torch, name): (getattr(torch, name).itemsize, name)
    for name in ("float32", "bfloat16", "float16", "float64", "int32", "int64")
}


class Transfer(NamedTuple):
    """One call of the library's, by the name of the comm's blocking method."""

    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def is_collective(self) -> bool:
        return self.method not in ("send", "recv")


class Plan:
    """The steps in `before`, then the transfers, and then the steps in `after`.

    The library moves only contiguous memory, so any other tensor is staged in a contiguous one.
    Making a plan reads no tensor, since an earlier operation may still be writing it.
    """

    __slots__ = (
        "after",
        "before",
        "collectives",
        "device",
        "outputs",
        "refusal",
        "tensors",
        "transfers",
    )

    def __init__(self, collectives: int) -> None:
        # The other ranks start this many collectives for the call, even if this rank refuses it.
        self.collectives = collectives
        self.device: torch.device | None = None  # All the transfers' buffers are on this one.
        self.before: list[Step] = []
        self.transfers: list[Transfer] = []
        self.after: list[Step] = []
        self.tensors: list[Tensor] = []  # These are all that the plan reads or writes.
        self.outputs: list[Tensor] = []  # These are the result of its Work.
        self.refusal: BaseException | None = None  # This kept a coalesced plan from being made.

    def add(self, method: str, *arguments: Any, **options: Any) -> None:
        self.transfers.append(Transfer(method, arguments, options))

    def read(self, tensor: Tensor) -> Tensor:
        buffer = self._buffer_for(tensor)
        if buffer is not tensor:
            self.before.append(partial(buffer.copy_, tensor))
        return buffer

    def write(self, tensor: Tensor) -> Tensor:
        buffer = self._buffer_for(tensor)
        if buffer is not tensor:
            self.after.append(partial(tensor.copy_, buffer))
        return buffer

    def update(self, tensor: Tensor) -> Tensor:
        buffer = self.read(tensor)
        if buffer is not tensor:
            self.after.append(partial(tensor.copy_, buffer))
        return buffer

    def read_all(self, tensors: Sequence[Tensor]) -> Tensor:
        whole, parts = self._buffer_for_all(tensors)
        self.before += (partial(part.copy_, tensor) for tensor, part in parts)
        return whole

    def write_all(self, tensors: Sequence[Tensor]) -> Tensor:
        whole, parts = self._buffer_for_all(tensors)
        self.after += (partial(tensor.copy_, part) for tensor, part in parts)
        return whole

    def apart(self, input: Tensor, output: Tensor | None, in_place_at: int | None = None) -> Tensor:
        """Returns the buffer `input`, or a copy if it overlaps the buffer `output`.

        They may overlap if the shorter of the two is part `in_place_at` of the longer.
        """
        if output is None:
            return input
        distance, input_bytes = input.data_ptr() - output.data_ptr(), input.nbytes
        if not -input_bytes < distance < output.nbytes:
            return input
        if in_place_at is not None and abs(distance) == in_place_at * min(
            input_bytes, output.nbytes
        ):
            return input
        copy = self.scratch(input.shape, input.dtype)
        self.before.append(partial(copy.copy_, input))
        return copy

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.tensors.append(torch.empty(shape, dtype=dtype, device=self.device))
        return self.tensors[-1]

    def _takes_directly(self, tensor: Tensor) -> bool:
        """Notes a tensor of the caller's, and returns whether the library can use its memory."""
        if tensor.layout is not torch.strided:
            raise Error(f"this call takes dense tensors, and one has the layout {tensor.layout}")
        self.tensors.append(tensor)
        is_plain = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
        return bool(is_plain and tensor.device == self.device)

    def _buffer_for(self, tensor: Tensor) -> Tensor:
        return tensor if self._takes_directly(tensor) else self.scratch(tensor.shape, tensor.dtype)

    def _buffer_for_all(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Returns one buffer for the list, and each tensor that is staged, with its part."""
        if len(types := {str(tensor.dtype) for tensor in tensors}) > 1:
            raise Error(f"a list's tensors must have one type, and these have {sorted(types)}")
        counts = counts_of(tensors)
        if all([self._takes_directly(tensor) for tensor in tensors]) and _are_adjacent(tensors):
            return tensors[0].detach().as_strided([sum(counts)], [1]), []
        whole = self.scratch([sum(counts)], tensors[0].dtype)
        pairs = zip(tensors, whole.split(counts), strict=True)
        return whole, [(tensor, part.view(tensor.shape)) for tensor, part in pairs]


def _are_adjacent(tensors: Sequence[Tensor]) -> bool:
    """Returns whether contiguous tensors follow each other in one storage."""
    storage, offset = tensors[0].untyped_storage(), tensors[0].storage_offset()
    for tensor in tensors:
        if tensor.untyped_storage() is not storage or tensor.storage_offset() != offset:
            return False
        offset += tensor.numel()
    return True


def is_plain_real(tensor: Tensor) -> bool:
    """Returns whether the library can reduce the tensor as it is."""
    return (
        tensor.dtype in REAL_TYPES
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def counts_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def run_steps(steps: Iterable[Step]) -> None:
    # Only in this mode may any thread write any tensor, a parameter or an inference tensor too.
    with torch.inference_mode():
        for step in steps:
            step()
