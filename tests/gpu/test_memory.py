"""Device memory: its set-up, its limits and its return. These need the GPU to themselves."""

import gc
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import captured, check, configured, full, rank

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import Problem
from commkit.core import cuda
from commkit.memory.workspace import Workspace

pytestmark = pytest.mark.gpu
OURS = ("ipc:one_shot", "ipc:two_shot", "ipc:staged", "triton_rsag")


def free_bytes():
    torch.cuda.synchronize()
    dist.barrier()
    free = torch.cuda.mem_get_info()[0]
    dist.barrier()
    return free


def prepared_captures():
    with configured():
        x = full(1, 700 * 2048).view(700, 2048)
        with pytest.raises(commkit.CommError, match="prepare"):
            captured(lambda: commkit.all_reduce(x + 1))
        example = commkit.FusionParams(
            commkit.FusionOp.RESIDUAL_RMS_NORM, quant=commkit.FP8PerToken()
        )
        commkit.prepare(max_tokens=700, hidden_size=2048, dtype=x.dtype, fusions=[example])
        before = commkit.memory_usage()
        cases = [Case(op, (n, 2048)) for op in ("all_reduce", "all_gather") for n in (1, 77, 699)]
        cases += [Case("fused_all_reduce", (n, 2048), quant=example.quant) for n in (1, 13, 699)]
        problems = [Problem(case, 2, "cuda") for case in cases]
        graph, results = captured(lambda: [problem.run(rank()) for problem in problems])
        assert commkit.memory_usage() == before

        commkit.empty((8,), x.dtype)
        free = free_bytes()
        commkit.suspend()
        assert commkit.memory_usage() == 0 and free_bytes() >= free + before
        commkit.resume()
        graph.replay()
        for problem, result in zip(problems, results, strict=True):
            problem.check(rank(), result)


def stores_that_never_arrive():
    real = Workspace.reset

    def reset(workspace):
        real(workspace)
        if rank() == 1:
            workspace.window.addresses = [nowhere.data_ptr(), workspace.window.addresses[1]]

    nowhere = torch.zeros(8 << 20, dtype=torch.uint8, device="cuda")
    with configured(timeout=3, workspace_mb=8, disable="triton_rsag"):
        with mock.patch.object(Workspace, "reset", reset):
            assert commkit.all_reduce(full(1))[0] == 2
        assert (
            "self-test failed"
            in commkit.explain("all_reduce", (1,), torch.float16).reasons["ipc:one_shot"]
        )
        assert commkit.memory_usage() == 0


def allocation_fails_on_one_rank():
    def call(name, *args, real=cuda.call):
        if name == "cuMemCreate" and rank() == 1:
            raise cuda.DriverError("cuMemCreate returned CUDA_ERROR_OUT_OF_MEMORY")
        return real(name, *args)

    with configured(), mock.patch.object(cuda, "call", call):
        assert commkit.all_reduce(full(1))[0] == 2
        assert commkit.memory_usage() == 0 and "ipc" not in commkit.available_backends()


def resume_runs_out_of_memory():
    def call(name, *args, real=cuda.call):
        if name == "cuMemCreate" and rank() == 1 and next(created):
            raise cuda.DriverError("cuMemCreate returned CUDA_ERROR_OUT_OF_MEMORY")
        return real(name, *args)

    with configured():
        commkit.all_reduce(commkit.empty((8,), torch.float32).fill_(1))
        commkit.suspend()
        created = itertools.count()  # the workspace is mapped again, and the heap is not
        with (
            mock.patch.object(cuda, "call", call),
            pytest.raises(commkit.CommError, match="MEMORY"),
        ):
            commkit.resume()
        assert commkit.memory_usage() == 0
        commkit.resume()
        assert commkit.all_reduce(full(1), backend="triton_rsag")[0] == 2


def nothing_stays_in_the_callers_pool():
    with configured():
        x, pool = full(1), torch.cuda.MemPool()
        gc.collect()  # the errors of earlier tests hold tensors until then
        before = torch.cuda.memory_allocated()
        with torch.cuda.use_mem_pool(pool):
            for backend in OURS:
                assert commkit.all_reduce(x, backend=backend)[0] == 2
        assert torch.cuda.memory_allocated() == before


def tensors_outlive_their_group():
    with configured():
        x = commkit.empty((64 << 20,), torch.uint8)[8:].fill_(7)
    held = free_bytes()
    assert x.min() == x.max() == 7
    del x
    assert free_bytes() >= held + (60 << 20)


def empty_at_every_step():
    with configured():
        levels = []
        for step in range(12):
            x = commkit.empty((4 << 20,), torch.float32).fill_(step)
            assert commkit.all_reduce(x, out=x)[-1] == 2 * step
            levels.append(commkit.memory_usage())
        assert levels[-1] == levels[2]


def sizes_at_the_edges():
    with configured(workspace_mb=8):
        capacity = (8 << 20) // 2
        for backend in OURS[:3]:
            check(
                [Case("all_reduce", (n,)) for n in (capacity - 1, capacity + 1, 4 * capacity)],
                backend,
            )
    x = full(1, 2**31 + 8)
    x[-8:] = rank() + 2
    commkit.all_reduce(x, out=x)
    assert x[-9:].tolist() == [2] + [5] * 8 and x[:-8].min() == x[:-8].max() == 2
    del x
    torch.cuda.empty_cache()


def fifty_rounds():
    levels = []
    for _ in range(50):
        with configured():
            commkit.all_reduce(x := full(1))
            graph, _ = captured(lambda x=x: commkit.all_reduce(x))
            graph.replay()
            commkit.empty((8,), x.dtype)
        levels.append((free_bytes(), len(os.listdir("/proc/self/fd"))))
    assert levels[-1][0] >= levels[1][0] and levels[-1][1] <= levels[0][1], levels


@pytest.mark.parametrize(
    "scenario",
    [
        prepared_captures,
        stores_that_never_arrive,
        allocation_fails_on_one_rank,
        resume_runs_out_of_memory,
        nothing_stays_in_the_callers_pool,
        tensors_outlive_their_group,
        empty_at_every_step,
        sizes_at_the_edges,
        fifty_rounds,
    ],
)
def test_on_two_ranks(gpu, scenario):
    gpu(2).run(scenario)
