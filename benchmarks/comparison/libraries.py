"""Each library's ways to run each op. All of this runs inside the ranks."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import host_link
import torch
import torch.distributed as dist
from torch import Tensor

import commkit
from commkit import MoeReduce
from commkit.cases.decoding import q_and_k
from commkit.cases.problem import Problem
from commkit.cli.world import world_group
from commkit.core import cuda
from commkit.core.call import Place
from commkit.core.op import DryRun
from commkit.kernels.launcher import launcher_of
from comparison import experts
from comparison.variants import Cell, Variant

MAX_MESSAGE_BYTES = 2048 * 8192 * 2
Run = Callable[[], Any]  # returns the sum, the norm, or the qkv tensor


@functools.cache
def _early_group() -> Any:
    """A group reads its settings at its first call, and keeps them."""
    group = dist.new_group()
    with mock.patch.dict(os.environ, COMMKIT_PDL="early"):
        commkit.all_reduce(torch.ones(1, device="cuda"), group)
    return group


def _commkit_early(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    group = _early_group()
    return lambda: problem.run(rank, group)


def _commkit(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    backend = None if variant.algorithm == "auto" else variant.algorithm
    return lambda: problem.run(rank, None, backend)


@functools.cache
def _direct_buffers() -> list[Tensor]:
    return [commkit.empty((MAX_MESSAGE_BYTES,), torch.uint8) for _ in range(2)]


def _like(x: Tensor, buffer: Tensor) -> Tensor:
    return buffer[: x.nbytes].view(x.dtype).view(x.shape)


def _commkit_direct(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    first, second = _direct_buffers()
    x = _like(problem.inputs[rank], first).copy_(problem.inputs[rank])
    out = _like(problem.expected(rank), second)
    if cell.op == "all_reduce":
        return lambda: commkit.all_reduce(x, out=out)
    if cell.op == "token_all_gather":  # in place, as NCCL's in a window
        x = out.split(list(problem.counts))[rank].copy_(x)
    return lambda: getattr(commkit, cell.op)(x, None, problem.counts, out=out)


def _gather_and_torch(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    x = problem.inputs[rank]
    if cell.op == "sharded_argmax":
        return lambda: commkit.all_gather(x).argmax(1)
    if cell.op == "sharded_topk":

        def topk() -> tuple[Tensor, ...]:
            logits = commkit.all_gather(x)
            return *logits.topk(50), logits.float().logsumexp(1)

        return topk

    def merge() -> Tensor:
        outputs, lse = (commkit.all_gather(t[None], dim=0) for t in (x, problem.params[rank]))
        return (lse.softmax(0)[..., None] * outputs).sum(0).to(x.dtype)

    return merge


@functools.cache
def flashinfer_workspace(dtype: torch.dtype) -> Any:
    from flashinfer import comm

    size, rank, world = dist.get_world_size(), dist.get_rank(), dist.group.WORLD
    return comm.create_allreduce_fusion_workspace(
        "trtllm", size, rank, 2048, 8192, dtype, group=world
    )


def _flashinfer(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    from flashinfer import comm

    x, patterns = problem.inputs[rank], comm.AllReduceFusionPattern
    pattern, options = patterns.kAllReduce, dict[str, Any](output=torch.empty_like(x))
    if problem.params:
        params, pattern = problem.params[rank], patterns.kARResidualRMSNorm
        options = {name: torch.empty_like(x) for name in ("residual_out", "norm_out")}
        options |= {"residual_in": params.residual, "rms_gamma": params.norm_weight}
        if isinstance(params.moe, MoeReduce):
            pattern = patterns.kMoEReductionARResidualRMSNorm
            options |= {
                "moe_reduction_device_num_experts": len(params.moe.scales),
                "moe_reduction_scale_input": params.moe.scales,
                "moe_reduction_active_experts_token_input": params.moe.expert_outputs,
                "moe_reduction_token_input": x,
            }
    options |= {"use_oneshot": variant.algorithm == "one_shot", "launch_with_pdl": variant.pdl}
    workspace = flashinfer_workspace(cell.dtype)
    return lambda: comm.allreduce_fusion(x, workspace, pattern, fp32_acc=True, **options)


_symmetric_memory: list[Any] = []  # SGLang keeps only pointers


def _symmetric(*shape: int) -> list[Tensor]:
    import torch.distributed._symmetric_memory as symm

    own = symm.empty(shape, dtype=torch.uint8, device="cuda").zero_()
    handle = symm.rendezvous(own, dist.group.WORLD)
    torch.cuda.synchronize()
    dist.barrier()
    _symmetric_memory.append((own, handle))
    return [handle.get_buffer(rank, shape, torch.uint8) for rank in range(dist.get_world_size())]


@functools.cache
def sglang_module(getter: str, pdl: bool, *args: object) -> Any:
    from sglang.kernels.ops.communication import all_reduce as theirs

    theirs.is_arch_support_pdl = lambda: pdl
    return getattr(theirs, getter).__wrapped__(*args)


@functools.cache
def _sglang_merge_module(pdl: bool, ranks: int) -> Any:
    from sglang.kernels.ops.attention import dcp_push_combine as theirs

    theirs.is_arch_support_pdl = lambda: pdl
    return theirs._jit_module.__wrapped__(ranks)


@functools.cache
def _sglang_communicator(blocks: int, slot_bytes: int) -> tuple[Any, Tensor]:
    from sglang.kernels.ops.communication import all_reduce as theirs

    size, rank = dist.get_world_size(), dist.get_rank()
    counter, partials = (torch.zeros(n, dtype=torch.int64, device="cuda") for n in (1, 2048 * 32))
    slots, staging, flags = (
        _symmetric(2 * size, slot_bytes),
        _symmetric(slot_bytes),
        _symmetric(blocks, 128),
    )
    _symmetric_memory.append((counter, slots, staging, flags))
    push = theirs.PushPlane(rank, size, workspaces=slots, counter=counter, default_blocks=blocks)
    pull = theirs.PullPlane(rank, size, workspaces=staging, semaphores=flags)
    return theirs.Communicator(push, pull), partials


def _sglang(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    x, key = problem.inputs[rank], (variant.pdl, cell.dtype, cell.ranks)
    blocks = int(torch.cuda.get_device_properties().multi_processor_count * variant.grid)
    if cell.op == "qk_norm":
        widths = (width * cell.ranks for width in problem.case.widths)
        module = sglang_module("get_fused_parallel_qknorm_module", *key, *widths)
        comm, _ = _sglang_communicator(blocks * module.get_max_occupancy(), 1 << 20)
        operands = (*q_and_k(problem, x), *problem.params[rank])
        return lambda: (module.fused_parallel_qknorm(comm, *operands, 1e-6), x)[1]
    comm, partials = _sglang_communicator(blocks, MAX_MESSAGE_BYTES)
    if cell.op == "merge_attention_scattered":  # it returns no lse
        module = _sglang_merge_module(variant.pdl, cell.ranks)
        out = torch.empty_like(problem.expected(rank)[0])
        return lambda: (module.run(comm, x, problem.params[rank], out.flatten(1), True), out)[1]
    if cell.op == "all_reduce":
        module = sglang_module("get_all_reduce_module", *key)
        return lambda: torch.from_dlpack(module.all_reduce(comm, x, variant.algorithm, None, False))
    module, params = sglang_module("get_all_reduce_rmsnorm_module", *key), problem.params[rank]
    norm, residual = torch.empty_like(x), torch.empty_like(x)
    operands = (x, params.residual, params.norm_weight, norm, residual, partials)
    return lambda: (module.all_reduce_rmsnorm(comm, *operands, 1e-6, variant.algorithm), norm)[1]


@functools.cache
def _sglang_push_modules(pdl: bool) -> Callable[..., Any]:
    from sglang.kernels.ops.communication.fused_all_reduce import push

    return functools.cache(getattr(push._module, "__wrapped__", push._module))


def _sglang_push(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    from sglang.kernels.ops.communication.fused_all_reduce import push

    x, p = problem.inputs[rank], problem.params[rank]
    comm, _ = _sglang_communicator(
        torch.cuda.get_device_properties().multi_processor_count, MAX_MESSAGE_BYTES
    )
    shots, _, cluster = variant.algorithm.split()
    shape = dict[str, Any](cluster_size=int(cluster))
    both = shape | {"two_shot": shots == "2shot", "residual_out": torch.empty_like(x)}
    norm = p.residual, p.norm_weight, p.eps
    # It keeps one module whatever the dependent launch, so each setting gets a cache of its own.
    patches = {
        "_module": _sglang_push_modules(variant.pdl),
        "is_arch_support_pdl": lambda: variant.pdl,
    }

    @mock.patch.multiple(push, **patches)
    def run() -> Tensor:
        if cell.op == "sandwich_norm":
            weights = p.inner_norm_weight, p.norm_weight
            return push.all_reduce_sandwich_norm(
                comm, x, p.residual, *weights, p.eps, (1, 1), **shape
            )[1]
        if not p.moe:
            return push.all_reduce_residual_norm(comm, x, *norm, **both)[0]
        rows = p.moe.expert_rows, p.moe.indices.view(-1), p.moe.weights
        return push.moe_finalize_all_reduce_residual_norm(comm, *rows, x, *norm, **both)[0]

    return run


@functools.cache
def _torch_buffer() -> Tensor:
    _symmetric(MAX_MESSAGE_BYTES)
    return _symmetric_memory[-1][0]


def _torch(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    x, ops, name = problem.inputs[rank], torch.ops.symm_mem, dist.group.WORLD.group_name
    buffer, out = _like(x, _torch_buffer()), torch.empty_like(x)
    if variant.algorithm == "one_shot":
        return lambda: ops.one_shot_all_reduce_copy_out(buffer, x, "sum", name, out)
    return lambda: ops.two_shot_all_reduce_out(buffer.copy_(x), "sum", name, out)


@functools.cache
def nccl_group(blocks: int = 0) -> Any:
    """With so many blocks, or as many as NCCL chooses."""
    host_link.keep_nccl_off_the_gpus_memory()
    options = dist.ProcessGroupNCCL.Options()
    if blocks:
        options.config.min_ctas = options.config.max_ctas = blocks
    return dist.new_group(backend="nccl", pg_options=options)


def _nccl(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    x, group = problem.inputs[rank], nccl_group(variant.blocks)
    if cell.op == "all_reduce_rmsnorm":  # the norm is one kernel: commkit's, without an exchange
        p, alone = problem.params[rank], DryRun(Place(0, 1))
        norm = functools.partial(commkit.all_reduce_rms_norm, x, p.norm_weight, p.residual, alone)
        norm()  # only describes the call
        alone.runner = launcher_of(world_group()).local(alone.call)
        return lambda: (dist.all_reduce(x, group=group), norm().norm)[1]
    out = torch.empty_like(problem.expected(rank))
    if cell.op == "all_reduce":  # in place, which spares it the copy that the contract would need
        return lambda: (dist.all_reduce(x, group=group), x)[1]
    if cell.op == "all_gather":
        stacked = x.new_empty((cell.ranks * len(x), x.shape[1]))

        def gather_columns() -> Tensor:
            dist.all_gather_into_tensor(stacked, x, group)
            out.view(len(x), cell.ranks, -1).copy_(
                stacked.view(cell.ranks, len(x), -1).transpose(0, 1)
            )
            return out

        return gather_columns
    if cell.op == "broadcast":
        return lambda: (dist.broadcast(x, problem.call.shared.root, group), x)[1]
    if cell.op == "send":  # from each even rank to the next
        move = dist.recv if rank % 2 else dist.send
        return lambda: (move(x, rank ^ 1, group), x)[1]
    if cell.op == "uneven_all_to_all":
        splits = [sent[rank] for sent in problem.params], list(problem.params[rank])
        return lambda: (dist.all_to_all_single(out, x, *splits, group=group), out)[1]
    function = {
        "token_all_gather": dist.all_gather_into_tensor,
        "token_reduce_scatter": dist.reduce_scatter_tensor,
        "all_to_all_single": dist.all_to_all_single,
    }[cell.op]
    return lambda: (function(out, x, group=group), out)[1]


@functools.cache
def _nccl_window() -> Tensor:
    """torch's allocator for these needs multicast, so this calls NCCL itself."""
    library, device = ctypes.CDLL("libnccl.so.2"), torch.device("cuda", torch.cuda.current_device())
    dist.all_reduce(torch.ones(1, device=device), group=nccl_group(0))
    comm = ctypes.c_void_p(nccl_group(0)._get_backend(device)._comm_ptr())
    memory, window, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(MAX_MESSAGE_BYTES)
    if status := library.ncclMemAlloc(ctypes.byref(memory), size) or library.ncclCommWindowRegister(
        comm, memory, size, ctypes.byref(window), 1
    ):
        raise RuntimeError(f"NCCL could not register a window: status {status}")
    return cuda.as_tensor(memory.value or 0, MAX_MESSAGE_BYTES, device)


def _nccl_in_window(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    """All in place."""
    x, group = problem.inputs[rank], nccl_group(0)
    whole = _like(problem.expected(rank) if cell.op == "token_all_gather" else x, _nccl_window())
    if cell.op == "all_reduce":
        whole.copy_(x)
        return lambda: (dist.all_reduce(whole, group=group), whole)[1]
    own = whole.chunk(cell.ranks)[rank]
    if cell.op == "token_all_gather":
        own.copy_(x)
        return lambda: (dist.all_gather_into_tensor(whole, own, group), whole)[1]
    whole.copy_(x)
    return lambda: (dist.reduce_scatter_tensor(own, whole, group=group), own)[1]


ROUND_TRIP_BUILDERS: dict[str, Callable[[Variant, experts.RoundTrip], Run]] = {
    "commkit": lambda variant, trip: experts.on_commkit(trip, is_direct=False),
    "commkit gather + torch": lambda variant, trip: experts.permuted_in_torch(trip),
    "commkit.empty": lambda variant, trip: experts.on_commkit(trip, is_direct=True),
    "commkit gather + scatter": lambda variant, trip: experts.by_gather_and_scatter(trip),
    "flashinfer": lambda variant, trip: experts.on_flashinfer(trip, variant.algorithm, variant.pdl),
}
BUILDERS = {
    "commkit": _commkit,
    "commkit, early": _commkit_early,
    "commkit, named": _commkit,
    "commkit.empty": _commkit_direct,
    "commkit gather + torch": _gather_and_torch,
    "sglang": _sglang,
    "sglang push": _sglang_push,
    "flashinfer": _flashinfer,
    "torch": _torch,
    "nccl": _nccl,
    "nccl window": _nccl_in_window,
}
