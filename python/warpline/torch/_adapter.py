"""Stands in for PyTorch's process group, in the versions that cannot call a backend in Python.

Those versions let a backend's creator return a whole group instead. This one holds the backend, and
the other backends of a mixed device string. It goes through the dispatcher whenever anything there
may want to see the call. It relies on details of PyTorch 2.10 to 2.15, which no longer change.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from warpline.torch import _kernels
from warpline.torch._backend import NAME, Backend
from warpline.torch._kernels import passage
from warpline.torch._uncompiled import uncompiled

# These are the group's methods, each with the backend's method and the number of its arguments.
_METHODS = {
    "_allgather_base": ("all_gather_single", 3),
    "_reduce_scatter_base": ("reduce_scatter_single", 3),
    "all_gather_single": ("all_gather_single", 3),
    "all_gather_single_coalesced": ("all_gather_single_coalesced", 3),
    "all_to_all_single": ("all_to_all_single", 5),
    "allgather": ("allgather", 3),
    "allgather_coalesced": ("allgather_coalesced", 3),
    "allgather_into_tensor_coalesced": ("all_gather_single_coalesced", 3),
    "allreduce": ("allreduce", 2),
    "allreduce_coalesced": ("allreduce_coalesced", 2),
    "alltoall": ("alltoall", 3),
    "alltoall_base": ("all_to_all_single", 5),
    "barrier": ("barrier", 1),
    "broadcast": ("broadcast", 2),
    "gather": ("gather", 3),
    "gather_into_tensor": ("gather_single", 3),
    "gather_single": ("gather_single", 3),
    "recv": ("recv", 3),
    "recv_anysource": ("recv_anysource", 2),
    "reduce": ("reduce", 2),
    "reduce_scatter": ("reduce_scatter", 3),
    "reduce_scatter_single": ("reduce_scatter_single", 3),
    "reduce_scatter_single_coalesced": ("reduce_scatter_single_coalesced", 3),
    "reduce_scatter_tensor_coalesced": ("reduce_scatter_single_coalesced", 3),
    "scatter": ("scatter", 3),
    "send": ("send", 3),
}
_OPTIONS = frozenset(
    kind for name, kind in vars(torch._C._distributed_c10d).items() if name.endswith("Options")
)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_is_profiling = torch._C._autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transforming = torch._C._are_functorch_transforms_active
_registers_works = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input


def _caller() -> str:
    """Names the function that has called the caller of this one."""
    return sys._getframe(2).f_code.co_name


@uncompiled
class _AdaptedBackend(Backend):
    options = None
    supports_time_estimate = supports_shrinking = False

    @property
    def supports_splitting(self) -> bool:
        """That function would hand this backend to a new NCCL group, as the one to split."""
        return _caller() != "_get_split_source"

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    _get_backend_name = Backend.name
    _start_coalescing = Backend.start_coalescing
    _end_coalescing = Backend.end_coalescing


class _TakenForGloo:
    """_set_pg_timeout() skips any backend that it does not take for gloo's or NCCL's."""

    __class__ = vars(dist).get("ProcessGroupGloo", dist.ProcessGroup)

    def __init__(self, backend: Backend) -> None:
        self._set_default_timeout = backend.set_timeout


_GroupMeta: Any = type(dist.ProcessGroup)


class _TakenForProcessGroup(_GroupMeta):
    """Before 2.12, torch.compile knows a group only by a type that equals ProcessGroup."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dist.ProcessGroup

    def __hash__(cls) -> int:
        return id(cls)


@uncompiled
class Group(dist.ProcessGroup, metaclass=_TakenForProcessGroup):
    def __init__(
        self, store: Any, backend: Backend, devices: list[str], others: list[dist.ProcessGroup]
    ) -> None:
        """`others` are ordinary groups, which hold the backends of the remaining devices."""
        super().__init__(backend.rank(), backend.size())
        self._store = store
        self._backend = backend
        self._devices = devices
        self._has_cpu, self._has_cuda = "cpu" in devices, "cuda" in devices
        self._others = others
        self._name = self._description = ""
        self._splits = 0
        for other in others:
            self.bound_device_id = other.bound_device_id
            for device in other._device_types:
                theirs = other._get_backend(device)
                kind = dist.Backend.backend_type_map.get(theirs.name(), self.BackendType.CUSTOM)
                self._register_backend(device, kind, theirs)
                self._set_default_backend(kind)
                other._set_default_backend(kind)  # It may have been given ours, and lacks that.
        _kernels.register()
        _coalesce_batches()

    def warpline_for(self, tensor: Tensor | None) -> Backend | None:
        """Returns None if the tensor's device has another backend, or none."""
        if tensor is None or (
            self._has_cuda if tensor.is_cuda else self._has_cpu and tensor.is_cpu
        ):
            return self._backend
        return None

    def _are_plain(self, arguments: Any) -> bool:
        """Returns whether every tensor is an ordinary one, on a device of this backend's."""
        for argument in arguments:
            kind = type(argument)
            if kind in _PLAIN_TENSORS:
                if not (self._has_cuda if argument.is_cuda else self._has_cpu and argument.is_cpu):
                    return False
            elif kind is list:
                if not self._are_plain(argument):
                    return False
            elif kind is not int and kind not in _OPTIONS:
                return False
        return True

    @property
    def _device_types(self) -> list[torch.device]:
        if _caller() == "_maybe_attach_flight_recorder":  # That needs a backend in C++.
            return []
        theirs = [device for other in self._others for device in other._device_types]
        return [*map(torch.device, self._devices), *theirs]

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type not in self._devices:
            return super()._get_backend(device)
        return _TakenForGloo(self._backend) if _caller() == "_set_pg_timeout" else self._backend

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        for other in self._others:
            other._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        for other in self._others:
            other._set_group_desc(description)

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def set_timeout(self, timeout: timedelta) -> None:
        for each in (self._backend, *self._others):
            each.set_timeout(timeout)

    def shutdown(self) -> None:
        for each in (*self._others, self._backend):
            each.shutdown()

    def abort(self) -> None:
        for each in (self._backend, *self._others):
            each.abort()

    def _start_coalescing(self, device: torch.device) -> None:
        self._get_backend(device)._start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._get_backend(device)._end_coalescing()

    def split_group(
        self, ranks: list[int], timeout: timedelta | None = None, **options: Any
    ) -> "Group | None":
        kept = {device.type for device in options.pop("device_types", None) or self._device_types}
        others = [
            other.split_group(ranks, timeout, **options)
            for other in self._others
            if any(device.type in kept for device in other._device_types)
        ]
        self._splits += 1
        if self.rank() not in ranks:
            return None
        # PyTorch's name for the part depends on how many groups a rank is in, so ranks may differ.
        name = options.get("group_name") or f"{self._name}:split:{ranks}"
        store = dist.PrefixStore(f"split {self._splits} from {ranks[0]}/", self._store)
        rank, timeout = ranks.index(self.rank()), timeout or self._backend.timeout
        backend = _AdaptedBackend(store, rank, len(ranks), timeout)
        if self._has_cuda and self.bound_device_id is not None:
            backend.eager_connect_single_device(self.bound_device_id)
        group = Group(store, backend, [each for each in self._devices if each in kept], others)
        group.setGroupName(name)
        group.setGroupDesc(options.get("group_desc") or f"{self._description}:split")
        return group


def _group_method(name: str, target: str, count: int) -> Callable[..., Any]:
    inherited, direct = getattr(dist.ProcessGroup, name), getattr(Backend, target)
    is_message = target.startswith(("send", "recv"))

    def method(self: Group, *arguments: Any, **options: Any) -> Any:
        if (
            len(arguments) == count
            and not options
            and (is_message or type(arguments[-1]) in _OPTIONS)
            and target != "barrier"  # Its options choose the device, by rules that are PyTorch's.
            and self._are_plain(arguments)
            and not (_is_profiling() or _dispatch_modes() or _is_transforming())
            and not _registers_works()
        ):
            return direct(self._backend, *arguments)
        outer = passage.reduction, passage.works
        passage.reduction = _reduction_among([*arguments, *options.values()])
        works: list[Any] = []
        passage.works = works
        try:
            boxed = inherited(self, *arguments, **options)
        finally:
            passage.reduction, passage.works = outer
        return works[0] if len(works) == 1 else boxed

    # By this name PyTorch sees that the override is calling its base, and does not call it again.
    method.__code__ = method.__code__.replace(co_name=name)
    return uncompiled(method)


def _reduction_among(arguments: list[Any]) -> Any:
    found = (getattr(argument, "reduceOp", argument) for argument in arguments)
    return next((each for each in found if type(each) is dist.ReduceOp), None)


for _name, (_target, _count) in _METHODS.items():
    if hasattr(dist.ProcessGroup, _name):
        setattr(Group, _name, _group_method(_name, _target, _count))


@functools.cache
def _coalesce_batches() -> None:
    """Before 2.14, batch_isend_irecv() coalesces only if `type(group) is ProcessGroup`.

    That function gets another `type`. A wrapper would be missed by those who have imported the
    function by name, and torch.compile would not recognise it.
    """
    if tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14):
        return

    @uncompiled
    def type_of(group: object) -> type:
        return dist.ProcessGroup if type(group) is Group else type(group)

    vars(c10d)["_warpline_type"] = type_of
    function = inspect.unwrap(c10d.batch_isend_irecv)
    names = ["_warpline_type" if name == "type" else name for name in function.__code__.co_names]
    function.__code__ = function.__code__.replace(co_names=tuple(names))


def create_group(
    store: Any, rank: int, size: int, timeout: timedelta, caller: Mapping[str, Any]
) -> Group:
    """`caller` has the variables of PyTorch's function that is making the group.

    That function goes through the devices, and stops at the first whose backend is a whole group.
    So it has made the backends that come before this one, and will make none of those after it.
    """
    backend = _AdaptedBackend(store, rank, size, timeout)
    made, names = caller["pg"], caller["backend_config"].get_device_backend_map()
    devices = [device for device, name in names.items() if name == NAME]
    done = [*devices, *(device.type for device in made._device_types)]
    others = [made] if made._device_types else []
    if rest := ",".join(f"{device}:{name}" for device, name in names.items() if device not in done):
        others.append(_unlisted_group(rest, caller))
    group = Group(caller["prefix_store"], backend, devices, others)
    group.bound_device_id = made.bound_device_id
    return group


def _unlisted_group(backends: str, caller: Mapping[str, Any]) -> dist.ProcessGroup:
    """Has PyTorch make the same group with other backends, and then forget that it has."""
    create, world = c10d._new_process_group_helper, c10d._world
    arguments = {name: caller[name] for name in inspect.signature(create).parameters}
    bound = arguments["device_id"]
    arguments["device_id"] = bound if bound is not None and f"{bound.type}:" in backends else None
    group, _ = create(**arguments | {"backend": backends})
    c10d._unregister_process_group(arguments["group_name"])
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        table.pop(group, None)
    for groups in world.tags_to_pg.values():
        if group in groups:
            groups.remove(group)
    return group
