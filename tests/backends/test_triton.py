"""The Triton kernels without a GPU: compiled, and run in the interpreter, one process a rank."""

import inspect

import pytest
import torch
from helpers import rank, size

from commkit.cases.case import Case
from commkit.cases.problem import Problem
from commkit.kernels.tilings import Hardware
from commkit.memory.layout import lay_out
from commkit.memory.reports import MISMATCH, REORDERED, TIMEOUT
from commkit.testing import Ranks

WINDOW_BYTES = 8 << 20


def planned(case, ranks, own=0, multicast=False, pdl=False):
    from commkit.backends.triton.kernel import plan

    problem = Problem(case, ranks, "cpu")
    call, shape = problem.call_on(own), problem.expected(own).shape
    return (
        problem,
        shape,
        plan(call, Hardware(2, 90, True), lay_out(WINDOW_BYTES, ranks), multicast, pdl),
    )


def compile_ptx(case, capability, multicast):
    import triton
    from triton.backends.compiler import GPUTarget

    from commkit.backends.triton.kernel import rsag_kernel

    arguments = planned(case, 3, multicast=multicast, pdl=True)[2].arguments
    constants = {name: value for name, value in arguments.items() if name.isupper()}
    names = list(inspect.signature(rsag_kernel.fn).parameters)
    signature = {
        p.name: "constexpr" if p.name in constants else p.annotation_type or "*i32"
        for p in rsag_kernel.params
    }
    signature["distances"] = "*i64"
    aligned = {(names.index(n),): [["tt.divisibility", 16]] for n in ("source", "target", "window")}
    source = triton.compiler.ASTSource(rsag_kernel, signature, constants, aligned)
    return triton.compile(
        source, GPUTarget("cuda", capability, 32), {"enable_fp_fusion": False}
    ).asm["ptx"]


@pytest.mark.parametrize("capability", [90, 100])
def test_compiles(capability):
    scatter = compile_ptx(Case("reduce_scatter", (3, 64)), capability, False)
    assert "ld.volatile.global.v4" in scatter
    assert "multimem" not in scatter
    assert "multimem.st" in compile_ptx(Case("all_gather", (3, 64)), capability, True)


def interpret(path, case, absent=None, launch_ids=None, odd=None):
    from commkit.backends.triton.kernel import rsag_kernel

    words = WINDOW_BYTES // 4
    windows = torch.from_file(path, True, size() * words, dtype=torch.int32).view(size(), words)
    problem, shape, launch = planned(case, size(), rank())
    x, out = problem.inputs[rank()], torch.zeros(shape, dtype=case.dtype)
    if rank() == absent:
        return None
    report = torch.zeros(7, dtype=torch.int32)
    # The interpreter copies a tensor's storage back when it ends, so it gets only an alias.
    own = torch.frombuffer(windows[rank()].numpy()[:4], dtype=torch.int32)
    rsag_kernel[(launch.blocks,)](
        *(t.view(-1).view(torch.int32) if t.numel() else own for t in (x, out)),
        window=own,
        distances=(torch.arange(8) % size() - rank()) * WINDOW_BYTES // 16,
        report=report,
        multicast=0,
        rank=rank(),
        launch_id=launch_ids[rank()] if launch_ids else 1,
        op=0,
        call=2 * (rank() == odd),
        timeout_ticks=2**30 if absent is None else 100,
        **launch.arguments,
    )
    if absent is None and odd is None:
        problem.check(rank(), out)
    return report[0].item() & 0xFF, report[3].item(), out.isnan().all().item()


def fresh_windows(ranks, folder):
    windows = torch.full((ranks, WINDOW_BYTES), 0xFF, dtype=torch.uint8)
    windows[:, : lay_out(WINDOW_BYTES, ranks).mailboxes] = 0
    windows.numpy().tofile(path := str(folder / "windows"))
    return path


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_in_the_interpreter(ranks, tmp_path):
    path = fresh_windows(ranks, tmp_path)
    counts = ((9, 0, 0, 1) * 2)[:ranks]
    cases = [
        Case("all_gather", (5, 24)),
        Case("token_all_gather", (sum(counts), 1032), counts=counts),
    ]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        cases.append(Case("token_reduce_scatter", (sum(counts), 1032), dtype, counts))
    with Ranks(ranks, device="cpu", env={"TRITON_INTERPRET": "1"}) as pool:
        for case in cases:
            assert not any(fault for fault, _, _ in pool.run(interpret, path, case, timeout=120))
        outcomes = pool.run(interpret, path, Case("reduce_scatter", (ranks, 64)), 1)
        assert set(outcomes) == {None, (TIMEOUT, 0b10, True)}


def test_another_call_is_an_error_and_gives_no_result(tmp_path):
    path, case = fresh_windows(3, tmp_path), Case("reduce_scatter", (3, 64))
    with Ranks(3, device="cpu", env={"TRITON_INTERPRET": "1"}) as pool:
        outcomes = pool.run(interpret, path, case, None, None, 2)
    assert [(fault, is_poisoned) for fault, _, is_poisoned in outcomes] == [(MISMATCH, True)] * 3


def test_only_replays_in_different_orders_are_an_error(tmp_path):
    path, case = fresh_windows(2, tmp_path), Case("all_gather", (5, 24))
    with Ranks(2, device="cpu", env={"TRITON_INTERPRET": "1"}) as pool:

        def faults(*launch_ids):
            return {fault for fault, _, _ in pool.run(interpret, path, case, None, launch_ids)}

        for launch_ids in [(1, 3), (3, 5), (2, 1), (1, 2), (4, 4), (1, 5), (3, 1)]:
            assert faults(*launch_ids) == {0}
        assert faults(5, 3) == {REORDERED}
