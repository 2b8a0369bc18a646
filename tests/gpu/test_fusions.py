import itertools
from dataclasses import replace

import pytest
import torch
from dispatch.test_sizes import (
    DECODE_OPS,
    FORMS,
    FUSIONS,
    decode_ops_of_many_sizes,
    fusions_of_many_sizes,
)
from helpers import check, configured, rank, size

import commkit
from commkit import NVFP4, FP8PerGroup, FP8PerToken, FP8Static, MoeFinalize, MoeReduce, ScaleLayout
from commkit.cases.case import Case
from commkit.cases.comparisons import require_close_norm, require_same_bits
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.call import FLOATS

pytestmark = pytest.mark.gpu
NORM = "fused_all_reduce"
ALGORITHMS = ("ipc:one_shot", "ipc:two_shot")


def norms():
    shapes = itertools.product((1, 4, 15, 127), (2048, 4096, 5120, 7168, 8192, 8, 1032, 1031))
    cases = [Case(NORM, shape) for shape in (*shapes, (27, 7168), (11, 7168), (24, 7168))]
    for backend in ALGORITHMS:
        check(cases, backend)


@pytest.mark.parametrize("ranks", range(2, 9))
def test_norm(gpu, ranks):
    gpu(ranks).run(norms)


def test_every_form_of_a_fusion_takes_new_sizes(gpu):
    for (name, details), form in itertools.product(FUSIONS, FORMS):
        gpu(2).run(fusions_of_many_sizes, name, details, form, "cuda")


@pytest.mark.parametrize("name", DECODE_OPS)
def test_a_decode_op_takes_new_sizes(gpu, name):
    gpu(2).run(decode_ops_of_many_sizes, name, "cuda")


def moe(dtype):
    layouts, signs = itertools.cycle(ScaleLayout), itertools.cycle((300.0, -300.0))
    for tokens, experts in itertools.product((1, 64, 128, 256, 2048), (8, 12, 16)):
        for source in (MoeReduce, MoeFinalize):
            quant = NVFP4(next(signs), next(layouts))
            fusion = {"quant": quant, "moe": source, "options": {"keep_reduced": True}}
            check([Case(NORM, (tokens, 7168), dtype, experts=experts, **fusion)])
        next(signs)
        torch.cuda.empty_cache()


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_moe(gpu, ranks, dtype):
    gpu(ranks).run(moe, dtype)


def qk_norms():
    widths = (6144 // size(), 1024 // size())
    for tokens, dtype in itertools.product((1, 7, 300, 8192), FLOATS):
        check([Case("fused_parallel_qknorm", (tokens, 8192 // size()), dtype, widths=widths)])


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_qk_norm(gpu, ranks):
    gpu(ranks).run(qk_norms)


def full_size_fusions():
    shape, sharded = (2048, 7168), {"residual_reduce_scattered": True, "keep_reduced": True}
    scale = torch.tensor([0.01], device="cuda")
    return [
        *(Case(NORM, shape, quant=q) for q in (FP8Static(scale), FP8PerToken(), FP8PerGroup())),
        Case(NORM, shape, quant=FP8PerGroup(128, True, True), add_in=True, options=sharded),
        Case(NORM, (3, 7168), quant=FP8PerToken(), moe=MoeFinalize),
        Case("fused_reduce_scatter", shape, quant=NVFP4(scale), moe=MoeReduce),
        Case("fused_all_gather", shape, widths=(1536, 512), quant=FP8PerToken()),
        Case(NORM, (32, 7168), sandwich=True, bias=True, weights=torch.float32),
        *(
            EXAMPLES[op].workload(32, 7168, torch.bfloat16, size())
            for op in ("moe_dispatch", "moe_combine", "token_all_gather_tuple")
        ),
        EXAMPLES["merge_attention"].workload(32, 7168, torch.bfloat16, size()),
        EXAMPLES["sharded_argmax"].workload(32, 128_256, torch.bfloat16, size()),
    ]


def one_launch_each(pdl):
    with configured(pdl=pdl, timeout=30):
        for case in full_size_fusions():
            check([case], "ipc")
            problem = Problem(case, size(), "cuda")
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            with torch.cuda.graph(graph):
                problem.run(rank(), None, "ipc")
            assert graph_nodes(graph) == 1, case


def graph_nodes(graph):
    from cuda.bindings import driver

    return driver.cuGraphGetNodes(graph.raw_cuda_graph())[2]


@pytest.mark.parametrize(("ranks", "pdl"), [(2, "on"), (3, "off"), (8, "on")])
def test_each_fusion_is_one_launch(gpu, ranks, pdl):
    gpu(ranks).run(one_launch_each, pdl)


def same_bits_everywhere(dtype):
    problem = Problem(Case(NORM, (2048, 7168), dtype), size(), "cuda")
    x, params = problem.inputs[rank()], problem.params[rank()]
    wanted = problem.run(rank()).norm
    for backend, rows in itertools.product(
        (*ALGORITHMS, "ipc:staged", "triton_rsag"), (slice(5, 6), slice(0, 40), slice(None))
    ):
        part = replace(params, residual=params.residual[rows])
        norm = commkit.fused_all_reduce(x[rows], rank(), None, backend, part).norm
        require_same_bits(f"{backend}, {rows}", norm, wanted[rows])
    require_same_bits("ranks", commkit.all_gather(wanted[:8], dim=0), wanted[:8].repeat(size(), 1))


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(2, torch.float32), (4, torch.float16), (8, torch.bfloat16)]
)
def test_a_token_has_the_same_bits_alone_and_in_a_batch(gpu, ranks, dtype):
    gpu(ranks).run(same_bits_everywhere, dtype)


def require_only_ties_to_differ(out, quant):
    """Fast-math division is off by up to two units of fp32, which moves no code but a tie's."""
    quotient = out.norm.float() / (quant.scale if out.scale is None else out.scale)
    nudged = (quotient * (1 + nudge) for nudge in (-(2**-21), 2**-21))
    below, above = (commkit.reference.quantise(x, FP8Static(1.0))[0].float() for x in nudged)
    assert ((out.quant.float() == below) | (out.quant.float() == above)).all(), quant


def against_flashinfer():
    """Its sums round as ours do. Just under 1% of these quotients are ties, which it may flip."""
    check([Case("all_reduce", (tokens, 7168)) for tokens in (1, 40)], "flashinfer", exact=False)
    cases = [
        Case(NORM, (40, 7168), quant=quant) for quant in (None, FP8Static(0.05), FP8PerToken())
    ]
    cases += [Case(NORM, (5, 7168), moe=source, experts=8) for source in (MoeReduce, MoeFinalize)]
    for case in cases:
        problem = Problem(case, size(), "cuda", any_order=True)
        ours, theirs = (problem.run(rank(), None, backend) for backend in ("ipc", "flashinfer"))
        require_same_bits(f"residual of {case}", theirs.residual, ours.residual)
        require_close_norm(f"norm of {case}", theirs.norm, ours.norm)
        if case.quant:
            apart = theirs.quant.view(torch.uint8).int() - ours.quant.view(torch.uint8).int()
            assert apart.abs().max() <= 1 and apart.bool().float().mean() < 0.01, case
            torch.testing.assert_close(theirs.scale, ours.scale, rtol=1e-6, atol=0)
            require_only_ties_to_differ(theirs, case.quant)
    check([Case(NORM, (5, 7168), quant=NVFP4(100.0))], "flashinfer", exact=False)
    commkit.shutdown()


@pytest.mark.parametrize("ranks", [2, 4])
def test_flashinfer_agrees(gpu, ranks):
    import importlib.util

    if not importlib.util.find_spec("flashinfer"):
        pytest.skip("needs flashinfer-python")
    gpu(ranks).run(against_flashinfer)
