"""The shared-memory provider: its edges, its faults, and its core under the sanitizers."""

import gc
import os
import resource
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import check, check_many_tokens, configured, full, rank, size

import commkit
from commkit.backends.shm_memory import SharedMemory
from commkit.cases.case import Case
from commkit.cases.comparisons import require_same_bits, require_same_numbers
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.call import FLOATS
from commkit.group.membership import live_groups
from commkit.kernels.kernel import csrc
from commkit.testing import RankError, Ranks, check_backend


def conform():
    assert commkit.explain("all_reduce", (8,), torch.int64).backend == "shm"
    sums = [Case("all_reduce", (n,), dtype) for n in (16385, 300_007) for dtype in FLOATS]
    norms = [Case("fused_all_reduce", shape, add_in=True) for shape in ((70, 4099), (2, 200_003))]
    check([*sums, *norms, Case("token_reduce_scatter", (90, 1031), torch.int32)], "shm")
    return check_backend("shm", exact=True)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_it_is_chosen_and_exact(cpu, ranks):
    assert cpu(ranks).run(conform)[0] == sorted(EXAMPLES)


def test_8192_tokens(cpu):
    cpu(2).run(check_many_tokens, "shm")


def every_pair_of_a_few():
    for dtype in FLOATS[:2]:
        patterns = torch.arange(2**16).to(torch.int16).view(dtype)
        for other in (patterns.flip(0), patterns.roll(1), patterns.roll(7919), patterns * 0):
            inputs = [patterns, other]
            got, wanted = (
                commkit.all_reduce(inputs[rank()], backend="shm"),
                commkit.reference.all_reduce(inputs),
            )
            assert torch.equal(got.isnan(), wanted.isnan())
            require_same_bits("sums", got[~got.isnan()], wanted[~got.isnan()])
        problem = Problem(Case("fused_all_reduce", (33, 7168), dtype), 2, "cpu")
        require_same_bits(
            "norm", *(problem.run(rank(), None, b).norm for b in ("shm", "gloo:ordered"))
        )


def test_every_16_bit_pattern_rounds_as_torch_does(cpu):
    cpu(2).run(every_pair_of_a_few)


def every_reduction():
    """Random bits: integers wrap, and floats have NaNs, infinities and denormals."""
    generator = torch.Generator().manual_seed(0)
    floats, extremes = (*FLOATS, torch.float64), ("SUM", "PRODUCT", "MIN", "MAX")
    integers = [getattr(torch, f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
    for dtype in (*floats, *integers):
        shape = size(), 40_001 * dtype.itemsize
        inputs = torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype)
        for name in (*extremes, *(["AVG"] if dtype in floats else ["BAND", "BOR", "BXOR"])):
            op = getattr(dist.ReduceOp, name)
            got = commkit.all_reduce(inputs[rank()], backend="shm", op=op)
            compare = require_same_numbers if dtype in floats else require_same_bits
            compare(f"{name} of {dtype}", got, commkit.reference.all_reduce(inputs.unbind(), op))


def every_reduction_of_bools():
    inputs = torch.rand((size(), 200_001), generator=torch.Generator().manual_seed(0)) < 0.5
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        op = getattr(dist.ReduceOp, name)
        got = commkit.all_reduce(inputs[rank()], backend="shm", op=op)
        require_same_bits(name, got, commkit.reference.all_reduce(inputs.unbind(), op))


def test_every_reduction_of_the_core_equals_the_reference(cpu):
    cpu(3).run(every_reduction)
    cpu(3).run(every_reduction_of_bools)


def many_tokens_and_long_rows():
    shapes = (60, 7168), (3, 70_000)  # several slots, and rows that fit none
    for op in ("moe_dispatch", "moe_combine"):
        check([EXAMPLES[op].workload(*shape, torch.bfloat16, size()) for shape in shapes], "shm")
    routes = [commkit.explain("moe_dispatch", shape, torch.bfloat16) for shape in shapes]
    return ["separate steps" in route.reasons["shm:default"] for route in routes]


def test_experts_run_in_the_core_where_a_row_fits(cpu):
    assert cpu(3).run(many_tokens_and_long_rows)[0] == [False, True]


def disagreeing():
    x = full(1)
    with configured(timeout=20):
        commkit.all_reduce(x)
        for mine in (x[:8], x.half(), x.int()):
            with pytest.raises(
                commkit.MismatchError, match=r"rank 0: all_reduce\(\[64\].*rank 1: "
            ):
                commkit.all_reduce(mine if rank() else x)
        with pytest.raises(commkit.MismatchError, match="rank 1: broadcast"):
            commkit.broadcast(x, 0) if rank() else commkit.all_reduce(x)
        with pytest.raises(commkit.MismatchError):
            commkit.broadcast(x, rank())
        assert commkit.all_reduce(x)[0] == 2
        with pytest.raises(commkit.MismatchError, match="another size"):
            splits = {"input_split_sizes": [1, 1], "output_split_sizes": [[1, 2], [2, 1]][rank()]}
            commkit.all_to_all_single(full(0, 3), full(0, 2), **splits)


def test_ranks_that_disagree_are_told(cpu):
    cpu(2).run(disagreeing)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def growth_in_place():
    commkit.all_reduce(full(1))
    tensors = [full(rank() + 1, 32 << 20), full(2, 16 << 20, torch.int32)]
    before = peak_megabytes()
    commkit.all_reduce(tensors[0], op=dist.ReduceOp.MAX, out=tensors[0])
    commkit.all_reduce(tensors[1], op=dist.ReduceOp.AVG, out=tensors[1])
    grown = peak_megabytes() - before
    return grown, [(x.min().item(), x.max().item()) for x in tensors]


def test_other_reductions_of_64_mb_need_a_fixed_workspace():
    with Ranks(2, device="cpu") as fresh:
        for grown, extremes in fresh.run(growth_in_place):
            assert grown < 40 and extremes == [(2, 2)] * 2


def mappings_left_by_barriers():
    def count():
        return Path("/proc/self/maps").read_text().count("memfd:commkit")

    commkit.shutdown()
    gc.collect()
    before = count()
    gc.disable()  # the memory must go with the group, and not with a later collection
    try:
        with configured():
            for _ in range(3):
                commkit.barrier()
            during = count()
        return during - before, count() - before
    finally:
        gc.enable()


def test_barriers_meet_in_shared_memory_and_leave_none(cpu):
    assert cpu(2).run(mappings_left_by_barriers) == [(1, 0)] * 2


def without_rank_1(folder):
    """Only the loss itself can end the wait before the test's limit."""
    with configured(timeout=3000):
        commkit.all_reduce(full(1))
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(commkit.CommTimeoutError, match="lost a peer") as caught:
            commkit.all_reduce(full(1))
    (folder / str(rank())).write_text(str(caught.value.missing_ranks))


def test_a_dead_peer_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("commkit.testing.ranks._GRACE_SECONDS", 30)
    with (
        Ranks(3, device="cpu") as ranks,
        pytest.raises(RankError, match=r"^rank 1: the process ended$"),
    ):
        ranks.run(without_rank_1, tmp_path)
    assert [(tmp_path / name).read_text() for name in "02"] == ["[1]"] * 2


def interrupted():
    with configured(timeout=3000):
        commkit.all_reduce(x := full(1))
        if rank() == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                commkit.all_reduce(x)
        dist.barrier()
        with pytest.raises(commkit.CommError, match=["interrupted", "given up"][rank()]):
            for _ in range(2):  # rank 0 has published its part of the first
                commkit.all_reduce(x)
        dist.barrier()
    return commkit.all_reduce(x)[0].item()


def test_a_wait_hears_ctrl_c(cpu):
    assert cpu(2).run(interrupted) == [2, 2]


def links():
    """Rank 2 takes no part, not even in the set-up."""
    with configured(timeout=1):
        if rank() == 0:
            for value in range(5):
                commkit.send(full(value, 100_000), 1)
            with pytest.raises(commkit.CommTimeoutError) as caught:
                commkit.recv(full(0), 1)
            return caught.value.missing_ranks
        if rank() == 1:
            received = [commkit.recv(full(9, 100_000), 0)[-1].item() for _ in range(5)]
            time.sleep(0.1)
            return received


def test_send_and_recv_keep_their_order_and_name_the_absent(cpu):
    assert cpu(3).run(links) == [[1], [0, 1, 2, 3, 4], None]


def on_two_hosts():
    with configured(host_id=rank() // 2):
        assert commkit.all_reduce(full(1), backend="hierarchical")[0] == size()
        inside = live_groups()[0].subgroup([rank() // 2 * 2, rank() // 2 * 2 + 1])
        return inside.find(SharedMemory) is not None


def test_hierarchical_sums_use_it_inside_each_host(cpu):
    assert all(cpu(4).run(on_two_hosts))


def without_the_core():
    with configured(), mock.patch("commkit.backends.shm.why_no_core", lambda: "it is not built"):
        route = commkit.explain("all_reduce", (8,), torch.float32)
        return commkit.all_reduce(full(1))[0].item(), route.backend, route.reasons["shm:default"]


def test_gloo_serves_where_the_core_is_not_built(cpu):
    assert cpu(2).run(without_the_core)[0] == (2, "gloo", "cannot: it is not built")


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_core_under_the_sanitizers(sanitizers, tmp_path):
    source, program = Path(__file__).with_name("shm_stress.cpp"), tmp_path / "stress"
    flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-fno-sanitize-recover=all", "-pthread"]
    subprocess.run(
        ["g++", *flags, f"-fsanitize={sanitizers}", f"-I{csrc()}", source, "-o", program],
        check=True,
    )
    # The sanitizers' shadow memory needs addresses that are not randomised widely.
    done = subprocess.run(["setarch", "-R", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
