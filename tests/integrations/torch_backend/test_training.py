"""torch's training wrappers give the gradients that they give on gloo."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from helpers import device, rank, size
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from integrations.torch_backend.groups import ours


def local_gradients(model):
    return [getattr(p.grad, "_local_tensor", p.grad).cpu() for p in model.parameters()]


def ddp(model, x, group):
    wrapped = DistributedDataParallel(model, process_group=group)
    wrapped(x).square().sum().backward()
    return local_gradients(model)


def ddp_with_join(model, x, group):
    wrapped = DistributedDataParallel(model, process_group=group)
    with wrapped.join():
        for _ in range(1 + 2 * rank()):
            wrapped(x).square().sum().backward()
    return local_gradients(model)


def fsdp(model, x, group):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=DeviceMesh.from_group(group, x.device.type))
    model(x).square().sum().backward()
    return local_gradients(model)


def pipeline(model, x, group):
    part = (model[:2], model[2:])[rank()]
    stage = PipelineStage(part, rank(), 2, x.device, group=group)
    schedule = Schedule1F1B(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    if rank() == 0:
        schedule.step(x)
    else:
        schedule.step(target=x[:, :4])
    return local_gradients(part)


def model_and_input():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 15), torch.nn.Tanh(), torch.nn.Linear(15, 4))
    return layers, torch.randn(size(), 6, 8)[rank()]


def compare_with_gloo(step):
    model, x = model_and_input()
    expected = step(copy.deepcopy(model), x, dist.group.WORLD)
    with ours() as (group, seen):
        exact = {"rtol": 0, "atol": 0} if device() == "cpu" else {}  # a GPU's matmul differs
        torch.testing.assert_close(
            step(model.to(device()), x.to(device()), group), expected, **exact
        )
        dist.barrier(group)
    return seen


@pytest.mark.parametrize(
    ("step", "function"),
    [(ddp, "all_reduce"), (ddp_with_join, "all_reduce"), (fsdp, "reduce_scatter_tensor")],
)
def test_data_parallelism(ranks, step, function):
    assert function in ranks(2).run(compare_with_gloo, step)[0]


def test_a_pipeline_schedule(ranks):
    ranks(2).run(compare_with_gloo, pipeline)


def power_sgd():
    """At full rank the hook loses nothing. Each bucket's callback makes two more calls."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*[torch.nn.Linear(32, 32, bias=False) for _ in range(4)])
    x = torch.randn(size(), 1, 32)[rank()]
    expected = ddp(copy.deepcopy(layers), x, dist.group.WORLD)  # of rank 2, as there are two rows
    with ours() as (group, _):
        model = DistributedDataParallel(
            layers.to(device()), process_group=group, bucket_cap_mb=0.003
        )
        state = powerSGD_hook.PowerSGDState(
            group, 2, start_powerSGD_iter=2, use_error_feedback=False
        )
        buckets = set()

        def hook(state, bucket):
            buckets.add(bucket.index())
            time.sleep(0.02 * rank())
            return powerSGD_hook.powerSGD_hook(state, bucket)

        model.register_comm_hook(state, hook)
        for _ in range(5):
            model.zero_grad()
            model(x.to(device())).square().sum().backward()
        assert len(buckets) > 1 and state.total_numel_after_compression
        torch.testing.assert_close(local_gradients(layers), expected, rtol=1e-2, atol=1e-4)


def test_the_power_sgd_hook_with_several_buckets(ranks):
    ranks(2).run(power_sgd)
