"""Each library's ways to run each op. All of this runs inside the ranks."""

import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import commkit
from commkit import MoeReduce
from commkit.cases import Problem
from commkit.ops.qk_norm import q_and_k

MAX_MESSAGE_BYTES = 2048 * 8192 * 2
Run = Callable[[], Any]  # returns the sum, the norm, or the qkv tensor


@dataclass(frozen=True)
class Cell:
    op: str
    ranks: int
    tokens: int
    hidden: int
    dtype: torch.dtype
    shared_gpu: bool


@dataclass(frozen=True)
class Variant:
    algorithm: str
    pdl: bool = False
    grid: float = 1.0  # the share of the library's usual blocks

    def __str__(self) -> str:
        return self.algorithm + " pdl" * self.pdl + f" grid x{self.grid}" * (self.grid != 1)


def _all(algorithms: tuple[str, ...], grids: tuple[float, ...] = (1.0,)) -> list[Variant]:
    return [Variant(*each) for each in itertools.product(algorithms, (False, True), grids)]


def variants(library: str, cell: Cell) -> list[Variant]:
    op, norms = cell.op, ("all_reduce", "all_reduce_rmsnorm")
    if library == "commkit" or (library == "commkit, early" and op in (*norms, "qk_norm")):
        return [Variant("auto", True)]
    if library == "commkit, named":
        names = ["ipc:one_shot"]
        names += ["ipc:two_shot"] * (op in (*norms, "moe_rmsnorm"))
        names += ["ipc:staged"] * (op in (*norms, "moe_rmsnorm", "all_to_all_single"))
        names += ["triton_rsag"] * (op in ("all_reduce", "all_gather") or op.startswith("token_"))
        return [Variant(name, True) for name in names]
    if library == "commkit.empty" and op == "all_reduce":
        return [Variant("auto", True)]
    if library == "flashinfer" and op in (*norms, "moe_rmsnorm"):
        return _all(("one_shot", "two_shot")[: 1 + (cell.tokens > cell.ranks and op in norms)])
    if library == "sglang" and op in norms:
        pull = ("1shot_pull", "2shot_pull") if op == "all_reduce" else ()
        return _all(("1shot_push", "2shot_push", *pull), (1.0, 0.75))
    if library == "sglang" and op == "qk_norm":
        return _all(("qk_norm",), (1.0, 0.5))
    if library == "torch" and op == "all_reduce":
        return [Variant("one_shot"), Variant("two_shot")]
    if library == "nccl" and op not in ("all_reduce_rmsnorm", "moe_rmsnorm", "qk_norm"):
        return [Variant("default")]
    return []


def starves_on_one_gpu(library: str, variant: Variant, cell: Cell) -> bool:
    """Kernels that need all their blocks resident, which an MPS share does not promise."""
    two_shot = variant.algorithm.startswith(("2shot", "two_shot"))
    if not cell.shared_gpu or library not in ("sglang", "flashinfer"):
        return False
    if two_shot and variant.pdl and cell.ranks == 8:
        return True
    if library == "flashinfer" and variant.pdl and cell.ranks == 8 and cell.op == "all_reduce":
        return cell.tokens >= 8
    if library == "sglang" and two_shot and cell.ranks == 4 and variant.grid == 1:
        return True
    if variant == Variant("2shot_push", grid=0.75) and cell.op == "all_reduce":
        return cell.ranks == 8 and cell.tokens >= 512
    one_shot_norm = variant.algorithm == "1shot_push" and cell.op == "all_reduce_rmsnorm"
    return one_shot_norm and cell.tokens >= {2: 128, 4: 32}.get(cell.ranks, 8)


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


def _commkit_direct(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    given = problem.inputs[rank]
    x, out = (b[: given.nbytes].view(given.dtype).view(given.shape) for b in _direct_buffers())
    x.copy_(given)
    return lambda: commkit.all_reduce(x, out=out)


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


_symmetric_memory: list[object] = []  # SGLang keeps only pointers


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
    if cell.op == "all_reduce":
        module = sglang_module("get_all_reduce_module", *key)
        return lambda: torch.from_dlpack(module.all_reduce(comm, x, variant.algorithm, None, False))
    module, params = sglang_module("get_all_reduce_rmsnorm_module", *key), problem.params[rank]
    norm, residual = torch.empty_like(x), torch.empty_like(x)
    operands = (x, params.residual, params.norm_weight, norm, residual, partials)
    return lambda: (module.all_reduce_rmsnorm(comm, *operands, 1e-6, variant.algorithm), norm)[1]


@functools.cache
def _torch_buffer() -> Tensor:
    _symmetric(MAX_MESSAGE_BYTES)
    return _symmetric_memory[-1][0]  # type: ignore[index]


def _torch(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    x, ops, name = problem.inputs[rank], torch.ops.symm_mem, dist.group.WORLD.group_name
    buffer, out = _torch_buffer()[: x.nbytes].view(x.dtype).view(x.shape), torch.empty_like(x)
    if variant.algorithm == "one_shot":
        return lambda: ops.one_shot_all_reduce_copy_out(buffer, x, "sum", name, out)
    return lambda: ops.two_shot_all_reduce_out(buffer.copy_(x), "sum", name, out)


@functools.cache
def nccl_group() -> Any:
    return dist.new_group(backend="nccl")


def _nccl(variant: Variant, cell: Cell, problem: Problem, rank: int) -> Run:
    x, out, group = problem.inputs[rank], torch.empty_like(problem.expected(rank)), nccl_group()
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
        return lambda: (dist.broadcast(x, problem.call.detail, group), x)[1]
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


BUILDERS = {
    "commkit": _commkit,
    "commkit, early": _commkit_early,
    "commkit, named": _commkit,
    "commkit.empty": _commkit_direct,
    "sglang": _sglang,
    "flashinfer": _flashinfer,
    "torch": _torch,
    "nccl": _nccl,
}
