"""For functions that run inside the ranks."""

import contextlib
import itertools
import os
import subprocess
import sys
from unittest import mock

import torch
import torch.distributed as dist

import commkit
from commkit.cases.case import Case
from commkit.cases.examples import Query
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.call import Place
from commkit.memory.layout import calls_offset
from commkit.testing.conformance import check_cases


@contextlib.contextmanager
def configured(**variables):
    """A fresh commkit with COMMKIT_<name> set; a name in capitals is taken as it is."""
    env = {n if n.isupper() else f"COMMKIT_{n.upper()}": str(v) for n, v in variables.items()}
    commkit.shutdown()
    with mock.patch.dict(os.environ, env):
        try:
            yield
        finally:
            commkit.shutdown()


def call_of(op, shape, dtype, ranks, **question):
    return EXAMPLES[op].explained(Place(0, ranks), Query(shape, dtype, **question))


def fused_cases(ranks):
    return [case for op in EXAMPLES.values() if op.traits.needs_rows for case in op.cases(ranks)]


def edge_problems(ranks, where):
    """Each quantiser on zeros and on tiny and huge values, by way of the norm's weight."""
    layouts = commkit.ScaleLayout
    quantisers = [commkit.FP8Static(0.5), commkit.FP8PerToken(), commkit.FP8PerGroup(32)]
    quantisers += [commkit.FP8PerGroup(32, True, True), commkit.NVFP4(2.0, layouts.SWIZZLED_8x4)]
    for quant in (*quantisers, commkit.MXFP8(), commkit.MXFP8(layouts.SWIZZLED_128x4)):
        problem = Problem(Case("fused_all_reduce", (5, 160), quant=quant), ranks, where)
        gains = torch.tensor([0, 1e-36, 1e-9, 1, 1e30], device=where)
        problem.params[0].norm_weight.view(5, 32).mul_(gains[:, None])
        for x in (*problem.inputs, problem.params[0].residual):
            x[1] = 0
        yield problem
    # Rows of ones norm to the weight itself, here the largest that each scale covers.
    for quant in (commkit.MXFP8(), commkit.FP8PerGroup(32, power_of_two=True)):
        case = Case("fused_all_reduce", (2, 64), torch.float32, quant=quant, options={"eps": 0})
        problem = Problem(case, ranks, where)
        for x in problem.inputs:
            x.zero_()
        problem.params[0].residual.fill_(1)
        problem.params[0].norm_weight.fill_(448)[32:] /= 64
        yield problem


def argmax_edges(where):
    """Three ranks, of which the first holds columns 2 and 3, and the second none."""
    inf, nan = torch.inf, torch.nan
    rows = [[1, 7, 7, 2], [-0.0, -1, 0, -1], [-inf] * 4, [inf, 0, nan, nan], [0, 1, 2, inf]]
    problem = Problem(Case("sharded_argmax", (5, 4), widths=(2, 0, 2)), 3, where)
    problem.inputs[2][:], problem.inputs[0][:] = torch.tensor(rows).chunk(2, 1)
    problem.params = [2, 4, 0]
    return problem


def rank():
    return dist.get_rank()


def size():
    return dist.get_world_size()


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def full(value, count=64, dtype=torch.bfloat16):
    return torch.full((count,), value, dtype=dtype, device=device())


def check(cases, backend=None, exact=True, replay=True):
    check_cases(cases, backend, exact=exact, replay=replay)


def check_many_tokens(backend):
    cases = [Case(op, (8192, 7168)) for op in ("token_all_gather", "token_reduce_scatter")]
    check(cases, backend, replay=False)


def check_the_two_halves(backend):
    counts = (100, *[1] * (size() - 1))
    problem = Problem(Case("all_reduce", (sum(counts), 7168)), size(), device())
    x = problem.inputs[rank()]
    shard = commkit.token_reduce_scatter(x, None, counts, backend)
    problem.check(rank(), commkit.token_all_gather(shard, None, counts, backend))
    problem.check(rank(), commkit.all_reduce(x, None, backend))


def start_counters_before(edge, left, window, layout, ranks):
    """Puts every channel of an int32 window `left` epochs and `left` barriers before `edge`."""
    controls = window[layout.pools[0].controls // 4 : layout.mailboxes // 4]
    words = layout.control_bytes // 4
    channels = controls[: len(controls) // words * words].view(-1, words)
    channels[:, : 1 + ranks], channels[:, 1 + ranks :] = edge - (left << 16), edge - left
    called = channels[:, calls_offset(ranks) // 4 :][:, : 2 * ranks].unflatten(1, (2, ranks))
    for epoch in (-left - 1, -left):  # the lap bits of the last two epochs
        called[:, epoch % 2] = (epoch + 1) // 2 % 2


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


_bare_groups = itertools.count()


def bare_group():
    """As vLLM makes them: outside torch's registry, gloo only. Its ranks run backwards."""
    store = dist.PrefixStore(f"bare/{next(_bare_groups)}", dist.group.WORLD.get_group_store())
    own, gloo = size() - 1 - rank(), dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, own, size())
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, own, size()))
    return group


START = """
import atexit, os, sys, torch, torch.distributed as dist
rank, folder, last_words = int(sys.argv[1]), sys.argv[2], []
atexit.register(lambda: [speak() for speak in last_words])  # runs after commkit's own handler
import commkit

def start(world):
    dist.init_process_group("gloo", init_method=f"file://{folder}/{world}", rank=rank, world_size=2)

def add():
    assert commkit.all_reduce(torch.ones(1)) == 2
"""


def run_on_two_ranks(program, folder, on_gpu=False, **env):
    """Each rank's exit status, output and errors."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | env
    if not on_gpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    commands = [[sys.executable, "-c", START + program, rank, folder] for rank in "01"]
    processes = [subprocess.Popen(command, env=env, **pipes) for command in commands]
    try:
        texts = [process.communicate(timeout=120) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *text) for process, text in zip(processes, texts, strict=True)]
