"""Plans PyTorch's reductions, also those that the library lacks: bitwise ones, and sparse sums."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from warpline._core import Comm
from warpline._errors import Error
from warpline.torch._plan import Plan

# These are the library's names for the reductions that need nothing more, by PyTorch's numbers.
PLAIN_OPS = {
    int(ReduceOp.SUM): "sum",
    int(ReduceOp.PRODUCT): "product",
    int(ReduceOp.MIN): "min",
    int(ReduceOp.MAX): "max",
    int(ReduceOp.AVG): "average",
}
# An enum of PyTorch's takes microseconds to find its own name.
_NAMES = {int(kind): name for name, kind in ReduceOp.RedOpType.__members__.items()}
_BOOL_OPS = {
    "SUM": "max",
    "PRODUCT": "min",
    "MIN": "min",
    "MAX": "max",
    "BAND": "min",
    "BOR": "max",
}
_BITWISE_OPS = {"BAND": operator.iand, "BOR": operator.ior, "BXOR": operator.ixor}
# Each of these collectives brings a rank the parts that the reduction would combine there.
_GATHERINGS = {"allreduce": "allgather", "reduce": "gather", "reduce_scatter": "alltoall"}


def add_reduction(
    plan: Plan, comm: Comm, method: str, input: Tensor, output: Tensor | None, op: Any, **root: int
) -> None:
    """`output` is None away from a root. The buffers may be the same."""
    number, dtype = int(op.op), input.dtype
    name = _NAMES[number]
    options: dict[str, Any] = dict(root)
    if dtype is torch.complex32:
        input = torch.view_as_real(input)
        output = None if output is None else torch.view_as_real(output)
    if dtype is torch.bool and name in _BOOL_OPS:
        options["op"] = _BOOL_OPS[name]
    elif name in _BITWISE_OPS and not (dtype.is_floating_point or dtype.is_complex):
        method = _GATHERINGS[method]
        output = _parts_to_combine(plan, comm.size, output, _BITWISE_OPS[name])
    elif dtype is torch.bool or name in _BITWISE_OPS:
        raise Error(f"the warpline backend has no reduction {name} of {dtype}")
    elif name == "PREMUL_SUM":
        options["factor"] = _factor(plan, op, input.dtype)
    else:
        options["op"] = PLAIN_OPS[number]
    plan.add(method, input, None if output is input else output, **options)


def _factor(plan: Plan, op: Any, dtype: torch.dtype) -> float | Tensor:
    factor = op.__getstate__()[1]
    if not isinstance(factor, Tensor):
        return float(factor)
    converted = plan.scratch([1], dtype.to_real())
    plan.tensors.append(factor)
    plan.before.append(partial(converted.copy_, factor.detach().reshape(1)))
    return converted


def _parts_to_combine(
    plan: Plan, size: int, output: Tensor | None, combine: Callable[[Tensor, Tensor], Tensor]
) -> Tensor | None:
    if output is None:
        return None
    parts = plan.scratch([size, *output.shape], output.dtype)

    def combine_all() -> None:
        output.copy_(parts[0])
        for part in parts[1:]:
            combine(output, part)

    plan.after.insert(0, combine_all)  # A staged output is copied back after this.
    return parts


def _sparse_like(own: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """torch.sparse_coo_tensor() would print a warning, even when it is told to check."""
    torch._validate_sparse_coo_tensor_args(indices, values, own.shape)
    dimensions = own.sparse_dim(), own.dense_dim()
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *dimensions, own.shape, indices, values, dtype=own.dtype, layout=own.layout, device="cpu"
    )


def add_sparse_sum(plan: Plan, comm: Comm, tensor: Tensor, op: Any, seconds: float) -> None:
    """How much the ranks exchange depends on the data, so a step makes the calls."""
    if tensor.layout is not torch.sparse_coo or not tensor.is_cpu or op.op.name != "SUM":
        raise Error("a sparse tensor can only be summed, in the COO layout and on the CPU")

    def gather_rows(rows: Tensor, counts: list[int]) -> Tensor:
        width = rows.shape[1:].numel()
        whole = rows.new_empty([sum(counts), *rows.shape[1:]])
        comm.alltoallv(
            rows.contiguous(),
            whole,
            input_counts=[rows.numel()] * comm.size,
            input_offsets=[0] * comm.size,
            output_counts=[count * width for count in counts],
            timeout=seconds,
        )
        return whole

    def exchange() -> None:
        own = tensor.coalesce()
        header = torch.tensor([own._nnz(), own.sparse_dim(), *own.shape], device="cpu")
        headers = header.new_empty([comm.size, len(header)])
        comm.allgather(header, headers, timeout=seconds)
        if not (headers[:, 1:] == header[1:]).all():
            raise Error("the ranks' sparse tensors differ in shape or in their sparse dimensions")
        counts = headers[:, 0].tolist()
        indices, values = gather_rows(own.indices().T, counts), gather_rows(own.values(), counts)
        tensor.copy_(_sparse_like(own, indices.T, values).coalesce())

    # An ordinary sparse tensor cannot take the indices of one that was made in inference mode.
    plan.before.append(torch.no_grad()(torch.inference_mode(tensor.is_inference())(exchange)))
