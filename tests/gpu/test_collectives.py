import os
import warnings

import pytest
import torch
from helpers import (
    captured,
    check,
    check_many_tokens,
    check_the_two_halves,
    configured,
    full,
    rank,
    size,
)

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli.tune import TUNABLE
from commkit.core import cuda
from commkit.core.call import FLOATS
from commkit.testing import Ranks, check_backend

pytestmark = pytest.mark.gpu
SIZES = [2, 3, 4, 8]


def conform(backend, exact=True, replay=True):
    with warnings.catch_warnings(record=True) as caught:
        served = check_backend(backend, exact=exact, replay=replay)
    assert not caught, [str(warning) for warning in caught]
    return served


@pytest.mark.parametrize("ranks", SIZES)
@pytest.mark.parametrize("backend", [None, "ipc:two_shot", "ipc:staged", "triton_rsag"])
def test_conformance(gpu, ranks, backend):
    assert gpu(ranks).run(conform, backend)[0] == sorted(EXAMPLES)


def conform_with_early_signals():
    with configured(pdl="early"):
        return conform(None)


def test_conformance_with_early_signals(gpu):
    assert gpu(4).run(conform_with_early_signals)[0] == sorted(EXAMPLES)


@pytest.mark.parametrize("ranks", SIZES)
def test_gloo_with_cuda_tensors(gpu, ranks):
    assert gpu(ranks).run(conform, "gloo:ordered", True, False)[0] == sorted(EXAMPLES)


def as_separate_hosts():
    """Lets any NCCL run with ranks that share a GPU, over sockets."""
    if torch.cuda.device_count() < size():
        os.environ["NCCL_HOSTID"] = f"host-{rank()}"


@pytest.mark.parametrize("ranks", SIZES)
def test_nccl(ranks):
    with Ranks(ranks, env={"COMMKIT_TIMEOUT": "60", "NCCL_MAX_CTAS": "2"}) as pool:
        pool.run(as_separate_hosts)
        assert pool.run(conform, "nccl:native", False, False)[0] == sorted(EXAMPLES)
        assert pool.run(conform, "nccl:ordered", True, ranks == 2)[0] == sorted(EXAMPLES)
        pool.run(many_tokens, "nccl:ordered")


def on_two_hosts():
    as_separate_hosts()
    with configured(host_id=rank() * 2 // size()):
        assert "ipc" not in commkit.available_backends()
        check([Case("all_reduce", (n,)) for n in (1, 4099, 512 * 7168)], "hierarchical", False)
        for op in ("token_all_gather", "token_reduce_scatter"):
            check(EXAMPLES[op].cases(size()), "hierarchical", False)
        check([Case("fused_all_reduce", (5, 7168), quant=commkit.FP8PerToken())], exact=False)
        return commkit.memory_usage()


@pytest.mark.parametrize("ranks", [4, 8])
def test_hierarchical_collectives(ranks):
    with Ranks(ranks, env={"COMMKIT_TIMEOUT": "60", "NCCL_MAX_CTAS": "2"}) as pool:
        assert all(0 < used <= 128 << 20 for used in pool.run(on_two_hosts))


def interleaved():
    commkit.shutdown()  # other tests' groups would count
    shapes = [(1,), (4096, 8192), (7,), (1, 7168), (300, 1031), (8, 7168), (128, 7168), (513,)]
    for turn, shape in enumerate(shapes):
        for backend in ("ipc:one_shot", "ipc:two_shot", "ipc:staged", "triton_rsag"):
            check([Case("all_reduce", shape, FLOATS[turn % 3])], backend)
    return commkit.memory_usage()


@pytest.mark.parametrize("ranks", SIZES)
def test_sizes_and_algorithms_interleaved(gpu, ranks):
    assert max(gpu(ranks).run(interleaved)) <= 128 << 20


def many_tokens(backend):
    check_many_tokens(backend)
    check_the_two_halves(backend)
    if backend == "ipc":
        check([Case("all_to_all_single", (size() * 1024, 7168))], "ipc:staged")


@pytest.mark.parametrize("ranks", SIZES)
@pytest.mark.parametrize("backend", ["ipc", "triton_rsag", "gloo:ordered"])
def test_many_tokens_and_the_two_halves(gpu, ranks, backend):
    gpu(ranks).run(many_tokens, backend)


def new_token_counts_in_a_capture():
    first, later = (torch.ones(rows, 512, device="cuda") for rows in (2, 777))
    commkit.token_reduce_scatter(first, None, (1, 1), "triton_rsag")
    graph, out = captured(
        lambda: commkit.token_reduce_scatter(later, None, (16, 761), "triton_rsag")
    )
    graph.replay()
    return out.shape[0], out.unique().tolist()


def test_a_new_token_count_compiles_no_triton(gpu):
    assert gpu(2).run(new_token_counts_in_a_capture) == [(16, [2.0]), (761, [2.0])]


def direct():
    with configured(timeout=20):
        for count in (1, 4099, 2048 * 7168):
            problem = Problem(Case("all_reduce", (count,)), size(), "cuda")
            x, out = (commkit.empty((count,), torch.bfloat16) for _ in range(2))
            for target in (out, x):
                problem.refresh()
                commkit.all_reduce(
                    x.copy_(problem.inputs[rank()]), backend="ipc:direct", out=target
                )
                problem.check(rank(), target)
        graph, _ = captured(lambda: commkit.all_reduce(x, backend="ipc:direct", out=out))
        x.copy_(problem.inputs[rank()])
        graph.replay()
        problem.check(rank(), out)

        with pytest.raises(commkit.UnsupportedError, match=r"commkit\.empty"):
            commkit.all_reduce(full(1), backend="ipc:direct")
        commkit.all_reduce(x[8 * rank() :][:64], backend="ipc:direct", out=out[:64])
        with pytest.raises(commkit.MismatchError, match="different tensors"):
            commkit.synchronize()
        assert out[:64].isnan().all()


@pytest.mark.parametrize("ranks", SIZES)
def test_tensors_from_empty(gpu, ranks):
    gpu(ranks).run(direct)


def direct_token_ops():
    for counts in ((3, 0, 1, 40) * 2, (256,) * 8):
        counts = counts[: size()]
        problem = Problem(Case("all_reduce", (sum(counts), 7168)), size(), "cuda")
        x, out = (commkit.empty(problem.case.shape, torch.bfloat16) for _ in range(2))
        own = out.split(counts)[rank()]

        def halves(backend="ipc:direct", x=x, out=out, own=own, counts=counts):
            commkit.token_reduce_scatter(x, None, counts, backend, out=own)
            commkit.token_all_gather(own, None, counts, backend, out=out)

        for backend in ("ipc:direct", "ipc:one_shot", "triton_rsag"):
            problem.refresh()
            x.copy_(problem.inputs[rank()])
            halves(backend)
            problem.check(rank(), out)
        graph, _ = captured(halves)
        problem.refresh()
        x.copy_(problem.inputs[rank()])
        graph.replay()
        problem.check(rank(), out)
        commkit.token_all_gather(own.clone(), None, counts, "ipc:direct", out=x)
        problem.check(rank(), x)
    commkit.shutdown()


@pytest.mark.parametrize("ranks", SIZES)
def test_token_ops_on_tensors_from_empty(gpu, ranks):
    gpu(ranks).run(direct_token_ops)


def mnnvl_or_its_reason():
    try:
        commkit.all_reduce(full(1), backend="mnnvl")
    except commkit.UnsupportedError as error:
        return str(error)


def test_mnnvl_declines_with_the_true_reason(gpu):
    cuda.call("cuInit", 0)
    if cuda.attribute("MULTICAST_SUPPORTED", torch.device("cuda", 0)):
        pytest.skip("this GPU has multicast")
    assert "no multicast support" in gpu(2).run(mnnvl_or_its_reason)[0]


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_mnnvl_on_multicast_hardware(gpu, ranks, algorithm):
    if reason := gpu(ranks).run(mnnvl_or_its_reason)[0]:
        pytest.skip(reason)
    served = gpu(ranks).run(conform, f"mnnvl:{algorithm}", algorithm == "one_shot")
    assert served[0] == sorted(EXAMPLES)


def nvshmem_rounds():
    for algorithm in ("one_shot", "two_shot", "native"):
        exact, backend = algorithm != "native", f"nvshmem:{algorithm}"
        check([Case("all_reduce", (tokens, 8192)) for tokens in (2, 64, 4096, 3)], backend, exact)
        if algorithm != "one_shot":
            assert conform(backend, exact) == sorted(TUNABLE)  # a pair is not the world
            names = [name for name in TUNABLE if not EXAMPLES[name].traits.needs_rows]
            plain = [Case(name, (1000, 8192)) for name in names]
            check(plain, backend, exact, replay=False)
    with pytest.raises(commkit.UnsupportedError, match="world only"):
        commkit.all_reduce(full(1), (rank(),), "nvshmem")
    commkit.shutdown()


@pytest.mark.parametrize("ranks", [2, 8])
def test_nvshmem(ranks):
    pytest.importorskip("nvshmem")
    with Ranks(ranks, env={"COMMKIT_TIMEOUT": "60"}) as pool:
        pool.run(nvshmem_rounds)


def join_a_running_nvshmem():
    import nvshmem.core
    from cuda.core import Device

    (gpu := Device(torch.cuda.current_device())).set_current()
    ids = [nvshmem.core.get_unique_id(empty=rank() > 0)]
    torch.distributed.broadcast_object_list(ids)
    nvshmem.core.init(gpu, ids[0], rank(), size(), initializer_method="uid")
    check([Case("all_reduce", (4099,))], "nvshmem:native", exact=False)
    commkit.shutdown()
    assert nvshmem.core.n_pes() == size()
    nvshmem.core.finalize()


def test_nvshmem_that_is_already_running():
    pytest.importorskip("nvshmem")
    with Ranks(2) as pool:
        pool.run(join_a_running_nvshmem, timeout=60)
