"""Dispatch and combine at a model's sizes. Each replay has new routing."""

import itertools
import time
from dataclasses import replace

import pytest
import torch
from dispatch.test_sizes import LIMIT_QUANTS, dispatches_of_many_limits
from helpers import captured, check, configured, rank, size

import commkit
from commkit import Dispatched
from commkit.cases.problem import EXAMPLES, Problem

pytestmark = pytest.mark.gpu
MOE = "moe_dispatch", "moe_combine"
TOKENS = 1, 32, 512


def workload(op, tokens):
    return EXAMPLES[op].workload(tokens, 7168, torch.bfloat16, size())


def through_mailboxes():
    cases = [workload(op, tokens) for op in MOE for tokens in TOKENS]
    cases += [replace(cases[1], quant=q) for q in (commkit.FP8PerToken(), commkit.FP8PerGroup())]
    check(cases, "ipc:one_shot")
    with configured(workspace_mb=8):
        check([workload(op, 512) for op in MOE], "ipc:one_shot", replay=False)


def shared_like(x):
    return commkit.empty(x.shape, x.dtype)


def direct_dispatch(problem):
    like, (ids, weights, _) = problem.expected(rank()), problem.params[rank()]
    out = Dispatched(*map(shared_like, (like.tensor, like.expert_ids, like.weights)))
    sizes = {"num_experts": problem.case.experts, "max_tokens": len(ids)}
    x = problem.inputs[rank()]
    return lambda: commkit.moe_dispatch(x, ids, weights, **sizes, backend="ipc:direct", out=out)


def direct_combine(problem):
    x, (ids, received, sent) = problem.inputs[rank()], problem.params[rank()]
    rows, routes = shared_like(x), Dispatched(x, ids, _received=received, _sent=sent)
    return lambda: commkit.moe_combine(rows.copy_(x), routes, backend="ipc:direct")


def on_tensors_from_empty():
    with configured():
        calls = zip(MOE, (direct_dispatch, direct_combine), strict=True)
        for (op, call_of), tokens in itertools.product(calls, TOKENS):
            problem = Problem(workload(op, tokens), size(), "cuda")
            call = call_of(problem)
            problem.check(rank(), call())
            graph, result = captured(call)
            for _ in range(2):
                problem.refresh()
                graph.replay()
                problem.check(rank(), result)


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("scenario", [through_mailboxes, on_tensors_from_empty])
def test_against_the_reference(gpu, ranks, scenario):
    gpu(ranks).run(scenario)


def without_rank_1(op):
    problem = Problem(workload(op, 32), size(), "cuda")
    problem.run(rank())  # compiles
    with configured(timeout=1.5):
        problem.run(rank())
        commkit.synchronize()
        if rank() == 1:
            return time.sleep(2)
        problem.run(rank())
        with pytest.raises(commkit.CommTimeoutError, match=op) as caught:
            commkit.synchronize()
        return caught.value.missing_ranks


@pytest.mark.parametrize("op", MOE)
def test_a_stalled_rank_is_named(gpu, op):
    assert gpu(2).run(without_rank_1, op) == [[1], None]


@pytest.mark.parametrize("quant", LIMIT_QUANTS)
def test_a_dispatch_takes_new_sizes_of_max_tokens(gpu, quant):
    gpu(2).run(dispatches_of_many_limits, quant, "cuda")
