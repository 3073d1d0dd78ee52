"""Checks the parts of PyTorch that use a backend, on two ranks. The argument is the device."""

import copy
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from backend_job import DEVICE, ON_GPU, RANK, SIZE, full, run_checks
from torch._subclasses import FakeTensorMode
from torch.distributed import batch_isend_irecv
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def seeded_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 4)).to(DEVICE)


def summed(values):
    total = values * 1
    dist.all_reduce(total)
    return total


def check_the_group_describes_itself():
    world = dist.group.WORLD
    assert {device.type for device in world._device_types} == {"cpu", "cuda"}
    assert world._get_backend(DEVICE).name() == "warpline"
    world.get_group_store().set(f"key {RANK}", "value")
    assert world.get_group_store().get(f"key {RANK}") == b"value"


def check_the_profiler_sees_each_call():
    values, out = full(2, 1), full(4, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(values, dist._make_nccl_premul_sum(2.0))
        work = dist.all_gather_into_tensor(out, values, async_op=True)
        assert work.wait(dist.default_pg_timeout) and work.is_completed()
        if RANK == 0:
            dist.send(values, 1)
        else:
            assert dist.recv(values) == 0
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    message = "c10d::recv_any_source_" if RANK else "c10d::send"
    assert names == ["c10d::allreduce_", "c10d::_allgather_base_", message]
    assert out.tolist() == [4] * 4


def check_dispatch_modes_and_tracing():
    with CommDebugMode() as mode:
        assert summed(full(2, 1)).tolist() == [2, 2]
    assert mode.get_total_counts() == 1
    graph = make_fx(summed)(full(2, 1))
    assert "c10d.allreduce_" in graph.code
    assert graph(full(2, RANK + 1)).tolist() == [3, 3]


def check_tensors_without_memory():
    assert summed(torch.ones(2, device="meta")).shape == (2,)
    with FakeTensorMode():
        assert summed(torch.ones(2)).shape == (2,)
    assert summed(full(1, 1)).item() == 2


def check_a_function_transform():
    def loss(values):
        return (values * summed(values.detach())).sum()

    assert torch.func.grad(loss)(full(2, RANK + 1)).tolist() == [3, 3]


def check_functional_collectives():
    world, name = dist.group.WORLD, dist.group.WORLD.group_name
    assert functional.all_gather_tensor(full(1, RANK), 0, world).tolist() == [0, 1]
    assert functional.reduce_scatter_tensor(full(2, RANK + 1), "avg", 0, world).tolist() == [1.5]
    assert functional.all_to_all_single(full(2, RANK), None, None, world).tolist() == [0, 1]
    operators, out = torch.ops._c10d_functional, full(2, -1)
    operators.wait_tensor(operators.all_gather_into_tensor_out(full(1, RANK), 2, name, out=out))
    assert out.tolist() == [0, 1]


def check_a_compiled_function_takes_a_group():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def averaged(values, group):
        total = values * 1
        dist.all_reduce(total, group=group)
        return total / group.size()

    assert averaged(full(1, RANK), dist.new_group()).item() == 0.5


def check_calls_that_break_a_compiled_graph():
    def step(values, group):
        total, out = values * 2, torch.zeros_like(values)
        dist.all_reduce(total, group=group, async_op=True).wait()
        dist.barrier(group)
        pairs = [(dist.isend, total), (dist.irecv, out)]
        for work in dist.batch_isend_irecv([dist.P2POp(*pair, 1 - RANK, group) for pair in pairs]):
            work.wait()
        return out + 1

    for group, device in ((dist.new_group(backend="gloo"), CPU), (dist.group.WORLD, DEVICE)):
        torch.compiler.reset()
        frames = torch._dynamo.convert_frame
        with mock.patch.object(frames, "_compile", wraps=frames._compile) as compiling:
            values = torch.compile(step, backend="eager")(full(1, RANK + 1).to(device), group)
        files = {call.args[0].co_filename for call in compiling.call_args_list}
        assert values.item() == 7 and files == {__file__}


def check_a_batch_that_was_imported_by_name_is_coalesced():
    backend, out = type(dist.group.WORLD._get_backend(DEVICE)), full(1, -1)
    pairs = [dist.P2POp(dist.isend, full(1, RANK), 1 - RANK), dist.P2POp(dist.irecv, out, 1 - RANK)]
    with mock.patch.object(backend, "supports_coalescing", True):
        (work,) = batch_isend_irecv(pairs)
    assert work.wait() and out.item() == 1 - RANK


def check_a_batch_on_the_cpu_has_a_work_for_each_message():
    values, out = torch.tensor([RANK]), torch.tensor([-1])
    pairs = [dist.P2POp(dist.isend, values, 1 - RANK), dist.P2POp(dist.irecv, out, 1 - RANK)]
    with mock.patch.object(torch.cuda, "is_initialized", lambda: True):
        assert dist.group.WORLD._get_backend(CUDA).supports_coalescing
        sending, receiving = batch_isend_irecv(pairs)
    assert sending.wait() and receiving.wait() and out.item() == 1 - RANK


def check_the_output_of_a_parallel_layer():
    whole, inputs = seeded_model()[0], full(8, 1).view(1, 8)
    mesh = init_device_mesh(DEVICE.type, (SIZE,))
    layer = parallelize_module(copy.deepcopy(whole), mesh, RowwiseParallel())
    with torch.no_grad():
        output, received = layer(inputs[:, :4]), full(6, 0).view(1, 6)
        if RANK == 0:
            dist.send(output, 1)
            received = output
        else:
            dist.recv(received, 0)
        dist.broadcast(output, 0)
        for values in (output, received):
            torch.testing.assert_close(values + 0, whole(inputs))


def check_a_mesh_of_two_dimensions():
    mesh = init_device_mesh(DEVICE.type, (1, SIZE), mesh_dim_names=("outer", "inner"))
    for name, expected in (("outer", RANK + 1), ("inner", 3)):
        values = full(1, RANK + 1)
        dist.all_reduce(values, group=mesh.get_group(name))
        assert values.item() == expected


def check_splitting():
    # In 2.11, dist.split_group() may give the ranks of one part different names for it.
    both = "both" if type(dist.group.WORLD) is dist.ProcessGroup else f"both, says {RANK}"
    for name, ranks, expected in ((both, [0, 1], 3), (f"only {RANK}", [RANK], RANK + 1)):
        part, values = dist.group.WORLD.split_group(ranks, group_name=name), full(1, RANK + 1)
        part.allreduce([values]).wait()
        assert (part.size(), part.group_name, values.item()) == (len(ranks), name, expected)
        part.shutdown()


def check_splitting_a_group_of_two_backends():
    group, values = dist.new_group(backend="cpu:gloo,cuda:warpline"), torch.ones(1)
    part = group.split_group([0, 1], group_name="mixed")
    part.allreduce([values]).wait()
    assert values.item() == 2 and part._get_backend(CPU).name() == "gloo"
    part.shutdown()
    if "device_types" in dist.ProcessGroup.split_group.__doc__:
        part = group.split_group([0, 1], group_name="only CUDA", device_types=[CUDA])
        assert [device.type for device in part._device_types] == ["cuda"]
        part.shutdown()
    dist.destroy_process_group(group)


def check_fsdp():
    whole, model = seeded_model(), seeded_model()
    fully_shard(model, mesh=init_device_mesh(DEVICE.type, (SIZE,)))
    with torch.no_grad():
        for parameter in whole.parameters():
            parameter.add_(1)
    state = {name: value.cpu() for name, value in whole.state_dict().items()} if RANK == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state, options=options)
    model.set_gradient_divide_factor(4)
    batches = torch.randn(SIZE, 3, 8).to(DEVICE)
    (whole(batches).square().sum() / 4).backward()
    model(batches[RANK]).square().sum().backward()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), expected)
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad, rtol=1e-4, atol=1e-4)


def check_a_checkpoint_in_the_background():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own], 0)
        state = {"weight": full(1000, 1)}
        saving = checkpoint.async_save(state, checkpoint_id=folder[0])
        state["weight"] += 1
        if ON_GPU:  # The GPU's collectives have an order of their own, so training can go on.
            assert summed(full(1, 1)).item() == 2
            dist.barrier()
        saving.result()
        checkpoint.load(state, checkpoint_id=folder[0])
        assert state["weight"].unique().tolist() == [1]
        dist.barrier()


def check_mixed_device_strings():
    for names in (
        {"cpu": "warpline", "cuda": "gloo"},
        {"cpu": "gloo", "cuda": "warpline"},
        {"cuda": "gloo", "cpu": "warpline"},
        {"cuda": "warpline", "cpu": "gloo"},
    ):
        group = dist.new_group(backend=",".join(map(":".join, names.items())))
        assert {each.type: group._get_backend(each).name() for each in (CPU, CUDA)} == names
        for device in (CPU, DEVICE):
            values = torch.ones(2, device=device)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                dist.all_reduce(values, group=group)
            went_by_gloo = any(event.name == "gloo:all_reduce" for event in seen.events())
            dist.all_reduce(values, group=group, async_op=True).wait()
            assert values.tolist() == [4, 4] and went_by_gloo == (names[device.type] == "gloo")
        dist.barrier(group)
        dist.destroy_process_group(group)


if __name__ == "__main__":
    run_checks(globals())
